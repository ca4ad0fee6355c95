"""What is running now, and how much is left."""

import statistics
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from testlanes.model.plan import Job, Plan
from testlanes.model.wording import duration_text
from testlanes.report.text import one_line

_RUNNING_SHOWN = 8


@dataclass
class _Running:
    since: float
    # The node id of the running test, or before the first test the file's path.
    name: str
    name_since: float


class LiveProgress:
    def __init__(self, plan: Plan) -> None:
        known = [job.expected_duration for job in plan.jobs if job.expected_duration]
        typical = statistics.median(known) if known else 1.0
        self._weights = {job.id: job.expected_duration or typical for job in plan.jobs}
        self._paths = {job.id: job.path for job in plan.jobs}
        self._has_history = bool(known)
        self._weight_done = self._seconds_spent = 0.0
        self._running: dict[int, _Running] = {}
        self.total = len(plan.jobs)
        # A set, since a job finishes twice if it gets an exit check.
        self._finished: set[int] = set()
        self.now = 0.0

    @property
    def done(self) -> int:
        return len(self._finished)

    def start(self, job: Job) -> None:
        self._running[job.id] = _Running(self.now, one_line(job.path), self.now)

    def enter_test(self, job: int, nodeid: str) -> None:
        if job in self._running:
            self._running[job] = _Running(self._running[job].since, one_line(nodeid), self.now)

    def await_exit(self, job: int) -> None:
        self.enter_test(job, f"the shared process of {self._paths[job]}")

    def pause(self, job: int) -> None:
        self._running.pop(job, None)

    def finish(self, job: int, seconds: float) -> None:
        self.pause(job)
        if job not in self._finished:
            self._finished.add(job)
            self._weight_done += self._weights[job]
            self._seconds_spent += seconds

    def heartbeat(self) -> str:
        running = [f"{it.name} ({self.now - it.name_since:.0f}s)" for it in self._running.values()]
        doing = f"running {', '.join(running)}" if running else "waiting"
        done = f"{self.done} of {self.total} files are done"
        return f"after {duration_text(self.now)}, {done}; {doing}"

    def render(self, width: int) -> RenderableType:
        left = self._seconds_left()
        caption = f"{self.done}/{self.total} files, {_clock(self.now)}"
        if left is not None:
            caption += f", about {_clock(left)} left"
        bar = Table.grid(padding=(0, 1))
        bar_width = max(min(40, width - len(caption) - 2), 1)
        bar.add_row(ProgressBar(sum(self._weights.values()), self._weight_done, bar_width), caption)
        lines = [
            f"{_clock(self.now - it.name_since):>7} {it.name}" for it in self._running.values()
        ]
        if hidden := lines[_RUNNING_SHOWN:]:
            lines[_RUNNING_SHOWN:] = [f"        and {len(hidden)} more"]
        texts = [Text(line, "dim") for line in lines]
        for text in texts:
            text.truncate(width - 1, overflow="ellipsis")
        return Group(bar, *texts)

    def _seconds_left(self) -> float | None:
        """Spreads the remaining work over the busy slots. No run ends before its longest file."""
        if not (self._has_history or self.done):
            return None
        pace = self._seconds_spent / self._weight_done if self._weight_done else 1.0
        spent = {job: self.now - it.since for job, it in self._running.items()}
        work = (sum(self._weights.values()) - self._weight_done) * pace - sum(spent.values())
        longest = max((self._weights[job] * pace - it for job, it in spent.items()), default=0)
        return max(work / max(len(spent), 1), longest, 0)


def _clock(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds < 60 else duration_text(seconds)

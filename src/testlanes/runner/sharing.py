"""Which files share a process, and which of them a shared process takes next. Decisions only."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from testlanes.model.plan import Demand, Job, RunRequest

# After this many faults, a new process collects only a window of the files that are owed.
# Collecting all each time would take the square of their number.
_FAULTS_WITH_ALL_FILES = 2
_SMALLEST_WINDOW = 16


def is_spread(job: Job, demand: Demand) -> bool:
    """Returns whether a spread mask makes the file's node ids depend on its device."""
    return demand.devices > 0 and job.settings.has_shard_mask


def sharing_key(job: Job, demand: Demand) -> Hashable | None:
    """Returns a key that is equal for files that one process can serve, or None if none can."""
    settings = job.settings
    needs_own_process = settings.trust_exit_code or settings.wrapper or settings.isolate_by
    may_share = settings.isolate == "slot" and job.collect_only is None
    if not may_share or needs_own_process or is_spread(job, demand):
        return None
    return (
        job.lane,
        job.round,
        demand,
        settings.pytest_args,
        tuple(settings.env.items()),
        settings.preload,
        settings.start,
        settings.pass_argv,
        settings.no_worker_id,
        settings.keep_alive,
        settings.restart_on,
        settings.on_hang,
        settings.on_crash,
        settings.child_stacks,
        settings.skip_shutdown,
        settings.allow_at_exit,
        settings.timeout_method,
        settings.group,
        settings.exclusive,
        settings.device_env,
        settings.device_check,
    )


@dataclass
class Batch:
    """The requests that wait for a shared process."""

    sample: Job  # any one of the jobs, for its settings
    demand: Demand
    # Only one process can serve the batch, and it keeps to pytest's own order.
    is_solo: bool
    xdist_groups: tuple[str, ...] = ()
    # The tests have shared a process, and are to do so again, in the same order.
    is_for_exit_check: bool = False
    waiting: dict[int, deque[RunRequest]] = field(default_factory=dict)
    # A reservation for the batch waits for a slot.
    is_queued: bool = False
    faults: int = 0
    window: int = _SMALLEST_WINDOW

    def add(self, job: int, request: RunRequest) -> None:
        self.waiting.setdefault(job, deque()).append(request)

    def files_to_collect(self, first: int | None = None) -> list[int]:
        owed = sorted(self.waiting) if self.is_solo else list(self.waiting)
        if first in self.waiting:
            owed = list(dict.fromkeys([first, *owed]))
        return owed if self.faults <= _FAULTS_WITH_ALL_FILES else owed[: self.window]

    def note_end(self, served: int, was_fault: bool) -> None:
        if was_fault:
            self.faults += 1
        self.window = max(_SMALLEST_WINDOW, 2 * served)

    def take(self, process: "SharedState") -> tuple[int, RunRequest] | None:
        """Returns the next job and request among the files that the process has collected."""
        while process.route and process.route[0] not in self.waiting:
            process.route.popleft()
        collected = (job for job in self.waiting if job in process.collected)
        job = process.route.popleft() if process.route else next(collected, None)
        if job is None:
            return None
        request = self.waiting[job].popleft()
        if not self.waiting[job]:
            del self.waiting[job]
        return job, request


@dataclass
class SharedState:
    """What the dispatcher knows of a shared process that is alive."""

    collected: set[int]
    # The files that the process is to take first, in this order.
    route: deque[int]
    served: int = 0
    # The last job and request served. That file is unfinished until another follows, or the exit.
    last: tuple[int, RunRequest] | None = None
    must_close: bool = False

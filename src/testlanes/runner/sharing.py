"""Which files share a process, and which of them a shared process takes next. Decisions only."""

import itertools
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from testlanes.model.plan import Demand, Job, RunRequest

# After this many faults, a new process collects only a window of the files that are owed.
# Collecting all each time would take the square of their number.
_FAULTS_WITH_ALL_FILES = 2
_SMALLEST_WINDOW = 16


def sharing_key(job: Job, demand: Demand) -> Hashable | None:
    """Equal for files that one process can serve. None for one that needs its own."""
    settings = job.settings
    # Under a spread mask, a file's node ids depend on the device that it gets.
    is_spread = demand.devices > 0 and settings.has_shard_mask
    if (
        settings.isolate != "slot"
        or settings.trust_exit_code
        or settings.wrapper
        or settings.isolate_by
        or job.collect_only is not None
        or is_spread
    ):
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

    sample: Job
    demand: Demand
    # Only one process can serve it, which then keeps to pytest's own order.
    is_solo: bool
    xdist_groups: tuple[str, ...] = ()
    # Its tests have shared a process, and are to do so again, in the same order.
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
        self.faults += was_fault
        self.window = max(_SMALLEST_WINDOW, 2 * served)

    def take(self, process: "SharedState") -> tuple[int, RunRequest] | None:
        """The next request among the files that the process has collected."""
        while process.route and process.route[0] not in self.waiting:
            process.route.popleft()
        in_order = [process.route.popleft()] if process.route else []
        collected = (job for job in self.waiting if job in process.collected)
        if (job := next(itertools.chain(in_order, collected), None)) is None:
            return None
        request = self.waiting[job].popleft()
        if not self.waiting[job]:
            del self.waiting[job]
        return job, request


@dataclass
class SharedState:
    """What the dispatcher knows of a shared process that is alive."""

    collected: set[int]
    # The files that it is to take first, in this order.
    route: deque[int]
    served: int = 0
    # Its last file stays unfinished until it takes another, or has ended well.
    last: tuple[int, RunRequest] | None = None
    must_close: bool = False

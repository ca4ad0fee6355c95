"""The ordered events that the dispatcher gives to reporters. `job` and `reservation` are ids."""

from dataclasses import dataclass

from testlanes.model.control import StopLevel
from testlanes.model.plan import Job, Plan
from testlanes.model.results import CaseResult, Fault, FileResult


@dataclass(frozen=True)
class RunStarted:
    plan: Plan
    slots: int
    logs: str


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class FileStarted:
    job: Job


@dataclass(frozen=True)
class ExitAwaited:
    """The file's tests have run in a shared process, which goes on."""

    job: int


@dataclass(frozen=True)
class FilePaused:
    """The file went back to the queue, for other devices or another worker."""

    job: int


@dataclass(frozen=True)
class CaseStarted:
    job: int
    nodeid: str


@dataclass(frozen=True)
class CaseFailed:
    """A failure that no retry will undo. `command` runs its file under plain pytest."""

    job: int
    reservation: int
    test: CaseResult
    command: str
    # The name of the process's log, among the run's logs.
    log: str = ""


@dataclass(frozen=True)
class StopAsked:
    """The suite itself wants the run to end. `how` is the call or the assignment."""

    job: int
    how: str


@dataclass(frozen=True)
class Splittable:
    """A running unit's tests, and the positions at which the rest may go to another process."""

    job: int
    reservation: int
    tests: tuple[str, ...]
    cut_points: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Pace:
    """How fast a splittable unit goes."""

    job: int
    reservation: int
    done: int
    seconds_per_test: float
    elapsed: float
    # The seconds that another process would spend before its first test of this file.
    cost: float
    # The seconds that a new shared process would spend on top of `cost`, to start.
    reopening: float = 0


@dataclass(frozen=True)
class Cut:
    """The answer to a request to split. It is not taken if the process has claimed the tests."""

    job: int
    reservation: int
    is_taken: bool


@dataclass(frozen=True)
class Output:
    job: int
    text: str


@dataclass(frozen=True)
class RedFactsSeen:
    """New failures and faults of a running unit, sent early in case its end never arrives."""

    job: int
    reservation: int
    tests: dict[str, CaseResult]
    faults: tuple[Fault, ...]


@dataclass(frozen=True)
class FileFinished:
    job: int
    result: FileResult


@dataclass(frozen=True)
class FileFinal:
    """A finished file owes nothing more, not even the exit of a process that it has shared."""

    job: int


@dataclass(frozen=True)
class Stopping:
    level: StopLevel


@dataclass(frozen=True)
class MemoryInUse:
    """A worker's budget as it is now, and the bytes of each reservation's processes."""

    worker: str
    budget: int
    used: dict[int, int]


@dataclass(frozen=True)
class Tick:
    elapsed: float


Event = (
    RunStarted
    | Notice
    | FileStarted
    | FilePaused
    | ExitAwaited
    | CaseStarted
    | CaseFailed
    | RedFactsSeen
    | StopAsked
    | Splittable
    | Pace
    | Cut
    | Output
    | FileFinished
    | FileFinal
    | Stopping
    | MemoryInUse
    | Tick
)

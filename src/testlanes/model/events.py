"""The ordered stream that the dispatcher gives to reporters."""

from dataclasses import dataclass

from testlanes.model.plan import Job, Placement, Plan
from testlanes.model.results import CaseResult, FileResult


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
    placement: Placement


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
    test: CaseResult
    command: str


@dataclass(frozen=True)
class StopAsked:
    """The suite itself wants the run to end. `how` is the call or the assignment."""

    job: int
    how: str


@dataclass(frozen=True)
class Output:
    job: int
    text: str


@dataclass(frozen=True)
class FileFinished:
    job: int
    result: FileResult


@dataclass(frozen=True)
class Tick:
    elapsed: float


Event = (
    RunStarted
    | Notice
    | FileStarted
    | FilePaused
    | CaseStarted
    | CaseFailed
    | StopAsked
    | Output
    | FileFinished
    | Tick
)

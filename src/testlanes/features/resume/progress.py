"""A run's `progress` folder, which goes when the run has ended, unless that was cut short.

`records` has a JSON line for the header, and then one for each thing that the run learns.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from testlanes.execute.work import Findings
from testlanes.model.results import CaseResult, FileResult, Problem, RunResult
from testlanes.store.files import load_state
from testlanes.store.runs import RunFolder

# A run does not resume one that another format has recorded.
FORMAT = 1


@dataclass(frozen=True)
class Places:
    run: RunFolder

    @property
    def command(self) -> Path:
        """It stays, so that a finished run hides the earlier ones of the same command."""
        return self.run.path / "command"

    @property
    def folder(self) -> Path:
        return self.run.path / "progress"

    @property
    def records(self) -> Path:
        return self.folder / "records"

    @property
    def parts(self) -> Path:
        return self.folder / "parts"

    @property
    def fingerprint(self) -> Path:
        return self.folder / "fingerprint"

    @property
    def written(self) -> Path:
        return self.folder / "written"

    @property
    def alive(self) -> Path:
        """The time by which the run was last known to live, and its duration then."""
        return self.folder / "alive"


@dataclass(frozen=True, kw_only=True)
class PlannedFile:
    lane: str | None
    path: str
    last_failed: tuple[str, ...] = ()
    # How often it was running when the runner died or was stopped; and how often it alone.
    deaths: int = 0
    stops: int = 0
    ends_alone: int = 0

    @property
    def is_suspect(self) -> bool:
        return self.deaths > 0 or self.stops > 1


@dataclass(frozen=True, kw_only=True)
class Header:
    format: int
    began_at: float
    outline: RunResult
    files: dict[int, PlannedFile]
    # Digests, each by words that a user knows it by.
    plan: dict[str, str]


@dataclass
class Progress:
    """Files are known by their jobs' ids."""

    places: Places
    header: Header
    alive_at: float
    duration: float
    running: set[int] = field(default_factory=set)
    finished: dict[int, FileResult] = field(default_factory=dict)
    final: dict[int, Findings] = field(default_factory=dict)
    # Those of files that are not final, by node id.
    failures: dict[int, dict[str, CaseResult]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    # None if the runner had no time to stop.
    stopped_by_hand: bool | None = None

    def apply(self, kind: str, job: int, value: Any) -> None:
        if kind == "started":
            self.running.add(job)
        elif kind == "paused":
            self.running.discard(job)
        elif kind == "failed":
            self._keep_failure(job, msgspec.convert(value, CaseResult))
        elif kind == "finished":
            self.finished[job] = msgspec.convert(value, FileResult)
            self.running.discard(job)
            for test in (it for it in self.finished[job].tests if it.outcome.is_failure):
                self._keep_failure(job, test)
        elif kind == "final" and job in self.finished:
            self.final[job] = msgspec.convert(value, Findings)
            self.failures.pop(job, None)
        elif kind == "problem":
            self.problems.append(msgspec.convert(value, Problem))
        elif kind == "stopped":
            self.stopped_by_hand = bool(value)

    def _keep_failure(self, job: int, test: CaseResult) -> None:
        self.failures.setdefault(job, {})[test.nodeid] = test


def line_of(kind: str, job: int = 0, value: object = None) -> str:
    return json.dumps([kind, job, msgspec.to_builtins(value)]) + "\n"


def read_progress(run: RunFolder) -> Progress | None:
    places = Places(run)
    records = _records(places.records)
    try:
        header = msgspec.convert(next(records)[2], Header, str_keys=True)
    except (StopIteration, ValueError, LookupError, TypeError):
        return None
    alive = load_state(places.alive, tuple[float, float]) or (header.began_at, 0)
    progress = Progress(places, header, *alive)
    # What follows a damaged record may rest on it.
    with contextlib.suppress(ValueError, TypeError):
        for record in records:
            progress.apply(*record)
    return progress if header.format == FORMAT else None


def names_in(list_of_writes: Path | str) -> list[str]:
    with contextlib.suppress(OSError):
        return list(map(os.fsdecode, Path(list_of_writes).read_bytes().split(b"\0")[:-1]))
    return []


def _records(path: Path) -> Iterator[Any]:
    with contextlib.suppress(OSError), path.open("rb") as file:
        yield from map(json.loads, file)

"""A run's `progress` folder, which is removed at the run's end, unless the run was cut short.

`records` has a JSON line for the header, and then one for each thing that the run learns. Most
are the entries of files' attempts, from which results are worked out as in the run itself.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from testlanes.execute.facts.verdict import Verdict
from testlanes.execute.work import Findings
from testlanes.features.resume.sources import FileState
from testlanes.model.results import FilePart, FileResult, Problem, RunResult
from testlanes.model.settings import RetryRule
from testlanes.runner.attempts import Entry, FileLog
from testlanes.runner.file_results import result_of
from testlanes.store.files import load_state
from testlanes.store.runs import RunFolder

# A run resumes only records of this format. `report` also reads older ones.
FORMAT = 2


class ProgressPaths:
    def __init__(self, run: RunFolder) -> None:
        self.run, self.folder = run, run.progress
        self.records = self.folder / "records"
        self.parts = self.folder / "parts"
        self.fingerprint = self.folder / "fingerprint"
        # Holds the time at which the run was last known to live, and its duration then.
        self.alive = self.folder / "alive"


@dataclass(frozen=True, kw_only=True)
class PlannedFile:
    lane: str | None
    path: str
    part: FilePart | None = None
    last_failed: tuple[str, ...] = ()
    retry_rule: RetryRule = field(default_factory=RetryRule)
    # How often the file was running when the runner died, or was stopped; and how often alone.
    deaths: int = 0
    stops: int = 0
    ends_alone: int = 0

    @property
    def is_suspect(self) -> bool:
        """Whether the file may be what has ended the runner."""
        return self.deaths > 0 or self.stops > 1


@dataclass(frozen=True, kw_only=True)
class Header:
    format: int
    began_at: float
    tests_began_at: float = 0
    outline: RunResult
    files: dict[int, PlannedFile]
    # From `plan_digests`.
    plan: dict[str, str]


@dataclass
class SavedProgress:
    """What a run's records say. Each `int` that stands for a file is the id of its job."""

    places: ProgressPaths
    header: Header
    alive_at: float
    duration: float
    running: set[int] = field(default_factory=set)
    entries: dict[int, list[Entry]] = field(default_factory=lambda: defaultdict(list))
    # The red facts of attempts that had yet to end.
    seen: dict[int, list[Verdict]] = field(default_factory=lambda: defaultdict(list))
    # The finished files, each with the reason why some of its tests did not run, if any.
    finished: dict[int, str] = field(default_factory=dict)
    final: dict[int, Findings] = field(default_factory=dict)
    # The final files at whose end no source had been touched yet.
    vouched: set[int] = field(default_factory=set)
    # The paths that test processes had loaded. Each soon moves to `noted`, with its state.
    unnoted: set[str] = field(default_factory=set)
    noted: dict[str, FileState] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    # None if the runner had no time to stop.
    stopped_by_hand: bool | None = None
    # Format 1 has each finished file's result in place of its entries.
    results_of_format_1: dict[int, FileResult] = field(default_factory=dict)

    def result(self, job: int) -> FileResult:
        """Returns the file's result, as far as it got."""
        if job in self.results_of_format_1:
            return self.results_of_format_1[job]
        if job in self.finished:
            return self.result_from(job, self.entries[job], self.finished[job])
        why = f"the run was killed {'while it ran' if job in self.running else 'first'}"
        return self.result_from(job, self.red_facts(job), why)

    def result_from(self, job: int, entries: list[Entry], stopped_because: str) -> FileResult:
        file = self.header.files[job]
        log = FileLog(entries, file.retry_rule)
        return result_of(log, file.path, file.lane, file.part, stopped_because)

    def red_facts(self, job: int) -> list[Entry]:
        """Returns what still counts of a file that is to run again: one entry, or none."""
        each = [it.red_facts() for it in (*self.seen[job], *(it.facts for it in self.entries[job]))]
        joined = Verdict.joined(each)
        return [Entry(facts=joined)] if joined.tests or joined.faults else []

    def apply(self, kind: str, job: int, value: Any) -> None:
        if self.header.format == 1 and kind in ("failed", "finished"):
            kind, value = self._migrated_from_format_1(kind, job, value)
        if kind == "started":
            self.running.add(job)
        elif kind == "paused":
            self.running.discard(job)
        elif kind == "entry":
            self.entries[job].append(msgspec.convert(value, Entry))
            self.finished.pop(job, None)
        elif kind == "seen":
            self.seen[job].append(msgspec.convert(value, Verdict))
        elif kind == "finished":
            self.finished[job] = str(value)
            self.running.discard(job)
        elif kind == "final" and job in self.finished:
            self.final[job] = msgspec.convert(value, Findings)
        elif kind == "vouched":
            self.vouched.add(job)
        elif kind == "loaded":
            self.unnoted.update(msgspec.convert(value, list[str]))
        elif kind == "noted":
            paths, states = msgspec.convert(value, tuple[list[str], dict[str, FileState]])
            self.unnoted.difference_update(paths)
            self.noted |= states
        elif kind == "problem":
            self.problems.append(msgspec.convert(value, Problem))
        elif kind == "stopped":
            self.stopped_by_hand = bool(value)

    def _migrated_from_format_1(self, kind: str, job: int, value: Any) -> tuple[str, Any]:
        if kind == "failed":
            return "seen", {"selected": None, "tests": {value["nodeid"]: value}}
        self.results_of_format_1[job] = msgspec.convert(value, FileResult)
        return kind, ""


def line_of(kind: str, job: int = 0, value: object = None) -> str:
    return json.dumps([kind, job, msgspec.to_builtins(value)]) + "\n"


def read_progress(run: RunFolder) -> SavedProgress | None:
    places = ProgressPaths(run)
    records = _records(places.records)
    try:
        header = msgspec.convert(next(records)[2], Header, str_keys=True)
    except (StopIteration, ValueError, LookupError, TypeError):
        return None
    alive = load_state(places.alive, tuple[float, float]) or (header.began_at, 0)
    progress = SavedProgress(places, header, *alive)
    # Reading stops at a damaged record, since later ones may depend on it.
    with contextlib.suppress(ValueError, LookupError, TypeError):
        for record in records:
            progress.apply(*record)
    return progress if header.format <= FORMAT else None


def _records(path: Path) -> Iterator[Any]:
    with contextlib.suppress(OSError), path.open("rb") as file:
        yield from map(json.loads, file)

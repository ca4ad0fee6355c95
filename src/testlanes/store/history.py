"""What earlier runs here have shown: each file's duration and memory, and what is still red.

A failure is forgotten only when a run has seen that it is gone.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from testlanes.model.digests import digest
from testlanes.model.plan import Job
from testlanes.model.results import FileResult
from testlanes.store.files import load_state, write_atomically
from testlanes.store.runs import STORE
from testlanes.system import system

_NO_LANE = ""
# In a list of node ids, the empty one stands for the file as a whole.
_THE_FILE = ""
_FOLDER = "unfinished"


class Owed(NamedTuple):
    lane: str | None
    path: str
    selection: str


@dataclass(frozen=True)
class FileUpdate:
    """What a finished run has shown of one file."""

    job: Job
    file: FileResult
    # Tests that were red before, and that the run did not select.
    passed_over: Collection[str] = ()
    # The file's failure may come from other tests than those that took the blame.
    is_suspect: bool = False


@dataclass
class _Entry:
    duration: float | None = None
    peak_memory: int = 0
    # The file failed outside any test, or did not run; and the digests of those runs' selections.
    red_as_a_whole: bool = False
    red_under: list[str] = field(default_factory=list)
    red_tests: list[str] = field(default_factory=list)
    # The lane's failures that a run without lanes has since seen pass, while the lane has not.
    green_without_lane: list[str] = field(default_factory=list)

    @property
    def red(self) -> list[str]:
        return [_THE_FILE, *self.red_tests] if self.red_as_a_whole else list(self.red_tests)

    def mark_file_red(self, selection: str) -> None:
        self.red_as_a_whole = True
        self.red_under = list(dict.fromkeys([*self.red_under, selection]))
        self.green_without_lane = [it for it in self.green_without_lane if it != _THE_FILE]


@dataclass
class _Stored:
    format: int = 1
    # By path, then by lane.
    files: dict[str, dict[str, _Entry]] = field(default_factory=dict)

    def entry(self, lane: str | None, path: str) -> _Entry:
        return self.files.setdefault(path, {}).setdefault(lane or _NO_LANE, _Entry())


class History:
    def __init__(self, stored: _Stored | None = None, notes: tuple[str, ...] = ()) -> None:
        self._stored = stored or _Stored()
        self.notes = notes

    @classmethod
    def load(cls, root: str) -> "History":
        history = cls._read(root)
        history._mark_as_red(_owed_by_killed_runs(root))
        return history

    @classmethod
    def update(cls, root: str, updates: Collection[FileUpdate]) -> None:
        # A full or read-only disk is reported when the results are written.
        with contextlib.suppress(OSError), system.holding_lock(str(Path(root, STORE, "runs.lock"))):
            # Read again, since another run may have ended in the meantime.
            history, killed = cls._read(root), _owed_by_killed_runs(root)
            history._mark_as_red(killed)
            for update in updates:
                history.record(update)
            write_atomically(_path(root), [json.dumps(msgspec.to_builtins(history._stored))])
            for path in killed:
                path.unlink()

    def duration(self, lane: str | None, path: str) -> float | None:
        known = [it.duration for it in self._entries(lane, path) if it.duration is not None]
        return max(known, default=None)

    def peak_memory(self, lane: str | None, path: str) -> int:
        return max((it.peak_memory for it in self._entries(lane, path)), default=0)

    def is_red(self, lane: str | None, path: str) -> bool:
        return any(True for _ in self._red(lane, path))

    def red_tests(self, lane: str | None, path: str) -> tuple[str, ...]:
        return tuple(filter(None, self._red(lane, path)))

    def failed_tests(self, lane: str | None, path: str) -> tuple[str, ...]:
        """Returns the tests that `--lf` runs, or none if the whole file is to run again."""
        red = tuple(self._red(lane, path))
        return () if _THE_FILE in red else red

    def record(self, update: FileUpdate) -> None:
        job, file = update.job, update.file
        entry = self._stored.entry(file.lane, file.path)
        red = [test.nodeid for test in file.tests if test.outcome.is_red]
        is_broken = update.is_suspect or file.fault is not None or (file.status.is_red and not red)
        gone = _seen_to_be_gone(entry, update, is_broken)
        entry.red_as_a_whole &= _THE_FILE not in gone
        if not entry.red_as_a_whole:
            entry.red_under = []
        still_red = [nodeid for nodeid in entry.red_tests if nodeid not in gone]
        entry.red_tests = list(dict.fromkeys([*still_red, *red]))
        still_green = set(entry.green_without_lane).intersection(entry.red) - {*red}
        entry.green_without_lane = list(still_green)
        if is_broken:
            entry.mark_file_red(selection_of(job))
        for lane, other in self._stored.files[file.path].items():
            if not file.lane and lane != _NO_LANE:
                gone = _seen_to_be_gone(other, update, is_broken)
                other.green_without_lane = sorted(gone.union(other.green_without_lane))

        ran_in_full = file.attempts and not (_picks_tests(job) or job.last_failed or file.message)
        if ran_in_full or (file.attempts and entry.duration is None):
            entry.duration = round(file.duration / job.settings.repeat, 3)
        entry.peak_memory = max(file.memory_needed, 0 if ran_in_full else entry.peak_memory)

    @classmethod
    def _read(cls, root: str) -> "History":
        path = _path(root)
        stored = load_state(path, _Stored)
        if stored is None and os.path.exists(path):
            return cls(notes=(f"the history in {path} is damaged, and was ignored",))
        return cls(stored)

    def _mark_as_red(self, killed: dict[Path, list[Owed]]) -> None:
        for owed in (owed for files in killed.values() for owed in files):
            self._stored.entry(owed.lane, owed.path).mark_file_red(owed.selection)

    def _entries(self, lane: str | None, path: str) -> list[_Entry]:
        """Returns the lane's entry for the file. If it has none, returns those of all lanes."""
        by_lane = self._stored.files.get(path, {})
        return [by_lane[lane]] if lane and lane in by_lane else list(by_lane.values())

    def _red(self, lane: str | None, path: str) -> Iterator[str]:
        for entry in self._entries(lane, path):
            cleared = set() if lane else set(entry.green_without_lane)
            yield from (name for name in entry.red if name not in cleared)


def selection_of(job: Job) -> str:
    """Returns a digest of all that chooses among the file's tests."""
    names = [node_id.partition("::")[2] for node_id in job.node_ids]
    piece = (job.piece.indexes, job.piece.total) if job.piece else None
    mask = job.settings.device_mask
    only = ["--known only"] if job.only_known else []
    return digest([job.marker, job.keyword, names, piece, mask, _deselections(job), *only])


def _seen_to_be_gone(entry: _Entry, update: FileUpdate, is_broken: bool) -> set[str]:
    """Returns the entry's failures that have passed, or whose tests are no longer the lane's."""
    job, file = update.job, update.file
    gone = {test.nodeid for test in file.tests if not test.outcome.is_red}
    # A file that skips at import, or gets a node id, does not show which other tests it has.
    has_only_a_message = file.message and not file.tests
    if not (is_broken or job.node_ids or job.piece or has_only_a_message):
        known = {*update.passed_over, *(test.nodeid for test in file.tests)}
        gone |= set(job.red_before) - known
    is_narrowed = _picks_tests(job) or _deselections(job) or file.masked
    is_all_of_lane = (job.marker, job.keyword) == job.lane_selection and file.lane
    has_run_all = not is_narrowed and (is_all_of_lane or not file.deselected)
    is_selected_alike = set(entry.red_under) <= {selection_of(job)}
    if not (is_broken or job.last_failed) and (has_run_all or is_selected_alike):
        gone.add(_THE_FILE)
    return gone.intersection(entry.red)


def _picks_tests(job: Job) -> bool:
    return bool(job.keyword != job.lane_selection[1] or job.piece or job.node_ids or job.only_known)


def _deselections(job: Job) -> list[str]:
    return [value for flag, value in job.suite.selectors if flag == "--deselect"]


def _path(root: str) -> Path:
    return Path(root, STORE, "history.json")


class Unfinished:
    """A live run's list of the files that it still owes, in case it is killed.

    The list is in `.run-tests/unfinished/`. It starts with a line for every job, and gains one as
    each ends. A full disk is ignored here, and reported when the results are written.
    """

    def __init__(self, root: str, files: Mapping[int, Owed]) -> None:
        self._files = files
        self._descriptor, self._path = -1, ""
        with contextlib.suppress(OSError):
            Path(root, STORE, _FOLDER).mkdir(exist_ok=True)
            self._descriptor, self._path = tempfile.mkstemp(dir=Path(root, STORE, _FOLDER))
            system.try_lock(self._descriptor)
        self._append([[job, owed] for job, owed in files.items()])

    def note(self, job: int, is_owed: bool) -> None:
        self._append([[job, self._files[job] if is_owed else None]])

    def discard(self) -> None:
        """Removes the list, once the history has recorded the run."""
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
            os.remove(self._path)

    def _append(self, lines: list[object]) -> None:
        with contextlib.suppress(OSError):
            os.write(self._descriptor, "".join(json.dumps(it) + "\n" for it in lines).encode())


def _owed_by_killed_runs(root: str) -> dict[Path, list[Owed]]:
    """Returns the files that each killed run still owed, by the path of its list."""
    found = {}
    for path in Path(root, STORE, _FOLDER).glob("*"):
        with contextlib.suppress(OSError):
            # An empty list belongs to a run that is about to lock it.
            if path.stat().st_size and system.is_abandoned(path):
                found[path] = _owed_in(path.read_bytes())
    return found


def _owed_in(text: bytes) -> list[Owed]:
    by_job: dict[int, Owed | None] = {}
    for line in text.splitlines():
        # The kill may have cut the last line short.
        with contextlib.suppress(ValueError, TypeError):
            job, owed = json.loads(line)
            by_job[job] = Owed(*owed) if owed else None
    return list(filter(None, by_job.values()))

"""What earlier runs in this checkout taught: each file's duration, and what is still red."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from testlanes.model.plan import Job, Plan
from testlanes.model.results import FileResult, RunResult
from testlanes.model.storage import write_atomically
from testlanes.store.runs import STORE


@dataclass
class _Entry:
    duration: float | None = None
    # The file failed outside any test, or did not run.
    red_as_a_whole: bool = False
    red_tests: list[str] = field(default_factory=list)


@dataclass
class _Stored:
    format: int = 1
    # By path, then by lane; "" is no lane.
    files: dict[str, dict[str, _Entry]] = field(default_factory=dict)


class History:
    def __init__(self, stored: _Stored, notes: tuple[str, ...] = ()) -> None:
        self._stored = stored
        self.notes = notes

    @classmethod
    def load(cls, root: str) -> "History":
        path = _path(root)
        try:
            return cls(msgspec.convert(json.loads(path.read_bytes()), _Stored))
        except (FileNotFoundError, NotADirectoryError):
            return cls(_Stored())
        except (OSError, ValueError, RecursionError, msgspec.ValidationError):
            return cls(_Stored(), (f"the history in {path} is damaged, and was ignored",))

    @classmethod
    def update(cls, plan: Plan, run: RunResult) -> None:
        # Read again, since another run may have ended in the meantime.
        history = cls.load(plan.root)
        jobs = {(job.lane, job.path): job for job in plan.jobs}
        for file in run.files:
            history._learn(jobs[file.lane, file.path], file)
        for file in run.files:
            for path in file.suspects:
                history._stored.files[path][file.lane or ""].red_as_a_whole = True
        # The run's own results report a disk that is full or read-only.
        with contextlib.suppress(OSError):
            write_atomically(_path(plan.root), [json.dumps(msgspec.to_builtins(history._stored))])

    def duration(self, lane: str | None, path: str) -> float | None:
        known = [it.duration for it in self._entries(lane, path) if it.duration is not None]
        return max(known, default=None)

    def is_red(self, lane: str | None, path: str) -> bool:
        return any(it.red_as_a_whole or it.red_tests for it in self._entries(lane, path))

    def failed_tests(self, lane: str | None, path: str) -> tuple[str, ...]:
        """Nothing, if the whole file is to run again."""
        entries = self._entries(lane, path)
        if any(entry.red_as_a_whole for entry in entries):
            return ()
        return tuple(nodeid for entry in entries for nodeid in entry.red_tests)

    def _entries(self, lane: str | None, path: str) -> list[_Entry]:
        """A lane's own, or for a run without lanes those of all."""
        by_lane = self._stored.files.get(path, {})
        return [by_lane[lane]] if lane and lane in by_lane else list(by_lane.values())

    def _learn(self, job: Job, file: FileResult) -> None:
        by_lane = self._stored.files.setdefault(file.path, {})
        entry = by_lane.setdefault(file.lane or "", _Entry())
        green = {test.nodeid for test in file.tests if not test.outcome.is_red}
        red = [test.nodeid for test in file.tests if test.outcome.is_red]
        picks_tests = (
            job.keyword or job.piece or any("::" in argument for argument in job.arguments)
        )
        is_broken = file.fault is not None or (file.status.is_red and not red)
        for other in by_lane.values():
            other.red_tests = [nodeid for nodeid in other.red_tests if nodeid not in green]
        if not (is_broken or picks_tests):
            # A run without lanes that left no test out speaks for every lane.
            is_complete = not (file.deselected or file.masked)
            for seen in by_lane.values() if is_complete and not file.lane else [entry]:
                seen.red_as_a_whole = False
                seen.red_tests = [] if is_complete or file.lane else seen.red_tests
        entry.red_as_a_whole |= is_broken
        entry.red_tests = list(dict.fromkeys([*entry.red_tests, *red]))
        ran_in_full = file.attempts and not (picks_tests or job.last_failed or file.message)
        if ran_in_full or (file.attempts and entry.duration is None):
            entry.duration = round(file.duration / job.settings.repeat, 3)


def _path(root: str) -> Path:
    return Path(root, STORE, "history.json")

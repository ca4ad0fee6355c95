"""`.run-tests/unfinished/`: the files that each live run still owes, in case it is killed.

A run's list starts with a line for every file, and gains a line for each that ends green.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from testlanes.store.runs import STORE
from testlanes.system import system

_FOLDER = "unfinished"


class Owed(NamedTuple):
    lane: str | None
    path: str
    selection: str


class Unfinished:
    """Files are known by their jobs' ids. The run's own results report a disk that is full."""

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
        """The history has learned all of it."""
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
            os.remove(self._path)

    def _append(self, lines: list[object]) -> None:
        with contextlib.suppress(OSError):
            os.write(self._descriptor, "".join(json.dumps(it) + "\n" for it in lines).encode())


def of_killed_runs(root: str) -> dict[Path, list[Owed]]:
    """By the list that names them."""
    found = {}
    for path in Path(root, STORE, _FOLDER).glob("*"):
        with contextlib.suppress(OSError):
            # An empty one is about to be locked.
            if path.stat().st_size and system.is_abandoned(path):
                found[path] = _owed_in(path.read_bytes())
    return found


def _owed_in(text: bytes) -> list[Owed]:
    by_job: dict[int, Owed | None] = {}
    for line in text.splitlines():
        # The kill may have cut the last one short.
        with contextlib.suppress(ValueError, TypeError):
            job, owed = json.loads(line)
            by_job[job] = owed and Owed(*owed)
    return list(filter(None, by_job.values()))

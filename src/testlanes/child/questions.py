"""Lets a process ask the runner a question, and wait for the answer.

Questions and answers are files, so any process of a tree can ask, even a rank below a wrapper.
"""

import contextlib
import itertools
import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_QUESTION, _ANSWER = ".question", ".answer"
_POLL_SECONDS = 0.005
_numbers = itertools.count()
# Bound now, because a test may patch them.
_sleep, _clock = time.sleep, time.monotonic
_access, _rename, _getpid = os.access, os.rename, os.getpid
_open, _pickle, _unpickle = open, pickle.dumps, pickle.loads


def ask(folder: str, question: object, patience: float = float("inf")) -> Any:
    """Returns the runner's answer, or None if none comes within `patience` seconds."""
    stem = f"{folder}/{_getpid()}-{next(_numbers)}"
    deadline = _clock() + patience
    with contextlib.suppress(OSError):
        _write(stem + _QUESTION, question)
        while _clock() < deadline:
            if _access(stem + _ANSWER, os.F_OK):
                with _open(stem + _ANSWER, "rb") as file:
                    return _unpickle(file.read())
            _sleep(_POLL_SECONDS)
    return None


@dataclass(frozen=True)
class Asked:
    question: Any
    _path: Path

    def answer(self, value: object = True) -> None:
        _write(str(self._path.with_suffix(_ANSWER)), value)
        self._path.unlink()


def open_questions(folder: str) -> Iterator[Asked]:
    for path in (Path(folder, it) for it in sorted(os.listdir(folder)) if it.endswith(_QUESTION)):
        yield Asked(pickle.loads(path.read_bytes()), path)


def _write(path: str, value: object) -> None:
    with _open(f"{path}.draft", "wb") as file:
        file.write(_pickle(value))
    _rename(f"{path}.draft", path)

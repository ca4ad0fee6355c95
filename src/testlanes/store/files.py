"""Reads and writes what runs keep, so that a reader sees the old file or the new, never a part."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from testlanes.system import system

State = TypeVar("State")


def write_atomically(path: Path, chunks: Iterable[str]) -> None:
    # A device or a pipe, such as /dev/stdout, is written to, not replaced.
    in_place = path.exists() and not path.is_file()
    path = path if in_place else Path(os.path.realpath(path))
    draft = path if in_place else path.with_name(f".{path.name}.{os.getpid()}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.writelines(chunks)
        if not in_place:
            system.replace_file(draft, path)
    finally:
        if not in_place:
            draft.unlink(missing_ok=True)


def load_state(path: Path, kind: type[State]) -> State | None:
    """Returns a JSON file's contents as `kind`, or None if the file is missing or damaged."""
    try:
        # msgspec's own decoder would refuse the lone surrogates of undecodable paths.
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return None


def save_state(path: Path, state: object) -> None:
    """Writes JSON if it can. A full or read-only disk is reported when the results are written."""
    with contextlib.suppress(OSError):
        write_atomically(path, [json.dumps(msgspec.to_builtins(state))])

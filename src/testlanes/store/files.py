"""Reads and writes what runs keep, so that a reader sees the old file or the new, never a part."""

import os
from collections.abc import Iterable
from pathlib import Path

from testlanes.system import system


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

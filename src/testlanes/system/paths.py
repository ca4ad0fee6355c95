"""Paths as users type them, and as results hold them: with forward slashes."""

import contextlib
import os


def slashed(path: str) -> str:
    return path.replace(os.sep, "/")


def folded(path: str) -> str:
    """Equal for two spellings of one name."""
    return slashed(os.path.normcase(path))


def relative(path: str | os.PathLike[str], start: str | os.PathLike[str]) -> str:
    try:
        return slashed(os.path.relpath(path, start))
    except ValueError:
        # They are on two drives.
        return slashed(os.path.abspath(path))


def as_on_disk(path: str, start: str) -> str:
    """The absolute path from `start`, in the letter case of the folders' own entries."""
    path = os.path.normpath(os.path.join(start, path))
    if folded("A") == "A":
        return path
    folder, name = os.path.split(path)
    # pytest knows the folders above as the current folder spells them.
    if (folded(start) + "/").startswith(folded(path).rstrip("/") + "/"):
        return start[: len(path)]
    if not name:
        return path
    folder = as_on_disk(folder, start)
    with contextlib.suppress(OSError):
        entries = os.listdir(folder)
        same = (entry for entry in entries if folded(entry) == folded(name))
        name = name if name in entries else next(same, name)
    return os.path.join(folder, name)

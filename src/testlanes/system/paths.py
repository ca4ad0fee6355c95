"""Paths as users type them, and as results hold them: with forward slashes."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path


def slashed(path: str) -> str:
    return path.replace(os.sep, "/")


def folded(path: str) -> str:
    """Returns a form of the path that is equal for two spellings of one name."""
    return slashed(os.path.normcase(path))


def relative(path: str | os.PathLike[str], start: str | os.PathLike[str]) -> str:
    try:
        return slashed(os.path.relpath(path, start))
    except ValueError:
        # On Windows, the two paths are on different drives.
        return slashed(os.path.abspath(path))


def as_on_disk(path: str, start: str) -> str:
    """Returns the absolute path from `start`, in the letter case that it has on disk."""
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


def walk(
    top: str, is_skipped: Callable[[str], bool], follows_links: bool = False
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Walks as `os.walk` does, but sorted, and past Python environments and skipped names."""
    visited = set()
    for folder, folders, names in os.walk(top, followlinks=follows_links):
        real = os.path.realpath(folder) if follows_links else folder
        is_environment = folder != top and ("pyvenv.cfg" in names or "conda-meta" in folders)
        if real in visited or is_environment:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_skipped(name))
        yield folder, folders, sorted(names)


def module_name(file: Path) -> str:
    """Returns the dotted name of a Python file, by the packages that it lies in."""
    packages = itertools.takewhile(lambda folder: (folder / "__init__.py").exists(), file.parents)
    return ".".join([*reversed([folder.name for folder in packages]), file.stem])

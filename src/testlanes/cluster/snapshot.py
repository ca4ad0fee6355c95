"""The working tree as one archive, for workers that cannot see it."""

import io
import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from testlanes.model.errors import UsageError
from testlanes.model.wording import size_text
from testlanes.system import git, paths

SIZE_LIMIT = 256 * 2**20
_NEVER_SENT = {".git", ".run-tests", "__pycache__", ".pytest_cache", "node_modules"}


def pack(base: str, always: Iterable[str]) -> bytes:
    """Archives what git tracks or would (without git, every file), and `always` in any case."""
    sizes: dict[str, int] = {}
    total = 0
    for path in (*_files(base), *always):
        if path not in sizes and os.path.lexists(path):
            sizes[path] = os.lstat(path).st_size
            total += sizes[path]
        if total > SIZE_LIMIT:
            largest = max(sizes, key=sizes.__getitem__)
            raise UsageError(
                f"the working tree is over the snapshot's limit of {size_text(SIZE_LIMIT)}; "
                f"{os.path.relpath(largest, base)} alone has {size_text(sizes[largest])}",
                "Have git ignore what the tests do not need, or put the checkout on a path that "
                "the workers share.",
            )
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for path in sizes:
            archive.add(path, os.path.relpath(path, base), recursive=False)
    return buffer.getvalue()


def unpack(snapshot: bytes, folder: str) -> None:
    with tarfile.open(fileobj=io.BytesIO(snapshot)) as archive:
        # `extractall(filter=...)` came in 3.10.12 and 3.11.4, and Debian 12 has 3.11.2.
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(folder)


def _files(folder: str) -> Iterator[str]:
    try:
        listed = git.working_tree(folder)
    except git.GitFailed:
        listed = []
    if not listed:
        for parent, folders, names in paths.walk(folder, _NEVER_SENT.__contains__):
            yield from (os.path.join(parent, name) for name in (*folders, *names))
    for name in listed:
        path = os.path.normpath(os.path.join(folder, name))
        if _NEVER_SENT.isdisjoint(Path(name).parts) and path != folder:
            if os.path.isdir(path) and not os.path.islink(path):
                # git names a submodule, but not its files.
                yield from _files(path)
            else:
                yield path

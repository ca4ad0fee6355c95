"""For `--changed`: the checkout's files that native code may read, where no record can see it."""

import functools
import os
from collections.abc import Iterator

from testlanes.child.protocol import BY_PRODUCTS
from testlanes.config.patterns import Patterns
from testlanes.features.changed.states import FILE, LIBRARY, States
from testlanes.system import git, paths

_PYTHON_SOURCE = (".py", ".pyi")


def files_below(folder: str) -> Iterator[str]:
    """Those that git ignores too, since a build's output may be an input."""
    for parent, folders, names in os.walk(folder):
        if "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        folders[:] = sorted(set(folders) - {".git", *BY_PRODUCTS})
        yield from (os.path.join(parent, name) for name in sorted(names) if name != ".git")


class Checkout:
    def __init__(self, root: str, states: States) -> None:
        self._root, self._states = root, states
        self.snapshot = functools.cache(self._snapshot)

    def _snapshot(self, ignored: tuple[str, ...]) -> dict[str, str]:
        """The state of each, by its key. `ignored` are the patterns of `changed-ignore`."""
        patterns = Patterns(ignored)
        # Above the root, a pattern that is not anchored holds too.
        kept = [it for it in self._files if not patterns.match(it.replace("../", "above/"))]
        keys = [f"{FILE} <root>/{path}" for path in kept]
        return {key: self._states.of(key) for key in keys}

    @functools.cached_property
    def _files(self) -> list[str]:
        return _native_inputs(self._root)


def _native_inputs(root: str) -> list[str]:
    """From the root. Of what git ignores, only the libraries, which a build puts there."""
    above = git.path_in_checkout(root)
    top = os.path.normpath(os.path.join(root, os.path.relpath(os.curdir, above or os.curdir)))
    try:
        ignored = {os.path.normpath(os.path.join(top, name)) for name in git.ignored(top)}
    except git.GitFailed:
        ignored = set()
    # To a repository that ignores the whole project, none of its files would count.
    if is_within(root, ignored):
        top, ignored = root, set()
    return [
        paths.relative(path, root)
        for path in files_below(top)
        if not path.endswith(_PYTHON_SOURCE)
        and (LIBRARY.fullmatch(path) or not is_within(path, ignored))
    ]


def is_within(path: str, places: set[str]) -> bool:
    while path not in places:
        path, name = os.path.split(path)
        if not name:
            return False
    return True

"""Finds the files that an import may run, without importing anything."""

import contextlib
import functools
import importlib.util
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence

from testlanes.system import paths

_LOADS_ANYTHING = re.compile(
    r"""(?:import_module|__import__)\((?!\s*["'][.\w]+["']\s*[,)])"""
    r"|spec_from_file_location|SourceFileLoader|run_path|\bexec\("
)
_NOT_THE_PROJECT = ("__pycache__", "node_modules", "site-packages", "dist-packages")


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def is_beneath(path: str, conftest: str) -> bool:
    return path.startswith(os.path.dirname(conftest) + os.sep)


def loads_by_computed_name(text: str) -> bool:
    hints = ("importlib", "__import__", "runpy", "exec(")
    return any(hint in text for hint in hints) and bool(_LOADS_ANYTHING.search(text))


class ModuleFinder:
    def __init__(self, root: str, sys_path: Sequence[str]) -> None:
        self._root = root
        self._sys_path = [entry for entry in dict.fromkeys(sys_path) if os.path.isdir(entry)]
        # The caches belong to the finder. A big suite repeats each look-up for many files.
        self.is_submodule = functools.cache(self._is_submodule)
        self.search_path = functools.cache(self._search_path)
        self._absolute = functools.cache(lambda name: frozenset(self._files_for_absolute(name)))
        self._names_in = functools.cache(_names_in)
        self._is_file = functools.cache(os.path.isfile)

    @functools.cached_property
    def project_files(self) -> list[str]:
        def is_skipped(name: str) -> bool:
            return name.startswith(".") or name in _NOT_THE_PROJECT

        files = []
        for folder, _, names in paths.walk(self._root, is_skipped, follows_links=True):
            files += [os.path.join(folder, name) for name in names if name.endswith(".py")]
        return files

    def files_for(self, name: str, importer: str) -> frozenset[str]:
        """Returns every file that importing `name` may run, with those of its parent packages."""
        if not name.startswith("."):
            return self._absolute(name)
        folder = importer
        for _ in range(len(name) - len(name.lstrip("."))):
            folder = os.path.dirname(folder)
        modules = self._files_along(folder, [part for part in name.split(".") if part])
        return frozenset([*self._existing(folder, "__init__.py"), *modules])

    def is_findable(self, package: str) -> bool:
        is_known = package in sys.stdlib_module_names or package in self._folders_holding
        return is_known or bool(self.search_path(package))

    def _is_submodule(self, name: str) -> bool:
        top, *rest = name.split(".")
        places = [os.path.join(folder, top, *rest) for folder in self.search_path(top)]
        return any(os.path.isdir(it) or os.path.isfile(it + ".py") for it in places)

    def _files_for_absolute(self, name: str) -> Iterator[str]:
        parts = name.split(".")
        top = parts[0]
        if not top.isidentifier() or top in ("pytest", "_pytest"):
            return
        # A conftest may put any folder of the project on `sys.path`.
        folders = set(self._folders_holding.get(top, ()))
        if top in sys.stdlib_module_names:
            folders = {it for it in folders if not self._existing(it, "__init__.py")}
        else:
            folders.update(self.search_path(top))
        for folder in folders:
            yield from self._files_along(folder, parts)

    def _search_path(self, top: str) -> list[str]:
        """Returns the folders from which a top-level module can be imported."""
        found = [
            entry
            for entry in self._sys_path
            if (top in self._names_in(entry) and os.path.isdir(os.path.join(entry, top)))
            or self._existing(entry, f"{top}.py")
        ]
        # An editable install may use a finder. For a top-level name, `find_spec` imports nothing.
        with contextlib.suppress(ImportError, ValueError):
            if not found and (spec := importlib.util.find_spec(top)):
                places = spec.submodule_search_locations or [spec.origin or ""]
                found = [os.path.dirname(place) for place in places]
        return found

    def _files_along(self, folder: str, parts: list[str]) -> Iterator[str]:
        for part in parts:
            names = self._names_in(folder)
            if part == "*":
                # `__all__` may name sub-modules.
                yield from (os.path.join(folder, name) for name in names if _is_helper(name))
                return
            yield from self._existing(folder, f"{part}.py")
            if part not in names:
                return
            folder = os.path.join(folder, part)
            yield from self._existing(folder, "__init__.py")

    def _existing(self, folder: str, name: str) -> list[str]:
        if name not in self._names_in(folder):
            return []
        path = os.path.join(folder, name)
        return [path] if self._is_file(path) else []

    @functools.cached_property
    def _folders_holding(self) -> dict[str, set[str]]:
        holders: dict[str, set[str]] = defaultdict(set)
        for path in self.project_files:
            folder, name = os.path.split(path.removesuffix(".py"))
            while name and folder not in holders[name] and len(folder) >= len(self._root) - 1:
                holders[name].add(folder)
                folder, name = os.path.split(folder)
        return holders


@functools.lru_cache(maxsize=8)
def module_finder(root: str, sys_path: tuple[str, ...]) -> ModuleFinder:
    """Returns a shared finder, so that all its users together walk the project only once."""
    return ModuleFinder(root, sys_path)


def _names_in(folder: str) -> frozenset[str]:
    try:
        return frozenset(os.listdir(folder))
    except OSError:
        return frozenset()


def _is_helper(name: str) -> bool:
    return name.endswith(".py") and not name.startswith(("test_", "conftest"))

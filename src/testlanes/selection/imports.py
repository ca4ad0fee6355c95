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


def loads_by_computed_name(text: str) -> bool:
    hints = ("importlib", "__import__", "runpy", "exec(")
    return any(hint in text for hint in hints) and bool(_LOADS_ANYTHING.search(text))


class ModuleFinder:
    def __init__(self, root: str, sys_path: Sequence[str]) -> None:
        self._root = root
        self._sys_path = [entry for entry in dict.fromkeys(sys_path) if os.path.isdir(entry)]
        self._findable: dict[str, bool] = {}
        self._submodules: dict[str, bool] = {}
        self._folder_contents: dict[str, frozenset[str]] = {}
        self._is_file: dict[str, bool] = {}
        self._search_paths: dict[str, list[str]] = {}
        self._found: dict[str, frozenset[str]] = {}

    @functools.cached_property
    def project_files(self) -> list[str]:
        def is_skipped(name: str) -> bool:
            return name.startswith(".") or name in _NOT_THE_PROJECT

        found = paths.walk(self._root, is_skipped, follows_links=True)
        return [
            os.path.join(it, name)
            for it, _, names in found
            for name in names
            if name.endswith(".py")
        ]

    def files_for(self, name: str, importer: str) -> frozenset[str]:
        """Every file that importing `name` may run, its packages' included."""
        if name.startswith("."):
            folder = importer
            for _ in range(len(name) - len(name.lstrip("."))):
                folder = os.path.dirname(folder)
            parts = [part for part in name.split(".") if part]
            return frozenset(
                [*self._existing(folder, "__init__.py"), *self._files_along(folder, parts)]
            )
        if name not in self._found:
            self._found[name] = frozenset(self._files_for_absolute(name.split(".")))
        return self._found[name]

    def is_findable(self, package: str) -> bool:
        if package not in self._findable:
            is_known = package in sys.stdlib_module_names or package in self._folders_holding
            self._findable[package] = is_known or bool(self.search_path(package))
        return self._findable[package]

    def is_submodule(self, name: str) -> bool:
        if name not in self._submodules:
            top, *rest = name.split(".")
            places = [os.path.join(folder, top, *rest) for folder in self.search_path(top)]
            self._submodules[name] = any(
                os.path.isdir(it) or os.path.isfile(it + ".py") for it in places
            )
        return self._submodules[name]

    def _files_for_absolute(self, parts: list[str]) -> Iterator[str]:
        top = parts[0]
        if not top.isidentifier() or top in ("pytest", "_pytest"):
            return
        # Any folder of the project may be on the path, through a conftest's own doing.
        folders = set(self._folders_holding.get(top, ()))
        if top in sys.stdlib_module_names:
            folders = {it for it in folders if not self._existing(it, "__init__.py")}
        else:
            folders.update(self.search_path(top))
        for folder in folders:
            yield from self._files_along(folder, parts)

    def search_path(self, top: str) -> list[str]:
        if top in self._search_paths:
            return self._search_paths[top]
        found = [
            entry
            for entry in self._sys_path
            if (top in self._names_in(entry) and os.path.isdir(os.path.join(entry, top)))
            or self._existing(entry, f"{top}.py")
        ]
        # An editable install may have a finder instead. A top-level name imports nothing.
        with contextlib.suppress(ImportError, ValueError):
            if not found and (spec := importlib.util.find_spec(top)):
                places = spec.submodule_search_locations or [spec.origin or ""]
                found = [os.path.dirname(place) for place in places]
        self._search_paths[top] = found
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
        if path not in self._is_file:
            self._is_file[path] = os.path.isfile(path)
        return [path] if self._is_file[path] else []

    def _names_in(self, folder: str) -> frozenset[str]:
        if folder not in self._folder_contents:
            try:
                self._folder_contents[folder] = frozenset(os.listdir(folder))
            except OSError:
                self._folder_contents[folder] = frozenset()
        return self._folder_contents[folder]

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
    """The pre-scan, the preloads and the implicit imports share one walk of the project."""
    return ModuleFinder(root, sys_path)


def _is_helper(name: str) -> bool:
    return name.endswith(".py") and not name.startswith(("test_", "conftest"))

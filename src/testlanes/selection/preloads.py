"""Finds the modules that each of some test files imports anyway, before it does anything else."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator

from testlanes.model.plan import Listing
from testlanes.selection.imports import ModuleFinder, is_installed
from testlanes.selection.side_effects import may_have_side_effects
from testlanes.selection.source import leading_imports, read_source
from testlanes.system import paths


def common_imports(root: str, listing: Listing, files: Iterable[str]) -> list[str]:
    """In the order of the first file. `files` are absolute paths."""
    reader = _Reader(root, listing)
    common: dict[str, None] | None = None
    folders = set()
    for path in files:
        own = reader.imports_of_process(path)
        common = own if common is None else {name: None for name in common if name in own}
        folders.add(os.path.dirname(path))
        if not common:
            return []
    return [name for name in common or () if reader.may_preload(name, folders)]


class _Reader:
    def __init__(self, root: str, listing: Listing) -> None:
        self._root, self._listing = root, listing
        self._may_have_side_effects = functools.cache(may_have_side_effects)
        self._finder = ModuleFinder(root, listing.options.sys_path)
        self._direct: dict[str, list[str]] = {}

    def imports_of_process(self, path: str) -> dict[str, None]:
        found: dict[str, None] = {}
        if self._listing.files[path] != "other":
            conftests = [it for it in self._listing.conftests if _is_above(it, path)]
            for source in (*conftests, path):
                if not self._follow(source, found, set()):
                    break
                if source != path and self._may_have_side_effects(source, is_for_tests=True):
                    break
        return found

    def may_preload(self, name: str, test_folders: set[str]) -> bool:
        top, *rest = name.split(".")
        if top in sys.stdlib_module_names or top in ("pytest", "_pytest") or _is_for_tests(name):
            return False
        homes = self._finder.search_path(top)
        # pytest may put a test's own folder first on the path.
        is_shadowed = any(
            os.path.exists(os.path.join(folder, top + suffix))
            for folder in test_folders.difference(homes)
            for suffix in ("", ".py")
            if not os.path.exists(os.path.join(folder, "__init__.py"))
        )
        return bool(homes) and not is_shadowed and (not rest or self._finder.is_submodule(name))

    def _follow(self, source: str, found: dict[str, None], seen: set[str]) -> bool:
        """Adds its first imports, and its helpers'. False after one with side effects."""
        seen.add(source)
        if source not in self._direct:
            self._direct[source] = list(_absolute_imports(source))
        for name in self._direct[source]:
            found |= dict.fromkeys(_with_parents(name))
            for module in sorted(self._finder.files_for(name, source) - seen):
                if is_installed(module):
                    continue
                is_helper = _is_for_tests(name) and _is_for_tests(self._name_of(module))
                if is_helper and not self._follow(module, found, seen):
                    return False
                if self._may_have_side_effects(module, is_for_tests=is_helper):
                    return False
        return True

    def _name_of(self, module: str) -> str:
        return paths.relative(module, self._root).removesuffix(".py").replace("/", ".")


def _absolute_imports(source: str) -> Iterator[str]:
    """Its own package comes first, as it does in Python."""
    package: list[str] = []
    folder = os.path.dirname(source)
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder):
        folder, name = os.path.split(folder)
        package.insert(0, name)
    if package:
        yield ".".join(package)
    for name in leading_imports(read_source(source)):
        level = len(name) - len(name.lstrip("."))
        if level == 0:
            yield name
        elif level <= len(package):
            yield ".".join([*package[: len(package) - level + 1], name[level:]]).rstrip(".")


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _is_for_tests(name: str) -> bool:
    """pytest must import those itself, to rewrite their assertions."""
    return any(
        part.startswith(("test", "conftest")) or part.endswith("_test") for part in name.split(".")
    )


def _is_above(conftest: str, path: str) -> bool:
    return path.startswith(os.path.dirname(conftest) + os.sep)

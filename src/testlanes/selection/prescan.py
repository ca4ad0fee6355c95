"""The pre-scan: tells from source text alone whether a file may have a test that `-m` matches.

In doubt the answer is yes. A marker "reaches" a file if the file, or a module that it
imports, applies the marker.
"""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from testlanes.model.errors import UsageError
from testlanes.model.plan import Listing
from testlanes.selection.expression import Expression, Name, columns, names_in, truth_table
from testlanes.selection.file_marks import EVALUATES, LARGEST_PARSED, marks_in
from testlanes.selection.imports import (
    is_beneath,
    is_installed,
    loads_by_computed_name,
    module_finder,
)
from testlanes.selection.marks import COMPUTED, MarkReader, Marks
from testlanes.selection.source import imported_names, names_loaded_by_text, parse_file, read_source
from testlanes.system import paths

_MAX_FREE_NAMES = 16
_PLAIN_MARK = re.compile(r"(?:@|pytest\.)mark\.(\w+)")
# Most hooks of a conftest see only its own folder. This hook, and any plugin, see all tests.
_MAY_SEE_ALL_TESTS = re.compile(r"pytest_collection_modifyitems|\.register\(|import \*")

# The path and line that apply each marker which may reach a file.
Reach = dict[str, tuple[str, int]]


def far_reaching_conftests(listing: Listing, files: Collection[str]) -> list[str]:
    """Returns the conftests whose hooks may see tests that lie outside their own folder."""
    return [
        path
        for path in listing.conftests
        if path not in listing.initial_conftests and path not in listing.broken
        if not all(is_beneath(file, path) for file in files)
        if _MAY_SEE_ALL_TESTS.search(read_source(path))
    ]


class Prescan:
    """Works out which of `names` may reach each of `files`, which are absolute paths."""

    def __init__(
        self, root: str, listing: Listing, names: Collection[str], files: Iterable[str]
    ) -> None:
        self._root, self._listing = root, listing
        self._names = frozenset(names)
        self._finder = module_finder(root, listing.options.sys_path)
        self._marks: dict[str, Marks] = {}
        self._importers: dict[str, set[str]] = defaultdict(set)
        self._reach: dict[str, Reach] = defaultdict(dict)
        self._sees_all_tests: set[str] = set(listing.plugins)
        self._with_unregistered_marker: set[str] = set()
        self.notes: list[str] = []
        python_files = [path for path in files if listing.files[path] != "other"]
        self._follow_imports([*python_files, *listing.conftests, *listing.plugins])
        self._propagate_to_importers()
        # The conftests and plugins that a marker reaches, whose hooks may mark other files' tests.
        self._hooks = [it for it in (*listing.conftests, *listing.plugins) if self._reach.get(it)]

    def may_match(self, expression: Expression, path: str) -> bool:
        kind = self._listing.files[path]
        if kind == "other" or path in self._with_unregistered_marker:
            return True
        certain = self._marks[path].on_every_test if kind == "module" else frozenset()
        possible = set(self._reach.get(path, ()))
        if _can_hold(expression, frozenset(possible), certain):
            return True
        hooks = [hook for hook in self._hooks if self._can_mark(hook, path)]
        possible.update(name for hook in hooks for name in self._reach[hook])
        if not _can_hold(expression, frozenset(possible), certain):
            return False
        for hook in hooks:
            self._note_why_files_are_kept(hook, expression)
        return True

    def may_apply(self, path: str, names: Collection[str]) -> bool:
        return bool(names) and not self._reach.get(path, {}).keys().isdisjoint([COMPUTED, *names])

    def spelled_in(self, path: str) -> set[str]:
        """Returns those of `names` that the file itself applies."""
        return self._marks.get(path, Marks()).applied.keys() & self._names

    def is_known(self, name: str) -> bool:
        """Returns whether a scanned file, or one of the project, applies or registers a marker."""
        return self._any_uses(name, self._marks) or self._any_uses(name, self._finder.project_files)

    def is_registered_in_source(self, name: str) -> bool:
        return any(name in marks.registered for marks in self._marks.values())

    def computed_somewhere(self) -> str:
        """Returns a `path:line` that applies a marker by a computed name, if there is one."""
        place = next((it[COMPUTED] for it in self._reach.values() if COMPUTED in it), None)
        return self._shown(place) if place else ""

    def spelled_names(self) -> set[str]:
        found = set()
        for path in self._finder.project_files:
            with contextlib.suppress(UsageError):
                found.update(re.findall(r"mark\.(\w+)", read_source(path)))
        return found

    def _any_uses(self, name: str, paths: Iterable[str]) -> bool:
        found = map(self._marks_if_readable, list(paths))
        return any(name in marks.applied or name in marks.registered for marks in found)

    def _marks_if_readable(self, path: str) -> Marks:
        with contextlib.suppress(UsageError):
            if path not in self._marks:
                is_test_file = path in self._listing.files
                self._marks[path] = marks_in(path, read_source(path), self._names, is_test_file)
        return self._marks.get(path, Marks())

    def _follow_imports(self, starts: list[str]) -> None:
        """Scans these files and all that they import, and records who imports whom."""
        waiting, seen = starts[:], set(starts)
        loaders = []  # files that import by a computed name, and so may import any helper
        while waiting:
            path = waiting.pop()
            is_test_file = path in self._listing.files
            installed = is_installed(path) and not is_test_file
            text = read_source(path) if path.endswith(".py") or is_test_file else ""
            self._marks[path] = marks_in(path, text, self._names, is_test_file)
            if is_test_file and self._breaks_strict_markers(path, text):
                self._with_unregistered_marker.add(path)
            if path in self._listing.conftests and _MAY_SEE_ALL_TESTS.search(text):
                self._sees_all_tests.add(path)
            names = list(imported_names(text, skip_functions=installed))
            if not installed:
                names += names_loaded_by_text(text)
                if EVALUATES.search(text):
                    names += _imports_in_strings(text)
                if loads_by_computed_name(text) and (is_test_file or "pytest" in text):
                    loaders.append(path)
            if is_test_file or (not installed and "sys.path" in text):
                self._assume_marks_from_missing_imports(path, names)
            for name in names:
                for imported in self._finder.files_for(name, path):
                    self._importers[imported].add(path)
                    if imported not in seen:
                        seen.add(imported)
                        waiting.append(imported)
        if not loaders:
            return
        for path in self._finder.project_files:
            if path not in self._listing.files and os.path.basename(path) != "conftest.py":
                self._marks_if_readable(path)
                self._importers[path].update(loaders)

    def _breaks_strict_markers(self, path: str, text: str) -> bool:
        """Returns whether pytest would refuse a marker, which may be a typo of the wanted one."""
        listing = self._listing
        # A conftest that could not be loaded has not registered its markers.
        if not listing.options.strict_markers or listing.broken:
            return False
        unknown = set(_PLAIN_MARK.findall(text)).difference(listing.markers)
        if unknown and len(text) > LARGEST_PARSED:
            return True
        tree = parse_file(path) if unknown else None
        return tree is not None and not unknown.isdisjoint(MarkReader(tree).marks().applied)

    def _assume_marks_from_missing_imports(self, path: str, imports: list[str]) -> None:
        """Assumes that a module which we cannot find may give the file any marker."""
        # The file itself, or an override, may still put the module on the path.
        packages = {name.partition(".")[0] for name in imports} - {""}
        unseen = [it for it in packages if not self._finder.is_findable(it)]
        if unseen and os.path.getsize(path) > LARGEST_PARSED:
            self._marks[path] = Marks({COMPUTED: 1})
            return
        tree = parse_file(path) if unseen else None
        if tree and (line := MarkReader(tree).first_line_taking_marks_from(unseen)):
            marks = self._marks[path]
            self._marks[path] = replace(marks, applied={COMPUTED: line} | marks.applied)

    def _propagate_to_importers(self) -> None:
        """Carries each marker from the module that applies it to all that import it."""
        for source, marks in self._marks.items():
            for name, line in marks.applied.items():
                waiting = [source]
                while waiting:
                    path = waiting.pop()
                    if name not in self._reach[path]:
                        self._reach[path][name] = source, line
                        waiting += self._importers.get(path, ())

    def _can_mark(self, hook: str, path: str) -> bool:
        return hook in self._sees_all_tests or is_beneath(path, hook)

    def _note_why_files_are_kept(self, hook: str, expression: Expression) -> None:
        names = {COMPUTED, *(marker.name for marker in names_in(expression))}
        for name in sorted(names.intersection(self._reach[hook])):
            what = "a marker whose name is computed" if name == COMPUTED else f"the marker {name}"
            where = "" if hook in self._sees_all_tests else f" under {self._shown_folder(hook)}"
            place = self._shown(self._reach[hook][name])
            note = f"{place} applies {what}, so the pre-scan keeps every file{where}"
            if note not in self.notes:
                self.notes.append(note)

    def _shown(self, place: tuple[str, int]) -> str:
        return f"{place[0].removeprefix(self._root + os.sep)}:{place[1]}"

    def _shown_folder(self, path: str) -> str:
        return paths.relative(os.path.dirname(path), self._root) + "/"


@functools.lru_cache(maxsize=1024)
def _can_hold(expression: Expression, possible: frozenset[str], certain: frozenset[str]) -> bool:
    """Returns whether a test with all `certain` markers, and any of `possible`, can match."""

    def is_free(marker: Name) -> bool:
        if marker.name in certain:
            return bool(marker.arguments)
        return marker.name in possible or COMPUTED in possible

    free = list(dict.fromkeys(filter(is_free, names_in(expression))))
    if len(free) > _MAX_FREE_NAMES:
        return True
    tables, always = columns(len(free))
    table_of = {it: always if it.name in certain else 0 for it in names_in(expression)}
    table_of.update(zip(free, tables, strict=True))
    return bool(truth_table(expression, table_of.__getitem__, always))


def _imports_in_strings(text: str) -> list[str]:
    """Returns the imports inside string literals too, for code that is handed to `exec`."""
    return list(imported_names(re.sub(r"""\\n|["']""", "\n", text)))

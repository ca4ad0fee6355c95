"""Finds the sub-modules that a test file uses, but leaves to another test file to import.

After `import pkg`, `pkg.sub` works only if something has imported it. In one process any test
module will do, so suites come to depend on that without knowing.
"""

import ast
import contextlib
import re
from collections.abc import Iterable, Iterator

from testlanes.model.errors import UsageError
from testlanes.model.plan import Listing
from testlanes.selection import source
from testlanes.selection.imports import ModuleFinder, module_finder


def implicit_imports(root: str, listing: Listing, files: Iterable[str]) -> dict[str, list[str]]:
    finder = module_finder(root, listing.options.sys_path)
    used = {path: _used_but_not_imported(text, finder) for path, text in _sources(listing, files)}
    if not any(used.values()):
        return {}
    imported: set[str] = set()
    for _, text in _sources(listing, listing.files):
        imported |= _submodules(source.imported_names(text, skip_functions=True))
    return {path: sorted(names & imported) for path, names in used.items()}


def _used_but_not_imported(text: str, finder: ModuleFinder) -> set[str]:
    code = source.code_only(text)
    # The module that each plain `import` makes available, by its name in this file.
    modules = {}
    for statement in source.import_statements(code):
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                module = alias.name if alias.asname else alias.name.partition(".")[0]
                modules[alias.asname or module] = module
    used = {
        module + attributes
        for local, module in modules.items()
        for attributes in re.findall(rf"{local}(?<![\w.]{local})((?:\.\w+)+)", code)
    }
    reached = set(filter(finder.is_submodule, _submodules(used)))
    if not reached:
        return reached
    # A sub-module that the file imports anywhere, even inside a test, is not implicit.
    return reached - _submodules(source.imported_names(code))


def _submodules(names: Iterable[str]) -> set[str]:
    """Returns the dotted names and their parents, without the top-level packages."""
    return {module for name in names for module in source.with_parents(name)[1:]}


def _sources(listing: Listing, files: Iterable[str]) -> Iterator[tuple[str, str]]:
    for path in files:
        with contextlib.suppress(UsageError):
            if listing.files[path] != "other":
                yield path, source.read_source(path)

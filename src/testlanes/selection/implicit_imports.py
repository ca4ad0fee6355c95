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
from testlanes.selection.imports import ModuleFinder, module_finder
from testlanes.selection.source import code_only, import_statements, imported_names, read_source


def implicit_imports(root: str, listing: Listing, files: Iterable[str]) -> dict[str, list[str]]:
    finder = module_finder(root, listing.options.sys_path)
    used = {path: _used_but_not_imported(text, finder) for path, text in _sources(listing, files)}
    if not any(used.values()):
        return {}
    imported = {
        package
        for _, text in _sources(listing, listing.files)
        for name in imported_names(text, skip_functions=True)
        for package in _with_parents(name)
    }
    return {path: sorted(names & imported) for path, names in used.items()}


def _used_but_not_imported(text: str, finder: ModuleFinder) -> set[str]:
    code = code_only(text)
    packages = {
        alias.asname or alias.name.partition(".")[0]: (
            alias.name if alias.asname else alias.name.partition(".")[0]
        )
        for statement in import_statements(code)
        if isinstance(statement, ast.Import)
        for alias in statement.names
    }
    reached = {
        name
        for local, package in packages.items()
        for attributes in set(re.findall(rf"{local}(?<![\w.]{local})((?:\.\w+)+)", code))
        for name in _with_parents(package + attributes)
        if finder.is_submodule(name)
    }
    # One that the file imports anywhere, even in a test, is its own business.
    own = (package for name in imported_names(code) for package in _with_parents(name))
    return reached and reached.difference(own)


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(2, len(parts) + 1)]


def _sources(listing: Listing, files: Iterable[str]) -> Iterator[tuple[str, str]]:
    for path in files:
        with contextlib.suppress(UsageError):
            if listing.files[path] != "other":
                yield path, read_source(path)

"""Finds the modules that each of some test files imports anyway, before it does anything else."""

import ast
import functools
import os
import sys
from collections.abc import Iterable, Iterator

from testlanes.model.plan import Listing
from testlanes.selection.imports import is_beneath, is_installed, module_finder
from testlanes.selection.source import (
    bound_by_import,
    leading_imports,
    parse_file,
    read_source,
    with_parents,
)
from testlanes.system import paths

# The hooks that run before a test module is imported.
_EARLY_HOOKS = (
    *("pytest_addoption", "pytest_addhooks", "pytest_plugin_registered", "pytest_cmdline_main"),
    *("pytest_configure", "pytest_sessionstart", "pytest_collection", "pytest_collectstart"),
    *("pytest_ignore_collect", "pytest_collect_file", "pytest_pycollect_makemodule"),
)
# Assignments that are no obstacle: the listing reports them, and a preload is given the same
# changes or is checked against them.
_CHANGES_SEEN_BY_LISTING = ("os.environ", "sys.path[")
_PATCHING_CALLS = ("setattr", "patch", "register_assert_rewrite", "sys.modules.", "sys.meta_path.")


def common_imports(root: str, listing: Listing, files: Iterable[str]) -> list[str]:
    """Returns the modules to preload for these absolute paths, in the first file's import order."""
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
        self._may_have_side_effects = functools.cache(_may_have_side_effects)
        self._finder = module_finder(root, listing.options.sys_path)
        self._absolute_imports = functools.cache(lambda source: list(_absolute_imports(source)))

    def imports_of_process(self, path: str) -> dict[str, None]:
        found: dict[str, None] = {}
        if self._listing.files[path] != "other":
            conftests = [it for it in self._listing.conftests if is_beneath(path, it)]
            for source in (*conftests, path):
                if not self._follow(source, found, set()):
                    break
                if source != path and self._may_have_side_effects(source, is_test_code=True):
                    break
        return found

    def may_preload(self, name: str, test_folders: set[str]) -> bool:
        top, *rest = name.split(".")
        if top in sys.stdlib_module_names or top in ("pytest", "_pytest") or _is_test_code(name):
            return False
        providers = self._finder.search_path(top)
        # pytest may put a test's own folder first on the path.
        is_shadowed = any(
            os.path.exists(os.path.join(folder, top + suffix))
            for folder in test_folders.difference(providers)
            for suffix in ("", ".py")
            if not os.path.exists(os.path.join(folder, "__init__.py"))
        )
        return bool(providers) and not is_shadowed and (not rest or self._finder.is_submodule(name))

    def _follow(self, source: str, found: dict[str, None], seen: set[str]) -> bool:
        """Adds the leading imports of a file and its helpers. Returns False at a side effect."""
        seen.add(source)
        for name in self._absolute_imports(source):
            found |= dict.fromkeys(with_parents(name))
            for module in sorted(self._finder.files_for(name, source) - seen):
                if is_installed(module):
                    continue
                is_helper = _is_test_code(name) and _is_test_code(self._name_of(module))
                if is_helper and not self._follow(module, found, seen):
                    return False
                if self._may_have_side_effects(module, is_test_code=is_helper):
                    return False
        return True

    def _name_of(self, module: str) -> str:
        return paths.relative(module, self._root).removesuffix(".py").replace("/", ".")


def _absolute_imports(source: str) -> Iterator[str]:
    """Yields the file's own package, which Python imports first, and then its leading imports."""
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


def _is_test_code(name: str) -> bool:
    """Returns whether pytest must import the module itself, to rewrite its assertions."""
    return any(
        part.startswith(("test", "conftest")) or part.endswith("_test") for part in name.split(".")
    )


def _may_have_side_effects(path: str, *, is_test_code: bool) -> bool:
    """Returns whether the file may patch other modules. In test code, any library call may."""
    if (tree := parse_file(path)) is None:
        return True
    nodes = list(_nodes_run_early(tree))
    imported = dict(pair for node in nodes for pair in bound_by_import(node))
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            if _root(node) in imported and not ast.unparse(node).startswith(
                _CHANGES_SEEN_BY_LISTING
            ):
                return True
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            package = imported.get(_root(node.value.func), "sys")
            is_foreign = package not in sys.stdlib_module_names and package != "pytest"
            function = ast.unparse(node.value.func)
            if (is_test_code and is_foreign) or any(it in function for it in _PATCHING_CALLS):
                return True
    return False


def _nodes_run_early(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        is_function = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        if not is_function or getattr(child, "name", "") in _EARLY_HOOKS:
            yield child
            yield from _nodes_run_early(child)


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""

"""Whether a module may change what a later import gives. Nothing is preloaded past one."""

import ast
import sys
from collections.abc import Iterator

from testlanes.selection.source import parse_file

# These run before a test module is imported.
_EARLY_HOOKS = (
    *("pytest_addoption", "pytest_addhooks", "pytest_plugin_registered", "pytest_cmdline_main"),
    *("pytest_configure", "pytest_sessionstart", "pytest_collection", "pytest_collectstart"),
    *("pytest_ignore_collect", "pytest_collect_file", "pytest_pycollect_makemodule"),
)
# The listing shows what was done to these, and a preload gets or is held against that.
_SEEN_ANYWAY = ("os.environ", "sys.path[")
_PATCHING_CALLS = ("setattr", "patch", "register_assert_rewrite", "sys.modules.", "sys.meta_path.")


def may_have_side_effects(path: str, *, is_for_tests: bool) -> bool:
    """Any module may by assigning to another's attributes. A test's helper may by any call, too."""
    if (tree := parse_file(path)) is None:
        return True
    nodes = list(_run_early(tree))
    imported = dict(pair for node in nodes for pair in _imported_by(node))
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            if _root(node) in imported and not ast.unparse(node).startswith(_SEEN_ANYWAY):
                return True
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            package = imported.get(_root(node.value.func), "sys")
            is_foreign = package not in sys.stdlib_module_names and package != "pytest"
            function = ast.unparse(node.value.func)
            if (is_for_tests and is_foreign) or any(it in function for it in _PATCHING_CALLS):
                return True
    return False


def _run_early(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        is_function = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        if not is_function or getattr(child, "name", "") in _EARLY_HOOKS:
            yield child
            yield from _run_early(child)


def _imported_by(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that it binds, with the package that the name is from."""
    for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
        source = getattr(node, "module", alias.name) or ""
        yield alias.asname or alias.name.partition(".")[0], source.partition(".")[0]


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""

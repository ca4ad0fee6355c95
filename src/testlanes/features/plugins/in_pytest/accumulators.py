"""Finds where a conftest gathers what happens in its own process."""

import ast
from collections.abc import Iterator

_MAKERS = {"list", "dict", "set", "deque", "defaultdict", "Counter", "OrderedDict"}


def assigned_in(source: bytes) -> set[str]:
    """Variables of the module, attributes and stash keys that start out empty, or at zero."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return set()
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and _is_empty(node.value):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names |= {name for target in targets for name in _names(target, node in tree.body)}
    return names


def _is_empty(value: ast.expr | None) -> bool:
    match value:
        case ast.List(elts=[]) | ast.Dict(keys=[]):
            return True
        case ast.Constant(value=0):
            return True
        case ast.Call(func=ast.Name(id=maker) | ast.Attribute(attr=maker)):
            return maker in _MAKERS
    return False


def _names(target: ast.expr, is_global: bool) -> Iterator[str]:
    match target:
        case ast.Name(id=name) if is_global:
            yield name
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Name(id=name)):
            yield name

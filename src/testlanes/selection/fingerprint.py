"""Digests of whatever decides which tests a run has. Shards prove a whole only if theirs agree."""

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path

from testlanes.selection.source import parse_file

_COLLECTION_HOOKS = ("pytest_collect", "pytest_pycollect", "pytest_generate_tests", "pytest_itemc")


def of_value(value: object) -> str:
    """A digest, since an option's value may be a secret."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def of_file(path: str) -> str:
    # git may check a file out with either line ending.
    return hashlib.sha256(Path(path).read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def variables_that_select(conftest: str) -> set[str]:
    """Those that its collection hooks read, themselves or through the module's other names."""
    tree = parse_file(conftest)
    definitions: dict[str, list[ast.stmt]] = {}
    for statement in tree.body if tree else ():
        for name in _names_defined_by(statement):
            definitions.setdefault(name, []).append(statement)
    waiting = [name for name in definitions if name.startswith(_COLLECTION_HOOKS)]
    variables: set[str] = set()
    while waiting:
        for statement in definitions.pop(waiting.pop(), ()):
            for node in ast.walk(statement):
                waiting += [node.id] if isinstance(node, ast.Name) else []
                variables.update(_variable_read_by(node))
    return variables


def _names_defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _variable_read_by(node: ast.AST) -> Iterator[str]:
    match node:
        case (
            ast.Call(source, [ast.Constant(str(name)), *_])
            | ast.Subscript(source, ast.Constant(str(name)))
            | ast.Compare(ast.Constant(str(name)), _, [source])
        ) if ast.unparse(source).endswith(("environ", "environ.get", "getenv")):
            yield name

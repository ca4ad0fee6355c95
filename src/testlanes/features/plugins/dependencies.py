"""Reads from a file's text how its markers make it depend on the tests of other files."""

import ast
from dataclasses import dataclass, field

from testlanes.selection.source import parse_file, read_source

_WIDE_SCOPES = ("session", "package")


@dataclass
class Dependencies:
    # The names that its `dependency` markers give, and those that they look for in any file.
    names: set[str] = field(default_factory=set)
    depends_on: set[str] = field(default_factory=set)
    # The tests that its `order` markers put it before or after, and their positions.
    neighbours: set[str] = field(default_factory=set)
    positions: set[str] = field(default_factory=set)


def dependencies_in(path: str) -> Dependencies:
    dependencies, text = Dependencies(), read_source(path)
    tree = parse_file(path) if "depend" in text or "order(" in text else None
    for call in (node for node in ast.walk(tree or ast.Pass()) if isinstance(node, ast.Call)):
        function = ast.unparse(call.func)
        given = {keyword.arg: _texts(keyword.value) for keyword in call.keywords}
        is_wide = not set(_WIDE_SCOPES).isdisjoint(given.get("scope", ()))
        if function.endswith("mark.dependency"):
            dependencies.names.update(given.get("name", ()))
            dependencies.depends_on.update(given.get("depends", ()) if is_wide else ())
        elif function.endswith("mark.depends"):
            dependencies.names.update(given.get("name", ()))
            dependencies.depends_on.update(given.get("on", ()))
        elif function.endswith("depends") and is_wide and call.args[1:]:
            dependencies.depends_on.update(_texts(call.args[1]))
        elif function.endswith("mark.order"):
            dependencies.neighbours.update(given.get("before", ()), given.get("after", ()))
            indexes = [*call.args, *(it.value for it in call.keywords if it.arg == "index")]
            dependencies.positions.update(map(ast.unparse, indexes))
    return dependencies


def _texts(node: ast.AST) -> list[str]:
    constants = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
    return [value for value in constants if isinstance(value, str)]

"""Reads, from one module's syntax tree, which markers it applies."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from testlanes.selection.source import bound_by_import, last_name, string_value

# Stands for a marker whose name is only known when the code runs.
COMPUTED = "*"

_MAY_HOLD_MARKS = re.compile(r"\*|pytestmark|[tT]est")
_TAKE_A_CONDITION = ("skipif", "skipIf", "skipUnless")
_MARK_CLASSES = ("Mark", "MarkDecorator", "MarkGenerator")


@dataclass(frozen=True)
class Marks:
    # The first line that applies each marker.
    applied: dict[str, int] = field(default_factory=dict)
    # Attributes that are markers if their owner, which comes from elsewhere, is `pytest.mark`.
    suspected: dict[str, int] = field(default_factory=dict)
    on_every_test: frozenset[str] = frozenset()
    registered: frozenset[str] = frozenset()


class MarkReader:
    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self._nodes = list(ast.walk(tree))
        self._aliases = {"mark"}
        self._pytest_names = {"pytest"}
        self._imported: set[str] = set()
        # What each name is assigned. None stands for a binding that is not a plain assignment.
        self._bindings: dict[str, list[ast.expr | None]] = defaultdict(list)
        self._find_bindings()
        if "*" in self._imported and self._uses_a_global_mark():
            # A star import may have brought in `pytest.mark`, even if `mark` is also bound here.
            self._imported.add("mark")
        self._pytest_mark_nodes = set(filter(self._is_pytest_mark, self._nodes))

    def marks(self) -> Marks:
        applied: dict[str, int] = {}
        suspected: dict[str, int] = {}
        for node in self._nodes:
            for name in self._applied_by(node):
                line = getattr(node, "lineno", 1)
                applied[name] = min(line, applied.get(name, line))
            match node:
                case ast.Attribute(owner, str(name)) | ast.Call(
                    ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]
                ) if _root_name(owner) in self._imported:
                    suspected.setdefault(name, node.lineno)
        return Marks(applied, suspected, self._on_every_test(), frozenset(self._registered()))

    def tests(self) -> dict[str, set[str]]:
        """Returns each test that the file defines, with the markers that are written on it."""
        return dict(self._tests_in(self._tree.body, "", set()))

    def first_line_taking_marks_from(self, packages: Collection[str]) -> int | None:
        """Returns the first line that uses a base class, decorator, mark or test of `packages`."""
        names = set()
        for node in self._nodes:
            for name, package in bound_by_import(node):
                if package in packages:
                    names.add(name)
                    if isinstance(node, ast.ImportFrom) and _MAY_HOLD_MARKS.match(name):
                        return node.lineno
        used = [it for node in self._nodes for it in getattr(node, "bases", ())]
        used += [it for node in self._nodes for it in getattr(node, "decorator_list", ())]
        used += filter(None, self._bindings.get("pytestmark", ()))
        lines = [it.lineno for it in used if names.intersection(_names_that_may_give_marks(it))]
        return min(lines, default=None)

    def _find_bindings(self) -> None:
        assigned = set()
        for node in self._nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._note_import(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                for target in targets:
                    if isinstance(target, ast.Name):
                        assigned.add(target)
                        self._bindings[target.id].append(node.value)
                        if self._looks_like_pytest_mark(node.value):
                            self._aliases.add(target.id)
            elif node not in assigned and (name := _name_bound_by(node)):
                self._bindings[name].append(None)

    def _uses_a_global_mark(self) -> bool:
        uses = {it for it in self._nodes if isinstance(it, ast.Name) and it.id == "mark"}
        for function in self._nodes:
            if uses and isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                inside = [it for part in (function.args, *function.body) for it in ast.walk(part)]
                if any(_name_bound_by(node) == "mark" for node in inside):
                    uses.difference_update(it for part in function.body for it in ast.walk(part))
        return bool(uses)

    def _note_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias, (name, package) in zip(node.names, bound_by_import(node), strict=True):
            self._bindings[name].append(None)
            if alias.name == "mark":
                self._aliases.add(name)
                self._imported.add(name)
            elif alias.name == "pytest":
                self._pytest_names.add(name)
            elif package not in sys.stdlib_module_names:
                self._imported.add(name)

    def _looks_like_pytest_mark(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute):
            return node.attr in ("mark", "MARK_GEN")
        return isinstance(node, ast.Name) and node.id in self._aliases

    def _is_pytest_mark(self, node: ast.AST) -> bool:
        # A local `mark`, as in `for mark in item.iter_markers()`, is something else.
        if isinstance(node, ast.Attribute):
            return node.attr == "mark" and _root_name(node) in self._pytest_names
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            values = self._bindings.get(node.id, [])
            is_alias = any(it and self._may_hold_pytest_mark(it, {node.id}) for it in values)
            may_be_imported = node.id in self._imported or not values
            return node.id in self._aliases and (is_alias or may_be_imported)
        return False

    def _may_hold_pytest_mark(self, value: ast.expr, seen: set[str]) -> bool:
        """Follows assignments such as `x = mark` back, to see if they start from `pytest.mark`."""
        if not (isinstance(value, ast.Name) and self._looks_like_pytest_mark(value)):
            return self._looks_like_pytest_mark(value)
        sources = self._bindings.get(value.id)
        if value.id in self._imported or not sources:
            return True
        return value.id not in seen and any(
            source and self._may_hold_pytest_mark(source, seen | {value.id}) for source in sources
        )

    def _may_come_from_pytest(self, node: ast.expr) -> bool:
        is_imported = self._looks_like_pytest_mark(node) and _root_name(node) in self._imported
        return is_imported or self._is_pytest_mark(node)

    def _applied_by(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Attribute):
            if self._looks_like_pytest_mark(node.value):
                yield COMPUTED if node.attr == "__getattr__" else node.attr
            return
        accounted_for: list[ast.AST] = []
        if isinstance(node, ast.Call):
            function = last_name(node.func)
            arguments = [*node.args, *(it.value for it in node.keywords)]
            if function in ("getattr", "hasattr") and len(arguments) > 1:
                accounted_for = [arguments[0]]
                if function == "getattr" and self._may_come_from_pytest(arguments[0]):
                    yield string_value(arguments[1]) or COMPUTED
            elif function == "add_marker" and arguments and not _marks_a_running_test(node):
                yield from self._names_added_by(arguments[0], set())
            elif function in _MARK_CLASSES and self._is_from_pytest(node.func):
                name = string_value(arguments[0]) if arguments else None
                yield name or COMPUTED
        elif isinstance(node, ast.Assign) and all(isinstance(it, ast.Name) for it in node.targets):
            accounted_for = [node.value]
        if self._pytest_mark_nodes and any(
            it in self._pytest_mark_nodes and it not in accounted_for
            for it in ast.iter_child_nodes(node)
        ):
            # `pytest.mark` itself is passed to other code, which may take any marker from it.
            yield COMPUTED

    def _is_from_pytest(self, function: ast.expr) -> bool:
        return _root_name(function) in self._pytest_names or any(
            isinstance(it, ast.ImportFrom) and "pytest" in (it.module or "") for it in self._nodes
        )

    def _names_added_by(self, node: ast.expr | None, seen: set[str]) -> Iterator[str]:
        """Yields the names that `add_marker(node)` gets as text. `mark.NAME` is found elsewhere."""
        if isinstance(node, ast.IfExp):
            yield from (
                *self._names_added_by(node.body, seen),
                *self._names_added_by(node.orelse, seen),
            )
        elif isinstance(node, ast.Name) and node.id not in seen:
            for value in self._bindings.get(node.id) or [None]:
                yield from self._names_added_by(value, seen | {node.id})
        elif isinstance(node, ast.Constant):
            if isinstance(node.value, str):
                yield node.value
        elif node is None or not self._literal_marker(node):
            yield COMPUTED

    def _literal_marker(self, node: ast.expr) -> str | None:
        while isinstance(node, ast.Call | ast.Attribute):
            if isinstance(node, ast.Attribute) and self._looks_like_pytest_mark(node.value):
                return node.attr
            if isinstance(node, ast.Call) and last_name(node.func) == "getattr" and node.args:
                return (
                    string_value(node.args[-1])
                    if self._looks_like_pytest_mark(node.args[0])
                    else None
                )
            node = node.func if isinstance(node, ast.Call) else node.value
        return None

    def _on_every_test(self) -> frozenset[str]:
        if len(self._bindings.get("pytestmark", [])) != 1 or "*" in self._bindings:
            return frozenset()
        if sum(last_name(node) == "pytestmark" for node in self._nodes) != 1:
            return frozenset()
        return frozenset(self._pytestmark(self._tree.body))

    def _pytestmark(self, body: list[ast.stmt]) -> set[str]:
        values = [it.value for it in body if isinstance(it, ast.Assign | ast.AnnAssign)]
        value = next((it for it in values if it in self._bindings.get("pytestmark", [])), None)
        if value is None:
            return set()
        items = value.elts if isinstance(value, ast.List) else [value]
        return set(filter(None, map(self._literal_marker, items)))

    def _registered(self) -> Iterator[str]:
        for node in self._nodes:
            if isinstance(node, ast.Call) and last_name(node.func) == "addinivalue_line":
                texts = [string_value(argument) or "" for argument in node.args]
                if len(texts) == 2 and texts[0] == "markers":
                    yield texts[1].split(":")[0].split("(")[0].strip()

    def _tests_in(
        self, body: list[ast.stmt], prefix: str, inherited: set[str]
    ) -> Iterator[tuple[str, set[str]]]:
        inherited = inherited | self._pytestmark(body)
        for node in body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                own = inherited | set(filter(None, map(self._literal_marker, node.decorator_list)))
                if isinstance(node, ast.ClassDef):
                    yield from self._tests_in(node.body, f"{prefix}{node.name}::", own)
                elif node.name.startswith("test"):
                    yield prefix + node.name, own


def _name_bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
            return name
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
            return node.name
    return None


def _names_that_may_give_marks(node: ast.AST) -> Iterator[str | None]:
    """Yields the names in an expression, except in conditions: `@skipIf(graphviz is None, ...)`."""
    match node:
        case ast.Compare() | ast.UnaryOp(ast.Not()):
            return
        case ast.Call(function) if last_name(function) in _TAKE_A_CONDITION:
            parts: Iterable[ast.AST] = [function]
        case _:
            parts = ast.iter_child_nodes(node)
    yield last_name(node)
    for part in parts:
        yield from _names_that_may_give_marks(part)


def _marks_a_running_test(call: ast.Call) -> bool:
    """Returns whether the call is `request.node.add_marker`, which comes too late for `-m`."""
    return ast.unparse(call.func) == "request.node.add_marker"


def _root_name(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None

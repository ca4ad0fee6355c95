"""Finds where a module looks in `sys.argv` for an argument that pytest was given."""

import ast
from collections.abc import Collection, Iterator

from testlanes.selection.source import parse_file, read_source

_READERS = ("argv", "orig_argv", "parse_known_args", "parse_args")
_PYTEST_OPTION_CALLS = ("addoption", "getoption", "getvalue")


def looks_in_argv(path: str, arguments: Collection[str]) -> Iterator[tuple[int, str]]:
    """The line and the option, for each option that it spells while it reads the command line."""
    text = read_source(path)
    options = {argument.partition("=")[0] for argument in arguments if argument.startswith("-")}
    if not any(word in text for word in _READERS) or not any(it in text for it in options):
        return
    nodes = list(ast.walk(tree)) if (tree := parse_file(path)) else []
    reading_lines = [line for node in nodes if (line := _line_if_it_reads_argv(node))]
    for_pytest = {
        argument
        for node in nodes
        if isinstance(node, ast.Call) and _name(node.func) in _PYTEST_OPTION_CALLS
        for argument in node.args
    }
    for node in nodes if reading_lines else ():
        if (
            isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and node not in for_pytest
        ):
            option, spelled_at = node.value.partition("=")[0], node.lineno
            if option in options:
                options.remove(option)
                yield min(reading_lines, key=lambda line: abs(line - spelled_at)), option


def _line_if_it_reads_argv(node: ast.AST) -> int | None:
    if isinstance(node, ast.Call):
        # Without a list of its own, argparse reads the command line.
        is_reading = _name(node.func) in _READERS[2:] and not node.args and not node.keywords
        return node.lineno if is_reading else None
    if isinstance(node, ast.Attribute | ast.Name) and _name(node) in _READERS[:2]:
        return node.lineno
    return None


def _name(node: ast.expr) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)

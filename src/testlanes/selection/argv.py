"""Finds where a module looks in `sys.argv` for an argument that pytest was given."""

import ast
from collections.abc import Collection, Iterator

from testlanes.selection.source import last_name, parse_file, read_source, string_value

_ARGV_NAMES = ("argv", "orig_argv")
_PARSING_CALLS = ("parse_known_args", "parse_args")
_PYTEST_OPTION_CALLS = ("addoption", "getoption", "getvalue")


def looks_in_argv(path: str, arguments: Collection[str]) -> Iterator[tuple[int, str]]:
    """Yields each option that the file spells out, with the nearest line that reads `sys.argv`."""
    text = read_source(path)
    options = {argument.partition("=")[0] for argument in arguments if argument.startswith("-")}
    may_read_argv = any(word in text for word in (*_ARGV_NAMES, *_PARSING_CALLS))
    if not (may_read_argv and any(it in text for it in options) and (tree := parse_file(path))):
        return
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
    reading_lines = [node.lineno for node in nodes if _reads_argv(node)]
    if not reading_lines:
        return
    for_pytest = {
        argument
        for node in nodes
        if isinstance(node, ast.Call) and last_name(node.func) in _PYTEST_OPTION_CALLS
        for argument in node.args
    }
    for node in nodes:
        option = (string_value(node) or "").partition("=")[0]
        if option in options and node not in for_pytest:
            options.remove(option)
            yield min(reading_lines, key=lambda line: abs(line - node.lineno)), option


def _reads_argv(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        # Without a list of its own, argparse reads the command line.
        return last_name(node.func) in _PARSING_CALLS and not node.args and not node.keywords
    return last_name(node) in _ARGV_NAMES

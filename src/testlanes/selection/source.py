"""Reads Python source without running it: its text, its syntax tree, and what it imports."""

import ast
import functools
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from testlanes.model.errors import UsageError

_NOT_CODE = re.compile(
    r"""\#.*
    |\"\"\"[^"\\]*(?:(?:\\[\s\S]|"(?!""))[^"\\]*)*\"\"\"
    |\'\'\'[^'\\]*(?:(?:\\[\s\S]|'(?!''))[^'\\]*)*\'\'\'
    |"[^"\\\n]*(?:\\[\s\S][^"\\\n]*)*"
    |'[^'\\\n]*(?:\\[\s\S][^'\\\n]*)*'""",
    re.VERBOSE,
)
_IMPORT = re.compile(r"import\b(?<!\wimport)[ \t]*(?:\([^)]*\)|[^;\n]*)")
_FROM = re.compile(r"\bfrom\b[\w. \t]*$")
_LEADING_IMPORTS = re.compile(
    r"(?:\s*(?:from[ \t.][\w. \t]*)?\bimport\b(?:[ \t]*\([^)]*\)|[^;\n]*);?)*"
)
_IMPORTORSKIP = re.compile(r"\s*(?:\w+ *= *)?pytest\.importorskip\(")
# How an unindented line can start that is an import, or opens a block that may hold one.
_IMPORT_STARTS = ("import", "from", "try", "if", "elif", "else", "except", "finally", "with", "for")
_DEFINITION = re.compile(r"\n(?:def|class) ")
_BLOCK = re.compile(r"\n(?:(def|class|async)|[A-Za-z_])")
_NAMED_IN_CALL = re.compile(r"""(?:import_module|importorskip|__import__)\(\s*["']([.\w]+)["']""")
_PLUGIN_LIST = re.compile(r"pytest_plugins\b[^=\n]*=\s*(\[[^\]]*\]|\([^)]*\)|.*)")


def unreadable(path: str, why: str) -> UsageError:
    return UsageError(
        f"cannot read {path}: {why}",
        "Its tests would be missed. Repair or remove it, or put it on the skip list.",
    )


def read_source(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            text = file.read().decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise unreadable(path, error.strerror or "") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def parse_file(path: str) -> ast.Module | None:
    return _parse(Path(path).read_bytes())


def code_only(text: str) -> str:
    """Returns the text without its comments and strings."""
    return _NOT_CODE.sub("", text)


def import_statements(
    text: str, skip_functions: bool = False
) -> Iterator[ast.Import | ast.ImportFrom]:
    """Yields the imports. Only they are parsed, since a whole module takes twenty times as long."""
    if skip_functions:
        text = _without_trailing_definitions(text)
    code = code_only(text).replace("\\\n", " ")
    checked_up_to, is_in_definition = 0, False
    for match in _IMPORT.finditer(code):
        line_start = code.rfind("\n", 0, match.start()) + 1
        before = code[line_start : match.start()]
        if skip_functions:
            # The import belongs to the block of the last unindented line before it.
            for block in _BLOCK.finditer("\n" + code[checked_up_to : match.end()]):
                is_in_definition = bool(block[1])
            checked_up_to = line_start
            if is_in_definition:
                continue
        source = _FROM.search(before[-500:])
        yield from _parse_import((source[0] if source else "") + match[0])


def imported_names(text: str, skip_functions: bool = False) -> Iterator[str]:
    """Yields dotted names, relative ones with their dots. `from a import b` gives `a` and `a.b`."""
    for statement in import_statements(text, skip_functions):
        prefix = ""
        if isinstance(statement, ast.ImportFrom):
            package = "." * statement.level + (statement.module or "")
            prefix = f"{package}." if statement.module else package
            yield package
        yield from (prefix + alias.name for alias in statement.names)


def leading_imports(text: str) -> Iterator[str]:
    """Yields the imports before any other statement, and an `importorskip` right after them."""
    head = _LEADING_IMPORTS.match(code_only(text).replace("\\\n", " "))
    assert head is not None
    yield from imported_names(head[0])
    if _IMPORTORSKIP.match(head.string, head.end()) and (named := _NAMED_IN_CALL.search(text)):
        yield named[1]


def names_loaded_by_text(text: str) -> Iterator[str]:
    """Yields the modules that import calls and `pytest_plugins` name, perhaps with some extra."""
    if "import_" in text or "importorskip" in text:
        yield from _NAMED_IN_CALL.findall(text)
    for plugins in _PLUGIN_LIST.findall(text):
        yield from re.findall(r"[\w.]+", plugins)


def bound_by_import(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Yields each name that an import statement binds, with its top-level package."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            source = getattr(node, "module", alias.name) or ""
            yield alias.asname or alias.name.partition(".")[0], source.partition(".")[0]


def with_parents(name: str) -> list[str]:
    """Returns `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def last_name(node: ast.AST) -> str | None:
    """Returns `c` for both `c` and `a.b.c`."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def string_value(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _without_trailing_definitions(text: str) -> str:
    """Cuts off the functions and classes that end a module, which are most of its text."""
    last = max(text.rfind(f"\n{word}") for word in _IMPORT_STARTS)
    definition = _DEFINITION.search(text, last + 1)
    return text[: definition.start()] if definition else text


@functools.lru_cache(maxsize=4096)
def _parse_import(statement: str) -> list[ast.Import | ast.ImportFrom]:
    tree = _parse(statement)
    body = tree.body if tree else []
    return [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]


def _parse(source: str | bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None

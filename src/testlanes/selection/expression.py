"""pytest's `-m` and `-k` grammar, evaluated for every combination of its names at once.

A truth table is an integer: bit `row` is set where the expression holds, and a row's own bits
say which names are true. The runner has its own parser because it never imports pytest.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from keyword import iskeyword
from typing import NoReturn

from testlanes.model.errors import UsageError

_WORD = r"[\w:+\-.\[\]\\/]+"
_TOKEN = re.compile(rf"""[ \t]*([()=,]|"[^"\\]*"|'[^'\\]*'|{_WORD}|[^ \t])""")
_VALUE = re.compile(r"""-?\d+|True|False|None|".*"|'.*'""", re.DOTALL)
_MAX_DEPTH = 50


@dataclass(frozen=True)
class Name:
    name: str
    arguments: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Operation:
    operator: str
    operands: tuple["Expression", ...]


Expression = Name | Operation
ALWAYS = Operation("and", ())


def parse(text: str, origin: str = "the expression") -> Expression:
    return _Parser(text, origin).parse() if text.strip() else ALWAYS


def names_in(expression: Expression) -> Iterator[Name]:
    if isinstance(expression, Name):
        yield expression
    else:
        for operand in expression.operands:
            yield from names_in(operand)


def columns(count: int) -> tuple[list[int], int]:
    """Returns the truth table of each of `count` free names, and the table that is always true."""
    tables: list[int] = []
    for index in range(count):
        rows = 1 << index
        tables = [table | table << rows for table in tables] + [((1 << rows) - 1) << rows]
    return tables, (1 << (1 << count)) - 1


def truth_table(expression: Expression, table_of: Callable[[Name], int], always: int) -> int:
    if isinstance(expression, Name):
        return table_of(expression)
    result = 0 if expression.operator == "or" else always
    for operand in expression.operands:
        table = truth_table(operand, table_of, always)
        if expression.operator == "or":
            result |= table
        else:
            result &= ~table if expression.operator == "not" else table
    return result


class _Parser:
    def __init__(self, text: str, origin: str) -> None:
        self._text, self._origin = text, origin
        self._tokens = [(match[1], match.start(1)) for match in _TOKEN.finditer(text)]
        self._tokens.append(("", len(text)))
        self._at = 0

    def parse(self) -> Expression:
        expression = self._chain("or", 0)
        if self._tokens[self._at][0]:
            self._fail("'and', 'or' or the end")
        return expression

    def _chain(self, operator: str, depth: int) -> Expression:
        operands: list[Expression] = []
        while not operands or self._accept(operator):
            operands.append(self._chain("and", depth) if operator == "or" else self._term(depth))
        return operands[0] if len(operands) == 1 else Operation(operator, tuple(operands))

    def _term(self, depth: int) -> Expression:
        if depth > _MAX_DEPTH:
            self._fail(f"at most {_MAX_DEPTH} levels of nesting")
        if self._accept("not"):
            return Operation("not", (self._term(depth + 1),))
        if self._accept("("):
            inner = self._chain("or", depth + 1)
            self._take("')'", lambda token: token == ")")
            return inner
        name = self._take("a name, 'not' or '('", _is_name)
        arguments: list[tuple[str, str]] = []
        while self._accept("," if arguments else "("):
            key = self._take("a keyword", lambda it: it.isidentifier() and not iskeyword(it))
            self._take("'='", lambda token: token == "=")
            arguments.append((key, self._take("a quoted text or a number", _VALUE.fullmatch)))
        if arguments:
            self._take("',' or ')'", lambda token: token == ")")
        return Name(name, tuple(arguments))

    def _accept(self, token: str) -> bool:
        is_next = self._tokens[self._at][0] == token
        if is_next:
            self._at += 1
        return is_next

    def _take(self, expected: str, fits: Callable[[str], object]) -> str:
        token = self._tokens[self._at][0]
        if not fits(token):
            self._fail(expected)
        self._at += 1
        return token

    def _fail(self, expected: str) -> NoReturn:
        token, position = self._tokens[self._at]
        raise UsageError(
            f"{self._origin}: malformed expression {self._text!r}: at column {position + 1}, "
            f"expected {expected} but found {repr(token) if token else 'the end'}",
            "Join names with and, or, not and parentheses, as in 'gpu and not slow'.",
        )


def _is_name(token: str) -> bool:
    return token not in ("and", "or", "not") and bool(re.fullmatch(_WORD, token))

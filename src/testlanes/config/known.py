"""Reads and checks a `[[known]]` entry of the config. Each check raises `ValueError`."""

import datetime
import functools
from dataclasses import dataclass
from typing import Any, get_args

from testlanes.child.protocol import Expect, Failure
from testlanes.config import values
from testlanes.config.keys import checked
from testlanes.model.errors import suggest
from testlanes.node_patterns import NodePatterns

# The type of each key, and an example for error messages.
_TYPES: dict[str, tuple[Any, str]] = {
    "tests": (list[str], '["tests/test_a.py::test_b[*]"]'),
    "reason": (str, '"wrong on sm_121"'),
    "expect": (Expect, '"fail", "flaky" or "skip"'),
    "outcomes": (list[Failure], '["failed", "error", "crashed", "timeout"], or some of them'),
    "match": (str, '"illegal memory access"'),
    "when": (str, "\"platform_machine == 'aarch64'\""),
    "lanes": (list[str], '["arm"]'),
    "until": (datetime.date, "2027-03-01"),
}
# Made-up node ids, with NUL for any name. A pattern that matches one is too broad to accept.
_ANY_TEST = [
    f"{folder}{file}.py::{scope}test_\0"
    for folder in ("", "test/", "tests/")
    for file in ("test_\0", "\0_test")
    for scope in ("", "Test\0::")
]
_LETTERS_OF_ANY_TEST = set("".join(_ANY_TEST))


@dataclass(frozen=True, kw_only=True, slots=True)
class KnownEntry:
    tests: list[str]
    reason: str
    expect: Expect = "fail"
    outcomes: list[Failure] | None = None
    match: str = ""
    when: str = ""
    lanes: list[str] | None = None
    until: datetime.date | None = None

    @property
    def excuses(self) -> tuple[Failure, ...]:
        if self.outcomes:
            return tuple(self.outcomes)
        # Crashes and timeouts count too if `match` identifies the failure, or if the test is
        # skipped, since it may be skipped for just that.
        return get_args(Failure) if self.match or self.expect == "skip" else ("failed", "error")

    def __str__(self) -> str:
        more = f", and {len(self.tests) - 1:,} more" if len(self.tests) > 1 else ""
        return f"{self.tests[0]}{more} ({self.reason})"


def known_entry(table: dict[str, Any]) -> KnownEntry:
    fields = {name: _field(name, value) for name, value in table.items()}
    if not fields.get("tests"):
        raise ValueError(f"it names no test. Add tests = {_TYPES['tests'][1]}")
    if not fields.get("reason", "").strip():
        first = fields["tests"][0]
        raise ValueError(f"{first!r} has no reason. Add one, for whoever is to mend it")
    entry = KnownEntry(**fields)
    if entry.match and entry.expect == "skip":
        raise ValueError("a test that is skipped has no failure to match. Remove one of the two")
    for name in ("outcomes", "lanes"):
        if fields.get(name) == []:
            raise ValueError(f"{name} is empty. Name some, or remove it")
    for pattern in entry.tests:
        _check_pattern(pattern)
    return entry


def _field(name: str, value: object) -> Any:
    if name not in _TYPES:
        raise ValueError(f"unknown key {name!r}. {suggest(name, _TYPES)}")
    try:
        typed = checked(value, *_TYPES[name])
        if name == "match":
            values.regular_expressions([typed])
        if name == "when":
            _check_marker(typed)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return typed


def _check_pattern(pattern: str) -> None:
    if not pattern.strip():
        raise ValueError("a node id is empty")
    if "::" not in pattern and "*" not in pattern and pattern.endswith((".py", "/")):
        whole = pattern + ("*" if pattern.endswith("/") else "::*")
        raise ValueError(f"{pattern!r} is not a whole node id. For all its tests, write {whole!r}")
    plain = pattern.replace("*", "")
    # The letters are compared first for speed: most patterns have one that `_ANY_TEST` lacks.
    if "*" in pattern and set(plain) <= _LETTERS_OF_ANY_TEST:
        patterns = NodePatterns([pattern])
        if any(map(patterns.matching, _ANY_TEST)):
            raise ValueError(f"{pattern!r} could match every test. Name a file or a function")


@functools.cache
def _check_marker(text: str) -> None:
    from packaging.markers import Marker

    try:
        Marker(text).evaluate()
    except (ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        example = _TYPES["when"][1]
        raise ValueError(f"not a PEP 508 marker: {cause}. Write it like {example}") from None

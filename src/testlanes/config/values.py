"""Parsers for the values that need more than a type check. Each raises `ValueError`."""

import contextlib
import re
from collections.abc import Callable, Sequence

from testlanes.mask import Mask
from testlanes.model.errors import suggest
from testlanes.model.placeholders import PLACEHOLDERS, placeholders_in
from testlanes.model.settings import Expectation
from testlanes.system import system

MAX_DEVICES = 1024
MAX_JOBS = 1024
_MAX_SECONDS = 365 * 24 * 3600
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600}

# The options that cannot be passed on to each pytest process, and what to do instead.
_OWNED_BY_THE_RUNNER = {
    r"-m.*": "give the expression to run-tests: --marker EXPR, or `marker` in the config",
    r"-k.*": "give the expression to run-tests: -k EXPR, or `k` in the config",
    r"--pdb": "pass it on the command line: `run-tests --pdb`",
    r"--(co|collect-?only)": "use `run-tests --collect-only`, or `run-tests check --collect`",
    r"--(sw|stepwise)(-skip|-reset)?": "pass it on the command line: `run-tests --sw`",
    r"--(lf|last-failed)": "pass it on the command line: `run-tests --last-failed`",
    r"-f|--looponfail": "it never ends. Call `run-tests --last-failed` from a file watcher",
    r"-h|-V|--(help|version|fixtures|markers|setup-?only|setup-?plan|cache-show)": (
        "it runs no test, so call pytest itself"
    ),
}


def seconds(value: float | str) -> float:
    match = re.fullmatch(r"\s*([\d.]+(?:e-?\d+)?)\s*([smh]?)\s*", str(value).lower())
    with contextlib.suppress(ValueError):  # from float("1.2.3")
        if match and (number := float(match[1]) * _SECONDS_IN[match[2]]) <= _MAX_SECONDS:
            return number
    raise ValueError(f"{value!r} is not a time: write seconds, or 90s, 30m or 1h, up to a year")


def jobs(value: int | str) -> int:
    if value == "auto":
        return system.usable_cpus()
    if not (str(value).isdecimal() and 1 <= int(value) <= MAX_JOBS):
        raise ValueError(f"{value!r} is neither auto nor a number from 1 to {MAX_JOBS}")
    return int(value)


def names(value: str | Sequence[str]) -> tuple[str, ...]:
    """Returns the items of a list, or of one text with commas."""
    items = value.split(",") if isinstance(value, str) else value
    return tuple(filter(None, map(str.strip, items)))


def some_of(choices: Sequence[str]) -> Callable[[str | Sequence[str]], tuple[str, ...]]:
    """Returns a parser for a list of these choices, which may be joined by commas."""

    def parse(value: str | Sequence[str]) -> tuple[str, ...]:
        given = names(value if isinstance(value, str) else ",".join(value))
        for name in given:
            if name not in choices:
                raise ValueError(f"{name!r} is none of {', '.join(choices)}")
        return tuple(dict.fromkeys(given))

    return parse


def devices(value: int | str | Sequence[int | str]) -> tuple[str, ...]:
    text = str(value) if isinstance(value, int | str) else ",".join(map(str, value))
    if text.strip() == "auto":
        return ("auto",)
    if not text:
        return ()
    found: list[str] = []
    for word in map(str.strip, text.split(",")):
        if span := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", word):
            first, last = int(span[1]), int(span[2] or span[1])
            if not 0 <= last - first < MAX_DEVICES:
                raise ValueError(f"{word} is not a rising range of up to {MAX_DEVICES} devices")
            found += map(str, range(first, last + 1))
        elif re.fullmatch(r"(GPU|MIG|NPU)-[\w/-]+|[0-9a-fA-F]{8}(-[0-9a-fA-F]+){4}", word):
            found.append(word)
        else:
            raise ValueError(f"{word!r} is not a device: write 0,2 or 4-7, UUIDs, or auto")
    if doubled := next((it for at, it in enumerate(found) if it in found[:at]), None):
        raise ValueError(f"device {doubled} is named twice; to share it, set processes-per-device")
    return tuple(found)


def mask(value: str) -> str:
    return Mask(value).text


def expectation(value: int | dict[str, int]) -> Expectation:
    bounds = {"min": value, "max": value} if isinstance(value, int) else value
    expected = Expectation(min=bounds.get("min", 0), max=bounds.get("max"))
    if not bounds or bounds.keys() - {"min", "max"} or not expected.holds(expected.min):
        raise ValueError("write a count, or { min = 1, max = 5 } with min no greater than max")
    return expected


def words(*extra_placeholders: str) -> Callable[[Sequence[str]], tuple[str, ...]]:
    """Returns a parser for the words of a command line, which may hold placeholders."""
    known = (*PLACEHOLDERS, *extra_placeholders)

    def check(value: Sequence[str]) -> tuple[str, ...]:
        if unknown := sorted(placeholders_in(*value).difference(known)):
            raise ValueError(
                f"{{{unknown[0]}}} is not a placeholder. {suggest(unknown[0], known)} "
                "Write {{ and }} for braces"
            )
        if any("\0" in word for word in value):
            raise ValueError("a process cannot be given a NUL character")
        return tuple(value)

    return check


def wrapper(value: str | Sequence[str]) -> tuple[str, ...]:
    """Returns the words of a command that is a list, or one text to split as a shell would."""
    return words()(system.shell.split(value) if isinstance(value, str) else value)


def regular_expressions(value: Sequence[str]) -> tuple[str, ...]:
    for text in value:
        try:
            matches_all = re.search(text, "")
        except re.error as error:
            raise ValueError(f"{text!r} is not a regular expression: {error}") from None
        if matches_all:
            raise ValueError(f"{text!r} matches everything. Give a part of the text")
    return tuple(value)


def variable_names(value: Sequence[str]) -> tuple[str, ...]:
    for name in value:
        if not re.fullmatch(r"[^=\0]+", name):
            raise ValueError(f"{name!r} cannot be the name of an environment variable")
    return tuple(value)


def environment(value: dict[str, str]) -> dict[str, str]:
    return dict(zip(variable_names([*value]), words()([*value.values()]), strict=True))


def pytest_args(value: Sequence[str]) -> tuple[str, ...]:
    for argument in value:
        for pattern, instead in _OWNED_BY_THE_RUNNER.items():
            if re.fullmatch(pattern, argument.partition("=")[0]):
                raise ValueError(f"run-tests cannot pass {argument} to pytest: {instead}")
    return words()(value)

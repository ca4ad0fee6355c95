"""Every setting's key: its type, its parser, and the tables that take it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from testlanes.config import values
from testlanes.model.settings import RetryKind, UncleanExit
from testlanes.sizes import parse_size

Table = Literal["top", "lane", "override"]

_ONLY_IN_LANES: tuple[Table, ...] = ("lane",)
_TOP_OR_LANE: tuple[Table, ...] = ("top", "lane")
_ANYWHERE: tuple[Table, ...] = ("top", "lane", "override")

MAX_REPEATS = 10_000

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Key:
    tables: tuple[Table, ...]
    type: Any
    example: str
    parse: Callable[[Any], object] = lambda value: value
    is_path: bool = False
    # The key has one value for the whole run, so lanes that run together must agree on it.
    is_shared: bool = False

    def read(self, value: object, folder: str, *, from_text: bool = False) -> object:
        """Returns the checked and parsed value, or raises `ValueError`.

        Paths start from `folder`. `from_text` is for flags and variables, where "3" is a number.
        """
        if from_text and self.type is str:
            typed = value
        else:
            typed = checked(value, self.type, self.example, strict=not from_text)
        if not self.is_path:
            return self.parse(typed)
        if isinstance(typed, list):
            if test := next((path for path in typed if "::" in path), None):
                raise ValueError(f"{test!r} names a test. Name files or folders, and mark the test")
            return tuple(os.path.normpath(os.path.join(folder, path)) for path in typed)
        path = os.path.join(folder, os.path.expanduser(str(typed)))
        return os.path.normpath(path) if typed else typed


def checked(value: object, type_: Any, example: str, strict: bool = True) -> Any:
    """Returns the value as that type, or raises a `ValueError` that shows the example."""
    try:
        return msgspec.convert(value, type_, strict=strict)
    except msgspec.ValidationError as error:
        problem = _plain_words(error)
    if isinstance(value, dict) and get_origin(type_) is dict:
        # msgspec stops at the first wrong entry of a table, and does not name it.
        entries = {name: _problem_with(entry, get_args(type_)[1]) for name, entry in value.items()}
        problem = "; ".join(f"{name}: {wrong}" for name, wrong in entries.items() if wrong)
    raise ValueError(f"{problem}. Write it like {example}")


def _problem_with(value: object, type_: Any) -> str:
    try:
        msgspec.convert(value, type_)
    except msgspec.ValidationError as error:
        return _plain_words(error)
    return ""


def _plain_words(error: msgspec.ValidationError) -> str:
    return str(error).replace("`", "").replace("object", "table").replace(" - at $", " at ")


def _switch(tables: tuple[Table, ...]) -> Key:
    return Key(tables, bool, "true")


def _time(tables: tuple[Table, ...] = _ANYWHERE, is_shared: bool = False) -> Key:
    return Key(tables, float | str, '90 or "30m"', values.seconds, is_shared=is_shared)


def _names(tables: tuple[Table, ...], example: str) -> Key:
    return Key(tables, str | list[str], example, values.names)


def _some_of(choices: Any) -> Key:
    """Returns a key that takes a list of some of a `Literal`'s values."""
    names = get_args(choices)
    return Key(_ANYWHERE, str | list[str], f'["{names[0]}"]', values.some_of(names))


def _report_path() -> Key:
    return Key(_TOP_OR_LANE, str, '"reports/name"', is_path=True, is_shared=True)


def _one_of(tables: tuple[Table, ...], *choices: str) -> Key:
    example = " or ".join(f'"{choice}"' for choice in choices)
    return Key(tables, Literal[choices], example, is_shared=tables == _TOP_OR_LANE)


KEYS: dict[str, Key] = {
    "paths": Key(_TOP_OR_LANE, list[str], '["tests"]', is_path=True),
    "exclude-paths": Key(_TOP_OR_LANE, list[str], '["tests/manual"]', is_path=True),
    "marker": Key(_TOP_OR_LANE, str, '"gpu and not slow"'),
    "k": Key(_TOP_OR_LANE, str, '"camera"'),
    "filter": _names(_TOP_OR_LANE, '["camera"]'),
    "exclude": _names(_TOP_OR_LANE, '["camera"]'),
    "include-files": _names(_TOP_OR_LANE, '["test_camera.py"]'),
    "no-prescan": _switch(_TOP_OR_LANE),
    "no-skip-list": _switch(_TOP_OR_LANE),
    "changed": Key(_TOP_OR_LANE, bool, "true", is_shared=True),
    "resume": Key(_TOP_OR_LANE, bool, "true", is_shared=True),
    "resume-ignore-env": Key(_TOP_OR_LANE, list[str], '["BUILD_*"]', tuple, is_shared=True),
    "inputs": Key(_ANYWHERE, list[str], '["kernels/**"]', tuple),
    "changed-ignore": Key(_ANYWHERE, list[str], '["docs/", "*.md"]', tuple),
    "allow-empty": _switch(_TOP_OR_LANE),
    "expect-tests": Key(
        _ONLY_IN_LANES, Count | dict[str, Count], "1 or { min = 1 }", values.expectation
    ),
    "watch": Key(_ONLY_IN_LANES, list[str], '["source/**"]', tuple),
    "durations-from": _report_path(),
    "jobs": Key(_TOP_OR_LANE, int | str, '4 or "auto"', values.jobs),
    "start": _one_of(_ANYWHERE, "auto", "fork", "spawn"),
    "preload": _names(_ANYWHERE, '["torch"]'),
    "isolate": _one_of(_ANYWHERE, "file", "test", "slot"),
    "isolate-by": _names(_ANYWHERE, '["device"]'),
    "split": _switch(_ANYWHERE),
    "lead": _one_of(_TOP_OR_LANE, "auto", "always", "never"),
    "plugin-roles": Key(
        _TOP_OR_LANE,
        dict[str, Literal["lead", "standalone"]],
        '{ "tests/conftest.py" = "standalone" }',
    ),
    "no-worker-id": _switch(_ANYWHERE),
    "keep-alive": Key(_ANYWHERE, list[str], '["redis-server"]', values.regular_expressions),
    "env": Key(_ANYWHERE, dict[str, str], '{ NAME = "text" }', values.environment),
    "pytest-args": Key(_ANYWHERE, list[str], '["--device", "{devices}"]', values.pytest_args),
    "wrapper": Key(
        _ANYWHERE, str | list[str], '["mpirun", "-n", "{device_count}"]', values.wrapper
    ),
    "group": Key(_ANYWHERE, str, '"renderer"'),
    "exclusive": _switch(_ANYWHERE),
    "trust-exit-code": _switch(_ANYWHERE),
    "skip-shutdown": _switch(_ANYWHERE),
    "allow-at-exit": _some_of(UncleanExit),
    "pass-argv": _switch(_ANYWHERE),
    "timeout": _time(),
    "timeout-method": _one_of(_ANYWHERE, "signal", "thread"),
    "startup-timeout": _time(),
    "exit-timeout": _time(),
    "file-timeout": _time(),
    "run-timeout": _time(_TOP_OR_LANE, is_shared=True),
    "grace": _time(),
    "memory-limit": Key(_ANYWHERE, int | str, '"8G"', parse_size),
    "memory-budget": Key(_TOP_OR_LANE, int | str, '"64G"', parse_size, is_shared=True),
    "on-hang": Key(
        _ANYWHERE, list[str], '["py-spy", "dump", "--pid", "{pid}"]', values.words("pid")
    ),
    "on-crash": Key(_ANYWHERE, list[str], '["nvidia-smi"]', values.words("pid")),
    "child-stacks": _switch(_ANYWHERE),
    "restart-on": Key(_ANYWHERE, list[str], '["device lost"]', values.regular_expressions),
    "command-timeout": _time(),
    "repeat": Key(
        _TOP_OR_LANE, Annotated[int, msgspec.Meta(ge=1, le=MAX_REPEATS)], "20", is_shared=True
    ),
    "retries": Key(_ANYWHERE, Count, "2"),
    "retry-on": _some_of(RetryKind),
    "retry-match": Key(_ANYWHERE, list[str], '["Connection reset"]', values.regular_expressions),
    "retry-delay": _time(),
    "fail-on-flaky": _switch(_TOP_OR_LANE),
    "maxfail": Key(_TOP_OR_LANE, Count, "5", is_shared=True),
    "max-restarts": Key(_ANYWHERE, Count, "100"),
    "devices": Key(
        _TOP_OR_LANE, int | str | list[int | str], '"0,2"', values.devices, is_shared=True
    ),
    "devices-per-process": Key(_ANYWHERE, Count, "2"),
    "processes-per-device": Key(_TOP_OR_LANE, Positive, "2", is_shared=True),
    "device-memory": Key(_TOP_OR_LANE, int | str, '"80G"', parse_size, is_shared=True),
    "device-mask": Key(_TOP_OR_LANE, str, '"110"', values.mask, is_shared=True),
    "device-env": Key(_ANYWHERE, list[str], '["CUDA_VISIBLE_DEVICES"]', values.variable_names),
    "device-check": Key(_ANYWHERE, list[str], '["./healthy", "{devices}"]', values.words()),
    "device-reset": Key(_ANYWHERE, list[str], '["./reset", "{devices}"]', values.words()),
    "device-free-timeout": _time(),
    "cluster": Key(_TOP_OR_LANE, str, '"tcp://HOST:8786"', is_shared=True),
    "cluster-source": _one_of(_TOP_OR_LANE, "auto", "shared", "snapshot"),
    "cluster-timeout": _time(_TOP_OR_LANE, is_shared=True),
    "junit-xml": _report_path(),
    "json": _report_path(),
    "html": _report_path(),
    "color": _one_of(_TOP_OR_LANE, "auto", "always", "never"),
    "keep-runs": Key(_TOP_OR_LANE, Positive, "100", is_shared=True),
}

# The keys whose most specific value wins, so that an override beats a flag.
TIMEOUT_KEYS = ("timeout", "startup-timeout", "exit-timeout", "file-timeout")


def keys_of(table: Table) -> list[str]:
    return [name for name, key in KEYS.items() if table in key.tables]

"""Observes, in a listing, which plugins look for xdist's worker while pytest starts."""

import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.protocol import Node
from testlanes.child.recording.watching import is_from_iteration, watch_environment
from testlanes.features.plugins.in_pytest.inventory import START_HOOKS, Plugin

__tracebackhide__ = True

_WORKER_ATTRIBUTES = ("workerinput", "workeroutput")
_WORKER_VARIABLES = frozenset(Node().variables())
_HOOKS_AS_PYTEST_STARTS = ("pytest_addoption", "pytest_load_initial_conftests", *START_HOOKS)
_CALLERS_OF_PLUGINS = ("_pytest", "pluggy", "testlanes")

# The code of a call's frames, from the innermost out to the hook or the import that pytest began.
_Stack = tuple[types.CodeType, ...]


class Asking(Enum):
    """Whether a plugin has looked for a worker."""

    NO = auto()
    # Only a module that the plugin imports has looked, at its import. That may be any library.
    THROUGH_AN_IMPORT = auto()
    YES = auto()


class StartObserver:
    """Calls `on_check` before a look for a worker is answered, once for each call stack."""

    def __init__(self, config: pytest.Config, on_check: Callable[[], None]) -> None:
        self._on_check = on_check
        self._checks: list[_Stack] = []
        # Stacks go by the ids of their code, since the code of two files is equal if their text is.
        self._places: set[tuple[int, ...]] = set()
        self._cleanups: list[_Stack] = []
        watch_environment(self._on_variable)
        self._watch_attributes(config)

    def asking(self, plugin: Plugin) -> Asking:
        calls = _calls_by(plugin, self._checks)
        if any(not any(map(_is_an_import, inner)) for inner in calls):
            return Asking.YES
        return Asking.THROUGH_AN_IMPORT if calls else Asking.NO

    def has_added_a_cleanup(self, plugin: Plugin) -> bool:
        return bool(_calls_by(plugin, self._cleanups))

    def _watch_attributes(self, config: pytest.Config) -> None:
        add_cleanup = type(config).add_cleanup

        def note_cleanup(config: pytest.Config, function: Callable[[], None]) -> None:
            self._cleanups.append(_stack_of_caller())
            add_cleanup(config, function)

        watched = {name: self._watched_attribute(name) for name in _WORKER_ATTRIBUTES}
        config.__class__ = type("Config", (type(config),), {**watched, "add_cleanup": note_cleanup})

    def _watched_attribute(self, name: str) -> property:
        def read(config: pytest.Config) -> Any:
            self._note_check()
            if name not in vars(config):
                raise AttributeError(f"'Config' object has no attribute {name!r}")
            return vars(config)[name]

        def write(config: pytest.Config, value: object) -> None:
            vars(config)[name] = value

        def delete(config: pytest.Config) -> None:
            vars(config).pop(name, None)

        return property(read, write, delete)

    def _on_variable(self, name: str | None) -> None:
        if name in _WORKER_VARIABLES and not is_from_iteration(name):
            self._note_check()

    def _note_check(self) -> None:
        stack = _stack_of_caller()
        place = tuple(map(id, stack))
        if stack and place not in self._places:
            self._places.add(place)
            self._checks.append(stack)
            self._on_check()


def has_raised(plugin: Plugin, error: BaseException) -> bool:
    """Returns whether the error came through the plugin's import, or its hook for the start."""
    stack = tuple(frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return bool(_calls_by(plugin, [stack]))


def _stack_of_caller() -> _Stack:
    codes: list[types.CodeType] = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module in (__name__, watch_environment.__module__):
            continue
        # pytest imports a module itself if it rewrites that module's asserts.
        if module == internals.ASSERTION_REWRITER:
            continue
        if module.partition(".")[0] in _CALLERS_OF_PLUGINS:
            break
        codes.append(frame.f_code)
    return tuple(codes)


def _calls_by(plugin: Plugin, stacks: Iterable[_Stack]) -> list[_Stack]:
    """Returns, of each stack with the plugin's import or start hook, the frames inside that."""
    functions = map(internals.original_function, plugin.hooks_named(*_HOOKS_AS_PYTEST_STARTS))
    of_hooks = {id(getattr(inspect.unwrap(function), "__code__", None)) for function in functions}

    def is_its_start(code: types.CodeType) -> bool:
        # pluggy calls a late conftest's `pytest_configure` before it lists that as a hook.
        is_start = _is_an_import(code) or code.co_name == "pytest_configure"
        return id(code) in of_hooks or (is_start and code.co_filename in plugin.files)

    return [stack[:at] for stack in stacks for at, code in enumerate(stack) if is_its_start(code)]


def _is_an_import(code: types.CodeType) -> bool:
    return code.co_name == "<module>"

"""Calls back on the process's audit events, and on its reads of the environment."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

Undo = Callable[[], None]

_handlers: dict[str, list[Callable[..., None]]] = {}
_readers: list[Callable[[str | None], None]] = []
# The very objects that the latest iteration over the environment has given out.
_iterated_names: list[object] = []
_Environment: Any = type(os.environ)


def watch_audit_events(handlers: Mapping[str, Callable[..., None]]) -> Undo:
    """Calls each event's handler with the event's arguments, until the result is called."""
    # An audit hook cannot be removed, so there is only one.
    if not _handlers:
        sys.addaudithook(_audit)
    for event, handler in handlers.items():
        _handlers.setdefault(event, []).append(handler)

    def undo() -> None:
        for event, handler in handlers.items():
            _handlers[event].remove(handler)

    return undo


def watch_environment(on_read: Callable[[str | None], None]) -> Undo:
    """Calls `on_read` with each variable that is read, and with None for an iteration over all."""
    views = os.environ, getattr(os, "environb", os.environ)
    _readers.append(on_read)
    for view in views:
        view.__class__ = _WatchedEnvironment

    def undo() -> None:
        _readers.remove(on_read)
        if not _readers:
            for view in views:
                view.__class__ = _Environment

    return undo


def is_from_iteration(name: str) -> bool:
    """Returns whether a read is part of copying the environment, and no look-up of this name."""
    return any(name is given for given in _iterated_names)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _handlers:
        for handler in _handlers[event]:
            handler(*arguments)


class _WatchedEnvironment(_Environment):  # type: ignore[misc]
    def __getitem__(self, name: Any) -> Any:
        # `os.get_exec_path` asks by a str and by a bytes name, and expects one to raise.
        if isinstance(name, str | bytes):
            for on_read in _readers:
                on_read(os.fsdecode(name))
        return super().__getitem__(name)

    def __iter__(self) -> Any:
        for on_read in _readers:
            on_read(None)
        _iterated_names[:] = super().__iter__()
        return iter(_iterated_names[:])

"""Times what isolation repeats in every process: imports, session fixtures, thread pools."""

import importlib
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Generator
from typing import Any

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Step
from testlanes.child.recording.watching import watch_audit_events
from testlanes.system import system

__tracebackhide__ = True

_MIN_SECONDS = 0.02


class Costs:
    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._process_time, self._thread_time = time.process_time, time.thread_time
        self._imports: dict[str, float] = defaultdict(float)
        self._fixtures: dict[str, float] = defaultdict(float)
        timer = _ImportTimer(journal, self._imports)
        self._stop_timing = watch_audit_events({"exec": timer.on_exec, "import": timer.on_import})

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        began = self._journal.clock()
        try:
            return (yield)
        finally:
            if fixturedef.scope == "session":
                self._fixtures[fixturedef.argname] += self._journal.clock() - began

    def pytest_unconfigure(self) -> None:
        self._stop_timing()
        imports, fixtures = (
            {name: seconds for name, seconds in costs.items() if seconds > _MIN_SECONDS}
            # A copy, since a thread that a test left may still be importing.
            for costs in (dict(self._imports), self._fixtures)
        )
        # Threads that Python knows nothing of are pools, such as OpenMP's and BLAS's.
        has_pools = len(system.own.thread_names()) > threading.active_count()
        in_pools = self._process_time() - self._thread_time() if has_pools else 0
        if imports or fixtures or in_pools > _MIN_SECONDS:
            self._journal.write(Step.COSTS, imports=imports, fixtures=fixtures, in_pools=in_pools)


class _ImportTimer:
    """Times each outermost import. A module's import lock lives as long as its import does."""

    def __init__(self, journal: JournalWriter, seconds: dict[str, float]) -> None:
        self._clock = journal.clock
        self._seconds = seconds
        self._locks: dict[str, Any] = getattr(importlib._bootstrap, "_module_locks", {})
        self._watching: dict[str, weakref.ref[object]] = {}

    def on_exec(self, code: object) -> None:
        """Starts timing a module that is locked and in `sys.modules`, and so is running."""
        if self._watching:
            return
        for name in list(self._locks):
            if name in sys.modules:
                self._time(name)

    def on_import(self, name: str, file: str | None, *_: object) -> None:
        """Starts timing an extension module: only for those does the event have a file."""
        if file:
            self._time(name)

    def _time(self, name: str) -> None:
        package = name.partition(".")[0]
        if self._watching or package.startswith("test") or name.endswith(("conftest", "_test")):
            return
        if (reference := self._locks.get(name)) and (lock := reference()) is not None:
            began = self._clock()

            def imported(_: object) -> None:
                self._watching.pop(name, None)
                self._seconds[name] += self._clock() - began

            self._watching[name] = weakref.ref(lock, imported)

"""Times what isolation repeats in every process: imports, session fixtures, thread pools."""

import contextlib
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
from testlanes.system import system

__tracebackhide__ = True

_WORTH_TELLING = 0.02


class Costs:
    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._process_time, self._thread_time = time.process_time, time.thread_time
        self._imports: dict[str, float] = defaultdict(float)
        self._fixtures: dict[str, float] = defaultdict(float)
        self._finder = _ImportTimer(journal, self._imports)
        sys.meta_path.insert(0, self._finder)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        began = self._journal.clock()
        try:
            return (yield)
        finally:
            if fixturedef.scope == "session":
                self._fixtures[fixturedef.argname] += self._journal.clock() - began

    def pytest_unconfigure(self) -> None:
        # A test may have put a tuple there.
        with contextlib.suppress(AttributeError, ValueError):
            sys.meta_path.remove(self._finder)
        imports, fixtures = (
            {name: seconds for name, seconds in costs.items() if seconds > _WORTH_TELLING}
            # A copy, since a thread that a test left may still be importing.
            for costs in (dict(self._imports), self._fixtures)
        )
        # Threads that Python knows nothing of are pools, such as OpenMP's and BLAS's.
        has_pools = len(system.own.thread_names()) > threading.active_count()
        in_pools = self._process_time() - self._thread_time() if has_pools else 0
        if imports or fixtures or in_pools > _WORTH_TELLING:
            self._journal.write(Step.COSTS, imports=imports, fixtures=fixtures, in_pools=in_pools)


class _ImportTimer:
    """A finder that finds nothing. A module's import lock lives as long as its import does."""

    def __init__(self, journal: JournalWriter, seconds: dict[str, float]) -> None:
        self._clock = journal.clock
        self._seconds = seconds
        self._watching: dict[str, weakref.ref[object]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        package = name.partition(".")[0]
        if self._watching or package.startswith("test") or name.endswith(("conftest", "_test")):
            return
        locks = getattr(importlib._bootstrap, "_module_locks", {})
        if name in locks and (lock := locks[name]()) is not None:
            began = self._clock()

            def imported(_: object) -> None:
                self._watching.pop(name, None)
                self._seconds[name] += self._clock() - began

            self._watching[name] = weakref.ref(lock, imported)

"""Tells the runner which modules and libraries a process has loaded, wherever they lie."""

import sys
import types
from collections.abc import Generator
from pathlib import Path

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import LOADED, Step
from testlanes.child.recording.modules import files_of_modules
from testlanes.child.recording.watching import watch_audit_events
from testlanes.system import system

__tracebackhide__ = True


class LoadedCode:
    """Reports after each test that may have loaded something, since the next test may crash."""

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        # The sources that have run as modules, with or without a place in `sys.modules`.
        self._executed: set[str] = set()
        self._reported: set[str] = set()
        self._test_file: Path | None = None
        self._has_new_code = True
        self._module_count = 0
        watch_audit_events({"exec": self._on_code, "ctypes.dlopen": self._on_library})

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        if item.path != self._test_file:
            # Each file of a shared process is carried over by itself.
            self._test_file, self._reported, self._has_new_code = item.path, set(), True
        result = yield
        # Native code loads libraries without an event.
        is_last_of_file = nextitem is None or nextitem.path != item.path
        if is_last_of_file or self._has_new_code or len(sys.modules) != self._module_count:
            self._report()
        return result

    def pytest_unconfigure(self) -> None:
        if self._has_new_code or len(sys.modules) != self._module_count:
            self._report()

    def _on_code(self, code: types.CodeType) -> None:
        if getattr(code, "co_name", "") == "<module>" and not code.co_filename.startswith("<"):
            self._executed.add(code.co_filename)
            self._has_new_code = True

    def _on_library(self, name: object) -> None:
        self._has_new_code = True

    def _report(self) -> None:
        self._has_new_code, self._module_count = False, len(sys.modules)
        loaded = {*files_of_modules().values(), *self._executed.copy(), *system.own.mapped_files()}
        if new := loaded - self._reported:
            self._reported |= new
            self._journal.write(Step.OBSERVED, topic=LOADED, fact=list(new))

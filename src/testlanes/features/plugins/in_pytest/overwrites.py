"""Observes the files that hooks and session fixtures replace or delete.

Such code was written for one session. With many, each may undo the work of the one before, so a
copy of each version is kept.
"""

import contextlib
import functools
import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import BY_PRODUCTS, Request, Step, TestTask
from testlanes.child.recording.watching import watch_audit_events
from testlanes.features.plugins import REPLACED
from testlanes.features.plugins.copies import Copies

__tracebackhide__ = True

_CALLERS_OF_HOOKS = ("_pytest", "pluggy", "testlanes")
# A hook may have pytest's logging plugin open a file for it, by `set_log_path`.
_HELPERS = (__name__, watch_audit_events.__module__, "_pytest.logging")
_FILES_KEPT, _FILES_SEARCHED = 200, 10_000


class OverwriteWatch:
    def __init__(
        self, task: TestTask, request: Request, journal: JournalWriter, config: pytest.Config
    ) -> None:
        self._journal = journal
        # A file that was changed between these two times was written by another process of the run.
        self._run_began, self._began = task.tests_began_at, time.time()
        self._private = tuple(filter(None, [os.path.dirname(request.folder), task.basetemp]))
        self._copies = Copies(os.path.dirname(request.part))
        # Writes are ignored while a test, its module's import or a narrower fixture is running.
        self._is_in_a_test = False
        self._current_thread, self._own_thread = threading.get_ident, threading.get_ident()
        self._read: set[str] = set()
        self._replaced: dict[str, dict[str, object]] = {}
        handlers = {
            "open": self._on_open,
            "os.rename": lambda source, path, *_: self._note(path, "replaced"),
            "os.remove": self._on_removing,
            "shutil.rmtree": self._on_removing_tree,
        }
        self._stop = watch_audit_events(
            {event: functools.partial(self._handle, it) for event, it in handlers.items()}
        )
        config.add_cleanup(self._report)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        with self._in_a_test(True):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: Any) -> Generator[None, object, object]:
        with self._in_a_test(isinstance(collector, pytest.File)):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        is_narrow = fixturedef.scope != "session"
        with self._in_a_test(is_narrow):
            value = yield
        # Added last, so it runs before the fixture's own teardown.
        fixturedef.addfinalizer(lambda: setattr(self, "_is_in_a_test", is_narrow))
        return value

    def pytest_fixture_post_finalizer(self) -> None:
        self._is_in_a_test = False

    @contextlib.contextmanager
    def _in_a_test(self, is_in_a_test: bool) -> Iterator[None]:
        before, self._is_in_a_test = self._is_in_a_test, is_in_a_test
        try:
            yield
        finally:
            self._is_in_a_test = before

    def _handle(self, handler: Any, *arguments: Any) -> None:
        if self._is_in_a_test or self._current_thread() != self._own_thread:
            return
        # A fixture may have patched `os`. And the files that the handler itself opens do not count.
        with contextlib.suppress(Exception), self._in_a_test(True):
            handler(*arguments)

    def _on_open(self, path: Any, mode: object, flags: int) -> None:
        if flags & os.O_TRUNC:
            self._note(path, "replaced")
        elif not flags & os.O_WRONLY and not isinstance(path, int):
            # A hook that reads a file before it writes it has lost nothing.
            self._read.add(os.path.abspath(os.fsdecode(path)))

    def _on_removing(self, path: Any, dir_fd: int) -> None:
        if dir_fd < 0:
            self._note(path, "deleted")

    def _on_removing_tree(self, top: Any, *_: object) -> None:
        files = (os.path.join(it, name) for it, _, names in os.walk(top) for name in names)
        for path in itertools.islice(files, _FILES_SEARCHED):
            if self._is_from_an_earlier_process(path):
                self._note(path, "deleted")

    def _note(self, name: Any, verb: str) -> None:
        path = os.path.abspath(os.fsdecode(name))
        is_ours = path.startswith(self._private) or not BY_PRODUCTS.isdisjoint(path.split(os.sep))
        if is_ours or path in self._read or path in self._replaced:
            return
        if len(self._replaced) < _FILES_KEPT and (code := _hook_or_fixture()):
            lost = self._copies.keep(path) if self._is_from_an_earlier_process(path) else None
            fact = self._replaced[path] = {"path": path, "verb": verb, "code": code, "lost": lost}
            if lost:
                # Journaled at once, in case the process dies. `_report` adds the version left.
                self._journal.write(Step.OBSERVED, topic=REPLACED, fact=fact)

    def _is_from_an_earlier_process(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            return bool(status.st_size) and self._run_began <= status.st_mtime < self._began
        return False

    def _report(self) -> None:
        self._stop()
        for path, fact in self._replaced.items():
            # A process that runs beside this one, or the lead, may yet replace the file.
            left = self._copies.keep(path)
            self._journal.write(Step.OBSERVED, topic=REPLACED, fact=fact | {"left": left})


def _hook_or_fixture() -> tuple[str, int, str] | None:
    """Returns the file, line and name of the suite's running code. None for pytest's or ours."""
    found = None
    for frame, line in traceback.walk_stack(None):
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module in _HELPERS or package in sys.stdlib_module_names:
            continue
        if package in _CALLERS_OF_HOOKS:
            break
        found = frame.f_code.co_filename, line, frame.f_code.co_name
    return found

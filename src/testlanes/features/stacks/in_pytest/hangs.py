"""Has the runner look at a test that times out."""

import os
import signal
from collections.abc import Generator

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.questions import ask
from testlanes.child.selecting.selector import KEY
from testlanes.features.stacks import QUESTIONS
from testlanes.features.stacks.in_pytest.children import Children
from testlanes.system.interface import Trap

__tracebackhide__ = True


class Hangs:
    """Makes pytest-timeout wait while the runner takes the stacks, and runs `on-hang`."""

    def __init__(
        self, folder: str, journal: JournalWriter, children: Children, trap: Trap | None
    ) -> None:
        self._questions, self._journal = os.path.join(folder, QUESTIONS), journal
        self._children, self._trap = children, trap
        self._has_timed_out = False

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        internals.on_timeout(session.config, self._timed_out)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(
        self, settings: internals.TimeoutSettings
    ) -> Generator[None, object, object]:
        """Traps SIGALRM, which may end a native call before Python's handler can see that call."""
        result = yield
        if self._trap and settings.method == "signal":
            self._trap.set_before_handler(signal.Signals["SIGALRM"], is_fatal=False)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._has_timed_out = False
        result = yield
        # Has the runner kill the test's children: Python would wait for them at its exit, and the
        # next test may want their device.
        if self._has_timed_out and (pids := self._children.of_this_test()):
            ask(self._questions, pids)
        return result

    def _timed_out(self, item: pytest.Item, seconds: float) -> None:
        if not self._journal.in_forked_copy:
            self._has_timed_out = True
            self._children.note_deaths()
            ask(self._questions, item.stash.get(KEY, item.nodeid))

"""pdb, for a process that has the terminal; and a plain failure for one that has not."""

from typing import NoReturn

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Step

__tracebackhide__ = True


class OnTerminal:
    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        config.option.usepdb = True

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self) -> bool:
        """Keeps pytest-timeout from setting any timer, even for a marker."""
        return True

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # The runner leaves Ctrl-C to this process, and no debugger has taken this one.
        if excinfo.type is KeyboardInterrupt:
            self._journal.write(Step.STOP_ASKED, how="Ctrl-C")


class NoTerminal:
    @pytest.hookimpl(tryfirst=True)
    def pytest_enter_pdb(self) -> NoReturn:
        pytest.fail("breakpoint() needs the terminal: pass --pdb to run-tests")

"""Journals the exit code that pytest is heading for, in case its process never returns it.

`allow-at-exit` may excuse a hang, a crash or an `os._exit` after the last test. These lines show
whether the session had failed by then.
"""

from collections.abc import Generator

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Step

__tracebackhide__ = True


class SessionStatus:
    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            result = yield
        finally:
            # A hook may fail the session, and then hang or die before it returns.
            internals.watch_exit_status(session, self._write)
        self._write(int(bool(session.testsfailed)))
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            result = yield
        except BaseException as error:
            journal_exception(error, self._journal)
            raise
        # A session that only collects has had no loop over tests.
        self._write(session.exitstatus)
        return result

    def _write(self, status: object) -> None:
        code = status if isinstance(status, int) else pytest.ExitCode.TESTS_FAILED
        self._journal.write(Step.SESSION_STATUS, code=int(code))


class SessionJudges:
    """Journals that more than failed tests may have decided pytest's exit code."""

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._failed_reports = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed_reports += report.failed

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        # A fixture can fail a session by adding to `testsfailed`.
        has_raised_count = session.testsfailed > self._failed_reports
        if has_raised_count or internals.may_judge_the_session(session.config):
            self._journal.write(Step.SESSION_JUDGED)
        return (yield)


def journal_exception(error: BaseException, journal: JournalWriter) -> None:
    """Journals the exit code to which an exception that leaves pytest's session leads."""
    if isinstance(error, pytest.exit.Exception):
        code = error.returncode or 0
    elif isinstance(error, SystemExit) and isinstance(error.code, int | None):
        code = error.code or 0
    else:
        code = pytest.ExitCode.TESTS_FAILED
    journal.write(Step.SESSION_STATUS, code=int(code))

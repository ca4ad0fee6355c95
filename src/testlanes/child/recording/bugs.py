"""Tells an exception of our own code from one of the suite's, so that no test takes the blame."""

import sys
import traceback

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Step, clip

# These stand in for a function of Python's or pytest's, and pass its errors on to the suite.
_PASS_THROUGH_MODULES = (
    "testlanes.child.recording.watching",
    "testlanes.execute.fork.import_watch",
    "testlanes.features.changed.in_pytest",
)
_RAISED_ON_PURPOSE = (pytest.UsageError, pytest.Session.Failed)


def report_if_ours(error: BaseException, journal: JournalWriter) -> None:
    if (
        isinstance(error, Exception)
        and not isinstance(error, _RAISED_ON_PURPOSE)
        and _is_ours(error)
    ):
        journal.write(Step.BUG, detail=clip("".join(traceback.format_exception(error))))


def _is_ours(error: Exception) -> bool:
    """By the innermost frame outside the standard library."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package not in sys.stdlib_module_names and module not in _PASS_THROUGH_MODULES:
            return module.startswith("testlanes.")
    return False


class BugReporter:
    """For the exceptions that pytest catches."""

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        report_if_ours(excinfo.value, self._journal)

    @pytest.hookimpl(tryfirst=True)
    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        if call.excinfo:
            report_if_ours(call.excinfo.value, self._journal)

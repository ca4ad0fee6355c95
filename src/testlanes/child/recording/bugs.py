"""Tells an exception of our own code from one of the suite's, so that no test takes the blame."""

import sys
import traceback

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Step, clip

# Our wrappers of Python's or pytest's functions, which only pass an error on to the suite.
_PASS_THROUGH_MODULES = (
    "testlanes.child.recording.watching",
    "testlanes.execute.fork.import_watch",
    "testlanes.features.changed.in_pytest",
)
_RAISED_ON_PURPOSE = (pytest.UsageError, pytest.Session.Failed)


def report_if_ours(error: BaseException, journal: JournalWriter) -> None:
    if _is_ours(error):
        journal.write(Step.BUG, detail=clip("".join(traceback.format_exception(error))))


def _is_ours(error: BaseException) -> bool:
    """Returns whether the innermost frame outside the standard library is our code."""
    if not isinstance(error, Exception) or isinstance(error, _RAISED_ON_PURPOSE):
        return False
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package not in sys.stdlib_module_names and module not in _PASS_THROUGH_MODULES:
            return module.startswith("testlanes.")
    return False


class BugReporter:
    """Reports our own bugs among the exceptions that pytest catches."""

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        report_if_ours(excinfo.value, self._journal)

    @pytest.hookimpl(tryfirst=True)
    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        if call.excinfo:
            report_if_ours(call.excinfo.value, self._journal)

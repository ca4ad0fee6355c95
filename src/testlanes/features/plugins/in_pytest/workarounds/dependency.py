"""Journals the tests that pytest-dependency skips because this process never ran their dependency.

The runner fails the run if that dependency passed in another process. The plugin has no API for
this, so the locals of its `checkDepend` are read from the traceback (tested with 0.6.1).
"""

from collections.abc import Generator

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Step
from testlanes.features.plugins import DEPENDENCY_MISSED

__tracebackhide__ = True


class DependencyRecorder:
    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[object]
    ) -> Generator[None, object, object]:
        if (name := _missed_dependency(call)) is not None:
            self._journal.write(Step.OBSERVED, topic=DEPENDENCY_MISSED, fact=[item.nodeid, name])
        return (yield)


def _missed_dependency(call: pytest.CallInfo[object]) -> str | None:
    if call.excinfo is None or call.excinfo.type is not pytest.skip.Exception:
        return None
    for entry in call.excinfo.traceback:
        names = entry.frame.f_locals
        if entry.frame.f_globals.get("__name__") == "pytest_dependency" and "i" in names:
            return None if names["i"] in names["self"].results else str(names["i"])
    return None

"""Journals what a plugin can only get right if one process runs it all, for the runner to judge."""

from collections.abc import Generator

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Step

__tracebackhide__ = True


class DependencyRecorder:
    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._has_benchmarked = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[object]
    ) -> Generator[None, object, object]:
        if (name := internals.missed_dependency(call)) is not None:
            self._journal.write(Step.DEPENDENCY_MISSED, nodeid=item.nodeid, name=name)
        is_benchmark = call.when == "call" and "benchmark" in getattr(item, "fixturenames", ())
        if is_benchmark and not self._has_benchmarked:
            self._has_benchmarked = True
            self._journal.write(Step.BENCHMARKED)
        return (yield)

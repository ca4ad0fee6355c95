"""Journals that a process has run a benchmark. pytest-benchmark saves only one process's."""

from collections.abc import Generator

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Step
from testlanes.features.plugins import BENCHMARKED

__tracebackhide__ = True


class BenchmarkRecorder:
    def __init__(self, journal: JournalWriter) -> None:
        self._journal, self._has_benchmarked = journal, False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[object]
    ) -> Generator[None, object, object]:
        is_benchmark = call.when == "call" and "benchmark" in getattr(item, "fixturenames", ())
        if is_benchmark and not self._has_benchmarked:
            self._has_benchmarked = True
            self._journal.write(Step.OBSERVED, topic=BENCHMARKED, fact=None)
        return (yield)

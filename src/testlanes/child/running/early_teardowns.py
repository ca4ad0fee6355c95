"""Keeps an xfail marker from excusing a teardown that plain pytest would run after another test.

A wider fixture is torn down with the last test of a process, which then takes the blame.
"""

from collections.abc import Generator

import pytest

from testlanes.child import internals
from testlanes.child.protocol import TestTask

__tracebackhide__ = True


class EarlyTeardowns:
    def __init__(self, task: TestTask) -> None:
        self._ends_the_suite = task.ends_the_suite
        self._has_whole_files = not (task.assignment and task.assignment.may_prune)
        # The test with which pytest would tear each class, file and folder down.
        self._last_tests: dict[object, pytest.Item] = {}
        self._has_failed_early = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        if not self._has_whole_files:
            return
        for item in items:
            ends_everything = self._ends_the_suite and item is items[-1]
            for node in item.listchain():
                if ends_everything or not isinstance(node, pytest.Session | pytest.Directory):
                    self._last_tests[node] = item

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        if not item.get_closest_marker("xfail"):
            return (yield)
        early = [node for node in item.listchain()[:-1] if self._last_tests.get(node) is not item]
        with internals.watching_teardowns(item.session, early, self._note_failure):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        has_failed_early, self._has_failed_early = self._has_failed_early, False
        report = yield
        if has_failed_early and report.when == "teardown" and hasattr(report, "wasxfail"):
            report.outcome = "failed"
            del report.wasxfail
        return report

    def _note_failure(self) -> None:
        self._has_failed_early = True

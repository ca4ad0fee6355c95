"""Gives a lead's plugins each test's final reports, once."""

import contextlib
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import pytest

from testlanes.features.lead.messages import FinalFile, FinalTest

__tracebackhide__ = True

Reports = dict[str, list[dict[str, Any]]]


class Replay:
    def __init__(self, session: pytest.Session, run_id: str, node_of: Callable[[str], Any]) -> None:
        self._session, self._config = session, session.config
        self._run_id, self._node_of = run_id, node_of
        self._nodes: dict[str, Any] = {}
        # An empty value for each attribute that a real report has, by phase.
        self._blanks: dict[str, dict[str, object]] = {}

    def note_report_attributes(self, files: Sequence[FinalFile]) -> None:
        """Notes a passed test's attributes. A conftest may expect its own on made-up reports."""
        passed = (test for file in files for test in file.tests if test.outcome == "passed")
        if test := next(passed, None):
            for data in _load_reports(test.reports)[test.nodeid]:
                self._blanks[data["when"]] = {name: _blank(value) for name, value in data.items()}

    def replay_file(self, file: FinalFile) -> Iterator[None]:
        """Calls the hooks for a file's tests, failure and warnings. Yields after each test."""
        hook = self._config.hook
        kept = {path: _load_reports(path) for path in {test.reports for test in file.tests}}
        for test in file.tests:
            reports = self._reports(test, kept[test.reports].pop(test.nodeid, []))
            nodeid, location = test.nodeid + test.suffix, reports[0].location
            hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
            for report in reports:
                self._add_xdist_attributes(report, report.nodeid + test.suffix)
                hook.pytest_runtest_logreport(report=report)
            hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
            self._session.testscollected += 1
            yield
        if file.failure:
            report_of_file = pytest.CollectReport(file.nodeid, "failed", file.failure, [])
            hook.pytest_collectreport(report=report_of_file)
        elif file.skip_reason is not None:
            place = (str(self._config.rootpath / file.nodeid), 1, f"Skipped: {file.skip_reason}")
            report_of_file = pytest.CollectReport(file.nodeid, "skipped", place, [])
            hook.pytest_collectreport(report=report_of_file)
        for text, location_text, nodeid in file.warnings:
            self._warn(text, location_text, nodeid)
        yield

    def _reports(self, test: FinalTest, kept: list[dict[str, Any]]) -> list[pytest.TestReport]:
        """Returns the process's own reports if they show the final result, or else made-up ones."""
        restore = self._config.hook.pytest_report_from_serializable
        reports = [restore(config=self._config, data=data) for data in kept]
        # A process that died, or was killed, has reported only a part, or what no longer holds.
        is_usable = bool(reports) and reports[-1].when == "teardown"
        if test.is_red:
            is_usable &= any(report.failed for report in reports)
        elif test.outcome == "xfailed":
            is_usable &= any(hasattr(report, "wasxfail") for report in reports)
        if is_usable:
            return reports
        made_up = _made_up_reports(test, reports[0] if reports else None)
        known = vars(reports[0]) if reports else {}
        for report in made_up:
            for name, blank in self._blanks.get(report.when or "", {}).items():
                vars(report).setdefault(name, known.get(name, blank))
        return made_up

    def _add_xdist_attributes(self, report: Any, nodeid: str) -> None:
        name = getattr(report, "worker_id", "gw0")
        if name not in self._nodes:
            self._nodes[name] = self._node_of(name)
        report.nodeid = nodeid
        report.node, report.worker_id = self._nodes[name], name
        report.item_index, report.testrun_uid = self._session.testscollected, self._run_id

    def _warn(self, text: str, location: str, nodeid: str) -> None:
        name, _, message = text.partition(": ")
        file, _, line = location.rpartition(":")
        category = type(name, (Warning,), {})
        warning = warnings.WarningMessage(category(message), category, file, int(line or 0))
        when = "runtest" if nodeid else "collect"
        self._config.hook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": warning, "when": when, "nodeid": nodeid, "location": None}
        )


def _made_up_reports(test: FinalTest, first: pytest.TestReport | None) -> list[pytest.TestReport]:
    path, _, name = test.nodeid.partition("::")
    location = first.location if first else (path, None, name.replace("::", "."))

    def report(
        when: Literal["setup", "call", "teardown"],
        outcome: Literal["passed", "failed", "skipped"] = "passed",
        longrepr: str | tuple[str, int, str] | None = None,
    ) -> pytest.TestReport:
        made = pytest.TestReport(
            test.nodeid, location, first.keywords if first else {}, outcome, longrepr, when
        )
        made.duration = test.duration if when == "call" else 0
        return made

    if test.outcome in ("not-run", "error"):
        return [report("setup", "failed", test.text), report("teardown")]
    if test.is_red:
        call = report("call", "failed", test.text)
    elif test.outcome == "xfailed":
        call = report("call", "skipped", test.text)
    elif test.outcome == "skipped":
        call = report("call", "skipped", (path, 1, f"Skipped: {test.text}"))
    else:
        call = report("call")
    if test.outcome in ("xfailed", "xpassed"):
        call.wasxfail = test.text
    return [report("setup"), call, report("teardown")]


def _blank(value: object) -> object:
    return type(value)() if type(value) in (str, list, tuple, dict, int, float, bool) else None


def _load_reports(path: str) -> Reports:
    """Returns a unit's reports, by node id. A kill may have cut the last one short."""
    reports: Reports = defaultdict(list)
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), open(path, "rb") as file:
        while True:
            nodeid, data = pickle.load(file)
            reports[nodeid].append(data)
    return reports

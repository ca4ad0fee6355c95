"""Journals each test's start, deadline, reports and end."""

import functools
import os
from collections import Counter
from collections.abc import Generator
from warnings import WarningMessage

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.options import ini
from testlanes.child.protocol import STOP, Assignment, Step, TestTask, as_text, clip
from testlanes.child.recording import reports
from testlanes.child.recording.reports import MESSAGE_CHARACTERS
from testlanes.child.selecting.selector import key_of

__tracebackhide__ = True

ASKED_BY_THE_RUNNER = "run-tests asked this process to stop"


class Recorder:
    def __init__(self, task: TestTask, folder: str, journal: JournalWriter) -> None:
        self._keep_passing_output = task.keep_passing_output
        # A shared session replaces the assignment for each unit.
        self.assignment = task.assignment or Assignment(target="")
        self._journal = journal
        self._stop_file = os.path.join(folder, STOP)
        self._stop_file_exists = os.access
        self._item: pytest.Item | None = None
        self._reports_of_item: list[pytest.TestReport] = []
        self._limit = self._call_seconds = 0.0
        self._has_legacy_junit = self._times_only_calls = False
        self._call_only = False
        self._called: set[str] = set()
        self._has_torn_shared_down = False
        self._warnings: Counter[tuple[str, str, str]] = Counter()

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        internals.on_timeout(config, self._timed_out)
        internals.intercept_junit_fixtures(config, self._suite_property, self._junit_attribute)
        self._has_legacy_junit = ini(config, "junit_family") in ("legacy", "xunit1")
        self._times_only_calls = ini(config, "junit_duration_report") == "call"

    def pytest_warning_recorded(self, warning_message: WarningMessage, nodeid: str) -> None:
        text = f"{warning_message.category.__name__}: {as_text(warning_message.message)}"
        location = f"{warning_message.filename}:{warning_message.lineno}"
        self._warnings[clip(text, MESSAGE_CHARACTERS), location, nodeid] += 1

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        journal, key = self._journal, key_of(item)
        self._item, self._reports_of_item = item, []
        self._limit, self._call_only = internals.timeout_of(item)
        began = journal.clock()
        journal.write(Step.STARTED, key=key, limit=self._limit_outside_call())
        self._call_seconds = 0.0
        if self._has_legacy_junit:
            file, line, _ = item.location
            self._junit_attribute("file", file)
            if line is not None:
                self._junit_attribute("line", line)
        try:
            result = yield
        except BaseException as error:
            journal.write(Step.ABORTED, key=key, message=_abort_message(error))
            raise
        self._item = None
        self._finish(key, journal.clock() - began, item.user_properties)
        self._report_stop_flags(item.session)
        if self._stop_file_exists(self._stop_file, os.F_OK):
            item.session.shouldfail = ASKED_BY_THE_RUNNER
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Keeps a stop that the runner has asked for from giving a failure's exit code."""
        try:
            return (yield)
        except session.Failed:
            if session.shouldfail != ASKED_BY_THE_RUNNER:
                raise
            return True

    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        # pytest takes `pytest.exit` at import for a collection error, which ends a plain run too.
        if not call.excinfo or call.when != "collect":
            return
        for error in (call.excinfo.value, call.excinfo.value.__cause__):
            if isinstance(error, pytest.exit.Exception):
                self._ask_to_stop(f"pytest.exit({error.msg!r})")

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._ask_to_stop(f"pytest.exit({excinfo.value.msg!r})")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        self._report_stop_flags(session)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(
        self, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if request.scope == "function":
            return (yield)
        # Another process would have to set up a fixture again, but a class is never divided.
        is_costly = request.scope != "class"
        began = self._journal.clock()
        if is_costly:
            self._journal.write(
                Step.SHARED_SETUP, scope=request.scope, seconds=None, name=request.fixturename
            )
        try:
            return (yield)
        finally:
            if is_costly:
                seconds = self._journal.clock() - began
                self._journal.write(Step.SHARED_SETUP, scope=request.scope, seconds=seconds)
            # Added last, so it runs before the fixture's own teardown.
            request.addfinalizer(functools.partial(self._shared_teardown_begins, request.scope))

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self) -> None:
        if self._call_only:
            self._journal.write(Step.LIMIT, limit=self._limit)

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if self._call_only:
            self._journal.write(Step.LIMIT, limit=self._limit_outside_call())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item is self._item:
            # Subtests may make thousands of reports. The latest few have every name that counts.
            self._reports_of_item = [*self._reports_of_item[-2:], report]
        return report

    def item_of(self, report: pytest.TestReport) -> pytest.Item | None:
        """Returns the running test if the report is its own, whatever a hook has renamed it to."""
        item = self._item
        names = [made.nodeid for made in self._reports_of_item]
        return item if item and report.nodeid in (item.nodeid, *names) else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._journal.in_forked_copy:
            # A test forked, and the copy came back here: it must not run the other tests too.
            self._journal.exit(int(report.failed))
        item = self.item_of(report)
        key = key_of(item) if item else report.nodeid
        is_subtest = internals.is_subtest(report)
        if self._has_torn_shared_down and report.when == "setup" and report.passed:
            # The teardown was of a fixture's earlier parameter. From here on, the test is running.
            self._journal.write(Step.SHARED_TEARDOWN_ENDED, key=key)
        self._has_torn_shared_down = False
        if report.when == "call" and not is_subtest:
            self._called.add(key)
            self._call_seconds += report.duration
        outcome = reports.outcome_of(report)
        if report.sections and not is_subtest:
            self._journal.write(Step.PRINTED, key=key, output=reports.output_of(report))
        if outcome != "passed" and (report.failed or not is_subtest):
            self._record(key, outcome, report)
        if outcome == "rerun":
            self._journal.write(Step.LIMIT, limit=self._limit_outside_call())
        if report.when == "teardown" and item is None:
            # A plugin has run this test its own way, and only reports it.
            self._finish(key, report.duration, report.user_properties)

    def pytest_unconfigure(self) -> None:
        self.flush_warnings()

    def _report_stop_flags(self, session: pytest.Session) -> None:
        if session.shouldstop:
            self._ask_to_stop(f"session.shouldstop = {session.shouldstop!r}")
        # The runner counts failures over the whole run, and decides on those itself.
        reason = session.shouldfail
        is_maxfail = self.assignment.maxfail and str(reason).startswith("stopping after ")
        if reason and reason != ASKED_BY_THE_RUNNER and not is_maxfail:
            self._ask_to_stop(f"session.shouldfail = {reason!r}")

    def _ask_to_stop(self, how: str) -> None:
        self._journal.write(Step.STOP_ASKED, how=clip(how, MESSAGE_CHARACTERS))

    def _limit_outside_call(self) -> float:
        if not self._call_only or not self._limit:
            return self._limit
        # pytest-timeout leaves the fixtures alone, but every phase needs a deadline.
        startup_limit = self.assignment.startup_limit
        return max(self._limit, startup_limit) if startup_limit else 0

    def _record(self, key: str, outcome: str, report: pytest.TestReport) -> None:
        is_failure = outcome in ("failed", "error", "rerun")
        detail = report.longreprtext if is_failure else ""
        if internals.is_subtest(report):
            detail = f"{report.head_line}\n{detail}\n{reports.output_of(report)}"
        self._journal.write(
            Step.REPORTED,
            key=key,
            outcome=outcome,
            phase=report.when if report.when in ("setup", "teardown") else "call",
            message=reports.message_of(report),
            detail=clip(detail),
            line=reports.line_of(report) if is_failure else None,
            is_subtest=internals.is_subtest(report),
        )

    def _finish(self, key: str, duration: float, properties: list[tuple[str, object]]) -> None:
        self._journal.write(
            Step.FINISHED,
            key=key,
            duration=round(duration, 6),
            called=key in self._called,
            call_duration=round(self._call_seconds, 6) if self._times_only_calls else None,
            keep_output=self._keep_passing_output,
            properties=[(as_text(name), clip(as_text(value))) for name, value in properties],
        )
        self._called.discard(key)
        self.flush_warnings()

    def flush_warnings(self) -> None:
        for (message, location, nodeid), count in self._warnings.items():
            self._journal.write(
                Step.WARNED, message=message, location=location, nodeid=nodeid, count=count
            )
        self._warnings.clear()

    def _shared_teardown_begins(self, scope: str) -> None:
        self._has_torn_shared_down = True
        if item := self._item:
            spans_files = scope in ("package", "session")
            self._journal.write(Step.SHARED_TEARDOWN, key=key_of(item), spans_files=spans_files)

    def _timed_out(self, item: pytest.Item, seconds: float) -> None:
        self._journal.write(Step.TIMED_OUT, key=key_of(item), limit=seconds)

    def _junit_attribute(self, name: str, value: object) -> None:
        if item := self._item:
            name, value = as_text(name), clip(as_text(value))
            self._journal.write(Step.JUNIT_ATTRIBUTE, key=key_of(item), name=name, value=value)

    def _suite_property(self, name: str, value: object) -> None:
        self._journal.write(Step.SUITE_PROPERTY, name=as_text(name), value=clip(as_text(value)))


def _abort_message(error: BaseException) -> str:
    if isinstance(error, pytest.exit.Exception):
        return f"the test stopped pytest with pytest.exit({error.msg!r})"
    return clip(f"the test stopped pytest with {error!r}", MESSAGE_CHARACTERS)

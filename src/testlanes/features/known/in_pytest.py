"""Makes a known failure an xfail where it happens, so that pytest and its plugins see one too."""

import re
from collections import defaultdict
from collections.abc import Generator

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import KnownTest, Step, TestTask, clip, holds_here
from testlanes.child.recording.reports import message_of, outcome_of, text_of_error
from testlanes.child.selecting import splitting
from testlanes.child.selecting.focus import file_of
from testlanes.child.selecting.selector import IS_SKIPPED, KEY
from testlanes.features.known import EXCUSED, LISTED, MATCHED, known_failure
from testlanes.node_patterns import NodePatterns

__tracebackhide__ = True

_ENTRIES = pytest.StashKey[list[KnownTest]]()
_DETAIL_CHARACTERS = 4000


class KnownFailures:
    def __init__(self, task: TestTask, journal: JournalWriter) -> None:
        self._journal, self._only_known = journal, task.only_known
        self._false_conditions = {it.when for it in task.known if not holds_here(it.when)}
        self._by_pattern: dict[str, list[KnownTest]] = defaultdict(list)
        for known in task.known:
            if known.when not in self._false_conditions:
                if task.only_known and known.expect == "skip":
                    known = known._replace(expect="flaky")
                self._by_pattern[known.pattern].append(known)
        self._patterns = NodePatterns(self._by_pattern)
        self._collected: list[pytest.Item] = []
        # The failure in this phase is, or may be, in the teardown of a fixture of wider scope.
        self._is_wider_failure = False
        self._timed_out_after: float | None = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        internals.on_timeout(session.config, self._timed_out)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.append(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """Matches the patterns after all other plugins, which may change node ids or deselect."""
        yield
        matched: set[str] = set()
        for item in dict.fromkeys([*self._collected, *items]):
            if patterns := self._patterns.matching(item.nodeid, file_of(item).as_posix()):
                matched.update(patterns)
                entries = [it for pattern in sorted(patterns) for it in self._by_pattern[pattern]]
                _attach_entries(item, entries)
        fact = [sorted(matched), sorted(self._false_conditions)]
        self._journal.write(Step.OBSERVED, topic=MATCHED, fact=fact)
        if self._only_known:
            listed = [item for item in items if _ENTRIES in item.stash]
            wanted = splitting.with_inseparable_tests(listed, items)
            kept = set(wanted)
            config.hook.pytest_deselected(items=[item for item in items if item not in kept])
            items[:] = wanted

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._timed_out_after = None
        if entries := item.stash.get(_ENTRIES, None):
            self._note(item, LISTED, entries)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """Notices when a wider fixture's earlier parameter is torn down in a test's setup."""
        self._is_wider_failure = False
        try:
            return (yield)
        finally:
            if request.scope != "function":
                request.addfinalizer(self._blame_wider_fixture)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        if _ENTRIES not in item.stash:
            return (yield)
        failures = []
        wider = item.listchain()[:-1]
        try:
            with internals.watching_teardowns(item.session, wider, lambda: failures.append(item)):
                return (yield)
        finally:
            self._is_wider_failure = bool(failures)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[object]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        is_wider_failure, self._is_wider_failure = self._is_wider_failure, False
        report = yield
        if report.failed and _ENTRIES in item.stash and not is_wider_failure:
            self._excuse(item, call, report)
        return report

    def _excuse(
        self, item: pytest.Item, call: pytest.CallInfo[object], report: pytest.TestReport
    ) -> None:
        outcome, message = outcome_of(report), message_of(report)
        if self._timed_out_after is not None:
            outcome, message = "timeout", f"timed out after {self._timed_out_after:g}s"
            self._timed_out_after = None
        text = f"{text_of_error(call, report)}\n{message}"
        for entry in item.stash[_ENTRIES]:
            if outcome in entry.outcomes and re.search(entry.match, text):
                detail = clip(report.longreprtext, _DETAIL_CHARACTERS)
                self._note(item, EXCUSED, [entry, outcome, message, detail])
                report.outcome = "skipped"
                report.wasxfail = known_failure(entry.reason, f"{outcome}: {message}")
                return

    def _note(self, item: pytest.Item, topic: str, fact: object) -> None:
        key = item.stash.get(KEY, item.nodeid)
        self._journal.write(Step.NOTED, key=key, topic=topic, fact=fact)

    def _blame_wider_fixture(self) -> None:
        self._is_wider_failure = True

    def _timed_out(self, item: pytest.Item, seconds: float) -> None:
        self._timed_out_after = seconds


def _attach_entries(item: pytest.Item, entries: list[KnownTest]) -> None:
    item.stash[_ENTRIES] = entries
    if skip := next((entry for entry in entries if entry.expect == "skip"), None):
        item.stash[IS_SKIPPED] = True
        item.add_marker(pytest.mark.skip(reason=known_failure(skip.reason)), append=False)

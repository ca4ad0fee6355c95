"""The runner's side of the journal: the child's lines, folded into what is known so far."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from testlanes.child.protocol import REPEAT_SEPARATOR, Step
from testlanes.model.plan import Demand
from testlanes.model.results import CaseResult, Fault, Outcome, Status, WarningGroup
from testlanes.model.wording import limit_text

Phase = Literal["", "setup", "call", "teardown"]

TIMED_OUT_IN_A_FIXTURE = "timed out in a session fixture"
# Tracebacks and output past this many characters in a run stay in the logs alone.
DETAIL_BUDGET = 64 * 2**20
_REPORTS_KEPT = 20
_WARNINGS_KEPT = 200
_WORST_FIRST = (Outcome.FAILED, Outcome.ERROR, Outcome.XFAILED, Outcome.SKIPPED, Outcome.XPASSED)


@dataclass
class DetailBudget:
    left: int = DETAIL_BUDGET

    def spend(self, text: str) -> str:
        self.left -= len(text)
        return text if self.left >= 0 or not text else "(left out to save memory: see the log)"


@dataclass
class Trace:
    """What is known of a test that has started."""

    key: str
    reports: list[CaseResult] = field(default_factory=list)
    # The reports that are of failed subtests.
    subtests: list[CaseResult] = field(default_factory=list)
    reruns: list[CaseResult] = field(default_factory=list)
    output: str = ""
    junit_attributes: dict[str, str] = field(default_factory=dict)
    timed_out_after: float | None = None
    aborted: str = ""
    # A fixture that outlives a test is torn down in whichever test comes last.
    in_shared_teardown: bool = False
    # The fixture that is being torn down outlives the file too.
    spans_files: bool = False

    @property
    def nodeid(self) -> str:
        return nodeid_of(self.key)

    @property
    def failures(self) -> list[CaseResult]:
        return [report for report in self.reports if report.outcome.is_failure]


@dataclass(frozen=True)
class Collection:
    """The keys of a file's selected tests. The process is to run `to_run` of them."""

    tests: list[str]
    to_run: int
    # How many items pytest made, and their node ids before shards divided them.
    collected: int = 0
    whole: list[str] | None = None
    cut_points: list[int] = field(default_factory=list)
    # Each list is of tests that never run without each other.
    inseparable: list[list[str]] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    deselected: int = 0
    masked: int = 0
    # By test, why it cannot run on the devices that there are.
    unmet: dict[str, str] = field(default_factory=dict)
    # The number of devices and the bytes on each that the tests need, if they got others.
    needs: list[int] | None = None
    groups: list[str] = field(default_factory=list)
    taken: list[list[str]] = field(default_factory=list)
    at: float = 0

    @property
    def demand(self) -> Demand | None:
        return None if self.needs is None else Demand(*self.needs)

    @property
    def must_start_again(self) -> bool:
        """Whether the process ran nothing, for lack of devices or of its `xdist_group`s."""
        return self.needs is not None or bool(self.groups)


def nodeid_of(key: str) -> str:
    return key.partition(REPEAT_SEPARATOR)[0]


class Journal:
    def __init__(self, budget: DetailBudget | None = None) -> None:
        self._budget = budget or DetailBudget()
        self._partial_line = b""
        self.is_damaged = False
        self.reached = False
        self.collection_error: Fault | None = None
        self.skip_reason: str | None = None
        self.collection: Collection | None = None
        # A node id that the file lacks, and those that it has.
        self.not_found: tuple[str, list[str]] | None = None
        self.stop_request = ""
        # A rank has collected, and waits for the others; the process has chosen to stop after a
        # test.
        self.awaits_ranks = self.has_stopped_early = False
        self.open: dict[str, Trace] = {}
        self.results: dict[str, CaseResult] = {}
        self.failed_in_shared_teardown: set[str] = set()
        self._blamed_across_files: set[str] = set()
        self.teardown_error: Fault | None = None
        self.shared_setup_seconds: dict[str, float] = defaultdict(float)
        self.in_shared_setup = False
        self.session_fixture_in_setup = ""
        self.exit_code: int | None = None
        # The codes that pytest was heading for, at each look since its last test.
        self.session_statuses: set[int] = set()
        # A hook or a fixture, and not only failed tests, may have decided pytest's exit code.
        self.is_session_judged = False
        # The traceback of an exception in our own code.
        self.bug = ""
        # A shared process reports the path that it is collecting (and was, at a stop request), how
        # its opening ended, and whether it waits for its next unit.
        self.collecting = self.stopped_at = ""
        self.route: list[str | None] = []
        self.obstacle = ""
        self.groups: dict[str, list[str]] = {}
        self.is_paused = False
        # The running test's limit, and a count that changes whenever its clock restarts.
        self.limit = 0.0
        self.restarts_of_clock = 0
        self.warnings: dict[tuple[str, str], WarningGroup] = {}
        self.suite_properties: dict[str, str] = {}
        self.import_seconds: dict[str, float] = {}
        self.fixture_seconds: dict[str, float] = {}
        self.seconds_in_pools = 0.0
        self.conftest_loading: str | None = None
        self.failed_conftests: dict[str, str] = {}
        self.answer: dict[str, Any] | None = None
        # What features have observed, each under a topic of its own.
        self.observed: dict[str, list[Any]] = defaultdict(list)
        # What features have noted of single tests: pairs of a topic and a fact, by the test's key.
        self.notes: dict[str, list[tuple[str, Any]]] = {}

    def noted(self, key: str, topic: str) -> list[Any]:
        return [fact for fact_topic, fact in self.notes.get(key, ()) if fact_topic == topic]

    @property
    def running(self) -> Trace | None:
        return next(reversed(self.open.values()), None)

    @property
    def has_failures(self) -> bool:
        return any(test.outcome.is_failure for test in self.results.values())

    @property
    def faults(self) -> Iterator[Fault]:
        """The faults that the journal itself shows. They hold even while the process runs."""
        if self.bug:
            yield Fault(status=Status.ERROR, message="run-tests itself failed in its process")
        if self.is_damaged:
            message = "something else wrote into the process's journal"
            yield Fault(status=Status.ERROR, message=message)
        yield from filter(None, [self.collection_error, self.teardown_error])

    @property
    def failed_across_files(self) -> set[str]:
        """The tests that took the blame for a package's or the session's fixture."""
        cut_off = [key for key, trace in self.open.items() if trace.spans_files]
        return self._blamed_across_files.union(cut_off)

    def note_timeout(self) -> None:
        """Records it if the process's first test has timed out in a session fixture's setup."""
        if self.session_fixture_in_setup and not self.results:
            self.observed[TIMED_OUT_IN_A_FIXTURE].append(self.session_fixture_in_setup)

    def next_unit(self) -> "Journal":
        return Journal(self._budget)

    def feed(self, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            try:
                step, fields = json.loads(line)
                self.apply(Step(step), **fields)
            except (ValueError, TypeError):
                self.is_damaged = True

    def apply(self, step: Step, **fields: Any) -> None:
        getattr(self, f"_on_{step.value}")(**fields)

    def _trace(self, key: str) -> Trace:
        if key not in self.open:
            self.open[key] = Trace(key)
        return self.open[key]

    def _on_reached(self) -> None:
        self.reached = True

    def _on_collect_failed(self, message: str, detail: str) -> None:
        if not self.collection_error:
            message, detail = f"collection failed: {message}", self._budget.spend(detail)
            self.collection_error = Fault(status=Status.ERROR, message=message, detail=detail)

    def _on_collect_skipped(self, message: str) -> None:
        self.skip_reason = message

    def _on_not_found(self, node_id: str, known: list[str]) -> None:
        self.not_found = node_id, known

    def _on_collecting(self, path: str) -> None:
        self.collecting = path
        self.restarts_of_clock += 1

    def _on_opened(
        self, route: list[str | None], obstacle: str, groups: dict[str, list[str]]
    ) -> None:
        self.groups = groups
        self.route, self.obstacle, self.is_paused = route, obstacle, True

    def _on_unit_ended(self) -> None:
        self.is_paused = True

    def _on_awaits_ranks(self) -> None:
        self.awaits_ranks = True

    def _on_stopped_early(self) -> None:
        self.has_stopped_early = True

    def _on_cut(self, to_run: int) -> None:
        if self.collection:
            self.collection = replace(self.collection, to_run=to_run)

    def _on_teardown_failed(self, message: str, detail: str) -> None:
        message = f"the teardown of a package's or the session's fixture failed: {message}"
        self.teardown_error = Fault(status=Status.ERROR, message=message, detail=detail)

    def _on_shared_setup(self, scope: str, seconds: float | None, name: str = "") -> None:
        self.in_shared_setup = seconds is None
        self.session_fixture_in_setup = name if scope == "session" else ""
        self.shared_setup_seconds[scope] += seconds or 0

    def _on_stop_asked(self, how: str) -> None:
        if not self.stop_request:
            self.stop_request, self.stopped_at = how, self.collecting

    def _on_collected(self, **fields: Any) -> None:
        self.collection = Collection(**fields)
        self.restarts_of_clock += 1

    def _on_started(self, key: str, limit: float) -> None:
        self._trace(key)
        self._on_limit(limit)

    def _on_limit(self, limit: float) -> None:
        self.limit = limit
        self.restarts_of_clock += 1

    def _on_printed(self, key: str, output: str) -> None:
        self._trace(key).output = output

    def _on_reported(
        self,
        key: str,
        outcome: str,
        phase: Phase,
        message: str,
        detail: str,
        line: int | None,
        is_subtest: bool = False,
    ) -> None:
        trace = self._trace(key)
        report = CaseResult(
            nodeid=trace.nodeid,
            outcome=Outcome.FAILED if outcome == "rerun" else Outcome(outcome),
            phase=phase,
            message=message,
            detail=self._budget.spend(detail),
            line=line,
        )
        if report.outcome.is_failure:
            self._note_blame(trace)
        if outcome == "rerun":
            # Subtests are reported as they end, before anyone knows that their try will not count.
            trace.reruns += trace.subtests or [report]
            trace.reports = [kept for kept in trace.reports if kept not in trace.subtests]
            trace.subtests = []
            trace.timed_out_after = None
        elif len(trace.failures) < _REPORTS_KEPT:
            trace.reports.append(report)
            if is_subtest:
                trace.subtests.append(report)

    def _on_timed_out(self, key: str, limit: float) -> None:
        trace = self._trace(key)
        trace.timed_out_after = limit
        self.note_timeout()
        self._note_blame(trace)

    def _note_blame(self, trace: Trace) -> None:
        if trace.in_shared_teardown:
            self.failed_in_shared_teardown.add(trace.key)
        if trace.spans_files:
            self._blamed_across_files.add(trace.key)

    def _on_shared_teardown(self, key: str, spans_files: bool) -> None:
        trace = self._trace(key)
        trace.in_shared_teardown = True
        trace.spans_files |= spans_files

    def _on_shared_teardown_ended(self, key: str) -> None:
        trace = self._trace(key)
        trace.in_shared_teardown = trace.spans_files = False

    def _on_junit_attribute(self, key: str, name: str, value: str) -> None:
        self._trace(key).junit_attributes[name] = value

    def _on_aborted(self, key: str, message: str) -> None:
        self._trace(key).aborted = message

    def _on_finished(
        self,
        key: str,
        duration: float,
        called: bool,
        keep_output: bool,
        properties: list[Any],
        call_duration: float | None = None,
    ) -> None:
        trace = self.open.pop(key, None) or Trace(key)
        self.restarts_of_clock += 1
        earlier = self.results.get(key)
        # A plugin may run a test twice. A later pass does not undo a failure.
        if earlier and earlier.outcome.is_failure:
            return
        worst = min(trace.reports, key=lambda it: _WORST_FIRST.index(it.outcome), default=None)
        outcome, message = _outcome_of(trace, worst, called)
        self.results[key] = CaseResult(
            nodeid=trace.nodeid,
            outcome=outcome,
            duration=duration,
            message=message,
            detail="\n\n".join(failure.detail for failure in trace.failures),
            output=self._budget.spend(trace.output) if outcome.is_failure or keep_output else "",
            phase=worst.phase if worst else "",
            line=worst.line if worst else None,
            properties=tuple((name, value) for name, value in properties),
            earlier=tuple(trace.reruns),
            junit_attributes=tuple(trace.junit_attributes.items()),
            call_duration=call_duration,
            is_stand_in=outcome.is_failure and key in self.failed_in_shared_teardown,
        )

    def _on_warned(self, message: str, location: str, nodeid: str, count: int) -> None:
        group = WarningGroup(message=message, location=location, nodeid=nodeid, count=count)
        merge_warning(self.warnings, group)

    def _on_suite_property(self, name: str, value: str) -> None:
        self.suite_properties[name] = value

    def _on_costs(
        self, imports: dict[str, float], fixtures: dict[str, float], in_pools: float
    ) -> None:
        self.seconds_in_pools = in_pools
        self.import_seconds, self.fixture_seconds = imports, fixtures

    def _on_conftest(self, path: str, state: str, why: str = "") -> None:
        self.conftest_loading = path if state == "loading" else None
        if state == "failed":
            self.failed_conftests[path] = why

    def _on_answered(self, **fields: Any) -> None:
        self.answer = fields

    def _on_observed(self, topic: str, fact: object) -> None:
        self.observed[topic].append(fact)

    def _on_noted(self, key: str, topic: str, fact: object) -> None:
        self.notes.setdefault(key, []).append((topic, fact))

    def _on_session_judged(self) -> None:
        self.is_session_judged = True

    def _on_session_status(self, code: int) -> None:
        self.session_statuses.add(code)

    def _on_bug(self, detail: str) -> None:
        self.bug = self.bug or detail

    def _on_ended(self, exit_code: int) -> None:
        self.exit_code = exit_code


def merge_warning(groups: dict[tuple[str, str], WarningGroup], new: WarningGroup) -> None:
    key = new.message, new.location
    if key not in groups and len(groups) >= _WARNINGS_KEPT:
        key = "other warnings: see the logs", ""
    old = groups.get(key)
    nodeid, count = (old.nodeid, old.count + new.count) if old else (new.nodeid, new.count)
    groups[key] = WarningGroup(message=key[0], location=key[1], nodeid=nodeid, count=count)


def _outcome_of(trace: Trace, worst: CaseResult | None, called: bool) -> tuple[Outcome, str]:
    expected_to_fail = worst is not None and worst.outcome is Outcome.XFAILED
    if trace.timed_out_after is not None and not expected_to_fail:
        message = f"timed out after {limit_text(trace.timed_out_after)}"
        swallowed = "" if trace.failures else ", and swallowed pytest-timeout's exception"
        return Outcome.TIMEOUT, message + swallowed
    if worst:
        return worst.outcome, worst.message
    if not called:
        return Outcome.ERROR, "pytest finished this test without reporting its call"
    return (Outcome.FLAKY if trace.reruns else Outcome.PASSED), ""

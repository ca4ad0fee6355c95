"""Tells the dispatcher what a running unit's journal has gained."""

import threading
import time
from collections.abc import Callable

from testlanes.child.protocol import claim
from testlanes.execute.facts.evidence import Evidence
from testlanes.execute.facts.journal import Collection
from testlanes.execute.work import Unit
from testlanes.model import events
from testlanes.model.results import CaseResult
from testlanes.model.wording import counted

# Roughly what starting and ending a process adds to the time until it has collected.
_PROCESS_SECONDS = 0.1
# From this many items, collecting them again for each test is most of a run.
_MANY_ITEMS = 500


class UnitProgress:
    """Posts a unit's events. `command` gives the shell line that reproduces a failure."""

    def __init__(
        self,
        unit: Unit,
        evidence: Evidence,
        emit: Callable[[events.Event], None],
        revise: Callable[[str, CaseResult], CaseResult],
        command: Callable[[CaseResult], str],
        reopening: float = 0,
    ) -> None:
        self._unit, self._evidence, self._emit = unit, evidence, emit
        self.revise, self._command = revise, command
        # The seconds that a new shared process would take to start.
        self._reopening = reopening
        self._job, self._reservation = unit.job.id, unit.placement.reservation
        self._announced: set[str] = set()
        # The keys of the tests, and the faults, that the dispatcher knows to be red.
        self._reported: set[object] = set()
        self._seen_results = 0
        self._current_test: str | None = None
        self._has_collected = False
        self._has_offered = False
        self._asked_to_stop = False
        # The lock is held during a cut, so that the dispatcher hears of it before the unit's end.
        self._lock = threading.Lock()
        self._is_over = False
        self.began = time.monotonic()

    def tick(self) -> None:
        journal = self._evidence.journal
        self.report()
        if (running := journal.running) and running.key != self._current_test:
            self._current_test = running.key
            self._emit(events.CaseStarted(self._job, running.nodeid))
        if journal.collection and journal.collection.cut_points and self._may_be_cut():
            self._report_pace(journal.collection)

    def cut(self, label: str, position: int) -> None:
        """Takes the tests from `position` on away from the process, unless it has claimed them."""
        with self._lock:
            if not self._is_over and label == self._unit.label:
                is_taken = claim(self._evidence.folder, label, position)
                self._emit(events.Cut(self._job, self._reservation, is_taken))

    def end(self) -> None:
        with self._lock:
            self._is_over = True

    def report(self, tests: dict[str, CaseResult] | None = None) -> None:
        """Posts what is new. At the end, `tests` are the verdict's, with any blamed for a fault."""
        journal, job = self._evidence.journal, self._unit.job
        if job.stream and (text := self._evidence.new_output()):
            self._emit(events.Output(self._job, text))
        if journal.collection and not self._has_collected:
            self._has_collected = True
            self._warn_of_collecting_again(journal.collection)
        if tests is None:
            tests = self._new_results()
            self._report_red_facts(tests)
        for key, test in tests.items():
            self._announce(key, test)
        # A conftest that runs the tests its own way ends each file with pytest.exit.
        is_own_loop = job.settings.trust_exit_code and not (journal.results or journal.open)
        may_stop_the_run = not is_own_loop and job.collect_only is None
        if journal.stop_request and may_stop_the_run and not self._asked_to_stop:
            self._asked_to_stop = True
            self._emit(events.StopAsked(self._job, journal.stop_request))

    def _new_results(self) -> dict[str, CaseResult]:
        results = self._evidence.journal.results
        if len(results) <= self._seen_results:
            return {}
        finished = list(results.items())[self._seen_results :]
        self._seen_results = len(results)
        return {key: self.revise(key, test) for key, test in finished}

    def _report_red_facts(self, finished: dict[str, CaseResult]) -> None:
        journal = self._evidence.journal
        tests = {key: test for key, test in finished.items() if test.has_failed_at_all}
        # A test that has failed is reported at once, since its teardown may take long.
        if (running := journal.running) and running.failures and running.key not in self._reported:
            tests[running.key] = running.failures[0]
        faults = tuple(fault for fault in journal.faults if fault not in self._reported)
        if tests or faults:
            self._reported.update(tests, faults)
            self._emit(events.RedFactsSeen(self._job, self._reservation, tests, faults))

    def _announce(self, key: str, test: CaseResult) -> None:
        will_not_be_retried = test.outcome.is_failure and not self._unit.job.settings.retries_tests
        if will_not_be_retried and key not in self._announced:
            self._announced.add(key)
            command, log = self._command(test), f"{self._unit.name}.log"
            self._emit(events.CaseFailed(self._job, self._reservation, test, command, log))

    def _may_be_cut(self) -> bool:
        # Until its fixtures are set up, nobody knows what another process would cost.
        return not (self._unit.request.first_only or self._evidence.journal.in_shared_setup)

    def _report_pace(self, collection: Collection) -> None:
        journal, now = self._evidence.journal, time.monotonic()
        if not self._has_offered:
            self._has_offered = True
            tests, points = tuple(collection.tests), tuple(collection.cut_points)
            self._emit(events.Splittable(self._job, self._reservation, tests, points))
        in_fixtures = sum(journal.shared_setup_seconds.values())
        done = len(journal.results)
        pace = events.Pace(
            job=self._job,
            reservation=self._reservation,
            done=done,
            seconds_per_test=max(now - collection.at - in_fixtures, 0) / (done + 1),
            elapsed=now - self.began,
            cost=max(collection.at - self.began, 0) + in_fixtures + _PROCESS_SECONDS,
            reopening=self._reopening,
        )
        self._emit(pace)

    def _warn_of_collecting_again(self, collection: Collection) -> None:
        request = self._unit.request
        is_for_one_test = request.reason in ("isolate", "retry") and len(request.only or ()) == 1
        if is_for_one_test and collection.collected >= _MANY_ITEMS:
            text = (
                f"each process for one test of {self._unit.job.path} must collect "
                f"{counted(collection.collected, 'test')} again, so the time grows with the "
                "square of their number. Spread them over more functions or files."
            )
            self._emit(events.Notice(text))

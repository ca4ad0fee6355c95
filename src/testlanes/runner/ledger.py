"""A file's account across its units: what is owed, what runs next, and the final result."""

import itertools
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from testlanes.execute.journal import nodeid_of
from testlanes.execute.verdict import Verdict
from testlanes.model.plan import Job, RunRequest
from testlanes.model.results import (
    Attempt,
    CaseResult,
    Fault,
    FilePart,
    FileResult,
    Outcome,
    Reason,
    Status,
    digest_of_tests,
)
from testlanes.model.settings import Settings

_REDEEMING = (Outcome.PASSED, Outcome.FLAKY, Outcome.XPASSED, Outcome.XFAILED)

Keys = tuple[str, ...]


@dataclass
class _Sweep:
    """One go through the whole file, in as many units as that takes."""

    # It goes through only the selected tests, to show how a process of theirs ends.
    is_for_exit: bool = False

    # And whether these, which have passed alone, pass after the others too.
    victims: Collection[str] = ()
    first: Verdict | None = None
    selected: Keys = ()
    tests: dict[str, CaseResult] = field(default_factory=dict)
    fault: Fault | None = None
    restarts: int = 0
    # Nothing more of it may start.
    is_over: bool = False
    gave_up_because: str = ""

    @property
    def owed(self) -> Keys:
        return tuple(key for key in self.selected if key not in self.tests)


class Ledger:
    """Requests wait here until they are taken, and are then out until they are recorded."""

    def __init__(self, settings: Settings, failed_before: Sequence[CaseResult] = ()) -> None:
        self._settings = settings
        # From processes that were cut short through no fault of theirs, by node id.
        self._failed_before: dict[str, CaseResult] = {}
        self.keep_failures(failed_before)
        self._sweep: _Sweep | None = _Sweep()
        self._settled: _Sweep | None = None
        self._waiting: deque[RunRequest] = deque()
        # For each request that waits or is out: the tests that it and its successors answer for.
        # None is all that the file selects.
        self._shares: dict[int, Keys | None] = {}
        self._requests = 0
        self._may_prune = True
        self._block_starts: frozenset[str] = frozenset()
        # For a test that never runs alone: all those that it runs with, in order.
        self._mates: dict[str, Keys] = {}
        self._file_retries = 0
        self._test_retries: Counter[str] = Counter()
        self._to_retry: deque[Keys] = deque()
        # They are known to fail, or have failed again among the others: each would hide the exit.
        self._hiding_exit: set[str] = set()
        self._stand_ins: set[str] = set()
        # They have failed after the tests before them. No retry alone can speak for them.
        self._failing_in_company: set[str] = set()
        # What other files of a shared process may have caused. A retry alone proves nothing.
        self._shared_fault_tests: set[str] = set()
        self._shared_fault: Fault | None = None
        self._fault_was_cleared = False
        # A retry of the whole file had no fault and no failure, not even a known one.
        self._has_ended_well = False
        self._attempt_of_request: dict[int, int] = {}
        self.attempts: list[Attempt] = []
        self._add("first", None, spent=0)

    @property
    def is_settled(self) -> bool:
        return not self._shares

    def take(self) -> RunRequest | None:
        return self._waiting.popleft() if self._waiting else None

    def cut(
        self, request: RunRequest, tests: Keys, positions: Sequence[int], elapsed: float
    ) -> None:
        """The process, which has these `tests`, stops at the first position. Others take over."""
        assert self._sweep is not None
        if self._shares[request.number] is None:
            self._sweep.selected = tests
        given = set(tests[positions[0] :])
        own = self._shares[request.number] or tests
        self._shares[request.number] = tuple(key for key in own if key not in given)
        for start, end in itertools.pairwise([*positions, len(tests)]):
            self._add("split", tests[start:end], request.spent + elapsed)

    def halve_waiting(self) -> bool:
        """Where each test has a process anyway, no process need give anything up."""
        for request in self._waiting:
            share = self._shares[request.number] or ()
            starts = [at for at, key in enumerate(share) if at and key in self._block_starts]
            if starts and self._sweep:
                middle = min(starts, key=lambda start: abs(start - len(share) / 2))
                self._shares[request.number] = share[:middle]
                self._add("split", share[middle:], request.spent)
                return True
        return False

    def keep_failures(self, tests: Sequence[CaseResult]) -> None:
        """Their unit runs again, which is no retry: a pass there does not undo them."""
        self._failed_before |= {it.nodeid: replace(it, attempt=None, earlier=()) for it in tests}

    def is_flaky(self, key: str) -> bool:
        test = self._settled.tests.get(key) if self._settled else None
        return test is not None and test.outcome is Outcome.FLAKY

    def owe_exit(
        self, keys: Collection[str], victims: Collection[str] = (), has_other_files: bool = False
    ) -> None:
        """It is settled, but no process with these tests has been seen to end well."""
        assert self._settled is not None
        wanted = (set(keys) - self._hiding_exit).union(victims)
        share = tuple(key for key in self._settled.selected if key in wanted)
        if share and (has_other_files or not self._has_ended_well):
            self._sweep = _Sweep(is_for_exit=True, selected=share, victims=victims)
            self._add("retry", share, spent=0)

    def again(self, request: RunRequest) -> RunRequest:
        """The request for one that was lost, less what it has given to others since."""
        share = self._shares.pop(request.number)
        self._add(request.reason, share, request.spent)
        return self._waiting.pop()

    def record(self, request: RunRequest, verdict: Verdict, attempt: Attempt) -> None:
        index = self._attempt_of_request[request.number] = len(self.attempts)
        self.attempts.append(attempt)
        tests = {key: replace(test, attempt=index) for key, test in verdict.tests.items()}
        verdict = replace(verdict, tests=tests)
        self._stand_ins |= verdict.stand_ins
        self._hiding_exit.update(key for key, test in tests.items() if test.is_known_failure)
        self._shared_fault_tests |= verdict.shared_fault_tests
        if verdict.is_shared_fault:
            self._shared_fault = _worst(self._shared_fault, verdict.fault)
        share = self._shares.pop(request.number)
        missed = request.may_prune and _lacks_tests(request, verdict)
        self._may_prune &= not missed
        if self._sweep:
            self._add_to_sweep(self._sweep, request, share, verdict, attempt.duration, missed)
        elif missed:
            self._add("retry", share, spent=0)
        elif share:
            self._settle_retry(share, verdict)
        if not self._shares:
            self._go_on()

    def record_exit(self, request: RunRequest, verdict: Verdict, ending: Attempt) -> None:
        """The end of the shared process whose last unit was this request."""
        index = self._attempt_of_request[request.number]
        attempt = self.attempts[index]
        self.attempts[index] = replace(
            attempt,
            exit_code=ending.exit_code,
            signal=ending.signal,
            leaked=ending.leaked,
            served=ending.served or attempt.served,
            peak_memory=max(attempt.peak_memory, ending.peak_memory),
            peak_device_memory=max(attempt.peak_device_memory, ending.peak_device_memory),
            device_memory_left=ending.device_memory_left,
            fault=attempt.fault or verdict.fault,
            artifacts=ending.artifacts or attempt.artifacts,
            artifact_files=ending.artifact_files or attempt.artifact_files,
            command=ending.command if verdict.fault else attempt.command,
        )
        self._shared_fault = _worst(self._shared_fault, verdict.fault)

    def record_lost_exit(self, request: RunRequest) -> None:
        message = "the process that served it was lost before it could end, so its exit is unknown"
        index = self._attempt_of_request[request.number]
        fault = Fault(status=Status.ERROR, message=message)
        self.record_exit(request, Verdict(selected=None, fault=fault), self.attempts[index])

    def close(self, job: Job, stopped_because: str = "") -> FileResult:
        """The file's result. Whatever is still owed is `not-run`."""
        if self._sweep and (self._sweep.first or self._sweep.is_for_exit or not self._settled):
            self._settle_sweep()
        sweep = self._settled or _Sweep()
        fault = _worst(sweep.fault, self._shared_fault)
        was_stopped = sweep.first is None or (fault and fault.status is Status.NOT_RUN)
        why = sweep.gave_up_because or (fault.message if fault and not was_stopped else "")
        why = why or stopped_because
        tests = tuple(
            sweep.tests.get(key)
            or CaseResult(nodeid=nodeid_of(key), outcome=Outcome.NOT_RUN, message=why)
            for key in dict.fromkeys([*sweep.selected, *sweep.tests])
        )
        if self._failed_before:
            tests = _with_failures(tests, self._failed_before)
        first = sweep.first or Verdict(selected=None)
        statuses = [status_of(test) for test in tests] or [first.bare_status]
        statuses += [Status.FLAKY] * self._fault_was_cleared
        statuses += [Status.NOT_RUN] if was_stopped else [fault.status] if fault else []
        return FileResult(
            path=job.path,
            lane=job.lane,
            status=min(statuses, key=lambda status: status.rank),
            duration=round(sum(attempt.duration for attempt in self.attempts), 6),
            attempts=tuple(self.attempts),
            tests=tests,
            fault=None if was_stopped else fault,
            message=why if was_stopped or sweep.owed else "" if tests or fault else first.message,
            deselected=first.deselected,
            masked=first.masked,
            part=_part_of(job, first),
        )

    def _add(self, reason: Reason, share: Keys | None, spent: float) -> None:
        self._requests += 1
        self._shares[self._requests] = share
        isolates = self._settings.isolate == "test"
        request = RunRequest(
            number=self._requests,
            reason=reason,
            only=self._with_mates(share[0], among=share) if share and isolates else share,
            first_only=isolates,
            may_prune=self._may_prune and share is not None,
            is_retry=self._settled is not None,
            is_for_exit=bool(self._sweep and self._sweep.is_for_exit),
            spent=spent,
        )
        self._waiting.append(request)

    def _with_mates(self, key: str, among: Collection[str]) -> Keys:
        return tuple(mate for mate in self._mates.get(key, [key]) if mate in among)

    def _add_to_sweep(
        self,
        sweep: _Sweep,
        request: RunRequest,
        share: Keys | None,
        verdict: Verdict,
        seconds: float,
        missed: bool,
    ) -> None:
        if share is None:
            share = sweep.selected = verdict.selected or ()
            self._block_starts = verdict.block_starts
        if request.only is None:
            self._mates |= {key: mates for mates in verdict.inseparable for key in mates}
        if sweep.first is None or request.only is None:
            sweep.first = verdict
        made_progress = any(key in verdict.tests for key in share)
        for key, test in verdict.tests.items():
            # Only a plugin can make a test run twice. A later pass does not undo a failure.
            if key not in sweep.tests or test.outcome.is_failure:
                sweep.tests[key] = test
        sweep.fault = _worst(sweep.fault, verdict.fault)
        is_restart = verdict.ended_abruptly or bool(verdict.sticky)
        # The list of known failures bounds those.
        sweep.restarts += is_restart and verdict.is_red
        sweep.is_over |= verdict.is_final
        owed = tuple(key for key in share if key not in sweep.tests)
        # After a shared-process fault, a new process has none of what may have caused it.
        may_go_on = made_progress or missed or verdict.is_shared_fault
        spent = request.spent + seconds
        if verdict.is_shared_fault and verdict.selected is None and not sweep.selected:
            self._add("resume", None, spent)
        elif not owed or sweep.is_over:
            return
        elif not may_go_on:
            self._give_up_on_node_ids(sweep)
        elif sweep.restarts > self._settings.max_restarts:
            sweep.gave_up_because = (
                f"the file reached its max-restarts of {self._settings.max_restarts}"
            )
        else:
            is_next_test = self._settings.isolate == "test" and not is_restart
            self._add("isolate" if is_next_test else "resume", owed, spent)

    def _give_up_on_node_ids(self, sweep: _Sweep) -> None:
        if not sweep.fault:
            sweep.gave_up_because = "a fresh process did not collect it again"
            message = (
                "some tests did not run: a fresh process did not collect the same "
                "node ids. Give each test an id that does not change from one process to the next."
            )
            sweep.fault = Fault(status=Status.ERROR, message=message)

    def _go_on(self) -> None:
        """Nothing waits and nothing is out."""
        if self._sweep:
            self._settle_sweep()
        if not self._to_retry:
            self._plan_retries()
        if self._to_retry:
            # Each alone, so that a failure cannot poison its neighbours a second time.
            self._add("retry", self._to_retry.popleft(), spent=0)

    def _settle_sweep(self) -> None:
        new, old, self._sweep = self._sweep, self._settled, None
        if old is None or new is None:
            self._settled = new
            return
        if new.is_for_exit:
            self._settle_exit(old, new)
            return
        ran_all_again = not new.owed and {*old.selected, *old.tests} <= set(new.tests)
        ran_something = any(test.outcome is not Outcome.SKIPPED for test in new.tests.values())
        passed_by_exit_code = new.first is not None and new.first.bare_status is Status.PASSED
        if not new.fault and ran_all_again and (ran_something or passed_by_exit_code):
            self._fault_was_cleared |= old.fault is not None
            self._has_ended_well = not any(
                test.outcome.is_failure or test.is_known_failure for test in new.tests.values()
            )
            old.fault, old.gave_up_because = None, ""
            old.first, old.selected = new.first, new.selected
        elif not old.selected and new.selected:
            old.first, old.selected = new.first, new.selected
        # A pass counts only from a sweep that was sound to its end.
        old.fault = old.fault or new.fault
        for key, test in new.tests.items():
            if key not in self._shared_fault_tests and key not in self._failing_in_company:
                old.tests[key] = _after_retry(old.tests[key], test) if key in old.tests else test

    def _settle_exit(self, old: _Sweep, new: _Sweep) -> None:
        old.fault = old.fault or new.fault
        if new.owed and not old.fault:
            message = "its tests passed, but no process of theirs was seen to end well"
            old.fault = Fault(status=Status.ERROR, message=message)
        for key, test in new.tests.items():
            if not test.outcome.is_failure:
                continue
            before = old.tests.get(key)
            if before and (key in new.victims or test.may_be_a_victim):
                old.tests[key] = _after_company(before, test, key in new.victims)
                # Asynchronous work may be met by another test each time.
                self._failing_in_company.update([key] if new.victims else [])
                continue
            self._hiding_exit.update(self._mates.get(key, [key]))
            # A test that has passed on its retry stays flaky, unless it now stands for a fixture.
            if before and before.outcome is Outcome.FLAKY and key not in self._stand_ins:
                old.tests[key] = replace(before, earlier=(*before.earlier, test))
            else:
                old.tests[key] = _after_retry(before, test) if before else test

    def _settle_retry(self, share: Keys, verdict: Verdict) -> None:
        assert self._settled is not None
        tests = self._settled.tests
        # A pass counts only from a process that was sound to its end, and ran all its tests.
        is_sound = not verdict.fault and all(key in verdict.tests for key in share)
        for key in share:
            again = verdict.tests.get(key)
            if again and key in tests and (again.outcome.is_failure or is_sound):
                tests[key] = _after_retry(tests[key], again)

    def _plan_retries(self) -> None:
        assert self._settled is not None
        retries, tests = self._settings.retries, self._settled.tests
        if not retries:
            return
        failed = [
            key
            for key in tests
            if tests[key].outcome.is_failure and key not in self._shared_fault_tests
            if key not in self._failing_in_company and not tests[key].fails_by_passing
        ]
        # Alone, a stand-in would pass without the fixture that failed.
        if self._settled.fault or self._stand_ins.intersection(failed):
            if self._file_retries < retries:
                self._file_retries += 1
                self._sweep = _Sweep()
                self._test_retries.update(failed)
                self._add("retry", None, spent=0)
            return
        due = [key for key in failed if self._test_retries[key] < retries]
        self._test_retries.update(due)
        self._to_retry.extend(dict.fromkeys(self._with_mates(key, among=tests) for key in due))


def _lacks_tests(request: RunRequest, verdict: Verdict) -> bool:
    """Whether a process that was sound did not find all that it was to run."""
    if verdict.selected is None or verdict.fault or verdict.is_final:
        return False
    return not set(verdict.selected).issuperset(request.only or ())


def _part_of(job: Job, first: Verdict) -> FilePart | None:
    if job.piece is None:
        return None
    whole = "" if first.whole is None else digest_of_tests(first.whole)
    return FilePart(indexes=job.piece.indexes, total=job.piece.total, whole=whole)


def _after_retry(old: CaseResult, new: CaseResult) -> CaseResult:
    if not old.outcome.is_failure:
        ran_at_last = old.outcome is Outcome.SKIPPED
        return replace(new, earlier=old.earlier) if new.outcome.is_failure or ran_at_last else old
    if old.fails_by_passing:
        return old
    earlier = (*old.earlier, replace(old, earlier=()), *new.earlier)
    if new.outcome.is_failure:
        return replace(new, earlier=earlier)
    # A retry that skips the test has shown nothing, and a known failure excuses no other.
    if new.is_known_failure:
        return old
    return (
        replace(new, outcome=Outcome.FLAKY, earlier=earlier) if new.outcome in _REDEEMING else old
    )


def _after_company(old: CaseResult, new: CaseResult, was_a_victim: bool) -> CaseResult:
    if not was_a_victim:
        return _after_retry(old, new)
    message = f"{new.message}\nIt passes alone, and has twice failed after the tests before it."
    return replace(new, message=message, passes_alone=True, earlier=old.earlier)


def _with_failures(
    tests: Sequence[CaseResult], failures: dict[str, CaseResult]
) -> tuple[CaseResult, ...]:
    missing = dict(failures)
    before = [missing.pop(test.nodeid, test) for test in tests]
    kept = (new if new.outcome.is_failure else old for new, old in zip(tests, before, strict=True))
    return (*kept, *missing.values())


def status_of(test: CaseResult) -> Status:
    if test.outcome is Outcome.ERROR and test.phase:
        # A fixture's error is an ordinary failure, in a complete journal.
        return Status.FAILED
    has_own_status = test.outcome.is_red or test.outcome is Outcome.FLAKY
    return Status(test.outcome.value) if has_own_status else Status.PASSED


def _worst(*faults: Fault | None) -> Fault | None:
    return min(filter(None, faults), key=lambda fault: fault.status.rank, default=None)

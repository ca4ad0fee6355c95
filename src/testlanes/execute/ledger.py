"""A file's account across its processes: what is owed, what runs next, and the final result."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

from testlanes.execute.journal import nodeid_of
from testlanes.execute.verdict import Verdict
from testlanes.model.plan import Job
from testlanes.model.results import Attempt, CaseResult, Fault, FileResult, Outcome, Status
from testlanes.model.settings import Settings
from testlanes.model.wording import counted

_REDEEMING = (Outcome.PASSED, Outcome.FLAKY, Outcome.XPASSED, Outcome.XFAILED)


@dataclass(frozen=True)
class Order:
    """What the next process is to run: all that is selected, or `only` these."""

    reason: Literal["first", "resume", "isolate", "retry"]
    only: tuple[str, ...] | None = None
    first_only: bool = False


@dataclass
class _Sweep:
    """One go through the whole file, in as many processes as that takes."""

    first: Verdict | None = None
    tests: dict[str, CaseResult] = field(default_factory=dict)
    fault: Fault | None = None
    restarts: int = 0
    was_cut_short: bool = False
    gave_up_because: str = ""

    @property
    def selected(self) -> tuple[str, ...]:
        return (self.first.selected or ()) if self.first else ()

    @property
    def owed(self) -> tuple[str, ...]:
        return tuple(key for key in dict.fromkeys(self.selected) if key not in self.tests)

    def add(self, verdict: Verdict, max_restarts: int) -> bool:
        """Returns whether the sweep is over."""
        self.first = self.first or verdict
        made_progress = any(key in verdict.tests for key in self.owed)
        self.tests = verdict.tests | self.tests
        self.fault = _worst(self.fault, verdict.fault)
        self.was_cut_short = verdict.ended_abruptly
        self.restarts += verdict.ended_abruptly
        owed = len(self.owed)
        if not owed or verdict.is_final:
            return True
        if not made_progress and not self.fault:
            self.gave_up_because = "a fresh process did not collect it again"
            message = (
                f"{counted(owed, 'test')} did not run: a fresh process did not collect the same "
                "node ids. Give each test an id that does not change from one process to the next."
            )
            self.fault = Fault(status=Status.ERROR, message=message)
        elif made_progress and self.restarts > max_restarts:
            self.gave_up_because = f"the file reached its max-restarts of {max_restarts}"
        return not made_progress or self.restarts > max_restarts


class Ledger:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sweep: _Sweep | None = _Sweep()
        self._settled: _Sweep | None = None
        self._file_retries = 0
        self._test_retries: Counter[str] = Counter()
        self._to_retry: list[str] = []
        self._stand_ins: set[str] = set()
        self._fault_was_cleared = False
        self.attempts: list[Attempt] = []

    def next_order(self) -> Order | None:
        isolates = self._settings.isolate == "test"
        if (sweep := self._sweep) is None:
            # Each alone, so that a failure cannot poison its neighbours a second time.
            return Order("retry", (self._to_retry[0],)) if self._to_retry else None
        if sweep.first is None:
            return Order("retry" if self._settled else "first", None, isolates)
        reason: Literal["resume", "isolate"] = "resume" if sweep.was_cut_short else "isolate"
        return Order(reason if isolates else "resume", sweep.owed, isolates)

    def record(self, verdict: Verdict, attempt: Attempt) -> None:
        index = len(self.attempts)
        self.attempts.append(attempt)
        tests = {key: replace(test, attempt=index) for key, test in verdict.tests.items()}
        verdict = replace(verdict, tests=tests)
        self._stand_ins |= verdict.stand_ins
        if self._sweep is None:
            self._settle_retry(self._to_retry.pop(0), verdict)
        elif self._sweep.add(verdict, self._settings.max_restarts):
            self._settle_sweep()
        if self._sweep is None and not self._to_retry:
            self._plan_retries()

    def close(self, job: Job, stopped_because: str = "") -> FileResult:
        """The file's result. Whatever is still owed is `not-run`."""
        if self._sweep and (self._sweep.first or not self._settled):
            self._settle_sweep()
        sweep = self._settled or _Sweep()
        fault = sweep.fault
        was_stopped = sweep.first is None or (fault and fault.status is Status.NOT_RUN)
        why = sweep.gave_up_because or (fault.message if fault and not was_stopped else "")
        why = why or stopped_because
        tests = tuple(
            sweep.tests.get(key)
            or CaseResult(nodeid=nodeid_of(key), outcome=Outcome.NOT_RUN, message=why)
            for key in dict.fromkeys([*sweep.selected, *sweep.tests])
        )
        first = sweep.first or Verdict(selected=None)
        statuses = [_status_of(test) for test in tests] or [first.bare_status]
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
        )

    def _settle_sweep(self) -> None:
        new, old, self._sweep = self._sweep, self._settled, None
        if old is None or new is None:
            self._settled = new
            return
        ran_all_again = not new.owed and {*old.selected, *old.tests} <= set(new.tests)
        ran_something = any(test.outcome is not Outcome.SKIPPED for test in new.tests.values())
        passed_by_exit_code = new.first is not None and new.first.bare_status is Status.PASSED
        if not new.fault and ran_all_again and (ran_something or passed_by_exit_code):
            self._fault_was_cleared |= old.fault is not None
            old.fault, old.gave_up_because = None, ""
            old.first = new.first
        elif not old.selected and new.selected:
            old.first = new.first
        # A pass counts only from a sweep that was sound to its end.
        old.fault = old.fault or new.fault
        for key, test in new.tests.items():
            old.tests[key] = _after_retry(old.tests[key], test) if key in old.tests else test

    def _settle_retry(self, key: str, verdict: Verdict) -> None:
        assert self._settled is not None
        again = verdict.tests.get(key)
        # A pass counts only from a process that was sound to its end.
        if again and (again.outcome.is_failure or not verdict.fault):
            self._settled.tests[key] = _after_retry(self._settled.tests[key], again)

    def _plan_retries(self) -> None:
        assert self._settled is not None
        retries = self._settings.retries
        # Alone, a stand-in would pass without the fixture that failed.
        if self._settled.fault or self._stand_ins.intersection(self._failed_keys()):
            if self._file_retries < retries:
                self._file_retries += 1
                self._sweep = _Sweep()
                self._test_retries.update(self._failed_keys())
            return
        self._to_retry = [key for key in self._failed_keys() if self._test_retries[key] < retries]
        self._test_retries.update(self._to_retry)

    def _failed_keys(self) -> list[str]:
        assert self._settled is not None
        return [key for key, test in self._settled.tests.items() if test.outcome.is_failure]


def _after_retry(old: CaseResult, new: CaseResult) -> CaseResult:
    if not old.outcome.is_failure:
        ran_at_last = old.outcome is Outcome.SKIPPED
        return replace(new, earlier=old.earlier) if new.outcome.is_failure or ran_at_last else old
    earlier = (*old.earlier, replace(old, earlier=()), *new.earlier)
    if new.outcome.is_failure:
        return replace(new, earlier=earlier)
    # A retry that skips the test has shown nothing.
    return (
        replace(new, outcome=Outcome.FLAKY, earlier=earlier) if new.outcome in _REDEEMING else old
    )


def _status_of(test: CaseResult) -> Status:
    if test.outcome is Outcome.ERROR and test.phase:
        # A fixture's error is an ordinary failure, in a complete journal.
        return Status.FAILED
    has_own_status = test.outcome.is_red or test.outcome is Outcome.FLAKY
    return Status(test.outcome.value) if has_own_status else Status.PASSED


def _worst(*faults: Fault | None) -> Fault | None:
    return min(filter(None, faults), key=lambda fault: fault.status.rank, default=None)

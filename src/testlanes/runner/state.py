"""Every file's ledger, and the run's tally, which takes each file once nothing more can come."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from testlanes.execute.facts.journal import nodeid_of
from testlanes.execute.work import Findings
from testlanes.model import events
from testlanes.model.plan import Job
from testlanes.model.results import Fault, FileResult, Outcome, Problem
from testlanes.runner.attempts import Entry
from testlanes.runner.exits import OwedExits
from testlanes.runner.ledger import Ledger

# Saves a job's new entry, for `--resume`.
KeepEntry = Callable[[int, Entry], None]
Emit = Callable[[events.Event], None]


@dataclass
class Tally:
    files: dict[int, FileResult] = field(default_factory=dict)
    findings: dict[int, Findings] = field(default_factory=dict)
    # The entries that files have from a run which this one resumes.
    carried: dict[int, list[Entry]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    retirements: dict[str, None] = field(default_factory=dict)
    devices: dict[str, None] = field(default_factory=dict)
    # The keys of the settings that ended the run, which a rerun goes without.
    fatal_settings: set[str] = field(default_factory=set)
    slots: int = 0
    capacities: tuple[int, ...] = ()


class RunState:
    """Tracks each file from its start to its end. `tally` may hold files of a resumed run."""

    def __init__(self, jobs: Sequence[Job], emit: Emit, tally: Tally, keep: KeepEntry) -> None:
        self._emit = emit
        self.jobs = {job.id: job for job in jobs}
        self.ledgers = {
            job.id: Ledger(job, tally.carried.get(job.id, ()), functools.partial(keep, job.id))
            for job in jobs
        }
        self.tally = tally
        tally.findings |= {job.id: Findings() for job in jobs}
        self.exits = OwedExits()
        # A finished file keeps its ledger, since it may be reopened for an exit check.
        self._finished_ledgers: dict[int, Ledger] = {}
        # By job: the units that run it now, plus the shared processes whose exit it awaits.
        self._holds: Counter[int] = Counter()
        self._shown_running: set[int] = set()
        self._abandoned: dict[int, str] = {}
        self._changed: dict[int, None] = {}
        self._failures: Counter[int] = Counter()
        self.failures = sum(map(_failures_in, tally.files.values()))
        # Finished files that are not yet final: the new ones, and those that await an exit.
        self._just_finished: set[int] = set()
        self._awaiting: set[int] = set()
        self._exits_seen = 0

    def is_wanted(self, job: int) -> bool:
        return job in self.ledgers and job not in self._abandoned

    def hold(self, job: int) -> None:
        self._holds[job] += 1
        if job not in self._shown_running:
            self._shown_running.add(job)
            self._emit(events.FileStarted(self.jobs[job]))

    def hold_for_exit(self, job: int) -> None:
        self.hold(job)
        self._emit(events.ExitAwaited(job))

    def release(self, job: int) -> None:
        self._holds[job] -= 1
        self.mark_changed(job)

    def mark_changed(self, job: int) -> None:
        self._changed[job] = None

    def abandon(self, job: int, why: str, fault: Fault | None = None) -> None:
        """Starts nothing more of the file. Its remaining tests are `not-run`, for this reason."""
        self._abandoned.setdefault(job, why)
        if fault and job in self.ledgers:
            self.ledgers[job].record_fault(fault)
        self.mark_changed(job)

    def abandon_all(self, why: str) -> None:
        for job in self.ledgers:
            self.abandon(job, why)

    def count_failures(self, job: int, count: int) -> None:
        self._failures[job] += count
        self.failures += count

    def count_if_settled(self, job: int) -> None:
        """Counts a settled file's failures early, so that -x lets nothing else start."""
        ledger = self.ledgers[job]
        if ledger.is_settled:
            self.count_failures(job, _failures_in(ledger.result()) - self._failures[job])

    def reopen_for_exits(self) -> Iterator[Job]:
        """Requests the exit checks that are due, and yields their jobs."""

        def ledger_of(job: int) -> Ledger:
            return self.ledgers.get(job) or self._finished_ledgers[job]

        def is_done(job: int) -> bool:
            return not self._holds[job] and (ledger_of(job).is_settled or job in self._abandoned)

        result_of = functools.cache(lambda job: ledger_of(job).result())

        def is_red(job: int) -> bool:
            return result_of(job).status.is_red

        def has_passed_on_retry(job: int, key: str) -> bool:
            flaky = (test for test in result_of(job).tests if test.outcome is Outcome.FLAKY)
            return nodeid_of(key) in (test.nodeid for test in flaky)

        due = self.exits.take_due(is_done, is_red, has_passed_on_retry)
        for job, keys in due.tests.items():
            self.ledgers[job] = ledger_of(job)
            victims = {key for own, key in due.victims if own == job}
            self.ledgers[job].check_exit(keys, victims, has_other_files=len(due.tests) > 1)
            self.mark_changed(job)
            yield self.jobs[job]

    def finish_what_is_done(self) -> None:
        changed, self._changed = self._changed, {}
        for job in changed:
            if self._holds[job] or job not in self.ledgers:
                continue
            if self.ledgers[job].is_settled or job in self._abandoned:
                self._finish(job)
            elif job in self._shown_running:
                self._shown_running.remove(job)
                self._emit(events.FilePaused(job))

    def announce_final_files(self) -> None:
        candidates, self._just_finished = self._just_finished, set()
        if self.exits.changes != self._exits_seen:
            self._exits_seen = self.exits.changes
            candidates, self._awaiting = candidates | self._awaiting, set()
        self._awaiting |= set(filter(self.exits.awaits, candidates))
        final = [job for job in candidates - self._awaiting if self._ran_to_its_end(job)]
        # Red files go first: one may be red for the others' exit, and the runner may die midway.
        for job in sorted(final, key=lambda job: self.tally.files[job].status.rank):
            self._emit(events.FileFinal(job))

    def _ran_to_its_end(self, job: int) -> bool:
        return job not in self.ledgers and job not in self._abandoned

    def _finish(self, job: int) -> None:
        self._just_finished.add(job)
        self._finished_ledgers[job] = self.ledgers.pop(job)
        self._shown_running.discard(job)
        result = self._finished_ledgers[job].result(self._abandoned.get(job, ""))
        self.tally.files[job] = result
        self.count_failures(job, _failures_in(result) - self._failures[job])
        self._emit(events.FileFinished(job, result))


def _failures_in(result: FileResult) -> int:
    failures = sum(test.outcome.is_failure for test in result.tests)
    return max(failures, 1) if result.fault else failures

"""Records a run in the history: while it goes, in case it is killed, and at its end."""

from collections.abc import Mapping

from testlanes.model import events
from testlanes.model.plan import Plan
from testlanes.model.results import FileResult
from testlanes.runner.state import Tally
from testlanes.store.history import FileUpdate, History, Owed, Unfinished, selection_of


class HistoryWriter:
    def __init__(self, all_rounds: Plan, carried: Mapping[int, FileResult]) -> None:
        self._jobs = {job.id: job for job in all_rounds.jobs}
        green = {job for job, file in carried.items() if not file.status.is_red}
        jobs = [job for job in all_rounds.jobs if job.id not in green]
        owed = {job.id: Owed(job.lane, job.path, selection_of(job)) for job in jobs}
        self._unfinished = Unfinished(all_rounds.root, owed)

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.FileFinished):
            # A shared process may yet fail at its exit, for any file that it has served.
            is_shared = self._jobs[event.job].settings.isolate == "slot"
            self._unfinished.note(event.job, is_owed=event.result.status.is_red or is_shared)

    def conclude(self, plan: Plan, tally: Tally) -> None:
        suspects = {(it.lane, path) for it in tally.files.values() for path in it.suspects}
        updates = []
        for job in plan.jobs:
            file, findings = tally.files[job.id], tally.findings[job.id]
            failed = {test.nodeid for test in file.tests if test.outcome.is_failure}
            has_stand_in = not failed.isdisjoint(findings.stand_ins)
            has_victim = any(test.passes_alone for test in file.tests)
            is_suspect = has_stand_in or has_victim or (job.lane, job.path) in suspects
            updates.append(FileUpdate(job, file, findings.passed_over, is_suspect))
        History.update(plan.root, updates)

    def close(self) -> None:
        self._unfinished.discard()

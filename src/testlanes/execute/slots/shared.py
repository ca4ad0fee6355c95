"""The runner's end of a process that serves file after file."""

import contextlib
import functools
import os
import time
from dataclasses import replace
from pathlib import Path

from testlanes.execute.connection import Connection
from testlanes.execute.facts.exits import has_pytest_seen_a_failure
from testlanes.execute.facts.judging import judge
from testlanes.execute.facts.verdict import Ending, Terms, Verdict
from testlanes.execute.host import Host, StartedProcess
from testlanes.execute.slots import conclusion
from testlanes.execute.slots.progress import UnitProgress
from testlanes.execute.slots.reproduction import command_of_process
from testlanes.execute.slots.tasks import assignment_of, basetemp_of
from testlanes.execute.watch.watchdog import Watch
from testlanes.execute.work import Closing, Opening, Unit, Work, WorkDone
from testlanes.model.events import StopAsked
from testlanes.model.plan import Job
from testlanes.model.results import CaseResult, Fault
from testlanes.model.wording import counted

# A message or a command names this many of the files that came before, the latest.
_FILES_NAMED, _FILES_IN_A_COMMAND = 10, 200


class SharedProcess:
    def __init__(
        self,
        host: Host,
        opening: Opening,
        starting: contextlib.AbstractContextManager[StartedProcess],
    ) -> None:
        self._host, self._opening = host, opening
        self._connection = Connection(host, starting)
        self._started = self._connection.started
        self._began = time.monotonic()
        self._served: dict[int, Job] = {}
        # The unit whose log takes what the process writes from here on.
        self._log_name = opening.name
        self._has_failures = False
        self._may_have_done_harm = False
        # The seconds that a new process would need before it could take over tests.
        self._reopening = 0.0

    def open(self) -> WorkDone:
        opening = self._opening
        limits = {
            self._absolute(job): job.settings.startup_limit(job.suite.timeout)
            for job in opening.jobs
        }
        # Outside any file, the longest of their limits holds. 0 is no limit.
        longest = 0 if 0 in limits.values() else max(limits.values())
        watch = Watch(settings=opening.job.settings, startup_limit=longest, startup_limits=limits)
        ending = self._connection.supervise(watch)
        journal = self._started.evidence.journal
        conclusion.require_known_node_ids(journal)
        conclusion.require_sound_arguments(opening.job, journal, ending)
        if journal.stop_request:
            self._host.emit(StopAsked(self._jobs_at(journal.stopped_at)[0], journal.stop_request))
        if not ending.lives_on:
            done = self._conclude(opening, ending, self._judge(ending, Terms()), self._began)
            return replace(done, culprits=self._jobs_at(journal.collecting))
        self._reopening = (time.monotonic() - self._began) / len(opening.jobs)
        ids = {job.target: job.id for job in opening.jobs}
        return WorkDone(
            reservation=opening.placement.reservation,
            is_open=True,
            findings=conclusion.findings_of(opening, self._started, ending),
            route=tuple(ids[target] for target in journal.route if target),
            obstacle=journal.obstacle,
            groups={ids[target]: tuple(names) for target, names in journal.groups.items()},
        )

    def progress_of(self, unit: Unit) -> UnitProgress:
        host, started = self._host, self._started
        command = functools.partial(self._command, unit.job)
        revise = conclusion.reviser(host, started)
        return UnitProgress(unit, started.evidence, host.emit, revise, command, self._reopening)

    def serve(self, unit: Unit, progress: UnitProgress) -> WorkDone:
        self._connection.send(assignment_of(unit, self._host))
        self._log_name = unit.name
        try:
            ending = self._connection.supervise(Watch.of(unit, progress.began, progress.tick))
        finally:
            progress.end()
        journal = self._started.evidence.journal
        needs = journal.collection.demand if journal.collection else None
        if needs is not None and ending.lives_on:
            return WorkDone(reservation=unit.placement.reservation, is_open=True, needs=needs)
        self._served[unit.job.id] = unit.job
        self._reopening += journal.shared_setup_seconds["session"]
        verdict = self._judge(ending, Terms.of(unit.job, unit.failures_left))
        verdict = conclusion.revised(verdict, progress.revise)
        progress.report(verdict.tests)
        return self._conclude(unit, ending, verdict, progress.began)

    def close(self, closing: Closing) -> WorkDone:
        began, settings = time.monotonic(), closing.job.settings
        self._connection.send(None)
        limit, pid_files = settings.exit_timeout, closing.job.suite.server_pid_files
        watch = Watch(settings=settings, startup_limit=limit, server_pid_files=pid_files)
        ending = self._connection.supervise(watch)
        if how := self._started.evidence.journal.stop_request:
            self._host.emit(StopAsked(closing.job.id, how))
        terms = Terms(allowed_at_exit=settings.allow_at_exit)
        return self._conclude(closing, ending, self._judge(ending, terms, is_end=True), began)

    def release(self) -> None:
        self._connection.release()

    def _absolute(self, job: Job) -> str:
        return os.path.normpath(os.path.join(self._host.cwd, job.target))

    def _judge(self, ending: Ending, terms: Terms, is_end: bool = False) -> Verdict:
        journal = self._started.evidence.journal
        verdict = judge(journal, ending, replace(terms, had_failures=self._has_failures))
        self._has_failures |= has_pytest_seen_a_failure(journal, terms)
        if len(self._served) > 1 or (is_end and self._served):
            return _naming_the_files(verdict, journal.failed_across_files, self._served_text())
        return verdict

    def _conclude(self, work: Work, ending: Ending, verdict: Verdict, began: float) -> WorkDone:
        host, started = self._host, self._started
        is_red, log = verdict.is_red, os.path.join(host.logs, f"{self._log_name}.log")
        command = self._command(work.job, verdict.fault, *verdict.tests.values(), alone=not is_red)
        done = conclusion.conclude(host, work, started, ending, verdict, began, command)
        assert done.attempt is not None
        attempt = replace(done.attempt, log=log)
        if verdict.is_shared_fault or verdict.shared_fault_tests:
            attempt = replace(attempt, served=tuple(job.path for job in self._served.values()))
        if len(self._served) > 1:
            leaked = tuple(f"{process}. {self._served_text()}" for process in attempt.leaked)
            attempt = replace(attempt, leaked=leaked)
        started.evidence.move_log(log)
        self._may_have_done_harm |= verdict.may_have_harmed_devices
        names = [self._log_name]
        if not ending.lives_on:
            names.append(self._opening.name)
            folder = basetemp_of(self._opening, host)
            host.tmp_paths.settle(folder, work.job.suite, is_red or self._has_failures)
            conclusion.check_devices_after(host, work, started, ending, self._may_have_done_harm)
        # A device is checked, and perhaps reset, only once no process of ours holds it.
        can_check = bool(work.job.settings.device_check and attempt.devices)
        must_close = self._may_have_done_harm and can_check
        return replace(done, attempt=attempt, names=tuple(names), must_close=must_close)

    def _jobs_at(self, collecting: str) -> tuple[int, ...]:
        """Returns the jobs at or below the path being collected. Between two paths, all."""
        paths = {job.id: Path(self._absolute(job)) for job in self._opening.jobs}
        if not collecting:
            return tuple(paths)
        below = [job for job, path in paths.items() if path.is_relative_to(collecting)]
        return tuple(below or paths)

    def _command(self, job: Job, *shown: CaseResult | Fault | None, alone: bool = False) -> str:
        before = [] if alone else [other for other in self._served.values() if other is not job]
        before, seconds = before[-_FILES_IN_A_COMMAND:], time.monotonic() - self._began
        return command_of_process(self._host, self._started, job, before, shown, seconds)

    def _served_text(self) -> str:
        paths = [job.path for job in self._served.values()]
        named = ["...", *paths[-_FILES_NAMED:]] if len(paths) > _FILES_NAMED else paths
        return f"The process had served {counted(len(paths), 'file')}: {', '.join(named)}"


def _naming_the_files(verdict: Verdict, blamed: set[str], served: str) -> Verdict:
    """Names the served files in faults outside the file's own code: any of them may be to blame."""
    tests = dict(verdict.tests)
    for key in blamed & tests.keys():
        message, detail = f"{tests[key].message}\n{served}", f"{tests[key].detail}\n\n{served}"
        tests[key] = replace(tests[key], message=message, detail=detail)
    is_shared_fault = bool(verdict.red_facts().faults) and not verdict.is_own_fault
    faults = verdict.faults
    if is_shared_fault:
        faults = tuple(replace(fault, message=f"{fault.message}. {served}") for fault in faults)
    return replace(
        verdict,
        tests=tests,
        faults=faults,
        is_shared_fault=is_shared_fault,
        shared_fault_tests=frozenset(blamed),
    )

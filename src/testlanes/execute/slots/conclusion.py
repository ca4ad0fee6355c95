"""Turns the end of a process or a unit into an attempt and findings, and checks its devices."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from testlanes.child.protocol import COVERAGE_SUFFIX, JOURNAL_UNWRITABLE, OPTIONS_REFUSED
from testlanes.execute.facts.journal import Journal
from testlanes.execute.facts.verdict import Ending, Verdict
from testlanes.execute.host import Host, StartedProcess
from testlanes.execute.listing import pytest_error_in
from testlanes.execute.work import Findings, Unit, Work, WorkDone
from testlanes.model.errors import RunnerError, UsageError, suggest
from testlanes.model.plan import Job
from testlanes.model.results import Attempt, CaseResult
from testlanes.system import system


def require_known_node_ids(journal: Journal) -> None:
    if journal.not_found:
        node_id, known = journal.not_found
        hint = suggest(node_id, known) or "That file has no tests."
        raise UsageError(f"no such test: {node_id}", hint)


def require_sound_arguments(job: Job, journal: Journal, ending: Ending) -> None:
    """Raises if pytest refuses arguments that a listing without conftests could not check."""
    if job.suite.lacks_conftests and journal.observed.get(OPTIONS_REFUSED):
        raise UsageError(pytest_error_in(ending.log_tail), "Check pytest's options and paths.")


def conclude(
    host: Host,
    work: Work,
    started: StartedProcess,
    ending: Ending,
    verdict: Verdict,
    began: float,
    command: str,
) -> WorkDone:
    attempt = replace(
        _attempt_of(host, work, started, ending, began),
        command=command,
        fault=verdict.fault,
        allowed_exit=verdict.allowed_exit,
    )
    if verdict.is_red or verdict.ended_abruptly:
        attempt = started.artifacts.keep_for(attempt)
    started.evidence.finish_log(_postscript(started, verdict, ending))
    return WorkDone(
        reservation=work.placement.reservation,
        verdict=verdict,
        attempt=attempt,
        findings=findings_of(work, started, ending),
        left_survivors=bool(ending.survivors),
        error=ending.full_disk or _failure_to_write(host, started, ending),
        is_evicted=ending.is_evicted,
        is_open=ending.lives_on,
    )


def _failure_to_write(host: Host, started: StartedProcess, ending: Ending) -> RunnerError | None:
    if error := started.evidence.log_error:
        folder = host.logs
    elif ending.returncode == JOURNAL_UNWRITABLE and started.evidence.journal.exit_code is None:
        folder = host.scratch
    else:
        return None
    why = error.strerror if error else "a test process could not write its journal"
    hint = "Check the free space there, and the limit on a file's size: see `ulimit -f`."
    return RunnerError(f"cannot write in {folder}: {why}", hint)


def _attempt_of(
    host: Host, work: Work, started: StartedProcess, ending: Ending, began: float
) -> Attempt:
    process, journal = started.process, started.evidence.journal
    duration, code = time.monotonic() - began, ending.returncode
    if code == 0 and (
        work.job.settings.wrapper or work.job.settings.keeps_failures_out_of_exit_code
    ):
        code = journal.exit_code or 0
    reservation = work.placement.reservation
    startup = journal.collection.at - began if journal.collection else duration
    peak = process.memory() if ending.lives_on else max(process.peak_memory, process.peak_of_tree)
    return Attempt(
        started=round(host.time_in_run(began), 6),
        duration=round(duration, 6),
        startup=round(min(max(startup, 0), duration), 6),
        exit_code=None if ending.cause_of_death else code,
        signal=ending.cause_of_death,
        shell=system.shell.name,
        devices=work.placement.devices,
        log=started.request.log,
        rank_logs=started.evidence.rank_logs,
        reason=work.request.reason if isinstance(work, Unit) else "first",
        launcher=process.launcher,
        slot=work.placement.slot,
        worker=host.worker,
        peak_memory=peak,
        memory_needed=max(peak - process.peak_of_mapped_files, process.peak_needed),
        leaked=ending.leaked,
        device_memory=work.placement.memory,
        peak_device_memory=host.meter.take_peak(reservation),
        device_memory_left=0 if ending.lives_on else host.meter.end(reservation, work.job.path),
    )


def findings_of(work: Work, started: StartedProcess, ending: Ending) -> Findings:
    journal = started.evidence.journal
    findings = Findings(list(journal.warnings.values()), journal.suite_properties)
    findings.parts.append(started.request.part)
    for topic, facts in journal.observed.items():
        findings.observations += [(topic, fact) for fact in facts]
    findings.passed_over = journal.collection.passed_over if journal.collection else []
    findings.bug = journal.bug
    if not ending.lives_on:
        findings.import_seconds.append(journal.import_seconds)
        findings.fixture_seconds.append(journal.fixture_seconds)
        findings.seconds_in_pools = journal.seconds_in_pools
        has_data = os.path.exists(started.request.part + COVERAGE_SUFFIX)
        findings.lost_coverage = work.job.suite.coverage and not has_data
    if work.job.collect_only is not None and journal.collection:
        findings.collected = journal.collection.tests
        findings.taken = journal.collection.taken
    return findings


def reviser(host: Host, started: StartedProcess) -> Callable[[str, CaseResult], CaseResult]:
    """Returns a function that lets the features add to a test's result, or change it."""

    def revised(key: str, test: CaseResult) -> CaseResult:
        inspected = started.inspector.revised(key, test)
        return host.extensions.revised(started.evidence.journal, key, inspected)

    return revised


def revised(verdict: Verdict, revise: Callable[[str, CaseResult], CaseResult]) -> Verdict:
    return replace(verdict, tests={key: revise(key, test) for key, test in verdict.tests.items()})


def check_devices_after(
    host: Host, work: Work, started: StartedProcess, ending: Ending, may_be_harmed: bool
) -> None:
    path = work.job.path
    host.health.leave(work.placement.reservation)
    for device in work.placement.devices:
        if ending.survivors:
            host.health.retire(device, f"a process of {path} still holds it")
            # The lock is never given back, so that other runs keep off the device during this one.
            host.locks.keep(device)
        elif may_be_harmed or ending.is_evicted:
            host.check_device(device, started.lease, f"after {path} held it")


def _postscript(started: StartedProcess, verdict: Verdict, ending: Ending) -> str:
    """Returns what to add to the log, which lacks it when pytest has not printed its summary."""
    lines = [f"run-tests: killed {process}, which was left behind" for process in ending.leaked]
    if verdict.ended_abruptly or ending.lives_on:
        unreported = started.evidence.journal.exit_code is None
        for test in verdict.tests.values():
            if test.outcome.is_failure and (unreported or not test.phase):
                lines.append(f"run-tests: {test.nodeid} {test.outcome.value}: {test.message}")
                lines += [test.detail if test.detail != ending.log_tail else "", test.output]
    if verdict.fault:
        lines.append(f"run-tests: {verdict.fault.message}")
        lines.append(verdict.fault.detail if ending.killed_for or ending.lives_on else "")
    if verdict.allowed_exit:
        lines.append(f"run-tests: {verdict.allowed_exit.message}, which allow-at-exit allows")
        lines.append(verdict.allowed_exit.detail if ending.killed_for else "")
    if verdict.ended_abruptly or verdict.allowed_exit:
        lines.append(started.evidence.stacks(whole=True))
    return "\n".join(filter(None, lines))

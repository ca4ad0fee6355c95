"""Runs one file on one lease: process after process, until its ledger wants no more."""

import contextlib
import os
import re
import time
from dataclasses import replace

from testlanes.child.protocol import COVERAGE_SUFFIX
from testlanes.devices.locks import DeviceBusy
from testlanes.execute.environment import Lease, plain_command
from testlanes.execute.host import Host, ProcessSetup
from testlanes.execute.journal import Journal, merge_warning
from testlanes.execute.ledger import Order
from testlanes.execute.process import Process
from testlanes.execute.turn import Turn
from testlanes.execute.verdict import Ending, Terms, Verdict, judge
from testlanes.execute.watchdog import Watch
from testlanes.model.control import StopLevel, Stopped
from testlanes.model.errors import UsageError, suggest
from testlanes.model.events import CaseFailed, CaseStarted, Notice, Output, StopAsked
from testlanes.model.plan import Job
from testlanes.model.results import Attempt, CaseResult, Outcome, Status
from testlanes.model.settings import DEFAULT_TIMEOUT
from testlanes.model.wording import signal_name


def run_turn(host: Host, turn: Turn) -> Turn:
    devices = turn.placement.devices
    holder = f"run-tests (pid {os.getpid()}) in {host.root}"
    try:
        with host.locks.holding(devices, f"{holder}, running {turn.job.path}") as locks:
            _FileRunner(host, turn, locks).run()
    except DeviceBusy as busy:
        turn.busy = busy.device, busy.holder
    except Stopped:
        pass
    return turn


def part_prefix(job: Job) -> str:
    """The start of the names of a file's logs and other parts."""
    name = re.sub(r"[^\w.-]+", "_", "-".join(filter(None, [job.lane, job.path])), flags=re.ASCII)
    return f"{job.id:04}-{name[-120:]}."


class _FileRunner:
    def __init__(self, host: Host, turn: Turn, locks: list[int]) -> None:
        self._host, self._turn, self._locks = host, turn, locks
        self._job, self._settings = turn.job, turn.job.settings
        devices = turn.placement.devices if turn.pool_size else None
        self._lease = Lease(self._settings, turn.placement.slot, devices)
        self._command = plain_command(self._job, self._lease, host.interpreter)
        self._file_deadline: float | None = None
        self._announced: set[str] = set()
        self._seen_results = 0
        self._current_test: str | None = None
        self._asked_to_stop = False

    def run(self) -> None:
        turn, host = self._turn, self._host
        while True:
            turn.retired = host.health.retired_among(turn.placement.devices)
            order = turn.ledger.next_order()
            is_cut_off = turn.retired or turn.left_survivors or turn.needs is not None
            is_cut_off = is_cut_off or self._asked_to_stop
            has_failed_enough = 0 < turn.failures_left <= len(self._announced)
            if not order or is_cut_off or has_failed_enough or host.control.level > StopLevel.RUN:
                return
            self._attempt(order)

    def _attempt(self, order: Order) -> None:
        host, job, settings = self._host, self._job, self._settings
        self._seen_results = 0
        with self._process_setup(order) as setup:
            preload = () if job.suite.coverage else settings.preload
            key = replace(setup.template_key, preload=preload)
            process = host.launcher.launch(setup.request, key, settings, job.suite, self._locks)
            began = time.monotonic()
            if settings.file_timeout and (order.reason == "retry" or not self._file_deadline):
                self._file_deadline = began + settings.file_timeout
            watch = Watch(
                settings=settings,
                startup_limit=setup.request.startup_limit,
                file_deadline=self._file_deadline,
                on_tick=lambda: self._report_progress(setup),
            )
            ending = host.supervise(setup, process, watch)
            verdict = self._conclude(setup, process, ending, order, began)
            self._look_after_devices(verdict, ending, setup)

    def _process_setup(self, order: Order) -> contextlib.AbstractContextManager[ProcessSetup]:
        job, settings, turn = self._job, self._settings, self._turn
        name = f"{part_prefix(job)}{len(turn.ledger.attempts) + 1}"
        basetemp = job.suite.basetemp
        if basetemp:
            os.makedirs(basetemp, exist_ok=True)
        may_haggle = turn.pool_size is not None and not turn.devices_are_settled
        stops_early = turn.failures_left and not settings.retries
        return self._host.process_setup(
            name,
            job.arguments,
            self._lease,
            role="test",
            target=job.target,
            marker=job.marker,
            keyword=job.keyword,
            only=order.only,
            first_only=order.first_only,
            last_failed=job.last_failed,
            borrowed_imports=job.borrowed_imports,
            other_conftests=job.other_conftests,
            survey=job.survey,
            timeout=settings.timeout,
            default_timeout=DEFAULT_TIMEOUT,
            timeout_method=settings.timeout_method,
            startup_limit=settings.startup_limit(job.suite.timeout),
            maxfail=turn.failures_left - len(self._announced) if stops_early else 0,
            stream=job.stream,
            keep_passing_output=job.suite.junit_logs_passes,
            basetemp=basetemp and os.path.join(basetemp, name),
            random_seed=job.suite.random_seed,
            mask=self._lease.mask,
            run_mask=settings.device_mask,
            pool_size=turn.pool_size,
            devices_per_process=turn.devices_per_process,
            devices_granted=len(turn.placement.devices) if may_haggle else None,
        )

    def _conclude(
        self, setup: ProcessSetup, process: Process, ending: Ending, order: Order, began: float
    ) -> Verdict:
        turn, journal = self._turn, setup.evidence.journal
        if journal.not_found:
            node_id, known = journal.not_found
            raise UsageError(f"no such test: {node_id}", suggest(node_id, known) or "It has none.")
        duration = time.monotonic() - began
        collection = journal.collection
        needs = collection.needs if collection else None
        terms = Terms(
            runs_tests=self._job.survey is None and needs is None,
            stops_at_failures=bool(setup.request.maxfail),
            trust_exit_code=self._settings.trust_exit_code and self._job.survey is None,
        )
        verdict = judge(journal, ending, terms)
        turn.devices_are_settled = turn.devices_are_settled or collection is not None
        turn.left_survivors = bool(ending.survivors)
        if needs is not None and not ending.survivors:
            # It only collected, and starts again with the right number of devices.
            turn.needs = needs
            return verdict
        self._report_progress(setup)
        for key, test in verdict.tests.items():
            self._announce(key, test)
        setup.evidence.finish_log(_postscript(setup, verdict, ending))
        self._note_findings(journal, setup)
        code = ending.returncode
        attempt = Attempt(
            started=round(began - self._host.began, 6),
            duration=round(duration, 6),
            startup=round(
                min(max(collection.at - began, 0), duration) if collection else duration, 6
            ),
            exit_code=code if code is not None and code >= 0 else None,
            signal=signal_name(-code) if code is not None and code < 0 else None,
            devices=turn.placement.devices,
            log=setup.request.log,
            reason=order.reason,
            launcher=process.launcher,
            slot=turn.placement.slot,
            worker=self._host.worker,
            peak_memory=process.peak_memory,
            leaked=ending.leaked,
            fault=verdict.fault,
            command=self._command,
        )
        turn.ledger.record(verdict, attempt)
        return verdict

    def _report_progress(self, setup: ProcessSetup) -> None:
        journal, job, emit = setup.evidence.journal, self._job.id, self._host.emit
        if self._job.stream and (text := setup.evidence.new_output()):
            emit(Output(job, text))
        if len(journal.results) > self._seen_results:
            for key, test in list(journal.results.items())[self._seen_results :]:
                self._announce(key, test)
            self._seen_results = len(journal.results)
        if (running := journal.running) and running.key != self._current_test:
            self._current_test = running.key
            emit(CaseStarted(job, running.nodeid))
        # A conftest that runs the tests its own way ends each file with pytest.exit.
        is_own_loop = self._settings.trust_exit_code and not (journal.results or journal.open)
        is_meant = not is_own_loop and self._job.survey is None
        if journal.stop_request and is_meant and not self._asked_to_stop:
            self._asked_to_stop = True
            emit(StopAsked(job, journal.stop_request))

    def _announce(self, key: str, test: CaseResult) -> None:
        if test.outcome.is_failure and not self._settings.retries and key not in self._announced:
            self._announced.add(key)
            self._host.emit(CaseFailed(self._job.id, test, self._command))

    def _note_findings(self, journal: Journal, setup: ProcessSetup) -> None:
        findings = self._turn.findings
        for warning in journal.warnings.values():
            merge_warning(findings.warnings, warning)
        findings.suite_properties |= journal.suite_properties
        findings.import_seconds.append(journal.import_seconds)
        findings.fixture_seconds.append(journal.fixture_seconds)
        if self._job.suite.coverage and not os.path.exists(setup.request.part + COVERAGE_SUFFIX):
            findings.lost_coverage = True
        if self._job.survey is not None and journal.collection:
            findings.collected = journal.collection.tests
            findings.survey = journal.collection.survey

    def _look_after_devices(self, verdict: Verdict, ending: Ending, setup: ProcessSetup) -> None:
        host, path = self._host, self._job.path
        harmful = (Outcome.CRASHED, Outcome.TIMEOUT, Status.CRASHED, Status.TIMEOUT)
        outcomes = [test.outcome for test in verdict.tests.values()]
        is_suspect = any(
            it in harmful for it in (*outcomes, verdict.fault and verdict.fault.status)
        )
        for device in self._turn.placement.devices:
            if ending.survivors:
                host.health.retire(device, f"a process of {path} still holds it")
                # Never given back, so that other runs keep off it while this one lasts.
                host.locks.take(device, "")
            elif is_suspect and self._settings.device_check:
                folder = setup.request.folder
                if host.check_device(device, self._lease, path, folder):
                    host.emit(
                        Notice(f"device {device} failed its check after {path}, and was reset")
                    )


def _postscript(setup: ProcessSetup, verdict: Verdict, ending: Ending) -> str:
    """What a log lacks when its process ended before pytest could print its summary."""
    lines = [f"run-tests: killed {process}, which was left behind" for process in ending.leaked]
    if verdict.ended_abruptly:
        unreported = setup.evidence.journal.exit_code is None
        for test in verdict.tests.values():
            if test.outcome.is_failure and (unreported or not test.phase):
                lines.append(f"run-tests: {test.nodeid} {test.outcome.value}: {test.message}")
                lines += [test.detail if test.detail != ending.log_tail else "", test.output]
        if verdict.fault:
            lines.append(f"run-tests: {verdict.fault.message}")
            lines.append(verdict.fault.detail if ending.killed_for else "")
        lines.append(setup.evidence.stacks(whole=True))
    return "\n".join(filter(None, lines))

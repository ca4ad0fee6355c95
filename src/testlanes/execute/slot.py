"""Does one piece of the dispatcher's work, and says what happened. It decides nothing."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from testlanes.devices.locks import DeviceBusy
from testlanes.execute import conclusion
from testlanes.execute.environment import plain_command
from testlanes.execute.host import Host, ProcessSetup
from testlanes.execute.process import Process
from testlanes.execute.progress import Progress
from testlanes.execute.shared import SharedProcess
from testlanes.execute.tasks import basetemp_of, lease_of, node_of, task_of
from testlanes.execute.verdict import Terms, judge
from testlanes.execute.watchdog import Watch
from testlanes.execute.work import Closing, Opening, Unit, Work, WorkDone
from testlanes.model.control import StopLevel, Stopped


class Slots:
    """All the slots of one host. Each call of `run` has a thread to itself."""

    def __init__(self, host: Host) -> None:
        self._host = host
        # Both by reservation.
        self._shared: dict[int, SharedProcess] = {}
        self._running: dict[int, Progress] = {}

    def run(self, work: Work) -> WorkDone:
        reservation, devices = work.placement.reservation, work.placement.devices
        try:
            done = self._run(work)
        except DeviceBusy as busy:
            done = WorkDone(reservation=reservation, busy=(busy.device, busy.holder))
        except Stopped:
            done = WorkDone(reservation=reservation)
        except BaseException:
            self._abandon(reservation)
            raise
        finally:
            self._running.pop(reservation, None)
        if not done.is_open:
            self._abandon(reservation)
        return replace(done, retired=self._host.health.retired_among(devices))

    def cut(self, reservation: int, label: str, position: int) -> None:
        if progress := self._running.get(reservation):
            progress.cut(label, position)

    def close(self) -> None:
        for reservation in list(self._shared):
            self._abandon(reservation)

    def _run(self, work: Work) -> WorkDone:
        host, reservation = self._host, work.placement.reservation
        if isinstance(work, Closing):
            return self._shared[reservation].close(work)
        devices = work.placement.devices
        if reservation not in self._shared:
            host.health.enter(reservation, devices)
        # A reset waits for a shared process to end.
        is_wanted_gone = reservation in self._shared and host.health.is_in_care(devices)
        if (
            host.health.retired_among(devices)
            or is_wanted_gone
            or host.control.level > StopLevel.RUN
        ):
            return WorkDone(
                reservation=reservation, is_open=reservation in self._shared, must_close=True
            )
        if isinstance(work, Opening):
            self._shared[reservation] = SharedProcess(host, work, self._started(work))
            return self._shared[reservation].open()
        if work.is_shared:
            self._running[reservation] = self._shared[reservation].progress_of(work)
            return self._shared[reservation].serve(work, self._running[reservation])
        with self._started(work) as (setup, process):
            return self._run_alone(work, setup, process)

    def _abandon(self, reservation: int) -> None:
        if shared := self._shared.pop(reservation, None):
            shared.release()
        self._host.health.leave(reservation)
        self._host.meter.forget(reservation)

    @contextlib.contextmanager
    def _started(self, work: Unit | Opening) -> Iterator[tuple[ProcessSetup, Process]]:
        host, job = self._host, work.job
        holder = f"run-tests (pid {os.getpid()}) in {host.root}, running {job.path}"
        task, reservation = task_of(work, host), work.placement.reservation
        devices = {name: host.pool.devices[name] for name in work.placement.devices}
        with (
            host.locks.holding(devices, holder) as locks,
            host.process_setup(
                work.name, job.arguments, lease_of(work, host), task, node_of(work)
            ) as setup,
        ):
            key = setup.template_key.preloading(job)
            host.meter.begin(reservation, work.placement.devices)
            process = host.launcher.launch(setup.request, key, job.settings, job.suite, locks)
            host.meter.follow(reservation, lambda: [member.pid for member in process.tree()])
            yield setup, process

    def _run_alone(self, unit: Unit, setup: ProcessSetup, process: Process) -> WorkDone:
        host, job, reservation = self._host, unit.job, unit.placement.reservation
        command = plain_command(job, setup.lease, host.interpreter)
        progress = Progress(unit, setup.evidence, host.emit, lambda: command)
        self._running[reservation] = progress
        try:
            ending = host.supervise(setup, process, Watch.of(unit, progress.began, progress.tick))
        finally:
            progress.end()
        journal = setup.evidence.journal
        conclusion.require_known_node_ids(journal)
        attempt = conclusion.attempt_of(host, unit, process, ending, journal, progress.began)
        verdict = judge(journal, ending, Terms.of(unit.job, unit.failures_left))
        collection = journal.collection
        host.tmp_paths.settle(basetemp_of(unit, host), job.suite, verdict.is_red)
        done = WorkDone(
            reservation=reservation, names=(unit.name,), left_survivors=bool(ending.survivors)
        )
        if collection and collection.must_start_again and not ending.survivors:
            done = replace(done, needs=collection.demand, groups={job.id: tuple(collection.groups)})
        else:
            progress.report_last(verdict.tests)
            setup.evidence.finish_log(conclusion.postscript(setup, verdict, ending))
            attempt = replace(
                attempt,
                log=setup.request.log,
                rank_logs=setup.evidence.rank_logs,
                command=command,
                fault=verdict.fault,
            )
            findings = conclusion.findings_of(unit, setup, ending)
            done = replace(done, verdict=verdict, attempt=attempt, findings=findings)
        is_suspect = conclusion.may_have_harmed_devices(verdict)
        conclusion.look_after_devices(host, unit, setup, ending, is_suspect)
        return done

"""Does one piece of the dispatcher's work, and says what happened. Makes no decision."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import replace

from testlanes.devices.locks import DeviceBusy
from testlanes.execute.facts.judging import judge
from testlanes.execute.facts.verdict import Terms
from testlanes.execute.host import Host, StartedProcess
from testlanes.execute.launch.environment import Lease
from testlanes.execute.slots import conclusion
from testlanes.execute.slots.progress import UnitProgress
from testlanes.execute.slots.reproduction import command_of_process
from testlanes.execute.slots.shared import SharedProcess
from testlanes.execute.slots.tasks import basetemp_of, lease_of, node_of, task_of
from testlanes.execute.watch.watchdog import Watch
from testlanes.execute.work import Closing, Opening, Unit, Work, WorkDone
from testlanes.model.control import StopLevel, Stopped
from testlanes.model.events import Notice
from testlanes.model.results import CaseResult, Fault


class Slots:
    """All the slots of one host. Each call of `run` has a thread to itself."""

    def __init__(self, host: Host) -> None:
        self._host = host
        # Shared processes and running units are keyed by reservation.
        self._shared: dict[int, SharedProcess] = {}
        self._running: dict[int, UnitProgress] = {}

    def run(self, work: Work) -> WorkDone:
        reservation, devices = work.placement.reservation, work.placement.devices
        try:
            done = self._run(work)
        except DeviceBusy as busy:
            done = WorkDone(reservation=reservation, busy=(busy.device, busy.why))
        except Stopped:
            done = WorkDone(reservation=reservation)
        except BaseException as error:
            self._abandon(reservation)
            # The error of a write names no file.
            if isinstance(error, OSError) and (full_disk := self._host.full_disk()):
                raise full_disk from error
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
        is_open = reservation in self._shared
        # A device's reset waits for the shared process on it to end.
        blocks_reset = is_open and host.health.is_checking(devices)
        if host.health.retired_among(devices) or blocks_reset or host.control.level > StopLevel.RUN:
            return WorkDone(reservation=reservation, is_open=is_open, must_close=True)
        if isinstance(work, Opening):
            self._shared[reservation] = SharedProcess(host, work, self._started(work))
            return self._shared[reservation].open()
        if work.is_shared:
            self._running[reservation] = self._shared[reservation].progress_of(work)
            return self._shared[reservation].serve(work, self._running[reservation])
        with self._started(work) as started:
            return self._run_alone(work, started)

    def _abandon(self, reservation: int) -> None:
        if shared := self._shared.pop(reservation, None):
            shared.release()
        self._host.health.leave(reservation)
        self._host.meter.forget(reservation)

    @contextlib.contextmanager
    def _started(self, work: Unit | Opening) -> Iterator[StartedProcess]:
        host, job = self._host, work.job
        holder = f"run-tests (pid {os.getpid()}) in {host.root}, running {job.path}"
        task, reservation = task_of(work, host), work.placement.reservation
        devices = {name: host.pool.devices[name] for name in work.placement.devices}
        lease, node = lease_of(work, host), node_of(work)
        with host.locks.holding(devices, holder) as locks:
            self._prepare_devices(work, lease)
            host.meter.begin(reservation, work.placement.devices)
            with host.started(work.name, job.arguments, lease, task, node, job, locks) as started:
                host.meter.follow(reservation, lambda: [it.pid for it in started.process.tree()])
                with host.memory.following(reservation, started.process):
                    yield started

    def _prepare_devices(self, work: Work, lease: Lease) -> None:
        """Raises unless the devices, which are locked by now, are fit for a new process."""
        host, devices = self._host, work.placement.devices
        for device in devices:
            host.check_device(device, lease, "before its first use", only_once=True)
            limit = lease.settings.device_free_timeout
            if leftover := host.meter.require_memory_back(device, limit):
                host.emit(Notice(f"device {device} {leftover}"))
                host.check_device(device, lease, "when its memory did not come back")
        host.health.enter(work.placement.reservation, devices)
        if host.health.retired_among(devices):
            raise Stopped

    def _run_alone(self, unit: Unit, started: StartedProcess) -> WorkDone:
        host, job, reservation = self._host, unit.job, unit.placement.reservation

        def command(*shown: CaseResult | Fault | None) -> str:
            return command_of_process(host, started, job, (), shown, time.monotonic() - began)

        began, revise = time.monotonic(), conclusion.reviser(host, started)
        progress = UnitProgress(unit, started.evidence, host.emit, revise, command)
        self._running[reservation] = progress
        try:
            ending = host.supervise(started, Watch.of(unit, progress.began, progress.tick))
        finally:
            progress.end()
        journal = started.evidence.journal
        conclusion.require_known_node_ids(journal)
        conclusion.require_sound_arguments(job, journal, ending)
        verdict = judge(journal, ending, Terms.of(unit.job, unit.failures_left))
        verdict, collection = conclusion.revised(verdict, revise), journal.collection
        host.tmp_paths.settle(basetemp_of(unit, host), job.suite, verdict.is_red)
        if collection and collection.must_start_again and not ending.survivors:
            groups = {job.id: tuple(collection.groups)}
            done = WorkDone(reservation=reservation, needs=collection.demand, groups=groups)
        else:
            progress.report(verdict.tests)
            line = command(verdict.fault, *verdict.tests.values())
            done = conclusion.conclude(host, unit, started, ending, verdict, progress.began, line)
        conclusion.check_devices_after(host, unit, started, ending, verdict.may_have_harmed_devices)
        return replace(done, names=(unit.name,))

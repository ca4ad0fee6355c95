"""Decides what each slot does next. It starts nothing itself, and reads no clock.

A reservation holds a slot and its devices. One for a run request keeps its place while its file
has more to run. One for a batch keeps it while the batch has.
"""

import functools
import itertools
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from testlanes.execute.facts.journal import nodeid_of
from testlanes.execute.facts.verdict import Verdict
from testlanes.execute.work import Closing, Opening, Unit, Work, WorkDone
from testlanes.model.errors import ExitCode
from testlanes.model.placeholders import placeholders_in
from testlanes.model.plan import Demand, Job, Placement, Plan, RunRequest
from testlanes.model.results import Attempt, Problem, Status
from testlanes.model.wording import counted, size_text
from testlanes.runner.delays import Delays
from testlanes.runner.needs import Needs
from testlanes.runner.scheduler import Scheduler
from testlanes.runner.sharing import Batch, SharedState, sharing_key
from testlanes.runner.state import RunState


@dataclass(eq=False)
class Reservation:
    id: int
    job: Job
    demand: Demand
    # One of these two.
    request: RunRequest | None = None
    batch: Batch | None = None
    placement: Placement | None = None
    work: Work | None = None
    process: SharedState | None = None
    # Its device is bad, or a process of it cannot be killed: it does nothing more there.
    is_spent: bool = False
    # The file that its last shared process died in, whose node ids may name its devices.
    resumes: int | None = None


class Reservations:
    def __init__(self, plan: Plan, state: RunState, needs: Needs, scheduler: Scheduler) -> None:
        self._plan, self._state, self._needs, self._scheduler = plan, state, needs, scheduler
        self._numbers = itertools.count(1)
        self._batches: dict[Hashable, Batch] = {}
        self._unsharable: set[int] = set()
        # The files whose collection has ended a shared process.
        self._blamed: set[int] = set()
        # What each file has shown to need.
        self._demands: dict[int, Demand] = {}
        self._waiting: dict[int, Reservation] = {}
        self._queued_batches: set[int] = set()
        self._paused: set[Reservation] = set()
        self.delays = Delays()
        self.placed: dict[int, Reservation] = {}
        self.is_stopped = False

    def submit_all(self) -> None:
        for job in self._needs.in_packing_order(self._scheduler):
            self._submit_waiting(job, first=False)

    def stop(self) -> None:
        self.is_stopped = True
        self._scheduler.withdraw_all()
        self._waiting.clear()
        self._paused.clear()

    def resume_paused(self) -> None:
        self._paused.clear()

    def next_work(self, failures_left: int) -> Iterator[Work]:
        for job in () if self.is_stopped else self._state.reopen_for_exits():
            self._submit_for_exit(job)
        for reservation in [
            reservation for reservation in self.placed.values() if not reservation.work
        ]:
            yield from self._advance(reservation, failures_left)
        while placement := self._scheduler.place_next():
            reservation = self.placed[placement.reservation] = self._waiting.pop(
                placement.reservation
            )
            reservation.placement = placement
            self._queued_batches.discard(id(reservation.batch))
            yield from self._advance(reservation, failures_left)

    def take_back(self, done: WorkDone) -> None:
        reservation = self.placed[done.reservation]
        work = self._end_work(reservation)
        reservation.is_spent |= bool(done.retired or done.left_survivors)
        self._take_findings(work, done)
        self._needs.note_xdist_groups(done.groups)
        match work:
            case Unit():
                self._unit_done(reservation, work, done)
            case Opening():
                self._opening_done(reservation, work, done)
            case Closing():
                self._closing_done(reservation, done)
        if reservation.process and done.is_open:
            reservation.process.must_close |= done.must_close
        elif reservation.process:
            self._forget_process(reservation, was_fault=not isinstance(work, Closing))
        if not done.is_open:
            self._state.exits.note_end(
                reservation.id, bool(done.verdict and done.verdict.hides_exit)
            )

    def evict(self, done: WorkDone) -> None:
        """Its process was killed to make room. All that it did is done again."""
        assert done.verdict and done.attempt
        reservation, facts = self.placed[done.reservation], done.verdict.red_facts()
        self._needs.note_eviction(reservation.job, done.attempt.memory_needed)
        self._state.exits.note_eviction(reservation.id)
        if facts.faults and not isinstance(reservation.work, Unit):
            self._closing_done(reservation, replace(done, verdict=facts))
        if reservation.process:
            self._forget_process(reservation, was_fault=False)
        self._scheduler.finish(reservation.id)
        self.lose(reservation.id, facts, done.attempt)

    def lose(self, number: int, facts: Verdict, attempt: Attempt | None = None) -> list[int]:
        """Its work was cut short, with these facts known. Returns the files that it concerns."""
        reservation = self.placed.pop(number)
        work = self._end_work(reservation) if reservation.work else None
        concerned = (
            [reservation.process.last[0]]
            if reservation.process and reservation.process.last
            else []
        )
        if reservation.process:
            self._lose_exit(reservation.process)
            self._forget_process(reservation, was_fault=True)
        if isinstance(work, Unit):
            concerned = [work.job.id]
            self._state.release(work.job.id)
            ledger = self._state.ledgers[work.job.id]
            reservation.request = ledger.record_cut_short(work.request, facts, attempt)
            reservation.job = work.job
        elif isinstance(work, Opening):
            concerned = [job.id for job in work.jobs]
        self._hand_on(reservation)
        return concerned

    def give_up_on_impossible(self) -> None:
        for need in self._scheduler.withdraw_impossible():
            reservation = self._waiting.pop(need.reservation)
            self._queued_batches.discard(id(reservation.batch))
            why = f"it needs {counted(need.devices, 'device')}, and too few healthy ones are left"
            if need.memory:
                why += f" that hold {size_text(need.memory)}"
            if need.exclusive and not need.devices:
                why = "it is exclusive, and a process cannot be killed"
            if reservation.batch is None:
                self._state.abandon(reservation.job.id, why)
            elif not self._serving(reservation.batch):
                for job in reservation.batch.waiting:
                    self._state.abandon(job, why)
                reservation.batch.waiting.clear()

    def helpers_for(self, reservation: Reservation, unit: Unit) -> tuple[int, bool]:
        """How many slots could take tests of the unit now, and whether each needs a new process."""
        if self.is_stopped:
            return 0, False
        if unit.is_shared and (idle := self._idle_with(unit.job.id)):
            return idle, False
        return self._scheduler.room_for(self._needs.of(0, unit.job, reservation.demand)), True

    def hand_out_tail(self, reservation: Reservation, job: Job) -> None:
        """The file's ledger has new requests, cut from the unit that the reservation runs."""
        self._demands[job.id] = reservation.demand
        self._submit_waiting(job, first=True)

    def _take_findings(self, work: Work, done: WorkDone) -> None:
        findings = done.findings
        if done.verdict:
            findings.stand_ins = list(map(nodeid_of, done.verdict.stand_ins))
        if isinstance(work, Unit) and work.request.is_for_exit_check:
            # They have been counted.
            findings.warnings = []
        self._state.tally.findings[work.job.id].add(findings)

    def _submit_for_exit(self, job: Job) -> None:
        """On the devices that it ended on, if it still has them. Its node ids may name those."""
        for reservation in self.placed.values():
            is_idle = not (reservation.work or reservation.request or reservation.batch)
            if reservation.job is job and is_idle and sharing_key(job, reservation.demand) is None:
                reservation.request = self._state.ledgers[job.id].take()
        self._submit_waiting(job, first=True)

    def _submit_waiting(self, job: Job, first: bool) -> None:
        while request := self._state.ledgers[job.id].take():
            self._submit(job, request, first)

    def _submit(self, job: Job, request: RunRequest, first: bool) -> None:
        if self.is_stopped or not self._state.is_wanted(job.id):
            return
        if request.delay:
            due = replace(request, delay=0)
            self.delays.call_after(request.delay, functools.partial(self._submit_due, job, due))
            return
        demand = self._demands[job.id] if job.id in self._demands else self._needs.guess(job)
        may_share = not request.of_try.is_retry and job.id not in self._unsharable
        if not may_share or (key := sharing_key(job, demand)) is None:
            self._queue(Reservation(next(self._numbers), job, demand, request=request), first)
            return
        groups = self._needs.linked_xdist_groups(job)
        key = key, groups, request.is_for_exit_check
        if key not in self._batches:
            is_solo = bool(groups) or self._needs.runs_alone(job, demand)
            self._batches[key] = Batch(job, demand, is_solo, groups, request.is_for_exit_check)
        self._batches[key].add(job.id, request)
        self._queue_for(self._batches[key], first)

    def _submit_due(self, job: Job, request: RunRequest) -> None:
        self._submit(job, request, first=True)
        # Devices may have been retired during the pause.
        self.give_up_on_impossible()

    def _keep_place_for(self, reservation: Reservation, request: RunRequest | None) -> None:
        """A file goes on with the same devices, which its node ids may name."""
        job = reservation.job
        if request and request.delay and not _may_name_devices(job, reservation.demand):
            self._submit(job, request, first=True)
            return
        reservation.request = request
        if request and request.delay:

            def end_delay() -> None:
                if reservation.request is request:
                    reservation.request = replace(request, delay=0)

            self.delays.call_after(request.delay, end_delay)

    def _queue(self, reservation: Reservation, first: bool) -> None:
        self._waiting[reservation.id] = reservation
        need = self._needs.of(
            reservation.id, reservation.job, reservation.demand, reservation.batch
        )
        self._scheduler.submit(need, first=first)

    def _queue_for(self, batch: Batch, first: bool) -> None:
        """One reservation at a time waits for a batch. Once placed, it calls for the next."""
        if batch.is_for_exit_check and self._serving(batch):
            return
        if id(batch) not in self._queued_batches and batch.waiting and not self.is_stopped:
            self._queued_batches.add(id(batch))
            self._queue(
                Reservation(next(self._numbers), batch.sample, batch.demand, batch=batch), first
            )

    def _advance(self, reservation: Reservation, failures_left: int) -> Iterator[Work]:
        is_delayed = reservation.request and reservation.request.delay
        if reservation in self._paused or (is_delayed and self._may_go_on(reservation)):
            return
        if reservation.batch:
            reservation.work = self._next_shared(reservation, reservation.batch, failures_left)
        elif (
            reservation.request
            and self._may_go_on(reservation)
            and self._state.is_wanted(reservation.job.id)
        ):
            reservation.work = self._unit(
                reservation, reservation.job, reservation.request, failures_left
            )
            reservation.request = None
        if reservation.work:
            yield reservation.work
        elif not reservation.process:
            del self.placed[reservation.id]
            self._scheduler.finish(reservation.id)
            self._hand_on(reservation)

    def _may_go_on(self, reservation: Reservation) -> bool:
        return not (self.is_stopped or reservation.is_spent)

    def _hand_on(self, reservation: Reservation) -> None:
        """It has lost its place, so what it was to do needs another reservation."""
        if reservation.request:
            self._submit(reservation.job, reservation.request, first=True)
        if reservation.batch and (reservation.is_spent or not self._serving(reservation.batch)):
            self._queue_for(reservation.batch, first=True)
        if reservation.is_spent:
            self.give_up_on_impossible()

    def _next_shared(
        self, reservation: Reservation, batch: Batch, failures_left: int
    ) -> Work | None:
        process, may_go_on = reservation.process, self._may_go_on(reservation)
        if process is None:
            return self._opening(reservation, batch) if may_go_on else None
        may_go_on = may_go_on and not process.must_close
        while may_go_on and (taken := batch.take(process)):
            job, request = taken
            if self._state.is_wanted(job):
                return self._unit(reservation, self._state.jobs[job], request, failures_left)
        if may_go_on and self._may_soon_help(reservation, batch):
            return None
        job = process.last[0] if process.last else reservation.job.id
        return Closing(**self._common(reservation, self._state.jobs[job]))

    def _opening(self, reservation: Reservation, batch: Batch) -> Opening | None:
        for job in [job for job in batch.waiting if not self._state.is_wanted(job)]:
            del batch.waiting[job]
        starting = sum(isinstance(other.work, Opening) for other in self._serving(batch))
        requests = sum(map(len, batch.waiting.values()))
        if requests <= starting:
            return None
        if requests > starting + 1:
            self._queue_for(batch, first=True)
        jobs = tuple(self._state.jobs[job] for job in batch.files_to_collect(reservation.resumes))
        return Opening(**self._common(reservation, jobs[0]), jobs=jobs, number=next(self._numbers))

    def _may_soon_help(self, reservation: Reservation, batch: Batch) -> bool:
        """An idle process has paid for its imports and fixtures, so it waits for a file's tail."""
        units = [other.work for other in self._serving(batch) if isinstance(other.work, Unit)]
        collected = reservation.process.collected if reservation.process else ()
        is_slot_wanted = batch.waiting or any(
            other.batch is not batch for other in self._waiting.values()
        )
        # A reset would wait for it, and it for the unit whose crash called for that reset.
        may_be_reset = reservation.demand.devices and reservation.job.settings.device_reset
        return not (is_slot_wanted or may_be_reset) and any(
            unit.may_split and unit.job.id in collected for unit in units
        )

    def _serving(self, batch: Batch) -> list[Reservation]:
        return [reservation for reservation in self.placed.values() if reservation.batch is batch]

    def _idle_with(self, job: int) -> int:
        idle = [reservation.process for reservation in self.placed.values() if not reservation.work]
        return sum(job in process.collected for process in idle if process)

    def _common(self, reservation: Reservation, job: Job) -> dict[str, Any]:
        capacities = self._needs.capacities if self._needs.uses_pool(job) else None
        return {"job": job, "placement": reservation.placement, "capacities": capacities}

    def _unit(
        self, reservation: Reservation, job: Job, request: RunRequest, failures_left: int
    ) -> Unit:
        self._state.hold(job.id)
        is_solo = bool(reservation.batch and reservation.batch.is_solo)
        is_inseparable = request.of_try.number > 0 and request.only is not None
        return Unit(
            **self._common(reservation, job),
            request=request,
            is_shared=reservation.batch is not None,
            in_pytests_order=is_solo,
            may_split=self._needs.may_split(job, reservation.demand)
            and not (is_solo or is_inseparable),
            devices_per_process=self._needs.default_need(job),
            may_ask_for_devices=self._needs.uses_pool(job) and job.id not in self._demands,
            groups=None if reservation.batch else self._needs.xdist_groups(job),
            failures_left=failures_left,
        )

    def _end_work(self, reservation: Reservation) -> Work:
        assert reservation.work is not None
        work, reservation.work = reservation.work, None
        return work

    def _unit_done(self, reservation: Reservation, unit: Unit, done: WorkDone) -> None:
        job, ledger = unit.job, self._state.ledgers[unit.job.id]
        self._state.release(job.id)
        if not (done.verdict and done.attempt):
            self._unit_did_not_run(reservation, unit, done)
            return
        if done.verdict.selected is not None:
            self._demands.setdefault(job.id, reservation.demand)
        ledger.record(unit.request, done.verdict, done.attempt)
        self._state.exits.note_tests(reservation.id, job.id, done.verdict)
        if done.left_survivors:
            self._state.abandon(job.id, "a process of it could not be killed")
        if process := reservation.process:
            process.served += 1
            self._move_hold(process, (job.id, unit.request) if done.is_open else None)
            reservation.resumes = None if done.is_open else job.id
        else:
            self._share_out_tests(reservation, job)
            self._keep_place_for(reservation, ledger.take())
        self._submit_waiting(job, first=True)
        if unit.failures_left:
            self._state.count_if_settled(job.id)

    def _share_out_tests(self, reservation: Reservation, job: Job) -> None:
        if job.settings.isolate != "test" or not self._needs.may_split(job, reservation.demand):
            return
        if self._scheduler.room_for(self._needs.of(0, job, reservation.demand)):
            self._state.ledgers[job.id].halve_waiting()

    def _unit_did_not_run(self, reservation: Reservation, unit: Unit, done: WorkDone) -> None:
        if done.needs is not None:
            self._demands[unit.job.id] = done.needs
        if done.busy and unit.request.only is not None:
            # It waits for the devices that it began on.
            reservation.request = unit.request
            self._paused.add(reservation)
            return
        self._submit(unit.job, unit.request, first=True)
        if done.needs is not None:
            self.give_up_on_impossible()

    def _opening_done(self, reservation: Reservation, opening: Opening, done: WorkDone) -> None:
        batch = reservation.batch
        assert batch is not None
        if done.is_open:
            resumed = () if reservation.resumes is None else (reservation.resumes,)
            first = done.route if batch.is_solo else resumed
            reservation.process = SharedState({job.id for job in opening.jobs}, deque(first))
        self._regroup(batch, [job for job, names in done.groups.items() if names])
        if done.obstacle:
            self._stop_sharing(batch)
        elif done.verdict and done.attempt:
            batch.note_end(served=0, was_fault=True)
            self._blame_for_opening(batch, done.culprits, done.verdict, done.attempt)
        reservation.is_spent |= bool(done.busy)

    def _regroup(self, batch: Batch, jobs: list[int]) -> None:
        """Files that an `xdist_group` ties together get one process."""
        for job in (self._state.jobs[number] for number in jobs):
            if self._needs.linked_xdist_groups(job) != batch.xdist_groups:
                for request in batch.waiting.pop(job.id, ()):
                    self._submit(job, request, first=True)

    def _blame_for_opening(
        self, batch: Batch, culprits: tuple[int, ...], verdict: Verdict, attempt: Attempt
    ) -> None:
        for job in filter(self._state.is_wanted, culprits):
            for request in batch.waiting.pop(job, ()):
                self._blamed.add(job)
                self._state.ledgers[job].record(request, verdict, attempt)
                self._state.mark_changed(job)
                self._state.count_if_settled(job)
                self._submit_waiting(self._state.jobs[job], first=True)
        if self._blamed.isdisjoint(culprits):
            # Another process collected these files soundly, and has taken them.
            self._report_unowned(verdict, attempt)

    def _report_unowned(self, verdict: Verdict, attempt: Attempt) -> None:
        if verdict.fault and verdict.fault.status is not Status.NOT_RUN:
            what = f"a process that had only collected files failed: {verdict.fault.message}"
            problem = Problem(exit_code=ExitCode.FAILED, message=f"{what}. See {attempt.log}")
            self._state.tally.problems.append(problem)

    def _stop_sharing(self, batch: Batch) -> None:
        waiting, batch.waiting = batch.waiting, {}
        self._unsharable.update(waiting)
        for job, requests in waiting.items():
            for request in requests:
                self._submit(self._state.jobs[job], request, first=False)

    def _closing_done(self, reservation: Reservation, done: WorkDone) -> None:
        if not (done.verdict and done.attempt):
            return
        if reservation.process and reservation.process.last:
            job, request = reservation.process.last
            self._state.ledgers[job].record_exit(request, done.verdict, done.attempt)
        else:
            self._report_unowned(done.verdict, done.attempt)

    def _lose_exit(self, process: SharedState) -> None:
        """Its files have results, but the third witness, its exit, will never come."""
        if process.last:
            job, request = process.last
            self._state.ledgers[job].record_lost_exit(request)

    def _forget_process(self, reservation: Reservation, was_fault: bool) -> None:
        assert reservation.process is not None and reservation.batch is not None
        self._move_hold(reservation.process, None)
        reservation.batch.note_end(reservation.process.served, was_fault)
        reservation.process = None

    def _move_hold(self, process: SharedState, last: tuple[int, RunRequest] | None) -> None:
        if last:
            self._state.hold_for_exit(last[0])
        if process.last:
            self._state.release(process.last[0])
        process.last = last


def _may_name_devices(job: Job, demand: Demand) -> bool:
    """Returns whether the file's node ids may depend on the devices that it gets."""
    settings = job.settings
    is_handed_ids = "devices" in placeholders_in(*settings.pytest_args, *settings.env.values())
    return demand.devices > 0 and (settings.has_shard_mask or is_handed_ids)

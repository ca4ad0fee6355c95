"""Decides what each slot does next. It starts nothing itself, and reads no clock.

A reservation holds a slot and its devices. This is the dispatcher's view of both kinds, which
`own_processes.py` and `shared_processes.py` each take through their steps.
"""

import itertools
from collections.abc import Iterator

from testlanes.execute.facts.journal import nodeid_of
from testlanes.execute.facts.verdict import Verdict
from testlanes.execute.work import Opening, Unit, Work, WorkDone
from testlanes.model.plan import Job
from testlanes.model.results import Attempt
from testlanes.runner.needs import Needs
from testlanes.runner.own_processes import OwnProcesses
from testlanes.runner.reservation_queue import (
    OwnReservation,
    Reservation,
    ReservationQueue,
    SharedReservation,
)
from testlanes.runner.scheduler import Scheduler
from testlanes.runner.shared_processes import SharedProcesses
from testlanes.runner.state import RunState


class Reservations:
    def __init__(self, state: RunState, needs: Needs, scheduler: Scheduler) -> None:
        self._state, self._needs, self._scheduler = state, needs, scheduler
        self._queue = ReservationQueue(state, needs, scheduler)
        self._own = OwnProcesses(self._queue, state, needs, scheduler)
        self._shared = SharedProcesses(self._queue, state, needs)
        self.placed, self.delays = self._queue.placed, self._queue.delays
        self.give_up_on_impossible = self._queue.give_up_on_impossible

    def submit_all(self) -> None:
        for job in self._needs.in_packing_order(self._scheduler):
            self._queue.submit_from_ledger(job, first=False)

    def stop(self) -> None:
        self._queue.is_stopped = True
        self._scheduler.withdraw_all()
        self._queue.waiting.clear()
        self.resume_paused()

    def resume_paused(self) -> None:
        self._own.paused.clear()

    def next_work(self, failures_left: int) -> Iterator[Work]:
        """Yields all the work that can start now."""
        if not self._queue.is_stopped:
            for job in self._state.reopen_for_exits():
                self._own.keep_slot_for_exit_check(job)
                self._queue.submit_from_ledger(job)
        idle = [reservation for reservation in self.placed.values() if not reservation.work]
        for reservation in itertools.chain(idle, iter(self._queue.place_next, None)):
            if isinstance(reservation, OwnReservation):
                reservation.work = self._own.advance(reservation, failures_left)
            elif isinstance(reservation, SharedReservation):
                reservation.work = self._shared.advance(reservation, failures_left)
            if reservation.work:
                yield reservation.work

    def take_back(self, done: WorkDone) -> None:
        """Records the outcome of a slot's work, and leaves its reservation idle."""
        reservation = self.placed[done.reservation]
        work, reservation.work = reservation.work, None
        assert work is not None
        reservation.must_leave |= bool(done.retired or done.left_survivors)
        self._take_findings(work, done)
        self._needs.note_xdist_groups(done.groups)
        if isinstance(work, Unit):
            self._unit_done(reservation, work, done)
        if isinstance(reservation, SharedReservation):
            self._shared.take_back(reservation, work, done)
        if not done.is_open:
            hides_exit = done.verdict is not None and done.verdict.hides_exit
            self._state.exits.note_end(reservation.id, hides_exit)

    def evict(self, done: WorkDone) -> None:
        """Queues the work again whose process was killed to free memory."""
        assert done.verdict and done.attempt
        reservation, facts = self.placed[done.reservation], done.verdict.red_facts()
        self._needs.note_eviction(reservation.job, done.attempt.memory_needed)
        self._state.exits.note_eviction(reservation.id)
        if isinstance(reservation, SharedReservation):
            self._shared.evict(reservation, facts, done.attempt)
        self._scheduler.finish(reservation.id)
        self.lose(reservation.id, facts, done.attempt)

    def lose(self, number: int, facts: Verdict, attempt: Attempt | None = None) -> list[int]:
        """Keeps the facts of work that was cut short, queues it again, and returns its files."""
        reservation = self.placed.pop(number)
        work, affected = reservation.work, []
        if isinstance(reservation, SharedReservation):
            affected = self._shared.lose(reservation)
        if isinstance(work, Unit):
            affected = [work.job.id]
            self._state.release(work.job.id)
            ledger = self._state.ledgers[work.job.id]
            self._queue.submit(work.job, ledger.record_cut_short(work.request, facts, attempt))
        elif isinstance(work, Opening):
            affected = [job.id for job in work.jobs]
        self._queue.requeue(reservation)
        return affected

    def helpers_for(self, reservation: Reservation, unit: Unit) -> tuple[int, bool]:
        """Returns how many slots could take the unit's tests, and if each needs a new process."""
        if self._queue.is_stopped:
            return 0, False
        if unit.is_shared and (idle := self._shared.count_idle_with(unit.job.id)):
            return idle, False
        return self._scheduler.room_for(self._needs.of(0, unit.job, reservation.demand)), True

    def hand_out_tail(self, reservation: Reservation, job: Job) -> None:
        """Queues the requests that a split has cut from the reservation's running unit."""
        self._queue.demands[job.id] = reservation.demand
        self._queue.submit_from_ledger(job)

    def _take_findings(self, work: Work, done: WorkDone) -> None:
        findings = done.findings
        if done.verdict:
            findings.stand_ins = list(map(nodeid_of, done.verdict.stand_ins))
        if isinstance(work, Unit) and work.request.is_for_exit_check:
            # The warnings of these tests were counted when they first ran.
            findings.warnings = []
        self._state.tally.findings[work.job.id].add(findings)

    def _unit_done(self, reservation: Reservation, unit: Unit, done: WorkDone) -> None:
        job = unit.job
        self._state.release(job.id)
        if not (done.verdict and done.attempt):
            self._unit_did_not_run(reservation, unit, done)
            return
        if done.verdict.selected is not None:
            self._queue.demands.setdefault(job.id, reservation.demand)
        self._state.ledgers[job.id].record(unit.request, done.verdict, done.attempt)
        self._state.exits.note_tests(reservation.id, job.id, done.verdict)
        if done.left_survivors:
            self._state.abandon(job.id, "a process of it could not be killed")
        if isinstance(reservation, OwnReservation):
            self._own.take_next_request(reservation)
        elif isinstance(reservation, SharedReservation):
            self._shared.note_served(reservation, unit, done.is_open)
        self._queue.submit_from_ledger(job)
        if unit.failures_left:
            self._state.count_if_settled(job.id)

    def _unit_did_not_run(self, reservation: Reservation, unit: Unit, done: WorkDone) -> None:
        if done.needs is not None:
            self._queue.demands[unit.job.id] = done.needs
        if done.busy and unit.request.only is not None and isinstance(reservation, OwnReservation):
            # A file that has begun waits for its own devices. A shared process holds its locks.
            self._own.pause(reservation, unit.request)
            return
        self._queue.submit(unit.job, unit.request)
        if done.needs is not None:
            self.give_up_on_impossible()

"""Turns run requests into reservations, and keeps them while they wait and once they are placed."""

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from testlanes.execute.work import Unit, Work
from testlanes.model.plan import Demand, Job, Placement, RunRequest
from testlanes.model.wording import counted, size_text
from testlanes.runner.delays import Delays
from testlanes.runner.needs import Needs
from testlanes.runner.scheduler import Scheduler
from testlanes.runner.sharing import Batch, SharedState, sharing_key
from testlanes.runner.state import RunState


@dataclass(eq=False)
class Reservation:
    """A claim on a slot and its devices. `placement` is set when the scheduler grants it."""

    id: int
    job: Job
    demand: Demand
    placement: Placement = field(init=False, repr=False)
    work: Work | None = field(init=False, default=None)
    # A device is bad or busy, or a process cannot be killed, so nothing more starts here.
    must_leave: bool = field(init=False, default=False)


@dataclass(eq=False)
class OwnReservation(Reservation):
    """Runs one file in processes of its own, and keeps its slot while the file has requests."""

    request: RunRequest | None


@dataclass(eq=False)
class SharedReservation(Reservation):
    """Runs a shared process, and keeps its slot while the batch has requests."""

    batch: Batch
    process: SharedState | None = None
    # The file that the last process died in, which resumes here: its ids may name the devices.
    died_in: int | None = None


class ReservationQueue:
    def __init__(self, state: RunState, needs: Needs, scheduler: Scheduler) -> None:
        self._state, self._needs, self._scheduler = state, needs, scheduler
        self._batches: dict[Hashable, Batch] = {}
        self._unsharable: set[int] = set()
        self.numbers = itertools.count(1)
        # By job: the demand that collection has confirmed. Other jobs go by a guess.
        self.demands: dict[int, Demand] = {}
        self.waiting: dict[int, Reservation] = {}
        self.placed: dict[int, Reservation] = {}
        self.delays = Delays()
        self.is_stopped = False

    def submit_from_ledger(self, job: Job, first: bool = True) -> None:
        while request := self._state.ledgers[job.id].take():
            self.submit(job, request, first)

    def submit(self, job: Job, request: RunRequest, first: bool = True) -> None:
        """Queues the request alone or in a batch: at the front if `first`, or else at the back."""
        if self.is_stopped or not self._state.is_wanted(job.id):
            return
        if request.delay:
            due = replace(request, delay=0)
            self.delays.call_after(request.delay, functools.partial(self._submit_due, job, due))
            return
        demand = self.demands[job.id] if job.id in self.demands else self._needs.guess(job)
        may_share = not request.of_try.is_retry and job.id not in self._unsharable
        if not may_share or (key := sharing_key(job, demand)) is None:
            self._enqueue(OwnReservation(next(self.numbers), job, demand, request), first)
            return
        groups = self._needs.linked_xdist_groups(job)
        key = key, groups, request.is_for_exit_check
        if key not in self._batches:
            is_solo = bool(groups) or self._needs.runs_alone(job, demand)
            self._batches[key] = Batch(job, demand, is_solo, groups, request.is_for_exit_check)
        self._batches[key].add(job.id, request)
        self.reserve_for(self._batches[key], first)

    def reserve_for(self, batch: Batch, first: bool = True) -> None:
        """Queues a reservation for the batch, unless one waits. Once placed, it asks for more."""
        if batch.is_for_exit_check and self.serving(batch):
            return
        if batch.waiting and not (batch.is_queued or self.is_stopped):
            batch.is_queued = True
            reservation = SharedReservation(next(self.numbers), batch.sample, batch.demand, batch)
            self._enqueue(reservation, first, batch)

    def stop_sharing(self, batch: Batch) -> None:
        """Gives each waiting file of the batch its own process from now on."""
        waiting, batch.waiting = batch.waiting, {}
        self._unsharable.update(waiting)
        for job, requests in waiting.items():
            for request in requests:
                self.submit(self._state.jobs[job], request, first=False)

    def place_next(self) -> Reservation | None:
        if (placement := self._scheduler.place_next()) is None:
            return None
        reservation = self.placed[placement.reservation] = self._dequeue(placement.reservation)
        reservation.placement = placement
        return reservation

    def release(self, reservation: Reservation) -> None:
        del self.placed[reservation.id]
        self._scheduler.finish(reservation.id)
        self.requeue(reservation)

    def requeue(self, reservation: Reservation) -> None:
        """Queues again what a reservation still had to do when it lost its slot."""
        if isinstance(reservation, OwnReservation) and reservation.request:
            self.submit(reservation.job, reservation.request)
        elif isinstance(reservation, SharedReservation):
            batch = reservation.batch
            if reservation.must_leave or not self.serving(batch):
                self.reserve_for(batch)
        if reservation.must_leave:
            self.give_up_on_impossible()

    def give_up_on_impossible(self) -> None:
        """Abandons the waiting files that none of the present workers could ever take."""
        for need in self._scheduler.withdraw_impossible():
            reservation = self._dequeue(need.reservation)
            why = f"it needs {counted(need.devices, 'device')}, and too few healthy ones are left"
            if need.memory:
                why += f" that hold {size_text(need.memory)}"
            if need.exclusive and not need.devices:
                why = "it is exclusive, and a process cannot be killed"
            if not isinstance(reservation, SharedReservation):
                self._state.abandon(reservation.job.id, why)
            elif not self.serving(reservation.batch):
                for job in reservation.batch.waiting:
                    self._state.abandon(job, why)
                reservation.batch.waiting.clear()

    def may_go_on(self, reservation: Reservation) -> bool:
        return not (self.is_stopped or reservation.must_leave)

    def serving(self, batch: Batch) -> list[SharedReservation]:
        shared = (it for it in self.placed.values() if isinstance(it, SharedReservation))
        return [reservation for reservation in shared if reservation.batch is batch]

    def unit_for(
        self, reservation: Reservation, job: Job, request: RunRequest, failures_left: int
    ) -> Unit:
        """Returns the unit that runs the request in this slot, and marks the file as running."""
        self._state.hold(job.id)
        batch = reservation.batch if isinstance(reservation, SharedReservation) else None
        is_solo = batch is not None and batch.is_solo
        is_inseparable = request.of_try.number > 0 and request.only is not None
        may_split = self._needs.may_split(job, reservation.demand)
        return Unit(
            job=job,
            placement=reservation.placement,
            capacities=self._needs.capacities_for(job),
            request=request,
            is_shared=batch is not None,
            in_pytests_order=is_solo,
            may_split=may_split and not (is_solo or is_inseparable),
            devices_per_process=self._needs.default_need(job),
            may_ask_for_devices=self._needs.uses_pool(job) and job.id not in self.demands,
            groups=None if batch else self._needs.xdist_groups(job),
            failures_left=failures_left,
        )

    def _submit_due(self, job: Job, request: RunRequest) -> None:
        self.submit(job, request)
        # Devices may have been retired during the delay.
        self.give_up_on_impossible()

    def _enqueue(self, reservation: Reservation, first: bool, batch: Batch | None = None) -> None:
        self.waiting[reservation.id] = reservation
        need = self._needs.of(reservation.id, reservation.job, reservation.demand, batch)
        self._scheduler.submit(need, first=first)

    def _dequeue(self, number: int) -> Reservation:
        reservation = self.waiting.pop(number)
        if isinstance(reservation, SharedReservation):
            reservation.batch.is_queued = False
        return reservation

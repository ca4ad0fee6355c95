"""The life of a reservation whose file has its own processes: unit after unit, in one slot.

A file keeps its devices between units, since its node ids may name them.
"""

from dataclasses import replace

from testlanes.execute.work import Unit
from testlanes.model.placeholders import placeholders_in
from testlanes.model.plan import Demand, Job, RunRequest
from testlanes.runner.needs import Needs
from testlanes.runner.reservation_queue import OwnReservation, ReservationQueue
from testlanes.runner.scheduler import Scheduler
from testlanes.runner.sharing import is_spread, sharing_key
from testlanes.runner.state import RunState


class OwnProcesses:
    def __init__(
        self, queue: ReservationQueue, state: RunState, needs: Needs, scheduler: Scheduler
    ) -> None:
        self._queue, self._state, self._needs, self._scheduler = queue, state, needs, scheduler
        # The reservations whose device was busy. They try again at the next tick.
        self.paused: set[OwnReservation] = set()

    def advance(self, reservation: OwnReservation, failures_left: int) -> Unit | None:
        """Returns an idle reservation's next unit. Without one, it waits or gives up its slot."""
        request, may_go_on = reservation.request, self._queue.may_go_on(reservation)
        if reservation in self.paused or (request and request.delay and may_go_on):
            return None
        if request and may_go_on and self._state.is_wanted(reservation.job.id):
            reservation.request = None
            return self._queue.unit_for(reservation, reservation.job, request, failures_left)
        self._queue.release(reservation)
        return None

    def pause(self, reservation: OwnReservation, request: RunRequest) -> None:
        reservation.request = request
        self.paused.add(reservation)

    def take_next_request(self, reservation: OwnReservation) -> None:
        """Gives the reservation its file's next request, once a unit has been recorded."""
        job, demand = reservation.job, reservation.demand
        ledger = self._state.ledgers[job.id]
        may_halve = job.settings.isolate == "test" and self._needs.may_split(job, demand)
        if may_halve and self._scheduler.room_for(self._needs.of(0, job, demand)):
            ledger.halve_waiting()
        request = ledger.take()
        if not (request and request.delay):
            reservation.request = request
        elif _may_name_devices(job, demand):
            self._wait_in_slot(reservation, request)
        else:
            # Other files can use the slot during the delay.
            self._queue.submit(job, request)

    def keep_slot_for_exit_check(self, job: Job) -> None:
        """Gives the file's exit check to the reservation that it ended in, if that is left."""
        for reservation in self._queue.placed.values():
            if isinstance(reservation, OwnReservation) and reservation.job is job:
                is_idle = not (reservation.work or reservation.request)
                if is_idle and sharing_key(job, reservation.demand) is None:
                    reservation.request = self._state.ledgers[job.id].take()

    def _wait_in_slot(self, reservation: OwnReservation, request: RunRequest) -> None:
        def end_delay() -> None:
            if reservation.request is request:
                reservation.request = replace(request, delay=0)

        reservation.request = request
        self._queue.delays.call_after(request.delay, end_delay)


def _may_name_devices(job: Job, demand: Demand) -> bool:
    """Returns whether the file's node ids may depend on the devices that it gets."""
    settings = job.settings
    is_handed_ids = "devices" in placeholders_in(*settings.pytest_args, *settings.env.values())
    return is_spread(job, demand) or (demand.devices > 0 and is_handed_ids)

"""The life of a reservation for a shared process: an opening, unit after unit, and a closing."""

from collections import deque

from testlanes.execute.facts.verdict import Verdict
from testlanes.execute.work import Closing, Opening, Unit, Work, WorkDone
from testlanes.model.errors import ExitCode
from testlanes.model.plan import RunRequest
from testlanes.model.results import Attempt, Problem, Status
from testlanes.runner.needs import Needs
from testlanes.runner.reservation_queue import ReservationQueue, SharedReservation
from testlanes.runner.sharing import Batch, SharedState
from testlanes.runner.state import RunState


class SharedProcesses:
    def __init__(self, queue: ReservationQueue, state: RunState, needs: Needs) -> None:
        self._queue, self._state, self._needs = queue, state, needs
        # The files whose collection has ended a shared process.
        self._blamed: set[int] = set()

    def advance(self, reservation: SharedReservation, failures_left: int) -> Work | None:
        """Returns an idle reservation's next work. Without any, it waits or gives up its slot."""
        process, may_go_on = reservation.process, self._queue.may_go_on(reservation)
        if process is None:
            if may_go_on and (opening := self._opening(reservation)):
                return opening
            self._queue.release(reservation)
            return None
        if may_go_on and not process.must_close:
            while taken := reservation.batch.take(process):
                job, request = self._state.jobs[taken[0]], taken[1]
                if self._state.is_wanted(job.id):
                    return self._queue.unit_for(reservation, job, request, failures_left)
            if self._should_wait_for_a_split(reservation, process):
                return None
        job = self._state.jobs[process.last[0] if process.last else reservation.job.id]
        capacities = self._needs.capacities_for(job)
        return Closing(job=job, placement=reservation.placement, capacities=capacities)

    def count_idle_with(self, job: int) -> int:
        """Returns how many idle shared processes have collected the file."""
        idle = [reservation for reservation in self._queue.placed.values() if not reservation.work]
        processes = [it.process for it in idle if isinstance(it, SharedReservation) and it.process]
        return sum(job in process.collected for process in processes)

    def note_served(self, reservation: SharedReservation, unit: Unit, is_open: bool) -> None:
        assert reservation.process is not None
        reservation.process.served += 1
        self._set_last(reservation.process, (unit.job.id, unit.request) if is_open else None)
        reservation.died_in = None if is_open else unit.job.id

    def take_back(self, reservation: SharedReservation, work: Work, done: WorkDone) -> None:
        if isinstance(work, Opening):
            self._opening_done(reservation, work, done)
        elif isinstance(work, Closing) and done.verdict and done.attempt:
            self._record_exit(reservation, done.verdict, done.attempt)
        if not done.is_open:
            self._forget_process(reservation, was_fault=not isinstance(work, Closing))
        elif reservation.process:
            reservation.process.must_close |= done.must_close

    def evict(self, reservation: SharedReservation, facts: Verdict, attempt: Attempt) -> None:
        if facts.faults and not isinstance(reservation.work, Unit):
            self._record_exit(reservation, facts, attempt)
        self._forget_process(reservation, was_fault=False)

    def lose(self, reservation: SharedReservation) -> list[int]:
        """Records that the process's exit will never be seen. Returns the file that awaited it."""
        affected = []
        if reservation.process and reservation.process.last:
            job, request = reservation.process.last
            self._state.ledgers[job].record_lost_exit(request)
            affected.append(job)
        self._forget_process(reservation, was_fault=True)
        return affected

    def _opening(self, reservation: SharedReservation) -> Opening | None:
        """Returns the start of a new process, unless those now starting can take all requests."""
        batch = reservation.batch
        for job in [job for job in batch.waiting if not self._state.is_wanted(job)]:
            del batch.waiting[job]
        starting = sum(isinstance(other.work, Opening) for other in self._queue.serving(batch))
        requests = sum(map(len, batch.waiting.values()))
        if requests <= starting:
            return None
        if requests > starting + 1:
            self._queue.reserve_for(batch)
        jobs = tuple(self._state.jobs[job] for job in batch.files_to_collect(reservation.died_in))
        return Opening(
            job=jobs[0],
            placement=reservation.placement,
            capacities=self._needs.capacities_for(jobs[0]),
            jobs=jobs,
            number=next(self._queue.numbers),
        )

    def _should_wait_for_a_split(self, reservation: SharedReservation, idle: SharedState) -> bool:
        """Returns whether an idle process, which has paid for its imports, may soon get tests."""
        batch = reservation.batch
        is_slot_wanted = batch.waiting or not all(
            isinstance(other, SharedReservation) and other.batch is batch
            for other in self._queue.waiting.values()
        )
        # A device reset would wait for this process, and this for the unit that needs the reset.
        may_be_reset = reservation.demand.devices and reservation.job.settings.device_reset
        if is_slot_wanted or may_be_reset:
            return False
        units = [other.work for other in self._queue.serving(batch) if isinstance(other.work, Unit)]
        return any(unit.may_split and unit.job.id in idle.collected for unit in units)

    def _opening_done(self, reservation: SharedReservation, work: Opening, done: WorkDone) -> None:
        batch = reservation.batch
        if done.is_open:
            resumed = () if reservation.died_in is None else (reservation.died_in,)
            first = done.route if batch.is_solo else resumed
            reservation.process = SharedState({job.id for job in work.jobs}, deque(first))
        # Files that an `xdist_group` ties together move to a batch of their own.
        for job in (self._state.jobs[number] for number, names in done.groups.items() if names):
            if self._needs.linked_xdist_groups(job) != batch.xdist_groups:
                for request in batch.waiting.pop(job.id, ()):
                    self._queue.submit(job, request)
        if done.obstacle:
            self._queue.stop_sharing(batch)
        elif done.verdict and done.attempt:
            batch.note_end(served=0, was_fault=True)
            self._blame_for_opening(batch, done.culprits, done.verdict, done.attempt)
        reservation.must_leave |= bool(done.busy)

    def _blame_for_opening(
        self, batch: Batch, culprits: tuple[int, ...], verdict: Verdict, attempt: Attempt
    ) -> None:
        for job in filter(self._state.is_wanted, culprits):
            for request in batch.waiting.pop(job, ()):
                self._blamed.add(job)
                self._state.ledgers[job].record(request, verdict, attempt)
                self._state.mark_changed(job)
                self._state.count_if_settled(job)
                self._queue.submit_from_ledger(self._state.jobs[job])
        if self._blamed.isdisjoint(culprits):
            # Another process collected these files without a fault, and has taken them.
            self._report_fault_of_no_file(verdict, attempt)

    def _record_exit(self, reservation: SharedReservation, facts: Verdict, end: Attempt) -> None:
        if reservation.process and reservation.process.last:
            job, request = reservation.process.last
            self._state.ledgers[job].record_exit(request, facts, end)
        else:
            self._report_fault_of_no_file(facts, end)

    def _report_fault_of_no_file(self, verdict: Verdict, attempt: Attempt) -> None:
        if verdict.fault and verdict.fault.status is not Status.NOT_RUN:
            what = f"a process that had only collected files failed: {verdict.fault.message}"
            problem = Problem(exit_code=ExitCode.FAILED, message=f"{what}. See {attempt.log}")
            self._state.tally.problems.append(problem)

    def _forget_process(self, reservation: SharedReservation, was_fault: bool) -> None:
        if reservation.process:
            self._set_last(reservation.process, None)
            reservation.batch.note_end(reservation.process.served, was_fault)
            reservation.process = None

    def _set_last(self, process: SharedState, last: tuple[int, RunRequest] | None) -> None:
        if last:
            self._state.hold_for_exit(last[0])
        if process.last:
            self._state.release(process.last[0])
        process.last = last

"""Decides what each slot does next. It starts nothing itself, and reads no clock.

A ticket is a claim on a slot and its devices. One for an order keeps its place while its file has
more to run. One for a batch keeps it while the batch has.
"""

import itertools
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from testlanes.execute.journal import nodeid_of
from testlanes.execute.verdict import Verdict
from testlanes.execute.work import Closing, Opening, Unit, Work, WorkDone
from testlanes.model.errors import ExitCode
from testlanes.model.plan import Demand, Job, Order, Placement, Plan
from testlanes.model.results import Attempt, Problem, Status
from testlanes.model.wording import counted, size_text
from testlanes.runner.needs import Needs
from testlanes.runner.scheduler import Scheduler
from testlanes.runner.sharing import Batch, SharedState, sharing_key
from testlanes.runner.state import Accounts


@dataclass(eq=False)
class Ticket:
    id: int
    job: Job
    demand: Demand
    # One of these two.
    order: Order | None = None
    batch: Batch | None = None
    placement: Placement | None = None
    work: Work | None = None
    process: SharedState | None = None
    # Its device is bad, or a process of it cannot be killed: it does nothing more there.
    is_spent: bool = False
    # The file that its last shared process died in, whose node ids may name its devices.
    resumes: int | None = None


class Tickets:
    def __init__(self, plan: Plan, accounts: Accounts, needs: Needs, scheduler: Scheduler) -> None:
        self._plan, self._accounts, self._needs, self._scheduler = plan, accounts, needs, scheduler
        self._numbers = itertools.count(1)
        self._batches: dict[Hashable, Batch] = {}
        self._unsharable: set[int] = set()
        # The files whose collection has ended a shared process.
        self._blamed: set[int] = set()
        # What each file has shown to need.
        self._demands: dict[int, Demand] = {}
        self._waiting: dict[int, Ticket] = {}
        self._queued_batches: set[int] = set()
        self._paused: set[Ticket] = set()
        self.placed: dict[int, Ticket] = {}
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
        for job in () if self.is_stopped else self._accounts.reopen_for_exits():
            self._submit_for_exit(job)
        for ticket in [ticket for ticket in self.placed.values() if not ticket.work]:
            yield from self._advance(ticket, failures_left)
        while placement := self._scheduler.place_next():
            ticket = self.placed[placement.ticket] = self._waiting.pop(placement.ticket)
            ticket.placement = placement
            self._queued_batches.discard(id(ticket.batch))
            yield from self._advance(ticket, failures_left)

    def take_back(self, done: WorkDone) -> None:
        ticket = self.placed[done.ticket]
        work = self._end_work(ticket)
        ticket.is_spent |= bool(done.retired or done.left_survivors)
        self._take_findings(work, done)
        self._needs.note_xdist_groups(done.groups)
        match work:
            case Unit():
                self._unit_done(ticket, work, done)
            case Opening():
                self._opening_done(ticket, work, done)
            case Closing():
                self._closing_done(ticket, done)
        if ticket.process and done.is_open:
            ticket.process.must_close |= done.must_close
        elif ticket.process:
            self._forget_process(ticket, was_fault=not isinstance(work, Closing))
        if not done.is_open:
            self._accounts.exits.note_end(ticket.id, bool(done.verdict and done.verdict.hides_exit))

    def lose(self, number: int) -> list[int]:
        """Its worker is gone, or its work could not be done. Returns the files that it concerns."""
        ticket = self.placed.pop(number)
        work = self._end_work(ticket) if ticket.work else None
        concerned = [ticket.process.last[0]] if ticket.process and ticket.process.last else []
        if ticket.process:
            self._lose_exit(ticket.process)
            self._forget_process(ticket, was_fault=True)
        if isinstance(work, Unit):
            concerned = [work.job.id]
            self._accounts.let_go(work.job.id)
            ticket.order = self._accounts.ledgers[work.job.id].again(work.order)
            ticket.job = work.job
        elif isinstance(work, Opening):
            concerned = [job.id for job in work.jobs]
        self._hand_on(ticket)
        return concerned

    def give_up_on_impossible(self) -> None:
        for need in self._scheduler.withdraw_impossible():
            ticket = self._waiting.pop(need.ticket)
            self._queued_batches.discard(id(ticket.batch))
            why = f"it needs {counted(need.devices, 'device')}, and too few healthy ones are left"
            if need.memory:
                why += f" that hold {size_text(need.memory)}"
            if need.exclusive and not need.devices:
                why = "it is exclusive, and a process cannot be killed"
            if ticket.batch is None:
                self._accounts.abandon(ticket.job.id, why)
            elif not self._serving(ticket.batch):
                for job in ticket.batch.waiting:
                    self._accounts.abandon(job, why)
                ticket.batch.waiting.clear()

    def helpers_for(self, ticket: Ticket, unit: Unit) -> tuple[int, bool]:
        """How many slots could take tests of the unit now, and whether each needs a new process."""
        if self.is_stopped:
            return 0, False
        if unit.is_shared and (idle := self._idle_with(unit.job.id)):
            return idle, False
        return self._scheduler.room_for(self._needs.of(0, unit.job, ticket.demand)), True

    def hand_out_tail(self, ticket: Ticket, job: Job) -> None:
        """The file's ledger has new orders, cut from the unit that the ticket runs."""
        self._demands[job.id] = ticket.demand
        self._submit_waiting(job, first=True)

    def _take_findings(self, work: Work, done: WorkDone) -> None:
        findings = done.findings
        if done.verdict:
            findings.stand_ins = list(map(nodeid_of, done.verdict.stand_ins))
        if isinstance(work, Unit) and work.order.is_for_exit:
            # They have been counted.
            findings.warnings = []
        self._accounts.tally.findings[work.job.id].add(findings)

    def _submit_for_exit(self, job: Job) -> None:
        """On the devices that it ended on, if it still has them. Its node ids may name those."""
        for ticket in self.placed.values():
            is_idle = not (ticket.work or ticket.order or ticket.batch)
            if ticket.job is job and is_idle and sharing_key(job, ticket.demand) is None:
                ticket.order = self._accounts.ledgers[job.id].take()
        self._submit_waiting(job, first=True)

    def _submit_waiting(self, job: Job, first: bool) -> None:
        while order := self._accounts.ledgers[job.id].take():
            self._submit(job, order, first)

    def _submit(self, job: Job, order: Order, first: bool) -> None:
        if self.is_stopped or not self._accounts.is_wanted(job.id):
            return
        demand = self._demands[job.id] if job.id in self._demands else self._needs.guess(job)
        may_share = (order.is_for_exit or not order.is_retry) and job.id not in self._unsharable
        if not may_share or (key := sharing_key(job, demand)) is None:
            self._queue(Ticket(next(self._numbers), job, demand, order=order), first)
            return
        groups = self._needs.linked_xdist_groups(job)
        key = key, groups
        if key not in self._batches:
            is_solo = bool(groups) or self._needs.runs_alone(job, demand)
            self._batches[key] = Batch(job, demand, is_solo, groups)
        self._batches[key].add(job.id, order)
        self._queue_for(self._batches[key], first)

    def _queue(self, ticket: Ticket, first: bool) -> None:
        self._waiting[ticket.id] = ticket
        need = self._needs.of(ticket.id, ticket.job, ticket.demand, ticket.batch)
        self._scheduler.submit(need, first=first)

    def _queue_for(self, batch: Batch, first: bool) -> None:
        """One ticket at a time waits for a batch. Once placed, it calls for the next."""
        if id(batch) not in self._queued_batches and batch.waiting and not self.is_stopped:
            self._queued_batches.add(id(batch))
            self._queue(Ticket(next(self._numbers), batch.sample, batch.demand, batch=batch), first)

    def _advance(self, ticket: Ticket, failures_left: int) -> Iterator[Work]:
        if ticket in self._paused:
            return
        if ticket.batch:
            ticket.work = self._next_shared(ticket, ticket.batch, failures_left)
        elif ticket.order and self._may_go_on(ticket) and self._accounts.is_wanted(ticket.job.id):
            ticket.work = self._unit(ticket, ticket.job, ticket.order, failures_left)
            ticket.order = None
        if ticket.work:
            yield ticket.work
        elif not ticket.process:
            del self.placed[ticket.id]
            self._scheduler.finish(ticket.id)
            self._hand_on(ticket)

    def _may_go_on(self, ticket: Ticket) -> bool:
        return not (self.is_stopped or ticket.is_spent)

    def _hand_on(self, ticket: Ticket) -> None:
        """It has lost its place, so what it was to do needs another ticket."""
        if ticket.order:
            self._submit(ticket.job, ticket.order, first=True)
        if ticket.batch and (ticket.is_spent or not self._serving(ticket.batch)):
            self._queue_for(ticket.batch, first=True)
        if ticket.is_spent:
            self.give_up_on_impossible()

    def _next_shared(self, ticket: Ticket, batch: Batch, failures_left: int) -> Work | None:
        process, may_go_on = ticket.process, self._may_go_on(ticket)
        if process is None:
            return self._opening(ticket, batch) if may_go_on else None
        may_go_on = may_go_on and not process.must_close
        while may_go_on and (taken := batch.take(process)):
            job, order = taken
            if self._accounts.is_wanted(job):
                return self._unit(ticket, self._accounts.jobs[job], order, failures_left)
        if may_go_on and self._may_soon_help(ticket, batch):
            return None
        job = process.last[0] if process.last else ticket.job.id
        return Closing(**self._common(ticket, self._accounts.jobs[job]))

    def _opening(self, ticket: Ticket, batch: Batch) -> Opening | None:
        for job in [job for job in batch.waiting if not self._accounts.is_wanted(job)]:
            del batch.waiting[job]
        starting = sum(isinstance(other.work, Opening) for other in self._serving(batch))
        orders = sum(map(len, batch.waiting.values()))
        if orders <= starting:
            return None
        if orders > starting + 1:
            self._queue_for(batch, first=True)
        jobs = tuple(self._accounts.jobs[job] for job in batch.files_to_collect(ticket.resumes))
        return Opening(**self._common(ticket, jobs[0]), jobs=jobs, number=next(self._numbers))

    def _may_soon_help(self, ticket: Ticket, batch: Batch) -> bool:
        """An idle process has paid for its imports and fixtures, so it waits for a file's tail."""
        units = [other.work for other in self._serving(batch) if isinstance(other.work, Unit)]
        collected = ticket.process.collected if ticket.process else ()
        is_slot_wanted = batch.waiting or any(
            other.batch is not batch for other in self._waiting.values()
        )
        # A reset would wait for it, and it for the unit whose crash called for that reset.
        may_be_reset = ticket.demand.devices and ticket.job.settings.device_reset
        return not (is_slot_wanted or may_be_reset) and any(
            unit.may_split and unit.job.id in collected for unit in units
        )

    def _serving(self, batch: Batch) -> list[Ticket]:
        return [ticket for ticket in self.placed.values() if ticket.batch is batch]

    def _idle_with(self, job: int) -> int:
        idle = [ticket.process for ticket in self.placed.values() if not ticket.work]
        return sum(job in process.collected for process in idle if process)

    def _common(self, ticket: Ticket, job: Job) -> dict[str, Any]:
        capacities = self._needs.capacities if self._needs.uses_pool(job) else None
        return {"job": job, "placement": ticket.placement, "capacities": capacities}

    def _unit(self, ticket: Ticket, job: Job, order: Order, failures_left: int) -> Unit:
        self._accounts.hold(job.id)
        is_solo = bool(ticket.batch and ticket.batch.is_solo)
        is_inseparable = order.is_retry and order.only is not None
        return Unit(
            **self._common(ticket, job),
            order=order,
            is_shared=ticket.batch is not None,
            in_pytests_order=is_solo,
            may_split=self._needs.may_split(job, ticket.demand) and not (is_solo or is_inseparable),
            devices_per_process=self._needs.default_need(job),
            may_ask_for_devices=self._needs.uses_pool(job) and job.id not in self._demands,
            groups=None if ticket.batch else self._needs.xdist_groups(job),
            failures_left=failures_left,
        )

    def _end_work(self, ticket: Ticket) -> Work:
        assert ticket.work is not None
        work, ticket.work = ticket.work, None
        return work

    def _unit_done(self, ticket: Ticket, unit: Unit, done: WorkDone) -> None:
        job, ledger = unit.job, self._accounts.ledgers[unit.job.id]
        self._accounts.let_go(job.id)
        if not (done.verdict and done.attempt):
            self._unit_did_not_run(ticket, unit, done)
            return
        if done.verdict.selected is not None:
            self._demands.setdefault(job.id, ticket.demand)
        ledger.record(unit.order, done.verdict, done.attempt)
        self._accounts.exits.note_tests(ticket.id, job.id, done.verdict)
        if done.left_survivors:
            self._accounts.abandon(job.id, "a process of it could not be killed")
        if process := ticket.process:
            process.served += 1
            self._move_hold(process, (job.id, unit.order) if done.is_open else None)
            ticket.resumes = None if done.is_open else job.id
        else:
            self._share_out_tests(ticket, job)
            # On the same devices, which its node ids may name.
            ticket.order = ledger.take()
        self._submit_waiting(job, first=True)
        if unit.failures_left:
            self._accounts.count_if_settled(job.id)

    def _share_out_tests(self, ticket: Ticket, job: Job) -> None:
        if job.settings.isolate != "test" or not self._needs.may_split(job, ticket.demand):
            return
        if self._scheduler.room_for(self._needs.of(0, job, ticket.demand)):
            self._accounts.ledgers[job.id].halve_waiting()

    def _unit_did_not_run(self, ticket: Ticket, unit: Unit, done: WorkDone) -> None:
        if done.needs is not None:
            self._demands[unit.job.id] = done.needs
        if done.busy and unit.order.only is not None:
            # It waits for the devices that it began on.
            ticket.order = unit.order
            self._paused.add(ticket)
            return
        self._submit(unit.job, unit.order, first=True)
        if done.needs is not None:
            self.give_up_on_impossible()

    def _opening_done(self, ticket: Ticket, opening: Opening, done: WorkDone) -> None:
        batch = ticket.batch
        assert batch is not None
        if done.is_open:
            resumed = () if ticket.resumes is None else (ticket.resumes,)
            first = done.route if batch.is_solo else resumed
            ticket.process = SharedState({job.id for job in opening.jobs}, deque(first))
        self._regroup(batch, [job for job, names in done.groups.items() if names])
        if done.obstacle:
            self._stop_sharing(batch)
        elif done.verdict and done.attempt:
            batch.note_end(served=0, was_fault=True)
            self._blame_for_opening(batch, done.culprits, done.verdict, done.attempt)
        ticket.is_spent |= bool(done.busy)

    def _regroup(self, batch: Batch, jobs: list[int]) -> None:
        """Files that an `xdist_group` ties together get one process."""
        for job in (self._accounts.jobs[number] for number in jobs):
            if self._needs.linked_xdist_groups(job) != batch.xdist_groups:
                for order in batch.waiting.pop(job.id, ()):
                    self._submit(job, order, first=True)

    def _blame_for_opening(
        self, batch: Batch, culprits: tuple[int, ...], verdict: Verdict, attempt: Attempt
    ) -> None:
        for job in filter(self._accounts.is_wanted, culprits):
            for order in batch.waiting.pop(job, ()):
                self._blamed.add(job)
                self._accounts.ledgers[job].record(order, verdict, attempt)
                self._accounts.look_at(job)
                self._accounts.count_if_settled(job)
                self._submit_waiting(self._accounts.jobs[job], first=True)
        if self._blamed.isdisjoint(culprits):
            # Another process collected these files soundly, and has taken them.
            self._report_unowned(verdict, attempt)

    def _report_unowned(self, verdict: Verdict, attempt: Attempt) -> None:
        if verdict.fault and verdict.fault.status is not Status.NOT_RUN:
            what = f"a process that had only collected files failed: {verdict.fault.message}"
            problem = Problem(exit_code=ExitCode.FAILED, message=f"{what}. See {attempt.log}")
            self._accounts.tally.problems.append(problem)

    def _stop_sharing(self, batch: Batch) -> None:
        waiting, batch.waiting = batch.waiting, {}
        self._unsharable.update(waiting)
        for job, orders in waiting.items():
            for order in orders:
                self._submit(self._accounts.jobs[job], order, first=False)

    def _closing_done(self, ticket: Ticket, done: WorkDone) -> None:
        if not (ticket.process and done.verdict and done.attempt):
            return
        if ticket.process.last:
            job, order = ticket.process.last
            self._accounts.ledgers[job].record_exit(order, done.verdict, done.attempt)
        else:
            self._report_unowned(done.verdict, done.attempt)

    def _lose_exit(self, process: SharedState) -> None:
        """Its files have results, but the third witness, its exit, will never come."""
        if process.last:
            job, order = process.last
            self._accounts.ledgers[job].record_lost_exit(order)

    def _forget_process(self, ticket: Ticket, was_fault: bool) -> None:
        assert ticket.process is not None and ticket.batch is not None
        self._move_hold(ticket.process, None)
        ticket.batch.note_end(ticket.process.served, was_fault)
        ticket.process = None

    def _move_hold(self, process: SharedState, last: tuple[int, Order] | None) -> None:
        if last:
            self._accounts.hold(last[0])
        if process.last:
            self._accounts.let_go(process.last[0])
        process.last = last

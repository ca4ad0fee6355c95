"""The one owner of a run's state. It turns all that happens into one ordered stream of events."""

import contextlib
import queue
import time
from collections import Counter, defaultdict

from testlanes.execute.backend import (
    Backend,
    BackendFailed,
    Message,
    WorkerLost,
    WorkersJoined,
    WorkFailed,
)
from testlanes.execute.facts.verdict import Verdict
from testlanes.execute.work import Work, WorkDone
from testlanes.model import events
from testlanes.model.control import Control, StopLevel
from testlanes.model.errors import ExitCode, bug
from testlanes.model.plan import Plan, Worker
from testlanes.model.results import Fault, Problem, Status
from testlanes.model.wording import counted, device_name, limit_text, signal_name, size_text
from testlanes.runner.needs import Needs
from testlanes.runner.reservations import Reservations
from testlanes.runner.scheduler import Scheduler
from testlanes.runner.splitting import Splitter
from testlanes.runner.state import Emit, KeepEntry, RunState, Tally

# How many workers may be lost while they run one file.
WORKERS_PER_FILE = 3
_TICK = 0.25


class Dispatcher:
    """Runs a plan's jobs, and fills a tally. `began` is the run's start on the monotonic clock."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        emit: Emit,
        control: Control,
        began: float,
        tally: Tally | None = None,
        keep: KeepEntry = lambda job, entry: None,
    ) -> None:
        self._settings, self._backend, self._emit = plan.settings, backend, emit
        self._control, self._began = control, began
        # A SimpleQueue may be put to from a signal handler.
        self._inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._state = RunState(plan.jobs, emit, tally or Tally(), keep)
        self._tally = self._state.tally
        self._needs = Needs(plan)
        self._scheduler = Scheduler(self._needs.group_limits, plan.settings.processes_per_device)
        self._reservations = Reservations(self._state, self._needs, self._scheduler)
        self._splitter = Splitter(self._reservations, self._state)
        self._is_submitted = False
        self._has_met_a_bug = False
        self._level = StopLevel.RUN
        limits = [suite.maxfail for suite in plan.suites if suite.maxfail]
        self._maxfail = plan.settings.maxfail or min(limits, default=0)
        # By reservation: how many failures its running unit has announced, and its red facts.
        self._failures_announced: Counter[int] = Counter()
        self._red_facts: dict[int, list[Verdict]] = defaultdict(list)
        self._lost_workers: Counter[int] = Counter()
        self._next_tick = 0.0

    def run(self) -> Tally:
        self._control.on_signal = lambda: self._inbox.put(None)
        self._backend.open(self._inbox.put)
        try:
            while self._step():
                with contextlib.suppress(queue.Empty):
                    self._handle(self._inbox.get(timeout=_TICK))
        except BaseException:
            self._backend.set_level(StopLevel.KILL)
            raise
        finally:
            self._backend.close()
        return self._tally

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _step(self) -> bool:
        """Starts the work that can start, finishes files, and returns whether the run goes on."""
        if self._elapsed >= self._next_tick:
            self._next_tick = self._elapsed + _TICK
            self._scheduler.forget_held_elsewhere()
            self._reservations.resume_paused()
            self._emit(events.Tick(self._elapsed))
        self._look_for_reasons_to_stop()
        self._reservations.delays.advance_to(self._elapsed)
        failures_left = max(self._maxfail - self._state.failures, 1) if self._maxfail else 0
        for work in self._reservations.next_work(failures_left):
            self._backend.start(work)
        # Files are finished after work has started, so that no slot waits for the terminal.
        self._state.finish_what_is_done()
        # After a stop, processes end without showing how they would have exited.
        if self._level is StopLevel.RUN:
            self._state.announce_final_files()
        return bool(self._state.ledgers or self._reservations.placed)

    def _look_for_reasons_to_stop(self) -> None:
        signals, run_timeout = self._control.signals, self._settings.run_timeout
        if signals:
            level = StopLevel.KILL if len(signals) > 1 else StopLevel.STOP
            self._stop(level, f"the run was interrupted by {signal_name(signals[0])}")
        elif run_timeout and self._elapsed > run_timeout and self._level < StopLevel.EXPIRE:
            why = f"the run-timeout of {limit_text(run_timeout)} passed"
            self._tally.problems.append(Problem(exit_code=ExitCode.FAILED, message=why))
            self._tally.fatal_settings.add("run-timeout")
            self._stop(StopLevel.EXPIRE, why)
        elif 0 < self._maxfail <= self._state.failures:
            why = f"the run stopped after {counted(self._maxfail, 'failure')}"
            self._stop(StopLevel.DRAIN, why)

    def _stop(self, level: StopLevel, why: str) -> None:
        if level <= self._level:
            return
        self._level = level
        self._control.log.write(f"stopping ({level.name}): {why}")
        self._emit(events.Stopping(level))
        self._backend.set_level(level)
        if level is StopLevel.STOP and self._reservations.placed and self._control.signals:
            self._emit(events.Notice(f"{why}: stopping the tests. Interrupt again to kill them."))
        self._reservations.stop()
        self._state.abandon_all(why)

    def _handle(self, message: Message | None) -> None:
        match message:
            case None:
                pass
            case WorkersJoined(workers):
                self._on_workers_joined(workers)
            case WorkerLost(name, why):
                self._on_worker_lost(name, why)
            case WorkDone():
                self._on_work_done(message)
            case WorkFailed(reservation, error):
                self._fail(error)
                self._scheduler.finish(reservation)
                self._lose(reservation)
            case BackendFailed(error):
                self._tally.fatal_settings.update(["cluster", "cluster-source", "cluster-timeout"])
                self._fail(error)
                for reservation in list(self._reservations.placed):
                    self._lose(reservation)
            case events.StopAsked(job, how):
                why = f"{self._state.jobs[job].path} stopped the run with {how}"
                self._add_problem(Problem(exit_code=ExitCode.FAILED, message=why))
                self._stop(StopLevel.DRAIN, why)
            case events.Notice(text):
                self._note(text)
            case events.Splittable():
                self._splitter.note_offer(message)
            case events.Pace():
                if cut := self._splitter.choose(message):
                    self._backend.cut(*cut)
            case events.Cut():
                self._splitter.note_answer(message)
            case events.MemoryInUse(worker, budget, used):
                self._scheduler.note_memory(worker, budget, used)
            case events.RedFactsSeen(_, reservation, tests, faults):
                facts = Verdict(selected=None, tests=tests, faults=faults)
                self._red_facts[reservation].append(facts)
                self._emit(message)
            case events.CaseFailed(job, reservation):
                self._failures_announced[reservation] += 1
                self._state.count_failures(job, 1)
                self._emit(message)
            case _:
                self._emit(message)

    def _on_workers_joined(self, workers: tuple[Worker, ...]) -> None:
        for worker in workers:
            self._scheduler.add_worker(worker)
            self._needs.add_worker(worker)
            self._tally.slots += worker.slots
            self._tally.capacities = self._needs.capacities
            names = (device_name(worker.name, device) for device in worker.devices)
            self._tally.devices |= dict.fromkeys(names)
        if not self._is_submitted and self._level is StopLevel.RUN:
            self._is_submitted = True
            self._reservations.submit_all()
            self._reservations.give_up_on_impossible()

    def _on_work_done(self, done: WorkDone) -> None:
        work = self._reservations.placed[done.reservation].work
        assert work is not None
        worker = work.placement.worker
        failures = self._failures_announced.pop(done.reservation, 0)
        self._red_facts.pop(done.reservation, None)
        if done.busy:
            device, why = done.busy
            self._scheduler.note_held_elsewhere(worker, device)
            self._note(f"device {device} {why}: waiting")
        for device, why in done.retired.items():
            self._scheduler.retire(worker, device)
            name = f"{device} of {worker}" if worker else device
            text = f"device {name} was retired: {why}"
            self._tally.retirements[text] = None
            self._note(text)
        if done.left_survivors:
            self._scheduler.note_survivors(worker)
        if done.findings.bug and not self._has_met_a_bug:
            self._has_met_a_bug = True
            self._add_problem(Problem.of(bug(done.findings.bug, f"the process of {work.job.path}")))
        if done.error:
            self._fail(done.error)
        if done.obstacle:
            self._note(f"each file gets its own process, because {done.obstacle}")
        self._splitter.note_end(done.reservation)
        if done.attempt and not done.is_open:
            self._scheduler.note_peak(done.attempt.memory_needed)
        if done.is_evicted:
            self._on_evicted(done, work, failures)
        else:
            self._reservations.take_back(done)
        if done.retired or done.left_survivors:
            self._reservations.give_up_on_impossible()

    def _on_evicted(self, done: WorkDone, work: Work, failures: int) -> None:
        assert done.attempt and done.verdict
        why = next(it.message for it in done.verdict.faults if it.status is Status.NOT_RUN)
        peak = done.attempt.memory_needed
        self._note(
            f"{work.job.path} was stopped at {size_text(peak)}, and runs again when there is "
            f"room: {why}"
        )
        # The unit runs again, so its failures must not count twice.
        self._state.count_failures(work.job.id, -failures)
        self._reservations.evict(done)

    def _on_worker_lost(self, name: str, why: str) -> None:
        self._note(f"worker {name} was lost: {why}")
        affected: set[int] = set()
        for reservation in self._scheduler.remove_worker(name):
            for job in self._lose(reservation):
                affected.add(job)
                # The unit runs again, so its failures must not count twice.
                self._state.count_failures(job, -self._failures_announced.pop(reservation, 0))
        self._lost_workers.update(affected)
        for job in affected:
            if self._lost_workers[job] >= WORKERS_PER_FILE:
                message = f"{WORKERS_PER_FILE} workers were lost while they ran it"
                self._state.abandon(job, message, Fault(status=Status.CRASHED, message=message))
        self._reservations.give_up_on_impossible()

    def _lose(self, reservation: int) -> list[int]:
        self._splitter.note_end(reservation)
        facts = Verdict.joined(self._red_facts.pop(reservation, ()))
        return self._reservations.lose(reservation, facts)

    def _fail(self, error: BaseException) -> None:
        problem = Problem.of(error)
        self._add_problem(problem)
        self._stop(StopLevel.STOP, problem.message.partition("\n")[0])

    def _add_problem(self, problem: Problem) -> None:
        if problem not in self._tally.problems:
            self._tally.problems.append(problem)

    def _note(self, text: str) -> None:
        if text not in self._tally.notes:
            self._tally.notes.append(text)
            self._emit(events.Notice(text))

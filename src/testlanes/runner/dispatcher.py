"""The one owner of a run's state. It turns all that happens into one ordered stream of events."""

import contextlib
import queue
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from testlanes.execute.backend import (
    Backend,
    BackendFailed,
    Message,
    TurnEnded,
    TurnFailed,
    WorkerLost,
    WorkersJoined,
)
from testlanes.execute.ledger import Ledger
from testlanes.execute.turn import Findings, Turn
from testlanes.model.control import StopLevel
from testlanes.model.errors import ExitCode
from testlanes.model.events import (
    CaseFailed,
    Event,
    FileFinished,
    FilePaused,
    FileStarted,
    Notice,
    StopAsked,
    Tick,
)
from testlanes.model.plan import Placement, Plan, Worker
from testlanes.model.results import Fault, FileResult, Problem, Status
from testlanes.model.wording import counted, device_name, limit_text, signal_name
from testlanes.plan.workspace import Workspace
from testlanes.runner.needs import Needs
from testlanes.runner.scheduler import Scheduler

# How many workers may be lost while they run one file.
WORKERS_PER_FILE = 3
_TICK = 0.25


@dataclass
class Tally:
    files: dict[int, FileResult] = field(default_factory=dict)
    findings: dict[int, Findings] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    retirements: dict[str, None] = field(default_factory=dict)
    devices: dict[str, None] = field(default_factory=dict)


class Dispatcher:
    def __init__(
        self, workspace: Workspace, plan: Plan, backend: Backend, emit: Callable[[Event], None]
    ) -> None:
        self._workspace, self._plan, self._backend, self._emit = workspace, plan, backend, emit
        self._settings = plan.settings
        self._jobs = {job.id: job for job in plan.jobs}
        # A SimpleQueue may be put to from a signal handler.
        self._inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._needs = Needs(plan)
        self._scheduler = Scheduler(self._needs.group_limits, plan.settings.processes_per_device)
        self._turns: dict[int, Turn] = {}
        self._running: set[int] = set()
        self._is_submitted = False
        self._level = StopLevel.RUN
        self._stopped_because = ""
        limits = [suite.maxfail for suite in plan.suites if suite.maxfail]
        self._maxfail = plan.settings.maxfail or min(limits, default=0)
        self._failures: Counter[int] = Counter()
        self._lost_workers: Counter[int] = Counter()
        self._tally = Tally()

    def run(self) -> Tally:
        self._workspace.on_signal = lambda: self._inbox.put(None)
        self._backend.open(self._inbox.put)
        next_tick = 0.0
        try:
            while len(self._tally.files) < len(self._jobs):
                self._look_for_reasons_to_stop()
                self._start_what_fits()
                if len(self._tally.files) < len(self._jobs):
                    with contextlib.suppress(queue.Empty):
                        self._handle(self._inbox.get(timeout=_TICK))
                if self._elapsed >= next_tick:
                    next_tick = self._elapsed + _TICK
                    self._scheduler.forget_held_elsewhere()
                    self._emit(Tick(self._elapsed))
        except BaseException:
            self._backend.set_level(StopLevel.KILL)
            raise
        finally:
            self._backend.close()
        return self._tally

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._workspace.host.began

    def _look_for_reasons_to_stop(self) -> None:
        signals, run_timeout = self._workspace.signals, self._settings.run_timeout
        if signals:
            level = StopLevel.KILL if signals[1:] else StopLevel.STOP
            self._stop(level, f"the run was interrupted by {signal_name(signals[0])}")
        elif run_timeout and self._elapsed > run_timeout and self._level < StopLevel.EXPIRE:
            why = f"the run-timeout of {limit_text(run_timeout)} passed"
            self._tally.problems.append(Problem(exit_code=ExitCode.FAILED, message=why))
            self._stop(StopLevel.EXPIRE, why)
        elif 0 < self._maxfail <= self._failures.total():
            self._stop(
                StopLevel.DRAIN, f"the run stopped after {counted(self._maxfail, 'failure')}"
            )

    def _stop(self, level: StopLevel, why: str) -> None:
        if level <= self._level:
            return
        self._level = level
        self._workspace.host.control.log.write(f"stopping ({level.name}): {why}")
        self._stopped_because = self._stopped_because or why
        self._backend.set_level(level)
        if level is StopLevel.STOP and self._running and self._workspace.signals:
            self._emit(Notice(f"{why}: stopping the tests. Once more kills them at once."))
        self._scheduler.withdraw_all()
        for job in self._jobs.keys() - self._running - self._tally.files.keys():
            self._finish(job, self._stopped_because)

    def _start_what_fits(self) -> None:
        while placement := self._scheduler.place_next():
            turn = self._turn_for(placement)
            self._running.add(placement.job)
            self._backend.start(turn)
            self._emit(FileStarted(turn.job, placement))

    def _turn_for(self, placement: Placement) -> Turn:
        job = self._jobs[placement.job]
        earlier = self._turns.get(job.id) or Turn(job, Ledger(job.settings), placement)
        self._turns[job.id] = replace(
            earlier,
            placement=placement,
            pool_size=self._needs.pool_size if self._needs.uses_pool(job) else None,
            devices_per_process=self._needs.default_need(job),
            failures_left=self._maxfail and self._maxfail - self._failures.total(),
            needs=None,
            busy=None,
            left_survivors=False,
        )
        return self._turns[job.id]

    def _handle(self, message: Message | None) -> None:
        match message:
            case None:
                pass
            case WorkersJoined(workers):
                self._on_workers_joined(workers)
            case WorkerLost(name, why):
                self._on_worker_lost(name, why)
            case TurnEnded(turn):
                self._on_turn_ended(turn)
            case TurnFailed(job, error):
                self._fail(error)
                self._release(job)
                self._finish(job, self._stopped_because)
            case BackendFailed(error):
                self._running.clear()
                self._fail(error)
                for job in self._jobs.keys() - self._tally.files.keys():
                    self._finish(job, self._stopped_because)
            case StopAsked(job, how):
                why = f"{self._jobs[job].path} stopped the run with {how}"
                self._tally.problems.append(Problem(exit_code=ExitCode.FAILED, message=why))
                self._stop(StopLevel.DRAIN, why)
            case Notice(text):
                self._note(text)
            case _:
                if isinstance(message, CaseFailed):
                    self._failures[message.job] += 1
                self._emit(message)

    def _on_workers_joined(self, workers: tuple[Worker, ...]) -> None:
        for worker in workers:
            self._scheduler.add_worker(worker)
            self._needs.pool_size = max(self._needs.pool_size, len(worker.devices))
            names = (device_name(worker.name, device) for device in worker.devices)
            self._tally.devices |= dict.fromkeys(names)
        if not self._is_submitted and self._level is StopLevel.RUN:
            self._is_submitted = True
            for job in self._plan.jobs:
                self._scheduler.submit(self._needs.of(job))
            self._give_up_on_impossible()

    def _on_turn_ended(self, turn: Turn) -> None:
        job, worker = turn.job.id, turn.placement.worker
        self._turns[job] = turn
        self._release(job)
        if turn.busy:
            device, holder = turn.busy
            self._scheduler.note_held_elsewhere(worker, device)
            self._note(f"device {device} is held by {holder.partition(', running')[0]}: waiting")
        for device, why in turn.retired.items():
            self._scheduler.retire(worker, device)
            story = f"device {device}{worker and ' of ' + worker} was retired: {why}"
            self._tally.retirements[story] = None
            self._note(story)
        if turn.left_survivors:
            self._scheduler.note_survivors(worker)
        self._look_for_reasons_to_stop()
        if turn.ledger.next_order() and self._level is StopLevel.RUN and not turn.left_survivors:
            devices = len(turn.placement.devices) if turn.needs is None else turn.needs
            self._scheduler.submit(self._needs.of(turn.job, devices), first=True)
            self._emit(FilePaused(job))
        else:
            self._finish(job, self._stopped_because or "a process of it could not be killed")
        if turn.retired or turn.left_survivors or turn.needs is not None:
            self._give_up_on_impossible()

    def _on_worker_lost(self, name: str, why: str) -> None:
        self._note(f"worker {name} was lost: {why}")
        for job in self._scheduler.remove_worker(name):
            self._running.remove(job)
            self._lost_workers[job] += 1
            del self._failures[job]
            # It starts afresh, and so counts once.
            placement = self._turns.pop(job).placement
            if self._level > StopLevel.RUN:
                self._finish(job, self._stopped_because)
            elif self._lost_workers[job] < WORKERS_PER_FILE:
                need = self._needs.of(self._jobs[job], len(placement.devices))
                self._scheduler.submit(need, first=True)
                self._emit(FilePaused(job))
            else:
                message = f"{WORKERS_PER_FILE} workers were lost while they ran it"
                self._finish(job, "", Fault(status=Status.CRASHED, message=message))
        self._give_up_on_impossible()

    def _give_up_on_impossible(self) -> None:
        for need in self._scheduler.withdraw_impossible():
            why = f"it needs {counted(need.devices, 'device')}, and too few healthy ones are left"
            is_crowded = need.exclusive and not need.devices
            self._finish(
                need.job, "it is exclusive, and a process cannot be killed" if is_crowded else why
            )

    def _release(self, job: int) -> None:
        self._running.remove(job)
        self._scheduler.finish(job)

    def _finish(self, job: int, why_not_more: str, fault: Fault | None = None) -> None:
        turn = self._turns.pop(job, None)
        ledger = turn.ledger if turn else Ledger(self._jobs[job].settings)
        result = ledger.close(self._jobs[job], why_not_more)
        if fault:
            result = replace(result, status=fault.status, fault=fault)
        self._tally.files[job] = result
        self._tally.findings[job] = turn.findings if turn else Findings()
        failed_tests = sum(test.outcome.is_failure for test in result.tests)
        self._failures[job] = failed_tests or int(result.fault is not None)
        self._emit(FileFinished(job, result))

    def _fail(self, error: BaseException) -> None:
        problem = Problem.of(error)
        if problem not in self._tally.problems:
            self._tally.problems.append(problem)
        self._stop(StopLevel.STOP, problem.message.partition("\n")[0])

    def _note(self, text: str) -> None:
        if text not in self._tally.notes:
            self._tally.notes.append(text)
            self._emit(Notice(text))

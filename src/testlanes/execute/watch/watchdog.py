"""Watches one process from outside, and holds every phase to a deadline."""

import contextlib
import functools
import glob
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from testlanes.child.protocol import STOP
from testlanes.execute.facts.abnormal_ends import place_suffix
from testlanes.execute.facts.evidence import Evidence, StuckRanks
from testlanes.execute.facts.verdict import Ending
from testlanes.execute.launch.process import Process
from testlanes.execute.watch.inspection import Hang, Inspector
from testlanes.execute.watch.reaper import Reaper
from testlanes.execute.work import Unit
from testlanes.model.control import TICK, Control, StopLevel
from testlanes.model.results import Fault, Status
from testlanes.model.settings import DEFAULT_TIMEOUT, Settings
from testlanes.model.wording import duration_text, limit_text, size_text
from testlanes.system import Bell, cgroups, system

_SENT_TO_A_WHOLE_JOB = ("SIGTERM", "SIGKILL", "SIGHUP")
_RUNNERS_SIGNAL_COMES_WITHIN = 0.5
_KILLED, _KILLED_ON_WINDOWS = -9, 15


@dataclass(frozen=True, kw_only=True)
class Watch:
    """The limits that a process is held to, and what is called while it runs."""

    settings: Settings
    startup_limit: float
    # The limit of each file while a shared process collects it, by its absolute path.
    startup_limits: Mapping[str, float] = field(default_factory=dict)
    file_deadline: float | None = None
    on_tick: Callable[[], None] = field(default=lambda: None)
    # A shared process rings this bell when it waits for its next unit.
    bell: Bell | None = None
    # Replaces the run's control, for a process that must outlive a stop of the tests: a lead.
    control: Control | None = None
    # Globs of the pid files of servers that may outlive the process, besides `keep-alive`'s.
    server_pid_files: Sequence[str] = ()

    @classmethod
    def of(cls, unit: Unit, began: float, on_tick: Callable[[], None]) -> "Watch":
        settings = unit.job.settings
        time_left = settings.file_timeout - unit.request.spent
        return cls(
            settings=settings,
            startup_limit=settings.startup_limit(unit.job.suite.timeout),
            file_deadline=began + time_left if settings.file_timeout else None,
            on_tick=on_tick,
            server_pid_files=unit.job.suite.server_pid_files,
        )


class Watchdog:
    def __init__(
        self,
        process: Process,
        evidence: Evidence,
        inspector: Inspector,
        watch: Watch,
        control: Control,
    ) -> None:
        self._inspector = inspector
        self._process = process
        self._evidence = evidence
        self._journal = evidence.journal
        self._watch = watch
        self._settings = watch.settings
        self._control = watch.control or control
        self._phase: object = None
        self._phase_began = time.monotonic()
        self._stuck_ranks: StuckRanks | None = None
        self._parted_at = 0.0
        self._forbids_restart = False
        self._was_drained = False
        self._oom_kills = cgroups.oom_kills()

    def run(self) -> Ending:
        """Watches until the process waits for more work, or its tree is gone or unkillable."""
        release_traps = functools.partial(self._inspector.poll, may_read=False)
        grace = self._settings.grace
        reaper = Reaper(self._process, self._evidence, grace, self._control, release_traps)
        try:
            cause = self._watch_until_end()
        except BaseException:
            reaper.kill()
            self._process.release()
            raise
        if cause is None and self._process.returncode is None:
            return Ending(returncode=None, lives_on=True, was_drained=self._was_drained)
        cause = cause or self._killed_from_outside()
        if cause and cause.status is Status.NOT_RUN:
            cause = self._crash_under_way() or cause
        return self._end(reaper, cause)

    def _crash_under_way(self) -> Fault | None:
        """Returns a crash if the process has got a fatal signal, whatever ends it first."""
        self._inspector.poll(may_read=False)
        signal = self._inspector.fatal_signal
        if not signal and "Fatal Python error" in self._evidence.stacks():
            signal = "a fatal signal"
        message = f"killed by {signal}{place_suffix(self._journal)}"
        return Fault(status=Status.CRASHED, message=message) if signal else None

    def _killed_from_outside(self) -> Fault | None:
        """Returns the cause, if the memory budget or a batch scheduler has ended the process."""
        process = self._process
        if not process.returncode:
            return None
        # The process may have died or exited by itself just before it was to be killed.
        if process.killed_for and process.returncode in (_KILLED, _KILLED_ON_WINDOWS):
            return process.killed_for
        if system.cause_of_death(process.returncode) in _SENT_TO_A_WHOLE_JOB:
            # A batch scheduler signals all processes of its job, and the runner may be the last.
            deadline = time.monotonic() + _RUNNERS_SIGNAL_COMES_WITHIN
            while self._control.level < StopLevel.STOP and time.monotonic() < deadline:
                time.sleep(TICK / 10)
        elif not (self._settings.wrapper and self._journal.open):
            # Any other exit is the process's own. A wrapper may turn the signal into an exit code.
            return None
        return self._stopped() if self._control.level >= StopLevel.STOP else None

    def _end(self, reaper: Reaper, cause: Fault | None) -> Ending:
        try:
            time_in_test = time.monotonic() - self._phase_began
            if not self._process.wait_for_tree(0):
                self._process.spare(self._is_server)
            leaked = () if cause else reaper.leftovers()
            grace_used = 0.0
            if cause and cause.status is Status.NOT_RUN and self._forbids_restart:
                cause, grace_used = self._interruption(reaper, cause)
            elif cause and (cause.status is Status.TIMEOUT or self._stuck_ranks):
                cause = self._with_hang(reaper, cause, self._inspector.at_a_hang())
            # The run's or the file's end is no sign that the test hangs, so it may tear down.
            if self._forbids_restart:
                reaper.interrupt(grace_used)
            # A process that is eating memory gets no time to eat more.
            if leaked or (cause and (cause.status is not Status.CRASHED or self._stuck_ranks)):
                reaper.terminate()
        finally:
            survivors = reaper.kill()
            self._process.release()
        code, journal = self._process.returncode, self._journal
        ended = f"pid {self._process.pid} ended with {code}"
        self._control.log.write(f"{ended}: {cause.message}" if cause else ended)
        # With a cause, the journal stays as it was when that arose, so the same test is blamed.
        if cause is None:
            self._evidence.read_journal()
            cause = self._evidence.final_fault(code)
        wrappers_fault = None if cause else self._evidence.wrappers_fault(code)
        has_finished_tests = journal.results and not journal.open
        is_clean = has_finished_tests and code == journal.exit_code == 0 and not cause
        has_died = not cause and system.cause_of_death(code or 0)
        is_not_run = cause is not None and cause.status is Status.NOT_RUN
        return Ending(
            returncode=code,
            crashed_in=self._inspector.crashed_in,
            has_oom_kill=code == _KILLED and cgroups.oom_kills() > self._oom_kills,
            is_evicted=is_not_run and cause is self._process.killed_for,
            crash_note=self._inspector.after_a_crash() if has_died else "",
            killed_for=cause,
            wrappers_fault=wrappers_fault,
            forbids_restart=self._forbids_restart,
            was_drained=self._was_drained or journal.has_stopped_early,
            stacks="" if is_clean else self._evidence.stacks(),
            captured="" if is_clean else self._evidence.captured(),
            log_tail="" if is_clean else self._evidence.log_tail(),
            time_in_test=round(time_in_test, 3),
            leaked=leaked,
            survivors=survivors,
            lost_its_keeper=self._process.lost_its_keeper,
        )

    def _interruption(self, reaper: Reaper, cause: Fault) -> tuple[Fault, float]:
        """Returns the cause with the stacks, and the seconds that they took: up to `grace` / 2."""
        began, limit = time.monotonic(), self._settings.grace / 2
        if self._control.level < StopLevel.KILL and self._process.returncode is None:
            cause = self._with_hang(reaper, cause, self._inspector.at_an_interrupt(limit))
        return cause, min(time.monotonic() - began, limit)

    def _with_hang(self, reaper: Reaper, cause: Fault, hang: Hang) -> Fault:
        if not hang.has_python_stacks:
            reaper.take_stacks()
        if hang.report:
            cause = replace(cause, detail=f"{cause.detail}{hang.report}\n\n")
        # A rank that has died is the cause, wherever the others wait for it.
        if cause.status in (Status.TIMEOUT, Status.NOT_RUN):
            return replace(cause, message=hang.added_to(cause.message), function=hang.function)
        return cause

    def _is_server(self, pid: int, command: str) -> bool:
        if pid in self._evidence.pytest_pids(self._process.pid):
            return False
        is_matched = any(re.search(pattern, command) for pattern in self._settings.keep_alive)
        return is_matched or pid in _pids_in(self._watch.server_pid_files)

    def _watch_until_end(self) -> Fault | None:
        bell = self._watch.bell
        while not self._process.wait(TICK, bell):
            self._evidence.read_journal()
            if bell and self._journal.is_paused:
                bell.wait()
                return None
            self._evidence.cap_floods()
            self._inspect()
            self._watch.on_tick()
            for check in (self._stopped, self._ranks_stuck, self._overdue, self._over_memory):
                if cause := check():
                    return cause
        self._evidence.read_journal()
        self._current_phase()
        return None

    def _inspect(self) -> None:
        """Lets the inspector work, and does not count that time against any deadline."""
        began = time.monotonic()
        self._inspector.poll()
        taken = time.monotonic() - began
        self._phase_began += taken
        self._parted_at += taken

    def _stopped(self) -> Fault | None:
        """Returns the cause if the run was stopped, or the run's or the file's deadline passed."""
        level, deadline = self._control.level, self._watch.file_deadline
        if level is StopLevel.DRAIN:
            self._drain()
        if level >= StopLevel.STOP:
            self._current_phase()
            seconds = duration_text(time.monotonic() - self._phase_began)
            place = place_suffix(self._journal)
            cause = Fault(status=Status.NOT_RUN, message=f"interrupted after {seconds}{place}")
        elif level is StopLevel.EXPIRE:
            cause = Fault(status=Status.TIMEOUT, message="killed when the run-timeout passed")
        elif deadline is not None and not self._settings.pdb and time.monotonic() > deadline:
            limit = limit_text(self._settings.file_timeout)
            cause = Fault(status=Status.TIMEOUT, message=f"killed at the file-timeout of {limit}")
        else:
            return None
        self._forbids_restart = True
        return cause

    def _ranks_stuck(self) -> Fault | None:
        """Returns a fault once ranks have waited `grace` for one that has failed or died."""
        before, self._stuck_ranks = (
            self._stuck_ranks,
            self._evidence.stuck_ranks(self._process.tree),
        )
        if self._stuck_ranks is None or self._settings.pdb:
            return None
        if before is None:
            self._parted_at = time.monotonic()
        limit = self._settings.grace * self._stuck_ranks.graces
        if time.monotonic() - self._parted_at <= limit:
            return None
        fault = self._stuck_ranks.fault
        return replace(fault, message=f"{fault.message}; all were ended after {limit_text(limit)}")

    def _overdue(self) -> Fault | None:
        limit, grace, message = self._current_phase()
        if not limit or self._settings.pdb or time.monotonic() - self._phase_began <= limit + grace:
            return None
        if not (self._was_drained or self._journal.session_statuses):
            # The test may yet come back. No other may then start, or a resume would run that twice.
            self._drain()
            self._evidence.read_journal()
            return self._overdue()
        self._journal.note_timeout()
        return Fault(status=Status.TIMEOUT, message=message.format(limit_text(limit)))

    def _drain(self) -> None:
        """Asks the process to stop after the test that it is in."""
        self._was_drained = True
        with contextlib.suppress(OSError):
            Path(self._evidence.folder, STOP).touch()

    def _current_phase(self) -> tuple[float, float, str]:
        """Returns the phase's limit, its grace and its message. A new phase restarts the clock."""
        journal, settings = self._journal, self._settings
        collection, running = journal.collection, journal.running
        phase: object = journal.restarts_of_clock
        if running and not running.aborted and journal.exit_code is None:
            terms = journal.limit, settings.grace, "timed out after {}, and had to be killed"
        elif running or self._has_nothing_left_to_do():
            phase = "exit"
            terms = settings.exit_timeout, 0, "did not exit within the exit-timeout of {}"
        elif collection and settings.trust_exit_code:
            each = DEFAULT_TIMEOUT if settings.timeout is None else settings.timeout
            terms = each * max(collection.to_run, 1), settings.grace, "timed out after {} in all"
        else:
            place = "outside any test" if collection else "in start-up or collection"
            limit = self._watch.startup_limits.get(journal.collecting, self._watch.startup_limit)
            terms = limit, 0, f"hung {place}, past the startup-timeout of {{}}"
        if phase != self._phase:
            self._phase, self._phase_began = phase, time.monotonic()
        return terms

    def _has_nothing_left_to_do(self) -> bool:
        journal, collection = self._journal, self._journal.collection
        if journal.exit_code is not None or journal.answer is not None or journal.session_statuses:
            return True
        has_all_results = collection is not None and len(journal.results) >= collection.to_run
        return has_all_results and not self._settings.trust_exit_code

    def _over_memory(self) -> Fault | None:
        limit = self._settings.memory_limit
        if not limit or self._process.tree_memory() <= limit:
            return None
        # The cheap sum counts shared pages once for each process, so the exact one confirms it.
        if (used := self._process.tree_memory(exact=True)) <= limit:
            return None
        self._process.peak_memory = used
        message = f"killed for using {size_text(used)} of memory, over the memory-limit of "
        return Fault(status=Status.CRASHED, message=message + size_text(limit))


def _pids_in(patterns: Sequence[str]) -> Iterator[int]:
    for path in (it for pattern in patterns for it in glob.glob(pattern)):
        with contextlib.suppress(OSError, ValueError):
            yield int(Path(path).read_bytes())

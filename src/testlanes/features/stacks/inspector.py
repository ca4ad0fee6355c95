"""Reads the stacks at a test process's crashes and hangs, and adds them to the results."""

import contextlib
import os
import re
import signal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import psutil

from testlanes.child.protocol import clip
from testlanes.child.questions import open_questions
from testlanes.child.recording.fault_handler import FATAL_SIGNALS
from testlanes.execute.host import Host
from testlanes.execute.launch.process import command_of
from testlanes.execute.watch.inspection import (
    Hang,
    InspectedProcess,
    Inspector,
    why_no_native_stacks,
)
from testlanes.execute.watch.reaper import name_of, title_of
from testlanes.features.stacks import QUESTIONS, rendering
from testlanes.features.stacks.deaths import Death, deaths_in, remove_empty_dumps, with_deaths
from testlanes.features.stacks.frames import Reading
from testlanes.features.stacks.reading import read_stacks, resume
from testlanes.features.stacks.stuck import find_stuck
from testlanes.model.results import CaseResult, Outcome
from testlanes.model.wording import signal_name
from testlanes.system import forks
from testlanes.system.interface import Catch, TrapLine

# A test may expect its children to crash, and each reading holds one up.
_MAX_CHILDREN_READ, _CHILD_READ_WITHIN = 2, 10.0
_PROCESSES_READ = 64
_THREADS_FAULT_WITHIN, _DUMP_ENDS_WITHIN = 0.05, 1.0


class StackInspector(Inspector):
    """Keeps hangs and deaths by the running test's key, or under "" outside any test."""

    def __init__(self, host: Host, inspected: InspectedProcess) -> None:
        super().__init__(inspected)
        self._host = host
        self._lines: list[TrapLine] = []
        self._hangs: dict[str, Hang] = {}
        # The stacks at pytest-timeout's signal, until its handler has run.
        self._at_alarms: dict[str, Hang] = {}
        self._deaths: dict[str, dict[int, Death]] = defaultdict(dict)
        self._crashed: set[int] = set()

    def close(self) -> None:
        """Closes every trap's line, so that none holds a process, even a server that lives on."""
        for line in self._lines[:]:
            self._hang_up(line)

    def poll(self, may_read: bool = True) -> None:
        self._lines += self._inspected.traps.new_lines()
        by_descriptor = {line.descriptor: line for line in self._lines}
        if by_descriptor:
            for descriptor in forks.readable(list(by_descriptor), 0):
                self._handle_trap(by_descriptor[descriptor], may_read)
        for part in self._evidence.parts:
            with contextlib.suppress(FileNotFoundError):
                self._answer(os.path.join(part.folder, QUESTIONS), may_read)
        remove_empty_dumps(self._evidence)

    def at_a_hang(self) -> Hang:
        hang = self._read_tree(self._settings.command_timeout)
        if earlier := self._hangs.pop(self._key, None):
            # The test has hung again, as in its teardown. The report keeps both.
            return replace(hang, report=f"{earlier.report}\n\nWhen it was killed:\n{hang.report}")
        return self._with_on_hang(hang)

    def at_an_interrupt(self, limit: float) -> Hang:
        return self._read_tree(limit, is_stopping=True) if limit else Hang()

    def revised(self, key: str, test: CaseResult) -> CaseResult:
        if not test.outcome.is_red:
            return test
        deaths = deaths_in(self._evidence, key) | self._deaths.get(key, {})
        if deaths:
            test = with_deaths(test, deaths)
        if test.outcome is Outcome.TIMEOUT and (hang := self._hangs.get(key)):
            test = replace(test, detail=clip(_joined(test.detail, hang.report)))
            # A test that waits for a dead child is stuck because of that.
            if not deaths:
                test = replace(test, message=hang.added_to(test.message), function=hang.function)
        return test

    @property
    def _key(self) -> str:
        running = self._evidence.journal.running
        return running.key if running else ""

    def _answer(self, folder: str, may_read: bool) -> None:
        """Answers a test that has timed out: it sends its key for stacks, or pids to be killed."""
        for asked in open_questions(folder):
            if isinstance(asked.question, list):
                self._end_children(asked.question)
            elif may_read and asked.question not in self._hangs:
                hang = self._at_alarms.pop(asked.question, None)
                if hang is None:
                    hang = self._read_tree(self._settings.command_timeout)
                self._hangs[asked.question] = self._with_on_hang(hang)
            asked.answer()

    def _with_on_hang(self, hang: Hang) -> Hang:
        return replace(hang, report=_joined(super().at_a_hang().report, hang.report))

    def _end_children(self, pids: Sequence[int]) -> None:
        for member in self._process.tree():
            with contextlib.suppress(psutil.Error):
                if member.pid in pids and not self._is_kept_alive(member):
                    self.has_ended_children = True
                    self._log(f"run-tests: killed {name_of(member)}, whose test had timed out")
                    for each in (*member.children(recursive=True), member):
                        with contextlib.suppress(psutil.Error):
                            each.kill()

    def _is_kept_alive(self, member: psutil.Process) -> bool:
        return any(re.search(pattern, command_of(member)) for pattern in self._settings.keep_alive)

    def _log(self, text: str) -> None:
        if text:
            self._evidence.add_to_log(text)

    def _read_tree(self, limit: float, is_stopping: bool = False) -> Hang:
        pythons = self._pytest_pids()
        tree = sorted(self._process.tree(), key=lambda it: (it.pid not in pythons, it.pid))
        members = {member.pid: member for member in tree[:_PROCESSES_READ]}
        titles = {pid: self._title(member) for pid, member in members.items()}
        names = {pid: f"{title} (pid {pid})" for pid, title in titles.items()}
        readings = self._read(list(members.values()), limit, is_stopping)
        threads = {pid: rendering.hung(pid, it) for pid, it in readings.items() if it.threads}
        short, shapes, whole = {}, {}, {}
        for pid, stacks in threads.items():
            short[names[pid]] = rendering.short_text(stacks, readings[pid].is_python)
            shapes[names[pid]] = rendering.shape_of(stacks)
            whole[names[pid]] = rendering.whole_text(stacks)
        self._log(rendering.by_process(whole, {}))
        reasons = {it.why_not: names[pid] for pid, it in reversed(readings.items()) if it.why_not}
        gaps = [f"No native stack of {name}: {why}." for why, name in reasons.items()]
        with_python = {pid for pid, reading in readings.items() if reading.is_python}
        pid, function = find_stuck(threads, pythons) or (0, "")
        return Hang(
            report=_joined(rendering.by_process(short, shapes), *gaps),
            has_python_stacks=bool(pythons) and with_python.issuperset(pythons),
            process=titles.get(pid, ""),
            function=function,
        )

    def _handle_trap(self, line: TrapLine, may_read: bool) -> None:
        """Handles news on a trap's line. Any, even the line's end, has stopped its process."""
        self._evidence.read_journal()
        members = [it for it in self._process.tree() if it.pid == line.pid]
        try:
            catches = line.catches()
        except EOFError:
            catches = []
        if line.pid in self._pytest_pids():
            for catch in catches:
                if catch.is_fatal:
                    self.fatal_signal = signal_name(catch.number)
        try:
            if not (members and catches):
                self._hang_up(line)
            elif faults := [catch for catch in catches if catch.number in FATAL_SIGNALS]:
                self._handle_fault(line, members[0], faults[0], may_read)
            elif may_read and self._key not in self._at_alarms and self._key not in self._hangs:
                self._at_alarms[self._key] = self._read_tree(self._settings.command_timeout)
        finally:
            if line in self._lines:
                line.let_pass(len(catches))
            for member in members:
                resume(member)

    def _handle_fault(
        self, line: TrapLine, member: psutil.Process, catch: Catch, may_read: bool
    ) -> None:
        is_pytest = member.pid in self._pytest_pids()
        is_wanted = may_read and (is_pytest or len(self._deaths[self._key]) < _MAX_CHILDREN_READ)
        name, reading, on_crash = f"{self._title(member)} (pid {member.pid})", Reading(), ""
        if is_wanted and catch.is_fatal:
            limit = self._settings.command_timeout
            if not is_pytest:
                limit = min(limit or _CHILD_READ_WITHIN, _CHILD_READ_WITHIN)
            reading = self._read([member], limit)[member.pid]
        if is_wanted and member.pid not in self._crashed:
            self._crashed.add(member.pid)
            on_crash = self._run(self._settings.on_crash, member.pid)
        cause = signal_name(catch.number)
        threads = rendering.crashed(reading) if reading.threads else ()
        if threads:
            self._log(rendering.by_process({name: rendering.whole_text(threads, cause)}, {}))
        function = rendering.function_of(threads)
        stack = rendering.short_text(threads, reading.is_python, cause)
        if is_pytest:
            self._has_seen_a_crash, self.crashed_in = True, self.crashed_in or function
            gap = f"No native stack: {reading.why_not}." if reading.why_not else ""
            text = _joined(stack, gap, on_crash)
            if reading.is_python:
                text = _joined(f"Fatal Python error: {signal.strsignal(catch.number)}", text)
            for part in self._evidence.parts:
                if part.folder == line.label:
                    part.add_stacks(text, replaces=reading.is_python)
                    # Other threads run again for a moment, and might end the test that crashed.
                    part.is_sealed |= catch.is_fatal
        elif reading.is_python:
            death = Death(name, cause, function, _joined(stack, on_crash), has_native_frames=True)
            self._deaths[self._key][member.pid] = death
        if catch.is_fatal:
            if not reading.is_python:
                _let_one_thread_dump(line, member)
            self._hang_up(line)

    def _hang_up(self, line: TrapLine) -> None:
        self._lines.remove(line)
        line.close()

    def _read(
        self, members: Sequence[psutil.Process], limit: float, is_stopping: bool = False
    ) -> dict[int, Reading]:
        if why := why_no_native_stacks():
            return {member.pid: Reading(why_not=why) for member in members}
        return read_stacks(self._host, self._process, members, limit, is_stopping)

    def _title(self, member: psutil.Process) -> str:
        pythons = self._pytest_pids()
        if member.pid not in pythons:
            return title_of(member)
        return f"rank {pythons.index(member.pid)}" if len(pythons) > 1 else "pytest"


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _let_one_thread_dump(line: TrapLine, member: psutil.Process) -> None:
    """Lets one thread into faulthandler. A second would kill the process amid Python's stacks."""
    with contextlib.suppress(EOFError, psutil.Error):
        if member.num_threads() == 1:
            return
        resume(member)
        while forks.readable([line.descriptor], _THREADS_FAULT_WITHIN):
            line.catches()
            resume(member)
        line.let_pass(1)
        forks.readable([line.descriptor], _DUMP_ENDS_WITHIN)

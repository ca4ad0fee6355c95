"""Attends to a test process's crashes and hangs, and adds what it has seen to the results."""

import contextlib
import os
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil

from testlanes.child.protocol import STACKS, clip
from testlanes.child.questions import open_questions
from testlanes.execute.inspection import Inspector
from testlanes.execute.reaper import name_of
from testlanes.features.stacks import ALARM_SUFFIX, CHILD_DIED, LIVE, PIPE_SUFFIX, rendering
from testlanes.features.stacks.frames import Reading
from testlanes.features.stacks.reading import read_stacks, resume
from testlanes.model.results import CaseResult, Outcome
from testlanes.model.wording import signal_name
from testlanes.system import forks, system
from testlanes.system.interface import NEVER_WRITTEN

# A test may expect its children to crash, and each reading holds one up.
_CHILDREN_READ_IN_A_TEST, _CHILDREN_READ_IN_VAIN, _CHILD_READ_WITHIN = 2, 4, 10.0
_PROCESSES_READ = 64
_REPORT_ENDS_WITHIN = 0.2


@dataclass(frozen=True)
class _Death:
    name: str
    signal: str
    function: str = ""
    text: str = ""


class StackInspector(Inspector):
    """Without a test, what it has seen is kept under the key ""."""

    def begin(self) -> None:
        self._hangs: dict[str, str] = {}
        # The stacks at pytest-timeout's signal, until its handler has run.
        self._at_alarms: dict[str, str] = {}
        self._deaths: dict[str, dict[int, _Death]] = defaultdict(dict)
        self._crashed: set[int] = set()

    def look(self, reads: bool = True) -> None:
        for folder in self.setup.evidence.folders:
            live = os.path.join(folder, LIVE)
            with contextlib.suppress(FileNotFoundError):
                for name in os.listdir(live):
                    if name.endswith((PIPE_SUFFIX, ALARM_SUFFIX)):
                        self._look_at_pipe(folder, os.path.join(live, name), reads)
                self._answer(live, reads)

    def at_a_hang(self) -> tuple[str, bool]:
        text, is_complete = self._take_all()
        if self._key in self._hangs:
            # It has hung again, as in a teardown. The report keeps both.
            return f"{self._hangs.pop(self._key)}\n\nWhen it was killed:\n{text}", is_complete
        return _joined(super().at_a_hang()[0], text), is_complete

    def revised(self, key: str, test: CaseResult) -> CaseResult:
        if not test.outcome.is_failure:
            return test
        deaths = dict(self._deaths.get(key, {}))
        for pid, name, number in self.setup.evidence.journal.noted(key, CHILD_DIED):
            deaths.setdefault(pid, _Death(f"{name[:100]} (pid {pid})", signal_name(number)))
        texts = {
            f"{it.name}, killed by {it.signal}": it.text or "It left no stack."
            for it in deaths.values()
        }
        hang = self._hangs.get(key, "") if test.outcome is Outcome.TIMEOUT else ""
        if not (hang or deaths):
            return test
        detail = _joined(test.detail, rendering.by_process(texts, {}), hang)
        test = replace(test, detail=clip(detail))
        if not deaths:
            return test
        first = max(deaths.values(), key=lambda death: bool(death.function))
        where = f" in {first.function}" if first.function else ""
        headline, newline, rest = test.message.partition("\n")
        message = f"{headline} (a child was killed by {first.signal}{where}){newline}{rest}"
        return replace(test, message=message, function=test.function or first.function)

    @property
    def _key(self) -> str:
        running = self.setup.evidence.journal.running
        return running.key if running else ""

    def _answer(self, live: str, reads: bool) -> None:
        for asked in open_questions(live):
            if isinstance(asked.question, list):
                self._end_children(asked.question)
            elif reads and asked.question not in self._hangs:
                stacks = self._at_alarms.pop(asked.question, "") or self._take_all()[0]
                self._hangs[asked.question] = _joined(super().at_a_hang()[0], stacks)
            asked.answer()

    def _end_children(self, pids: Sequence[int]) -> None:
        process = self.setup.process
        for member in process.tree():
            with contextlib.suppress(psutil.Error):
                if member.pid in pids and not self.is_kept_alive(member):
                    self.has_ended_children = True
                    self.log(f"run-tests: killed {name_of(member)}, whose test had timed out")
                    for each in (*member.children(recursive=True), member):
                        with contextlib.suppress(psutil.Error):
                            each.kill()

    def _take_all(self) -> tuple[str, bool]:
        """The report, and whether it has the stacks of each process that runs pytest."""
        pythons = self.setup.evidence.pythons(self.setup.process.pid)
        members = sorted(self.setup.process.tree(), key=lambda it: it.pid not in pythons)
        members = members[:_PROCESSES_READ]
        readings = self._read(members, self.settings.command_timeout)
        names = {member.pid: self._name(member) for member in members}
        threads = {pid: rendering.hung(pid, it) for pid, it in readings.items() if it.threads}
        short = {
            names[pid]: rendering.short_text(it, readings[pid].is_python)
            for pid, it in threads.items()
        }
        shapes = {names[pid]: rendering.shape_of(it) for pid, it in threads.items()}
        self.log(
            rendering.by_process(
                {names[pid]: rendering.whole_text(it) for pid, it in threads.items()}, {}
            )
        )
        reasons = {it.why_not: names[pid] for pid, it in reversed(readings.items()) if it.why_not}
        gaps = (f"No native stack of {name}: {why}." for why, name in reasons.items())
        is_complete = bool(pythons) and threads.keys() >= {*pythons}
        return _joined(rendering.by_process(short, shapes), *gaps), is_complete

    def _look_at_pipe(self, folder: str, path: str, reads: bool) -> None:
        """A read stops the pipe's owner too (Linux 5.14), and so does a close (before 5.6)."""
        pid = int(os.path.basename(path).partition(".")[0])
        if not psutil.pid_exists(pid):
            os.remove(path)
        elif os.stat(path).st_mtime != NEVER_WRITTEN:
            os.utime(path, (NEVER_WRITTEN, NEVER_WRITTEN))
            members = [it for it in self.setup.process.tree() if it.pid == pid]
            pipe = forks.open_without_waiting(path)
            try:
                for member in members if forks.readable([pipe], 0) else ():
                    if path.endswith(ALARM_SUFFIX):
                        self._attend_alarm(member, pipe, reads)
                    else:
                        self._attend(folder, member, pipe, os.read(pipe, 4096), reads)
            finally:
                os.close(pipe)
                for member in members:
                    resume(member)

    def _attend_alarm(self, member: psutil.Process, pipe: int, reads: bool) -> None:
        self.setup.evidence.read_journal()
        if reads and self._key not in self._at_alarms and self._key not in self._hangs:
            self._at_alarms[self._key] = self._take_all()[0]
        _rest_of_the_report(member, pipe, b"")

    def _attend(
        self, folder: str, member: psutil.Process, pipe: int, first: bytes, reads: bool
    ) -> None:
        """faulthandler has begun its report, and so has stopped the process."""
        self.setup.evidence.read_journal()
        is_pytest = member.pid in self.setup.evidence.pythons(self.setup.process.pid)
        number, name = system.signal_being_reported(member.pid), self._name(member)
        reading, said = Reading(), ""
        # Otherwise a sanitizer's handler comes next, or a native fork has used this one's pipe.
        if number and reads and (is_pytest or self._may_read_a_child()):
            limit = self.settings.command_timeout
            limit = limit if is_pytest else min(limit or _CHILD_READ_WITHIN, _CHILD_READ_WITHIN)
            reading = self._read([member], limit)[member.pid]
        if reads and (is_pytest or reading != Reading()) and member.pid not in self._crashed:
            self._crashed.add(member.pid)
            said = self.run(self.settings.on_crash, member.pid)
        function = ""
        if number and reading.threads:
            threads, cause = rendering.crashed(reading), signal_name(number)
            self.log(rendering.by_process({name: rendering.whole_text(threads, cause)}, {}))
            text, function = (
                rendering.short_text(threads, True, cause),
                rendering.function_of(threads),
            )
            text = (
                f"Fatal Python error: {signal.strsignal(number)}\n\n{text}" if is_pytest else text
            )
            # It dies before any thread runs again, as it would have by now.
            with contextlib.suppress(psutil.Error):
                member.send_signal(number)
        else:
            text = _rest_of_the_report(member, pipe, first)
            text += f"\nNo native stack: {reading.why_not}.\n" if reading.why_not else ""
        text = _joined(text, said)
        if is_pytest:
            self.crashed_in = self.crashed_in or function
            self.has_seen_a_crash = True
            with open(
                os.path.join(folder, STACKS), "a", encoding="utf-8", errors="replace"
            ) as file:
                file.write(text + "\n")
        elif number:
            self._deaths[self._key][member.pid] = _Death(
                name, signal_name(number), function, text.strip()
            )

    def _may_read_a_child(self) -> bool:
        results = self.setup.evidence.journal.results
        in_vain = sum(
            len(deaths)
            for key, deaths in self._deaths.items()
            if key in results and not results[key].outcome.is_failure
        )
        return (
            len(self._deaths[self._key]) < _CHILDREN_READ_IN_A_TEST
            and in_vain < _CHILDREN_READ_IN_VAIN
        )

    def _read(self, members: Sequence[psutil.Process], limit: float) -> dict[int, Reading]:
        if why := self.why_no_native_stacks:
            return {member.pid: Reading(why_not=why) for member in members}
        return read_stacks(self.host, self.setup.process, members, limit)

    def _name(self, member: psutil.Process) -> str:
        pythons = self.setup.evidence.pythons(self.setup.process.pid)
        if member.pid not in pythons:
            return name_of(member)
        who = f"rank {pythons.index(member.pid)}" if pythons[1:] else "pytest"
        return f"{who} (pid {member.pid})"


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _rest_of_the_report(member: psutil.Process, pipe: int, first: bytes) -> str:
    """Each of faulthandler's writes stops the process again."""
    parts, last_heard = [first], time.monotonic()
    while time.monotonic() - last_heard < _REPORT_ENDS_WITHIN:
        resume(member)
        if forks.readable([pipe], 0.002):
            if not (data := os.read(pipe, 4096)):
                break
            parts.append(data)
            last_heard = time.monotonic()
    return b"".join(parts).decode(errors="replace")

"""What a supervised process's watchdog may ask of whoever looks inside that process."""

import functools
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from testlanes.execute.launch.process import command_of
from testlanes.model.placeholders import fill, placeholders_in
from testlanes.model.results import CaseResult
from testlanes.system import system

if TYPE_CHECKING:
    from testlanes.execute.host import Host, StartedProcess


@dataclass(frozen=True, kw_only=True)
class Hang:
    """What was seen of a process that does not end, and of those below it."""

    report: str = ""
    # If not, pytest has to be asked for its own.
    has_python_stacks: bool = False
    # The one that is stuck, and the innermost function of the user's own code there.
    process: str = ""
    function: str = ""

    def added_to(self, message: str) -> str:
        return f"{message}: {self.process} was in {self.function}" if self.function else message


class Inspector:
    """This one only runs `on-hang`. It serves the processes that run no test."""

    def __init__(self, host: "Host", started: "StartedProcess") -> None:
        self.host, self.started, self.settings = host, started, started.lease.settings
        self.has_seen_a_crash = self.has_ended_children = False
        # The innermost function of the user's own code, in a process of pytest that has crashed.
        self.crashed_in = ""
        # The name of a signal that is sure to kill such a process.
        self.fatal_signal = ""
        self.why_no_native_stacks = why_no_native_stacks()
        self.begin()

    def begin(self) -> None:
        """For a subclass's own state."""

    def look(self, reads: bool = True) -> None:
        """At each tick. Without `reads`, whoever waits for it is only let go on."""

    def close(self) -> None:
        """Once nobody will look again."""

    def at_a_hang(self) -> Hang:
        """Before a kill."""
        pids = self.started.evidence.pythons(self.started.process.pid) or [self.started.process.pid]
        outputs = [self.run(self.settings.on_hang, pid) for pid in pids]
        return Hang(report="\n\n".join(filter(None, outputs)))

    def at_an_interrupt(self, limit: float) -> Hang:
        """Before the process is told of it, and in no more than `limit` seconds."""
        return Hang()

    def after_a_crash(self) -> str:
        """What is to be said of a death by a signal that it has not seen coming."""
        if self.has_seen_a_crash or not self.started.request.runs_tests:
            return ""
        why = self.why_no_native_stacks or "the signal did not reach Python's fault handler"
        if self.settings.pdb:
            why = "under --pdb, a process is not held for one. Run the test without --pdb"
        if self.settings.on_crash and "pid" in placeholders_in(*self.settings.on_crash):
            return f"No native stack, and no on-crash: {why}."
        return f"No native stack: {why}.\n\n{self.run(self.settings.on_crash, 0)}".strip()

    def revised(self, key: str, test: CaseResult) -> CaseResult:
        return test

    def run(self, command: Sequence[str], pid: int) -> str:
        values = self.started.values | {"pid": str(pid)}
        words = [fill(word, values) for word in command]
        return str(self.host.run_for(self.started, words)) if words else ""

    def is_kept_alive(self, member: psutil.Process) -> bool:
        return any(re.search(pattern, command_of(member)) for pattern in self.settings.keep_alive)

    def log(self, text: str) -> None:
        if text:
            self.started.evidence.add_to_log(text)


@functools.cache
def why_no_native_stacks() -> str:
    why = system.lacks.get("native-stacks", "")
    return why or ("" if importlib.util.find_spec("pystack") else "pystack is not installed")

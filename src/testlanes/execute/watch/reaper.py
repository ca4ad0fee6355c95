"""Ends a test process and all its descendants: stacks, then INT or TERM, then KILL."""

import contextlib
import os
import time
from collections.abc import Callable

import psutil

from testlanes.execute.facts.evidence import Evidence
from testlanes.execute.launch.process import Process
from testlanes.model.control import TICK, Control, StopLevel
from testlanes.system import system

# How long a killed process may take to go before it counts as unkillable.
KILL_WAIT = 30.0
A_FORK = "a fork of the test process"
# Helpers such as multiprocessing's resource tracker leave by themselves, just after their parent.
_LEAVES_BY_ITSELF_WITHIN = 0.5
_STACKS_COME_WITHIN = 0.5


class Reaper:
    def __init__(
        self,
        process: Process,
        evidence: Evidence,
        grace: float,
        control: Control,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> None:
        self._while_waiting = while_waiting
        self._process = process
        self._evidence = evidence
        self._grace = grace
        self._control = control

    def take_stacks(self) -> None:
        if not self._evidence.can_dump_stacks:
            return
        pythons, before = self._pythons(), self._evidence.stacks(whole=True)
        for python in pythons:
            self._ask(python, system.ask_for_stacks)
        if pythons and not self._await_stacks(before):
            for python in pythons:
                self._ask(python, system.insist_on_stacks)
            self._await_stacks(before)

    def _await_stacks(self, before: str) -> bool:
        """Returns whether new stacks came. `before` may hold some of a fault that was handled."""
        deadline, seen = time.monotonic() + _STACKS_COME_WITHIN, before
        while time.monotonic() < deadline and not self._process.wait(0.02):
            previous, seen = seen, self._evidence.stacks(whole=True)
            if before != seen == previous:
                break
        return seen != before

    def interrupt(self, grace_used: float = 0) -> None:
        """Interrupts pytest as Ctrl-C would, so that fixtures are torn down."""
        if self._control.level < StopLevel.KILL and (pythons := self._pythons()):
            for python in pythons:
                self._ask(python, system.interrupt)
            self._allow_grace(self._process.wait, grace_used)

    def terminate(self) -> None:
        for member in self._process.tree():
            self._control.log.write(f"SIGTERM to pid {member.pid}")
            with contextlib.suppress(psutil.Error):
                member.terminate()
        self._allow_grace(self._process.wait_for_tree)

    def _allow_grace(self, has_ended: Callable[[float], bool], used: float = 0) -> None:
        deadline = time.monotonic() + self._grace - used
        while self._control.level < StopLevel.KILL and time.monotonic() < deadline:
            if has_ended(TICK):
                return
            self._evidence.cap_floods()
            self._while_waiting()

    def kill(self) -> tuple[str, ...]:
        """Kills the whole tree, and returns the names of the processes that would not die."""
        deadline = time.monotonic() + KILL_WAIT
        is_gone = self._process.wait_for_tree(0)
        while not is_gone and time.monotonic() < deadline:
            for member in self._process.tree():
                self._control.log.write(f"SIGKILL to pid {member.pid}")
                with contextlib.suppress(psutil.Error):
                    member.kill()
            is_gone = self._process.wait_for_tree(TICK)
        return () if is_gone else tuple(map(name_of, self._process.tree()))

    def leftovers(self) -> tuple[str, ...]:
        if self._process.wait_for_tree(_LEAVES_BY_ITSELF_WITHIN):
            return ()
        self._while_waiting()
        self._process.wait_for_tree(TICK)
        return tuple(map(name_of, self._process.tree()))

    def _pythons(self) -> list[psutil.Process]:
        pids = self._evidence.pytest_pids(self._process.pid)
        return [member for member in self._process.tree() if member.pid in pids]

    def _ask(self, process: psutil.Process, request: Callable[[int], None]) -> None:
        self._control.log.write(f"{request.__name__} to pid {process.pid}")
        # `is_running` is false if the pid has been reused by another process.
        if process.is_running():
            with contextlib.suppress(OSError):
                request(process.pid)


def name_of(member: psutil.Process) -> str:
    return f"{title_of(member)} (pid {member.pid})"


def title_of(member: psutil.Process) -> str:
    name = "a process"
    with contextlib.suppress(psutil.Error, OSError):
        program, *arguments = member.cmdline() or [member.name()]
        name = " ".join([os.path.basename(program), *arguments])
    if "testlanes.commands.child" in name:
        name = A_FORK
    elif "from multiprocessing." in name:
        name = "a process of multiprocessing"
    return " ".join(name.split())[:100]

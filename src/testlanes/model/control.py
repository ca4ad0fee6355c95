"""How the dispatcher tells running processes and commands to end."""

import contextlib
import datetime
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

# Deadlines, floods and stops are noticed within this time; an exit is noticed at once.
TICK = 0.1


class DebugLog:
    """A log whose lines wait in memory until there is a run folder, or a worker sends them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[str] = []
        self._path: Path | None = None

    def write(self, text: str) -> None:
        indented = text.rstrip().replace("\n", "\n    ")
        self.extend([f"{datetime.datetime.now():%H:%M:%S.%f} {indented}\n"])

    def extend(self, lines: list[str]) -> None:
        with self._lock:
            self._waiting += lines
            if self._path:
                lines, self._waiting = self._waiting, []
                # A full disk is reported when the results are written.
                with contextlib.suppress(OSError), self._path.open("ab") as file:
                    file.write("".join(lines).encode(errors="backslashreplace"))

    def keep_in(self, path: Path) -> None:
        self._path = path
        self.extend([])

    def take(self) -> list[str]:
        with self._lock:
            lines, self._waiting = self._waiting, []
        return lines


class StopLevel(IntEnum):
    RUN = 0
    DRAIN = 1  # finish the current test
    EXPIRE = 2  # the run's deadline passed: take stacks, interrupt, then kill
    STOP = 3  # interrupt, then kill
    KILL = 4


@dataclass
class Control:
    level: StopLevel = StopLevel.RUN
    log: DebugLog = field(default_factory=DebugLog)
    signals: list[int] = field(default_factory=list)
    on_signal: Callable[[], None] = lambda: None
    # A debugger has the terminal. It gets Ctrl-C too, so the runner ignores that.
    is_terminal_lent: bool = False

    def allow_last_steps(self) -> None:
        """Lets the leads and the merge of coverage run after a stop, unless it was a kill."""
        if len(self.signals) < 2:
            self.level = StopLevel.RUN

    def interrupt(self, number: int) -> None:
        """Handles a signal: the first stops the tests, and the second kills them."""
        if self.is_terminal_lent and number == signal.SIGINT:
            return
        self.signals.append(number)
        self.level = StopLevel.KILL if len(self.signals) > 1 else StopLevel.STOP
        self.on_signal()


class Stopped(Exception):
    """Raised in place of starting a process, once the run has ended or a device is retired."""


@dataclass(frozen=True)
class CommandResult:
    command: str
    output: str
    failure: str = ""

    def __str__(self) -> str:
        return "\n".join(filter(None, [f"$ {self.command}", self.output.strip(), self.failure]))


RunCommand = Callable[[Sequence[str]], CommandResult]

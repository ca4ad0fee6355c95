"""How the dispatcher tells running processes and commands to end."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from testlanes.model.debug_log import DebugLog

# Deadlines, floods and stops are noticed within this time; an exit is noticed at once.
TICK = 0.1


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
    # Ctrl-C then belongs to the debugger, which gets it too.
    is_terminal_lent: bool = False

    def interrupt(self, number: int) -> None:
        """The first signal stops the tests, and the second kills them."""
        if self.is_terminal_lent and number == signal.SIGINT:
            return
        self.signals.append(number)
        self.level = StopLevel.KILL if self.signals[1:] else StopLevel.STOP
        self.on_signal()


class Stopped(Exception):
    """The run ended before the process could start."""


@dataclass(frozen=True)
class CommandResult:
    command: str
    output: str
    failure: str = ""

    def __str__(self) -> str:
        return "\n".join(filter(None, [f"$ {self.command}", self.output.strip(), self.failure]))


RunCommand = Callable[[Sequence[str]], CommandResult]

"""How the dispatcher tells running files to end."""

from dataclasses import dataclass, field
from enum import IntEnum

from testlanes.execute.debug_log import DebugLog

# Deadlines, floods and stops are noticed within this time; an exit is noticed at once.
TICK = 0.1


class Level(IntEnum):
    RUN = 0
    DRAIN = 1  # finish the current test
    EXPIRE = 2  # the run's deadline passed: take stacks, interrupt, then kill
    STOP = 3  # interrupt, then kill
    KILL = 4


@dataclass
class Control:
    level: Level = Level.RUN
    log: DebugLog = field(default_factory=DebugLog)


class Stopped(Exception):
    """The run ended before the process could start."""

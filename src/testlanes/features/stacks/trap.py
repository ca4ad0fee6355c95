"""Has a fatal signal stop the whole process, so that the runner can read its stacks.

No handler is added. faulthandler reports to a pipe, whose first write makes the kernel stop the
writer. So a process's own handlers come first, as ever, and one that recovers never gets here.
"""

import contextlib
import faulthandler
import os

from testlanes.features.stacks import LIVE, PIPE_SUFFIX
from testlanes.system import forks, system


def set_trap(folder: str, runner: int, otherwise: int) -> int:
    """Returns the descriptor for faulthandler. Each fork gets a pipe of its own behind it."""
    live = os.path.join(folder, LIVE)
    os.makedirs(live, exist_ok=True)
    pipe = new_pipe(live, runner)
    if pipe is None:
        return otherwise
    inode = os.fstat(pipe).st_ino

    def in_a_fork() -> None:
        nonlocal inode
        # A test may have closed it, or have put anything in the place of `os`'s functions.
        with contextlib.suppress(Exception):
            if os.fstat(pipe).st_ino == inode:
                own = new_pipe(live, runner)
                os.dup2(otherwise if own is None else own, pipe, inheritable=False)
                inode = os.fstat(pipe).st_ino
                if own is not None:
                    os.close(own)

    forks.in_each_fork(in_a_fork)
    return pipe


def set_trap_in_a_child(folder: str, runner: int) -> None:
    """For a new interpreter that multiprocessing has started, unless it reports by itself."""
    if not faulthandler.is_enabled() and (pipe := set_trap(folder, runner, 2)) != 2:
        faulthandler.enable(pipe)


def new_pipe(live: str, runner: int, suffix: str = PIPE_SUFFIX) -> int | None:
    """None where the runner could not go on with a process that has stopped."""
    with contextlib.suppress(OSError):
        if runner and system.own.let_itself_be_read_by(runner):
            return system.own.stopping_pipe(f"{live}/{os.getpid()}{suffix}")
    return None

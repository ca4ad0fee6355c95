"""Starts a template's interpreter. The first starts before the runner has read its arguments.

The first imports pytest while the runner imports its own modules, so this module imports little.
"""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

from testlanes import variables


class Blank:
    """An interpreter that waits to be told what it is a template for."""

    def __init__(
        self, command: Sequence[str], cwd: str, env: Mapping[str, str], forks: bool
    ) -> None:
        self.command, self.cwd, self.env = command, cwd, env
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.popen = subprocess.Popen(
                [*command, "template" if forks else "spawner", str(theirs.fileno())],
                cwd=cwd,
                env=env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # so that it outlives a killed runner, and cleans up
            )


_early: list[Blank] = []


def child_command(flags: Sequence[str] = (), first_on_path: Sequence[str] = ()) -> list[str]:
    # With -c, `__main__` has no file for multiprocessing to run again. The '' that -c puts on
    # the path goes, since `pytest` has none.
    code = (
        f"import sys; sys.path[:] = {[*first_on_path]!a} + [*filter(None, sys.path)]; "
        "from testlanes.commands.child import main; main()"
    )
    return [sys.executable, *flags, "-c", code]


def start_early() -> None:
    # In a background job Ctrl-C is ignored. Tests would inherit that, and could not be stopped.
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    # Whatever fails here fails again later, where it is explained.
    with contextlib.suppress(OSError):
        _early.append(Blank(child_command(), os.getcwd(), variables.inherited(), forks=True))
        atexit.register(drop_early)


def take_early(command: Sequence[str], cwd: str, env: Mapping[str, str]) -> Blank | None:
    """Returns the early interpreter, if it differs only in variables that can still be set."""
    blank = _early[0] if _early else None
    if blank is None or (blank.command, blank.cwd) != (command, cwd):
        return None
    different = {name for name, _ in blank.env.items() ^ env.items()}
    if any(name not in env or variables.is_read_at_start(name) for name in different):
        return None
    return _early.pop()


def drop_early() -> None:
    while _early:
        blank = _early.pop()
        blank.popen.kill()
        blank.popen.wait()
        blank.socket.close()

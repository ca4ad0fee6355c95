"""The runner's end of the reader: it stops processes, has their stacks read, and lets them go."""

import contextlib
import errno
import os
import pickle
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from testlanes.execute.host import Host
from testlanes.execute.launch.commands import run_command
from testlanes.execute.launch.process import Process
from testlanes.features.stacks.frames import Reading
from testlanes.model.control import TICK, StopLevel
from testlanes.system import system

_READER = "testlanes.features.stacks.reader"


def read_stacks(
    host: Host, process: Process, members: Sequence[psutil.Process], limit: float, is_stopping: bool
) -> dict[int, Reading]:
    """Reads these members of the tree. Unless `is_stopping`, a stop of the run ends the reading."""
    try:
        return _read_stacks(host, process, members, limit, is_stopping)
    except OSError as error:
        # The disk may be full. That must not cost the report Python's own stacks.
        return {it.pid: Reading(why_not=f"the reader failed: {error.strerror}") for it in members}


def _read_stacks(
    host: Host, process: Process, members: Sequence[psutil.Process], limit: float, is_stopping: bool
) -> dict[int, Reading]:
    began = time.monotonic()
    readings = {it.pid: Reading(why_not="a debugger has it") for it in members}
    untraced = [member for member in members if not system.is_traced(member.pid)]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=host.scratch))
        for member in untraced:
            with contextlib.suppress(psutil.Error):
                if member.status() != psutil.STATUS_STOPPED:
                    member.suspend()
                    stack.callback(resume, member)
        pids = [str(member.pid) for member in untraced]
        command = [*host.interpreter.child_command(host.cwd), "call", _READER, folder, *pids]
        level = StopLevel.KILL if is_stopping else StopLevel.STOP
        done = run_command(
            command, limit=limit, control=host.control, cwd=host.cwd, killed_at=level
        )
        failure = ": ".join(filter(None, [done.failure, done.output.strip().rpartition("\n")[2]]))
        readings |= {int(pid): _load(folder, pid, f"the reader failed: {failure}") for pid in pids}
        # Under Yama's ptrace_scope 1, a program that has not named us can be read only by its
        # ancestors, of which the reader is none.
        if denied := [pid for pid in pids if _is_denied(readings[int(pid)])]:
            left = max(limit - (time.monotonic() - began), TICK) if limit else 0
            # At a stop, the keeper is not killed, or the interrupted test would lose its teardown.
            process.call_in_keeper([_READER, folder, *denied], left, kills=not is_stopping)
            readings |= {int(pid): _load(folder, pid, "") for pid in denied}
    return readings


def resume(member: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        member.resume()


def _is_denied(reading: Reading) -> bool:
    return os.strerror(errno.EPERM) in reading.why_not


def _load(folder: str, pid: str, otherwise: str) -> Reading:
    try:
        reading: Reading = pickle.loads(Path(folder, pid).read_bytes())
    except FileNotFoundError:
        return Reading(why_not=otherwise)
    if _is_denied(reading):
        return Reading(why_not=f"the kernel does not let it be traced ({os.strerror(errno.EPERM)})")
    return reading

"""Reads the stacks of stopped processes, in a process of its own, since that may crash or hang."""

import contextlib
import os
import pickle
from collections.abc import Sequence
from pathlib import Path

from pystack.engine import get_process_threads
from pystack.types import PyThread

from testlanes.features.stacks.frames import Frame, Reading, Thread, merged
from testlanes.features.stacks.libdw import Unwinder

_LONGEST_CYCLE = 12


def read_into(folder: str, *pids: str) -> None:
    """Writes a file for each process, so that one which takes too long loses no other."""
    for pid in pids:
        draft = Path(folder, f"{pid}.draft")
        draft.write_bytes(pickle.dumps(_read(int(pid))))
        draft.rename(Path(folder, pid))


def _read(pid: int) -> Reading:
    try:
        with contextlib.closing(Unwinder(pid)) as unwinder:
            native = unwinder.threads()
    except OSError as error:
        return Reading(why_not=error.strerror or "")
    python = _python_threads(pid)
    threads = [
        Thread(
            tid,
            _name_of(pid, tid),
            _without_repeats(merged(frames, _calls(python[tid]) if tid in python else [])),
            holds_the_gil=tid in python and python[tid].holds_the_gil > 0,
        )
        for tid, frames in native.items()
    ]
    return Reading(threads, is_python=bool(python))


def _python_threads(pid: int) -> dict[int, PyThread]:
    """Returns the threads by id; none for a process without Python, or one that has finalized."""
    # Docker 20.10's seccomp filter allows ptrace, but not process_vm_readv. With this variable,
    # pystack reads /proc/PID/mem, which needs no more rights than ptrace does.
    os.environ["_PYSTACK_NO_PROCESS_VM_READV"] = "1"
    with contextlib.suppress(Exception):
        return {thread.tid: thread for thread in get_process_threads(pid, stop_process=False)}
    return {}


def _calls(thread: PyThread) -> list[list[Frame]]:
    """Groups the frames by the call of the interpreter's loop that runs them, innermost first."""
    calls: list[list[Frame]] = []
    for frame in thread.frames:
        if frame.is_entry or not calls:
            calls.append([])
        code = frame.code
        calls[-1].insert(0, Frame(code.scope, code.filename, code.location.lineno))
    return calls[::-1]


def _without_repeats(frames: Sequence[Frame]) -> list[Frame]:
    """Shortens each recursion to its first round, and a remark that counts the rounds."""
    kept, at = [], 0
    while at < len(frames):
        for size in range(1, _LONGEST_CYCLE + 1):
            cycle, end = frames[at : at + size], at + size
            while frames[end : end + size] == cycle:
                end += size
            if (times := (end - at) // size) > 3:
                what = "frame" if size == 1 else f"{size} frames"
                note = f"[the {what} above, {times:,} times]"
                kept += [*cycle, Frame(note, library="?")]
                at = end
                break
        else:
            kept.append(frames[at])
            at += 1
    return kept


def _name_of(pid: int, tid: int) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path(f"/proc/{pid}/task/{tid}/comm").read_bytes()).strip()
    return ""

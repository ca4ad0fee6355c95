"""Every call that only Linux has. Elsewhere each does the portable thing, or nothing."""

import contextlib
import ctypes
import functools
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

LINUX = sys.platform == "linux"

_SIGKILL = 9
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT, _PTRACE_SETSIGMASK = 17, 0x4206, 0x4207, 0x420B
_PUNCH_HOLE_KEEP_SIZE = 3
_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty")


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)


def _call(function: str, *arguments: int) -> int:
    return int(getattr(_libc(), function)(*map(ctypes.c_long, arguments)))


def die_with_parent() -> None:
    if LINUX:
        _call("prctl", _PR_SET_PDEATHSIG, _SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent dies."""
    if LINUX:
        _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> Iterator[int]:
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(path.name)


def unblock_signals(pid: int) -> None:
    """Clear the signal mask of a descendant's main thread, if the kernel lets us trace it.

    Call it from a thread that then ends: that detaches from a process that never stopped.
    """
    if sys.platform != "linux" or _call("ptrace", _PTRACE_SEIZE, pid, 0, 0):
        return
    _call("ptrace", _PTRACE_INTERRUPT, pid, 0, 0)
    no_signals = ctypes.c_uint64(0)
    for _ in range(50):
        # It fails until the process has stopped.
        if not _call("ptrace", _PTRACE_SETSIGMASK, pid, 8, ctypes.addressof(no_signals)):
            break
        time.sleep(0.01)
    _call("ptrace", _PTRACE_DETACH, pid, 0, 0)


def free_file_range(descriptor: int, start: int, end: int) -> None:
    """Give back the disk space of a range, while another process goes on appending."""
    if not LINUX or _call("fallocate", descriptor, _PUNCH_HOLE_KEEP_SIZE, start, end - start):
        os.ftruncate(descriptor, start)


def has_children() -> bool:
    """Without a walk through every process of the machine."""
    if sys.platform != "linux":
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def open_descriptors() -> set[tuple[str, str]]:
    """The number and target of each descriptor whose state a fork would share."""
    found = set()
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            found.add((link.name, os.readlink(link)))
    return {(number, target) for number, target in found if target not in _STATELESS_DEVICES}


def scarce_holdings() -> set[str]:
    """The sockets, devices, locks and children that the process has."""
    found = {f"process {pid}" for pid in (children() if has_children() else ())}
    for number, target in open_descriptors():
        is_locked = any(line.startswith("lock:") for line in _own_proc_lines(f"fdinfo/{number}"))
        if is_locked or target.startswith(("socket:", "/dev/")):
            found.add(target)
    return found


def remove_at_exit(path: str) -> bool:
    """After Python's shutdown, and the exit handlers of libraries that are loaded from now on."""
    if not LINUX:
        return False
    libc = _libc()
    libc.strdup.restype = ctypes.c_void_p
    lasting_path = ctypes.c_void_p(libc.strdup(os.fsencode(path)))
    return bool(libc["__cxa_atexit"](libc.unlink, lasting_path, None) == 0)


def mapped_files() -> set[str]:
    """The native libraries that it has loaded, and whatever else it has mapped."""
    fields = [line.split(maxsplit=5) for line in _own_proc_lines("maps")]
    return {
        it[5] for it in fields if it[5:] and it[5][0] == "/" and not it[5].endswith("(deleted)")
    }


def shared_memory() -> set[str]:
    """The mappings that a fork would share, and could write to."""
    mappings = _own_proc_lines("maps")
    return {line for line in mappings if line.split()[1] in ("rw-s", "rwxs")}


def thread_names() -> dict[str, str]:
    """Each thread's name by its id, native ones included."""
    names = {}
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            names[task.name] = os.fsdecode((task / "comm").read_bytes()).strip()
    return names


def handled_signals() -> set[int]:
    """Those with a handler, whether Python or native code installed it."""
    masks = [line.split()[1] for line in _own_proc_lines("status") if line.startswith("SigCgt")]
    return {bit + 1 for mask in masks for bit in range(64) if int(mask, 16) >> bit & 1}


def has_timer() -> bool:
    """A fork starts with none of its parent's timers."""
    if sys.platform == "win32":
        return False
    kinds = signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF
    return any(signal.getitimer(kind)[0] for kind in kinds) or bool(_own_proc_lines("timers"))


def _own_proc_lines(name: str) -> list[str]:
    try:
        return os.fsdecode(Path("/proc/self", name).read_bytes()).splitlines()
    except OSError:
        return []


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The CPUs that affinity and the cgroup's quota leave to this process."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    limits = [len(os.sched_getaffinity(0))]
    folders = [cgroups]
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        folders += [cgroups / folder for folder in (own, *own.parents)]
    quotas = [[folder / "cpu.max"] for folder in folders]
    quotas.append([cgroups / "cpu/cpu.cfs_quota_us", cgroups / "cpu/cpu.cfs_period_us"])
    for files in quotas:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)

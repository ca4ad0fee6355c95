"""Linux."""

import contextlib
import ctypes
import functools
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from testlanes.system import linux_trap
from testlanes.system.interface import Trap, TrapListener
from testlanes.system.posix import Posix, PosixProcess

assert sys.platform == "linux"

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PR_SET_PTRACER = 0x59616D61
_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT, _PTRACE_SETSIGMASK = 17, 0x4206, 0x4207, 0x420B
_PUNCH_HOLE_KEEP_SIZE = 3
# Bound now, because tests replace it.
_waitid = os.waitid
_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty")


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _call(function: str, *arguments: int) -> int:
    return int(getattr(_libc(), function)(*map(ctypes.c_long, arguments)))


class _LinuxProcess(PosixProcess):
    def children(self) -> Iterator[int]:
        # Kernels with CONFIG_PROC_CHILDREN spare the search through all processes.
        if lists := list(Path("/proc/self/task").glob("*/children")):
            for path in lists:
                with contextlib.suppress(OSError):
                    yield from map(int, path.read_bytes().split())
            return
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, IndexError):
                if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                    yield int(path.name)

    def has_children(self) -> bool:
        try:
            _waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True

    def mapped_files(self) -> set[str]:
        rows = [line.split(maxsplit=5) for line in _own_proc_lines("maps")]
        names = {fields[5] for fields in rows if len(fields) > 5}
        return {name for name in names if name.startswith("/") and not name.endswith("(deleted)")}

    def path_of(self, descriptor: int) -> str:
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/self/fd/{descriptor}")
        return ""

    def open_descriptors(self) -> set[tuple[str, str]]:
        found = set()
        for link in Path("/proc/self/fd").glob("*"):
            with contextlib.suppress(OSError):
                found.add((link.name, os.readlink(link)))
        return {(number, target) for number, target in found if target not in _STATELESS_DEVICES}

    def scarce_resources(self) -> set[str]:
        found = {f"process {pid}" for pid in self.children()} if self.has_children() else set()
        for number, target in self.open_descriptors():
            details = _own_proc_lines(f"fdinfo/{number}")
            is_locked = any(line.startswith("lock:") for line in details)
            if is_locked or target.startswith(("socket:", "/dev/")):
                found.add(target)
        return found

    def shared_memory(self) -> set[str]:
        mappings = _own_proc_lines("maps")
        return {line for line in mappings if line.split()[1] in ("rw-s", "rwxs")}

    def thread_names(self) -> dict[str, str]:
        names = {}
        for task in Path("/proc/self/task").glob("*"):
            with contextlib.suppress(OSError):
                names[task.name] = os.fsdecode((task / "comm").read_bytes()).strip()
        return names

    def handled_signals(self) -> set[int]:
        mask = int(_status_of(os.getpid()).get("SigCgt", "0"), 16)
        return {bit + 1 for bit in range(64) if mask >> bit & 1}

    def be_killed_first(self) -> None:
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "r+b", 0) as score:
            score.write(b"1000")

    def let_itself_be_read_by(self, ancestor: int) -> bool:
        status = _status_of(os.getpid())
        if status.get("TracerPid") != "0":
            return False
        while (parent := int(status.get("PPid", 0))) != ancestor:
            if not parent:
                return False
            status = _status_of(parent)
        # Yama needs this permission. On a kernel without Yama, the call fails and does no harm.
        _call("prctl", _PR_SET_PTRACER, ancestor, 0, 0, 0)
        return True

    def new_trap(self) -> Trap:
        return linux_trap.LinuxTrap()

    def signal_handlers(self, numbers: Iterable[int]) -> dict[int, int]:
        return linux_trap.signal_handlers(numbers)

    def returncode_of_zombie(self, pid: int) -> int | None:
        with contextlib.suppress(ChildProcessError):
            if end := _waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
        return None

    def remove_at_exit(self, path: str) -> bool:
        libc = _libc()
        libc.strdup.restype = ctypes.c_void_p
        lasting_path = ctypes.c_void_p(libc.strdup(os.fsencode(path)))
        return bool(libc["__cxa_atexit"](libc.unlink, lasting_path, None) == 0)

    def has_timer(self) -> bool:
        return super().has_timer() or bool(_own_proc_lines("timers"))

    def die_with_parent(self) -> None:
        _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)

    def adopt_orphans(self) -> None:
        _call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Linux(Posix):
    own = _LinuxProcess()
    prefers_fork = adopts_orphans = knows_proportional_memory = True
    bytes_per_rss_unit = 1024
    # A real-time signal, since suites use SIGUSR1 and SIGUSR2 themselves.
    _stack_signal = signal.SIGRTMIN + 9

    def insist_on_stacks(self, pid: int) -> None:
        # Native code has blocked the signal, which is pending and arrives once it is unblocked.
        # A thread does the tracing, since its end detaches even from a process that never stopped.
        unblock = threading.Thread(target=_unblock_signals, args=(pid,))
        unblock.start()
        unblock.join()

    def mapped_file_memory(self, pid: int, proportional: bool) -> int:
        # Pss_File came with Linux 5.3.
        name, field = ("smaps_rollup", "Pss_File") if proportional else ("status", "RssFile")
        return int(_status_of(pid, name).get(field, "0").removesuffix("kB")) * 1024

    def is_traced(self, pid: int) -> bool:
        return _status_of(pid).get("TracerPid", "0") != "0"

    def listen_for_traps(self) -> TrapListener:
        return linux_trap.LinuxTrapListener()

    def free_file_range(self, descriptor: int, start: int, end: int) -> None:
        if _call("fallocate", descriptor, _PUNCH_HOLE_KEEP_SIZE, start, end - start):
            super().free_file_range(descriptor, start, end)

    def library_folders(self, environment: Mapping[str, str]) -> list[str]:
        own = filter(None, environment.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        folders = [*own, "/usr/lib", "/usr/lib64", f"/usr/lib/{os.uname().machine}-linux-gnu"]
        with contextlib.suppress(OSError):
            # ldconfig's cache has the whole path of each library that it has found elsewhere.
            known = re.findall(rb"\0(/[^\0]*)/[^\0/]+", Path("/etc/ld.so.cache").read_bytes())
            folders += sorted(map(os.fsdecode, set(known)))
        return list(dict.fromkeys(map(os.path.realpath, folders)))

    def usable_cpus(self, cgroups: Path = Path("/sys/fs/cgroup")) -> int:
        """Returns how many CPUs affinity and the cgroup's quota leave to this process."""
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


def _unblock_signals(pid: int) -> None:
    """Clears the signal mask of a descendant's main thread, if the kernel lets us trace it."""
    if _call("ptrace", _PTRACE_SEIZE, pid, 0, 0):
        return
    _call("ptrace", _PTRACE_INTERRUPT, pid, 0, 0)
    no_signals = ctypes.c_uint64(0)
    for _ in range(50):
        # The call fails until the process has stopped.
        if not _call("ptrace", _PTRACE_SETSIGMASK, pid, 8, ctypes.addressof(no_signals)):
            break
        time.sleep(0.01)
    _call("ptrace", _PTRACE_DETACH, pid, 0, 0)


def _status_of(pid: int, name: str = "status") -> dict[str, str]:
    try:
        lines = os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _own_proc_lines(name: str) -> list[str]:
    try:
        return os.fsdecode(Path("/proc/self", name).read_bytes()).splitlines()
    except OSError:
        return []

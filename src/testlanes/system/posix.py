"""Every call that only POSIX has. Elsewhere each does the portable thing, or nothing."""

import contextlib
import errno
import faulthandler
import os
import select
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from testlanes.system.linux import LINUX, children, die_with_parent

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl
    import resource
    import termios

POSIX = sys.platform != "win32"
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]
SIGPIPE = 13
# A real-time signal where there are any, since suites use SIGUSR1 and SIGUSR2 themselves.
STACK_SIGNAL: int = getattr(signal, "SIGRTMIN", 0) + 9 if LINUX else getattr(signal, "SIGUSR2", 0)

# What fork and its kin raise at a limit on processes or memory, which other processes may lift.
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM)
_SHORTAGE_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 3, 4)

_Started = TypeVar("_Started")


def outlasting_shortage(start_process: Callable[[], _Started]) -> _Started:
    """Try for ten seconds, while the system has no room for another process."""
    for pause in _SHORTAGE_PAUSES:
        try:
            return start_process()
        except OSError as error:
            if error.errno not in _SHORTAGES:
                raise
        time.sleep(pause)
    return start_process()


def fork() -> int:
    if sys.platform == "win32":
        raise OSError("this platform cannot fork")
    with warnings.catch_warnings():
        # Python 3.12 warns of any other thread. The template has looked at its own.
        warnings.simplefilter("ignore", DeprecationWarning)
        return outlasting_shortage(os.fork)


def fork_test_process() -> int:
    """The child dies with this process, and is alone in a process group that it does not lead.

    Alone, its `killpg(0, ...)` reaches nothing of ours. A leader could not call `setsid`.
    """
    if sys.platform == "win32":
        raise OSError("this platform cannot fork")
    home = os.getpgrp()
    os.setpgid(0, 0)
    pid = None
    try:
        pid = fork()
    finally:
        if pid != 0:
            # The group is gone if the template is.
            with contextlib.suppress(PermissionError):
                os.setpgid(0, home)
    if pid == 0:
        die_with_parent()
    return pid


def readable(descriptors: list[int], seconds: float | None) -> list[int]:
    seconds = seconds and max(seconds, 0)
    if sys.platform == "win32":
        return select.select(descriptors, [], [], seconds)[0]
    # Unlike select, poll takes descriptors above 1023.
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(seconds and seconds * 1000)]


class ChildWatch:
    """Waits for a child of this process to end."""

    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        if sys.platform == "win32":
            raise OSError("this platform has no SIGCHLD")
        os.set_blocking(self._write, False)
        self._handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)

    def wait(self, seconds: float) -> bool:
        return self._read in self._select([], seconds)

    def wait_beside(self, sock: socket.socket) -> tuple[bool, bool]:
        """Whether a child has ended, and whether the socket is readable. One of them is true."""
        ready = self._select([sock.fileno()], None)
        return self._read in ready, sock.fileno() in ready

    def _select(self, others: list[int], seconds: float | None) -> list[int]:
        ready = readable([self._read, *others], seconds)
        if self._read in ready:
            os.read(self._read, 4096)
        return ready

    def close(self) -> None:
        if sys.platform != "win32":
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, self._handler)
            os.close(self._read)
            os.close(self._write)


def reap() -> tuple[list[tuple[int, int, int]], bool]:
    """The pid, return code and peak memory of each ended child, and whether any child is left."""
    if sys.platform == "win32":
        raise OSError("this platform cannot wait for any child")
    ended = []
    try:
        while (found := os.wait4(-1, os.WNOHANG))[0]:
            pid, status, usage = found
            peak = usage.ru_maxrss * (1024 if LINUX else 1)
            ended.append((pid, os.waitstatus_to_exitcode(status), peak))
    except ChildProcessError:
        return ended, False
    return ended, True


def kill_children(known: Collection[int] = (), spare: Collection[int] = ()) -> None:
    """Kill this process's children, then the orphans that fall to it, until none is left.

    Only unreaped children are signalled, and nothing else can hold their pids.
    """
    if sys.platform == "win32":
        return
    if os.getpgrp() != os.getpid():
        # The group that `fork_test_process` made.
        with contextlib.suppress(OSError):
            os.killpg(os.getpid(), signal.SIGKILL)
    victims = {*known, *children()}.difference(spare)
    while victims:
        for pid in victims:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        for pid in victims:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        victims = set(children()).difference(spare)


def kill_group(leader: int) -> None:
    """Kill the process group of a child that has not been reaped."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


class Bell:
    """Wakes another process at once. Without named pipes, that one looks every few milliseconds."""

    def __init__(self, path: str, create: bool = False) -> None:
        # Bound now, because tests replace these in their module.
        self._read, self._write = os.read, os.write
        if sys.platform == "win32":
            self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT)
        else:
            if create:
                os.mkfifo(path)
            # Open at both ends, so that it never waits for a peer, nor sees an end.
            self._descriptor = os.open(path, os.O_RDWR)

    @property
    def descriptors(self) -> list[int]:
        """What becomes readable when it has rung."""
        return [self._descriptor] if POSIX else []

    def ring(self) -> None:
        self._write(self._descriptor, b".")

    def wait(self) -> None:
        """Until one ring, which it uses up."""
        while not self._read(self._descriptor, 1):
            time.sleep(0.005)

    def close(self) -> None:
        os.close(self._descriptor)


def send_with_descriptors(sock: socket.socket, data: bytes, descriptors: Sequence[int]) -> None:
    if sys.platform != "win32" and descriptors:
        data = data[socket.send_fds(sock, [data], descriptors) :]
    if data:
        sock.sendall(data)


def receive_with_descriptors(sock: socket.socket) -> tuple[bytes, list[int]]:
    if sys.platform == "win32":
        return sock.recv(65536), []
    return socket.recv_fds(sock, 65536, 64)[:2]


@contextlib.contextmanager
def dying_on_hangup(sock: socket.socket) -> Iterator[None]:
    """While the peer waits in silence, its death kills this process, even inside native code."""
    if sys.platform == "win32":
        yield
    else:
        flags = fcntl.fcntl(sock, fcntl.F_GETFL)
        fcntl.fcntl(sock, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(sock, fcntl.F_SETFL, flags | os.O_ASYNC)
        try:
            yield
        finally:
            fcntl.fcntl(sock, fcntl.F_SETFL, flags)


def dump_stacks_on_signal(descriptor: int) -> None:
    if sys.platform != "win32":
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)


def dump_stacks_on_sigterm(descriptor: int) -> None:
    """And then die of it, as before."""
    if sys.platform != "win32":
        faulthandler.register(signal.SIGTERM, descriptor, all_threads=True, chain=True)


def restore_signals() -> None:
    if sys.platform != "win32":
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)


def terminal_restorer() -> Callable[[], None]:
    """Puts standard input's terminal, if it is one, back into the mode that it has now."""
    if sys.platform == "win32":
        return lambda: None
    try:
        mode = termios.tcgetattr(0)
    except termios.error:
        return lambda: None

    def restore() -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, mode)

    return restore


def has_had_children() -> bool:
    """Of those that it has waited for, however they were started."""
    if sys.platform == "win32":
        return False
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt > 0


def is_ours(path: os.PathLike[str]) -> bool:
    if sys.platform == "win32":
        # Each user has a temp folder of their own.
        return True
    return os.stat(path).st_uid == os.getuid()


def try_lock(descriptor: int, is_shared: bool = False) -> bool:
    """Take a lock that lasts until every copy of the descriptor is closed."""
    try:
        if sys.platform == "win32":
            # It has no shared locks.
            if not is_shared:
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            kind = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


@contextlib.contextmanager
def holding_lock(path: str) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    try:
        # A file system may have no locks.
        with contextlib.suppress(OSError):
            while not try_lock(descriptor):
                time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)

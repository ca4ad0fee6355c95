"""What templates and keepers need, and only systems that fork have."""

import contextlib
import errno
import os
import select
import signal
import socket
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from testlanes.system import system

# The errors at a limit on processes or memory, which may pass as other processes end.
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM)
_SHORTAGE_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 3, 4)

_Started = TypeVar("_Started")


def retry_on_shortage(start_process: Callable[[], _Started]) -> _Started:
    """Calls `start_process`, and retries for ten seconds while the system has no room for one."""
    for pause in _SHORTAGE_PAUSES:
        try:
            return start_process()
        except OSError as error:
            if error.errno not in _SHORTAGES:
                raise
        time.sleep(pause)
    return start_process()


def fork() -> int:
    with warnings.catch_warnings():
        # Python 3.12 warns of a fork with other threads. The template has checked its threads.
        warnings.simplefilter("ignore", DeprecationWarning)
        return retry_on_shortage(os.fork)


def in_each_fork(function: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=function)


def fork_test_process() -> int:
    """Forks a child that dies with this process, alone in a process group that it does not lead.

    Being alone, its `killpg(0, ...)` reaches nothing of ours. A leader could not call `setsid`.
    """
    original_group = os.getpgrp()
    os.setpgid(0, 0)
    pid = None
    try:
        pid = fork()
    finally:
        if pid != 0:
            # The group is gone if the template is.
            with contextlib.suppress(PermissionError):
                os.setpgid(0, original_group)
    if pid == 0:
        system.own.die_with_parent()
    return pid


def readable(descriptors: list[int], seconds: float | None) -> list[int]:
    milliseconds = None if seconds is None else max(seconds, 0) * 1000
    # Unlike select, poll takes descriptors above 1023.
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(milliseconds)]


class ChildWatch:
    """Waits for a child of this process to end."""

    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        self._handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)

    def wait(self, seconds: float) -> bool:
        return self._read in self._select([], seconds)

    def wait_beside(self, sock: socket.socket) -> tuple[bool, bool]:
        """Waits until a child has ended or the socket is readable. Returns whether each is so."""
        ready = self._select([sock.fileno()], None)
        return self._read in ready, sock.fileno() in ready

    def _select(self, others: list[int], seconds: float | None) -> list[int]:
        ready = readable([self._read, *others], seconds)
        if self._read in ready:
            os.read(self._read, 4096)
        return ready

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._handler)
        os.close(self._read)
        os.close(self._write)


def reap() -> tuple[list[tuple[int, int, int]], bool]:
    """Returns each ended child's pid, return code and peak memory; and whether any is left."""
    ended = []
    try:
        while (found := os.wait4(-1, os.WNOHANG))[0]:
            pid, status, usage = found
            peak = usage.ru_maxrss * system.bytes_per_rss_unit
            ended.append((pid, os.waitstatus_to_exitcode(status), peak))
    except ChildProcessError:
        return ended, False
    return ended, True


def kill_children(known: Collection[int] = (), spare: Collection[int] = ()) -> None:
    """Kills this process's children, then the orphans that it adopts, until none is left.

    Only unreaped children are signalled, and nothing else can hold their pids.
    """
    if os.getpgrp() != os.getpid():
        # Kills the group that `fork_test_process` made, which has our pid as its id.
        kill_group(os.getpid())
    victims = {*known, *system.own.children()}.difference(spare)
    while victims:
        for pid in victims:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
            kill_group(pid)
        for pid in victims:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
        victims = set(system.own.children()).difference(spare)


def kill_group(leader: int) -> None:
    """Kills a process group. The leader must not have been reaped, or its pid may be another's."""
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def send_with_descriptors(sock: socket.socket, data: bytes, descriptors: Sequence[int]) -> None:
    if descriptors:
        data = data[socket.send_fds(sock, [data], descriptors) :]
    if data:
        sock.sendall(data)


def receive_with_descriptors(sock: socket.socket) -> tuple[bytes, list[int]]:
    return socket.recv_fds(sock, 65536, 64)[:2]


@contextlib.contextmanager
def dying_on_hangup(sock: socket.socket) -> Iterator[None]:
    """Has the peer's death kill this process, even in native code. The peer must send nothing."""
    # Imported late, so that Windows can still import this module.
    import fcntl

    flags = fcntl.fcntl(sock, fcntl.F_GETFL)
    fcntl.fcntl(sock, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sock, fcntl.F_SETFL, flags | os.O_ASYNC)
    try:
        yield
    finally:
        fcntl.fcntl(sock, fcntl.F_SETFL, flags)


def restore_signals() -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)

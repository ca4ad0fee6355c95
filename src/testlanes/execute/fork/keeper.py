"""A keeper is the parent of one test process at a time, and adopts all its orphans.

So whatever lives below a keeper belongs to one file, and dies if the runner does.
"""

import contextlib
import importlib
import os

from testlanes.child.protocol import Channel
from testlanes.system import forks, system


def keep(channel: Channel) -> str:
    """Forks a child for each request. Returns only in a child, with the request's folder."""
    system.own.adopt_orphans()
    watch = forks.ChildWatch()
    running: list[int] = []
    # Device locks, held here so that they outlast a killed runner until its tests are gone.
    locks: list[int] = []
    with contextlib.suppress(EOFError, OSError):
        channel.send(keeper=os.getpid())
        while True:
            child_ended, has_mail = watch.wait_beside(channel.socket)
            if child_ended:
                _report_exits(channel, running, locks)
            if not has_mail:
                continue
            for message in channel.receive():
                if "unlock" in message:
                    # What is left is a server that serves the whole run.
                    _close_all(locks)
                    channel.send(unlocked=True)
                    continue
                if "call" in message:
                    _call(*message["call"])
                    channel.send(called=True)
                    continue
                locks += channel.take_descriptors()
                try:
                    pid = forks.fork_test_process()
                except OSError as error:
                    _close_all(locks)
                    channel.send(cannot_fork=error.errno)
                    continue
                if pid:
                    running.append(pid)
                    channel.send(pid=pid)
                    continue
                watch.close()
                channel.close()
                _close_all(locks)
                return str(message["folder"])
    forks.kill_children(known=running)
    os._exit(0)


def _call(module: str, *arguments: str) -> None:
    """Reads stacks that only an ancestor may read. The keeper then gets no further process."""
    with contextlib.suppress(Exception):
        importlib.import_module(module).read_into(*arguments)


def _report_exits(channel: Channel, running: list[int], locks: list[int]) -> None:
    ended, any_left = forks.reap()
    news: dict[str, object] = {}
    for pid, returncode, peak_memory in ended:
        if pid in running:
            running.remove(pid)
            news.update(returncode=returncode, peak_memory=peak_memory)
    if ended and not any_left:
        _close_all(locks)
        news.update(empty=True)
    if news:
        channel.send(**news)


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())

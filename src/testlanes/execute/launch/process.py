"""A running test process with its descendants, behind one interface for every launcher."""

import contextlib
import os
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import psutil

from testlanes import variables
from testlanes.child.protocol import Channel, Request
from testlanes.model.results import Fault
from testlanes.system import Bell, forks, system

_BELL_CHECKED_EVERY = 0.01
_UNLOCKS_WITHIN = 5
_CALLS_END_WITHIN = 600


class Process(ABC):
    pid: int
    launcher: Literal["fork", "spawn"] = "spawn"
    returncode: int | None = None
    # The peak of the process alone, by the system's count; and the sampled peak of its tree.
    peak_memory = peak_of_tree = 0
    # Sampled peaks too: of the files that it maps, and of what it needs of the memory budget.
    peak_of_mapped_files = peak_needed = 0
    killed_for: Fault | None = None
    lost_its_keeper = False
    # The servers among its descendants, which may outlive it.
    spared: Sequence[psutil.Process] = ()

    @abstractmethod
    def wait(self, seconds: float, bell: Bell | None = None) -> bool:
        """Returns whether the process itself has ended. Returns early if the bell has rung."""

    @abstractmethod
    def wait_for_tree(self, seconds: float) -> bool:
        """Returns whether the process and all its descendants have ended."""

    @abstractmethod
    def _members(self) -> list[psutil.Process]: ...

    @abstractmethod
    def release(self) -> None: ...

    def call_in_keeper(self, words: Sequence[str], limit: float, kills: bool) -> None:  # noqa: B027
        """Has any keeper call a module's `read_into`. With `kills`, one that is late is killed."""

    def tree(self) -> list[psutil.Process]:
        """Returns the process and its live descendants, as handles that are safe from pid reuse."""
        others = {it for server in self.spared for it in (server, *_descendants(server))}
        return _alive([member for member in self._members() if member not in others])

    def spare(self, is_server: Callable[[int, str], bool]) -> None:
        """Takes each server, known by its pid and command, out of the tree with its descendants."""
        self.spared = ()
        others = [member for member in self.tree() if member.pid != self.pid]
        self.spared = [member for member in others if is_server(member.pid, command_of(member))]

    def memory(self) -> int:
        """Returns the bytes that the process itself has now."""
        try:
            return int(psutil.Process(self.pid).memory_info().rss)
        except psutil.Error:
            return 0

    def tree_memory(self, exact: bool = False) -> int:
        """Returns the bytes that it and its descendants use, without the files that they map."""
        return self._memory_of(self.tree(), exact)

    def proportional_memory(self) -> int:
        """Returns the tree's memory, exactly if it has several processes: forks share pages."""
        tree = self.tree()
        return self._memory_of(tree, exact=len(tree) > 1)

    def _memory_of(self, members: Sequence[psutil.Process], exact: bool) -> int:
        exact = exact and system.knows_proportional_memory
        total = 0
        for member in members:
            with contextlib.suppress(psutil.Error):
                # Mappings are read before and after, since one that comes or goes must not count.
                mapped = system.mapped_file_memory(member.pid, exact)
                usage = member.memory_full_info() if exact else member.memory_info()
                mapped = max(mapped, system.mapped_file_memory(member.pid, exact))
                total += max(getattr(usage, "pss", usage.rss) - mapped, 0)
                self.peak_of_mapped_files = max(self.peak_of_mapped_files, mapped)
        return total

    def kill_for(self, fault: Fault) -> None:
        """Kills the tree at once, from any thread. The watchdog then reports `fault`."""
        tree = self.tree()
        if self.returncode is None:
            self.killed_for = fault
            for member in tree:
                with contextlib.suppress(psutil.Error):
                    member.kill()


class KeptProcess(Process):
    """The child of a keeper, which reports its exit and the end of its last descendant."""

    def __init__(self, keeper: "Keeper", folder: str, give_back: Callable[[], None]) -> None:
        self._keeper = keeper
        self._folder = folder
        self._give_back = give_back
        self._is_empty = self._is_unlocked = self._has_answered = self._was_called = False
        self.pid = 0

    def wait_for_start(self, seconds: float) -> bool:
        return self._listen(seconds, lambda: bool(self.pid) or self.lost_its_keeper)

    def wait(self, seconds: float, bell: Bell | None = None) -> bool:
        if bell and self.returncode is None:
            forks.readable([self._keeper.channel.socket.fileno(), *bell.descriptors], seconds)
            seconds = 0
        return self._listen(seconds, lambda: self.returncode is not None)

    def wait_for_tree(self, seconds: float) -> bool:
        if self.spared:
            return self.wait(seconds) and _wait_until(seconds, lambda: not self.tree())
        if not self._listen(seconds, lambda: self._is_empty or self.lost_its_keeper):
            return False
        return not self._orphans_escape or _wait_until(seconds, lambda: not self.tree())

    def call_in_keeper(self, words: Sequence[str], limit: float, kills: bool) -> None:
        self._was_called, self._has_answered = True, False
        with contextlib.suppress(OSError, psutil.Error):
            self._keeper.channel.send(call=words)
            has_answered = self._listen(limit or _CALLS_END_WITHIN, lambda: self._has_answered)
            if kills and not has_answered:
                self._keeper.process.kill()

    def _members(self) -> list[psutil.Process]:
        found = _descendants(self._keeper.process)
        return found + _found_by_variable(self._folder) if self._orphans_escape else found

    def release(self) -> None:
        if self.spared:
            # The keeper stays with the servers, and must not keep the next file off the devices.
            with contextlib.suppress(OSError):
                self._keeper.channel.send(unlock=True)
                self._listen(_UNLOCKS_WITHIN, lambda: self._is_unlocked)
        elif self._is_empty and not (self.lost_its_keeper or self._was_called):
            self._give_back()
        else:
            self._keeper.channel.close()

    @property
    def _orphans_escape(self) -> bool:
        return self.lost_its_keeper or not system.adopts_orphans

    def _listen(self, seconds: float, is_done: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + seconds
        while not is_done():
            if not self._keeper.channel.has_mail(deadline - time.monotonic()):
                return False
            try:
                messages = self._keeper.channel.receive()
            except EOFError:
                # The kernel kills the child with its keeper.
                self.lost_its_keeper = self.returncode is None or not self._is_empty
                if self.returncode is None:
                    self.returncode = -9
                return True
            for message in messages:
                raise_if_fork_failed(message)
                self.pid = message.get("pid", self.pid)
                self.returncode = message.get("returncode", self.returncode)
                self.peak_memory = message.get("peak_memory", self.peak_memory)
                self._is_empty = message.get("empty", self._is_empty)
                self._has_answered = message.get("called", self._has_answered)
                self._is_unlocked = message.get("unlocked", self._is_unlocked)
        return True


class Keeper:
    def __init__(self, channel: Channel, pid: int) -> None:
        self.channel = channel
        self.process = psutil.Process(pid)


def raise_if_fork_failed(message: dict[str, Any]) -> None:
    if (number := message.get("cannot_fork")) is not None:
        raise OSError(number, os.strerror(number))


class DirectProcess(Process):
    """The runner's own child, for a debugger, or without fork."""

    def __init__(self, request: Request, command: list[str], cwd: str, env: dict[str, str]) -> None:
        self._folder = request.folder
        self._tree = system.start(command, cwd, env, None if request.on_terminal else request.log)
        self.pid = self._tree.popen.pid
        self._handles = _processes([self.pid])

    def wait(self, seconds: float, bell: Bell | None = None) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.returncode = self._tree.popen.wait(_BELL_CHECKED_EVERY if bell else seconds)
        # The peak is read while the process runs too, since Wine 8 forgets it at the exit.
        self.peak_memory = max(self.peak_memory, self._tree.peak_memory())
        return self.returncode is not None

    def wait_for_tree(self, seconds: float) -> bool:
        return self.wait(seconds) and _wait_until(seconds, lambda: not self.tree())

    def _members(self) -> list[psutil.Process]:
        if (pids := self._tree.members()) is None:
            below = [member for handle in self._handles for member in _descendants(handle)]
            return [*self._handles, *below, *_found_by_variable(self._folder)]
        return [member for member in _processes(pids) if not _is_console_host(member)]

    def release(self) -> None:
        if not self.spared:
            self._tree.close()


def command_of(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error, OSError):
        return " ".join(process.cmdline())
    return ""


def _processes(pids: Collection[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def _is_console_host(process: psutil.Process) -> bool:
    """Returns whether this is Windows' conhost, which ends with the console's last process."""
    # `name()` would fail under Wine 8.
    with contextlib.suppress(psutil.Error, OSError):
        return any(word.lower().endswith("\\conhost.exe") for word in process.cmdline()[:1])
    return False


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


def _found_by_variable(folder: str) -> list[psutil.Process]:
    """Returns the processes whose environment names this process folder, orphans included."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).environ().get(variables.PROCESS) == folder:
                found.append(process)
    return found


def _alive(processes: list[psutil.Process]) -> list[psutil.Process]:
    alive = []
    for process in dict.fromkeys(processes):
        with contextlib.suppress(psutil.Error):
            # A process whose main thread alone has ended shows as a zombie.
            is_dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            if process.is_running() and not is_dead:
                alive.append(process)
    return alive


def _wait_until(seconds: float, is_done: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True

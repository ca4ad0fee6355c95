"""All that the rest of the program may ask of an operating system."""

import contextlib
import io
import os
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from testlanes.system.shells import Shell

SIGPIPE = 13
# A flag for `os.open`, which on Windows would otherwise translate line endings.
BINARY: int = getattr(os, "O_BINARY", 0)

Feature = Literal["fork", "memory-limit", "wrapper", "signal-timeouts", "changed", "native-stacks"]


class Tree:
    """A child of ours, and whatever the system ties to it."""

    def __init__(self, popen: "subprocess.Popen[bytes]") -> None:
        self.popen = popen

    def members(self) -> list[int] | None:
        """Returns the pids of all descendants, orphans too, if the system keeps track of them."""
        return None

    def peak_memory(self) -> int:
        """Returns the peak of the child itself in bytes, or 0 if that is not known."""
        return 0

    def kill(self) -> None:
        self.popen.kill()

    def close(self) -> None:
        self.popen.poll()


class Bell(ABC):
    """Wakes another process."""

    # The descriptors that become readable when the bell has rung.
    descriptors: Sequence[int] = ()

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # Bound now, because tests replace these in their module.
        self._read, self._write = os.read, os.write

    def ring(self) -> None:
        self._write(self._descriptor, b".")

    @abstractmethod
    def wait(self) -> None:
        """Waits for one ring, and uses it up."""

    def close(self) -> None:
        os.close(self._descriptor)


class Trap(ABC):
    """Holds its own process at a signal, before that signal's handler, for the runner to read."""

    @abstractmethod
    def connect(self, address: str, label: str) -> bool:
        """Gives a `TrapListener` a line to this process. A fork is held only once it has one."""

    @abstractmethod
    def set_before_handler(self, number: int, is_fatal: bool) -> None:
        """Puts the trap before the signal's current handler. `is_fatal` says that it will kill."""


class Catch(NamedTuple):
    """A thread that waits in a trap, with its signal."""

    number: int
    is_fatal: bool


class TrapLine(ABC):
    """The runner's end of a trap. What makes `descriptor` readable also stops the process."""

    descriptor: int
    pid: int
    label: str

    @abstractmethod
    def catches(self) -> list[Catch]:
        """Returns the new catches. Raises `EOFError` once the process has closed its end."""

    @abstractmethod
    def let_pass(self, threads: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Closes the line, which lets every thread pass, now and later."""


class TrapListener:
    """Accepts the lines of the traps in one tree of processes. This base class accepts none."""

    address = ""

    def new_lines(self) -> list[TrapLine]:
        return []

    def close(self) -> None:
        """Stops listening. A trap whose line was not accepted then holds nothing."""


class OwnProcess:
    """What a process can find out and change about itself. By default, each answer is empty."""

    def children(self) -> Iterator[int]:
        return iter(())

    def has_children(self) -> bool:
        return False

    def count_children(self) -> None:
        """Starts to count children, for `has_had_children`."""

    def has_had_children(self) -> bool:
        """Whether the process has waited for any child, however that was started."""
        return False

    def mapped_files(self) -> set[str]:
        """Returns the native libraries that are loaded, and any other file that is mapped."""
        return set()

    def path_of(self, descriptor: int) -> str:
        return ""

    def open_descriptors(self) -> set[tuple[str, str]]:
        """Returns the number and target of each descriptor whose state a fork would share."""
        return set()

    def scarce_resources(self) -> set[str]:
        """Returns the process's sockets, devices, locks and children."""
        return set()

    def shared_memory(self) -> set[str]:
        """Returns the mappings that a fork would share, and could write to."""
        return set()

    def thread_names(self) -> dict[str, str]:
        """Returns each thread's name by its id, native threads included."""
        return {}

    def handled_signals(self) -> set[int]:
        """Returns the signals that have a handler, whether Python or native code installed it."""
        return set()

    def has_timer(self) -> bool:
        return False

    def die_with_parent(self) -> None:
        """Has the kernel kill this process when its parent dies."""

    def adopt_orphans(self) -> None:
        """Becomes the parent of any descendant whose own parent dies."""

    def be_killed_first(self) -> None:
        """Asks the kernel to kill this process and its descendants first when memory runs out."""

    def let_itself_be_read_by(self, ancestor: int) -> bool:
        """Lets an ancestor and its descendants trace us. False for no ancestor, or a debugger."""
        return False

    def new_trap(self) -> Trap | None:
        return None

    def signal_handlers(self, numbers: Iterable[int]) -> dict[int, int]:
        """Returns the address of each signal's native handler. 0 is the default action."""
        return {}

    def returncode_of_zombie(self, pid: int) -> int | None:
        """Returns the code of a child that has ended but is not reaped, and leaves it unreaped."""
        return None

    def remove_at_exit(self, path: str) -> bool:
        """Has the file removed at exit, after Python's shutdown and later libraries' handlers."""
        return False


class System(ABC):
    own = OwnProcess()
    # The shell in which users paste our commands.
    shell: Shell
    stop_signals: Sequence[int]
    # What the system cannot do, or not in full, as a sentence for the user who asks for it.
    lacks: Mapping[Feature, str] = {}
    # Whether `--start auto` forks.
    prefers_fork = False
    adopts_orphans = False
    knows_proportional_memory = False
    # The unit of `ru_maxrss`.
    bytes_per_rss_unit = 1

    @abstractmethod
    def start(
        self,
        command: Sequence[str],
        cwd: str | None,
        env: Mapping[str, str] | None,
        log: str | None,
    ) -> Tree:
        """Starts a process that appends to `log` and gets no Ctrl-C; with None, on our terminal."""

    @abstractmethod
    def open_log(self, path: str) -> int:
        """Opens a file so that every write goes to its end, even after another process cuts it."""

    @abstractmethod
    def install_request_handlers(self, stacks: int) -> None:
        """Prepares a test process for the three requests below. Stacks go to that descriptor."""

    @abstractmethod
    def ask_for_stacks(self, pid: int) -> None: ...

    def insist_on_stacks(self, pid: int) -> None:  # noqa: B027
        """Forces a process that native code keeps from answering. This may kill it."""

    @abstractmethod
    def interrupt(self, pid: int) -> None:
        """Interrupts the process, as Ctrl-C would."""

    def mapped_file_memory(self, pid: int, proportional: bool) -> int:
        """Returns how much of a process's resident memory is files, which the kernel can drop."""
        return 0

    def is_traced(self, pid: int) -> bool:
        return False

    def listen_for_traps(self) -> TrapListener:
        return TrapListener()

    def dump_stacks_when_terminated(self, descriptor: int) -> None:  # noqa: B027
        """Has SIGTERM write the stacks to the descriptor, before it kills as usual."""

    @abstractmethod
    def cause_of_death(self, returncode: int) -> str | None:
        """Returns the name of the signal or status, or None if the process chose its exit code."""

    def explain(self, returncode: int) -> str:
        """Returns what a user should also know about this return code, or ""."""
        return ""

    @abstractmethod
    def bell(self, path: str, create: bool = False) -> Bell: ...

    @abstractmethod
    def try_lock(self, descriptor: int, is_shared: bool = False) -> bool:
        """Tries to take a lock, which lasts until every copy of the descriptor is closed."""

    @contextlib.contextmanager
    def holding_lock(self, path: str) -> Iterator[None]:
        with open(path, "a+b") as file:
            # A file system may have no locks.
            with contextlib.suppress(OSError):
                while not self.try_lock(file.fileno()):
                    time.sleep(0.01)
            yield

    def is_abandoned(self, lock: Path) -> bool:
        """Whether nobody holds the lock. Closes it again, so that its folder can be deleted."""
        with contextlib.suppress(OSError), open(lock, "a+b") as file:
            return self.try_lock(file.fileno())
        return False

    def free_file_range(self, descriptor: int, start: int, end: int) -> None:
        """Gives back the disk space of a range, while another process goes on appending."""
        os.ftruncate(descriptor, start)

    def replace_file(self, draft: Path, path: Path) -> None:
        draft.replace(path)

    @abstractmethod
    def link_folder(self, link: Path, folder: Path) -> None:
        """Makes a link to the folder, in place of any earlier link."""

    @abstractmethod
    def is_ours(self, path: Path) -> bool: ...

    def terminal_restorer(self) -> Callable[[], None]:
        """Returns a function that restores the present mode of stdin's terminal, if it is one."""
        return lambda: None

    def library_folders(self, environment: Mapping[str, str]) -> list[str]:
        """Returns the folders in which the loader looks for a library that has no path."""
        return list(filter(None, environment.get("PATH", "").split(os.pathsep)))

    def usable_cpus(self) -> int:
        return os.cpu_count() or 1


class GrowingFile(io.FileIO):
    def read_new(self, size: int = -1) -> bytes:
        """Returns what the file has gained since the last call."""
        # Wine 8's C runtime remembers an end of file until the next seek.
        self.seek(0, io.SEEK_CUR)
        return self.read(size) or b""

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
# For `os.open`, which on Windows would otherwise translate line endings.
BINARY: int = getattr(os, "O_BINARY", 0)

Feature = Literal["fork", "memory-limit", "wrapper", "signal-timeouts", "changed", "native-stacks"]


class Tree:
    """A child of ours, and whatever the system ties to it."""

    def __init__(self, popen: "subprocess.Popen[bytes]") -> None:
        self.popen = popen

    def members(self) -> list[int] | None:
        """The pids of all that it has started, orphans too, if the system keeps that account."""
        return None

    def peak_memory(self) -> int:
        """That of the child itself. 0 is not known."""
        return 0

    def kill(self) -> None:
        self.popen.kill()

    def close(self) -> None:
        self.popen.poll()


class Bell(ABC):
    """Wakes another process."""

    # What becomes readable when it has rung.
    descriptors: Sequence[int] = ()

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        # Bound now, because tests replace these in their module.
        self._read, self._write = os.read, os.write

    def ring(self) -> None:
        self._write(self._descriptor, b".")

    @abstractmethod
    def wait(self) -> None:
        """Until one ring, which it uses up."""

    def close(self) -> None:
        os.close(self._descriptor)


class Trap(ABC):
    """Holds its own process at a signal, before that signal's handler, for the runner to read."""

    @abstractmethod
    def connect(self, address: str, label: str) -> bool:
        """Give a `TrapListener` a line to this process. A fork is held only once it has its own."""

    @abstractmethod
    def set_before_handler(self, number: int, is_fatal: bool) -> None:
        """It goes with the handler that the signal has now. A fatal one is sure to kill."""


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
        """Those that are new. Raises `EOFError` once the process has closed its end."""

    @abstractmethod
    def let_pass(self, threads: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Every thread passes, now and later."""


class TrapListener:
    """Takes the lines of the traps in one tree of processes. This one has no address."""

    address = ""

    def new_lines(self) -> list[TrapLine]:
        return []

    def close(self) -> None:
        """The traps whose lines were not taken hold nothing."""


class OwnProcess:
    """What a process can find out about itself. Each answer is empty where it cannot."""

    def children(self) -> Iterator[int]:
        return iter(())

    def has_children(self) -> bool:
        return False

    def count_children(self) -> None:
        """From now on, for `has_had_children`."""

    def has_had_children(self) -> bool:
        """Of those that it has waited for, however they were started."""
        return False

    def mapped_files(self) -> set[str]:
        """The native libraries that it has loaded, and whatever else it has mapped."""
        return set()

    def path_of(self, descriptor: int) -> str:
        return ""

    def open_descriptors(self) -> set[tuple[str, str]]:
        """The number and target of each descriptor whose state a fork would share."""
        return set()

    def scarce_resources(self) -> set[str]:
        """The sockets, devices, locks and children that it has."""
        return set()

    def shared_memory(self) -> set[str]:
        """The mappings that a fork would share, and could write to."""
        return set()

    def thread_names(self) -> dict[str, str]:
        """Each thread's name by its id, native ones included."""
        return {}

    def handled_signals(self) -> set[int]:
        """Those with a handler, whether Python or native code installed it."""
        return set()

    def has_timer(self) -> bool:
        return False

    def die_with_parent(self) -> None:
        """For a fork."""

    def adopt_orphans(self) -> None:
        """Become the parent of any descendant whose own parent dies."""

    def be_killed_first(self) -> None:
        """With its descendants, when memory runs out."""

    def let_itself_be_read_by(self, ancestor: int) -> bool:
        """And by that one's descendants. False if it is no ancestor, or a debugger is here."""
        return False

    def new_trap(self) -> Trap | None:
        return None

    def signal_handlers(self, numbers: Iterable[int]) -> dict[int, int]:
        """The address of each one's native handler. 0 is the default action."""
        return {}

    def returncode_of_zombie(self, pid: int) -> int | None:
        """For a child that has ended, and that nobody has waited for. It stays so."""
        return None

    def remove_at_exit(self, path: str) -> bool:
        """After Python's shutdown, and the exit handlers of libraries that load from now on."""
        return False


class System(ABC):
    own = OwnProcess()
    # That in which users paste our commands.
    shell: Shell
    stop_signals: Sequence[int]
    # What it cannot do, or not in full, as a sentence for the user who asks for it.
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
        """With a log, it appends there and Ctrl-C passes it by. Without, it has our terminal."""

    @abstractmethod
    def open_log(self, path: str) -> int:
        """Every write goes to the file's end, even after another process has cut it."""

    @abstractmethod
    def answer_the_runner(self, stacks: int) -> None:
        """In a test process: get ready for the three requests below."""

    @abstractmethod
    def ask_for_stacks(self, pid: int) -> None: ...

    def insist_on_stacks(self, pid: int) -> None:  # noqa: B027
        """For one that native code keeps from answering. It may not survive this."""

    @abstractmethod
    def interrupt(self, pid: int) -> None:
        """As Ctrl-C would."""

    def mapped_file_memory(self, pid: int, proportional: bool) -> int:
        """Returns how much of a process's resident memory is files, which the kernel can drop."""
        return 0

    def is_traced(self, pid: int) -> bool:
        return False

    def listen_for_traps(self) -> TrapListener:
        return TrapListener()

    def dump_stacks_when_terminated(self, descriptor: int) -> None:  # noqa: B027
        """And then die, as before."""

    @abstractmethod
    def cause_of_death(self, returncode: int) -> str | None:
        """The name of the signal or the status, unless the process chose its exit code."""

    def explain(self, returncode: int) -> str:
        """What the name or the code does not say."""
        return ""

    @abstractmethod
    def bell(self, path: str, create: bool = False) -> Bell: ...

    @abstractmethod
    def try_lock(self, descriptor: int, is_shared: bool = False) -> bool:
        """Take a lock that lasts until every copy of the descriptor is closed."""

    @contextlib.contextmanager
    def holding_lock(self, path: str) -> Iterator[None]:
        with open(path, "a+b") as file:
            # A file system may have no locks.
            with contextlib.suppress(OSError):
                while not self.try_lock(file.fileno()):
                    time.sleep(0.01)
            yield

    def is_abandoned(self, lock: Path) -> bool:
        """The file is closed again, so that its folder can be deleted."""
        with contextlib.suppress(OSError), open(lock, "a+b") as file:
            return self.try_lock(file.fileno())
        return False

    def free_file_range(self, descriptor: int, start: int, end: int) -> None:
        """Give back the disk space of a range, while another process goes on appending."""
        os.ftruncate(descriptor, start)

    def replace_file(self, draft: Path, path: Path) -> None:
        draft.replace(path)

    @abstractmethod
    def link_folder(self, link: Path, folder: Path) -> None:
        """It replaces an earlier link."""

    @abstractmethod
    def is_ours(self, path: Path) -> bool: ...

    def terminal_restorer(self) -> Callable[[], None]:
        """Puts standard input's terminal, if it is one, back into the mode that it has now."""
        return lambda: None

    def library_folders(self, environment: Mapping[str, str]) -> list[str]:
        """Those in which the loader looks for a library that is asked for by its name alone."""
        return list(filter(None, environment.get("PATH", "").split(os.pathsep)))

    def usable_cpus(self) -> int:
        return os.cpu_count() or 1


class GrowingFile(io.FileIO):
    def news(self, size: int = -1) -> bytes:
        """What it has gained since the last call."""
        # Wine 8's C runtime remembers an end of file until the next seek.
        self.seek(0, io.SEEK_CUR)
        return self.read(size) or b""

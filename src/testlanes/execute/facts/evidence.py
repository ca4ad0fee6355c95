"""The files that a process writes: kept small while it runs, and read when it has ended."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from testlanes.child.protocol import (
    CAPTURES,
    JOURNAL,
    KEPT_BYTES,
    KEPT_CHARACTERS,
    READ_STACKS,
    STACKS,
    TERMINATED,
    Request,
    head_and_tail,
)
from testlanes.execute.facts.journal import Journal
from testlanes.model.results import Fault
from testlanes.system import system
from testlanes.system.interface import GrowingFile

_STREAMED_PER_TICK = 2**18
_BLOCK = 2**16
# pytest's header, and its account of failures, which the journal has too.
_ALSO_IN_THE_JOURNAL = re.compile(
    r"^=+ test session starts =+\n(?:.*\n){0,50}?.*collected \d+ items?.*\n+(?:\S+ [.sxXFE]*\Z)?"
    r"|^=+ (?:FAILURES|ERRORS|short test summary info) =+\n(?:(?!=+ .* =+$).*\n)*",
    re.MULTILINE,
)
_FRAME_OF_THE_RUNNER = re.compile(
    r'^  File "(?:.*[/\\](?:_pytest|pluggy|testlanes)[/\\].*|<string>|<frozen importlib.*>)", .*\n',
    re.MULTILINE,
)


@dataclass(frozen=True)
class StuckRanks:
    """Some ranks wait for others in vain. `fault` holds once that has lasted `graces` * `grace`."""

    fault: Fault
    graces: float = 1


class Evidence:
    """The files of one process. `features/ranks` has a subclass for a wrapper and its ranks."""

    def __init__(self, request: Request, journal: Journal, is_new: bool = True) -> None:
        self.journal = journal
        self.log = request.log
        self.folder = request.folder
        self._captures = {name: os.path.join(request.folder, name) for name in CAPTURES}
        self._streamed = 0
        # The process is dying, so what the journal gains from now on does not count.
        self.is_sealed = False
        # Why the log, which is on another disk than the journal, lacks something.
        self.log_error: OSError | None = None
        journal_path = os.path.join(request.folder, JOURNAL)
        if is_new:
            for path in (self.log, journal_path):
                open(path, "wb").close()
        self._journal_file = GrowingFile(journal_path)

    @property
    def can_dump_stacks(self) -> bool:
        """Whether the process has installed its handler, at which it makes the stacks file."""
        return os.path.exists(os.path.join(self.folder, STACKS))

    @property
    def rank_logs(self) -> tuple[str, ...]:
        return ()

    @property
    def parts(self) -> list["Evidence"]:
        """The evidence of each process that runs pytest."""
        return [self]

    def add_to_log(self, text: str) -> None:
        with self._writing_logs(), open(self.log, "ab") as log:
            log.write(f"\n{text}\n".encode(errors="backslashreplace"))

    def add_stacks(self, text: str, replaces: bool) -> None:
        """Stores stacks to show after those that faulthandler is about to write, or instead."""
        # A full disk loses only this text.
        with contextlib.suppress(OSError):
            with open(os.path.join(self.folder, READ_STACKS), "ab") as file:
                file.write(f"{text}\n".encode(errors="replace"))
            if replaces:
                # The process goes on writing to the file that it has open.
                os.remove(os.path.join(self.folder, STACKS))
                open(os.path.join(self.folder, STACKS), "wb").close()

    @contextlib.contextmanager
    def _writing_logs(self) -> Iterator[None]:
        """Keeps an error for later, since a log that cannot be written must not cost results."""
        try:
            yield
        except OSError as error:
            self.log_error = self.log_error or error

    def pytest_pids(self, pid: int) -> list[int]:
        """Returns the pids of the processes that run pytest, given the one that was started."""
        return [pid]

    def stuck_ranks(self, tree: Callable[[], list[psutil.Process]]) -> StuckRanks | None:
        return None

    def final_fault(self, returncode: int | None) -> Fault | None:
        """Returns what cut a wrapper's ranks short, once the wrapper has ended."""
        return None

    def wrappers_fault(self, returncode: int | None) -> Fault | None:
        """Returns what is wrong with a wrapper's end, although pytest has reached its own."""
        return None

    def close(self) -> None:
        self._journal_file.close()

    def begin_unit(self) -> None:
        """Forgets the last unit's journal and stacks, since each unit is judged by itself."""
        self.journal = self.journal.next_unit()
        for name in (STACKS, READ_STACKS):
            open(os.path.join(self.folder, name), "wb").close()

    def move_log(self, path: str) -> None:
        """Moves the log so far to the end of the file at `path`, while the process waits."""
        with self._writing_logs(), open(self.log, "r+b") as log, open(path, "ab") as unit_log:
            shutil.copyfileobj(log, unit_log)
            log.truncate(0)
        self._streamed = 0

    def read_journal(self) -> None:
        while not self.is_sealed and (data := self._journal_file.read_new(2**18)):
            self.journal.feed(data)

    def cap_floods(self) -> None:
        """Frees the disk space in the middle of a log or a capture that has grown too large."""
        for path in (self.log, *self._captures.values()):
            with contextlib.suppress(OSError):
                if (size := os.stat(path).st_size) > 4 * KEPT_BYTES:
                    with open(path, "r+b", buffering=0) as file:
                        end = (size - KEPT_BYTES) // _BLOCK * _BLOCK
                        system.free_file_range(file.fileno(), KEPT_BYTES, end)

    def new_output(self) -> str:
        """Returns the whole lines that the log has gained. Of a flood, only the last are read."""
        with contextlib.suppress(OSError), open(self.log, "rb") as log:
            start = max(self._streamed, log.seek(0, os.SEEK_END) - _STREAMED_PER_TICK)
            skipped = f"[{start - self._streamed:,} bytes cut]\n" if start > self._streamed else ""
            log.seek(start)
            data = log.read(_STREAMED_PER_TICK)
            lines = data[: data.rfind(b"\n") + 1] if len(data) < _BLOCK else data
            self._streamed = start + len(lines)
            return skipped + lines.decode(errors="replace")
        return ""

    def stacks(self, whole: bool = False) -> str:
        text = text_of(os.path.join(self.folder, STACKS))
        # A rank that its launcher has ended writes its stacks to a file of their own.
        text = text or text_of(os.path.join(self.folder, TERMINATED))
        read = text_of(os.path.join(self.folder, READ_STACKS)).strip()
        return "\n\n".join(filter(None, [text if whole else shortened_dump(text), read]))

    def captured(self) -> str:
        """Returns what the running test printed, which pytest had no chance to report."""
        texts = {name: text_of(path) for name, path in self._captures.items()}
        return "\n".join(f"--- Captured {name} ---\n{it}" for name, it in texts.items() if it)

    def log_tail(self) -> str:
        return _ALSO_IN_THE_JOURNAL.sub("", text_of(self.log)).strip()

    def finish_log(self, postscript: str) -> None:
        """Cuts the log to its head and tail, and adds what the process could not write itself."""
        with self._writing_logs(), contextlib.suppress(FileNotFoundError):
            if os.stat(self.log).st_size > 2 * KEPT_BYTES:
                kept = head_and_tail(self.log)
                with open(self.log, "wb") as log:
                    log.write(kept)
        if postscript:
            self.add_to_log(postscript)


def shortened_dump(dump: str) -> str:
    """Returns faulthandler's stacks without pytest's frames and ours."""
    return _dead_thread_first(_FRAME_OF_THE_RUNNER.sub("", dump).strip())


def _dead_thread_first(dump: str) -> str:
    """Moves the thread that died above the newer ones, such as a pool's idle threads."""
    parts = dump.split("\n\n")
    threads = [at for at, part in enumerate(parts) if part.startswith(("Thread ", "Current "))]
    for at in reversed(threads):
        if parts[at].startswith("Current thread"):
            parts.insert(threads[0], parts.pop(at))
            break
    return "\n\n".join(parts)


def text_of(path: str) -> str:
    try:
        text = head_and_tail(path, KEPT_CHARACTERS // 2).decode(errors="replace")
    except FileNotFoundError:
        return ""
    return text.replace(os.linesep, "\n")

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
_SAID_ELSEWHERE = re.compile(
    r"^=+ test session starts =+\n(?:.*\n){0,50}?.*collected \d+ items?.*\n+(?:\S+ [.sxXFE]*\Z)?"
    r"|^=+ (?:FAILURES|ERRORS|short test summary info) =+\n(?:(?!=+ .* =+$).*\n)*",
    re.MULTILINE,
)
_FRAME_OF_THE_RUNNER = re.compile(
    r'^  File "(?:.*[/\\](?:_pytest|pluggy|testlanes)[/\\].*|<string>|<frozen importlib.*>)", .*\n',
    re.MULTILINE,
)


@dataclass(frozen=True)
class Parting:
    """Why some ranks wait for others in vain, if that lasts this many times `grace`."""

    fault: Fault
    graces: float = 1


class Evidence:
    def __init__(self, request: Request, journal: Journal, is_new: bool = True) -> None:
        self.journal = journal
        self.log = request.log
        self.folder = request.folder
        self._captures = {name: os.path.join(request.folder, name) for name in CAPTURES}
        self._streamed = 0
        # Its process is dying, so what the journal gains from now on does not count.
        self.is_sealed = False
        # Why the log, which is on another disk than the journal, lacks something.
        self.log_error: OSError | None = None
        journal_path = os.path.join(request.folder, JOURNAL)
        for path in (self.log, journal_path) if is_new else ():
            open(path, "wb").close()
        self._journal_file = GrowingFile(journal_path)

    @property
    def can_dump_stacks(self) -> bool:
        """The process makes this file as it installs its handler."""
        return os.path.exists(os.path.join(self.folder, STACKS))

    @property
    def rank_logs(self) -> tuple[str, ...]:
        return ()

    @property
    def parts(self) -> list["Evidence"]:
        """That of each process that runs pytest."""
        return [self]

    def add_to_log(self, text: str) -> None:
        with self._writing_logs(), open(self.log, "ab") as log:
            log.write(f"\n{text}\n".encode(errors="backslashreplace"))

    def add_stacks(self, text: str, replaces: bool) -> None:
        """Show this after what faulthandler is about to write, or in its place."""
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
        """A log that cannot be written must not cost the results."""
        try:
            yield
        except OSError as error:
            self.log_error = self.log_error or error

    def pythons(self, pid: int) -> list[int]:
        """The processes that run pytest, given the one that was started."""
        return [pid]

    def parting(self, tree: Callable[[], list[psutil.Process]]) -> Parting | None:
        return None

    def final_fault(self, returncode: int | None) -> Fault | None:
        """What cut a wrapper's ranks short, once it has ended."""
        return None

    def wrappers_fault(self, returncode: int | None) -> Fault | None:
        """What is wrong with a wrapper's end, although pytest has reached its own."""
        return None

    def close(self) -> None:
        self._journal_file.close()

    def begin_unit(self) -> None:
        """A shared process writes on in the same file, but each unit is judged by itself."""
        self.journal = self.journal.next_unit()
        for name in (STACKS, READ_STACKS):
            open(os.path.join(self.folder, name), "wb").close()

    def move_log(self, path: str) -> None:
        """While a shared process waits, its log so far becomes the end of a unit's."""
        with self._writing_logs(), open(self.log, "r+b") as log, open(path, "ab") as unit_log:
            shutil.copyfileobj(log, unit_log)
            log.truncate(0)
        self._streamed = 0

    def read_journal(self) -> None:
        while not self.is_sealed and (data := self._journal_file.news(2**18)):
            self.journal.feed(data)

    def cap_floods(self) -> None:
        for path in (self.log, *self._captures.values()):
            with contextlib.suppress(OSError):
                if (size := os.stat(path).st_size) > 4 * KEPT_BYTES:
                    with open(path, "r+b", buffering=0) as file:
                        end = (size - KEPT_BYTES) // _BLOCK * _BLOCK
                        system.free_file_range(file.fileno(), KEPT_BYTES, end)

    def new_output(self) -> str:
        """The whole lines that the log has gained. A flood is sampled."""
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
        # A rank that its launcher has ended has them in the second.
        text = text_of(os.path.join(self.folder, STACKS)) or text_of(
            os.path.join(self.folder, TERMINATED)
        )
        read = text_of(os.path.join(self.folder, READ_STACKS)).strip()
        return "\n\n".join(filter(None, [text if whole else shortened_dump(text), read]))

    def captured(self) -> str:
        """What the running test printed, which pytest had no chance to report."""
        texts = {name: text_of(path) for name, path in self._captures.items()}
        return "\n".join(f"--- Captured {name} ---\n{it}" for name, it in texts.items() if it)

    def log_tail(self) -> str:
        return _SAID_ELSEWHERE.sub("", text_of(self.log)).strip()

    def finish_log(self, postscript: str) -> None:
        """Cut it to its head and tail, and add what the process could not write itself."""
        with self._writing_logs(), contextlib.suppress(FileNotFoundError):
            if os.stat(self.log).st_size > 2 * KEPT_BYTES:
                kept = head_and_tail(self.log)
                with open(self.log, "wb") as log:
                    log.write(kept)
        if postscript:
            self.add_to_log(postscript)


def shortened_dump(dump: str) -> str:
    """faulthandler's stacks without pytest's frames and ours."""
    return _telling_thread_first(_FRAME_OF_THE_RUNNER.sub("", dump).strip())


def _telling_thread_first(dump: str) -> str:
    """faulthandler lists the newest first, and so a pool's idle ones before the one that died."""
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

"""The child's line to the runner: a journal that a kill cannot cut, and a mailbox for more work."""

import contextlib
import json
import os
import pickle
import sys
import time
from typing import Any

from testlanes.child.protocol import (
    ASSIGNMENT,
    CHILDS_BELL,
    JOURNAL,
    JOURNAL_CLOSED,
    JOURNAL_UNWRITABLE,
    RUNNERS_BELL,
    Step,
)
from testlanes.system import system
from testlanes.system.interface import GrowingFile

# Bound now, because tests replace it.
_unpickle = pickle.loads


class JournalWriter:
    """One unbuffered line a step."""

    def __init__(self, folder: str) -> None:
        # Bound now, because tests replace these in their modules.
        self._write, self._fstat, self._getpid, self.exit = os.write, os.fstat, os.getpid, os._exit
        self.clock = time.monotonic
        self._encode = json.JSONEncoder(default=str).encode
        self._descriptor = system.open_log(os.path.join(folder, JOURNAL))
        self._inode = os.fstat(self._descriptor).st_ino
        self._owner = os.getpid()

    @property
    def in_forked_copy(self) -> bool:
        return self._getpid() != self._owner

    def write(self, step: Step, **fields: object) -> None:
        if self.in_forked_copy:
            return
        line = self._encode([step, fields]).encode() + b"\n"
        if not self._is_open():
            # pytest's own descriptors went too, so later tests need a fresh process.
            self.exit(JOURNAL_CLOSED)
        try:
            while line:
                line = line[self._write(self._descriptor, line) :]
        except OSError:
            self.exit(JOURNAL_UNWRITABLE)

    def _is_open(self) -> bool:
        try:
            return self._fstat(self._descriptor).st_ino == self._inode
        except OSError:
            return False


class Mailbox:
    def __init__(self, folder: str, journal: JournalWriter) -> None:
        self._journal = journal
        self._own_bell = system.bell(os.path.join(folder, CHILDS_BELL))
        self._runners_bell = system.bell(os.path.join(folder, RUNNERS_BELL))
        self._mail = GrowingFile(os.path.join(folder, ASSIGNMENT))

    def receive(self) -> Any:
        """The runner appends each message whole, and then rings."""
        self._own_bell.wait()
        return _unpickle(self._mail.news())

    def pause(self, step: Step, **fields: object) -> None:
        # The log is cut here. A test may have closed or replaced a stream.
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        self._journal.write(step, **fields)
        self._runners_bell.ring()

    def close(self) -> None:
        self._mail.close()

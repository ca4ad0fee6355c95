"""A pytest process's link to the runner: a journal that survives a kill, and a mailbox."""

import contextlib
import json
import os
import pickle
import sys
import time
from typing import Any

from testlanes.child import protocol
from testlanes.child.protocol import Step
from testlanes.system import system
from testlanes.system.interface import GrowingFile

# Bound now, because a test may patch it.
_unpickle = pickle.loads


class JournalWriter:
    """Appends an unbuffered line for each step. In a test's fork of the process, writes nothing."""

    def __init__(self, folder: str) -> None:
        # Bound now, because a test may patch these in their modules.
        self._write, self._fstat, self._getpid, self.exit = os.write, os.fstat, os.getpid, os._exit
        self.clock = time.monotonic
        self._encode = json.JSONEncoder(default=str).encode
        self._descriptor = system.open_log(os.path.join(folder, protocol.JOURNAL))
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
            # A test has closed it, and pytest's descriptors too: later tests need a fresh process.
            self.exit(protocol.JOURNAL_CLOSED)
        try:
            while line:
                line = line[self._write(self._descriptor, line) :]
        except OSError:
            self.exit(protocol.JOURNAL_UNWRITABLE)

    def _is_open(self) -> bool:
        try:
            return self._fstat(self._descriptor).st_ino == self._inode
        except OSError:
            return False


class Mailbox:
    def __init__(self, folder: str, journal: JournalWriter) -> None:
        self._journal = journal
        self._own_bell = system.bell(os.path.join(folder, protocol.CHILDS_BELL))
        self._runners_bell = system.bell(os.path.join(folder, protocol.RUNNERS_BELL))
        self._mail = GrowingFile(os.path.join(folder, protocol.ASSIGNMENT))

    def receive(self) -> Any:
        """Waits for the next message. The runner appends each one whole, and then rings."""
        self._own_bell.wait()
        return _unpickle(self._mail.read_new())

    def pause(self, step: Step, **fields: object) -> None:
        """Journals the step, and wakes the runner."""
        # The runner cuts the log here. A test may have closed or replaced the stream.
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        self._journal.write(step, **fields)
        self._runners_bell.ring()

    def close(self) -> None:
        self._mail.close()

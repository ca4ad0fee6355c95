"""The child's side of the journal: one unbuffered line a step, so that a kill loses nothing."""

import json
import os
import time

from testlanes.child.protocol import JOURNAL, JOURNAL_CLOSED, JOURNAL_UNWRITABLE, Step
from testlanes.system import system


class JournalWriter:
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

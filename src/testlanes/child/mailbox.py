"""How a process that lasts is handed its next work, and says that it has done the last."""

import contextlib
import os
import pickle
import sys
from typing import Any

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import ASSIGNMENT, CHILDS_BELL, RUNNERS_BELL, Step
from testlanes.system import system
from testlanes.system.growing import GrowingFile

# Bound now, because tests replace it.
_unpickle = pickle.loads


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

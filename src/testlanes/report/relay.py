"""Writes the output from a thread, so that a reader who stalls does not stall the run."""

import queue
import threading
from collections.abc import Callable

from testlanes.model.control import TICK


class Relay:
    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        # None ends the thread.
        self._texts: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._characters_queued = self._characters_written = 0
        self._thread = threading.Thread(target=self._write_queued, daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        """The number of characters that are queued and not yet written."""
        return self._characters_queued - self._characters_written

    def write(self, text: str) -> None:
        self._characters_queued += len(text)
        self._texts.put(text)

    def close(self, gives_up: Callable[[], bool]) -> bool:
        """Waits until all is written, or `gives_up()` is true. Returns whether all was written."""
        self._texts.put(None)
        self._thread.join(TICK)
        while self._thread.is_alive() and not gives_up():
            self._thread.join(TICK)
        return not self._thread.is_alive()

    def _write_queued(self) -> None:
        while (text := self._texts.get()) is not None:
            self._write(text)
            self._characters_written += len(text)

"""A run's `debug.log`: what the runner itself did to processes, and what its templates printed."""

import contextlib
import datetime
import threading
from pathlib import Path


class DebugLog:
    """Lines wait in memory until there is a run folder, or on a worker until they are taken."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[str] = []
        self._path: Path | None = None

    def write(self, text: str) -> None:
        indented = text.rstrip().replace("\n", "\n    ")
        self.extend([f"{datetime.datetime.now():%H:%M:%S.%f} {indented}\n"])

    def extend(self, lines: list[str]) -> None:
        with self._lock:
            self._waiting += lines
            if self._path:
                lines, self._waiting = self._waiting, []
                # The run's own results report a disk that is full.
                with contextlib.suppress(OSError), self._path.open("ab") as file:
                    file.write("".join(lines).encode(errors="backslashreplace"))

    def keep_in(self, path: Path) -> None:
        self._path = path
        self.extend([])

    def take(self) -> list[str]:
        with self._lock:
            lines, self._waiting = self._waiting, []
        return lines

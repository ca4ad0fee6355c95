"""A thread that takes the fingerprint while tests run, and then checks that no source is touched.

A file that is changed and changed back, as by `git stash`, later looks like one that was only
copied. So what was untouched is noted while the run lives.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

from testlanes.features.resume.fingerprint import Fingerprint, take_fingerprint
from testlanes.features.resume.outputs import outputs_of_runs
from testlanes.features.resume.progress import ProgressPaths, line_of
from testlanes.features.resume.sources import FileState, SourceFiles
from testlanes.model.plan import Plan
from testlanes.store.files import save_state

# After a check, the thread pauses this many times as long as the check took.
_PAUSE_FACTOR = 50


class SourceWatcher:
    """Watches the sources, and appends records by `write`. Takes a fingerprint if given none."""

    def __init__(
        self,
        plan: Plan,
        sources: SourceFiles,
        places: ProgressPaths,
        write: Callable[[str], None],
        fingerprint: Fingerprint | None,
    ) -> None:
        self._plan, self._sources, self._places, self._write = plan, sources, places, write
        self._fingerprint = fingerprint
        self._watched: dict[str, FileState] = {}
        # Each job that is final, with the paths that it was the first to load.
        self._queue: queue.SimpleQueue[tuple[int, list[str]] | None] = queue.SimpleQueue()
        self._is_ending, self._is_cancelled = threading.Event(), False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def note_final(self, job: int, loaded: list[str]) -> None:
        self._queue.put((job, loaded))

    def end(self, patience: float) -> None:
        """Waits this many seconds for the thread's last records. With 0, it writes no more."""
        self._is_cancelled = not patience
        self._is_ending.set()
        self._queue.put(None)
        if patience and self._thread.is_alive():
            self._thread.join(patience)

    def _run(self) -> None:
        with contextlib.suppress(OSError):
            fingerprint = self._fingerprint or take_fingerprint(self._plan, self._sources)
            if not self._is_cancelled:
                save_state(self._places.fingerprint, fingerprint)
            self._watched = dict(fingerprint.files or {})
            while not (self._is_cancelled or (self._is_ending.is_set() and self._queue.empty())):
                batch = [self._queue.get()]
                while not self._queue.empty():
                    batch.append(self._queue.get())
                if any(batch) and not self._is_cancelled:
                    self._check_sources(dict(filter(None, batch)))

    def _check_sources(self, finals: dict[int, list[str]]) -> None:
        """Notes what these jobs have loaded, and marks them "vouched" if no source was touched."""
        paths = [path for loaded_by_job in finals.values() for path in loaded_by_job]
        loaded = self._sources.states_of(map(self._sources.name_of, paths))
        self._watched = loaded | self._watched
        if paths:
            self._write(line_of("noted", value=[paths, self._sources.with_contents(loaded)]))
        began = time.monotonic()
        touched = set(filter(self._is_touched, self._watched)) - outputs_of_runs(self._plan.root)
        if all(map(self._sources.is_ignored, touched)):
            self._write("".join(line_of("vouched", job) for job in finals))
        self._is_ending.wait((time.monotonic() - began) * _PAUSE_FACTOR)

    def _is_touched(self, name: str) -> bool:
        now = self._sources.state_of(name)
        return now is None or now.stamp != self._watched[name].stamp

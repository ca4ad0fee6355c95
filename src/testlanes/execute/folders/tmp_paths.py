"""The folder of a run's `tmp_path`s, which is kept as pytest's retention settings say."""

import contextlib
import os
import shutil
import tempfile
import threading
from pathlib import Path

from testlanes.child.protocol import TMP_PATHS_LOCK, TMP_PATHS_POINTER, TMP_PATHS_PREFIX
from testlanes.model.plan import SuiteOptions
from testlanes.system import system


class TmpPaths:
    """Holds a folder for each process, so `getbasetemp().parent` is the run's, as under xdist."""

    def __init__(self, scratch: str) -> None:
        self._pointer = Path(scratch, TMP_PATHS_POINTER)
        self._guard = threading.Lock()
        self._root = ""
        self._lock = -1
        self._runs_kept = 0
        self._was_used = self._has_kept_any = False

    def root(self, suite: SuiteOptions) -> str:
        with self._guard:
            self._runs_kept = max(self._runs_kept, suite.tmp_runs_kept)
            if not self._root:
                parent = os.environ.get("PYTEST_DEBUG_TEMPROOT") or None
                self._root = tempfile.mkdtemp(prefix=TMP_PATHS_PREFIX, dir=parent)
                self._pointer.write_bytes(os.fsencode(self._root))
                self._lock = os.open(Path(self._root, TMP_PATHS_LOCK), os.O_RDWR | os.O_CREAT)
                # Where nothing can be locked, nothing is pruned either.
                with contextlib.suppress(OSError):
                    system.try_lock(self._lock)
                    # An empty lock file is about to be locked, so other runs leave it alone.
                    os.write(self._lock, b"taken")
            return self._root

    @property
    def made(self) -> list[str]:
        return [self._root, os.path.realpath(self._root)] if self._root else []

    def settle(self, folder: str, suite: SuiteOptions, is_red: bool) -> None:
        """Keeps or removes the folder of a process that has ended."""
        if suite.basetemp or not os.path.exists(folder):
            return
        self._was_used = True
        if not suite.tmp_runs_kept or (suite.tmp_keeps_only_failed and not is_red):
            shutil.rmtree(folder, ignore_errors=True)
        self._has_kept_any |= os.path.exists(folder)

    def close(self) -> None:
        if not self._root:
            return
        os.close(self._lock)
        root, self._root = Path(self._root), ""
        if not self._has_kept_any:
            shutil.rmtree(root, ignore_errors=True)
        if self._was_used:
            _prune(root.parent, self._runs_kept)


def _prune(parent: Path, kept: int) -> None:
    made_at = {}
    for folder in parent.glob(f"{TMP_PATHS_PREFIX}*"):
        with contextlib.suppress(OSError):
            lock = (folder / TMP_PATHS_LOCK).stat()
            if lock.st_size and not folder.is_symlink() and system.is_ours(folder):
                made_at[folder] = lock.st_mtime_ns
    for old in sorted(made_at, key=made_at.__getitem__, reverse=True)[kept:]:
        if system.is_abandoned(old / TMP_PATHS_LOCK):
            shutil.rmtree(old, ignore_errors=True)

"""`.run-tests/`, which keeps the logs and results of the last few runs."""

import contextlib
import datetime
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from testlanes.model.errors import UsageError
from testlanes.system import system

STORE = ".run-tests"
_RESULTS, _LOCK = "results.json", "lock"
_NAME_FORMAT = "%Y%m%d-%H%M%S.%f"
_SECONDS_KEPT_FOR_RESUME = 14 * 24 * 3600


@dataclass(frozen=True)
class RunFolder:
    path: Path
    notes: tuple[str, ...] = ()

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def replaced(self) -> Path:
        """The folder with the earlier contents of the files that hooks have replaced."""
        return self.path / "replaced"

    @property
    def debug_log(self) -> Path:
        return self.path / "debug.log"

    @property
    def results(self) -> Path:
        return self.path / _RESULTS

    @property
    def progress(self) -> Path:
        """The folder that `--resume` reads. A run that is not cut short removes it."""
        return self.path / "progress"

    @property
    def command(self) -> Path:
        """The file that says which command can resume the run, until another run takes over."""
        return self.progress / "command"

    @property
    def is_live(self) -> bool:
        return (self.path / _LOCK).exists() and not system.is_abandoned(self.path / _LOCK)

    @property
    def has_no_results(self) -> bool:
        """Whether this is the folder of a run that is still going, or was killed."""
        return (self.path / _LOCK).exists() and not self.results.exists()

    def prune_others(self, runs_kept: int) -> None:
        store = self.path.parent.parent
        if store.name == STORE:
            with contextlib.suppress(OSError), system.holding_lock(str(store / "runs.lock")):
                _prune(store, runs_kept)

    @classmethod
    def create(cls, root: str) -> "RunFolder":
        store = Path(root, STORE)
        try:
            (store / "runs").mkdir(parents=True, exist_ok=True)
            if not (store / ".gitignore").exists():
                (store / ".gitignore").write_text("*\n")
            # The lock keeps other runs from pruning the new folder before it has its own lock.
            with system.holding_lock(str(store / "runs.lock")):
                folder = cls(_new_run(store))
                folder.logs.mkdir()
                # A file system may have no links.
                with contextlib.suppress(OSError):
                    system.link_folder(store / "latest", folder.path)
        except OSError as error:
            path = Path(tempfile.mkdtemp(prefix="run-tests-results-"))
            folder = cls(path, (f"cannot write {store} ({error.strerror}): results go to {path}",))
            folder.logs.mkdir()
        return folder


def _new_run(store: Path) -> Path:
    path = store / "runs" / _next_name([run.name for run in _runs(store)])
    path.mkdir()
    # The lock is held until this process ends, so that no other run prunes a live one.
    lock = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    with contextlib.suppress(OSError):
        system.try_lock(lock)
    return path


def _next_name(names: Sequence[str]) -> str:
    """Returns the time as a name that sorts after all others, even if the clock went back."""
    now = datetime.datetime.now(datetime.timezone.utc).strftime(_NAME_FORMAT)
    for name in sorted((name for name in names if name >= now), reverse=True):
        with contextlib.suppress(ValueError):
            latest = datetime.datetime.strptime(name, _NAME_FORMAT)
            return (latest + datetime.timedelta(microseconds=1)).strftime(_NAME_FORMAT)
    return now


def kept_runs(start: Path) -> list[RunFolder]:
    """Returns the runs of the nearest store at or above `start`, the oldest first."""
    for folder in (start, *start.parents):
        if runs := runs_in(folder):
            return runs
    raise UsageError(f"no saved run in or above {start}", "Run the tests, or name result files.")


def runs_in(root: str | Path) -> list[RunFolder]:
    return list(map(RunFolder, _runs(Path(root, STORE))))


def _runs(store: Path) -> list[Path]:
    return sorted(store.glob("runs/[0-9]*"))


def results_in(path: Path) -> list[Path]:
    """Returns the JSON files below a folder. A file or an unfinished run stands for itself."""
    if not path.is_dir() or RunFolder(path).has_no_results:
        return [path]
    # Tests may have left JSON among their artifacts.
    found = [
        file
        for file in sorted(path.rglob("*.json"))
        if not any(up.suffix == ".artifacts" for up in file.relative_to(path).parents)
    ]
    if not found:
        hint = "Name a run's folder, or one with --json files."
        raise UsageError(f"{path} holds no results", hint)
    return found


def _prune(store: Path, runs_kept: int) -> None:
    """Removes old runs. A run in which nothing ran stays only while it is the latest."""
    *earlier, latest = _runs(store)
    with_logs = [run for run in earlier if any(run.glob("logs/[0-9]*"))]
    kept = {*[*with_logs, latest][-runs_kept:]}
    for run in earlier:
        if run not in kept and system.is_abandoned(run / _LOCK) and not _awaits_resuming(run):
            shutil.rmtree(run, ignore_errors=True)


def _awaits_resuming(run: Path) -> bool:
    with contextlib.suppress(OSError):
        return time.time() - RunFolder(run).command.stat().st_mtime < _SECONDS_KEPT_FOR_RESUME
    return False

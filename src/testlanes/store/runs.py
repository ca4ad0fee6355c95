"""`.run-tests/`, which keeps the logs and results of the last few runs."""

import contextlib
import datetime
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from testlanes.model.errors import CommandError, UsageError
from testlanes.system import system

STORE = ".run-tests"
_RESULTS, _LOCK = "results.json", "lock"


@dataclass(frozen=True)
class RunFolder:
    path: Path
    notes: tuple[str, ...] = ()

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def debug_log(self) -> Path:
        return self.path / "debug.log"

    @property
    def results(self) -> Path:
        return self.path / _RESULTS

    @classmethod
    def create(cls, root: str, runs_kept: int) -> "RunFolder":
        store = Path(root, STORE)
        try:
            (store / "runs").mkdir(parents=True, exist_ok=True)
            if not (store / ".gitignore").exists():
                (store / ".gitignore").write_text("*\n")
            # One run at a time: a folder that is made but not yet locked looks abandoned.
            with system.holding_lock(str(store / "runs.lock")):
                folder = cls(_new_run(store))
                folder.logs.mkdir()
                # A file system may have no links.
                with contextlib.suppress(OSError):
                    system.link_folder(store / "latest", folder.path)
                _prune(store, runs_kept)
        except OSError as error:
            path = Path(tempfile.mkdtemp(prefix="run-tests-results-"))
            folder = cls(path, (f"cannot write {store} ({error.strerror}): results go to {path}",))
            folder.logs.mkdir()
        return folder


def _new_run(store: Path) -> Path:
    now = datetime.datetime.now(datetime.timezone.utc)
    path = store / "runs" / f"{now:%Y%m%d-%H%M%S.%f}"
    path.mkdir()
    # Held until this process ends, so that another run does not prune a live one.
    lock = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    with contextlib.suppress(OSError):
        system.try_lock(lock)
    return path


def kept_runs(start: Path) -> list[RunFolder]:
    """Those in the nearest store at or above `start`, the oldest first."""
    for folder in (start, *start.parents):
        if runs := _runs(folder / STORE):
            return list(map(RunFolder, runs))
    raise UsageError(f"no saved run in or above {start}", "Run the tests, or name result files.")


def last_results(start: Path) -> Path:
    last = kept_runs(start)[-1]
    if not last.results.exists():
        raise CommandError(
            f"the last run is unfinished: {last.path} has no results",
            "It is still going, or it was killed. Its logs are there.",
        )
    return last.results


def _runs(store: Path) -> list[Path]:
    return sorted(store.glob("runs/[0-9]*"))


def results_in(path: Path) -> list[Path]:
    """A file itself, a run's results, or all the results in and below a folder."""
    if not path.is_dir():
        return [path]
    if (path / _LOCK).exists() and not (path / _RESULTS).exists():
        raise CommandError(
            f"the run in {path} is unfinished", "It is still going, or it was killed."
        )
    # Tests may have left JSON among their artifacts.
    found = sorted(path.rglob("*.json"))
    if not (
        found := [
            it
            for it in found
            if not any(up.suffix == ".artifacts" for up in it.relative_to(path).parents)
        ]
    ):
        raise UsageError(
            f"{path} holds no results", "Name a run's folder, or one with --json files."
        )
    return found


def _prune(store: Path, runs_kept: int) -> None:
    """One in which nothing ran stays only while it is the latest, for `report`."""
    *earlier, latest = _runs(store)
    with_logs = [run for run in earlier if any(run.glob("logs/[0-9]*"))]
    kept = {*[*with_logs, latest][-runs_kept:]}
    for old in (run for run in earlier if run not in kept):
        if system.is_abandoned(old / _LOCK):
            shutil.rmtree(old, ignore_errors=True)

"""A process's folder for core dumps and the like, kept beside its log unless it is green."""

import contextlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

from testlanes.model.results import Artifact, Attempt

# The bytes kept for one process. Past this, the largest files are deleted.
LIMIT = 2**30
_FILES_LISTED = 200


class Artifacts:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._is_kept = False
        os.makedirs(folder, exist_ok=True)

    @property
    def is_used(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(os.listdir(self.folder))
        return False

    def keep_for(self, attempt: Attempt) -> Attempt:
        self._is_kept = True
        files = self._trim()
        return replace(attempt, artifacts=self.folder if files else "", artifact_files=files)

    def close(self) -> None:
        if self._is_kept and self.is_used:
            self._trim()
        else:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _trim(self) -> tuple[Artifact, ...]:
        files, room = [], LIMIT
        for size, path in sorted(_sizes(self.folder)):
            room -= size
            if room < 0:
                with contextlib.suppress(OSError):
                    path.unlink()
            name = path.relative_to(self.folder).as_posix()
            files.append(Artifact(name=name, size=size, was_too_large=room < 0))
        return tuple(sorted(files[-_FILES_LISTED:], key=lambda file: file.name))


def files_in(folder: str | Path) -> list[Path]:
    """Returns the plain files below the folder, without links, which may lead anywhere."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def _sizes(folder: str) -> list[tuple[int, Path]]:
    sizes = []
    for path in files_in(folder):
        with contextlib.suppress(OSError):
            sizes.append((path.stat().st_size, path))
    return sizes

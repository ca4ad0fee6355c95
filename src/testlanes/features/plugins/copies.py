"""Copies of the files that hooks replace, among a run's parts, each named by its content."""

import contextlib
import os
import shutil
import stat
import zlib

from testlanes.child.protocol import COPY_PREFIX

# The bytes that all the copies of one run may take on one machine.
LIMIT = 100 * 2**20
_BLOCK, _BYTES_COMPARED = 2**14, 2**24


def version_of(path: str) -> str | None:
    """Returns a name for the file's content. None if it is missing, empty, or no plain file."""
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size:
            with open(path, "rb") as file:
                return f"{status.st_size}-{zlib.crc32(file.read(_BYTES_COMPARED)):08x}"
    return None


def size_of(version: str | None) -> int:
    return int(version.partition("-")[0]) if version else 0


class Copies:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        # All processes append to this file, a byte for each block that they have copied.
        self._account = os.path.join(folder, "copied-blocks")

    def path_of(self, version: str) -> str:
        return os.path.join(self._folder, COPY_PREFIX + version)

    def keep(self, path: str) -> str | None:
        """Copies the file, if the limit allows, and returns its version."""
        version = version_of(path)
        if version and not os.path.exists(self.path_of(version)):
            with contextlib.suppress(OSError):
                self._copy(path, version)
        return version

    def _copy(self, path: str, version: str) -> None:
        blocks = size_of(version) // _BLOCK + 1
        with open(self._account, "ab") as account:
            if (account.tell() + blocks) * _BLOCK > LIMIT:
                return
            account.write(bytes(blocks))
        draft = os.path.join(self._folder, f"draft-{os.getpid()}")
        shutil.copyfile(path, draft)
        os.replace(draft, self.path_of(version))

"""Keeps two runs on one machine off the same device."""

import contextlib
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from testlanes import system
from testlanes.model import variables
from testlanes.model.errors import UsageError


@dataclass
class DeviceBusy(Exception):
    device: str
    holder: str


class DeviceLocks:
    """A lock file for each device, which the kernel frees when its holder dies."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._held: dict[str, int] = {}
        self._users: Counter[str] = Counter()

    @contextlib.contextmanager
    def holding(self, devices: Sequence[str], holder: str) -> Iterator[list[int]]:
        """All of them or none, so that two runs cannot each wait for the other."""
        with contextlib.ExitStack() as stack:
            for device in devices:
                self.take(device, holder)
                stack.callback(self._give_back, device)
            yield [self._held[device] for device in devices]

    def take(self, device: str, holder: str) -> None:
        with self._guard:
            if device not in self._held:
                descriptor = _open_lock_file(device)
                if not system.try_lock(descriptor):
                    with open(descriptor, errors="replace") as file:
                        raise DeviceBusy(device, file.read(500) or "another run")
                self._held[device] = descriptor
                os.ftruncate(descriptor, 0)
                os.write(descriptor, os.fsencode(holder))
            self._users[device] += 1

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    def _give_back(self, device: str) -> None:
        with self._guard:
            self._users[device] -= 1
            if not self._users[device]:
                os.close(self._held.pop(device))


def _open_lock_file(device: str) -> int:
    shared = os.path.join(tempfile.gettempdir(), "run-tests-devices")
    folder = os.environ.get(variables.LOCK_FOLDER) or shared
    path = os.path.join(folder, quote(device, safe="") + ".lock")
    flags = os.O_RDWR | getattr(os, "O_NOFOLLOW", 0)
    try:
        # Every user of the machine shares these.
        with contextlib.suppress(FileExistsError):
            os.makedirs(folder)
            os.chmod(folder, 0o1777)
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, flags | os.O_CREAT | os.O_EXCL))
            os.chmod(path, 0o666)
        return os.open(path, flags)
    except OSError as error:
        raise UsageError(
            f"cannot lock device {device} with {path}: {error.strerror}",
            f"Point {variables.LOCK_FOLDER} at a folder that every run on this machine can write.",
        ) from None

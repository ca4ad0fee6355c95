"""Keeps two runs on one machine off the same device."""

import contextlib
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import quote

from testlanes import variables
from testlanes.devices.pool import Device
from testlanes.model.errors import UsageError
from testlanes.system import system


@dataclass
class DeviceBusy(Exception):
    """A process cannot start on the device yet. `why` ends the sentence "device N ..."."""

    device: str
    why: str


class DeviceLocks:
    """Lock files for each device, which the kernel frees when their holder dies."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._held: dict[str, list[int]] = {}
        self._users: Counter[str] = Counter()

    @contextlib.contextmanager
    def holding(self, devices: Mapping[str, Device], holder: str) -> Iterator[list[int]]:
        """Locks all the devices or none, so that two runs cannot each wait for the other."""
        with contextlib.ExitStack() as stack:
            for name, device in devices.items():
                self._take(name, device, holder)
                stack.callback(self._give_back, name)
            yield [descriptor for name in devices for descriptor in self._held[name]]

    def keep(self, name: str) -> None:
        """Keeps the lock of a device that is held until the run ends."""
        with self._guard:
            self._users[name] += 1

    def close(self) -> None:
        while self._held:
            _close_all(self._held.popitem()[1])

    def _take(self, name: str, device: Device, holder: str) -> None:
        with self._guard:
            if name not in self._held:
                self._held[name] = _lock(name, device, holder)
            self._users[name] += 1

    def _give_back(self, name: str) -> None:
        with self._guard:
            self._users[name] -= 1
            if not self._users[name]:
                _close_all(self._held.pop(name))


def _lock(name: str, device: Device, holder: str) -> list[int]:
    descriptors: list[int] = []
    with contextlib.ExitStack() as undo:
        undo.callback(_close_all, descriptors)
        for lock in (device.lock, *device.shared_locks):
            descriptors.append(_open_lock_file(lock, device.lock_folder))
            if not _try_lock(descriptors[-1], is_shared=lock != device.lock):
                other = os.read(descriptors[-1], 500).decode(errors="replace")
                holder = other.partition(", running")[0] or "another run"
                raise DeviceBusy(name, f"is held by {holder}")
        for descriptor in descriptors:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, os.fsencode(holder))
        undo.pop_all()
    return descriptors


def _try_lock(descriptor: int, is_shared: bool) -> bool:
    try:
        return system.try_lock(descriptor, is_shared)
    except OSError as error:
        raise UsageError(
            f"the file system of {_lock_folder()} cannot lock files (flock: {error.strerror})",
            f"Point {variables.LOCK_FOLDER} at a folder on a local disk, the same for every run.",
        ) from None


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _lock_folder() -> str:
    shared = os.path.join(tempfile.gettempdir(), "run-tests-devices")
    return os.environ.get(variables.LOCK_FOLDER) or shared


def _open_lock_file(device: str, outer_folder: str) -> int:
    folder = os.path.join(outer_folder, "locks") if outer_folder else _lock_folder()
    path = os.path.join(folder, quote(device, safe="") + ".lock")
    flags = os.O_RDWR | getattr(os, "O_NOFOLLOW", 0)
    try:
        # Every user of the machine shares the folder and its files.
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

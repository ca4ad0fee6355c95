"""The machine's devices: finding them, locking them against other runs, and checking them."""

import contextlib
import os
import re
import shutil
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from testlanes import system
from testlanes.execute.commands import CommandResult, run_command
from testlanes.execute.control import Control, Level
from testlanes.execute.environment import Lease, inherited_environment, ordinal, visible_devices
from testlanes.mask import Mask
from testlanes.model import variables
from testlanes.model.errors import UsageError
from testlanes.model.placeholders import fill
from testlanes.model.settings import Settings

_VENDOR_TOOLS = {
    ("nvidia-smi", "--query-gpu=index", "--format=csv,noheader"): r"(?m)^\s*(\d+)\s*$",
    ("rocm-smi", "--showid"): r"GPU\[(\d+)\]",
    ("npu-smi", "info", "-l"): r"NPU ID\s*:\s*(\d+)",
}
_NAME_THEM = "Name the devices, as in --devices 0,1."


def usable_pool(settings: Settings, control: Control) -> tuple[str, ...]:
    """The devices to lease: those named or found, and under a shard mask only its active ones."""
    pool = _discover(settings, control) if settings.devices == ("auto",) else settings.devices
    if not pool or not Lease(settings, devices=pool).is_spread:
        return pool
    mask = Mask(settings.device_mask)
    pool = _as_visible(pool, settings)
    if not (active := tuple(it for it in pool if mask.allows(f"cuda:{ordinal(it, settings)}"))):
        raise UsageError(
            f"the device mask {mask.text} makes none of the devices {', '.join(pool)} active",
            "Position 0 of a mask is cpu, and position k is cuda:(k-1). Change one of the two.",
        )
    return active


def _as_visible(pool: tuple[str, ...], settings: Settings) -> tuple[str, ...]:
    """A mask hides no device, so each must be one that the process sees anyway."""
    are_numbers = all(device.isdecimal() for device in pool)
    if (visible := visible_devices(settings)) is None:
        if not are_numbers:
            message = (
                f"the device mask {settings.device_mask} goes by index, but the pool has UUIDs"
            )
            raise UsageError(message, _NAME_THEM)
        return pool
    name, ids = visible
    if set(pool) <= set(ids):
        return pool
    if are_numbers and max(map(int, pool)) < len(ids):
        return tuple(ids[int(position)] for position in pool)
    raise UsageError(
        f"under the device mask {settings.device_mask}, tests see only {name}={','.join(ids)}, "
        f"but the pool is {','.join(pool)}",
        f"Pass --devices auto, or unset {name}.",
    )


def _discover(settings: Settings, control: Control) -> tuple[str, ...]:
    if visible := visible_devices(settings):
        name, ids = visible
        if not ids:
            message = f"--devices auto found none, because {name} hides them"
            raise UsageError(message, f"Unset {name}, or leave out --devices.")
        return ids
    for command, pattern in _VENDOR_TOOLS.items():
        if shutil.which(command[0]):
            result = run_command(command, limit=settings.command_timeout, control=control)
            if result.failure or not (found := re.findall(pattern, result.output)):
                raise UsageError(f"--devices auto found none:\n{result}", _NAME_THEM)
            return tuple(dict.fromkeys(found))
    tools = ", ".join(command[0] for command in _VENDOR_TOOLS)
    raise UsageError(f"--devices auto has no tool to ask: none of {tools} is on PATH", _NAME_THEM)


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


class DeviceHealth:
    def __init__(self, control: Control) -> None:
        self._control = control
        # Held during a check, so that a process which shares the device starts only after it.
        self._checking: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._retired: dict[str, str] = {}

    def retired_among(self, devices: Sequence[str]) -> dict[str, str]:
        found = {}
        for device in devices:
            with self._checking[device]:
                if device in self._retired:
                    found[device] = self._retired[device]
        return found

    def retire(self, device: str, why: str) -> None:
        self._retired.setdefault(device, why)

    def check(self, device: str, lease: Lease, holder: str, root: str, tmp: str) -> bool:
        """Check, reset and check again, and retire what stays bad. True if a reset cured it."""
        settings = lease.settings
        alone = Lease(settings, lease.slot, (device,))
        values = alone.values(tmp)

        def run(command: Sequence[str]) -> CommandResult:
            return run_command(
                [fill(word, values) for word in command],
                limit=settings.command_timeout,
                control=self._control,
                cwd=root,
                env=inherited_environment() | alone.env(values),
            )

        with self._checking[device]:
            results = [run(settings.device_check)]
            if results[0].failure and settings.device_reset and self._control.level < Level.STOP:
                results += [run(settings.device_reset), run(settings.device_check)]
            if results[-1].failure and self._control.level < Level.STOP:
                story = "\n".join(map(str, results))
                self.retire(device, f"it failed its check after {holder} held it\n{story}")
            return len(results) > 1 and not results[-1].failure

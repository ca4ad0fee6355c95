"""Checks a device before its first use and after a fault, and retires one that stays bad."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from testlanes.model.control import TICK, Control, RunCommand, StopLevel
from testlanes.model.settings import Settings


class DeviceHealth:
    """Knows which devices are in use, being checked or retired. A user is a reservation."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._changed = threading.Condition()
        self._users: dict[int, Sequence[str]] = {}
        # No process starts on a device while it is checked or reset.
        self._being_checked: set[str] = set()
        self._retired: dict[str, str] = {}
        # Each device, with each `device-check` that has run on it.
        self._checked: set[tuple[str, tuple[str, ...]]] = set()

    def enter(self, reservation: int, devices: Sequence[str]) -> None:
        """Registers a process that is about to start, once no check or reset has its devices."""
        with self._changed:
            self._changed.wait_for(lambda: self._being_checked.isdisjoint(devices))
            self._users[reservation] = devices

    def leave(self, reservation: int) -> None:
        with self._changed:
            self._users.pop(reservation, None)
            self._changed.notify_all()

    def is_checking(self, devices: Sequence[str]) -> bool:
        return not self._being_checked.isdisjoint(devices)

    def retired_among(self, devices: Sequence[str]) -> dict[str, str]:
        return {device: self._retired[device] for device in devices if device in self._retired}

    def retire(self, device: str, why: str) -> None:
        self._retired.setdefault(device, why)

    def check(
        self, device: str, settings: Settings, when: str, run: RunCommand, only_once: bool = False
    ) -> bool:
        """Checks, resets and checks again, and retires a device that stays bad.

        Returns whether a reset has cured it. `when` ends the sentence "it failed its check".
        """
        if only_once and (device, settings.device_check) in self._checked:
            return False
        with self._checking(device):
            # Another slot may have checked it while this one waited.
            is_checked = (device, settings.device_check) in self._checked
            if device in self._retired or (only_once and is_checked):
                return False
            results = [run(settings.device_check)]
            if results[0].failure and settings.device_reset and self._wait_until_unused(device):
                results += [run(settings.device_reset), run(settings.device_check)]
            if results[-1].failure and self._control.level < StopLevel.STOP:
                outputs = "\n".join(map(str, results))
                self.retire(device, f"it failed its check {when}\n{outputs}")
            self._checked.add((device, settings.device_check))
            return len(results) > 1 and not results[-1].failure

    @contextlib.contextmanager
    def _checking(self, device: str) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: device not in self._being_checked)
            self._being_checked.add(device)
        try:
            yield
        finally:
            with self._changed:
                self._being_checked.remove(device)
                self._changed.notify_all()

    def _wait_until_unused(self, device: str) -> bool:
        """Waits until no process has the device. Returns False if the run is stopped first."""
        with self._changed:
            while self._control.level < StopLevel.STOP:
                if not any(device in devices for devices in self._users.values()):
                    return True
                self._changed.wait(TICK)
        return False

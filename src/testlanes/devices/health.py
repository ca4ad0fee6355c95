"""Checks a device after a fault, and retires one that a reset does not cure."""

import threading
from collections import defaultdict
from collections.abc import Sequence

from testlanes.model.control import Control, RunCommand, StopLevel
from testlanes.model.settings import Settings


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

    def check(self, device: str, settings: Settings, holder: str, run: RunCommand) -> bool:
        """Check, reset and check again, and retire what stays bad. True if a reset cured it."""
        with self._checking[device]:
            results = [run(settings.device_check)]
            if (
                results[0].failure
                and settings.device_reset
                and self._control.level < StopLevel.STOP
            ):
                results += [run(settings.device_reset), run(settings.device_check)]
            if results[-1].failure and self._control.level < StopLevel.STOP:
                story = "\n".join(map(str, results))
                self.retire(device, f"it failed its check after {holder} held it\n{story}")
            return len(results) > 1 and not results[-1].failure

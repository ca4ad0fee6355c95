"""Holds retries back for `retry-delay`. It reads no clock."""

from collections.abc import Callable


class Delays:
    def __init__(self) -> None:
        self._new: list[tuple[float, Callable[[], None]]] = []
        self._deadlines: list[tuple[float, Callable[[], None]]] = []

    def call_after(self, seconds: float, action: Callable[[], None]) -> None:
        """Schedules the action. Time counts from the next `advance_to`, so it is never early."""
        self._new.append((seconds, action))

    def advance_to(self, now: float) -> None:
        """Calls the actions that are due."""
        waiting = self._deadlines + [(now + seconds, action) for seconds, action in self._new]
        self._new = []
        self._deadlines = [(deadline, action) for deadline, action in waiting if deadline > now]
        for deadline, action in waiting:
            if deadline <= now:
                action()

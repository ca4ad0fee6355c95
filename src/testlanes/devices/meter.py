"""Asks the vendor's tool how much of a device's memory each process takes, and gives back."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from testlanes.devices.pool import Pool
from testlanes.devices.vendors import Usage
from testlanes.model.control import RunCommand

_ASKED_EVERY = 0.25
# A slow tool is asked less often, so that it takes at most this share of one CPU.
_SHARE_OF_TIME = 0.2
# Less is within what a driver keeps for itself, or a tool rounds by.
_NOTICED_BYTES, _NOTICED_SHARE = 128 * 2**20, 0.011
# A driver frees a dead process's memory a moment later.
_FREED_WITHIN = 1.0


@dataclass
class _Reading:
    cards: Sequence[str]
    pids: Callable[[], Collection[int]] = field(default=lambda: ())
    # By the tool's list of processes; and by its cards' use while it had them alone.
    listed: int = 0
    alone: int = 0


class Meter:
    """Processes are known by their reservations. On a shared card, only their pids tell."""

    def __init__(self, pool: Pool, run: RunCommand) -> None:
        self._vendor, self._run = pool.vendor, run
        self._cards = {
            name: it.card for name, it in pool.devices.items() if it.card and it.card.memory
        }
        self._guard = threading.Lock()
        self._readings: dict[int, _Reading] = {}
        # What each card had in use when none of ours was on it.
        self._idle: dict[str, int] = {}
        self._is_over = threading.Event()
        self._thread: threading.Thread | None = None

    def begin(self, reservation: int, devices: Sequence[str]) -> None:
        """Before its process starts."""
        if not (cards := [self._cards[name].index for name in devices if name in self._cards]):
            return
        with self._guard:
            if self._thread is None:
                self._idle = self._ask().cards
                self._thread = threading.Thread(target=self._keep_asking, name="meter", daemon=True)
                self._thread.start()
            self._readings[reservation] = _Reading(cards)

    def follow(self, reservation: int, pids: Callable[[], Collection[int]]) -> None:
        if reading := self._readings.get(reservation):
            reading.pids = pids

    def take_peak(self, reservation: int) -> int:
        """Since it was last taken."""
        with self._guard:
            if not (reading := self._readings.get(reservation)):
                return 0
            peak, reading.listed, reading.alone = reading.listed or reading.alone, 0, 0
            return peak

    def end(self, reservation: int) -> int:
        """Its process has ended. Returns what its cards, if now idle, have not got back."""
        if not (reading := self._readings.get(reservation)):
            return 0
        deadline = time.monotonic() + _FREED_WITHIN
        while True:
            cards = [card for card in reading.cards if self._is_alone(reading, card)]
            used = self._ask().cards if cards else {}
            with self._guard:
                idle = {it: used[it] for it in cards if it in used and self._is_alone(reading, it)}
                left = max((self._noticed(it, size) for it, size in idle.items()), default=0)
                if not left or time.monotonic() > deadline:
                    self._idle |= idle
                    del self._readings[reservation]
                    return left
            time.sleep(_ASKED_EVERY)

    def forget(self, reservation: int) -> None:
        with self._guard:
            self._readings.pop(reservation, None)

    def close(self) -> None:
        self._is_over.set()
        if self._thread:
            self._thread.join()

    def _is_alone(self, reading: _Reading, card: str) -> bool:
        others = [other for other in list(self._readings.values()) if other is not reading]
        return card in self._idle and not any(card in other.cards for other in others)

    def _noticed(self, card: str, used: int) -> int:
        total = next(it.memory for it in self._cards.values() if it.index == card)
        more = used - self._idle[card]
        return more if more > max(_NOTICED_BYTES, total * _NOTICED_SHARE) else 0

    def _ask(self) -> Usage:
        assert self._vendor is not None
        return self._vendor.usage(self._run, list(self._cards.values()))

    def _keep_asking(self) -> None:
        pause = _ASKED_EVERY
        while not self._is_over.wait(pause):
            began = time.monotonic()
            with self._guard:
                asked = [(it, self._cards_of_its_own(it)) for it in self._readings.values()]
            pids = [set(reading.pids()) for reading, _ in asked]
            usage = self._ask() if asked else Usage()
            with self._guard:
                for (reading, own), members in zip(asked, pids, strict=True):
                    self._note(reading, usage, members, own & self._cards_of_its_own(reading))
            pause = max(_ASKED_EVERY, (time.monotonic() - began) * (1 / _SHARE_OF_TIME - 1))

    def _cards_of_its_own(self, reading: _Reading) -> set[str]:
        return {card for card in reading.cards if self._is_alone(reading, card)}

    def _note(self, reading: _Reading, usage: Usage, pids: set[int], own: set[str]) -> None:
        by_card: dict[str, int] = {}
        for (pid, card), size in usage.processes.items():
            if pid in pids:
                by_card[card] = by_card.get(card, 0) + size
        reading.listed = max([reading.listed, *by_card.values()])
        more = [usage.cards[card] - self._idle[card] for card in own & usage.cards.keys()]
        reading.alone = max([reading.alone, *more])

"""Asks the vendor's tool how much of a device's memory each process takes, and gives back."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import psutil

from testlanes.devices.locks import DeviceBusy
from testlanes.devices.pool import Pool
from testlanes.devices.vendors import Card, Usage
from testlanes.model.control import RunCommand
from testlanes.model.wording import limit_text, size_text

_ASKED_EVERY = 0.25
# A slow tool is asked less often, so that it takes at most this fraction of one CPU.
_CPU_FRACTION = 0.2
# A smaller difference is within what a driver keeps for itself, or a tool rounds by.
_MIN_EXCESS_BYTES, _MIN_EXCESS_FRACTION = 128 * 2**20, 0.011
# A driver frees a dead process's memory a moment later.
_FREED_WITHIN = 1.0
# Where the tool names no processes, someone else's growing one would cost a wait for each file.
_MAX_FAILED_WAITS = 2


@dataclass
class _Reading:
    cards: Sequence[str]
    pids: Callable[[], Collection[int]] = field(default=lambda: ())
    # A process's peak by the tool's list of pids, and by its cards' use while it had them alone.
    by_pids: int = 0
    by_cards: int = 0


@dataclass(frozen=True)
class _Leftover:
    """Memory that a card has not got back since a process of this file ended."""

    path: str
    since: float


class Meter:
    """Measures processes, each known by its reservation. On a shared card, it goes by pids."""

    def __init__(self, pool: Pool, run: RunCommand) -> None:
        self._vendor, self._run = pool.vendor, run
        self._cards = {
            name: it.card for name, it in pool.devices.items() if it.card and it.card.memory
        }
        self._guard = threading.Lock()
        self._readings: dict[int, _Reading] = {}
        # What each card had in use when none of ours was on it.
        self._idle: dict[str, int] = {}
        # Leftovers and failed waits are keyed by a card's index.
        self._leftovers: dict[str, _Leftover] = {}
        self._failed_waits: Counter[str] = Counter()
        # The processes whose memory is known not to be ours, and so counts towards no card's use.
        self._other_pids: set[int] = set()
        self._is_over = threading.Event()
        self._thread: threading.Thread | None = None

    def begin(self, reservation: int, devices: Sequence[str]) -> None:
        """Starts to measure for a process that is about to start."""
        if not (cards := [self._cards[name].index for name in devices if name in self._cards]):
            return
        with self._guard:
            if self._thread is None:
                usage = self._ask()
                self._other_pids = {pid for pid, _ in usage.processes}
                self._idle = self._used(usage)
                self._thread = threading.Thread(target=self._keep_asking, name="meter", daemon=True)
                self._thread.start()
            self._readings[reservation] = _Reading(cards)

    def follow(self, reservation: int, pids: Callable[[], Collection[int]]) -> None:
        if reading := self._readings.get(reservation):
            reading.pids = pids

    def take_peak(self, reservation: int) -> int:
        """Returns the process's peak since the last call."""
        with self._guard:
            if not (reading := self._readings.get(reservation)):
                return 0
            peak, reading.by_pids, reading.by_cards = reading.by_pids or reading.by_cards, 0, 0
            return peak

    def end(self, reservation: int, path: str) -> int:
        """Returns what the cards of a process that has ended, if now idle, have not got back."""
        if not (reading := self._readings.get(reservation)):
            return 0
        ended_at = time.monotonic()
        while True:
            cards = self._cards_of_its_own(reading)
            used = self._used(self._ask()) if cards else {}
            with self._guard:
                idle = cards & used.keys() & self._cards_of_its_own(reading)
                left = {card: self._excess(card, used[card]) for card in idle}
                if not any(left.values()) or time.monotonic() > ended_at + _FREED_WITHIN:
                    for card in idle:
                        if left[card]:
                            self._leftovers[card] = _Leftover(path, ended_at)
                        else:
                            self._idle[card] = used[card]
                    del self._readings[reservation]
                    return max(left.values(), default=0)
            time.sleep(_ASKED_EVERY)

    def require_memory_back(self, device: str, limit: float) -> str:
        """Raises `DeviceBusy` while the card lacks memory that its last process took.

        After `limit` seconds it gives up, and returns the end of a sentence that names the holder.
        """
        card = self._cards.get(device)
        if card is None or card.index not in self._leftovers:
            return ""
        usage = self._ask()
        with self._guard:
            leftover = self._leftovers.get(card.index)
            used = self._used(usage).get(card.index)
            if leftover is None or used is None:
                return ""
            left = self._excess(card.index, used)
            if self._failed_waits[card.index] >= _MAX_FAILED_WAITS:
                limit = 0
            if left and time.monotonic() < leftover.since + limit:
                raise DeviceBusy(device, f"has not got its memory back since {leftover.path}")
            holders = [pid for pid in _pids_on(card, usage) if pid not in self._other_pids]
            if left:
                self._other_pids.update(holders)
            self._idle[card.index] = self._used(usage)[card.index]
            del self._leftovers[card.index]
            if not (left and limit):
                return ""
            self._failed_waits[card.index] += 1
            is_last_wait = self._failed_waits[card.index] == _MAX_FAILED_WAITS
        text = f"still lacks {size_text(left)}, {limit_text(limit)} after {leftover.path} ended: "
        text += _holders_text(holders)
        return f"{text}. No later file waits for it." if is_last_wait else text

    def forget(self, reservation: int) -> None:
        with self._guard:
            self._readings.pop(reservation, None)

    def close(self) -> None:
        self._is_over.set()
        if self._thread:
            self._thread.join()

    def _excess(self, card: str, used: int) -> int:
        """Returns the bytes in use beyond the card's idle level, or 0 if they are too few."""
        total = next(it.memory for it in self._cards.values() if it.index == card)
        more = used - self._idle[card]
        return more if more > max(_MIN_EXCESS_BYTES, total * _MIN_EXCESS_FRACTION) else 0

    def _ask(self) -> Usage:
        assert self._vendor is not None
        return self._vendor.usage(self._run, list(self._cards.values()))

    def _used(self, usage: Usage) -> dict[str, int]:
        """Returns the bytes in use on each card, less those of other people's processes."""
        used = dict(usage.cards)
        for card in self._cards.values():
            if card.index in used:
                others = self._other_pids.intersection(_pids_on(card, usage))
                used[card.index] -= sum(usage.processes[pid, card.uuid] for pid in others)
        return used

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
                    self._note_peaks(reading, usage, members, own & self._cards_of_its_own(reading))
            pause = max(_ASKED_EVERY, (time.monotonic() - began) * (1 / _CPU_FRACTION - 1))

    def _cards_of_its_own(self, reading: _Reading) -> set[str]:
        others = [other for other in list(self._readings.values()) if other is not reading]
        shared = {card for other in others for card in other.cards}
        return {card for card in reading.cards if card in self._idle and card not in shared}

    def _note_peaks(self, reading: _Reading, usage: Usage, pids: set[int], own: set[str]) -> None:
        by_card: dict[str, int] = {}
        for (pid, card), size in usage.processes.items():
            if pid in pids:
                by_card[card] = by_card.get(card, 0) + size
        reading.by_pids = max([reading.by_pids, *by_card.values()])
        used = self._used(usage)
        more = [used[card] - self._idle[card] for card in own & used.keys()]
        reading.by_cards = max([reading.by_cards, *more])


def _pids_on(card: Card, usage: Usage) -> list[int]:
    return [pid for pid, uuid in usage.processes if uuid == card.uuid]


def _holders_text(pids: Sequence[int]) -> str:
    if not pids:
        return "the vendor's tool names no process that holds it"
    names = []
    for pid in pids:
        try:
            names.append(f"pid {pid} ({' '.join(psutil.Process(pid).cmdline())[:100]})")
        except psutil.Error:
            names.append(f"pid {pid} (which has ended, or is outside this container)")
    return f"it is held by {', '.join(names)}"

"""The order in which files that share cards by memory end soonest. Decisions only."""

import heapq
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from testlanes.runner.scheduler import Need, Scheduler

# With more files, the first order leaves few gaps, and trying the others would take seconds.
_MAX_FILES_SIMULATED = 400
# An order is good enough within this factor of the lower bound. Durations are no more exact.
_GOOD_ENOUGH = 1.1
_REPAIRS = 24


@dataclass(frozen=True)
class Load:
    need: Need
    fraction: float  # of a card
    seconds: float  # 0 if not known


def packing_order(
    loads: Sequence[Load], cards: int, new_scheduler: Callable[[], Scheduler]
) -> list[Load]:
    """Orders the loads: large ones first, for small ones to fill in around, then the longest.

    What counts as large differs by suite, so with known durations a few orders are simulated.
    """
    known = [load.seconds for load in loads if load.seconds]
    if not known or len(loads) > _MAX_FILES_SIMULATED:
        return next(_orders(loads))
    typical = statistics.median(known)
    loads = [replace(load, seconds=load.seconds or typical) for load in loads]
    work = sum(load.seconds * load.fraction * load.need.devices for load in loads) / cards
    good_enough = _GOOD_ENOUGH * max(work, *known)
    shortest, best, straggler = math.inf, loads, loads[0]
    for order in _orders(loads):
        seconds, last = simulate(order, new_scheduler())
        if seconds < shortest:
            shortest, best, straggler = seconds, order, last
        if shortest <= good_enough:
            return best
    order = best
    for _ in range(_REPAIRS):
        # The file that ended last goes half way to the front.
        others = [load for load in order if load is not straggler]
        position = order.index(straggler) // 2
        order = [*others[:position], straggler, *others[position:]]
        seconds, straggler = simulate(order, new_scheduler())
        if seconds < shortest:
            shortest, best = seconds, order
    return best


def simulate(order: Sequence[Load], scheduler: Scheduler) -> tuple[float, Load]:
    """Returns how long the loads would take in this order, and which would end last."""
    by_reservation = {load.need.reservation: load for load in order}
    for load in order:
        scheduler.submit(load.need)
    now, last = 0.0, order[0].need.reservation
    ends: list[tuple[float, int]] = []
    while True:
        while placement := scheduler.place_next():
            end = now + by_reservation[placement.reservation].seconds
            heapq.heappush(ends, (end, placement.reservation))
        if not ends:
            return now, by_reservation[last]
        now, last = heapq.heappop(ends)
        scheduler.finish(last)


def _orders(loads: Sequence[Load]) -> Iterator[list[Load]]:
    for large in (0.5, 0.99, 0.75, 0.25, 1):
        for is_wide_first in (False, True):
            yield _ordered(loads, large, is_wide_first)


def _ordered(loads: Sequence[Load], large: float, is_wide_first: bool) -> list[Load]:
    def rank(load: Load) -> tuple[float, int, float]:
        is_large = load.fraction > large
        width = load.need.devices if is_large or is_wide_first else 0
        return -load.fraction if is_large else 0, -width, -load.seconds

    return sorted(loads, key=rank)

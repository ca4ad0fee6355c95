"""Where to cut a running unit, so that idle slots finish its file sooner. Decisions only."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from testlanes.execute.work import Unit
from testlanes.model.events import Cut, Pace, Splittable
from testlanes.runner.reservations import Reservations
from testlanes.runner.state import RunState

# Less work than this is not worth a message, even to a process that is already running.
_MIN_SECONDS_PER_HELPER = 0.3


@dataclass
class _Running:
    unit: Unit
    tests: tuple[str, ...]
    cut_points: tuple[int, ...]
    pace: Pace | None = None


class Splitter:
    """Splits running units, one at a time, so that no idle slot is counted twice."""

    def __init__(self, reservations: Reservations, state: RunState) -> None:
        self._reservations, self._state = reservations, state
        self._running: dict[int, _Running] = {}
        self._pending_cut: tuple[int, list[int]] | None = None

    def note_offer(self, offer: Splittable) -> None:
        unit = self._reservations.placed[offer.reservation].work
        assert isinstance(unit, Unit)
        self._running[offer.reservation] = _Running(unit, offer.tests, offer.cut_points)

    def note_end(self, reservation: int) -> None:
        self._running.pop(reservation, None)
        if self._pending_cut and self._pending_cut[0] == reservation:
            self._pending_cut = None

    def choose(self, pace: Pace) -> tuple[Unit, int] | None:
        """Returns the unit and the position to cut at, if idle slots should take its last tests."""
        running = self._running[pace.reservation]
        running.pace = pace
        if self._pending_cut or not (cuts := self._cuts(pace.reservation)):
            return None
        # A unit with more time left is cut first, when it next reports its pace.
        own = seconds_left(pace, len(running.tests))
        for reservation, other in self._running.items():
            has_more_left = other.pace and seconds_left(other.pace, len(other.tests)) > own
            if has_more_left and self._cuts(reservation):
                return None
        self._pending_cut = pace.reservation, cuts
        return running.unit, cuts[0]

    def note_answer(self, cut: Cut) -> None:
        assert self._pending_cut is not None
        (reservation, positions), self._pending_cut = self._pending_cut, None
        running = self._running[reservation]
        if cut.is_taken and running.pace:
            job, request = running.unit.job, running.unit.request
            ledger = self._state.ledgers[job.id]
            ledger.split(request, running.tests, positions, running.pace.elapsed)
            running.tests = running.tests[: positions[0]]
            self._reservations.hand_out_tail(self._reservations.placed[reservation], job)

    def _cuts(self, reservation: int) -> list[int]:
        running = self._running[reservation]
        pace = running.pace
        assert pace is not None
        placed = self._reservations.placed[reservation]
        helpers, are_new = self._reservations.helpers_for(placed, running.unit)
        cost = pace.cost + (pace.reopening if are_new else 0)
        return choose_cuts(pace, running.cut_points, len(running.tests), helpers, cost)


def seconds_left(pace: Pace, end: int) -> float:
    return (end - pace.done) * pace.seconds_per_test


def choose_cuts(
    pace: Pace, cut_points: Sequence[int], end: int, helpers: int, cost: float
) -> list[int]:
    """Returns the position at which each helper starts. The unit has the tests up to `end`.

    A helper first spends `cost` seconds on imports and fixtures, so its tests must take longer.
    """
    # The process is in one test, and has claimed the next.
    first_free = bisect.bisect_left(cut_points, pace.done + 2)
    free = cut_points[first_free : bisect.bisect_left(cut_points, end)]
    min_seconds = max(cost, _MIN_SECONDS_PER_HELPER)
    for count in range(min(helpers, len(free)), 0, -1):
        # With this much each, the helpers and the process itself all end together.
        seconds_each = (seconds_left(pace, end) - cost) / (count + 1)
        if seconds_each <= min_seconds:
            continue
        tests_each = seconds_each / pace.seconds_per_test
        cuts = sorted({_nearest(free, end - number * tests_each) for number in range(1, count + 1)})
        sizes = [stop - start for start, stop in zip(cuts, [*cuts[1:], end], strict=True)]
        if min(sizes) * pace.seconds_per_test > min_seconds:
            return cuts
    return []


def _nearest(points: Sequence[int], position: float) -> int:
    after = bisect.bisect_left(points, position)
    return min(points[max(after - 1, 0) : after + 1], key=lambda point: abs(point - position))

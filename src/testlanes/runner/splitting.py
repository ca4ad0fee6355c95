"""Where to cut a running unit, so that idle slots finish its file sooner. Decisions only."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from testlanes.execute.work import Unit
from testlanes.model.events import Cut, Pace, Splittable
from testlanes.runner.reservations import Tickets
from testlanes.runner.state import Accounts

# A share that is shorter is not worth a message, even to a process that is running.
_SHORTEST_SHARE = 0.3


@dataclass
class _Running:
    unit: Unit
    tests: tuple[str, ...]
    cut_points: tuple[int, ...]
    pace: Pace | None = None


class Splitter:
    """One cut is under way at a time, so that no idle slot is counted twice."""

    def __init__(self, tickets: Tickets, accounts: Accounts) -> None:
        self._tickets, self._accounts = tickets, accounts
        self._running: dict[int, _Running] = {}
        self._asked: tuple[int, list[int]] | None = None

    def note_offer(self, offer: Splittable) -> None:
        unit = self._tickets.placed[offer.ticket].work
        assert isinstance(unit, Unit)
        self._running[offer.ticket] = _Running(unit, offer.tests, offer.cut_points)

    def note_end(self, ticket: int) -> None:
        self._running.pop(ticket, None)
        if self._asked and self._asked[0] == ticket:
            self._asked = None

    def choose(self, pace: Pace) -> tuple[Unit, int] | None:
        """The unit and the position to cut at, if idle slots should take over its last tests."""
        running = self._running[pace.ticket]
        running.pace = pace
        if self._asked or not (cuts := self._cuts(pace.ticket)):
            return None
        # The unit with most left goes first, when its own pace comes.
        own = seconds_left(pace, len(running.tests))
        for ticket, other in self._running.items():
            if (
                other.pace
                and seconds_left(other.pace, len(other.tests)) > own
                and self._cuts(ticket)
            ):
                return None
        self._asked = pace.ticket, cuts
        return running.unit, cuts[0]

    def note_answer(self, cut: Cut) -> None:
        assert self._asked is not None
        (ticket, positions), self._asked = self._asked, None
        running = self._running[ticket]
        if cut.is_taken and running.pace:
            job, order = running.unit.job, running.unit.order
            self._accounts.ledgers[job.id].cut(
                order, running.tests, positions, running.pace.elapsed
            )
            running.tests = running.tests[: positions[0]]
            self._tickets.hand_out_tail(self._tickets.placed[ticket], job)

    def _cuts(self, ticket: int) -> list[int]:
        running = self._running[ticket]
        pace = running.pace
        assert pace is not None
        helpers, are_new = self._tickets.helpers_for(self._tickets.placed[ticket], running.unit)
        cost = pace.cost + (pace.reopening if are_new else 0)
        return choose_cuts(pace, running.cut_points, len(running.tests), helpers, cost)


def seconds_left(pace: Pace, end: int) -> float:
    return (end - pace.done) * pace.seconds_per_test


def choose_cuts(
    pace: Pace, cut_points: Sequence[int], end: int, helpers: int, cost: float
) -> list[int]:
    """The position at which each helper starts, in order. The unit has the tests up to `end`.

    A helper first spends `cost` seconds on imports and fixtures, so its share must be longer.
    """
    # The process is in one test, and has claimed the next.
    free = cut_points[
        bisect.bisect_left(cut_points, pace.done + 2) : bisect.bisect_left(cut_points, end)
    ]
    worth = max(cost, _SHORTEST_SHARE)
    for count in range(min(helpers, len(free)), 0, -1):
        # So that the helpers and the process itself all end together.
        share = (seconds_left(pace, end) - cost) / (count + 1)
        if share <= worth:
            continue
        tests_each = share / pace.seconds_per_test
        cuts = sorted({_nearest(free, end - number * tests_each) for number in range(1, count + 1)})
        sizes = [stop - start for start, stop in zip(cuts, [*cuts[1:], end], strict=True)]
        if min(sizes) * pace.seconds_per_test > worth:
            return cuts
    return []


def _nearest(points: Sequence[int], position: float) -> int:
    after = bisect.bisect_left(points, position)
    return min(points[max(after - 1, 0) : after + 1], key=lambda point: abs(point - position))

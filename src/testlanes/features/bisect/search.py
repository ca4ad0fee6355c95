"""Finds which of the things that come before a test changes its outcome. Decisions only."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Cause = TypeVar("Cause", bound=Hashable)

# A test that fails half of the time passes all these for a steady one once in 500 searches.
_RUNS_ALONE, _CONFIRMATIONS = 4, 3


@dataclass(frozen=True)
class Conclusion(Generic[Cause]):
    verdict: Literal["one", "two", "many", "flaky", "same"]
    alone: str
    in_company: str
    culprits: Sequence[Cause] = ()


def search(
    outcome_after: Callable[[Sequence[Cause]], str], companies: Sequence[Callable[[], list[Cause]]]
) -> Conclusion[Cause]:
    """`companies` give ever more causes. The first that changes the outcome is searched."""
    alone = outcome_after([])
    for _ in range(_RUNS_ALONE - 1):
        if (other := outcome_after([])) != alone:
            return Conclusion("flaky", alone, other)

    def changes(causes: Sequence[Cause]) -> bool:
        return outcome_after(causes) != alone

    causes = next((it for company in companies if (it := company()) and changes(it)), None)
    if causes is None:
        return Conclusion("same", alone, alone)
    culprits = [_by_halves(causes, changes)]
    if not changes(culprits):
        # Its company may be in the other half.
        last = _end_of_shortest_start(causes, [], changes)
        culprits = [causes[last]]
        if last and not changes(culprits):
            culprits.insert(0, causes[_end_of_shortest_start(causes[:last], culprits, changes)])
    confirmed = [outcome_after(culprits) for _ in range(_CONFIRMATIONS)]
    if set(confirmed) == {alone}:
        confirmed, culprits = [outcome_after(causes) for _ in range(_CONFIRMATIONS)], []
    controls = [outcome_after([]) for _ in range(_CONFIRMATIONS)]
    if alone in confirmed or set(controls) != {alone}:
        return Conclusion(
            "flaky", alone, next((it for it in (*confirmed, *controls) if it != alone), "")
        )
    verdicts: tuple[Literal["many", "one", "two"], ...] = ("many", "one", "two")
    return Conclusion(verdicts[len(culprits)], alone, confirmed[0], culprits)


def _by_halves(causes: Sequence[Cause], changes: Callable[[Sequence[Cause]], bool]) -> Cause:
    """If one is enough. All its runs together take as long as the causes once."""
    while len(causes) > 1:
        middle = len(causes) // 2
        causes = causes[:middle] if changes(causes[:middle]) else causes[middle:]
    return causes[0]


def _end_of_shortest_start(
    causes: Sequence[Cause], then: Sequence[Cause], changes: Callable[[Sequence[Cause]], bool]
) -> int:
    too_short, enough = 0, len(causes)
    while enough - too_short > 1:
        middle = (too_short + enough) // 2
        if changes([*causes[:middle], *then]):
            enough = middle
        else:
            too_short = middle
    return enough - 1

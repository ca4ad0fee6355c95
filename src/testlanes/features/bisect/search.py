"""Finds which of the things that come before a test changes its outcome. Decisions only."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

_Suspect = TypeVar("_Suspect", bound=Hashable)

# A test that fails half of the time passes all these for a steady one once in 500 searches.
_RUNS_ALONE, _CONFIRMATIONS = 4, 3


@dataclass(frozen=True)
class Conclusion(Generic[_Suspect]):
    verdict: Literal["one", "two", "many", "flaky", "same"]
    alone: str
    in_company: str
    culprits: Sequence[_Suspect] = ()


def search(
    outcome_after: Callable[[Sequence[_Suspect]], str],
    suspect_lists: Sequence[Callable[[], list[_Suspect]]],
) -> Conclusion[_Suspect]:
    """`companies` give ever more causes. The first that changes the outcome is searched."""
    alone = outcome_after([])
    for _ in range(_RUNS_ALONE - 1):
        if (other := outcome_after([])) != alone:
            return Conclusion("flaky", alone, other)

    def changes(suspects: Sequence[_Suspect]) -> bool:
        return outcome_after(suspects) != alone

    suspects = next((it for company in suspect_lists if (it := company()) and changes(it)), None)
    if suspects is None:
        return Conclusion("same", alone, alone)
    culprits = [_bisect(suspects, changes)]
    if not changes(culprits):
        # Its company may be in the other half.
        last = _end_of_shortest_prefix(suspects, [], changes)
        culprits = [suspects[last]]
        if last and not changes(culprits):
            culprits.insert(
                0, suspects[_end_of_shortest_prefix(suspects[:last], culprits, changes)]
            )
    confirmed = [outcome_after(culprits) for _ in range(_CONFIRMATIONS)]
    if set(confirmed) == {alone}:
        confirmed, culprits = [outcome_after(suspects) for _ in range(_CONFIRMATIONS)], []
    controls = [outcome_after([]) for _ in range(_CONFIRMATIONS)]
    if alone in confirmed or set(controls) != {alone}:
        return Conclusion(
            "flaky", alone, next((it for it in (*confirmed, *controls) if it != alone), "")
        )
    verdicts: tuple[Literal["many", "one", "two"], ...] = ("many", "one", "two")
    return Conclusion(verdicts[len(culprits)], alone, confirmed[0], culprits)


def _bisect(
    suspects: Sequence[_Suspect], changes: Callable[[Sequence[_Suspect]], bool]
) -> _Suspect:
    """If one is enough. All its runs together take as long as the causes once."""
    while len(suspects) > 1:
        middle = len(suspects) // 2
        suspects = suspects[:middle] if changes(suspects[:middle]) else suspects[middle:]
    return suspects[0]


def _end_of_shortest_prefix(
    suspects: Sequence[_Suspect],
    then: Sequence[_Suspect],
    changes: Callable[[Sequence[_Suspect]], bool],
) -> int:
    too_short, enough = 0, len(suspects)
    while enough - too_short > 1:
        middle = (too_short + enough) // 2
        if changes([*suspects[:middle], *then]):
            enough = middle
        else:
            too_short = middle
    return enough - 1

"""Finds which of the tests and imports before a test changes its outcome. No I/O."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

_Suspect = TypeVar("_Suspect", bound=Hashable)
_ChangesOutcome = Callable[[Sequence[_Suspect]], bool]

# With these counts, a test that fails half of the time is taken for steady once in 500 searches.
_RUNS_ALONE, _CONFIRMATIONS = 4, 3


@dataclass(frozen=True)
class Conclusion(Generic[_Suspect]):
    # "one", "two" and "many" count the culprits that it takes to change the outcome.
    verdict: Literal["one", "two", "many", "flaky", "same"]
    alone: str
    in_company: str
    culprits: Sequence[_Suspect] = ()


def search(
    outcome_after: Callable[[Sequence[_Suspect]], str],
    suspect_lists: Sequence[Callable[[], list[_Suspect]]],
) -> Conclusion[_Suspect]:
    """Searches the first of the ever larger `suspect_lists` that changes the test's outcome."""
    alone = outcome_after([])
    for _ in range(_RUNS_ALONE - 1):
        if (other := outcome_after([])) != alone:
            return Conclusion("flaky", alone, other)

    def changes(suspects: Sequence[_Suspect]) -> bool:
        return outcome_after(suspects) != alone

    for make_list in suspect_lists:
        if (suspects := make_list()) and changes(suspects):
            break
    else:
        return Conclusion("same", alone, alone)
    culprits = [_bisect(suspects, changes)]
    if not changes(culprits):
        # No single suspect was enough: a second culprit may lie in the other half.
        last = _end_of_shortest_prefix(suspects, [], changes)
        culprits = [suspects[last]]
        if last and not changes(culprits):
            first = _end_of_shortest_prefix(suspects[:last], culprits, changes)
            culprits.insert(0, suspects[first])
    confirmed = [outcome_after(culprits) for _ in range(_CONFIRMATIONS)]
    if set(confirmed) == {alone}:
        confirmed, culprits = [outcome_after(suspects) for _ in range(_CONFIRMATIONS)], []
    controls = [outcome_after([]) for _ in range(_CONFIRMATIONS)]
    if alone in confirmed or set(controls) != {alone}:
        other = next((it for it in (*confirmed, *controls) if it != alone), "")
        return Conclusion("flaky", alone, other)
    verdicts: tuple[Literal["many", "one", "two"], ...] = ("many", "one", "two")
    return Conclusion(verdicts[len(culprits)], alone, confirmed[0], culprits)


def _bisect(suspects: Sequence[_Suspect], changes: _ChangesOutcome[_Suspect]) -> _Suspect:
    """Returns the culprit, if one is enough. All steps together run each suspect about once."""
    while len(suspects) > 1:
        middle = len(suspects) // 2
        suspects = suspects[:middle] if changes(suspects[:middle]) else suspects[middle:]
    return suspects[0]


def _end_of_shortest_prefix(
    suspects: Sequence[_Suspect], then: Sequence[_Suspect], changes: _ChangesOutcome[_Suspect]
) -> int:
    """Returns the last index of the shortest prefix that, with `then`, changes the outcome."""
    too_short, enough = 0, len(suspects)
    while enough - too_short > 1:
        middle = (too_short + enough) // 2
        if changes([*suspects[:middle], *then]):
            enough = middle
        else:
            too_short = middle
    return enough - 1

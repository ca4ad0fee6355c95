"""The exits that a run still owes. Decisions only.

A process that dies in a test never exits, and a failed test can hide what a session's hooks make of
the others. If retries then redeem each failure, nothing has shown that those tests end well
together. So they run once more.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from testlanes.execute.verdict import Verdict

# The keys of the tests that one process ran, by job.
Company = dict[int, list[str]]


class OwedExits:
    """Processes are known by their reservations."""

    def __init__(self) -> None:
        self._running: dict[int, Company] = defaultdict(dict)
        self._with_failures: set[int] = set()
        self._owed: list[Company] = []

    def note_tests(self, reservation: int, job: int, verdict: Verdict) -> None:
        self._running[reservation].setdefault(job, []).extend(verdict.tests)
        if any(test.outcome.is_failure for test in verdict.tests.values()):
            self._with_failures.add(reservation)

    def note_end(self, reservation: int, hides_exit: bool) -> None:
        company = self._running.pop(reservation, {})
        # A test that was alone has its exit witnessed by its own retry.
        has_company = sum(map(len, company.values())) > 1
        if hides_exit and has_company and reservation in self._with_failures:
            self._owed.append(company)
        self._with_failures.discard(reservation)

    def take_due(
        self, is_done: Callable[[int], bool], is_red: Callable[[int], bool]
    ) -> Iterator[tuple[int, list[str]]]:
        """The tests to run again. Where a failure stands, the run is red without them."""
        due: Company = defaultdict(list)
        waiting = []
        for company in self._owed:
            if not all(map(is_done, company)):
                waiting.append(company)
            elif not any(map(is_red, company)):
                for job, keys in company.items():
                    due[job] += keys
        self._owed = waiting
        yield from due.items()

"""The tests that a run still owes a process together. Decisions only.

A process that dies in a test never exits, and a failed test can hide what a session's hooks make of
the others. If retries or `[[known]]` then redeem each failure, nothing has shown that those tests
end well together. Nor does a pass alone show that a crash has not come from the tests before it. So
they run once more.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from testlanes.execute.facts.verdict import Verdict


@dataclass
class Company:
    # The keys of the tests that one process ran, by job, in their order.
    tests: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    # The jobs and keys of those that may have died of what an earlier one did.
    victims: set[tuple[int, str]] = field(default_factory=set)


class OwedExits:
    """Processes are known by their reservations."""

    def __init__(self) -> None:
        self._running: dict[int, Company] = defaultdict(Company)
        self._owed: list[Company] = []
        # It grows whenever `awaits` may have become false for a job.
        self.changes = 0

    def awaits(self, job: int) -> bool:
        return any(job in company.tests for company in (*self._running.values(), *self._owed))

    def note_eviction(self, reservation: int) -> None:
        if company := self._running.pop(reservation, None):
            self._owed.append(company)

    def note_tests(self, reservation: int, job: int, verdict: Verdict) -> None:
        company = self._running[reservation]
        company.tests[job] += verdict.tests
        company.victims |= {(job, key) for key in verdict.victims}

    def note_end(self, reservation: int, hides_exit: bool) -> None:
        self.changes += 1
        company = self._running.pop(reservation, Company())
        # A test that was alone has its exit witnessed by its own retry.
        has_company = sum(map(len, company.tests.values())) > 1
        if has_company and (company.victims or hides_exit):
            self._owed.append(company)

    def take_due(
        self,
        is_done: Callable[[int], bool],
        is_red: Callable[[int], bool],
        is_redeemed: Callable[[int, str], bool],
    ) -> Company:
        """The tests to run again. Where a failure stands, the run is red whatever their exit."""
        due, waiting = Company(), []
        for company in self._owed:
            if not all(map(is_done, company.tests)):
                waiting.append(company)
                continue
            victims = {victim for victim in company.victims if is_redeemed(*victim)}
            if victims or not any(map(is_red, company.tests)):
                due.victims |= victims
                for job, keys in company.tests.items():
                    due.tests[job] += keys
        self.changes += len(self._owed) - len(waiting)
        self._owed = waiting
        return due

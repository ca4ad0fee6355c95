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
class ProcessTests:
    # The keys of the tests that one process ran, by job, in their order.
    tests: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    # The jobs and keys of those that may have died of what an earlier one did.
    victims: set[tuple[int, str]] = field(default_factory=set)


class OwedExits:
    """Processes are known by their reservations."""

    def __init__(self) -> None:
        self._running: dict[int, ProcessTests] = defaultdict(ProcessTests)
        self._owed: list[ProcessTests] = []
        # It grows whenever `awaits` may have become false for a job.
        self.changes = 0

    def awaits(self, job: int) -> bool:
        return any(
            job in process_tests.tests for process_tests in (*self._running.values(), *self._owed)
        )

    def note_eviction(self, reservation: int) -> None:
        if process_tests := self._running.pop(reservation, None):
            self._owed.append(process_tests)

    def note_tests(self, reservation: int, job: int, verdict: Verdict) -> None:
        process_tests = self._running[reservation]
        process_tests.tests[job] += verdict.tests
        process_tests.victims |= {(job, key) for key in verdict.victims}

    def note_end(self, reservation: int, hides_exit: bool) -> None:
        self.changes += 1
        process_tests = self._running.pop(reservation, ProcessTests())
        # A test that was alone has its exit witnessed by its own retry.
        has_several_tests = sum(map(len, process_tests.tests.values())) > 1
        if has_several_tests and (process_tests.victims or hides_exit):
            self._owed.append(process_tests)

    def take_due(
        self,
        is_done: Callable[[int], bool],
        is_red: Callable[[int], bool],
        has_passed_on_retry: Callable[[int, str], bool],
    ) -> ProcessTests:
        """The tests to run again. Where a failure stands, the run is red whatever their exit."""
        due, waiting = ProcessTests(), []
        for process_tests in self._owed:
            if not all(map(is_done, process_tests.tests)):
                waiting.append(process_tests)
                continue
            victims = {victim for victim in process_tests.victims if has_passed_on_retry(*victim)}
            if victims or not any(map(is_red, process_tests.tests)):
                due.victims |= victims
                for job, keys in process_tests.tests.items():
                    due.tests[job] += keys
        self.changes += len(self._owed) - len(waiting)
        self._owed = waiting
        return due

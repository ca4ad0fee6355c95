"""Decides which tests need an exit check: one more run together, to see how their process exits.

A process that dies in a test never exits, and a failed test can hide what a session's hooks make of
the others. If retries or `[[known]]` then excuse each failure, nothing has shown that those tests
end well together. Nor does a pass alone show that a crash did not come from the tests before it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from testlanes.execute.facts.verdict import Verdict


@dataclass
class ProcessTests:
    # The keys of the tests that one process ran, by job, in their order.
    tests: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    # The job and key of each test that may have died of what an earlier test did.
    victims: set[tuple[int, str]] = field(default_factory=set)


class OwedExits:
    """Tracks the tests of each running process, by reservation, and the exits still unseen."""

    def __init__(self) -> None:
        self._running: dict[int, ProcessTests] = defaultdict(ProcessTests)
        self._owed: list[ProcessTests] = []
        # A counter that grows whenever `awaits` may have become false for a job.
        self.changes = 0

    def awaits(self, job: int) -> bool:
        return any(job in process.tests for process in (*self._running.values(), *self._owed))

    def note_eviction(self, reservation: int) -> None:
        if process := self._running.pop(reservation, None):
            self._owed.append(process)

    def note_tests(self, reservation: int, job: int, verdict: Verdict) -> None:
        process = self._running[reservation]
        process.tests[job] += verdict.tests
        process.victims |= {(job, key) for key in verdict.victims}

    def note_end(self, reservation: int, hides_exit: bool) -> None:
        self.changes += 1
        process = self._running.pop(reservation, ProcessTests())
        # The retry of a test that ran alone shows its exit anyway.
        has_several_tests = sum(map(len, process.tests.values())) > 1
        if has_several_tests and (process.victims or hides_exit):
            self._owed.append(process)

    def take_due(
        self,
        is_done: Callable[[int], bool],
        is_red: Callable[[int], bool],
        has_passed_on_retry: Callable[[int, str], bool],
    ) -> ProcessTests:
        """Returns the tests to run again now. Where a failure stands, the run is red anyway."""
        due, waiting = ProcessTests(), []
        for process in self._owed:
            if not all(map(is_done, process.tests)):
                waiting.append(process)
                continue
            victims = {victim for victim in process.victims if has_passed_on_retry(*victim)}
            if victims or not any(map(is_red, process.tests)):
                due.victims |= victims
                for job, keys in process.tests.items():
                    due.tests[job] += keys
        self.changes += len(self._owed) - len(waiting)
        self._owed = waiting
        return due

"""The record of a file in a run: its attempts so far, and its waiting and running requests."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from testlanes.execute.facts.verdict import Verdict
from testlanes.model.plan import Job, RunRequest, Try
from testlanes.model.results import Attempt, Fault, FileResult, Reason, Status
from testlanes.runner.attempts import Entry, FileLog, Keys
from testlanes.runner.file_results import result_of
from testlanes.runner.next_tries import Rest, exit_check, inseparable_from, next_retry, rest_after


class Ledger:
    """A file's ledger. It starts with a resumed run's `earlier` entries; `keep` saves new ones."""

    def __init__(
        self,
        job: Job,
        earlier: Sequence[Entry] = (),
        keep: Callable[[Entry], None] = lambda _: None,
    ) -> None:
        self._job, self._keep = job, keep
        self._log = FileLog(earlier, job.settings.retry_rule)
        self._waiting: deque[RunRequest] = deque()
        # By the number of each waiting or running request: the tests that remain for it and for the
        # requests that follow from it. None is all that the file selects.
        self._remaining: dict[int, Keys | None] = {}
        self._numbers = itertools.count(1)
        self._attempt_of_request: dict[int, int] = {}
        # Pruning stops once a process that collected only its own tests has failed to find them.
        self._may_prune = True
        # The tests retried since the last `retry-delay`. A single pause serves them all.
        self._retried_since_pause: set[Keys | None] = set()
        self._add_request(Try(), "first", None, spent=0)

    @property
    def is_settled(self) -> bool:
        return not self._remaining

    def take(self) -> RunRequest | None:
        return self._waiting.popleft() if self._waiting else None

    def result(self, stopped_because: str = "") -> FileResult:
        job = self._job
        return result_of(self._log, job.path, job.lane, job.part, stopped_because)

    def record(self, request: RunRequest, facts: Verdict, attempt: Attempt) -> None:
        """Appends an attempt, and requests what follows: the rest of its try, or a retry."""
        remaining = self._remaining.pop(request.number)
        self._attempt_of_request[request.number] = len(self._log.attempts)
        # Only a process that had the whole file to itself knows all that the file selects.
        kept = facts if remaining is None else replace(facts, selected=None)
        of_try, is_whole = request.of_try, request.only is None
        self._append(Entry(of_try=of_try, facts=kept, attempt=attempt, is_of_whole_file=is_whole))
        was_overpruned = request.may_prune and _lacks_tests(request, facts)
        self._may_prune &= not was_overpruned
        this_try = self._log.tries[of_try.number]
        rest = rest_after(this_try, remaining, facts, was_overpruned, self._job.settings)
        if isinstance(rest, Rest):
            spent = request.spent + attempt.duration
            self._add_request(this_try.asked, rest.reason, rest.tests, spent)
        elif rest:
            self._append(rest)
        if self.is_settled:
            self._begin_try(next_retry(self._log, self._job.settings.retries))

    def record_cut_short(
        self, request: RunRequest, facts: Verdict, attempt: Attempt | None
    ) -> RunRequest:
        """Keeps an evicted or lost process's red facts. Returns a request for all its tests."""
        red = facts.red_facts()
        if attempt or red.tests or red.faults:
            attempt = replace(attempt, fault=red.fault) if attempt else None
            self._append(Entry(of_try=request.of_try, facts=red, attempt=attempt))
        remaining = self._remaining.pop(request.number)
        self._add_request(request.of_try, request.reason, remaining, request.spent)
        return self._waiting.pop()

    def record_exit(self, request: RunRequest, facts: Verdict, end: Attempt | None) -> None:
        """Appends the exit of the shared process whose last unit was this request."""
        facts = Verdict(
            selected=None,
            faults=facts.faults,
            allowed_exit=facts.allowed_exit,
            is_shared_fault=True,
        )
        index = self._attempt_of_request[request.number]
        self._append(Entry(of_try=request.of_try, facts=facts, attempt=end, ends_attempt=index))

    def record_lost_exit(self, request: RunRequest) -> None:
        message = "the process that served it was lost before it could end, so its exit is unknown"
        fault = Fault(status=Status.ERROR, message=message)
        self.record_exit(request, Verdict(selected=None, faults=(fault,)), None)

    def record_fault(self, fault: Fault) -> None:
        """Appends a fault that belongs to no single attempt."""
        facts = Verdict(selected=None, faults=(fault,))
        self._append(Entry(of_try=self._log.tries[-1].asked, facts=facts))

    def check_exit(
        self, keys: Collection[str], victims: Collection[str], has_other_files: bool
    ) -> None:
        self._begin_try(exit_check(self._log, keys, victims, has_other_files))

    def split(
        self, request: RunRequest, tests: Keys, positions: Sequence[int], elapsed: float
    ) -> None:
        """Cuts a running request's `tests` at these positions. All but the first part wait."""
        if self._remaining[request.number] is None:
            self._append(Entry(of_try=request.of_try, facts=Verdict(selected=tests)))
        given = set(tests[positions[0] :])
        remaining = self._remaining[request.number] or tests
        self._remaining[request.number] = tuple(key for key in remaining if key not in given)
        for start, end in itertools.pairwise([*positions, len(tests)]):
            self._add_request(request.of_try, "split", tests[start:end], request.spent + elapsed)

    def halve_waiting(self) -> None:
        """Divides a waiting request in two. Under `--isolate test`, this is how a file splits."""
        collection = self._log.tries[0].collection
        block_starts = collection.block_starts if collection else ()
        for request in self._waiting:
            remaining = self._remaining[request.number] or ()
            starts = [at for at, key in enumerate(remaining) if at and key in block_starts]
            if starts and request.of_try.purpose != "test retry":
                middle = min(starts, key=lambda start: abs(start - len(remaining) / 2))
                self._remaining[request.number] = remaining[:middle]
                self._add_request(request.of_try, "split", remaining[middle:], request.spent)
                return

    def _append(self, entry: Entry) -> None:
        self._log.append(entry)
        self._keep(entry)

    def _begin_try(self, asked: Try | None) -> None:
        if asked:
            self._append(Entry(of_try=asked))
            self._add_request(asked, "retry", asked.tests, spent=0, delay=self._delay_before(asked))

    def _delay_before(self, asked: Try) -> float:
        """Returns the pause before this try: one for each round of retries, however many failed."""
        if not asked.is_retry:
            return 0
        retried = self._retried_since_pause
        has_file_retry = asked.tests is None or None in retried
        begins_a_round = not retried or has_file_retry or asked.tests in retried
        if begins_a_round:
            retried.clear()
        retried.add(asked.tests)
        return self._job.settings.retry_delay if begins_a_round else 0

    def _add_request(
        self, of_try: Try, reason: Reason, remaining: Keys | None, spent: float, delay: float = 0
    ) -> None:
        number, only = next(self._numbers), remaining
        self._remaining[number] = remaining
        isolates = self._job.settings.isolate == "test"
        if remaining and isolates:
            first_group = inseparable_from(remaining[0], self._log)
            only = tuple(key for key in first_group if key in remaining)
        request = RunRequest(
            number=number,
            of_try=of_try,
            reason=reason,
            only=only,
            first_only=isolates,
            may_prune=self._may_prune and remaining is not None,
            spent=spent,
            delay=delay,
        )
        self._waiting.append(request)


def _lacks_tests(request: RunRequest, facts: Verdict) -> bool:
    """Returns whether a process without a fault did not find all that it was to run."""
    if facts.selected is None or facts.faults or facts.forbids_restart:
        return False
    return not set(facts.selected).issuperset(request.only or ())

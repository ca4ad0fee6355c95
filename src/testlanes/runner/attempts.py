"""A file's attempts, in order. They are appended and never edited, and hold all that is known.

A *try* is one go through the file, or through some of its tests. It may take several attempts, as
when a crash, a split or an eviction cuts a process short.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from testlanes.execute.facts.verdict import Verdict
from testlanes.model.plan import Try
from testlanes.model.results import Attempt, CaseResult, Fault, Outcome, Status
from testlanes.model.settings import RetryKind, RetryRule

Keys = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Entry:
    """The facts of one attempt. Without `attempt`, they are the runner's own, not a process's."""

    of_try: Try = field(default_factory=Try)
    facts: Verdict = field(default_factory=lambda: Verdict(selected=None))
    attempt: Attempt | None = None
    # The process was asked to collect the whole file.
    is_of_whole_file: bool = False
    # If the entry is the exit of a shared process: the index of the last attempt that it served.
    ends_attempt: int | None = None
    # Why the rest of the try is not run.
    gave_up_because: str = ""


@dataclass(frozen=True, kw_only=True)
class RedFact:
    """A test's failure, with the test's key; or a fault of a process, with no key."""

    what: CaseResult | Fault
    key: str | None
    seen_in: Try
    # A test took the blame for a fixture that other tests have set up or used.
    is_stand_in: bool = False
    # Other files of a shared process may be the cause.
    is_shared: bool = False
    # `retry-on` and `retry-match` allow a retry.
    fits_retry_rule: bool = True
    # The fault is an unclean exit that `allow-at-exit` lists.
    is_allowed_exit: bool = False


@dataclass
class TryLog:
    """What the attempts of one try have shown together."""

    asked: Try
    selected: Keys = ()
    # The worst result of each test.
    tests: dict[str, CaseResult] = field(default_factory=dict)
    has_fault: bool = False
    # The facts of the process that has collected the file.
    collection: Verdict | None = None
    restarts: int = 0
    is_over: bool = False
    gave_up_because: str = ""

    def lacks(self, keys: Iterable[str]) -> Keys:
        return tuple(key for key in keys if key not in self.tests)


class FileLog:
    """The entries, and views of them that `append` keeps current."""

    def __init__(self, entries: Iterable[Entry] = (), retry_rule: RetryRule | None = None) -> None:
        self._retry_rule = retry_rule or RetryRule()
        self.entries: list[Entry] = []
        self.attempts: list[Attempt] = []
        self.red_facts: list[RedFact] = []
        self.tries = [TryLog(Try())]
        # The later tries that were asked to run a test by name, by its key.
        self._tries_of_test: dict[str, list[TryLog]] = defaultdict(list)
        self.file_retries: list[TryLog] = []
        for entry in entries:
            self.append(entry)

    def tries_with(self, key: str) -> list[TryLog]:
        tries = [self.tries[0], *self.file_retries, *self._tries_of_test.get(key, ())]
        return sorted(tries, key=lambda it: it.asked.number)

    def append(self, entry: Entry) -> None:
        self.entries.append(entry)
        facts, this_try, index = entry.facts, self._log_of(entry.of_try), self._add_attempt(entry)
        for key, found in facts.tests.items():
            test = replace(found, attempt=index)
            this_try.tests[key] = max(this_try.tests.get(key, test), test, key=_severity)
            if test.outcome.is_failure or (test.known and test.known.happened.is_failure):
                self.red_facts.append(self._fact_of_test(entry, key, test))
        self.red_facts += [self._fact_of_fault(entry, fault) for fault in facts.faults]
        if allowed := facts.allowed_exit:
            fact = RedFact(what=allowed, key=None, seen_in=entry.of_try, is_allowed_exit=True)
            self.red_facts.append(fact)
        this_try.selected = facts.selected or this_try.selected
        this_try.has_fault |= bool(facts.faults)
        if entry.is_of_whole_file or (this_try.collection is None and facts.tests):
            this_try.collection = facts
        # A restart after a known failure does not count, since their list is finite.
        if facts.needs_a_restart and facts.is_red:
            this_try.restarts += 1
        this_try.is_over |= facts.forbids_restart
        this_try.gave_up_because = this_try.gave_up_because or entry.gave_up_because

    def _fact_of_test(self, entry: Entry, key: str, test: CaseResult) -> RedFact:
        kind: RetryKind = "sticky" if test.is_sticky else _retry_kind(test.outcome.value)
        # A test that died has stacks as its detail. Otherwise that is pytest's traceback, whose
        # lines of source would match too, so only the exceptions' lines count.
        lines = [it for it in test.detail.splitlines() if it.startswith("E ") or not test.phase]
        text = "\n".join([test.message, *lines, test.output])
        return RedFact(
            what=test,
            key=key,
            seen_in=entry.of_try,
            is_stand_in=key in entry.facts.stand_ins or test.is_stand_in,
            is_shared=key in entry.facts.shared_fault_tests,
            fits_retry_rule=self._retry_rule.allows(kind, text),
        )

    def _fact_of_fault(self, entry: Entry, fault: Fault) -> RedFact:
        kind = _retry_kind(fault.status.value)
        if kind != "failure" and entry.facts.failed_to_start:
            kind = "startup"
        return RedFact(
            what=fault,
            key=None,
            seen_in=entry.of_try,
            is_shared=entry.facts.is_shared_fault,
            fits_retry_rule=self._retry_rule.allows(kind, f"{fault.message}\n{fault.detail}"),
        )

    def _log_of(self, asked: Try) -> TryLog:
        if asked.number == len(self.tries):
            self.tries.append(new := TryLog(asked, selected=asked.tests or ()))
            if asked.tests is None:
                self.file_retries.append(new)
            for key in asked.tests or ():
                self._tries_of_test[key].append(new)
        return self.tries[asked.number]

    def _add_attempt(self, entry: Entry) -> int | None:
        """Returns the attempt's index among those that the file's result will have."""
        if entry.attempt is None:
            return None
        if entry.ends_attempt is None:
            self.attempts.append(entry.attempt)
            return len(self.attempts) - 1
        last_served = self.attempts[entry.ends_attempt]
        self.attempts[entry.ends_attempt] = _with_end(last_served, entry.attempt)
        return entry.ends_attempt


def _retry_kind(status: str) -> RetryKind:
    """Returns the kind of a test's outcome, or of a fault's status."""
    kinds: dict[str, RetryKind] = {Status.CRASHED.value: "crash", Status.TIMEOUT.value: "timeout"}
    return kinds.get(status, "failure")


def _severity(test: CaseResult) -> tuple[bool, bool]:
    return test.outcome.is_failure, test.outcome is Outcome.FLAKY


def _with_end(attempt: Attempt, end: Attempt) -> Attempt:
    """Returns the last attempt of a shared process, joined with that process's exit."""
    return replace(
        attempt,
        exit_code=end.exit_code,
        signal=end.signal,
        leaked=end.leaked,
        served=end.served or attempt.served,
        peak_memory=max(attempt.peak_memory, end.peak_memory),
        peak_device_memory=max(attempt.peak_device_memory, end.peak_device_memory),
        device_memory_left=end.device_memory_left,
        memory_needed=max(attempt.memory_needed, end.memory_needed),
        fault=attempt.fault or end.fault,
        allowed_exit=end.allowed_exit,
        artifacts=end.artifacts or attempt.artifacts,
        artifact_files=end.artifact_files or attempt.artifact_files,
        command=end.command if end.fault else attempt.command,
    )

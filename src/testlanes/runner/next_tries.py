"""What a file is to run next, as pure functions of its attempts and its settings."""

from collections.abc import Collection
from typing import NamedTuple

from testlanes.execute.facts.verdict import Verdict
from testlanes.model.plan import Try
from testlanes.model.results import CaseResult, Fault, Reason, Status
from testlanes.model.settings import Settings
from testlanes.runner.attempts import Entry, FileLog, Keys, TryLog
from testlanes.runner.excuses import is_sound, may_be_retried, standing_facts

_OTHER_NODE_IDS = Fault(
    status=Status.ERROR,
    message="some tests did not run: a fresh process did not collect the same node ids. Give each "
    "test an id that does not change from one process to the next.",
)


class Rest(NamedTuple):
    """The tests that a try still has to run. None is the whole file."""

    reason: Reason
    tests: Keys | None


def rest_after(
    log: TryLog, remaining: Keys | None, facts: Verdict, was_overpruned: bool, settings: Settings
) -> Rest | Entry | None:
    """Returns what a try has left to run after an attempt, or an entry that gives it up."""
    if log.asked.purpose == "test retry":
        return Rest("retry", remaining) if was_overpruned else None
    # After a fault of a shared process, a new one has none of what may have caused it.
    if facts.is_shared_fault and facts.selected is None and not log.selected:
        return Rest("resume", None)
    if remaining is None:
        remaining = facts.selected or ()
    owed = log.lacks(remaining)
    if not owed or log.is_over:
        return None
    has_got_further = any(key in facts.tests for key in remaining)
    if not (has_got_further or was_overpruned or facts.is_shared_fault):
        why = "a fresh process did not collect it again"
        lost = Verdict(selected=None, faults=(_OTHER_NODE_IDS,))
        return None if log.has_fault else Entry(of_try=log.asked, facts=lost, gave_up_because=why)
    if log.restarts > settings.max_restarts:
        why = f"the file reached its max-restarts of {settings.max_restarts}"
        return Entry(of_try=log.asked, gave_up_because=why)
    is_isolated = settings.isolate == "test" or bool(settings.isolate_by)
    return Rest("isolate" if is_isolated and not facts.needs_a_restart else "resume", owed)


def next_retry(log: FileLog, retries: int) -> Try | None:
    standing = standing_facts(log) if retries else []
    unretryable = {fact.key for fact in standing if fact.key and not may_be_retried(fact)}
    facts = [it for it in standing if may_be_retried(it) and it.key not in unretryable]
    # A fault in a test's own retry is retried along with that test, not as a file.
    has_fault = any(it.key is None and it.seen_in.purpose != "test retry" for it in facts)
    if has_fault or any(fact.is_stand_in for fact in facts):
        # A file that has passed its file-timeout, say, is not started again for an earlier fault.
        has_final_fault = any(it.key is None and not it.fits_retry_rule for it in standing)
        is_allowed = len(log.file_retries) < retries and not has_final_fault
        return Try(number=len(log.tries), purpose="file retry") if is_allowed else None
    # Each test is retried alone, so that a failure cannot poison its neighbours a second time.
    used = {fact.key: _retries_used(fact.key, log) for fact in facts if fact.key}
    due = min(used, key=used.__getitem__, default=None)
    if due is None or used[due] >= retries:
        return None
    return Try(number=len(log.tries), purpose="test retry", tests=inseparable_from(due, log))


def exit_check(
    log: FileLog, keys: Collection[str], victims: Collection[str], has_other_files: bool
) -> Try | None:
    """Returns a try that reruns these tests together to see their exit, if one is needed."""
    if not has_other_files and any(_has_ended_well(retry, log) for retry in log.file_retries):
        return None
    # Tests that would fail again are left out, since they would hide the exit again.
    wanted = set(keys).difference(_tests_that_hide_the_exit(log)).union(victims)
    selected = (key for each in (log.tries[0], *log.file_retries) for key in each.selected)
    if tests := tuple(key for key in dict.fromkeys(selected) if key in wanted):
        number, victims = len(log.tries), tuple(sorted(victims))
        return Try(number=number, purpose="exit check", tests=tests, victims=victims)
    return None


def inseparable_from(key: str, log: FileLog) -> Keys:
    """Returns the test with those that it never runs without, such as a notebook's cells."""
    for each in (*reversed(log.file_retries), log.tries[0]):
        if each.collection is None:
            continue
        for group in each.collection.inseparable:
            if key in group:
                return group
    return (key,)


def _retries_used(key: str, log: FileLog) -> int:
    """Returns how many retries the test has had since its first failure."""
    count, has_failed = 0, False
    for each in log.tries_with(key):
        if has_failed and each.asked.is_retry:
            count += 1
        has_failed |= key in each.tests and each.tests[key].outcome.is_failure
    return count


def _has_ended_well(retry: TryLog, log: FileLog) -> bool:
    has_failure = any(it.outcome.is_failure or it.is_known_failure for it in retry.tests.values())
    return is_sound(retry, log) and not has_failure


def _tests_that_hide_the_exit(log: FileLog) -> set[str]:
    """Returns the known failures, and the flaky tests that have failed in an exit check."""
    keys = {key for each in log.tries for key, it in each.tests.items() if it.is_known_failure}
    for fact in log.red_facts:
        is_ordinary = isinstance(fact.what, CaseResult) and not fact.what.may_be_a_victim
        if fact.key and is_ordinary and fact.seen_in.purpose == "exit check":
            keys.update(inseparable_from(fact.key, log))
    return keys

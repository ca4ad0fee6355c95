"""The rule for green: each selected test has a result, and each red fact has an excuse below.

Nothing else clears a fact. Whatever cuts a process short only adds attempts.
"""

from collections.abc import Callable
from typing import NamedTuple

from testlanes.execute.facts.verdict import Verdict
from testlanes.model.results import CaseResult, Fault, Outcome, Status
from testlanes.runner.attempts import FileLog, RedFact, TryLog

_PASSES = (Outcome.PASSED, Outcome.FLAKY, Outcome.XPASSED, Outcome.XFAILED)


class Excuse(NamedTuple):
    clears: type[CaseResult] | type[Fault]
    holds: Callable[[RedFact, FileLog], bool]


def _is_known(fact: RedFact, log: FileLog) -> bool:
    """A `[[known]]` entry fits the failure. Its process has judged that, so that pytest agrees."""
    return isinstance(fact.what, CaseResult) and fact.what.is_known_failure


def _has_passed_on_a_retry(fact: RedFact, log: FileLog) -> bool:
    """The test has passed in a later retry that was sound."""
    retries = [it for it in _passing_retries(fact, log) if it.asked.number > fact.seen_in.number]
    # Alone, a stand-in would pass without the fixture that failed.
    return may_be_retried(fact) and any(
        it.asked.tests is None or not fact.is_stand_in for it in retries
    )


def _was_flaky_already(fact: RedFact, log: FileLog) -> bool:
    """A test that has passed on a retry fails again, in the ordinary way, in an exit check."""
    is_ordinary = isinstance(fact.what, CaseResult) and not fact.what.may_be_a_victim
    is_in_an_exit_check = fact.seen_in.purpose == "exit check" and not fact.is_stand_in
    return (
        is_ordinary
        and is_in_an_exit_check
        and may_be_retried(fact)
        and bool(_passing_retries(fact, log))
    )


def _was_absent_from_a_retry(fact: RedFact, log: FileLog) -> bool:
    """A later retry, which was sound, has run all that the faulty try was to run."""
    seen_in, retries = fact.seen_in, log.file_retries
    if seen_in.purpose == "test retry" and seen_in.tests:
        retries = [it for it in log.tries_with(seen_in.tests[0]) if it.asked.is_retry]
    later = [it for it in retries if it.asked.number > seen_in.number]
    return may_be_retried(fact) and any(is_sound(it, log) for it in later)


def _is_allowed_at_exit(fact: RedFact, log: FileLog) -> bool:
    """`allow-at-exit` lists the way in which a process ended, after a session that was in order."""
    return fact.is_allowed_exit


EXCUSES = (
    Excuse(CaseResult, _is_known),
    Excuse(CaseResult, _has_passed_on_a_retry),
    Excuse(CaseResult, _was_flaky_already),
    Excuse(Fault, _was_absent_from_a_retry),
    Excuse(Fault, _is_allowed_at_exit),
)


def standing_facts(log: FileLog) -> list[RedFact]:
    """The red facts that have no excuse."""
    return [
        fact
        for fact in log.red_facts
        if not any(isinstance(fact.what, it.clears) and it.holds(fact, log) for it in EXCUSES)
    ]


def may_be_retried(fact: RedFact) -> bool:
    """False for what no retry can speak for."""
    if not fact.fits_retry_rule:
        return False
    if isinstance(fact.what, Fault):
        return not fact.is_shared
    # Asynchronous work may be met by another test each time.
    is_victim_again = bool(fact.seen_in.victims) and fact.what.may_be_a_victim
    is_victim_again = is_victim_again or fact.key in fact.seen_in.victims
    return not (fact.is_shared or fact.what.fails_by_passing or is_victim_again)


def is_sound(retry: TryLog, log: FileLog) -> bool:
    """It had no fault, has a result for each test that it was to run, and has not skipped all."""
    first, tests = log.tries[0], retry.tests.values()
    owed = retry.selected if retry.asked.tests else (*retry.selected, *first.selected, *first.tests)
    has_run_a_test = any(test.outcome is not Outcome.SKIPPED for test in tests)
    # Under `trust-exit-code` there are no results.
    has_passed_whole = (
        retry.collection is not None and retry.collection.bare_status is Status.PASSED
    )
    is_all_deselected = not owed and retry.collection is not None and _deselects(retry.collection)
    has_shown_enough = has_run_a_test or has_passed_whole or is_all_deselected
    return has_shown_enough and not (retry.has_fault or retry.lacks(owed))


def _deselects(collection: Verdict) -> bool:
    return bool(collection.deselected or collection.masked)


def is_a_pass(test: CaseResult | None) -> bool:
    """A retry that skips the test has shown nothing, and a known failure excuses no other."""
    return test is not None and test.outcome in _PASSES and not test.is_known_failure


def _passing_retries(fact: RedFact, log: FileLog) -> list[TryLog]:
    key = fact.key or ""
    retries = [it for it in log.tries_with(key) if it.asked.is_retry]
    return [it for it in retries if is_a_pass(it.tests.get(key)) and is_sound(it, log)]

"""The rule for green: each selected test has a result, and each red fact has an excuse below.

Nothing else clears a fact. Whatever cuts a process short only adds attempts.
"""

from testlanes.execute.facts.verdict import Verdict
from testlanes.model.results import CaseResult, Fault, Outcome, Status
from testlanes.runner.attempts import FileLog, RedFact, TryLog

_PASSES = (Outcome.PASSED, Outcome.FLAKY, Outcome.XPASSED, Outcome.XFAILED)


def standing_facts(log: FileLog) -> list[RedFact]:
    """Returns the red facts that have no excuse."""
    return [
        fact
        for fact in log.red_facts
        if not any(applies(fact, log) for applies in _EXCUSES[type(fact.what)])
    ]


def _is_known(fact: RedFact, log: FileLog) -> bool:
    """Returns whether `[[known]]` fits. The test process has judged that, so that pytest agrees."""
    return isinstance(fact.what, CaseResult) and fact.what.is_known_failure


def _has_passed_on_a_retry(fact: RedFact, log: FileLog) -> bool:
    """Returns whether the test has passed in a later retry that was sound."""
    retries = [it for it in _passing_retries(fact, log) if it.asked.number > fact.seen_in.number]
    # Alone, a stand-in would pass without the fixture that failed.
    if fact.is_stand_in:
        retries = [retry for retry in retries if retry.asked.tests is None]
    return may_be_retried(fact) and bool(retries)


def _was_flaky_already(fact: RedFact, log: FileLog) -> bool:
    """Returns whether this is an ordinary failure, in an exit check, of a test known as flaky."""
    is_ordinary = isinstance(fact.what, CaseResult) and not fact.what.may_be_a_victim
    is_in_an_exit_check = fact.seen_in.purpose == "exit check" and not fact.is_stand_in
    may_be_excused = is_ordinary and is_in_an_exit_check and may_be_retried(fact)
    return may_be_excused and bool(_passing_retries(fact, log))


def _was_absent_from_a_retry(fact: RedFact, log: FileLog) -> bool:
    """Returns whether a later, sound retry has run all that the faulty try was to run."""
    seen_in, retries = fact.seen_in, log.file_retries
    if seen_in.purpose == "test retry" and seen_in.tests:
        retries = [it for it in log.tries_with(seen_in.tests[0]) if it.asked.is_retry]
    later = [it for it in retries if it.asked.number > seen_in.number]
    return may_be_retried(fact) and any(is_sound(it, log) for it in later)


def _is_allowed_at_exit(fact: RedFact, log: FileLog) -> bool:
    return fact.is_allowed_exit


# Every excuse, by the kind of fact that it can clear.
_EXCUSES = {
    CaseResult: (_is_known, _has_passed_on_a_retry, _was_flaky_already),
    Fault: (_was_absent_from_a_retry, _is_allowed_at_exit),
}


def may_be_retried(fact: RedFact) -> bool:
    """Returns whether a retry could excuse the fact."""
    if not fact.fits_retry_rule:
        return False
    if isinstance(fact.what, Fault):
        return not fact.is_shared
    # The error of asynchronous device work may surface in another test each time.
    is_victim_again = bool(fact.seen_in.victims) and fact.what.may_be_a_victim
    is_victim_again = is_victim_again or fact.key in fact.seen_in.victims
    return not (fact.is_shared or fact.what.fails_by_passing or is_victim_again)


def is_sound(retry: TryLog, log: FileLog) -> bool:
    """Returns whether a retry had no fault, has all its results, and did not skip them all."""
    first, tests = log.tries[0], retry.tests.values()
    owed = retry.selected if retry.asked.tests else (*retry.selected, *first.selected, *first.tests)
    has_run_a_test = any(test.outcome is not Outcome.SKIPPED for test in tests)
    collection = retry.collection or Verdict(selected=None)
    # Under `trust-exit-code` there are no results.
    has_passed_whole = collection.bare_status is Status.PASSED
    is_all_deselected = not owed and bool(collection.deselected or collection.masked)
    has_shown_enough = has_run_a_test or has_passed_whole or is_all_deselected
    return has_shown_enough and not (retry.has_fault or retry.lacks(owed))


def is_a_pass(test: CaseResult | None) -> bool:
    """Returns whether the result can excuse a failure. A skip or a known failure cannot."""
    return test is not None and test.outcome in _PASSES and not test.is_known_failure


def _passing_retries(fact: RedFact, log: FileLog) -> list[TryLog]:
    key = fact.key or ""
    retries = [it for it in log.tries_with(key) if it.asked.is_retry]
    return [it for it in retries if is_a_pass(it.tests.get(key)) and is_sound(it, log)]

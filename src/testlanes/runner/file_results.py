"""A file's result, as a pure function of its attempts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from testlanes.execute.facts.journal import nodeid_of
from testlanes.execute.facts.verdict import Verdict, joined_fault
from testlanes.model.results import (
    CaseResult,
    Fault,
    FilePart,
    FileResult,
    Outcome,
    Status,
    digest_of_tests,
)
from testlanes.runner.attempts import FileLog, RedFact
from testlanes.runner.excuses import is_a_pass, is_sound, may_be_retried, standing_facts

_UNSEEN_END = Fault(
    status=Status.ERROR, message="its tests passed, but no process of theirs was seen to end well"
)


def result_of(
    log: FileLog, path: str, lane: str | None, part: FilePart | None, stopped_because: str = ""
) -> FileResult:
    """Returns the file's result, in which a test without a result is `not-run`."""
    standing = standing_facts(log)
    faults = [fact.what for fact in standing if isinstance(fact.what, Fault)]
    last = log.tries[-1]
    if last.asked.purpose == "exit check" and last.lacks(last.selected) and not faults:
        faults.append(_UNSEEN_END)
    fault, collection = joined_fault(faults), _collection_of(log)
    was_stopped = collection is None or (fault is not None and fault.status is Status.NOT_RUN)
    if fault and fault.status is Status.NOT_RUN:
        fault = None

    results = _results_of_tests(log, standing)
    selected = [key for each in (log.tries[0], *log.file_retries) for key in each.selected]
    why = log.tries[0].gave_up_because or (fault.message if fault else stopped_because)
    tests = tuple(
        results.get(key) or CaseResult(nodeid=nodeid_of(key), outcome=Outcome.NOT_RUN, message=why)
        for key in dict.fromkeys([*selected, *results])
    )

    collection = collection or Verdict(selected=None)
    statuses = [_status_of(test) for test in tests] or [collection.bare_status]
    if fault:
        statuses.append(fault.status)
    if was_stopped:
        statuses.append(Status.NOT_RUN)
    if any(isinstance(it.what, Fault) and not it.is_allowed_exit for it in log.red_facts):
        statuses.append(Status.FLAKY)
    message = "" if tests or fault else collection.message
    if was_stopped or not results.keys() >= {*selected}:
        message = why
    whole = "" if collection.whole is None else digest_of_tests(collection.whole)
    return FileResult(
        path=path,
        lane=lane,
        status=min(statuses, key=lambda status: status.rank),
        duration=round(sum(attempt.duration for attempt in log.attempts), 6),
        attempts=tuple(log.attempts),
        tests=tests,
        fault=fault,
        message=message,
        deselected=collection.deselected,
        masked=collection.masked,
        part=replace(part, whole=whole) if part else None,
    )


def _status_of(test: CaseResult) -> Status:
    if test.outcome is Outcome.ERROR and test.phase:
        # A fixture's error is an ordinary failure, in a complete journal.
        return Status.FAILED
    has_own_status = test.outcome.is_red or test.outcome is Outcome.FLAKY
    return Status(test.outcome.value) if has_own_status else Status.PASSED


def _collection_of(log: FileLog) -> Verdict | None:
    """Returns the collection of the first try, unless a retry of the file got further."""
    collection = log.tries[0].collection
    for retry in log.file_retries:
        if is_sound(retry, log) or (retry.selected and not log.tries[0].selected):
            collection = retry.collection
    return collection


def _results_of_tests(log: FileLog, standing: Sequence[RedFact]) -> dict[str, CaseResult]:
    seen: dict[str, list[CaseResult]] = defaultdict(list)
    for each in log.tries:
        for key, test in each.tests.items():
            seen[key].append(test)
    failures: dict[str | None, list[CaseResult]] = defaultdict(list)
    for fact in log.red_facts:
        if isinstance(fact.what, CaseResult) and fact.what.outcome.is_failure:
            failures[fact.key].append(fact.what)
    # A test shows its last standing failure, preferring one that no retry could excuse.
    blamed = {fact.key: fact for fact in sorted(standing, key=lambda it: not may_be_retried(it))}
    return {key: _result(tests, failures[key], blamed.get(key)) for key, tests in seen.items()}


def _result(
    tests: Sequence[CaseResult], failures: Sequence[CaseResult], blamed: RedFact | None
) -> CaseResult:
    if blamed and isinstance(shown := blamed.what, CaseResult):
        if blamed.key in blamed.seen_in.victims:
            note = "It passes alone, and has twice failed after the tests before it."
            shown = replace(shown, message=f"{shown.message}\n{note}", passes_alone=True)
        return _with_earlier_failures([it for it in failures if it is not blamed.what], shown)
    if failures:
        last_pass = next(filter(is_a_pass, reversed(tests)))
        return _with_earlier_failures(failures, replace(last_pass, outcome=Outcome.FLAKY))
    preference = {Outcome.FLAKY: 0, Outcome.SKIPPED: 2, Outcome.NOT_RUN: 3}
    return min(tests, key=lambda test: preference.get(test.outcome, 1))


def _with_earlier_failures(failures: Sequence[CaseResult], test: CaseResult) -> CaseResult:
    """Returns the test with these failures, and any reruns by a plugin, as its `earlier`."""
    earlier: list[CaseResult] = []
    for failure in failures:
        earlier += [*failure.earlier, replace(failure, earlier=())]
    return replace(test, earlier=(*earlier, *test.earlier))

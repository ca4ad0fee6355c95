"""Folds the journals of a wrapper's ranks into one, which is judged as any other. No I/O."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from testlanes.execute.facts.journal import Journal, Trace
from testlanes.model.results import CaseResult, Fault, Outcome, Status

_WORST_FIRST = (
    *(Outcome.TIMEOUT, Outcome.FAILED, Outcome.ERROR, Outcome.XFAILED, Outcome.SKIPPED),
    *(Outcome.FLAKY, Outcome.XPASSED, Outcome.PASSED),
)
# The journal's fields that are the same on every rank, or count only once.
_TAKEN_FROM_RANK_0 = (
    *("skip_reason", "not_found", "warnings", "suite_properties", "import_seconds"),
    *("fixture_seconds", "observed"),
)


def ranks_named(numbers: Collection[int]) -> str:
    return f"{'ranks' if len(numbers) > 1 else 'rank'} {', '.join(map(str, sorted(numbers)))}"


def fold(joint: Journal, ranks: Mapping[int, Journal], dead: Collection[int] = ()) -> None:
    """Brings `joint` up to date. A rank that has not appeared has an empty journal."""
    journals = list(ranks.values())
    for name in _TAKEN_FROM_RANK_0:
        setattr(joint, name, getattr(journals[0], name))
    joint.reached = all(journal.reached for journal in journals)
    joint.is_damaged = any(journal.is_damaged for journal in journals)
    joint.has_stopped_early = any(journal.has_stopped_early for journal in journals)
    joint.is_session_judged = any(journal.is_session_judged for journal in journals)
    joint.bug = next(filter(None, (journal.bug for journal in journals)), "")
    joint.stop_request = next(filter(None, (it.stop_request for it in journals)), "")
    joint.failed_in_shared_teardown = {
        key for it in journals for key in it.failed_in_shared_teardown
    }
    joint.notes = {
        key: [note for it in journals for note in it.notes.get(key, ())]
        for key in {key for it in journals for key in it.notes}
    }
    # The slowest rank's clock is the test's.
    joint.restarts_of_clock = min(journal.restarts_of_clock for journal in journals)
    joint.limit = max(journal.limit for journal in journals)
    codes = [journal.exit_code for journal in journals if journal.exit_code is not None]
    joint.exit_code = max(codes) if len(codes) == len(journals) else None
    _fold_collection(joint, ranks)
    _fold_tests(joint, ranks, dead)


def failure_of(journal: Journal, key: str) -> list[CaseResult]:
    """Returns one rank's failures in that test so far."""
    if result := journal.results.get(key):
        return [result] if result.outcome.is_failure else []
    return journal.open[key].failures if key in journal.open else []


def _fold_collection(joint: Journal, ranks: Mapping[int, Journal]) -> None:
    errors = {number: it.collection_error for number, it in ranks.items() if it.collection_error}
    if error := next(iter(errors.values()), None):
        where = f"{ranks_named(errors)}: " if len(errors) < len(ranks) else ""
        joint.collection_error = replace(error, message=where + error.message)
    collections = {number: it.collection for number, it in ranks.items() if it.collection}
    if len(collections) < len(ranks):
        joint.collection = None
    elif joint.collection is None:
        first = joint.collection = next(iter(collections.values()))
        for number, other in collections.items():
            if other.tests != first.tests and not joint.collection_error:
                example = min(set(first.tests) ^ set(other.tests), default="their order")
                message = (
                    f"rank {number} collected other tests than rank 0: they differ in {example}. "
                    "Give each test the same id on every rank, and skip no file on only some."
                )
                joint.collection_error = Fault(status=Status.ERROR, message=message)


def _fold_tests(joint: Journal, ranks: Mapping[int, Journal], dead: Collection[int]) -> None:
    journals = list(ranks.values())
    # All ranks run the tests in one order, so only what comes after the joint results is new.
    done = len(joint.results)
    fresh = [
        key for it in journals for key in (*itertools.islice(it.results, done, None), *it.open)
    ]
    joint.open = {}
    for key in dict.fromkeys(fresh):
        if all(key in journal.results for journal in journals):
            joint.results[key] = _joint_result({n: it.results[key] for n, it in ranks.items()})
        elif not joint.open:
            joint.open[key] = _joint_trace(key, ranks, dead)


def _joint_result(results: Mapping[int, CaseResult]) -> CaseResult:
    """Returns the worst of the ranks' results: a test has passed only if it has on every rank."""
    worst = min(results.values(), key=lambda result: _WORST_FIRST.index(result.outcome))
    worst = replace(worst, duration=max(result.duration for result in results.values()))
    if len(results) == 1 or worst.outcome is Outcome.PASSED:
        return worst
    alike = [number for number, result in results.items() if result.outcome is worst.outcome]
    labelled = f"{ranks_named(alike)}: {worst.message}".removesuffix(": ")
    return replace(
        worst,
        message=worst.message if len(alike) == len(results) else labelled,
        detail=sections({number: result.detail for number, result in results.items()}),
        output=sections({number: result.output for number, result in results.items()}),
    )


def _joint_trace(key: str, ranks: Mapping[int, Journal], dead: Collection[int]) -> Trace:
    traces = {number: journal.open[key] for number, journal in ranks.items() if key in journal.open}
    if len(ranks) == 1:
        return next(iter(traces.values()))
    joint = Trace(key, output=sections({number: it.output for number, it in traces.items()}))
    for number, journal in ranks.items():
        if (result := journal.results.get(key)) and not result.outcome.is_failure:
            why = f" ({result.message})" if result.message else ""
            joint.output += f"\nrank {number} had ended the test: {result.outcome.value}{why}"
    # Once a rank has died, what fails on the others only follows from that.
    for number in dead or ranks:
        joint.reports += _labelled(number, failure_of(ranks[number], key))
    for trace in traces.values():
        joint.timed_out_after = joint.timed_out_after or trace.timed_out_after
        joint.in_shared_teardown |= trace.in_shared_teardown
    if all(trace.aborted for trace in traces.values()):
        joint.aborted = next((f"rank {n}: {trace.aborted}" for n, trace in traces.items()), "")
    return joint


def _labelled(number: int, failures: Sequence[CaseResult]) -> list[CaseResult]:
    return [
        replace(it, message=f"rank {number}: {it.message}", detail=sections({number: it.detail}))
        for it in failures
    ]


def sections(texts: Mapping[int, str]) -> str:
    """Joins the ranks' texts, each under a heading. Ranks with the same text share one."""
    owners: dict[str, list[int]] = {}
    for number, text in texts.items():
        owners.setdefault(text, []).append(number)
    return "\n\n".join(
        f"=== {ranks_named(numbers)} ===\n{text}" for text, numbers in owners.items() if text
    )

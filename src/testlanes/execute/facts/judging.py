"""Makes a process's verdict: a pure function of its journal and of how it ended.

Green needs three things to agree: a result for every selected test, the journal's end record,
and an exit status that fits both. All that is wrong is kept, however the process ended.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from testlanes.child.protocol import STICKY
from testlanes.execute.facts import exits
from testlanes.execute.facts.abnormal_ends import abnormal_end, blame
from testlanes.execute.facts.journal import Collection, Journal, nodeid_of
from testlanes.execute.facts.verdict import Ending, Terms, Verdict
from testlanes.model.results import CaseResult, Fault, Outcome, Status


@dataclass(frozen=True, kw_only=True)
class _EndFacts:
    """What the way in which a process ended adds to the facts in its journal."""

    was_cut_short: bool = False
    faults: Sequence[Fault] = ()
    blamed_tests: dict[str, CaseResult] = field(default_factory=dict)
    allowed_exit: Fault | None = None


def judge(journal: Journal, ending: Ending, terms: Terms) -> Verdict:
    if journal.collection and journal.collection.must_start_again:
        terms = replace(terms, runs_tests=False, trust_exit_code=False)
    if terms.trust_exit_code and not journal.results and not journal.open:
        return _judge_by_exit_code(journal, ending, terms)
    end = _judge_the_end(journal, ending, terms)
    faults = [*journal.faults, *end.faults, *_faults_of_the_tree(ending)]
    sticky = frozenset(key for key in journal.notes if journal.noted(key, STICKY))
    tests = _test_results(journal, end, sticky)
    died_in_a_test = end.was_cut_short and journal.running is not None
    verdict = Verdict(
        selected=None,
        tests=tests,
        stand_ins=_stand_ins(journal, terms),
        faults=tuple(faults),
        allowed_exit=end.allowed_exit,
        failed_to_start=end.was_cut_short and _has_not_started(journal),
        bare_status=Status.SKIPPED if _was_skipped_at_import(journal) else Status.EMPTY,
        message=journal.skip_reason or "",
        ended_abruptly=(end.was_cut_short or bool(faults)) and not ending.lives_on,
        sticky=sticky,
        may_have_harmed_devices=bool(sticky or end.allowed_exit) or _died_or_hung(tests, faults),
        hides_exit=died_in_a_test or exits.failures_hide_the_exit(journal, ending, terms),
        is_own_fault=faults == [journal.collection_error] or ending.forbids_restart,
        forbids_restart=ending.forbids_restart or bool(ending.survivors or journal.stop_request),
    )
    return _with_collection(verdict, journal.collection, terms) if journal.collection else verdict


def _judge_the_end(journal: Journal, ending: Ending, terms: Terms) -> _EndFacts:
    # No test takes the blame for a bug of ours.
    cause = None if journal.bug and not ending.is_evicted else abnormal_end(journal, ending)
    if cause is None:
        is_explained = journal.bug or journal.collection_error or ending.wrappers_fault
        return _EndFacts(faults=[] if is_explained else exits.disagreements(journal, ending, terms))
    if kind := exits.allowable_exit(journal, ending, terms):
        if kind in terms.allowed_at_exit:
            return _EndFacts(allowed_exit=cause)
        hint = f'If that is expected of this suite, set allow-at-exit = ["{kind}"]'
        cause = replace(cause, message=f"{cause.message}. {hint}")
    if journal.running is None:
        return _EndFacts(was_cut_short=True, faults=[cause])
    tests, faults = blame(journal.running, cause, ending)
    return _EndFacts(was_cut_short=True, faults=faults, blamed_tests=tests)


def _faults_of_the_tree(ending: Ending) -> Iterator[Fault]:
    if ending.wrappers_fault:
        yield ending.wrappers_fault
    if ending.survivors:
        message = f"could not be killed, as when a driver is stuck: {', '.join(ending.survivors)}"
        yield Fault(status=Status.ERROR, message=message)


def _test_results(
    journal: Journal, end: _EndFacts, sticky: frozenset[str]
) -> dict[str, CaseResult]:
    tests = journal.results | end.blamed_tests
    if journal.collection:
        for key, message in journal.collection.unmet.items():
            tests[key] = CaseResult(nodeid=nodeid_of(key), outcome=Outcome.ERROR, message=message)
    return tests | {key: replace(tests[key], is_sticky=True) for key in sticky & tests.keys()}


def _stand_ins(journal: Journal, terms: Terms) -> frozenset[str]:
    keys = frozenset(journal.failed_in_shared_teardown)
    # A wrapper that was cut short has not judged the tests before, so a retry has them too.
    if (running := journal.running) and (running.in_shared_teardown or terms.is_wrapped):
        return keys | {running.key}
    return keys


def _has_not_started(journal: Journal) -> bool:
    return not (journal.results or journal.open or journal.session_statuses)


def _was_skipped_at_import(journal: Journal) -> bool:
    has_deselected = journal.collection and journal.collection.deselected
    return journal.skip_reason is not None and not has_deselected


def _died_or_hung(tests: dict[str, CaseResult], faults: Sequence[Fault]) -> bool:
    if any(fault.status in (Status.CRASHED, Status.TIMEOUT) for fault in faults):
        return True
    # A failure with no phase is that of ranks which had to be ended.
    return any(
        test.outcome in (Outcome.CRASHED, Outcome.TIMEOUT)
        or (test.outcome is Outcome.FAILED and not test.phase)
        for test in tests.values()
    )


def _with_collection(verdict: Verdict, collection: Collection, terms: Terms) -> Verdict:
    return replace(
        verdict,
        selected=tuple(collection.tests) if terms.runs_tests else None,
        deselected=collection.deselected,
        masked=collection.masked,
        inseparable=tuple(map(tuple, collection.inseparable)),
        block_starts=frozenset(collection.tests[at] for at in collection.cut_points),
        whole=None if collection.whole is None else tuple(collection.whole),
    )


def _judge_by_exit_code(journal: Journal, ending: Ending, terms: Terms) -> Verdict:
    """Judges a process that has reported no test, under `trust-exit-code`."""
    code = ending.returncode
    if terms.is_wrapped and code == 0:
        # Under a wrapper, only the journal has pytest's code.
        code = journal.exit_code or 0
    faults = [*journal.faults, *_faults_of_the_tree(ending)]
    is_code_unknown = code is None or (terms.is_wrapped and journal.exit_code is None)
    if ending.killed_for or ending.cause_of_death or is_code_unknown:
        if cause := abnormal_end(journal, ending):
            faults.append(cause)
    elif not faults and code not in (0, exits.NO_TESTS_COLLECTED):
        message = f"the process exited with code {code}"
        faults.append(Fault(status=Status.FAILED, message=message, detail=ending.log_tail))
    collection = journal.collection
    if collection and collection.to_run < len(collection.tests) and not faults:
        message = (
            "the process had only some of the file's tests, and has reported none, so the others "
            "cannot be run. With trust-exit-code, leave isolate-by and --isolate test out"
        )
        faults.append(Fault(status=Status.ERROR, message=message))
    all_deselected = collection and not collection.tests and collection.deselected
    return Verdict(
        selected=None,
        faults=tuple(faults),
        failed_to_start=collection is None and journal.exit_code is None,
        bare_status=Status.PASSED if code == 0 and not all_deselected else Status.EMPTY,
        message="judged by its exit code alone",
        deselected=collection.deselected if collection else 0,
        forbids_restart=ending.forbids_restart,
    )

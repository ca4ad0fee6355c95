"""One process's facts: a pure function of its journal and of how it ended.

Green needs three witnesses that agree: a result for every selected test, the journal's end
record, and an exit status that fits both. All that is wrong is kept, however the process ended.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from testlanes.child.protocol import JOURNAL_CLOSED, JOURNAL_UNWRITABLE, STICKY
from testlanes.execute.facts.journal import Journal, Trace, nodeid_of
from testlanes.model.errors import RunnerError
from testlanes.model.plan import Job
from testlanes.model.results import CaseResult, Fault, Outcome, Status
from testlanes.model.settings import UncleanExit
from testlanes.model.wording import counted, limit_text
from testlanes.system import system

_TESTS_FAILED, _NO_TESTS_COLLECTED = 1, 5
_LAST_LINES = 5
_CAPTURED_TITLE = re.compile(r"^--- Captured \w+ ---$", re.MULTILINE)
_EXPLAINED_EXITS = {
    JOURNAL_CLOSED: "the process closed file descriptors that pytest needs",
    JOURNAL_UNWRITABLE: "the process could not write its journal: is the temp folder's disk full?",
}


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How a process ended. `killed_for` is why the watchdog ended it, if it did."""

    returncode: int | None
    # It is a shared process, which has ended its unit and waits for the next.
    lives_on: bool = False
    killed_for: Fault | None = None
    # pytest has reached its end, but its wrapper has not ended well.
    wrappers_fault: Fault | None = None
    # The file's or the run's deadline passed, or the run was stopped: nothing more may start.
    forbids_restart: bool = False
    was_drained: bool = False
    # It was killed to make room for others, and is to run again.
    is_evicted: bool = False
    # The cgroup has counted one while it ran.
    has_oom_kill: bool = False
    stacks: str = ""
    # The function in which a signal came, or else why that is not known.
    crashed_in: str = ""
    afterword: str = ""
    captured: str = ""
    log_tail: str = ""
    time_in_test: float = 0.0
    leaked: tuple[str, ...] = ()
    survivors: tuple[str, ...] = ()
    lost_its_keeper: bool = False
    # It has not ended well, and there is no room left for its files.
    full_disk: RunnerError | None = None

    @property
    def cause_of_death(self) -> str | None:
        return system.cause_of_death(self.returncode or 0)


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What the process was asked to do."""

    runs_tests: bool = True
    stops_at_failures: bool = False
    trust_exit_code: bool = False
    is_wrapped: bool = False
    # Earlier units of the same process had failures, which its exit code tells of.
    had_failures: bool = False
    allowed_at_exit: tuple[UncleanExit, ...] = ()

    @classmethod
    def of(cls, job: Job, failures_left: int) -> "Terms":
        return cls(
            runs_tests=job.collect_only is None,
            stops_at_failures=bool(failures_left) and not job.settings.retries_tests,
            trust_exit_code=job.settings.trust_exit_code and job.collect_only is None,
            is_wrapped=bool(job.settings.wrapper),
            allowed_at_exit=job.settings.allow_at_exit,
        )


@dataclass(frozen=True, kw_only=True)
class Verdict:
    selected: tuple[str, ...] | None
    tests: dict[str, CaseResult] = field(default_factory=dict)
    # Tests that took the blame for a fixture which other tests set up or used.
    stand_ins: frozenset[str] = frozenset()
    faults: tuple[Fault, ...] = ()
    # An unclean exit that `allow-at-exit` lists. It is not among `faults`.
    allowed_exit: Fault | None = None
    # The process crashed or hung before its first test.
    failed_to_start: bool = False
    # The file's status if it has neither tests nor a fault.
    bare_status: Status = Status.EMPTY
    message: str = ""
    deselected: int = 0
    masked: int = 0
    ended_abruptly: bool = False
    forbids_restart: bool = False
    # A test's failure or death may have hidden an exit that would have been red.
    hides_exit: bool = False
    # The tests whose failure matches `restart-on`, expected or not.
    sticky: frozenset[str] = frozenset()
    # A test has died, hung or met such an error, whatever its result has become since.
    may_have_harmed_devices: bool = False
    inseparable: tuple[tuple[str, ...], ...] = ()
    # The tests before which the file may be divided, and its node ids if shards have divided it.
    block_starts: frozenset[str] = frozenset()
    whole: tuple[str, ...] | None = None
    # The fault is surely the file's: it could not be collected, or passed its file-timeout.
    is_own_fault: bool = False
    # The fault, or these tests' failures, may come from other files of a shared process.
    is_shared_fault: bool = False
    shared_fault_tests: frozenset[str] = frozenset()

    @property
    def fault(self) -> Fault | None:
        return joined_fault(self.faults)

    @property
    def is_red(self) -> bool:
        return bool(self.faults) or any(test.outcome.is_failure for test in self.tests.values())

    @property
    def needs_a_restart(self) -> bool:
        return self.ended_abruptly or bool(self.sticky)

    def red_facts(self) -> "Verdict":
        """What still counts of a process that was cut short, and whose tests all run again."""
        return Verdict(
            selected=None,
            # A flaky test is red under `fail-on-flaky`.
            tests={key: test for key, test in self.tests.items() if test.has_failed_at_all},
            faults=tuple(fault for fault in self.faults if fault.status is not Status.NOT_RUN),
            failed_to_start=self.failed_to_start,
            stand_ins=self.stand_ins,
            is_shared_fault=self.is_shared_fault,
            shared_fault_tests=self.shared_fault_tests,
        )

    @staticmethod
    def joined(red_facts: Sequence["Verdict"]) -> "Verdict":
        """Those of several processes. Of a test it has the last failure."""
        tests = [pair for each in red_facts for pair in each.tests.items()]
        return Verdict(
            selected=None,
            tests=dict(sorted(tests, key=lambda pair: pair[1].outcome.is_failure)),
            faults=tuple(dict.fromkeys(fault for each in red_facts for fault in each.faults)),
            failed_to_start=all(each.failed_to_start for each in red_facts if each.faults),
            stand_ins=frozenset(key for each in red_facts for key in each.stand_ins),
            is_shared_fault=any(each.is_shared_fault for each in red_facts),
            shared_fault_tests=frozenset(
                it for each in red_facts for it in each.shared_fault_tests
            ),
        )

    @property
    def victims(self) -> set[str]:
        """Device work is asynchronous, so these may have failed of what an earlier test did."""
        return {key for key, test in self.tests.items() if test.may_be_a_victim}


def joined_fault(faults: Sequence[Fault]) -> Fault | None:
    """The worst, as reports show one. Its detail has the others."""
    if not faults:
        return None
    # The first of those with one message, which a retry may have met again.
    different: dict[str, Fault] = {}
    for fault in faults:
        different.setdefault(fault.message, fault)
    worst, *others = sorted(different.values(), key=lambda fault: fault.status.rank)
    also = [f"Also {it.status.value}: {it.message}\n{it.detail}".rstrip() for it in others]
    return replace(worst, detail="\n\n".join(filter(None, [worst.detail, *also])))


def judge(journal: Journal, ending: Ending, terms: Terms) -> Verdict:
    collection = journal.collection
    if collection and collection.must_start_again:
        terms = replace(terms, runs_tests=False, trust_exit_code=False)
    tests = dict(journal.results)
    if terms.trust_exit_code and not tests and not journal.open:
        return _trusting_exit_code(journal, ending, terms)
    # No test takes the blame for a bug of ours.
    abnormal_end = None if journal.bug and not ending.is_evicted else _abnormal_end(journal, ending)
    culprit = journal.running
    faults = list(faults_in(journal))
    allowed_exit = None
    way_of_exit = abnormal_end and _unclean_exit_after_a_sound_session(journal, ending, terms)
    if way_of_exit in terms.allowed_at_exit:
        allowed_exit, abnormal_end = abnormal_end, None
    elif abnormal_end and way_of_exit:
        way_out = f'If that is expected of this suite, set allow-at-exit = ["{way_of_exit}"]'
        faults.append(replace(abnormal_end, message=f"{abnormal_end.message}. {way_out}"))
    elif abnormal_end and abnormal_end.status is Status.NOT_RUN:
        if culprit and culprit.failures:
            tests[culprit.key] = culprit.failures[0]
        elif culprit and ending.forbids_restart:
            tests[culprit.key] = _blame(culprit, abnormal_end, ending)
        if culprit and ending.forbids_restart:
            abnormal_end = replace(
                abnormal_end, message=f"{culprit.nodeid} was {abnormal_end.message}"
            )
        faults.append(abnormal_end)
    elif abnormal_end and culprit:
        tests[culprit.key] = _blame(culprit, abnormal_end, ending)
        if ending.forbids_restart and abnormal_end.status is Status.TIMEOUT:
            faults.append(abnormal_end)
    elif abnormal_end:
        faults.append(abnormal_end)
    elif not (journal.bug or journal.collection_error or ending.wrappers_fault):
        faults += _disagreements(journal, ending, terms)
    faults += _faults_of_the_tree(ending)
    for key, message in collection.unmet.items() if collection else ():
        tests[key] = CaseResult(nodeid=nodeid_of(key), outcome=Outcome.ERROR, message=message)
    # A wrapper that was cut short has not judged the tests before, so a retry has them too.
    is_stand_in = culprit and (culprit.in_shared_teardown or terms.is_wrapped)
    cut_off = [culprit.key] if culprit and is_stand_in else []
    sticky = frozenset(key for key in journal.notes if journal.noted(key, STICKY))
    tests |= {key: replace(tests[key], is_sticky=True) for key in sticky & tests.keys()}
    was_skipped = journal.skip_reason is not None and not (collection and collection.deselected)
    return Verdict(
        selected=tuple(collection.tests) if collection and terms.runs_tests else None,
        tests=tests,
        stand_ins=frozenset([*journal.failed_in_shared_teardown, *cut_off]),
        faults=tuple(faults),
        allowed_exit=allowed_exit,
        failed_to_start=bool(abnormal_end) and _has_not_started(journal),
        bare_status=Status.SKIPPED if was_skipped else Status.EMPTY,
        message=journal.skip_reason or "",
        deselected=collection.deselected if collection else 0,
        masked=collection.masked if collection else 0,
        ended_abruptly=bool(abnormal_end or faults) and not ending.lives_on,
        sticky=sticky,
        may_have_harmed_devices=bool(sticky or allowed_exit) or _was_ended(tests, faults),
        hides_exit=bool(abnormal_end and culprit)
        or _failures_hide_the_exit(journal, ending, terms),
        inseparable=tuple(map(tuple, collection.inseparable)) if collection else (),
        block_starts=frozenset(collection.tests[at] for at in collection.cut_points)
        if collection
        else frozenset(),
        whole=tuple(collection.whole) if collection and collection.whole is not None else None,
        is_own_fault=faults == [journal.collection_error] or ending.forbids_restart,
        forbids_restart=ending.forbids_restart or bool(ending.survivors or journal.stop_request),
    )


def unclean_exit(journal: Journal, ending: Ending) -> UncleanExit | None:
    """Returns how a process has ended badly by itself, once pytest was past its last test."""
    if not journal.session_statuses or journal.running or ending.forbids_restart:
        return None
    if ending.killed_for:
        return "hang" if ending.killed_for.status is Status.TIMEOUT else None
    if ending.lost_its_keeper or ending.has_oom_kill:
        return None
    if ending.cause_of_death:
        return "crash"
    return "os-exit" if journal.exit_code is None else None


def codes_before_an_unclean_exit(journal: Journal, ending: Ending) -> set[int]:
    """Returns every exit code that pytest was heading for, or that the process has chosen."""
    if journal.exit_code is not None:
        return {journal.exit_code}
    has_chosen = not (ending.killed_for or ending.cause_of_death)
    return journal.session_statuses | ({ending.returncode or 0} if has_chosen else set())


def _unclean_exit_after_a_sound_session(
    journal: Journal, ending: Ending, terms: Terms
) -> UncleanExit | None:
    """Returns its kind, if each test has its result and no exit code tells of another failure."""
    # A wrapper such as valgrind gives its findings by an exit code, which such an end hides.
    if terms.is_wrapped or journal.collection is None or _lack_of_results(journal, ending, terms):
        return None
    fitting = {0}
    if has_pytest_seen_a_failure(journal, terms):
        fitting.add(_TESTS_FAILED)
    if not (journal.collection.to_run and terms.runs_tests):
        fitting.add(_NO_TESTS_COLLECTED)
    has_fitting_codes = codes_before_an_unclean_exit(journal, ending) <= fitting
    return unclean_exit(journal, ending) if has_fitting_codes else None


def _has_not_started(journal: Journal) -> bool:
    return not (journal.results or journal.open or journal.session_statuses)


def faults_in(journal: Journal) -> Iterator[Fault]:
    """Those that a process has told of by itself, which hold even if it is still running."""
    if journal.bug:
        yield Fault(status=Status.ERROR, message="run-tests itself failed in its process")
    if journal.is_damaged:
        yield Fault(status=Status.ERROR, message="something else wrote into the process's journal")
    yield from filter(None, [journal.collection_error, journal.teardown_error])


def _faults_of_the_tree(ending: Ending) -> Iterator[Fault]:
    if ending.wrappers_fault:
        yield ending.wrappers_fault
    if ending.survivors:
        message = f"could not be killed, as when a driver is stuck: {', '.join(ending.survivors)}"
        yield Fault(status=Status.ERROR, message=message)


def has_pytest_seen_a_failure(journal: Journal, terms: Terms) -> bool:
    """It has not if a test swallowed pytest-timeout's exception, which leaves no phase."""
    return terms.had_failures or any(
        test.outcome.is_failure and (test.phase or test.outcome is not Outcome.TIMEOUT)
        for test in journal.results.values()
    )


def _failures_hide_the_exit(journal: Journal, ending: Ending, terms: Terms) -> bool:
    """A hook's verdict on the session would give the code that a failure has given anyway."""
    is_plain = (journal.exit_code, ending.returncode) in ((0, 0), (_TESTS_FAILED, 0))
    return has_pytest_seen_a_failure(journal, terms) and (journal.is_session_judged or not is_plain)


def _was_ended(tests: dict[str, CaseResult], faults: Sequence[Fault]) -> bool:
    if any(fault.status in (Status.CRASHED, Status.TIMEOUT) for fault in faults):
        return True
    # A failure with no phase is that of ranks which had to be ended.
    return any(
        test.outcome in (Outcome.CRASHED, Outcome.TIMEOUT)
        or (test.outcome is Outcome.FAILED and not test.phase)
        for test in tests.values()
    )


def _abnormal_end(journal: Journal, ending: Ending) -> Fault | None:
    """What cut the process short, wherever it happened."""
    culprit, code = journal.running, ending.returncode
    where = "" if culprit else f" {place_of(journal)}"
    evidence = ending.stacks or ending.log_tail
    explanation = f". {text}" if (text := system.explain(code or 0)) else ""
    if ending.has_oom_kill:
        explanation = ". The cgroup ran out of memory while it ran, and counted an OOM kill"
    if ending.lives_on and not culprit:
        return None
    function = ending.crashed_in
    if cause := ending.killed_for:
        if function and cause.status is Status.CRASHED:
            cause = replace(cause, message=f"{cause.message}, in {function}", function=function)
        return replace(cause, detail=cause.detail + ending.stacks)
    # A keeper that takes too long over the stacks of a test that has timed out is killed.
    if ending.lost_its_keeper and culprit and culprit.timed_out_after is not None:
        message = f"timed out after {limit_text(culprit.timed_out_after)}, and had to be killed"
        return Fault(status=Status.TIMEOUT, message=message, detail=evidence)
    if ending.lost_its_keeper:
        message = f"killed{where}, because its parent process was"
        return Fault(status=Status.CRASHED, message=message)
    if ending.cause_of_death:
        where += function and f"{where and ','} in {function}"
        return Fault(
            status=Status.CRASHED,
            message=f"killed by {ending.cause_of_death}{where}{explanation}",
            detail="\n\n".join(filter(None, [evidence, ending.afterword])),
            function=function,
        )
    if journal.exit_code is None and not ending.lives_on:
        if culprit and culprit.timed_out_after is not None:
            message = f"timed out after {limit_text(culprit.timed_out_after)}"
            return Fault(status=Status.TIMEOUT, message=message, detail=evidence)
        if code in _EXPLAINED_EXITS:
            return Fault(status=Status.CRASHED, message=_EXPLAINED_EXITS[code], detail=evidence)
        message = f"the process exited with code {code}{where}, before pytest had finished"
        # Elsewhere, an exception that pytest does not catch ends it in the same way.
        if culprit and not (explanation or ending.stacks):
            explanation = f": native code called exit({code}), or Python os._exit({code})"
            evidence = _last_output(ending) + evidence
        return Fault(status=Status.CRASHED, message=message + explanation, detail=evidence)
    if explanation and code != journal.exit_code:
        message = f"the process exited with code {code}{where}{explanation}"
        return Fault(status=Status.CRASHED, message=message, detail=evidence)
    if culprit:
        message = culprit.aborted or "pytest ended without finishing this test"
        return Fault(status=Status.ERROR, message=message, detail=ending.log_tail)
    return None


def _last_output(ending: Ending) -> str:
    """A library that exits on an error, as MuJoCo does, has just printed that error."""
    streams = _CAPTURED_TITLE.split(ending.captured)
    lines = [line for text in streams for line in text.strip().splitlines()[-_LAST_LINES:]]
    return (
        "\n".join(["Its last output:", *(f"  {line}" for line in lines), "", ""]) if lines else ""
    )


def place_of(journal: Journal) -> str:
    """Where a process is that is in no test, as the end of a sentence."""
    if journal.collection is None and journal.exit_code is None:
        return "during start-up or collection"
    if journal.collection and len(journal.results) < journal.collection.to_run:
        return "outside any test"
    return "at exit"


def _blame(culprit: Trace, abnormal_end: Fault, ending: Ending) -> CaseResult:
    failures = culprit.failures
    before = f" (after it had failed: {failures[0].message})" if failures else ""
    return CaseResult(
        nodeid=culprit.nodeid,
        outcome=Outcome(abnormal_end.status.value),
        duration=ending.time_in_test,
        message=abnormal_end.message + before,
        function=abnormal_end.function,
        detail="\n\n".join(filter(None, [*(it.detail for it in failures), abnormal_end.detail])),
        output="\n".join(filter(None, [culprit.output, ending.captured])),
        line=failures[0].line if failures else None,
        earlier=tuple(culprit.reruns),
        junit_attributes=tuple(culprit.junit_attributes.items()),
        is_stand_in=culprit.in_shared_teardown
        or (ending.forbids_restart and abnormal_end.status is not Status.CRASHED),
    )


def _disagreements(journal: Journal, ending: Ending, terms: Terms) -> list[Fault]:
    """For a process or a unit that ended by itself, with its end record: what does not fit."""
    problems = [_lack_of_results(journal, ending, terms), _misfit_of_exit(journal, ending, terms)]
    return [Fault(status=Status.ERROR, message=it, detail=ending.log_tail) for it in problems if it]


def _lack_of_results(journal: Journal, ending: Ending, terms: Terms) -> str:
    collection = journal.collection
    if collection is None:
        return f"pytest ended with exit code {journal.exit_code} before it collected the file"
    if not journal.reached and journal.skip_reason is None:
        return "pytest never reached the file, which it had listed"
    has_failures = any(test.outcome.is_failure for test in journal.results.values())
    was_stopped = ending.was_drained or journal.stop_request
    if was_stopped or (terms.stops_at_failures and has_failures) or not terms.runs_tests:
        return ""
    missing = collection.to_run - sum(key in journal.results for key in collection.tests)
    return f"pytest ended with no result for {counted(missing, 'test')}" if missing > 0 else ""


def _misfit_of_exit(journal: Journal, ending: Ending, terms: Terms) -> str:
    """It is judged even if the runner has asked the process to stop early."""
    collection, said, code = journal.collection, journal.exit_code, ending.returncode
    # A suite that stops the run has made it red, whatever its code.
    if ending.lives_on or collection is None or journal.stop_request:
        return ""
    if has_pytest_seen_a_failure(journal, terms):
        return (
            "" if code in (0, said) else f"pytest's exit code was {said}, but its process's {code}"
        )
    has_tests = collection.to_run and terms.runs_tests
    if {said, code} <= ({0} if has_tests else {0, _NO_TESTS_COLLECTED}):
        return ""
    return f"no test failed, but pytest's exit code was {code or said}"


def _trusting_exit_code(journal: Journal, ending: Ending, terms: Terms) -> Verdict:
    # Under a wrapper, only the journal has pytest's code.
    code = (
        (journal.exit_code or 0)
        if terms.is_wrapped and ending.returncode == 0
        else ending.returncode
    )
    faults = [*faults_in(journal), *_faults_of_the_tree(ending)]
    is_unseen = terms.is_wrapped and journal.exit_code is None
    if ending.killed_for or code is None or ending.cause_of_death or is_unseen:
        faults += filter(None, [_abnormal_end(journal, ending)])
    elif not faults and code not in (0, _NO_TESTS_COLLECTED):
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

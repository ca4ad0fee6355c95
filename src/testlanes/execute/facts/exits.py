"""What does not fit at a process's exit: missing results, a wrong exit code, an unclean exit."""

from testlanes.execute.facts.journal import Journal
from testlanes.execute.facts.verdict import Ending, Terms
from testlanes.model.results import Fault, Outcome, Status
from testlanes.model.settings import UncleanExit
from testlanes.model.wording import counted

TESTS_FAILED, NO_TESTS_COLLECTED = 1, 5


def disagreements(journal: Journal, ending: Ending, terms: Terms) -> list[Fault]:
    """Returns what does not fit in a process or a unit that has come to its end by itself."""
    problems = [_missing_results(journal, ending, terms), _wrong_exit_code(journal, ending, terms)]
    return [Fault(status=Status.ERROR, message=it, detail=ending.log_tail) for it in problems if it]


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


def allowable_exit(journal: Journal, ending: Ending, terms: Terms) -> UncleanExit | None:
    """Returns the kind of an unclean exit, if no result is missing and every exit code fits."""
    # A wrapper such as valgrind gives its findings by an exit code, which such an end hides.
    if terms.is_wrapped or journal.collection is None or _missing_results(journal, ending, terms):
        return None
    fitting = {0}
    if has_pytest_seen_a_failure(journal, terms):
        fitting.add(TESTS_FAILED)
    if not (journal.collection.to_run and terms.runs_tests):
        fitting.add(NO_TESTS_COLLECTED)
    has_fitting_codes = codes_before_an_unclean_exit(journal, ending) <= fitting
    return unclean_exit(journal, ending) if has_fitting_codes else None


def has_pytest_seen_a_failure(journal: Journal, terms: Terms) -> bool:
    # A test that swallowed pytest-timeout's exception has no phase: to pytest, it has passed.
    return terms.had_failures or any(
        test.outcome.is_failure and (test.phase or test.outcome is not Outcome.TIMEOUT)
        for test in journal.results.values()
    )


def failures_hide_the_exit(journal: Journal, ending: Ending, terms: Terms) -> bool:
    """Returns whether failed tests may mask a hook that fails the session with the same code."""
    is_plain = (journal.exit_code, ending.returncode) in ((0, 0), (TESTS_FAILED, 0))
    return has_pytest_seen_a_failure(journal, terms) and (journal.is_session_judged or not is_plain)


def _missing_results(journal: Journal, ending: Ending, terms: Terms) -> str:
    collection = journal.collection
    if collection is None:
        return f"pytest ended with exit code {journal.exit_code} before it collected the file"
    if not journal.reached and journal.skip_reason is None:
        return "pytest never reached the file, which it had listed"
    was_stopped = ending.was_drained or journal.stop_request
    if was_stopped or (terms.stops_at_failures and journal.has_failures) or not terms.runs_tests:
        return ""
    missing = collection.to_run - sum(key in journal.results for key in collection.tests)
    return f"pytest ended with no result for {counted(missing, 'test')}" if missing > 0 else ""


def _wrong_exit_code(journal: Journal, ending: Ending, terms: Terms) -> str:
    """Says what is wrong with the code, even if the runner has asked the process to stop early."""
    collection, pytests_code, code = journal.collection, journal.exit_code, ending.returncode
    # A suite that stops the run has made it red, whatever its code.
    if ending.lives_on or collection is None or journal.stop_request:
        return ""
    if has_pytest_seen_a_failure(journal, terms):
        message = f"pytest's exit code was {pytests_code}, but its process's {code}"
        return "" if code in (0, pytests_code) else message
    has_tests = collection.to_run and terms.runs_tests
    if {pytests_code, code} <= ({0} if has_tests else {0, NO_TESTS_COLLECTED}):
        return ""
    return f"no test failed, but pytest's exit code was {code or pytests_code}"

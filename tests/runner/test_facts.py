"""No way to cut a process short hides a fact, and only the table of excuses clears one."""

import random
import textwrap
from dataclasses import replace

import pytest

from journals import ATTEMPT, journal_of
from testlanes.execute.facts.judging import judge
from testlanes.execute.facts.verdict import Ending, Terms
from testlanes.model.plan import Job
from testlanes.model.results import CaseResult, Fault, Outcome, Status
from testlanes.model.settings import Settings
from testlanes.runner.attempts import FileLog
from testlanes.runner.file_results import result_of
from testlanes.runner.ledger import Ledger

KEYS = "abcd"


def made_up_history(rng):
    """The entries of a file whose processes fail, die, are evicted and are split at random."""
    settings = Settings(retries=rng.choice([0, 1, 2]), isolate=rng.choice(["file", "file", "test"]))
    entries = []
    ledger = Ledger(Job(id=0, path="t.py", target="t.py", settings=settings), keep=entries.append)
    checks_left = 1
    while request := ledger.take():
        selected = list(request.only or KEYS)
        to_run = 1 if request.first_only else len(selected)
        if to_run > 2 and not request.of_try.number and rng.random() < 0.2:
            ledger.split(request, tuple(selected), [to_run := 2], elapsed=0)
        if rng.random() < 0.1:
            evicted = judge(journal_of(selected, {}, None), Ending(returncode=-9), Terms())
            request = ledger.record_cut_short(request, replace(evicted, faults=()), ATTEMPT)
        fates = {}
        for key in selected[:to_run]:
            if "hang" not in fates.values():
                fates[key] = rng.choices(["pass", "fail", "hang", "skip"], [30, 2, 1, 1])[0]
        code = None if "hang" in fates.values() else int("fail" in fates.values())
        returncode = -11 if code is None or rng.random() < 0.03 else code
        journal = journal_of(selected, fates, code, to_run=to_run)
        ledger.record(request, judge(journal, Ending(returncode=returncode), Terms()), ATTEMPT)
        if ledger.is_settled and checks_left and rng.random() < 0.3:
            checks_left -= 1
            ledger.check_exit(KEYS, (), has_other_files=False)
    return entries


def with_a_red_fact(rng, entry):
    """Also returns the key of the test that has failed, or None for a fault."""
    facts = entry.facts
    if rng.random() < 0.5:
        status = rng.choice([Status.ERROR, Status.CRASHED, Status.TIMEOUT])
        faults = (*facts.faults, Fault(status=status, message="added"))
        return replace(entry, facts=replace(facts, faults=faults)), None
    key = rng.choice(entry.of_try.tests or KEYS)
    outcome = rng.choice([Outcome.FAILED, Outcome.ERROR, Outcome.CRASHED, Outcome.TIMEOUT])
    tests = facts.tests | {key: CaseResult(nodeid=key, outcome=outcome, message="added")}
    return replace(entry, facts=replace(facts, tests=tests)), key


def is_excused_by_a_retry(entries, at, key):
    own = entries[at].of_try
    faulty = {it.of_try for it in entries if it.facts.faults}
    retries = [it for it in entries if it.of_try.is_retry and it.of_try not in faulty]
    if key is None:
        asked_again = (it.of_try for it in retries if it.of_try.number > own.number)
        return any(it.tests in (None, own.tests) for it in asked_again)
    return any(
        key in it.facts.tests
        and it.facts.tests[key].outcome is Outcome.PASSED
        and (it.of_try.number > own.number or own.purpose == "exit check")
        for it in retries
    )


@pytest.mark.parametrize("seed", range(3))
def test_any_red_fact_in_any_attempt_is_red_unless_a_retry_excuses_that_very_fact(seed):
    rng, turned_red, excused = random.Random(seed), 0, 0
    for _ in range(1000):
        entries = made_up_history(rng)
        was_red = result_of(FileLog(entries), "t.py", None, None).status.is_red
        at = rng.randrange(len(entries))
        entries[at], key = with_a_red_fact(rng, entries[at])
        result = result_of(FileLog(entries), "t.py", None, None)
        if result.status.is_red:
            turned_red += not was_red
            continue
        excused += 1
        assert not was_red and result.status is Status.FLAKY
        assert is_excused_by_a_retry(entries, at, key)
        shown = [it.message for test in result.tests if test.nodeid == key for it in test.earlier]
        assert key is None or "added" in shown
    assert turned_red > 400 and excused > 10


HEAD = """
import atexit, os, time, pytest
from events import first_time
def lose_the_card(): raise RuntimeError("CUDA error: an illegal memory access was encountered")
"""
CONFTEST = """
def pytest_sessionfinish(session):
    if hasattr(session.config, "has_leaked"): session.exitstatus = 1
"""
TEARDOWN = """
    @pytest.fixture(scope={!r})
    def rig():
        yield
        1 / 0
    def test_fact(rig): pass
"""
# Each is red under plain pytest.
FACTS = {
    "exit_code": "def test_fact(): atexit.register(os._exit, 23)",
    "exit_code_1": "def test_fact(): atexit.register(os._exit, 1)",
    "crash_at_exit": "def test_fact(): atexit.register(os.abort)",
    "session_hook": "def test_fact(pytestconfig): pytestconfig.has_leaked = True",
    "module_teardown": TEARDOWN.format("module"),
    "session_teardown": TEARDOWN.format("session"),
    "collection_error": """
        def test_fact(): pass
        class TestBroken:
            @pytest.mark.parametrize("absent", [1])
            def test_it(self): pass
    """,
    "failure": "def test_fact(): 1 / 0",
}
KNOWN = "[[known]]\ntests = ['test_*.py::test_cut']\nreason = 'a cut'\noutcomes = ['{}']\n"
# Each is green by itself: a test that follows the fact, and the config.
CUTS = {
    "xfail with a sticky error": ("@pytest.mark.xfail\ndef test_cut(): lose_the_card()", ""),
    "known sticky error": ("def test_cut(): lose_the_card()", KNOWN.format("failed")),
    "known crash": ("def test_cut(): os.abort()", KNOWN.format("crashed")),
    "known timeout": (
        "@pytest.mark.timeout(0.05, method='thread', func_only=True)\n"
        "def test_cut(): time.sleep(1000)",
        KNOWN.format("timeout"),
    ),
    "retried crash": ("def test_cut(): first_time(__name__) and os._exit(3)", "retries = 1"),
    "retried failure": ("def test_cut(): assert not first_time(__name__)", "retries = 1"),
    "retried sticky error": (
        "def test_cut(): first_time(__name__) and lose_the_card()",
        "retries = 1",
    ),
    "a process for each test": ("def test_cut(): pass", "isolate = 'test'"),
}


def write_cut_after(suite, cut, facts):
    test, config = CUTS[cut]
    suite.configure(config, "addopts = --continue-on-collection-errors")
    suite.write({"conftest.py": CONFTEST})
    for name, fact in facts.items():
        parts = HEAD, textwrap.dedent(fact), test, "def test_after(): pass"
        suite.write({f"test_{name}.py": "\n".join(parts)})


@pytest.mark.e2e
@pytest.mark.parametrize("cut", CUTS)
def test_no_cut_hides_a_fact(suite, cut):
    write_cut_after(suite, cut, FACTS | {"sound": "def test_fact(): pass"})
    statuses = suite.run().statuses
    green = [path for path, status in statuses.items() if not Status(status).is_red]
    assert (green, len(statuses)) == (["test_sound.py"], len(FACTS) + 1)


@pytest.mark.e2e
@pytest.mark.parametrize("cut", ["xfail with a sticky error", "known crash"])
@pytest.mark.parametrize("fact", ["exit_code", "session_hook", "collection_error"])
def test_no_cut_of_a_shared_process_hides_a_fact(suite, cut, fact):
    write_cut_after(suite, cut, {fact: FACTS[fact], "sound": "def test_fact(): pass"})
    assert suite.run("--isolate=slot").code == 1

"""The verdict, the ledger and the exit code, without processes. Plain pytest runs these in CI."""

import itertools
import random

import pytest

from testlanes.child.protocol import Step
from testlanes.execute.journal import Journal
from testlanes.execute.ledger import Ledger
from testlanes.execute.verdict import Ending, Terms, judge
from testlanes.model.exit_code import with_exit_code
from testlanes.model.plan import Job
from testlanes.model.results import (
    Attempt,
    Fault,
    FileResult,
    LaneResult,
    Problem,
    RunResult,
    Status,
)
from testlanes.model.settings import Settings

ATTEMPT = Attempt(started=0, duration=1, exit_code=0, signal=None, devices=(), log="")
DEADLINE = Fault(status=Status.TIMEOUT, message="late")


def journal_of(selected, fates, ended, reached=True):
    """A fate is pass, fail, skip, or hang: started and never finished."""
    journal = Journal()
    if reached:
        journal.apply(Step.REACHED)
    if selected is not None:
        journal.apply(Step.COLLECTED, tests=list(selected), to_run=len(selected))
    for key, fate in fates.items():
        journal.apply(Step.STARTED, key=key, limit=1)
        if fate in ("fail", "skip"):
            outcome = {"fail": "failed", "skip": "skipped"}[fate]
            journal.apply(
                Step.REPORTED, key=key, outcome=outcome, phase="call", message="", detail="", line=1
            )
        if fate != "hang":
            journal.apply(
                Step.FINISHED, key=key, duration=0, called=True, keep_output=False, properties=[]
            )
    if ended is not None:
        journal.apply(Step.ENDED, exit_code=ended)
    return journal


def result_of(ledger):
    return ledger.close(Job(id=0, path="t.py", target="t.py", settings=Settings()))


def status_of(journal, returncode, killed_for=None):
    ledger = Ledger(Settings())
    ledger.record(
        judge(journal, Ending(returncode=returncode, killed_for=killed_for), Terms()), ATTEMPT
    )
    return result_of(ledger).status.value


@pytest.mark.parametrize(
    ("selected", "fates", "ended", "returncode", "status"),
    [
        ("ab", {"a": "pass", "b": "skip"}, 0, 0, "passed"),
        ("ab", {"a": "pass", "b": "fail"}, 1, 1, "failed"),
        ("a", {"a": "fail"}, 0, 0, "failed"),
        ("", {}, 5, 5, "empty"),
        ("", {}, 0, 0, "empty"),
        ("", {}, 3, 3, "error"),
        (None, {}, 4, 4, "error"),
        ("ab", {"a": "pass"}, 0, 0, "error"),
        ("a", {"a": "pass"}, 1, 0, "error"),
        ("a", {"a": "pass"}, 0, 1, "error"),
        ("a", {"a": "pass"}, 5, 5, "error"),
        ("a", {"a": "hang"}, 0, 0, "error"),
        ("a", {"a": "pass"}, None, 0, "crashed"),
        ("a", {"a": "pass"}, 0, -11, "crashed"),
        ("a", {"a": "fail"}, 1, -6, "crashed"),
    ],
)
def test_the_table(selected, fates, ended, returncode, status):
    assert status_of(journal_of(selected, fates, ended), returncode) == status


def test_green_needs_all_three_witnesses():
    fates = ["pass", "skip", "fail", "hang", None]
    cases = itertools.product(
        fates, fates, [None, 0, 1, 5], [0, 1, 5, -9], [None, DEADLINE], [True, False]
    )
    for first, second, ended, returncode, killed_for, reached in cases:
        done = {key: fate for key, fate in zip("ab", (first, second), strict=True) if fate}
        status = status_of(journal_of("ab", done, ended, reached), returncode, killed_for)
        all_agree = {first, second} <= {"pass", "skip"} and ended == returncode == 0
        assert (not Status(status).is_red) == (all_agree and reached and not killed_for)
        assert not killed_for or status == "timeout"


def test_a_journal_with_a_foreign_line_is_an_error():
    journal = journal_of("a", {"a": "pass"}, 0)
    journal.feed(b"noise\n")
    assert status_of(journal, 0) == "error"


def test_a_record_split_between_two_reads_is_whole():
    journal = Journal()
    for part in (b'["ended", {"exit_', b'code": 3}]\n["rea'):
        journal.feed(part)
    assert (journal.exit_code, journal.is_damaged) == (3, False)


@pytest.mark.parametrize("seed", range(5))
def test_a_ledger_always_ends_and_is_green_only_if_every_test_last_passed(seed):
    rng = random.Random(seed)
    for _ in range(300):
        ledger = Ledger(Settings(retries=rng.randint(0, 2), max_restarts=rng.choice([1, 100])))
        selected, last_word, fault_stands = None, {}, False
        while order := ledger.next_order():
            assert len(ledger.attempts) < 40
            if rng.random() < 0.1:
                ledger.record(
                    judge(journal_of(None, {}, None), Ending(returncode=-11), Terms()), ATTEMPT
                )
                fault_stands |= order.only is None
                continue
            keys = [key for key in order.only or "abcd" if order.only is None or rng.random() < 0.9]
            selected = selected or keys
            fates = {}
            for key in keys:
                fates[key] = rng.choice(["pass"] * 6 + ["fail", "hang", "skip"])
                if fates[key] != "skip" or key not in last_word:
                    last_word[key] = fates[key]
                if fates[key] == "hang":
                    break
            code = -11 if "hang" in fates.values() else int("fail" in fates.values())
            journal = journal_of(keys, fates, None if code < 0 else code)
            ledger.record(judge(journal, Ending(returncode=code), Terms()), ATTEMPT)
        result = result_of(ledger)
        assert sorted(test.nodeid for test in result.tests) == list(selected or "")
        if not result.status.is_red:
            assert selected and all(last_word[key] in ("pass", "skip") for key in selected)
            assert not fault_stands or result.status is Status.FLAKY


@pytest.mark.parametrize(
    ("statuses", "problems", "code"),
    [
        (["passed", "empty", "skipped", "flaky"], [], 0),
        (["empty", "skipped"], [], 5),
        ([], [], 5),
        (["passed", "not-run"], [], 1),
        (["failed"], [3], 3),
        (["failed"], [3, 2], 2),
        ([], [2, 130], 130),
    ],
)
def test_the_first_exit_code_that_applies(statuses, problems, code):
    files = [
        FileResult(path="", lane=None, status=Status(it), duration=0, attempts=(), tests=())
        for it in statuses
    ]
    run = RunResult(
        format=1,
        exit_code=0,
        shard=None,
        files=tuple(files),
        lanes=(LaneResult(name=None),),
        problems=tuple(Problem(exit_code=it, message="") for it in problems),
    )
    assert with_exit_code(run).exit_code == code

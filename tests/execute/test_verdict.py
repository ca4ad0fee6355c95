"""The verdict, the ledger and the exit code, without processes. Plain pytest runs these in CI."""

import itertools

import pytest

from journals import ATTEMPT, journal_of
from testlanes.execute.facts.journal import Journal
from testlanes.execute.facts.judging import judge
from testlanes.execute.facts.verdict import Ending, Terms
from testlanes.model.exit_code import with_exit_code
from testlanes.model.plan import Job
from testlanes.model.results import (
    Fault,
    FileResult,
    LaneResult,
    Problem,
    RunResult,
    Status,
)
from testlanes.model.settings import Settings
from testlanes.runner.ledger import Ledger

DEADLINE = Fault(status=Status.TIMEOUT, message="late")


def status_of(journal, returncode, killed_for=None):
    ledger = Ledger(Job(id=0, path="t.py", target="t.py", settings=Settings()))
    verdict = judge(journal, Ending(returncode=returncode, killed_for=killed_for), Terms())
    ledger.record(ledger.take(), verdict, ATTEMPT)
    return ledger.result().status.value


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

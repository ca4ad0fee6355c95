"""What `--lf` remembers, with made-up results."""

import random

import pytest

from journals import ATTEMPT
from testlanes.model.plan import Job
from testlanes.model.results import CaseResult, Fault, FileResult, Outcome, Status
from testlanes.model.settings import Settings
from testlanes.store.history import FileUpdate, History, Owed, Unfinished

TESTS = ["a", "b", "c"]


def run(history, lane, selected=TESTS, failing=(), fault=False, present=TESTS, is_lf=False):
    """`fault` is a crash at exit, which only test `a` causes."""
    last_failed = history.failed_tests(lane, "f") if is_lf else ()
    job = Job(
        id=0,
        path="f",
        target="f",
        settings=Settings(),
        lane=lane,
        marker="" if selected == TESTS else " or ".join(selected),
        red_before=history.red_tests(lane, "f"),
        last_failed=last_failed,
    )
    ran = [it for it in present if it in selected and it in (last_failed or present)]
    tests = [
        CaseResult(nodeid=it, outcome=Outcome("failed" if it in failing else "passed"))
        for it in ran
    ]
    has_crashed = fault and "a" in ran
    is_red = has_crashed or any(it in failing for it in ran)
    file = FileResult(
        path="f",
        lane=lane,
        status=Status.FAILED if is_red else Status.PASSED,
        duration=1,
        attempts=(ATTEMPT,),
        tests=tuple(tests),
        fault=Fault(status=Status.CRASHED, message="") if has_crashed else None,
        deselected=len(set(present) - set(selected)),
    )
    history.record(
        FileUpdate(job, file, [it for it in job.red_before if it in present and it not in ran])
    )
    return file


@pytest.mark.parametrize("seed", range(4))
def test_a_failure_stays_until_its_lane_sees_it_pass(seed):
    rng = random.Random(seed)
    for _ in range(300):
        history, owed = History(), {lane: set() for lane in (None, "x", "y")}
        for _ in range(8):
            lane, selected = rng.choice([*owed]), rng.choice([TESTS, TESTS, ["a"], ["b", "c"]])
            is_lf = rng.random() < 0.3 and history.is_red(lane, "f")
            failing, fault = rng.sample(TESTS, rng.choice([0, 0, 1, 2])), rng.random() < 0.2
            file = run(history, lane, selected, failing, fault, is_lf=is_lf)
            passed = {it.nodeid for it in file.tests if it.outcome is Outcome.PASSED}
            owed[lane] -= passed | (
                {"exit"} if any(it.nodeid == "a" for it in file.tests) else set()
            )
            owed[lane] |= {it.nodeid for it in file.tests} - passed | (
                {"exit"} if file.fault else set()
            )
            for each, names in owed.items():
                rerun = history.failed_tests(each, "f")
                assert not names or history.is_red(each, "f")
                assert not rerun or names <= set(rerun)
        for lane in owed:
            run(history, lane)
        assert not any(history.is_red(lane, "f") for lane in owed)


def test_a_run_without_lanes_takes_a_lanes_failure_once():
    history = History()
    run(history, "x", failing=["b"])
    assert history.failed_tests(None, "f") == ("b",)
    run(history, None, is_lf=True)
    assert not history.is_red(None, "f") and history.failed_tests("x", "f") == ("b",)


def test_a_test_that_is_gone_is_forgotten():
    history = History()
    run(history, "x", failing=["b"])
    run(history, "x", selected=["a"], present=["a", "c"])
    assert not history.is_red("x", "f")


def test_a_killed_run_still_owes_what_had_not_ended_green(tmp_path):
    (tmp_path / ".run-tests").mkdir()
    first = Owed(None, "green", "")
    files = {0: first, 1: first._replace(path="red"), 2: first._replace(path="waiting")}
    unfinished = Unfinished(str(tmp_path), files)
    unfinished.note(0, is_owed=False)
    unfinished.note(1, is_owed=True)

    def red():
        return [
            it.path for it in files.values() if History.load(str(tmp_path)).is_red(None, it.path)
        ]

    assert red() == []
    (path,) = (tmp_path / ".run-tests/unfinished").iterdir()
    path.with_name("killed").write_bytes(path.read_bytes() + b"[2, nu")
    unfinished.discard()
    assert red() == ["red", "waiting"]
    History.update(str(tmp_path), [])
    assert red() == ["red", "waiting"] and not any(path.parent.iterdir())

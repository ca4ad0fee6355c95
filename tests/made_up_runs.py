"""Results for the tests of reports, made without processes."""

from dataclasses import replace

from testlanes.model.results import (
    FORMAT,
    SKIP_LIST,
    Attempt,
    CaseResult,
    Fault,
    FileResult,
    LaneResult,
    LeftOut,
    Outcome,
    Problem,
    RunResult,
    Status,
    WarningGroup,
)


def process(started=0.0, duration=1.0, **fields):
    defaults = {"exit_code": 0, "signal": None, "devices": (), "log": "a.log"}
    return Attempt(started=started, duration=duration, **defaults | fields)


def case(name, outcome=Outcome.PASSED, **fields):
    return CaseResult(nodeid=name, outcome=outcome, **{"attempt": 0} | fields)


def file_of(path, status, tests=(), attempts=None, lane=None, **fields):
    attempts = [process(log=f"{path}.log")] if attempts is None else attempts
    return FileResult(
        path=path,
        lane=lane,
        status=status,
        duration=sum(attempt.duration for attempt in attempts),
        attempts=tuple(attempts),
        tests=tuple(replace(test, nodeid=f"{path}::{test.nodeid}") for test in tests),
        **fields,
    )


def run_of(*files, **fields):
    return RunResult(files=files, **{"format": FORMAT, "exit_code": 1, "shard": None} | fields)


def log_of(path):
    return f"the text of {path}"


def mixed_run():
    """100 s on two slots. Slot 0 is idle from 40 s to 50 s, and device 2 throughout."""
    passing = file_of(
        "test_ok.py",
        Status.PASSED,
        [case("test_slow", duration=20.0), case("test_mac", Outcome.SKIPPED, message="no Metal")],
        [process(0, 40, startup=10, devices=("0",), log="ok.log")],
        lane="x86",
    )
    crashing = file_of(
        "test_crash.py",
        Status.CRASHED,
        [
            case("test_boom", Outcome.CRASHED, message="SIGSEGV", detail="in launch_kernel"),
            case("test_after", attempt=1, duration=3.0),
        ],
        [
            process(
                50,
                20,
                exit_code=None,
                signal="SIGSEGV",
                log="1.log",
                command="pytest -x test_crash.py",
            ),
            process(70, 30, reason="resume", log="2.log"),
        ],
        lane="arm",
    )
    failure = case("test_sum", Outcome.FAILED, message="assert 1 == 2", detail="E   assert 1 == 2")
    failing = file_of(
        "test_fail.py",
        Status.FAILED,
        [replace(failure, output="captured words", duration=9.0)],
        [process(0, 25, slot=1, devices=("0", "1"), log="fail.log")],
        lane="x86",
    )
    first_try = case("test_port", Outcome.FAILED, message="address in use")
    flaky = file_of(
        "test_flaky.py",
        Status.FLAKY,
        [case("test_port", Outcome.FLAKY, attempt=1, earlier=(first_try,))],
        [process(25, 5, slot=1), process(30, 5, slot=1, reason="retry")],
        lane="arm",
    )
    broken = file_of(
        "test_import.py",
        Status.ERROR,
        attempts=[process(35, 2, slot=1)],
        fault=Fault(status=Status.ERROR, message="collection failed", detail="No module named x"),
        lane="x86",
    )
    unstarted = file_of("test_late.py", Status.NOT_RUN, [], [], "x86", message="--maxfail was hit")
    return run_of(
        *(passing, crashing, failing, flaky, broken, unstarted),
        duration=100.0,
        devices=("0", "1", "2"),
        lanes=(LaneResult(name="x86"), LaneResult(name="arm", fail_on_flaky=True)),
        problems=(Problem(exit_code=1, message="device 2 was retired"),),
        notes=("forking is off",),
        left_out=(LeftOut(path="test_ik.py", lane=None, step=SKIP_LIST, reason="never passes"),),
        warnings=(WarningGroup(message="old API", location="a.py:1", nodeid="t", count=3),),
        coverage="TOTAL 91%",
    )


def large_run():
    """100,000 tests in 2,000 files. A tenth of them fail, in half of the files."""
    detail = "    compare(left, right)\n" * 40 + "E   AssertionError: tensors differ"
    failure = {"outcome": Outcome.FAILED, "message": "tensors differ", "detail": detail}
    files = [
        file_of(
            f"tests/test_{number:04}.py",
            Status.FAILED if number % 2 else Status.PASSED,
            [
                case(f"test_case[{at}]", duration=number + at / 100, **fields)
                for at, fields in enumerate([failure if number % 2 else {}] * 10 + [{}] * 40)
            ],
            [process(number // 16 * 5, 5, startup=1, slot=number % 16, log=f"{number}.log")],
        )
        for number in range(2000)
    ]
    return run_of(*files, duration=625.0)

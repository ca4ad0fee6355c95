"""Every fault, under both launchers: the right blame, the other tests run, nothing is left."""

from pathlib import Path

import pytest

from container import in_a_container
from faults import IMPORTS, SHORT, SLEEP, what_became_of, what_is_due, write_faults
from harness import FAILING, PASSING
from testlanes.child.protocol import KEPT_BYTES

pytestmark = pytest.mark.e2e


@pytest.mark.real_command
@pytest.mark.parametrize(
    "mode", ["--start=fork", "--start=spawn", "--isolate=slot", "--isolate=test", "--split"]
)
def test_every_fault(suite, mode):
    write_faults(suite, are_processes_shared=mode == "--isolate=slot")
    run = suite.run(mode, "-j3", "-v", "--junit-xml=junit.xml", patience=500)

    assert run.code == 1 and "\x1b" not in run.out
    assert run.launchers == {"spawn" if mode == "--start=spawn" else "fork"}
    assert what_became_of(run) == what_is_due()
    most = max(len(file["attempts"]) for file in run.files.values())
    assert most <= (3 if mode == "--isolate=test" else 2)


def test_every_fault_in_a_container(suite):
    write_faults(suite)
    command = in_a_container(suite)
    run = suite.run("-j3", "-v", "--junit-xml=junit.xml", command=command, patience=500)
    assert run.code == 1
    assert what_became_of(run) == what_is_due()


def test_no_file_sees_what_another_changed(suite, start):
    source = """
        import gc, json, os, random, sys, events
        def test_it():
            assert "POISON" not in os.environ and not hasattr(json, "poison")
            assert "poison" not in sys.path and sys.argv == ["pytest"]
            assert os.getpgrp() != os.getpgid(os.getppid()) and gc.isenabled()
            os.environ["POISON"] = json.poison = "yes"
            sys.path.append("poison")
            events.note("draws", random.random())
    """
    run = suite.write({"test_a.py": source, "test_b.py": source}).run(start)
    assert run.code == 0
    assert len(set(suite.lines("draws"))) == 2


@pytest.mark.parametrize("capture", ["fd", "no"])
def test_a_flood_is_capped_while_it_runs(suite, start, capture):
    source = """
        import os, time
        def test_flood():
            os.write(1, b"HEAD\\n")
            for _ in range(300):
                os.write(1, b"x" * 2**20)
            while os.fstat(1).st_blocks * 512 > 5 * 2**20:
                time.sleep(0.01)
            os.write(1, b"TA" + b"IL\\n")
            assert False
    """
    run = suite.write({"test_a.py": source}).run(start, "--", f"--capture={capture}")
    assert run.outcomes == {"test_flood": "failed"}
    log = Path(run.files["test_a.py"]["attempts"][0]["log"]).read_bytes()
    assert len(log) < 2 * KEPT_BYTES + 100
    assert b"HEAD\n" in log and b"TAIL\n" in log and b"bytes cut]" in log
    # --capture=no asks for the output, of which a flood is sampled.
    assert len(run.out) < (50 * 2**20 if capture == "no" else 100_000)


def test_endless_output_ends_as_a_timeout(suite, start):
    source = f"{IMPORTS}{SHORT}\ndef test_flood():\n    while True: print('x' * 10000)\n{PASSING}"
    run = suite.write({"test_a.py": source}).run(start, "--junit-xml", "junit.xml")
    assert run.outcomes == {"test_flood": "timeout", "test_ok": "passed"}
    assert (suite.root / "junit.xml").stat().st_size < 200_000


@pytest.mark.parametrize(
    "conftest",
    [
        "def pytest_runtestloop(): return True",
        "def pytest_runtest_protocol(): return True",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import pytest\ndef pytest_sessionstart(): pytest.exit('no', returncode=0)",
        "def pytest_sessionfinish(session): session.exitstatus = 0",
    ],
)
def test_a_conftest_cannot_turn_a_run_green(suite, conftest):
    run = suite.write({"conftest.py": conftest, "test_a.py": "def test_a(): assert 0"}).run()
    assert run.code == 1
    assert run.statuses["test_a.py"] in ("error", "crashed", "failed")


@pytest.mark.parametrize(("exit_code", "status"), [(0, "passed"), (1, "failed")])
def test_trust_exit_code(suite, exit_code, status):
    conftest = f"import pytest\ndef pytest_runtestloop(): pytest.exit('done', {exit_code})"
    suite.configure('[[override]]\nfiles = ["legacy/"]\ntrust-exit-code = true')
    run = suite.write({"legacy/conftest.py": conftest, "legacy/test_a.py": PASSING}).run()
    assert (run.code, run.statuses) == (exit_code, {"legacy/test_a.py": status})


def test_leaks_go_to_the_right_file_and_are_gone_before_the_next(suite, start):
    leaker = """
        import os, subprocess, events
        def test_leak():
            events.wait_for("innocent")
            subprocess.run("env -i setsid sleep 1000 & echo $! > pid", shell=True)
    """
    innocent = """
        import events
        def test_innocent():
            events.signal("innocent")
            events.wait_for("checked")
    """
    checker = """
        import os, events
        def test_gone():
            events.signal("checked")
            assert not os.path.exists(f"/proc/{open('pid').read().strip()}")
    """
    suite.write({"test_a.py": leaker, "test_b.py": innocent, "test_c.py": checker})
    run = suite.run(start, "-j2")
    assert run.code == 0
    leaks = {path: len(file["attempts"][0]["leaked"]) for path, file in run.files.items()}
    assert leaks == {"test_a.py": 1, "test_b.py": 0, "test_c.py": 0}


def test_resume_goes_by_node_id_not_by_position(suite):
    conftest = """
        import events
        def pytest_collection_modifyitems(items):
            if items and not events.first_time("collected"):
                items.reverse()
    """
    source = """
        import os, pytest, events
        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            events.note("ran", n)
            if n == 1: os.abort()
    """
    run = suite.write({"conftest.py": conftest, "test_a.py": source}).run()
    assert suite.lines("ran") == ["0", "1", "4", "3", "2"]
    assert list(run.outcomes.values()) == ["passed", "crashed", "passed", "passed", "passed"]


def test_a_test_that_is_not_collected_again_is_not_run(suite):
    source = """
        import os, pytest
        def test_crash(): os.abort()
        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_owed(pid): pass
    """
    run = suite.write({"test_a.py": source}).run("--junit-xml", "junit.xml")
    assert list(run.outcomes.values()) == ["crashed", "not-run"]
    assert "did not collect the same node ids" in run.out
    assert all("error" in tags for tags in suite.junit().values())


def test_restarts_are_bounded(suite):
    source = "import os, pytest\n@pytest.mark.parametrize('n', range(5))\ndef test(n): os.abort()"
    run = suite.configure("max-restarts = 2").write({"test_a.py": source}).run()
    assert list(run.outcomes.values()) == ["crashed"] * 3 + ["not-run"] * 2
    assert "max-restarts of 2" in run.out


def test_on_hang_runs_first_and_under_its_own_deadline(suite):
    suite.configure("""
        on-hang = ["sh", "-c", "kill -0 {pid} && echo alive-$((1+1)); sleep 1000"]
        command-timeout = 2
    """)
    source = f"{IMPORTS}{SHORT}\ndef test_a():\n    signal.setitimer(0, 0); {SLEEP}"
    run = suite.write({"test_a.py": source}).run("--grace=0.5")
    detail = run.tests["test_a"]["detail"]
    assert "alive-2" in detail and "did not end within 2s" in detail and "in test_a" in detail


@pytest.mark.parametrize(
    ("option", "other"), [("--file-timeout", "passed"), ("--run-timeout", "not-run")]
)
def test_file_and_run_deadlines(suite, option, other):
    source = f"""
        import time, pytest, events
        @pytest.fixture(scope="session")
        def rig():
            yield
            events.signal("powered off")
        def test_slow(rig): {SLEEP}
        def test_later(): pass
    """
    run = suite.write({"test_a.py": source, "test_b.py": PASSING}).run(option, "6", "--timeout=0")
    assert run.code == 1
    assert run.statuses == {"test_a.py": "timeout", "test_b.py": other}
    assert (run.outcomes["test_slow"], run.outcomes["test_later"]) == ("timeout", "not-run")
    assert option.lstrip("-") in run.tests["test_slow"]["message"]
    assert "in test_slow" in run.tests["test_slow"]["detail"] and suite.has("powered off")


def test_a_test_that_comes_back_too_late_lets_no_other_run_twice(suite):
    suite.configure('on-hang = ["sh", "-c", "touch hung; while kill -0 {pid}; do sleep 0.1; done"]')
    source = f"""
        import signal, pytest, events
        {SHORT}
        def test_late(): signal.setitimer(0, 0); events.wait_for("hung")
        def test_next(): events.note("ran", "next")
    """
    run = suite.write({"test_a.py": source}).run("--grace=0.5")
    assert run.outcomes == {"test_late": "timeout", "test_next": "passed"}
    assert suite.lines("ran") == ["next"]


def test_the_watchdog_works_without_pytest_timeout(suite):
    del suite.env["PYTEST_PLUGINS"]
    suite.write({"test_a.py": f"import time\ndef test_a(): {SLEEP}"})
    assert suite.run("--timeout", "0.5", "--grace=0.5").outcomes == {"test_a": "timeout"}


def test_func_only_leaves_fixtures_their_time(suite):
    source = """
        import time, pytest
        @pytest.fixture
        def simulator(): time.sleep(2)
        @pytest.mark.timeout(1, func_only=True)
        def test_a(simulator): pass
    """
    assert suite.write({"test_a.py": source}).run("--grace", "0.1").code == 0


def test_the_shown_command_keeps_the_node_ids_that_were_asked_for(suite):
    suite.write({"test_a.py": PASSING + FAILING})
    run = suite.run("test_a.py::test_bad", "test_a.py::test_ok")
    again = suite.shell(next(it for it in run.listed if "to debug" in it).partition("gdb: ")[2])
    assert again.code == 1 and "1 failed in" in again.out


def test_the_shown_command_reproduces_the_failure(suite):
    suite.configure('env = { MODE = "a b", HOME = "{tmp}" }\npytest-args = ["--slot", "{slot}"]')
    conftest = "def pytest_addoption(parser): parser.addoption('--slot')"
    source = """
        import os, pytest
        @pytest.mark.parametrize("x", ["it's [odd] $x"])
        def test_a(x, request):
            assert (os.environ["MODE"], request.config.option.slot) != ("a b", "0")
        def test_b(): assert False
    """
    run = suite.write({"conftest.py": conftest, "test_a.py": source}).run("-k", "test_a and odd")
    command = next(it for it in run.listed if "to debug" in it).partition("gdb: ")[2]
    again = suite.shell(command)
    assert again.code == 1 and "1 failed in" in again.out

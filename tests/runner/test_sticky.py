"""Errors that spoil a process, and tests that die of what an earlier one did."""

import pytest

pytestmark = pytest.mark.e2e

POISONED = """
    import pytest
    from events import note
    context = []
    def test_before(): pass
    def test_guilty():
        context.append("{error}")
        raise RuntimeError(context[0])
    @pytest.mark.parametrize("n", range(3))
    def test_healthy(n):
        if context:
            raise RuntimeError(context[0])
"""
ASYNCHRONOUS = """
    import os
    queue = []
    def test_guilty(): queue.append(os.abort)
    def test_victim(): [work() for work in queue]
"""
CUDA = "CUDA error: an illegal memory access was encountered"


def pasted(suite, run, label):
    return suite.shell(run.out.partition(label)[2].splitlines()[0])


@pytest.mark.parametrize("options", [(), ("--isolate", "slot"), ("--retries", 1)], ids=str)
def test_one_fresh_process_runs_the_rest(suite, options):
    suite.configure('device-check = ["touch", "checked"]')
    run = suite.write({"test_a.py": POISONED.format(error=CUDA)}).run("--devices", 0, *options)
    assert {name for name, it in run.outcomes.items() if it != "passed"} == {"test_guilty"}
    assert run.outcomes["test_guilty"] == "failed" and suite.has("checked")
    assert len({run.tests[f"test_healthy[{n}]"]["attempt"] for n in range(3)}) == 1


def test_a_pattern_of_ones_own_adds_to_the_default_within_max_restarts(suite):
    suite.write({"test_a.py": POISONED.format(error="link 3, lost")})
    suite.write({"test_b.py": POISONED.format(error=CUDA)})
    suite.configure('[[override]]\nfiles = ["test_b.py"]\nmax-restarts = 0')
    run = suite.run("--restart-on", r"link \d, lost")
    a, b = ([test["outcome"] for test in file["tests"]][2:] for file in run.files.values())
    assert (a, b) == (["passed"] * 3, ["not-run"] * 3)


@pytest.mark.parametrize("options", [(), ("--isolate", "slot")], ids=str)
def test_a_crash_that_comes_back_after_the_tests_before_it_is_not_flaky(suite, options):
    run = suite.write({"test_a.py": ASYNCHRONOUS}).run("--retries", 1, *options)
    assert (run.code, run.outcomes["test_victim"]) == (1, "crashed")
    assert "It passes alone" in run.out
    assert "Aborted" in pasted(suite, run, "under gdb: ").text
    assert suite.run("--lf", *options).outcomes["test_victim"] == "crashed"


def test_a_crash_that_goes_away_after_them_too_is_flaky(suite):
    once = (
        "import os, events\ndef test_a(): pass\ndef test_b(): events.first_time('b') and os.abort()"
    )
    run = suite.write({"test_a.py": once}).run("--retries", 1)
    assert (run.code, run.outcomes) == (0, {"test_a": "passed", "test_b": "flaky"})


@pytest.mark.parametrize("words", [("pkg",), ("--pyargs", "pkg")], ids=str)
def test_the_printed_commands_select_their_test_whatever_follows_the_dashes(suite, words):
    suite.write({"pkg/__init__.py": "", "pkg/test_a.py": ASYNCHRONOUS})
    run = suite.write({"pkg/test_b.py": "def test_other(): pass"}).run("--", *words)
    assert "collected 1 item" in pasted(suite, run, "under gdb: ").out
    assert "test_guilty" in suite.shell(run.results["bisect"]).out


def test_a_timeouts_command_times_out(suite):
    suite.write({"test_a.py": "import time\ndef test_a(): time.sleep(1000)"})
    again = pasted(suite, suite.run("--timeout", 1), "under gdb: ")
    assert again.code == 1 and "Timeout" in again.out

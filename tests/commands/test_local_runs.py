"""`--repeat`, `list --tests`, `--no-skip-list`, and the runs that are kept."""

import json

import pytest

from harness import FAILING, PASSING

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize("isolate", ["file", "slot"])
def test_repeat_gives_an_unsteady_tests_rate_and_devices(suite, isolate):
    source = """
        import os, events
        def test_steady(): events.note("pids", os.getpid())
        def test_unsteady(): assert os.environ["RUN_TESTS_DEVICES"] != "1"
    """
    run = suite.write({"test_a.py": source}).run(
        "--repeat=6", "--devices=0-2", "-j1", f"--isolate={isolate}", "--", "-rA"
    )
    assert (run.code, run.outcomes) == (1, {"test_steady": "passed", "test_unsteady": "failed"})
    assert len(set(suite.lines("pids"))) == 6 and len(run.results["files"]) == 1
    assert "test_a.py::test_unsteady: failed 2 of 6 (33%), on device 1 (2x)" in run.out
    assert run.out.count("--- failed") == run.out.count("PASSED test_a.py::test_steady") == 1


def test_repeats_run_at_once_and_x_stops_them(suite):
    source = "import events\ndef test_it(worker_id): events.signal(worker_id); events.wait_for('gw0'); events.wait_for('gw1')"
    assert suite.write({"test_a.py": source}).run("--repeat=2", "-j2").code == 0
    run = suite.write({"test_a.py": FAILING}).run("--repeat=50", "-x")
    assert (run.code, run.tests["test_bad"]["repeats"]["runs"]) == (1, 1)
    assert suite.run("--repeat=0").code == 2


def test_list_tests_has_pytests_own_node_ids(suite):
    cases = (
        "import pytest\n@pytest.mark.parametrize('n', [1, 2])\ndef test_n(n): open('ran', 'w')\n"
    )
    suite.write({"test_a.py": cases + PASSING, "sub/test_b.py": cases})
    theirs = [line for line in suite.pytest("--co", "-qk", "test_n").listed if "::" in line]
    assert suite.run("list", "--tests", "-k", "test_n").listed == theirs and not suite.has("ran")
    files = json.loads(suite.run("list", "--tests", "--format=json").out)["files"]
    assert [len(file["tests"]) for file in files] == [2, 3]
    assert suite.run("list", "--tests", "-k", "nosuchthing").code == 5
    assert "pass --tests" in suite.run("list", "-k", "nosuchthing").err
    broken = suite.write({"test_c.py": "import absent"}).run("list", "--tests")
    assert broken.code == 1 and "test_c.py" in broken.err and len(broken.listed) == 5


def test_a_skip_listed_file_can_be_tried(suite):
    suite.configure('[skip]\n"test_a.py" = "it hangs"').write({"test_a.py": PASSING})
    refused = suite.run("test_a.py")
    assert (
        refused.code == 5 and "--no-skip-list" in refused.out and "--allow-empty" not in refused.out
    )
    assert suite.run("test_a.py", "--no-skip-list").outcomes == {"test_ok": "passed"}


def test_runs_in_which_nothing_ran_push_none_out(suite):
    first = suite.configure("keep-runs = 2").write({"test_a.py": FAILING}).run()
    log = next(line for line in first.out.splitlines() if "log: " in line).split()[-1]
    folder = (suite.root / ".run-tests/latest").resolve()
    for _ in range(3):
        assert suite.run("--filter=nothing").code == 5
    assert "assert False" in suite.read(log) and suite.run("report").code == 5
    assert (
        suite.run("report", folder).code == 1 and suite.run("report", ".run-tests/latest").code == 5
    )
    suite.run(), suite.run()
    assert not suite.has(log) and len(list(suite.root.glob(".run-tests/runs/*"))) == 2


def test_the_rerun_line_lacks_the_flag_that_ended_the_run(suite):
    run = suite.write({"test_a.py": "import time\ndef test_it(): time.sleep(1000)"}).run(
        "--run-timeout=5", "-j2"
    )
    assert "--jobs 2" in run.results["rerun"] and "run-timeout" not in run.results["rerun"]
    assert "--preload" not in suite.run("--preload=absent").results["rerun"]


def test_an_earlier_trys_message_has_its_line_breaks(suite):
    run = suite.write({"test_a.py": "def test_it(): raise OSError('one\\ntwo')"}).run("--retries=1")
    assert "earlier try: failed: OSError: one\n    two" in run.out

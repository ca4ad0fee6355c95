"""A slow conftest is the rule, so each import of one is counted."""

import json

import pytest

from harness import FAILING, PASSING

pytestmark = pytest.mark.e2e

COUNTED = "import os, events, pytest\nevents.note('imports', os.getpid())\n"
SUMS_UP = """
def pytest_terminal_summary(terminalreporter):
    counts = {key: len(terminalreporter.stats.get(key, [])) for key in ("passed", "failed")}
    terminalreporter.write_line(f"summed up: {counts}")
"""
SETS_UP = """
def pytest_addoption(parser):
    parser.addoption("--board")
def pytest_configure(config):
    config.addinivalue_line("markers", "gpu")
    if not hasattr(config, "workerinput"):
        events.note("builds", "built")
        os.environ["KERNELS"] = "built"
    assert os.environ["KERNELS"]
"""
USES_KERNELS = "import os\ndef test_it(): assert os.environ['KERNELS'] == 'built'\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["tests/test_a.py::test_it", "-j2", "--", "--board", "sim", "-ra"],
        ["tests/test_a.py", "--devices=0", "-j1", "--preload=json", "--retries=1"],
        ["tests/test_a.py", "--isolate=slot", "--start=spawn"],
    ],
)
def test_one_file_imports_it_once_and_is_a_whole_session(suite, arguments):
    suite.write({"tests/conftest.py": COUNTED + SUMS_UP + SETS_UP, "tests/test_a.py": USES_KERNELS})
    run = suite.write({"tests/test_b.py": FAILING}).run(*arguments)
    assert run.code == 0 and run.outcomes == {"test_it": "passed"}
    assert len(suite.lines("imports")) == len(suite.lines("builds")) == 1
    assert run.results["plugin_summary"] == "summed up: {'passed': 1, 'failed': 0}"


def test_a_whole_session_shows_a_failure_once_and_keeps_it_in_its_log(suite):
    run = suite.write({"conftest.py": COUNTED + SUMS_UP, "test_a.py": FAILING}).run(
        "test_a.py", "-x"
    )
    assert run.results["plugin_summary"] == "summed up: {'passed': 0, 'failed': 1}"
    assert "= FAILURES =" in suite.read(run.files["test_a.py"]["attempts"][0]["log"])
    assert len(suite.lines("imports")) == 1 and "bisect" not in run.out


def test_one_file_has_a_lead_from_the_start_if_a_plugin_writes_a_report(suite):
    suite.use_installed_plugins("pytest_jsonreport", "metadata")
    crashes = PASSING + "def test_crash(): __import__('os').abort()\ndef test_last(): pass\n"
    suite.write({"conftest.py": COUNTED + SUMS_UP, "test_a.py": crashes})
    run = suite.run("test_a.py", "--", "--json-report")
    assert "summed up: {'passed': 2, 'failed': 1}" in run.results["plugin_summary"]
    assert json.loads(suite.read(".report.json"))["summary"]["total"] == 3


GATHERS = """
import json, pathlib
seen = []
def pytest_runtest_call(item): seen.append(item.name)
def pytest_testnodedown(node): seen.extend(getattr(node, "workeroutput", {}).get("seen", []))
def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"): session.config.workeroutput["seen"] = seen
    else: pathlib.Path("seen.json").write_text(json.dumps(seen))
"""
RESTARTS = "def test_a(): pass\ndef test_b(): raise OSError('device lost')\ndef test_c(): pass"


def test_what_one_file_gathers_through_workeroutput_outlasts_a_restart(suite):
    suite.write({"conftest.py": GATHERS, "test_a.py": RESTARTS})
    assert suite.run("test_a.py", "--restart-on=device lost").code == 1
    assert json.loads(suite.read("seen.json")) == ["test_a", "test_b", "test_c"]


def test_after_a_restart_without_a_lead_each_process_sums_itself_up(suite):
    suite.write({"conftest.py": COUNTED + SUMS_UP, "test_a.py": RESTARTS})
    run = suite.run("test_a.py", "--restart-on=device lost")
    assert run.out.count("summed up: ") == len(suite.lines("imports")) == 2
    assert "pass --lead always" in run.out
    run = suite.run("test_a.py", "--restart-on=device lost", "--lead=always")
    assert run.results["plugin_summary"] == "summed up: {'passed': 2, 'failed': 1}"


def test_a_crash_alone_calls_for_no_further_import(suite):
    suite.write({"conftest.py": COUNTED, "test_a.py": "def test_crash(): __import__('os').abort()"})
    assert suite.run("test_a.py").code == 1 and len(suite.lines("imports")) == 1


def test_what_only_a_conftest_knows_is_still_judged(suite):
    suite.write({"conftest.py": COUNTED + SETS_UP, "test_a.py": USES_KERNELS})
    assert suite.run("test_a.py", "-m", "not gpu").code == 0
    assert suite.run("test_a.py", "-m", "gpo").code == 2
    run = suite.run("test_a.py", "--", "--bord=sim")
    assert run.code == 2 and "unrecognized arguments: --bord=sim" in run.text


def test_one_process_keeps_a_leak_check_that_a_lead_would_pass(suite):
    check = """
        import leaks
        def pytest_sessionfinish(session):
            if hasattr(session.config, "workeroutput"): return
            if leaks.found: session.exitstatus = 1
    """
    leaking = "import leaks\ndef test_it(): leaks.found.append(1)"
    suite.write({"conftest.py": check, "leaks.py": "found = []", "test_a.py": leaking})
    assert suite.pytest("test_a.py").code == suite.run("test_a.py", "-j2").code == 1


@pytest.mark.parametrize("hooks", [SUMS_UP, SETS_UP, SUMS_UP + SETS_UP])
def test_a_run_imports_it_for_the_listing_the_lead_and_each_file(suite, hooks):
    test = USES_KERNELS if SETS_UP in hooks else PASSING
    run = suite.write({"conftest.py": COUNTED + hooks, "test_a.py": test, "test_b.py": test}).run(
        "-j2"
    )
    assert run.code == 0 and len(suite.lines("imports")) == 4
    assert SETS_UP not in hooks or suite.lines("builds") == ["built"]


def meeting(first, count):
    """From the import with that number on, this many must be under way at once."""
    return f"""
import time
while {first} <= len((events.HERE / "imports").read_text().split()) < {first + count - 1}:
    time.sleep(0.01)
"""


def test_a_lead_that_does_one_time_work_is_imported_beside_the_listing(suite):
    conftest = COUNTED + meeting(1, 2) + SETS_UP
    suite.write({"conftest.py": conftest, "test_a.py": USES_KERNELS, "test_b.py": USES_KERNELS})
    assert suite.run("-j2").code == 0
    assert len(suite.lines("imports")) == 4 and suite.lines("builds") == ["built"]


def test_tests_do_not_wait_for_a_lead_that_only_sums_up(suite):
    conftest = COUNTED + meeting(2, 3) + SUMS_UP
    run = suite.write({"conftest.py": conftest, "test_a.py": PASSING, "test_b.py": PASSING}).run(
        "-j2"
    )
    assert run.code == 0 and "'passed': 2" in run.results["plugin_summary"]


def test_one_time_work_of_a_conftest_that_the_listing_meets_later_is_done_once_too(suite):
    deeper = SETS_UP.replace("KERNELS", "MORE").replace("builds", "more").replace("board", "b")
    suite.write(
        {"conftest.py": COUNTED + SETS_UP, "deep/conftest.py": "import os, events" + deeper}
    )
    both = "import os\ndef test_it(): assert os.environ['KERNELS'] == os.environ['MORE']"
    assert suite.write({"deep/test_a.py": both, "test_b.py": USES_KERNELS}).run("-j2").code == 0
    assert suite.lines("builds") == suite.lines("more") == ["built"]

"""A retry, a split or `--lf` runs less than pytest would, and must not pass for the whole."""

import json
import signal

import pytest

from harness import FAILING, PASSING, wait_until

pytestmark = pytest.mark.e2e

RIG = """
    import os, pytest, events
    @pytest.fixture(scope={!r})
    def rig():
        yield
        1 / 0
    @pytest.mark.xfail
    def test_uses(rig): assert 0
"""


@pytest.mark.parametrize("mode", ["--isolate=test", "--isolate=file"])
def test_an_xfail_excuses_only_the_teardown_that_pytest_would_give_it(suite, mode):
    later = "    def test_later(): pass\n"
    suite.write(
        {
            "test_function.py": RIG.format("function") + later,
            "test_module.py": RIG.format("module") + later,
            "test_module_ends_in_it.py": RIG.format("module"),
            "test_session.py": RIG.format("session"),
            "test_z_suite_ends_in_it.py": RIG.format("session"),
        }
    )
    red = [path for path, status in suite.run(mode).statuses.items() if status != "passed"]
    assert red == ["test_module.py", "test_session.py"]


@pytest.mark.parametrize("mode", ["--isolate=file", "--isolate=slot"])
def test_a_split_does_not_leave_a_teardown_to_an_xfail(suite, mode):
    source = """
        import time, pytest
        @pytest.fixture(scope="module")
        def rig():
            yield
            1 / 0
        def test_uses(rig): pass
        @pytest.mark.xfail
        @pytest.mark.parametrize("n", range(20))
        def test_slow(n): time.sleep(0.1)
        def test_last(): pass
    """
    run = suite.write({"test_a.py": source}).run("-j2", "--split", mode)
    assert run.code == 1 and "ZeroDivisionError" in run.out


TWO_TESTS = """
    import atexit, os, events
    def test_leaves(request): {}
    def test_flaky(): events.first_time(__name__) and {}
"""
JUDGE = """
    def pytest_sessionfinish(session, exitstatus):
        if exitstatus == 0 and hasattr(session.config, "leak"): session.exitstatus = 1
"""


def test_an_exit_that_a_flaky_test_hid_is_witnessed(suite):
    cases = {
        "dies": ("atexit.register(os.abort)", "os.abort()", "crashed"),
        "code": ("atexit.register(os._exit, 1)", "1 / 0", "error"),
        "count": ("request.session.testsfailed += 1", "1 / 0", "error"),
        "hook/hook": ("request.config.leak = 1", "1 / 0", "error"),
        "hook/sound": ("pass", "1 / 0", "flaky"),
        "crash": ("pass", "os.abort()", "flaky"),
        "plain": ("pass", "1 / 0", "flaky"),
    }
    paths = {name: "{}{}test_{}.py".format(*name.rpartition("/")) for name in cases}
    suite.write({paths[name]: TWO_TESTS.format(*case[:2]) for name, case in cases.items()})
    run = suite.write({"hook/conftest.py": JUDGE}).run("--retries=1", "-j2")
    assert run.statuses == {paths[name]: case[2] for name, case in cases.items()}
    codes = {name: [it["exit_code"] for it in run.files[paths[name]]["attempts"]] for name in cases}
    assert (codes["plain"], codes["crash"], codes["hook/sound"]) == (
        [1, 0],
        [None, 0, 0],
        [1, 0, 0],
    )


@pytest.mark.parametrize(("left", "code"), [("atexit.register(os.abort)", 1), ("pass", 0)])
def test_a_shared_process_owes_its_exit_for_every_file(suite, left, code):
    suite.write({"test_a.py": f"import atexit, os\ndef test_leaves(): {left}"})
    suite.write({"test_b.py": TWO_TESTS.format("pass", "os.abort()")})
    run = suite.run("--retries=1", "--isolate=slot")
    assert run.code == code and "[3/2]" not in run.out


def test_a_test_that_fails_only_in_company_does_not_hide_the_exit_for_good(suite):
    source = """
        state = []
        def test_leaks(request): request.config.leak = state.append(1)
        def test_victim(): assert not state
    """
    run = suite.write({"conftest.py": JUDGE, "test_a.py": source}).run("--retries=1")
    faults = [it["fault"]["message"] for it in run.files["test_a.py"]["attempts"] if it["fault"]]
    assert (run.code, faults) == (1, ["no test failed, but pytest's exit code was 1"])


def notebook(*cells):
    common = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [common | {"source": source, "id": f"c{n}"} for n, source in enumerate(cells)]
    return json.dumps({"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": cells})


def test_the_cells_of_a_notebook_stay_together(suite):
    cells = notebook(
        "x = 1", "assert 'x' not in dir()", "import time; time.sleep(1)", "y = x", "y = x"
    )
    suite.use_installed_plugins("nbval").write({"a.ipynb": cells})
    options = ["-j2", "--split", "--retries=1", "--", "--nbval-lax"]
    expected = ["passed", "failed", "passed", "passed", "passed"]
    assert list(suite.run("--isolate=test", *options).outcomes.values()) == expected
    assert list(suite.run("--lf", *options[3:]).outcomes.values()) == expected


def test_mypy_checks_every_file(suite):
    suite.use_installed_plugins("mypy").write({"a.py": "", "b.py": "", "c.py": "x: int = ''"})
    run = suite.run("-j2", "--exclude=events", "--", "--mypy")
    assert run.statuses == {"a.py": "passed", "b.py": "passed", "c.py": "failed"}


def test_a_repeat_is_red_unless_each_test_ran_every_time(suite):
    head = "import pytest, events\nis_first = events.first_time(__name__)\n"
    suite.write(
        {
            "test_collected.py": f"{head}if is_first:\n  def test_a(): pass",
            "test_imported.py": f"{head}is_first or pytest.skip(allow_module_level=True)\ndef test_b(): pass",
            "test_skipped.py": f"{head}def test_c(): is_first or pytest.skip()",
            "test_steady.py": f"{head}def test_d(): pytest.skip()\ndef test_e(): pass",
        }
    )
    run = suite.run("--repeat=3")
    assert (run.code, list(run.statuses.values())) == (1, ["not-run"] * 3 + ["passed"])
    assert "test_skipped.py::test_c ran only 1 of 3 times, and was skipped" in run.out


@pytest.mark.parametrize("trusted", ["test_a.py", "test_*.py"])
def test_a_hook_that_raises_in_the_listing_is_red_whoever_is_trusted(suite, trusted):
    conftest = "def pytest_ignore_collect(collection_path): assert collection_path.name != 'data'"
    suite.configure(f"[[override]]\nfiles = ['{trusted}']\ntrust-exit-code = true")
    run = suite.write(
        {"conftest.py": conftest, "data": "", "test_a.py": PASSING, "test_b.py": PASSING}
    ).run()
    assert run.code == 1 and "could not list the suite" in run.out


MENDED = "import os\ndef test_mended(): assert os.path.exists('mended')"


def test_last_failed_keeps_what_another_lane_or_selection_has_not_shown(suite):
    source = """
        import os, pytest
        @pytest.mark.slow
        def test_in_a(): assert os.environ["LANE"] != "a"
        def test_fine(): pass
    """
    stand_in = RIG.format("module").replace("@pytest.mark.xfail", "").replace("assert 0", "pass")
    suite.configure("[lanes.a]\nenv.LANE = 'a'\n[lanes.b]\nenv.LANE = 'b'")
    suite.write(
        {"test_a.py": source, "test_b.py": MENDED, "test_c.py": stand_in + "    " + PASSING}
    )
    suite.run("--lane=a,b")
    assert "test_a.py::test_in_a" in suite.read(".pytest_cache/v/cache/lastfailed")
    suite.run("--lane=a", "-m", "not slow")
    run = suite.write({"mended": ""}).run("--lane=a", "--lf")
    assert run.outcomes == {
        "test_in_a": "failed",
        "test_mended": "passed",
        "test_uses": "passed",
        "test_ok": "error",
    }


def test_last_failed_after_a_kill(suite):
    waits = "import events\ndef test_waits(): events.signal('waiting'); events.wait_for('mended')"
    suite.write({"test_a.py": MENDED}).run()
    suite.write({"test_b.py": FAILING, "test_c.py": PASSING, "test_d.py": waits})
    process = suite.start()
    next(line for line in process.stdout if "test_c.py" in line)
    suite.wait_for("waiting")
    process.send_signal(signal.SIGKILL)
    suite.finish(process)
    wait_until(lambda: not suite.processes())
    run = suite.write({"mended": ""}).run("--lf")
    assert run.statuses == {"test_a.py": "passed", "test_b.py": "failed", "test_d.py": "passed"}

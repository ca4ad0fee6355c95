"""`--isolate slot`: one supervised process serves file after file."""

import sys

import pytest

from harness import FAILING, PASSING, PRINTED_PYTEST, REPOSITORY

pytestmark = pytest.mark.e2e

SLOT = "--isolate=slot"
RIG = """
    import os, pytest, events
    @pytest.fixture(scope="session", autouse=True)
    def rig():
        events.note("rigs", os.getpid())
        yield
        exec(os.environ.get("TEARDOWN", ""))
"""
NOTES = "import os, events\nevents.note('imports', __name__)\ndef test_{0}(): events.note('ran', '{0}')\n"


def files(names):
    return {f"test_{name}.py": NOTES.format(name) for name in names}


@pytest.mark.parametrize("jobs", [1, 2])
def test_imports_and_session_fixtures_are_paid_once_a_slot(suite, start, jobs):
    run = suite.write({"conftest.py": RIG} | files("abcdef")).run(SLOT, start, f"-j{jobs}")
    assert run.code == 0 and sorted(suite.lines("ran")) == list("abcdef")
    assert len(suite.lines("rigs")) <= jobs and len(suite.lines("imports")) <= 6 * jobs


def test_one_slot_is_plain_pytest(suite):
    conftest = """
        import pytest, events
        @pytest.fixture(scope="session", params=["cpu", "gpu"])
        def device(request):
            events.note("story", f"on {request.param}")
            yield
            events.note("story", f"off {request.param}")
        @pytest.fixture(scope="package", autouse=True)
        def package():
            yield
            events.note("story", "package")
        @pytest.fixture(autouse=True)
        def tell(request): events.note("story", request.node.nodeid)
    """
    uses = "def test_on(device): pass\ndef test_leans(): import builtins; builtins.LATE"
    suite.write({"p/__init__.py": "", "p/conftest.py": conftest, "p/test_a.py": uses})
    suite.write({"p/test_b.py": uses, "z/test_c.py": "import builtins\nbuiltins.LATE = 1"})
    suite.write(
        {".run-tests/history.json": '{"files": {"p/test_b.py": {"": {"red_tests": ["x"]}}}}'}
    )
    assert suite.pytest().code == 0
    theirs = suite.lines("story")
    assert suite.run(SLOT).code == 0 and suite.lines("story") == theirs * 2


def test_outcomes_and_errors_are_pytests(suite):
    suite.write({"test_a.py": PASSING + FAILING, "test_b.py": "import absent", "test_d.py": ""})
    suite.write({"test_c.py": "import pytest\npytest.importorskip('absent')"})
    suite.write({"x/test_e.py": PASSING, "y/test_e.py": PASSING, "conftest.py": RIG})
    tool = [sys.executable, str(REPOSITORY / "tools/compare.py")]
    assert suite.run(".", SLOT, command=tool, env={"TEARDOWN": "1/0"}).listed[-1] == "0 differences"


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_crash_replaces_the_process_and_nothing_runs_twice(suite, jobs):
    crashes = (
        NOTES.format("b") + "def test_crash(): os.abort()\ndef test_b2(): events.note('ran', 'b2')"
    )
    run = suite.write(files("ac") | {"test_b.py": crashes}).run(SLOT, f"-j{jobs}")
    assert sorted(suite.lines("ran")) == ["a", "b", "b2", "c"]
    assert list(run.statuses.values()) == ["passed", "crashed", "passed"]
    if jobs == 1:
        assert suite.lines("imports") == ["test_a", "test_b", "test_c", "test_b", "test_c"]
        assert f"{PRINTED_PYTEST} test_a.py test_b.py::test_crash\n" in run.out


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("where", ["sub/test_b.py", "sub/conftest.py"])
def test_a_crash_at_import_costs_that_file_alone(suite, jobs, where):
    suite.write(files("ac") | {"sub/test_b.py": PASSING} | {where: "import os\nos.abort()"})
    run = suite.run(SLOT, f"-j{jobs}")
    assert run.statuses == {
        "sub/test_b.py": "crashed",
        "test_a.py": "passed",
        "test_c.py": "passed",
    }
    assert sorted(suite.lines("ran")) == ["a", "c"]


@pytest.mark.parametrize(
    "teardown", ["1/0", "os.abort()", "import atexit; atexit.register(os.abort)"]
)
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_fault_at_the_end_names_the_files_and_no_retry_clears_it(suite, teardown, jobs):
    only_together = f"if os.path.exists('ran') and events.first_time('x'): exec({teardown!r})"
    suite.configure('isolate = "slot"\n[[override]]\nfiles = ["test_0.py"]\nisolate = "file"')
    # It keeps the second slot to itself, so the teardown comes after the last test, and not in it.
    waits = "import events\ndef test_0(): events.wait_for('x')" if jobs == 2 else ""
    suite.write({"conftest.py": RIG, "test_0.py": waits} | files("ab"))
    run = suite.run(f"-j{jobs}", "--retries=1", env={"TEARDOWN": only_together})
    assert run.code == 1 and "had served 2 files: test_a.py, test_b.py" in run.out
    assert "--include-files test_a.py,test_b.py" in run.out
    assert list(suite.run("--lf").files) == ["test_a.py", "test_b.py"]


def test_a_leak_names_the_files_that_may_have_left_it(suite):
    leaks = "import subprocess\ndef test_a(): subprocess.Popen(['sleep', '999'])"
    run = suite.write({"test_a.py": leaks, "test_b.py": PASSING}).run(SLOT)
    assert run.code == 0 and "had served 2 files: test_a.py, test_b.py" in run.out


def test_an_override_keeps_files_apart_and_a_timeout_does_not(suite):
    suite.configure("""
        isolate = "slot"
        [[override]]
        files = ["test_b.py"]
        isolate = "test"
        [[override]]
        files = ["test_c.py"]
        timeout = 77
    """)
    conftest = "import events\ndef pytest_timeout_set_timer(item, settings): events.note('limits', settings.timeout)"
    source = "import os, events\ndef test_1(): events.note(__name__, os.getpid())\ntest_2 = test_1"
    suite.write({"conftest.py": conftest} | {f"test_{name}.py": source for name in "abcd"})
    assert suite.run().code == 0
    pids = {name: set(suite.lines(f"test_{name}")) for name in "abcd"}
    assert pids["a"] == pids["c"] == pids["d"] and len(pids["b"] - pids["a"]) == 2
    assert [float(limit) for limit in suite.lines("limits")] == [600, 600, 77, 77] + [600] * 4


def test_the_prescan_leases_and_each_files_log_stay(suite):
    hook = "import pytest\ndef pytest_itemcollected(item):\n  if 'wide' in item.name: item.add_marker(pytest.mark.device_count(2))"
    source = "import os, pytest\n@pytest.mark.arm_ci\ndef test_{0}(): print('from {0}', os.environ['CUDA_VISIBLE_DEVICES'])"
    suite.write({f"test_{name}.py": source.format(name) for name in ("a", "wide", "z")})
    suite.write({"conftest.py": hook, "test_other.py": "import os\nos.abort()"})
    run = suite.run(SLOT, "-m", "arm_ci", "--devices=4,5", "-j1", "--", "-s")
    logs = [(suite.root / file["attempts"][0]["log"]).read_text() for file in run.files.values()]
    assert run.code == 0 and [log.count("from ") for log in logs] == [1, 1, 1]
    assert "from a 4\n" in logs[0] and "from wide 4,5\n" in logs[1]


def test_a_device_is_checked_only_once_the_process_has_left_it(suite):
    suite.configure('device-check = ["sh", "-c", "kill -0 $(cat pid) || echo checked >> story"]')
    hangs = "import os, time, pytest, events\n@pytest.mark.timeout(0.3)\ndef test_a():\n  events.signal('pid', os.getpid()); time.sleep(99)"
    after = "import events\ndef test_b(): events.note('story', 'b')"
    suite.write({"test_a.py": hangs, "test_b.py": after}).run(SLOT, "--devices=0")
    assert suite.lines("story") == ["checked", "checked", "b"]


@pytest.mark.parametrize("stop", [["-x"], []], ids=["-x", "pytest.exit"])
def test_a_stop_tears_the_session_down(suite, stop):
    stops = FAILING if stop else "import pytest\ndef test_bad(): pytest.exit('hot')\n"
    suite.write({"conftest.py": RIG, "test_b.py": stops + PASSING} | files("ac"))
    run = suite.run(SLOT, *stop, env={"TEARDOWN": "events.signal('off')"})
    assert run.code == 1 and suite.has("off") and suite.lines("ran") == ["a"]
    assert run.outcomes["test_ok"] == run.statuses["test_c.py"] == "not-run"
    assert not any(file["fault"] for file in run.files.values())


def test_a_suites_own_run_loop_gets_a_process_for_each_file(suite):
    loop = "import events\ndef pytest_runtestloop(): events.note('loops', 1)"
    run = suite.write({"conftest.py": loop} | files("ab")).run(SLOT)
    assert run.code == 0 and "its own pytest_runtestloop" in run.out
    assert len(suite.lines("loops")) == 2


def test_coverage_last_failed_and_a_wrong_node_id(suite):
    suite.use_installed_plugins().write({"lib.py": "def a():\n  pass\ndef b():\n  pass"})
    suite.write(
        {f"test_{n}.py": f"import lib\ndef test_{n}(): lib.{n}()\n" + FAILING for n in "ab"}
    )
    assert "100%" in suite.run(SLOT, "-j2", "--", "--cov=lib").results["coverage"]
    assert suite.run(SLOT, "--lf").outcomes == {"test_bad": "failed"}
    run = suite.run(SLOT, "test_a.py::test_a", "test_b.py::test_c")
    assert run.code == 2 and "no such test: test_b.py::test_c" in run.out


@pytest.mark.parametrize("scope", ["function", "module"])
def test_the_only_files_last_test_has_its_own_teardown(suite, scope):
    source = f"import pytest\n@pytest.fixture(scope='{scope}')\ndef f():\n  yield\n  1 / 0\ndef test_it(f): pass"
    run = suite.write({"test_a.py": source}).run("-j2", "--isolate=slot")
    assert (run.code, run.outcomes) == (1, {"test_it": "error"})

"""`[[known]]`, by the real command."""

import json
import re
import textwrap

import pytest

from harness import FAILING, PASSING, needs

pytestmark = pytest.mark.e2e

TESTS = """
    import os, subprocess, time, pytest
    from events import note
    @pytest.fixture(autouse=True)
    def counted(request): note("ran", request.node.name)
    @pytest.fixture
    def own():
        yield
        1 / 0
    @pytest.fixture(scope="module")
    def wider(): yield
    def test_before(wider): pass
    def test_crash(): os.abort()
    def test_failure(): raise ValueError("wrong sum")
    @pytest.mark.timeout(0.5, func_only=True)
    def test_hang(): time.sleep(1000)
    def test_skip(): os.abort()
    def test_flaky(): pass
    @pytest.mark.xfail
    def test_own_xfail(): 1 / 0
    def test_teardown(wider, own): pass
"""


def entry(*tests, reason="a reason", **more):
    fields = {"tests": [f"test_a.py::{it}" for it in tests], "reason": reason} | more
    values = {name: it if name == "until" else json.dumps(it) for name, it in fields.items()}
    return "[[known]]\n" + "".join(f"{name} = {value}\n" for name, value in values.items())


LISTED = (
    entry("test_failure", "test_teardown", reason="new chip")
    + entry("test_crash", "test_hang", reason="new chip", outcomes=["crashed", "timeout"])
    + entry("test_skip", expect="skip", reason="takes the card down")
    + entry("test_flaky", expect="flaky")
)


@pytest.mark.parametrize("options", [("-x",), ("--isolate=slot", "--retries=1")], ids=str)
def test_known_failures_are_green_run_once_and_count_apart(suite, options):
    suite.configure(LISTED).write({"test_a.py": TESTS, "test_b.py": PASSING})
    # Older pytest shows the tracebacks of xfails unasked.
    shown = ["-rxs", *["--xfail-tb"] * (pytest.version_tuple >= (8, 3))]
    run = suite.run(*options, "--junit-xml=junit.xml", "--html=page.html", "--", *shown)
    xfailed = {name for name, outcome in run.outcomes.items() if outcome == "xfailed"}
    assert run.code == 0 and run.outcomes["test_skip"] == "skipped"
    assert xfailed == {f"test_{it}" for it in ("crash", "failure", "hang", "teardown", "own_xfail")}
    assert "new chip (crashed: killed by SIGABRT" in run.tests["test_crash"]["message"]
    assert "tests: 3 passed, 1 xfailed, 4 known failures, 1 known skip" in run.out
    # The one before the crash runs again, to show its exit.
    ran = suite.lines("ran")
    assert {name for name in ran if ran.count(name) > 1} == {
        "test_before"
    } and "test_skip" not in ran
    assert run.results["plugin_summary"].count(" - known failure: new chip") == 4
    assert "\nknown failure: new chip (crashed: killed by SIGABRT" in run.results["plugin_summary"]
    assert suite.read("junit.xml").count('name="known" value="new chip"') == 4
    assert "4 known failures, 1 known skip" in suite.read("page.html")


NOT_EXCUSED = {
    "pass": "def test_it(): pass",
    "other failure": "def test_it(): raise KeyError('in the source: known error')if 0 else OSError",
    "other crash": "def test_it(): os._exit(3)",
    "known crash after another failure": """
        @pytest.fixture
        def own(): yield; print("known error", flush=True); os.abort()
        def test_it(own): 1 / 0
    """,
    "crash at exit": "def test_it(): atexit.register(os.abort); raise OSError('known error')",
    "crash at exit, which a known crash hides": """
        def test_first(): atexit.register(os.abort)
        def test_it(): print("known error", flush=True); os.abort()
    """,
    "wider teardown": """
        @pytest.fixture(scope="module")
        def rig(): yield; raise OSError("known error")
        def test_it(rig): raise OSError("known error")
    """,
    "crash in a wider teardown": """
        @pytest.fixture(scope="module")
        def rig(): yield; print("known error", flush=True); os.abort()
        def test_it(rig): raise OSError("known error")
    """,
    "teardown of an earlier parameter": """
        @pytest.fixture(scope="module", params=["first", "it"])
        def rig(request): yield; assert request.param == "it", "known error"
        def test_a(rig): pass
    """,
    "collection error": "raise OSError('known error')\ndef test_it(): pass",
    "test that cannot run": "@pytest.mark.device_count(9)\ndef test_it(): raise OSError('known error')",
    "prefix": "def test_it(): raise OSError('known error')\ndef test_it_too(): raise OSError('known error')",
}


@pytest.mark.parametrize("retries", [0, 1])
def test_an_entry_excuses_its_own_test_and_nothing_else(suite, retries):
    head = "import atexit, os, pytest\n"
    files = {
        f"test_{n}.py": head + textwrap.dedent(it) for n, it in enumerate(NOT_EXCUSED.values())
    }
    config = "[[known]]\ntests = ['*::test_it', '*[it]']\nreason = 'r'\nmatch = 'known error'"
    suite.configure(config).write(
        files | {"test_sound.py": "def test_it(): raise OSError('known error')"}
    )
    statuses = suite.run("--devices=0,1", f"--retries={retries}").statuses
    green = [
        name
        for name, file in zip(NOT_EXCUSED, files, strict=True)
        if statuses[file] in ("passed", "flaky")
    ]
    assert (green, statuses["test_sound.py"]) == ([], "passed")


def test_a_pass_is_red_for_plugins_too_and_is_not_retried(suite):
    suite.configure(entry("test_ok")).write({"test_a.py": PASSING})
    run = suite.run("test_a.py", "--retries=2", "--", "-rf")
    assert (run.code, len(run.files["test_a.py"]["attempts"])) == (1, 1)
    assert (
        "Remove the entry" in run.out
        and "FAILED test_a.py::test_ok" in run.results["plugin_summary"]
    )


def test_an_entry_applies_where_when_and_lanes_say(suite):
    config = "[lanes.arm]\n[lanes.x86]\n" + entry("test_bad", lanes=["arm"], when="os_name != ''")
    config += entry("test_bad", when="platform_machine == 'vax'")
    run = suite.configure(config).write({"test_a.py": FAILING}).run("--lane=arm,x86")
    assert {it["lane"]: it["status"] for it in run.results["files"]} == {
        "arm": "passed",
        "x86": "failed",
    }
    assert suite.run("--lane=arm", "--known=ignore").code == 1


def test_only_with_repeat_tells_which_entries_can_go(suite):
    tests = """
        from events import first_time
        def test_mended(): pass
        def test_skipped(): pass
        def test_at_times(): assert first_time("once")
        def test_still(): 1 / 0
        def test_other(): 1 / 0
    """
    suite.configure(
        entry("test_mended", "test_at_times", "test_still") + entry("test_skipped", expect="skip")
    )
    run = suite.write({"test_a.py": tests, "test_b.py": "1 / 0"}).run("--known=only", "--repeat=3")
    assert len(run.tests) == 4 and [*run.files] == ["test_a.py"]
    assert re.findall(r"::(\w+): passed 3 of 3, so its entry can go", run.out) == [
        "test_mended",
        "test_skipped",
    ]
    assert "test_at_times: passed only 1 of 3" in run.out
    history = json.loads(suite.run("history", "--format=json").out)
    assert [it["pattern"][11:] for it in history["known_passing"]] == [
        "test_mended",
        "test_skipped",
    ]


def test_stale_entries_warn_in_a_run_and_fail_the_check(suite):
    sound = entry("test_bad") + entry("test_absent", when="os_name == 'vms'")
    sound += entry("test_of_arm[arm]", lanes=["arm"]) + "[lanes.arm]\nenv = { CHIP = 'arm' }\n"
    of_arm = "import os, pytest\n@pytest.mark.parametrize('chip', [os.getenv('CHIP')])\ndef test_of_arm(chip): pass\n"
    suite.write({"test_a.py": of_arm + FAILING}).configure(sound)
    assert suite.run("check", "--collect").code == 0
    suite.configure(sound + entry("test_gone") + entry("test_bad", until="2020-01-01"))
    run, check = suite.run("-k", "bad"), suite.run("check", "--collect", "--format=json")
    assert run.code == 0 and "is past its until of 2020-01-01" in run.out
    assert re.findall(r"(\w+) matches no test", run.out) == ["test_gone"]
    assert [it["kind"] for it in json.loads(check.out)["findings"]] == [
        "known-expired",
        "known-idle",
    ]


@pytest.mark.parametrize("name", ["run-tests.toml", "pyproject.toml"])
def test_as_known_turns_the_run_green_whatever_the_ids_hold(suite, name):
    tests = r"""
        import os, pytest
        BAD = ["*", "a\\*", 'q"uo\'te', "]\n#", "é\x7f😀", "a::b", "{x}"]
        @pytest.mark.parametrize("text", [*BAD, "a", "fine"])
        def test_it(text): assert text not in BAD, text
        @pytest.fixture(scope="module", params=[1, 2])
        def rig(): yield
        def test_crash(rig): os.abort() if os.getenv("PYTEST_CURRENT_TEST").count("[2]") else 0
        def test_last(): pass
    """
    before = "[tool.run-tests]\ngrace = 4" if name == "pyproject.toml" else ""
    suite.configure(
        pytest="disable_test_id_escaping_and_forfeit_all_rights_to_community_support = true"
    )
    suite.write({"test_a.py": tests} | ({name: before} if before else {}))
    assert suite.run().code == 1
    printed = suite.run("report", "--as-known")
    run = suite.write({name: (before + printed.out).encode()}).run()
    assert (printed.code, printed.err, run.code) == (0, "", 0)
    assert "8 known failures" in run.out


def test_a_change_to_its_entries_reruns_a_file_and_parts_shards(suite):
    suite.configure(entry("test_bad")).write({"test_a.py": FAILING, "test_b.py": PASSING})
    assert suite.run("--changed").code == 0
    suite.run("--shard=1/2", f"--json={suite.temp}/1.json")
    suite.configure(entry("test_bad", match="other"))
    assert suite.run("--changed").statuses == {"test_a.py": "failed"}
    suite.run("--shard=2/2", f"--json={suite.temp}/2.json")
    assert "differ in the known failures" in suite.run("report", *suite.temp.glob("?.json")).out


@pytest.mark.heavy
@needs("mpirun")
def test_a_known_failure_of_one_rank(suite):
    tests = "import os\ndef test_it(): assert os.environ['OMPI_COMM_WORLD_RANK'] == '0'\n" + PASSING
    suite.configure(entry("test_it")).write({"test_a.py": tests})
    run = suite.run("--wrapper", "mpirun --allow-run-as-root --oversubscribe -n 2")
    assert (run.code, run.outcomes) == (0, {"test_it": "xfailed", "test_ok": "passed"})


def test_an_entry_excuses_only_its_outcomes_and_a_crash_gets_the_line_to_add(suite):
    suite.write({"test_a.py": "def test_sum(): assert 1.01 == 1"}).run()
    written = suite.run("report", "--as-known").out
    assert 'outcomes = ["failed"]' in written
    suite.configure(written + entry("test_old", "test_hang") + entry("test_matched", match="ABRT"))
    assert suite.run().code == 0
    crashes = "".join(f"def test_{name}(): os.abort()\n" for name in ("sum", "old", "matched"))
    hang = "@pytest.mark.timeout(0.05, func_only=True)\ndef test_hang(): time.sleep(1000)"
    run = suite.write({"test_a.py": f"import os, time, pytest\n{crashes}{hang}"}).run()
    assert list(run.outcomes.values()) == ["crashed", "crashed", "xfailed", "timeout"]
    assert run.tests["test_sum"]["message"].endswith('outcomes = ["failed", "crashed"]')
    assert run.tests["test_hang"]["message"].endswith('outcomes = ["timeout"]')
    assert 'the line: outcomes = ["crashed"]' in run.out


@pytest.mark.parametrize("folder", [".", "below"])
def test_entries_never_go_to_a_second_config(suite, folder):
    suite.write({"pyproject.toml": "[tool.run-tests]\ntimeout = 50\n", "below/test_a.py": FAILING})
    suite.run()
    refused = suite.shell(f"cd {folder}; run-tests report --as-known >> run-tests.toml")
    assert refused.code == 2 and "pyproject.toml" in refused.err
    assert suite.shell("run-tests report --as-known >> pyproject.toml").code == 0
    assert suite.run().outcomes == {"test_bad": "xfailed"}


def test_an_entry_for_an_installed_module_names_that_module_alone(suite):
    files = {"__init__.py": "", "test_a.py": FAILING, "test_b.py": "def test_bad(): pass"}
    suite.write({suite.temp / "site/pkg" / name: text for name, text in files.items()})
    suite.env["PYTHONPATH"] = str(suite.temp / "site")
    arguments = "--", "--pyargs", "pkg.test_a", "pkg.test_b"
    assert suite.run("--", "--pyargs", "pkg").code == 1
    written = suite.run("report", "--as-known").out
    assert '"*/pkg/test_a.py::test_bad"' in written
    assert suite.configure(written).run(*arguments).code == 0
    suite.write({suite.temp / "site/pkg/test_b.py": FAILING})
    assert suite.run(*arguments).code == 1

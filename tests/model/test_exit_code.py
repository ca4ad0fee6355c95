"""Ways in which a run could be green, or red, for the wrong reason."""

import pytest

from harness import FAILING, PASSING

pytestmark = pytest.mark.e2e

TWO_LANES = '[lanes.a]\npaths = ["a"]\n[lanes.b]\npaths = ["b"]\n'
WARNS = "import warnings\ndef test_warns(): warnings.warn('old')"
has_max_warnings = pytest.mark.skipif(
    not hasattr(pytest.ExitCode, "MAX_WARNINGS_ERROR"), reason="a newer pytest's"
)


@has_max_warnings
@pytest.mark.parametrize("lanes", ["a,b", "b,a"])
@pytest.mark.parametrize(("warner", "code"), [("a", 0), ("b", 1)])
def test_each_lanes_max_warnings_holds_for_its_files(suite, lanes, warner, code):
    suite.configure(TWO_LANES + 'pytest-args = ["--max-warnings=0"]')
    suite.write({"a/test_a.py": PASSING, "b/test_b.py": PASSING, f"{warner}/test_w.py": WARNS})
    assert suite.run("--lane", lanes).code == code


@has_max_warnings
def test_an_overrides_max_warnings_holds_too(suite):
    suite.configure('[[override]]\nfiles = ["test_w.py"]\npytest-args = ["--max-warnings=0"]')
    assert suite.write({"test_a.py": PASSING, "test_w.py": WARNS}).run().code == 1


def test_a_later_lanes_other_options_hold(suite):
    suite.configure(TWO_LANES + 'pytest-args = ["-x", "--junitxml=junit.xml", "--log-file=b.log"]')
    logs = "import logging\ndef test_{0}(): logging.warning('from {0}')\n"
    suite.write({"a/test_a.py": logs.format("a"), "b/test_b.py": logs.format("b") + FAILING})
    run = suite.write({"b/test_c.py": PASSING}).run("--lane=a,b")
    assert run.statuses["b/test_c.py"] == "not-run" and "failure" in suite.junit()["test_bad"]
    assert [line.split()[-1] for line in suite.lines("b.log")] == ["b"]
    suite.configure(TWO_LANES + 'env = { PYTEST_ADDOPTS = "--collect-only" }')
    assert suite.run("--lane=a,b").code == 2


def test_a_later_lanes_fail_under_holds(suite):
    suite.configure(
        f'pytest-args = ["--cov=lib"]\n{TWO_LANES}pytest-args = ["--cov-fail-under=90"]'
    )
    suite.write({"lib.py": "def unused():\n  pass", "a/test_a.py": "import lib\n" + PASSING})
    run = suite.use_installed_plugins().write({"b/test_b.py": PASSING}).run("--lane=a,b")
    assert run.code == 1 and "below the fail-under of 90%" in run.out


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("pytest.exit('rig is unsafe', returncode=0)", "pytest.exit('rig is unsafe')"),
        ("request.addfinalizer(lambda: pytest.exit('hot'))", "pytest.exit('hot')"),
        ("request.session.shouldstop = 'hot'", "session.shouldstop = 'hot'"),
        ("request.session.shouldfail = 'hot'", "session.shouldfail = 'hot'"),
    ],
)
@pytest.mark.parametrize("options", [[], ["--retries=1", "--isolate=test"]], ids=["", "retries"])
def test_the_suite_can_stop_the_run(suite, how, said, options):
    source = f"import pytest, events\ndef test_stops(request): events.note('ran', 1); {how}\n"
    suite.write({"test_a.py": source + PASSING, "test_b.py": "def test_b(): pass"})
    run = suite.run(*options)
    assert run.code == 1 and f"error: test_a.py stopped the run with {said}" in run.out
    assert run.outcomes["test_ok"] == run.statuses["test_b.py"] == "not-run"
    assert suite.lines("ran") == ["1"]


@pytest.mark.parametrize(
    "source",
    [
        "import pytest\npytest.exit('no rig')",
        "def test_last(request): request.session.shouldstop = 'no rig'",
    ],
)
def test_a_stop_at_import_or_in_the_last_test_counts_too(suite, source):
    run = suite.write({"test_a.py": source, "test_b.py": PASSING}).run()
    assert run.code == 1 and run.statuses["test_b.py"] == "not-run"


SIBLING = """
    import pytest
    def pytest_collection_modifyitems(items):
        for item in items:
            if "camera" in item.name:
                item.add_marker(pytest.mark.arm_ci)
"""


@pytest.mark.parametrize("selection", [["-m", "arm_ci"], ["-m", "not arm_ci"], ["-k", "arm"]])
@pytest.mark.parametrize("folder", ["t/a", "t/z/deep"])
def test_a_marker_from_a_sibling_folders_conftest(suite, selection, folder):
    tests = "import events\ndef test_camera(): events.note('ran', __name__)\n"
    tests += "def test_other(): events.note('ran', 'other')"
    suite.write({f"{folder}/conftest.py": SIBLING, f"{folder}/test_a.py": tests})
    suite.write({"t/b/test_b.py": tests}).pytest(*selection)
    theirs = suite.lines("ran")
    assert suite.run(*selection).code == 0
    assert len(theirs) == 2 and sorted(suite.lines("ran")[2:]) == sorted(theirs)


def test_a_sibling_conftest_stays_out_when_its_marker_is_not_asked_for(suite):
    suite.write({"t/a/conftest.py": SIBLING, "t/a/test_a.py": PASSING})
    alone = "import sys\ndef test_alone(): assert 'conftest' not in sys.modules"
    assert suite.write({"t/b/test_b.py": alone}).run("-m", "not slow").code == 0


GATED = """
    import sys, pytest

    @pytest.mark.skipif("--slow" not in sys.argv, reason="slow")
    def test_slow(): pass
"""
ADDS_SLOW = "import sys\nsys.argv[0]\ndef pytest_addoption(parser): parser.addoption('--slow', action='store_true')"


def test_looking_in_sys_argv_gets_a_warning_and_a_way_out(suite, start):
    suite.write({"conftest.py": ADDS_SLOW, "test_a.py": GATED})
    run = suite.run(start, "--", "--slow")
    (warning,) = [line for line in run.listed if line.startswith("warning:")]
    assert "test_a.py:4 looks for --slow in sys.argv" in warning and "--pass-argv" in warning
    run = suite.run(start, "--pass-argv", "--", "--slow")
    assert run.outcomes == {"test_slow": "passed"} and "warning:" not in run.out
    assert "warning:" not in suite.run(start).out


def test_a_preload_sees_the_passed_arguments_and_a_conftest_is_named(suite):
    suite.write({"engine.py": "import sys\nseen = sys.argv[:]"})
    suite.write({"conftest.py": ADDS_SLOW + "\nSLOW = '--slow' in sys.argv"})
    suite.write({"test_a.py": "import engine\ndef test_it(): assert '--slow' in engine.seen"})
    assert suite.run("--pass-argv", "--preload=engine", "--", "--slow").code == 0
    assert "conftest.py:4 looks for --slow" in suite.run("--", "--slow").out


REPORTS = ["--junit-xml", "a.xml", "--json=a.json", "--html", "a.html"]
REFUSALS = {
    "marker": (["-m", "typo"], {}),
    "unknown flag": (["--typo"], {}),
    "bad value": (["--timeout=soon"], {}),
    "path": (["absent"], {}),
    "pytest's flag": (["--", "--typo"], {}),
    "config": ([], {"run-tests.toml": "jobs = "}),
    "pytest's config": ([], {"pytest.ini": "nonsense"}),
}


@pytest.mark.parametrize(("arguments", "files"), REFUSALS.values(), ids=REFUSALS)
def test_a_refused_run_leaves_no_green_report(suite, arguments, files):
    suite.configure('html = "b.html"', "addopts = --junitxml=b.xml").write({"test_a.py": PASSING})
    suite.run("--json=mine.json")
    assert suite.run(*REPORTS[:3]).code == 0 and suite.has("b.xml") and suite.has("b.html")
    assert suite.write(files | {"a.html": suite.read("b.html")}).run(*REPORTS, *arguments).code == 2
    left = [it.name for it in suite.root.iterdir() if it.suffix in (".xml", ".json", ".html")]
    assert left == ["mine.json"]


def test_a_refusal_keeps_what_it_was_to_read(suite):
    suite.write({"test_a.py": PASSING}).run(*REPORTS)
    assert suite.run("--json=a.json", "--durations-from=a.json", "--typo").code == 2
    assert suite.configure('durations-from = "a.json"').run("--json=a.json", "absent").code == 2
    assert suite.run("--json", "test_a.py").code == 2 and suite.has("test_a.py")
    assert suite.run("report", "a.json", "lost.json", *REPORTS).code == 2
    assert [suite.has(name) for name in ("a.json", "a.xml", "a.html")] == [True, False, False]


DEFAULT_LANES = (
    'default-lanes = ["a", "b"]\n[lanes.a]\nmarker = "not slow"\n[lanes.b]\nmarker = "slow"'
)
SLOW = "import pytest\n@pytest.mark.slow\ndef test_slow(): pass"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["test_a.py"], 0),
        (["test_a.py::test_ok"], 0),
        (["-k", "ok"], 0),
        (["list", "test_a.py"], 0),
        (["-k", "absent"], 5),
        (["list", "--filter=absent"], 5),
        (["--lane=a,b", "test_a.py"], 5),
    ],
)
def test_narrowed_default_lanes_are_empty_only_as_a_whole(suite, arguments, code):
    suite.configure(DEFAULT_LANES).write({"test_a.py": PASSING, "test_b.py": SLOW})
    assert suite.run(*arguments).code == code


def test_default_lanes_that_nothing_narrows_must_each_have_a_test(suite):
    assert suite.configure(DEFAULT_LANES).write({"test_a.py": PASSING}).run().code == 5


@pytest.mark.parametrize("ini", ["", "testpaths = x y"])
def test_a_lane_means_the_same_from_every_folder(suite, ini):
    suite.configure(DEFAULT_LANES, ini).write({"x/test_a.py": PASSING, "y/test_b.py": SLOW})
    suite.write({"z/test_c.py": PASSING, "y/pytest.ini": "[pytest]"})
    from_root = suite.run().outcomes
    for folder in "xy":
        run = suite.run(cwd=folder)
        assert (run.code, run.outcomes) == (0, from_root)
        assert ("z/test_c.py" in run.files) == (not ini)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("test_okk", "test_ok"), ("TestIt::test_on[3]", "TestIt::test_on["), ("TestId", "")],
)
def test_a_node_id_that_does_not_exist(suite, name, nearest):
    cases = "class TestIt:\n  @pytest.mark.parametrize('n', [1])\n  def test_on(self, n): pass"
    suite.write({"test_a.py": f"import pytest\n{PASSING}{cases}", "test_b.py": FAILING}).run()
    history = [".run-tests/history.json", ".pytest_cache/v/cache/lastfailed"]
    before = list(map(suite.read, history))
    run = suite.run("test_b.py", "test_a.py::test_ok", f"test_a.py::{name}")
    assert run.code == 2 and f"no such test: test_a.py::{name}" in run.out
    assert f"Did you mean 'test_a.py::{nearest}" in run.out and not run.outcomes
    assert list(map(suite.read, history)) == before


def test_a_node_id_in_a_file_that_cannot_be_imported_shows_that_error(suite):
    run = suite.write({"test_a.py": "import absent\n" + PASSING}).run("test_a.py::test_ok")
    assert run.code == 1 and "No module named 'absent'" in run.out


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="a newer pytest's")
@pytest.mark.parametrize("options", [["--retries=1"], ["--", "--reruns=1"]])
@pytest.mark.parametrize(
    ("check", "outcome"), [("not events.first_time('x')", "flaky"), ("0", "failed")]
)
def test_a_subtest_that_passes_on_a_rerun(suite, options, check, outcome):
    source = f"import events\ndef test_it(subtests):\n  with subtests.test(): assert {check}"
    run = suite.use_installed_plugins("rerunfailures").write({"test_a.py": source}).run(*options)
    assert run.outcomes == {"test_it": outcome} and run.code == (outcome == "failed")


def test_only_real_imports_are_implicit(suite):
    suite.write({"pkg/__init__.py": "", "pkg/boom.py": "import os; os.abort()", "pkg/fine.py": ""})
    suite.write(
        {
            "test_a.py": "import pkg\n# pkg.boom\ndef test_a(): 'pkg.boom'; pkg.fine",
            "test_b.py": "import pkg as p\ndef test_b(): p.fine if p else p.boom",
            "test_c.py": '"""\nimport pkg.boom\n"""\nfrom pkg import (  # boom,\n  fine)',
        }
    )
    assert suite.run().outcomes == {"test_a": "passed", "test_b": "passed"}


IDLE_SETTINGS = {
    "'test_c*.py' (from run-tests.toml) excludes nothing": 'exclude-paths = ["test_c*.py"]',
    "is plain text": 'exclude = ["test_b*"]',
    "timeout stands below the heading of skip": '[skip]\n"test_b.py" = "why"\ntimeout = "5m"',
    "retries stands below the heading of groups": "[groups]\nretries = 2",
    "timeout stands below the heading of env": '[env]\ntimeout = "5m"',
    "no file matches the skip pattern 'gone.py'": '[skip]\n"gone.py" = "why"',
    "no file matches the override pattern": '[[override]]\nfiles = ["t/*"]',
}


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        *[("run-tests.toml", text, said) for said, text in IDLE_SETTINGS.items()],
        ("run_tests.toml", "jobs = 2", "run_tests.toml is not read"),
        (".run-tests.toml", "jobs = 2", ".run-tests.toml is not read"),
        ("pyproject.toml", "[run-tests]\njobs = 2", "[run-tests] in "),
        ("setup.cfg", "[tool:run-tests]\njobs = 2", "[tool:run-tests] in "),
    ],
)
def test_a_setting_that_does_nothing_gets_a_warning_in_the_run(suite, name, text, said):
    run = suite.write({name: text, "test_a.py": PASSING, "test_b.py": PASSING}).run()
    (warning,) = [line for line in run.listed if line.startswith("warning:")]
    assert run.code == 0 and said in warning


def test_exclude_paths_takes_patterns_and_a_narrowed_run_gets_no_false_warning(suite):
    suite.configure('exclude-paths = ["t/test_b*.py"]\n[skip]\n"**/test_c*.py" = "why"')
    suite.write({"t/test_a.py": PASSING, "t/test_b1.py": FAILING, "u/test_c.py": FAILING})
    run = suite.run("t")
    assert run.statuses == {"t/test_a.py": "passed"} and "warning:" not in run.out


def test_a_path_that_no_default_lane_walks_is_not_dropped_in_silence(suite):
    suite.configure('default-lanes = ["a", "b"]\n' + TWO_LANES)
    suite.write({"a/test_a.py": PASSING, "b/test_b.py": PASSING, "c/test_c.py": FAILING})
    run = suite.run("a", "c/test_c.py")
    assert run.code == 2 and "c/test_c.py lies outside the paths of every default lane" in run.err
    run = suite.run("--lane=a", "a", "c")
    assert run.code == 0 and "warning: c lies outside" in run.out


def test_a_slip_in_a_reports_name_destroys_nothing(suite):
    suite.write({"test_a.py": PASSING, "test_b.py": PASSING, "cases.json": "[1]"})
    assert suite.run("--json", "cases.json", "absent").code == 2 and suite.has("cases.json")
    for index in "12":
        suite.run(f"--shard={index}/2", f"--json={index}.json")
    assert suite.run("report", "--json", "1.json", "2.json").code == 2
    assert suite.run("report", "1.json", "2.json").code == 0

"""The same tests and outcomes as plain pytest, whatever the suite's config and plugins."""

import json
import re
import sys
import xml.etree.ElementTree as ET

import pytest

from harness import FAILING, PASSING, REPOSITORY

pytestmark = pytest.mark.e2e

OUTCOMES = """
    import unittest, pytest
    @pytest.fixture
    def broken(): raise OSError
    @pytest.fixture
    def leaky():
        yield
        raise OSError
    def test_pass(): pass
    def test_fail(): assert 0
    def test_setup(broken): pass
    def test_teardown(leaky): pass
    def test_skip(): pytest.skip("no")
    @pytest.mark.xfail
    def test_xfail(): assert 0
    @pytest.mark.xfail
    def test_xpass(): pass
    @pytest.mark.xfail(strict=True)
    def test_strict(): pass
    class TestGroup:
        @pytest.mark.parametrize("x", ["a::b", "c/d.py", "[", "é"])
        def test_odd(self, x): pass
    class Old(unittest.TestCase):
        def test_sub(self):
            for n in range(3):
                with self.subTest(n): self.assertNotEqual(n, 1)
        @unittest.expectedFailure
        def test_expected(self): self.fail()
"""
YAML_COLLECTOR = """
    import pytest
    class Case(pytest.Item):
        def runtest(self): assert "bad" not in self.name
    class Cases(pytest.File):
        def collect(self):
            return [Case.from_parent(self, name=it) for it in self.path.read_text().split()]
    def pytest_collect_file(file_path, parent):
        if file_path.suffix == ".cases": return Cases.from_parent(parent, path=file_path)
"""
DOCTEST = '"""\n>>> 1 + 1\n2\n"""\n'
PACKAGE = {"pkg/__init__.py": "", "pkg/test_a.py": PASSING, "pkg/test_b.py": FAILING}
FIXTURE = "import pytest\n@pytest.fixture\ndef root(): pass\n"

# Each is pytest's config, and the suite's files.
SUITES = {
    "outcomes": ("", {"test_a.py": OUTCOMES}),
    "ignored": (
        "addopts = --ignore=test_b.py\nnorecursedirs = old",
        {
            "conftest.py": "collect_ignore = ['test_c.py']\n"
            "def pytest_ignore_collect(collection_path): return collection_path.stem == 'test_d' or None",
            **dict.fromkeys(
                ["test_a.py", "test_b.py", "test_c.py", "test_d.py", "old/test_e.py"], PASSING
            ),
        },
    ),
    "names and testpaths": (
        "python_files = check_*.py\ntestpaths = t",
        dict.fromkeys(["t/check_a.py", "t/test_b.py", "check_c.py"], PASSING),
    ),
    "doctests": (
        "addopts = --doctest-modules --doctest-glob=*.md",
        {
            "lib.py": DOCTEST + "def test_connection(host): pass",
            "test_a.py": DOCTEST + PASSING,
            "guide.md": ">>> 1\n2\n",
            "notes.rst": ">>> 1\n2\n",
        },
    ),
    "config in a sub-folder": (
        "",
        {
            "conftest.py": FIXTURE,
            "a/pyproject.toml": "",
            "a/pytest.ini": "",
            "a/test_a.py": "def test(root): 0",
        },
    ),
    "option from a conftest elsewhere": (
        "addopts = --level=1",
        {
            "tests/conftest.py": "def pytest_addoption(parser): parser.addoption('--level')",
            "b/test_a.py": PASSING,
        },
    ),
    "path in addopts": ("addopts = pkg", PACKAGE | {"test_outside.py": PASSING}),
    "pyargs": ("addopts = --pyargs pkg.test_a pkg.test_b", PACKAGE),
    "pyargs testpaths": ("addopts = --pyargs\ntestpaths = pkg", PACKAGE),
    "append": ("addopts = --import-mode=append", PACKAGE),
    "importlib": (
        "addopts = --import-mode=importlib",
        {"a/test_x.py": PASSING, "b/test_x.py": FAILING},
    ),
    "custom collector": (
        "",
        {"conftest.py": YAML_COLLECTOR, "a.cases": "good bad", "b.cases": "fine"},
    ),
    "deselect": (
        "addopts = --deselect=test_a.py::test_bad -k 'not zzz'",
        {"test_a.py": PASSING + FAILING},
    ),
    "package conftest and setup": (
        "",
        PACKAGE | {"pkg/conftest.py": FIXTURE, "pkg/test_c.py": "def test(root): 0"},
    ),
    "errors and skips outside tests, without the cache": (
        "addopts = -p no:cacheprovider",
        {
            "test_a.py": "import pytest\npytest.importorskip('absent')",
            "test_b.py": "import absent",
            "test_c.py": PASSING,
        },
    ),
    "sub-module that another file imports": (
        "",
        {
            **dict.fromkeys(["lib/__init__.py", "lib/shared.py", "lib/unimported.py"], ""),
            "test_a.py": "import lib\ndef test_a(): lib.shared\ndef test_b(): lib.unimported",
            "test_b.py": "import lib.shared\n" + PASSING,
        },
    ),
}


def compare(suite, *arguments):
    run = suite.run(".", *arguments, command=[sys.executable, str(REPOSITORY / "tools/compare.py")])
    return run.code, run.listed[-1]


@pytest.mark.parametrize(("ini", "files"), SUITES.values(), ids=SUITES)
def test_same_node_ids_and_outcomes(suite, ini, files):
    suite.configure(pytest=ini).write(files)
    assert compare(suite, "-j2") == (0, "0 differences")


def test_the_comparison_can_fail(suite):
    poisons = "import os\ndef test_a(): os.environ['X'] = '1'"
    suite.write({"test_a.py": poisons, "test_b.py": "import os\ndef test_b(): os.environ['X']"})
    assert compare(suite) == (1, "2 differences")


def test_the_comparison_sees_a_file_that_has_no_tests_to_differ_in(suite):
    suite.write({"test_a.py": "import os\nos.environ['X'] = '1'\n" + FAILING})
    suite.write({"test_b.py": "import os\nos.environ['X']"})
    assert compare(suite) == (1, "1 differences")


def test_the_known_differences(suite):
    hook = "def pytest_collection_modifyitems(items): items.clear()"
    suite.write({"a/test_x.py": PASSING, "b/test_x.py": PASSING, "c/conftest.py": hook})
    suite.write({"plug.py": FIXTURE, "test_gives.py": "pytest_plugins = ['plug']\n" + PASSING})
    run = suite.write({"test_broken.py": "def (:", "test_takes.py": "def test(root): 0"}).run()
    assert [*run.statuses.values()] == ["passed", "passed", "error", "passed", "failed"]


def test_junit_has_pytests_own_names_and_results(suite):
    properties = """
        def test_it(record_property, record_testsuite_property):
            record_property("gpu", "H<1>"), record_testsuite_property("driver", 5)
    """
    suite.configure(
        pytest="addopts = --junitxml=out/junit.xml --junit-prefix=arm\njunit_suite_name = sim"
    )
    suite.write({"t/test_a.py": OUTCOMES.partition("    class Old")[0], "test_b.py": properties})
    suite.write({"test_c.py": "import pytest\npytest.skip('no', allow_module_level=True)"})

    def read():
        tree = ET.parse(suite.root / "out/junit.xml")
        cases = {
            (it.get("classname"), it.get("name")): {child.tag for child in it} - {"system-out"}
            for it in tree.iter("testcase")
        }
        properties = sorted((it.get("name"), it.get("value")) for it in tree.iter("property"))
        return cases, properties, tree.find("testsuite").get("name")

    suite.pytest()
    theirs = read()
    suite.run("-j2")
    assert read() == theirs


@pytest.mark.parametrize(
    ("ini", "config", "options", "env", "expected"),
    [
        ("", "", [], {}, 600),
        ("timeout = 50", "", [], {}, 50),
        ("timeout = 50", "", [], {"PYTEST_TIMEOUT": "60"}, 60),
        ("addopts = --timeout=70", "", [], {}, 70),
        ("timeout = 50", "timeout = 80", [], {}, 80),
        ("timeout = 50", "timeout = 80", ["--timeout", "2m"], {}, 120),
        ("timeout = 50", "", ["--timeout", "0"], {}, None),
        ("", '[[override]]\nfiles = ["test_*"]\ntimeout = "30m"', ["--timeout=90"], {}, 1800),
    ],
)
def test_which_timeout_wins(suite, ini, config, options, env, expected):
    conftest = """
        import events
        def pytest_timeout_set_timer(item, settings): events.signal(item.name, settings.timeout)
    """
    marked = "import pytest\n@pytest.mark.timeout(99)\ndef test_marked(): pass\n"
    suite.configure(config, ini).write({"conftest.py": conftest, "test_a.py": marked + PASSING})
    assert suite.run(*options, env=env).code == 0
    assert float(suite.read("test_marked")) == 99
    assert (float(suite.read("test_ok")) if suite.has("test_ok") else None) == expected


def test_a_marker_of_0_turns_off_the_watchdog_too(suite):
    source = "import time, pytest\n@pytest.mark.timeout(0)\ndef test_a(): time.sleep(1)"
    run = suite.write({"test_a.py": source}).run("--timeout", "0.1", "--grace", "0")
    assert run.outcomes == {"test_a": "passed"}


@pytest.mark.parametrize("retention", ["policy = none", "count = 0"])
def test_no_process_prunes_a_live_tmp_path(suite, retention):
    holds = """
        import events
        def test_a(tmp_path):
            events.signal("made"), events.wait_for("other process has ended")
            assert tmp_path.exists()
    """
    ends = "import events\ndef test_b(tmp_path): events.wait_for('made')"
    follows = "import events\ndef test_c(): events.signal('other process has ended')"
    suite.configure(pytest=f"tmp_path_retention_{retention}")
    suite.write({"test_a.py": holds, "test_b.py": ends, "test_c.py": follows})
    assert suite.run("-j2").code == 0


def test_log_file_basetemp_and_cache_clear_in_addopts(suite):
    source = """
        import logging, events
        def test_{0}(tmp_path, cache):
            logging.warning("from {0}")
            (tmp_path / "kept").touch()
            cache.set("key/{0}", 1)
            events.signal("{0}"), events.wait_for("a"), events.wait_for("b")
            assert (tmp_path / "kept").exists() and cache.get("key/a", 0) and cache.get("key/b", 0)
            assert cache.get("old", None) is None
    """
    suite.configure(pytest="addopts = --log-file=all.log --basetemp=base --cache-clear")
    suite.write({f"test_{n}.py": source.format(n) for n in "ab"})
    suite.write({".pytest_cache/v/old": "1", "base/stale": "", "all.log": "stale"})
    assert suite.run("-j2").code == 0
    assert [line.split()[-1] for line in suite.lines("all.log")] == ["a", "b"]
    assert len(list(suite.root.glob("base/*/test_?0/kept"))) == 2 and not suite.has("base/stale")


def test_pytest_lf_works_after_a_run(suite):
    crash = "import os\ndef test_crash(): os.abort()\n"
    suite.write({"test_a.py": PASSING + FAILING, "test_b.py": crash, "test_c.py": PASSING}).run(
        "-j2"
    )
    listed = suite.pytest("--lf", "--collect-only", "-q").listed
    assert [it for it in listed if "::" in it] == ["test_a.py::test_bad", "test_b.py::test_crash"]


def test_warnings_are_merged(suite):
    lib = "import os, warnings\ndef old(): warnings.warn(f'use new\\n{os.getpid()}', DeprecationWarning)"
    source = "import lib\ndef test_it(): lib.old()"
    run = suite.write({"lib.py": lib, "test_a.py": source, "test_b.py": source}).run()
    assert "  2x lib.py:2: DeprecationWarning: use new" in run.listed


@pytest.mark.skipif(not hasattr(pytest.ExitCode, "MAX_WARNINGS_ERROR"), reason="a newer pytest's")
@pytest.mark.parametrize(("limit", "code"), [(2, 1), (3, 0)])
def test_max_warnings_counts_over_the_whole_run(suite, limit, code):
    source = "import warnings\ndef test_it(): warnings.warn('in a test')"
    suite.write({"conftest.py": "import warnings\nwarnings.warn('in each process')"})
    suite.configure(pytest=f"max_warnings = {limit}").write(
        {"test_a.py": source, "test_b.py": source}
    )
    assert (suite.run().code, bool(suite.pytest().code)) == (code, bool(code))


@pytest.mark.parametrize("option", ["--collect-only", "--markers"])
def test_what_cannot_be_honoured_in_addopts_is_refused(suite, option):
    run = suite.configure(pytest=f"addopts = {option}").write({"test_a.py": PASSING}).run()
    assert run.code == 2 and f"has {option}, which" in run.err


def test_a_config_that_breaks_pytest_is_shown_without_its_traceback(suite):
    run = suite.write({"pytest.ini": b"[pytest]\n#\xe9\n"}).run()
    assert run.code == 2 and "UnicodeDecodeError" in run.err


def test_a_skips_reason_is_shown_with_vv(suite):
    suite.write({"test_a.py": "import pytest\ndef test_a(): pytest.skip('no GPU')"})
    assert "    skipped test_a.py::test_a  (no GPU)" in suite.run("-vv").listed


LIBRARY = {
    "lib/__init__.py": "def a():\n  return 1\ndef b():\n  return 2\ndef c():\n  return 3\n",
    "lib/unused.py": "x = 1\n",
    "test_a.py": "import lib\ndef test_a(): lib.a()",
    "test_b.py": "import lib\ndef test_b(): lib.b()",
}


def test_coverage_is_the_same_and_is_reported_once(suite, start):
    suite.configure(pytest="addopts = --cov=lib --cov-branch --cov-report=json --cov-report=term")
    suite.use_installed_plugins().write(LIBRARY).pytest()
    theirs = json.loads(suite.read("coverage.json"))["files"]
    (suite.root / "coverage.json").unlink()
    run = suite.run("-j2", start, "--preload", "lib")
    assert json.loads(suite.read("coverage.json"))["files"] == theirs
    assert run.code == 0 and run.out.count("TOTAL") == 1
    assert [path.name for path in suite.root.glob(".coverage*")] == [".coverage"]


@pytest.mark.parametrize(("required", "code"), [(70, 0), (72, 1)])
def test_fail_under_is_judged_over_the_whole_run(suite, required, code):
    suite.use_installed_plugins().write(
        LIBRARY | {".coveragerc": f"[report]\nfail_under = {required}"}
    )
    run = suite.run("--", "--cov=lib")
    assert (run.code, set(run.statuses.values())) == (code, {"passed"})


def test_a_killed_process_is_said_to_have_lost_its_coverage(suite):
    suite.use_installed_plugins().write(
        LIBRARY | {"test_c.py": "import os\ndef test(): os.abort()"}
    )
    assert "lost its data: test_c.py" in suite.run("--", "--cov=lib").out


@pytest.mark.parametrize(
    ("option", "code", "said"),
    [
        ("--cov-config=absent", 2, "Couldn't read 'absent' as a config file"),
        ("--cov-report=xml:lib", 3, "IsADirectoryError"),
    ],
)
def test_a_mistake_in_coverages_options_is_named_once(suite, option, code, said):
    run = suite.use_installed_plugins().write(LIBRARY).run("--", "--cov=lib", option)
    assert (run.code, run.text.count(said)) == (code, 1) and "Traceback" not in run.text


def test_coverage_of_nothing_is_not_silent(suite):
    run = suite.use_installed_plugins().write(LIBRARY).run("--", "--cov=typo")
    assert run.code == 0 and "coverage has no data" in run.out


def test_xdist_in_addopts_is_turned_off(suite):
    source = "import os\ndef test_a(): assert 'PYTEST_XDIST_WORKER' not in os.environ"
    suite.configure(pytest="addopts = -n auto --dist loadfile --cov=lib").use_installed_plugins()
    run = suite.write(LIBRARY | {"test_c.py": source}).run()
    assert run.code == 0 and re.search(r"TOTAL.* 71%", run.out)


def test_randomly_has_one_seed_a_run(suite, start):
    source = "import events\ndef test_it(request): events.note('seeds', request.config.option.randomly_seed)"
    suite.use_installed_plugins("randomly").write({"test_a.py": source, "test_b.py": source})
    suite.run(start), suite.run(start, "--", "--randomly-seed=7")
    first, second, *chosen = suite.lines("seeds")
    assert first == second != "7" and chosen == ["7", "7"]


def test_rerunfailures(suite):
    source = """
        import pytest, events
        @pytest.mark.flaky(reruns=2)
        def test_flaky(): assert not events.first_time("x")
        @pytest.mark.flaky(reruns=1)
        def test_bad(): assert False
    """
    run = suite.use_installed_plugins("rerunfailures").write({"test_a.py": source}).run()
    assert run.outcomes == {"test_flaky": "flaky", "test_bad": "failed"}


def test_markers_that_asyncio_and_hypothesis_apply(suite):
    given = "from hypothesis import given, strategies as s\n@given(s.booleans())\ndef test_b(x): assert x"
    suite.configure(pytest="asyncio_mode = auto").use_installed_plugins(
        "asyncio", "hypothesispytest"
    )
    suite.write({"test_a.py": "async def test_a(): pass", "test_b.py": given, "test_c.py": PASSING})
    assert suite.run("-m", "asyncio or hypothesis").outcomes == {
        "test_a": "passed",
        "test_b": "failed",
    }


def test_installed_plugins_do_not_blunt_the_prescan(suite):
    suite.use_installed_plugins(
        "randomly", "django", "asyncio", "rerunfailures", "hypothesispytest"
    )
    marked = "import pytest, hypothesis\n@pytest.mark.arm_ci\ndef test_a(): pass"
    suite.write({"test_a.py": marked, "test_b.py": "import hypothesis, django.test\n" + PASSING})
    assert suite.run("list", "-m", "arm_ci").listed == ["test_a.py"]


def test_django(suite, start):
    settings = """
        SECRET_KEY = "x"
        USE_TZ = True
        INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
    """
    source = """
        from django.contrib.auth.models import User
        from django.test import TestCase, tag
        @tag("slow")
        class Users(TestCase):
            def test_{}(self):
                User.objects.create(username="a")
                self.assertEqual(User.objects.count(), 1)
    """
    suite.configure(pytest="DJANGO_SETTINGS_MODULE = settings").use_installed_plugins("django")
    suite.write({"settings.py": settings} | {f"test_{n}.py": source.format(n) for n in "ab"})
    assert suite.run("-j2", start, "-m", "slow").outcomes == {
        "Users::test_a": "passed",
        "Users::test_b": "passed",
    }

"""The rows of the table in docs/reference/plugins.md, each with the real plugin."""

import html
import json
import re

import pytest

from harness import FAILING, PASSING

pytestmark = pytest.mark.plugins

REPORTERS = ("html", "metadata", "pytest_jsonreport", "pytest_reportlog")
REPORTS = ["--html=r.html", "--json-report", "--json-report-file=r.json", "--report-log=r.jsonl"]
FAULTS = """
    import os, signal, time, pytest
    def test_ok(): print("hello")
    @pytest.mark.timeout(1)
    def test_hangs():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        time.sleep(1000)
    def test_crashes(): os.abort()
    def test_not_run(): pass
"""


def in_html(suite):
    blob = re.search('data-jsonblob="(.*?)"', suite.read("r.html"))[1]
    tests = json.loads(html.unescape(blob))["tests"]
    return {nodeid: [row["result"] for row in rows] for nodeid, rows in tests.items()}


def in_json(suite):
    return {test["nodeid"]: test["outcome"] for test in json.loads(suite.read("r.json"))["tests"]}


def in_log(suite):
    lines = [json.loads(line) for line in suite.lines("r.jsonl")]
    return sorted((it["nodeid"], it["when"], it["outcome"]) for it in lines if "keywords" in it)


def test_reports_are_those_of_plain_pytest(suite, start):
    others = """
        import pytest, warnings
        @pytest.mark.xfail
        def test_xfail(): 1 / 0
        @pytest.mark.skip
        def test_skip(): pass
        @pytest.fixture
        def broken():
            yield
            1 / 0
        def test_teardown(broken): warnings.warn("old")
    """
    suite.use_installed_plugins(*REPORTERS)
    suite.write({"test_a.py": FAILING, "test_b.py": others, "test_c.py": PASSING}).pytest(*REPORTS)
    theirs = in_html(suite), in_json(suite), in_log(suite)
    summary = json.loads(suite.read("r.json"))["summary"]
    for name in ("r.html", "r.json", "r.jsonl"):
        (suite.root / name).unlink()
    assert suite.run("-j2", start, "--", *REPORTS, "--cov=.").code == 1
    assert (in_html(suite), in_json(suite), in_log(suite)) == theirs
    ours = json.loads(suite.read("r.json"))
    assert (ours["summary"], ours["exitcode"], ours["warnings"][0]["message"]) == (
        summary,
        1,
        "old",
    )


def test_reports_hold_what_crashed_timed_out_or_did_not_run(suite):
    at_exit = "import atexit, os\natexit.register(os.abort)\n" + PASSING
    suite.configure("max-restarts = 1\ngrace = 1").use_installed_plugins(*REPORTERS)
    suite.write({"test_a.py": FAULTS, "test_b.py": "import absent", "test_c.py": at_exit})
    suite.run("-j2", "--", *REPORTS)
    assert in_html(suite) == {
        "test_a.py::test_ok": ["Passed"],
        "test_a.py::test_hangs": ["Failed"],
        "test_a.py::test_crashes": ["Failed"],
        "test_a.py::test_not_run": ["Error"],
        "test_b.py": ["Error"],
        "test_c.py::test_ok": ["Passed"],
        "test_c.py": ["Error"],
    }
    assert list(in_json(suite).values()) == ["passed", "failed", "failed", "error", "passed"]
    assert ("test_a.py::test_not_run", "setup", "failed") in in_log(suite)
    assert "SIGABRT" in suite.read("r.json") and "hello" in suite.read("r.json")


def test_lanes_with_reports_of_their_own(suite):
    lanes = "".join(
        f"[lanes.{name}]\npaths = ['test_{name}.py']\npytest-args = ['--html={name}.html']\n"
        for name in "ab"
    )
    suite.configure(lanes).use_installed_plugins("html", "metadata")
    suite.write({"test_a.py": PASSING, "test_b.py": FAILING}).run("--lane=a,b")
    assert "test_ok" in suite.read("a.html") and "test_bad" not in suite.read("a.html")
    assert "test_bad" in suite.read("b.html") and "test_ok" not in suite.read("b.html")


def test_a_conftest_can_ask_for_a_report_and_add_to_it(suite):
    conftest = """
        import pytest
        from pytest_metadata.plugin import metadata_key
        @pytest.hookimpl(tryfirst=True)
        def pytest_configure(config): config.option.htmlpath = "r.html"
        def pytest_sessionstart(session): session.config.stash[metadata_key]["Board"] = "a2a3"
        def pytest_html_report_title(report): report.title = "Nightly"
    """
    suite.use_installed_plugins("html", "metadata")
    suite.write({"conftest.py": conftest, "test_a.py": FAILING, "test_b.py": PASSING}).run()
    assert len(in_html(suite)) == 2
    assert "a2a3" in suite.read("r.html") and "Nightly" in suite.read("r.html")


@pytest.mark.parametrize("command", [["list"], ["check"], ["check", "--collect"], ["lanes"]])
def test_looking_at_a_suite_touches_none_of_its_reports(suite, command):
    conftest = """
        import pathlib
        def pytest_sessionfinish(exitstatus): pathlib.Path("status").write_text(str(exitstatus))
    """
    options = [*REPORTS, "--alluredir=allure", "--clean-alluredir", "--junitxml=j.xml"]
    options += ["--csv=r.csv", "--store-durations", "--durations-path=times", "--log-file=log"]
    suite.configure(pytest=f"addopts = {' '.join(options)}")
    suite.use_installed_plugins(*REPORTERS, "allure_pytest", "pytest_csv", "pytest-split")
    names = (
        "r.html",
        "r.json",
        "r.jsonl",
        "allure/old",
        "j.xml",
        "r.csv",
        "times",
        "log",
        "status",
    )
    suite.write(dict.fromkeys(names, '{"a":  1}') | {"conftest.py": conftest, "test_a.py": PASSING})
    assert suite.run(*command).code == 0
    assert [name for name in names if suite.read(name) != '{"a":  1}'] == []


def test_allure_is_cleaned_once(suite):
    suite.use_installed_plugins("allure_pytest", "html", "metadata")
    suite.write({"allure/old-result.json": "", "test_a.py": FAILING, "test_b.py": PASSING})
    suite.run("--", "--alluredir=allure", "--clean-alluredir", "--html=r.html")
    results = [json.loads(it.read_text()) for it in suite.root.glob("allure/*-result.json")]
    assert sorted(result["status"] for result in results) == ["failed", "passed"]


SNAPSHOTS = """
    import pytest
    @pytest.mark.slow
    def test_slow(snapshot): assert snapshot == 1
    def test_fast(snapshot): assert snapshot == 2
"""


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], []),
        (["-j2", "--isolate=test", "--split"], []),
        (["-j2", "--isolate=slot"], []),
        (["-m", "slow"], ["-m", "slow"]),
        (["-k", "fast"], ["-k", "fast"]),
        (["--include-files=test_a.py"], ["--ignore=test_b.py", "--ignore=test_c.py"]),
    ],
    ids=lambda words: " ".join(words),
)
def test_unused_snapshots_are_judged_once_as_pytest_does(suite, ours, theirs):
    def snapshots():
        return {f"__snapshots__/{it.name}": it.read_text() for it in suite.root.glob("__snap*/*")}

    stale = SNAPSHOTS + "    def test_old(snapshot): assert snapshot == 3\n"
    unmarked = "def test_other(snapshot): assert snapshot == 4"
    suite.use_installed_plugins("syrupy").write({"test_a.py": SNAPSHOTS, "test_b.py": stale})
    suite.write({"test_c.py": unmarked, "test_gone.py": SNAPSHOTS}).pytest("--snapshot-update")
    (suite.write({"test_b.py": SNAPSHOTS}).root / "test_gone.py").unlink()
    before = snapshots()
    plain, run = suite.pytest(*theirs), suite.run(*ours)
    assert run.code == plain.code and set(run.statuses.values()) <= {"passed", "empty"}
    assert re.findall(r"\d+ snapshots? \w+", run.results["plugin_summary"]) == re.findall(
        r"\d+ snapshots? \w+", plain.out
    )
    suite.pytest("--snapshot-update", *theirs)
    expected = snapshots()
    assert suite.write(before).run(*ours, "--", "--snapshot-update").code == 0
    assert snapshots() == expected


def test_a_retry_does_not_hide_an_unused_snapshot_of_the_only_file(suite):
    stale = SNAPSHOTS + "    def test_old(snapshot): assert snapshot == 3\n"
    suite.use_installed_plugins("syrupy").write({"test_a.py": stale}).pytest("--snapshot-update")
    once = """
    import os
    def test_once():
        if not os.path.exists("seen"): os.mkdir("seen"); assert 0
    """
    run = suite.write({"test_a.py": SNAPSHOTS + once}).run("test_a.py", "--retries=1")
    assert run.code == 1 and "1 snapshot unused" in run.results["plugin_summary"]


def test_django_has_a_database_for_each_slot(suite):
    settings = """
        SECRET_KEY = "x"
        INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
        DATABASES = {"default": {
            "ENGINE": "django.db.backends.sqlite3", "NAME": "db", "TEST": {"NAME": "test_db"}
        }}
    """
    source = """
        import pytest, events
        from django.contrib.auth.models import User
        @pytest.mark.django_db(transaction=True)
        def test_it():
            User.objects.create(username="a")
            events.signal(__name__), events.wait_for("test_a"), events.wait_for("test_b")
            assert User.objects.count() == 1
    """
    suite.configure(pytest="DJANGO_SETTINGS_MODULE = settings").use_installed_plugins("django")
    suite.write({"settings.py": settings, "test_a.py": source, "test_b.py": source})
    assert suite.run("-j2", "--timeout=60").code == 0


def test_an_xprocess_server_lives_to_the_end_of_the_run(suite, start):
    source = """
        import os, subprocess, events
        from xprocess import ProcessStarter
        class Starter(ProcessStarter):
            pattern, args = "ready", ["sh", "-c", "echo ready; sleep 1000; :"]
        def test_it(xprocess):
            events.note("pids", xprocess.ensure("server", Starter)[0])
            subprocess.Popen(["sleep", "999"])
            if __name__ == "test_a": os.abort()
    """
    suite.use_installed_plugins("xprocess").write({f"test_{name}.py": source for name in "abc"})
    run = suite.run(start, "--devices=0")
    assert list(run.statuses.values()) == ["crashed", "passed", "passed"]
    assert len(set(suite.lines("pids"))) == 1 and "is held by" not in run.out
    assert run.out.count("left a process behind") == run.out.count("sleep 999") == 3


BENCHMARK = "def test_speed(benchmark): benchmark.pedantic(abs, [1])\n"
PROVIDES = "import pytest\n@pytest.mark.dependency(name='built')\ndef test_build(): pass\n"
DEPENDS = (
    "import pytest\n@pytest.mark.dependency(depends=[{}], scope='session')\ndef test_use(): pass"
)
ORDERED = "import pytest\n@pytest.mark.order({})\ndef test_it(): pass\n"


@pytest.mark.parametrize(
    ("plugin", "sources", "arguments", "way"),
    [
        ("pytest-testmon", [PASSING] * 2, ["--testmon"], "--no-testmon"),
        ("pytest-split", [PASSING] * 2, ["--splits=2", "--group=1"], "--shard I/2"),
        ("benchmark", [BENCHMARK] * 2, ["--benchmark-json=b.json"], "-j 1 --isolate slot"),
        ("benchmark", [BENCHMARK] * 2, ["--benchmark-autosave"], "-j 1 --isolate slot"),
        ("pytest-bdd", [PASSING] * 2, ["--cucumber-json=c.json"], "-j 1 --isolate slot"),
        ("dependency", [PROVIDES, DEPENDS.format("'built'")], [], "-j 1 --isolate slot"),
        (
            "dependency",
            [PROVIDES, DEPENDS.format("'test_0.py::test_x'")],
            [],
            "-j 1 --isolate slot",
        ),
        ("pytest_order", [ORDERED.format(2), ORDERED.format(1)], [], "-j 1 --isolate slot"),
        (
            "pytest_order",
            [ORDERED.format("after='test_1.py::test_ok'"), PASSING],
            [],
            "-j 1 --isolate slot",
        ),
    ],
    ids=["testmon", "split", "json", "autosave", "bdd", "name", "node id", "position", "after"],
)
def test_what_would_be_wrong_is_refused_before_any_test(suite, plugin, sources, arguments, way):
    suite.use_installed_plugins(plugin).write(
        {"conftest.py": "def pytest_runtest_setup(): open('ran', 'w')"}
    )
    suite.write({f"test_{number}.py": source for number, source in enumerate(sources)})
    run = suite.run("--", *arguments)
    assert run.code == 2 and way in run.err and not suite.has("ran")


def test_one_process_honours_dependencies_order_and_benchmarks(suite):
    uses = DEPENDS.format("'built'").replace("def ", "@pytest.mark.order(2)\ndef ")
    builds = PROVIDES.replace("def ", "@pytest.mark.order(1)\ndef ")
    suite.use_installed_plugins("dependency", "pytest_order", "benchmark", "html", "metadata")
    suite.write({"test_a.py": BENCHMARK + uses, "test_b.py": BENCHMARK + builds})
    run = suite.run("-j1", "--isolate=slot", "--", "--benchmark-json=b.json", "--html=r.html")
    assert (run.code, set(run.outcomes.values())) == (0, {"passed"})
    assert len(json.loads(suite.read("b.json"))["benchmarks"]) == 2


def test_what_is_right_within_one_file_keeps_working(suite):
    within = PROVIDES + DEPENDS.format("'built'") + "\n" + ORDERED.format(1)
    suite.use_installed_plugins("dependency", "pytest_order", "benchmark")
    suite.write({"test_a.py": within + BENCHMARK, "test_b.py": within})
    run = suite.run("-j2", "--", "--benchmark-json=b.json")
    assert (run.code, set(run.outcomes.values())) == (0, {"passed"})
    assert "order markers hold only within each file" in run.out
    assert len(json.loads(suite.read("b.json"))["benchmarks"]) == 1


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"test_a.py": PROVIDES, "test_b.py": DEPENDS.format("'BUILT'.lower()")}, []),
        ({"test_a.py": PROVIDES + DEPENDS.format("'built'")}, ["--isolate=test"]),
    ],
    ids=["computed", "isolated"],
)
def test_a_dependency_that_only_the_run_shows_to_be_elsewhere_is_red(suite, files, options):
    run = suite.use_installed_plugins("dependency").write(files).run(*options)
    assert run.code == 1 and "depends on built, which passed in another process" in run.out


def test_a_dependency_that_pytest_would_miss_too_is_a_skip(suite):
    suite.use_installed_plugins("dependency")
    run = suite.write({"test_a.py": PROVIDES, "test_b.py": DEPENDS.format("'other'")}).run()
    assert (run.code, run.outcomes["test_use"]) == (0, "skipped")


def test_benchmarks_that_only_the_run_shows_to_be_apart_are_red(suite):
    conftest = "import pytest\n@pytest.fixture\ndef timed(benchmark): return benchmark"
    source = BENCHMARK.replace("benchmark", "timed")
    suite.use_installed_plugins("benchmark").write({"conftest.py": conftest})
    run = suite.write({"test_a.py": source, "test_b.py": source}).run("--", "--benchmark-json=b")
    assert run.code == 1 and "benchmarks ran in 2 processes" in run.out


def test_split_stores_every_duration(suite):
    suite.use_installed_plugins("pytest-split").write({"test_a.py": PASSING, "test_b.py": PASSING})
    assert suite.run("-j2", "--", "--store-durations", "--clean-durations").code == 0
    assert len(json.loads(suite.read(".test_durations"))) == 2


def test_a_plugins_rerun_is_flaky_in_a_worker_too(suite):
    source = "import pytest, events\n@pytest.mark.flaky(reruns=1)\ndef test_it(): assert not events.first_time('x')"
    suite.use_installed_plugins("rerunfailures", "html", "metadata").write({"test_a.py": source})
    assert suite.run("-j2", "--", "--html=r.html").outcomes == {"test_it": "flaky"}
    ours = in_html(suite)
    (suite.root / "x").unlink()
    suite.pytest("--html=r.html")
    assert ours == in_html(suite)


def test_a_needless_skip_is_red_also_if_only_a_conftest_loads_pytest_dependency(suite):
    pytest.importorskip("pytest_dependency")
    suite.write({"conftest.py": "pytest_plugins = ['pytest_dependency']"})
    run = suite.write({"test_a.py": PROVIDES + DEPENDS.format("'built'")}).run("--isolate=test")
    assert run.code == 1 and "depends on built, which passed in another process" in run.out

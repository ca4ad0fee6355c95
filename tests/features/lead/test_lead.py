"""The lead, as conftests see it, with or without xdist."""

import json
import signal

import pytest

from harness import FAILING, PASSING

pytestmark = pytest.mark.e2e

TWO_FILES = {"test_a.py": PASSING, "test_b.py": FAILING}
LISTENER = """
    import json, events
    heard = []
    def pytest_testnodedown(): pass
    def pytest_runtest_logreport(report):
        if report.when == "call" or not report.passed:
            heard.append([report.nodeid, report.outcome])
    def pytest_sessionfinish(session):
        if not hasattr(session.config, "workerinput"):
            events.note("heard", json.dumps(sorted(heard)))
"""
ONE_TIME = """
    import os, subprocess, events
    def is_worker(config): return hasattr(config, "workerinput")
    def pytest_configure(config):
        if is_worker(config):
            config.port = config.workerinput["port"]
            assert os.environ["BUILT"] == "yes"
        else:
            events.note("once", "built")
            os.environ["BUILT"] = "yes"
            os.environ.pop("UNWANTED", None)
            config.server = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    def pytest_configure_node(node):
        node.workerinput["port"] = 8000 + int(node.gateway.id[2:])
        node.workerinput["server"] = node.config.server.pid
    def pytest_sessionfinish(session):
        if is_worker(session.config):
            session.config.workeroutput["ran"] = session.testscollected
    def pytest_testnodedown(node, error):
        if getattr(node, "workeroutput", {}).get("ran"):
            events.note("downs", node.workeroutput["ran"])
"""
USES_IT = """
    import os, psutil
    def test_it(request, worker_id):
        assert request.config.port == 8000 + int(worker_id[2:]) and "UNWANTED" not in os.environ
        assert psutil.Process(request.config.workerinput["server"]).status() != "zombie"
"""
SUMMARY = """
    def pytest_terminal_summary(terminalreporter):
        terminalreporter.write_line(f"we saw {len(terminalreporter.stats.get('passed', []))} pass")
"""


def heard(suite):
    (line,) = suite.lines("heard")
    return [tuple(pair) for pair in json.loads(line)]


def has_lead(run):
    return "LeadTask" in run.debug_log


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["-j2", "--split"],
        ["-j2", "--isolate=slot"],
        ["--isolate=test"],
        ["--start=spawn"],
    ],
    ids=" ".join,
)
def test_a_plugin_hears_each_final_result_once(suite, options):
    source = """
        import os, pytest, events
        def test_ok(): pass
        def test_flaky(): assert not events.first_time("flaky")
        def test_crashes_once():
            if events.first_time("crash"): os.abort()
        def test_crashes(): os.abort()
        @pytest.fixture
        def fatal():
            yield
            os.abort()
        def test_crashes_in_teardown(fatal): pass
        def test_skipped(): pytest.skip("no")
    """
    suite.write({"conftest.py": LISTENER, "test_a.py": source, "test_b.py": FAILING})
    assert suite.run("--retries=1", *options).code == 1
    assert heard(suite) == [
        ("test_a.py::test_crashes", "failed"),
        ("test_a.py::test_crashes_in_teardown", "failed"),
        ("test_a.py::test_crashes_once", "passed"),
        ("test_a.py::test_flaky", "passed"),
        ("test_a.py::test_ok", "passed"),
        ("test_a.py::test_skipped", "skipped"),
        ("test_b.py::test_bad", "failed"),
    ]


def test_lanes_share_a_lead_which_tells_their_tests_apart(suite):
    lanes = "[lanes.a]\nenv = { X = '1' }\n[lanes.b]\npytest-args = ['--tb=line']\nk = 'ok'"
    suite.configure(lanes).write(TWO_FILES | {"conftest.py": LISTENER}).run("--lane=a,b")
    assert heard(suite) == [
        ("test_a.py::test_ok@a", "passed"),
        ("test_a.py::test_ok@b", "passed"),
        ("test_b.py::test_bad", "failed"),
    ]


@pytest.mark.parametrize("has_xdist", [False, True])
@pytest.mark.parametrize("jobs", [1, 2])
def test_one_time_work_runs_once_and_reaches_the_tests(suite, jobs, has_xdist):
    if has_xdist:
        suite.use_installed_plugins("rerunfailures", "randomly")
    suite.write({"conftest.py": ONE_TIME} | {f"test_{name}.py": USES_IT for name in "abc"})
    run = suite.run(f"-j{jobs}", env={"UNWANTED": "1"})
    assert (run.code, run.launchers) == (0, {"fork"})
    assert (suite.lines("once"), suite.lines("downs")) == (["built"], ["1"] * 3)


def test_one_time_work_of_a_conftest_that_pytest_meets_on_its_way(suite):
    suite.write({"deep/er/conftest.py": ONE_TIME, "deep/er/test_a.py": USES_IT})
    assert suite.run("-j2").code == 0 and suite.lines("once") == ["built"]


def test_one_time_work_at_import(suite):
    conftest = """
        import os, events
        if "PYTEST_XDIST_WORKER" not in os.environ:
            events.note("once", "built")
            os.environ["BUILT"] = "yes"
        BUILT = os.environ["BUILT"]
    """
    suite.write({"conftest.py": conftest, "test_a.py": PASSING, "test_b.py": PASSING})
    assert suite.run().code == 0 and suite.lines("once") == ["built"]
    assert suite.run("list").listed == ["test_a.py", "test_b.py"]
    assert suite.run("check", "--collect").code == 0


def test_lanes_that_give_one_time_work_other_options_each_get_their_own(suite):
    conftest = """
        import os
        def pytest_addoption(parser): parser.addoption("--platform")
        def pytest_configure(config):
            if not hasattr(config, "workerinput"):
                os.environ["BUILT"] = config.option.platform
    """
    source = (
        "import os\ndef test(request): assert os.environ['BUILT'] == request.config.option.platform"
    )
    lanes = "".join(f"[lanes.{name}]\npytest-args = ['--platform={name}']\n" for name in "ab")
    suite.configure(lanes).write({"conftest.py": conftest, "test_a.py": source})
    assert suite.run("--lane=a,b").code == 0
    run = suite.use_installed_plugins("html", "metadata").run("--lane=a,b", "--", "--html=r.html")
    assert run.code == 2 and "would write r.html twice" in run.err and "--platform" in run.err


def test_a_run_that_is_refused_ends_its_leads_session(suite):
    conftest = """
        import events
        def pytest_sessionstart(session):
            if not hasattr(session.config, "workerinput"): events.note("log", "start")
        def pytest_sessionfinish(session):
            if not hasattr(session.config, "workerinput"): events.note("log", "finish")
    """
    suite.write({"conftest.py": conftest, "test_a.py": PASSING})
    assert suite.run("-m", "unheard_of").code == 2 and suite.lines("log") == ["start", "finish"]


@pytest.mark.parametrize("options", [[], ["-s", "-j2"]], ids=["captured", "streamed"])
def test_summaries_are_shown_once_at_the_end(suite, options):
    skipped = "import pytest\ndef test_skipped(): pytest.skip('no card')"
    suite.write(TWO_FILES | {"conftest.py": SUMMARY, "test_c.py": PASSING + skipped})
    out = suite.run(*options, "--", "-rs", "--durations=3", "--durations-min=0").out
    for text in ("we saw", "slowest 3 durations", "SKIPPED [1] test_c.py:3: no card"):
        assert out.count(text) == 1 and out.index(text) > out.index("[3/3]")
    assert "we saw 2 pass" in out and "we saw 2 pass" in suite.run("report").out


@pytest.mark.parametrize(
    "holding",
    [
        "def pytest_sessionstart(): take()\ndef pytest_sessionfinish(): give()",
        "def pytest_configure(): take()\ndef pytest_unconfigure(): give()",
        "bind()",
    ],
    ids=["sessionstart", "configure", "import"],
)
def test_a_lead_holds_nothing_that_tests_need(suite, holding):
    conftest = """
import os, socket, events
def bind():
    global port
    port = socket.socket(socket.AF_UNIX)
    port.bind("\\0" + str(events.HERE)[-90:])
def take():
    bind()
    os.mkdir("lock")
def give(): os.rmdir("lock")
def pytest_terminal_summary(terminalreporter): terminalreporter.write_line("summed up")
"""
    suite.write({"conftest.py": conftest + holding, "test_a.py": PASSING, "test_b.py": PASSING})
    run = suite.use_installed_plugins("html", "metadata").run("--", "--html=r.html")
    assert run.code == 0 and run.out.count("summed up") == 1 and not suite.has("lock")
    assert "2 Passed" in suite.read("r.html")


def test_a_lead_leaves_alone_what_a_conftest_does_for_each_process(suite):
    conftest = """
        import events
        ran = []
        def pytest_runtest_call(item): ran.append(item.name)
        def pytest_sessionfinish(): events.signal("ran", ran)
    """
    suite.use_installed_plugins("html", "metadata")
    suite.write({"conftest.py": conftest, "test_a.py": PASSING}).run("--", "--html=r.html")
    assert suite.read("ran") == "['test_ok']"


@pytest.mark.parametrize(
    "hook", ["configure", "configure_node", "runtest_logreport", "sessionfinish", "unconfigure"]
)
@pytest.mark.parametrize(
    ("fault", "said"), [("os.abort()", "SIGABRT"), ("time.sleep(1000)", "hung"), ("1 / 0", "Zero")]
)
def test_a_lead_that_fails_is_named_and_loses_no_result(suite, hook, fault, said):
    conftest = f"""
        import os, time
        def pytest_testnodeready(): pass
        def pytest_{hook}():
            if "PYTEST_XDIST_WORKER" not in os.environ: {fault}
    """
    suite.write({"conftest.py": conftest, "test_a.py": PASSING, "test_b.py": PASSING})
    limits = ["--startup-timeout=4", "--exit-timeout=4"] if said == "hung" else []
    run = suite.run(*limits, "--junit-xml=junit.xml")
    assert (run.code, set(run.statuses.values())) == (1, {"passed"}) and suite.has("junit.xml")
    assert "the lead, which serves conftest.py" in run.out and said in run.out


@pytest.mark.parametrize(
    ("files", "status"), [(TWO_FILES, 0), (dict.fromkeys(TWO_FILES, PASSING), 1)]
)
def test_a_lead_can_turn_a_run_red_and_never_green(suite, files, status):
    conftest = f"""
        def pytest_testnodedown(): pass
        def pytest_sessionfinish(session):
            if not hasattr(session.config, "workerinput") and session.testscollected:
                session.exitstatus = {status}
    """
    run = suite.write(files | {"conftest.py": conftest}).run()
    assert run.code == 1 and has_lead(run)


def test_an_interrupted_run_still_tells_its_lead(suite):
    waits = "import time, events\ndef test_ok(): pass\ndef test_waits():\n events.signal('in')\n time.sleep(1000)"
    suite.write({"conftest.py": LISTENER, "test_a.py": waits})
    process = suite.start()
    suite.wait_for("in")
    process.send_signal(signal.SIGINT)
    assert suite.finish(process).code == 130
    assert heard(suite) == [("test_a.py::test_ok", "passed"), ("test_a.py::test_waits", "failed")]


def test_a_suite_that_needs_no_lead_has_none(suite):
    conftest = "def pytest_sessionstart(): pass\ndef pytest_sessionfinish(exitstatus): pass"
    suite.use_installed_plugins(
        *("html", "metadata", "pytest_jsonreport", "pytest_reportlog", "allure_pytest", "syrupy"),
        *("hypothesispytest", "benchmark", "rerunfailures", "randomly", "django", "xprocess"),
        *("pytest-split", "pytest-testmon", "asyncio"),
    )
    suite.write({"conftest.py": conftest, "test_a.py": PASSING})
    run = suite.run("-j2")
    assert (run.code, run.launchers, has_lead(run)) == (0, {"fork"}, False)
    assert has_lead(suite.run("--lead=always"))


def test_without_a_lead_a_warning_names_who_misses_it(suite):
    run = suite.write({"conftest.py": SUMMARY, "test_a.py": PASSING}).run("--lead=never")
    assert run.code == 0 and not has_lead(run) and "run's results to conftest.py" in run.out


def test_a_report_with_objects_of_the_suite_reaches_the_lead(suite):
    source = """
        import threading
        class Odd:
            def __reduce__(self): raise TypeError
        def test_it(record_property): record_property("odd", {"a": Odd(), "b": threading.Lock()})
    """
    assert suite.write({"conftest.py": LISTENER, "test_a.py": source}).run().code == 0
    assert heard(suite) == [("test_a.py::test_it", "passed")]


def test_an_option_that_one_time_work_sets_reaches_the_tests(suite):
    conftest = """
        def pytest_addoption(parser): parser.addoption("--kernels")
        def pytest_configure(config):
            if not hasattr(config, "workerinput"): config.option.kernels = "built"
    """
    source = "def test_it(pytestconfig): assert pytestconfig.option.kernels == 'built'"
    assert suite.write({"conftest.py": conftest, "test_a.py": source}).run("-j2").code == 0


def test_a_made_up_report_has_the_attributes_that_a_conftest_counts_on(suite):
    conftest = """
        import pytest
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item):
            report = yield
            report.description = item.function.__doc__
            return report
        def pytest_html_results_table_header(cells): cells.insert(2, "<th>About</th>")
        def pytest_html_results_table_row(report, cells):
            cells.insert(2, f"<td>{report.description}</td>")
    """
    source = "import os\ndef test_a(): 'first'\ndef test_b(): 'fatal'; os.abort()\ndef test_c(): 0"
    suite.write({"conftest.py": conftest, "test_a.py": source})
    run = suite.use_installed_plugins("html", "metadata").run("-x", "--", "--html=r.html")
    assert run.code == 1 and "the lead" not in run.out
    assert all(it in suite.read("r.html") for it in ("fatal", "1 Passed", "1 Failed", "1 Errors"))

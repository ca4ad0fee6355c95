"""Each plugin and conftest has one role, which no spelling or path changes."""

import re

import pytest

from harness import PASSING

pytestmark = pytest.mark.e2e

CHECK = """
import pytest
{start}
@pytest.fixture
def leak(request):
    config = request.config
    {leak}
def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "workerinput"):
        return
    if {leaks}:
        {fail}
"""
SETS = "session.exitstatus = 1"
SPELLINGS = {
    "dict": ("STATE = dict(leaks=0)", "STATE['leaks'] += 1", "STATE['leaks']", SETS),
    "literal": ("STATE = {'leaks': 0}", "STATE['leaks'] += 1", "STATE['leaks']", SETS),
    "global": ("count = 0", "global count; count += 1", "count", SETS),
    "class": ("class S: found = []", "S.found.append(1)", "S.found", "pytest.exit('leak', 1)"),
    "helper": ("import registry", "registry.note()", "True", "registry.judge(session)"),
    "imported": ("from registry import found", "found.append(1)", "found", SETS),
    "config": ("def pytest_configure(config): config.n = 0", "config.n += 1", "config.n", SETS),
    "stash": (
        "KEY = pytest.StashKey()",
        "config.stash[KEY] = 1",
        "KEY in config.stash",
        "setattr(session, 'exitstatus', 1)",
    ),
    "variable": ("import os", "os.environ['LEAK'] = '1'", "os.getenv('LEAK')", SETS),
    "with a summary": (
        "STATE = [0]\ndef pytest_terminal_summary(): pass\ndef pytest_runtest_logreport(): pass",
        "STATE[0] = 1",
        "STATE[0]",
        SETS,
    ),
    "a comment": ("STATE = [0]  # not in workeroutput", "STATE[0] = 1", "STATE[0]", SETS),
    "a wider guard": (
        "STATE = [0]",
        "STATE[0] = 1",
        "STATE[0] or not session.testscollected",
        SETS,
    ),
    "a program": (
        "import os, subprocess",
        "os.environ['LEAK'] = '1'",
        "True",
        "subprocess.check_call(['sh', '-c', 'test -z $LEAK'])",
    ),
    "after a copy of the variables": (
        "import os\nSTATE = [0]\ndef pytest_configure(): dict(os.environ), os.environ.copy()",
        "STATE[0] = 1",
        "STATE[0]",
        SETS,
    ),
    "beside a library that asks": ("import asks\nSTATE = [0]", "STATE[0] = 1", "STATE[0]", SETS),
}
REGISTRY = """
    found = []
    def note(): found.append(1)
    def count(): return len(found)
    def judge(session):
        if found: session.exitstatus = 1
"""
LEAKS = "def test_leaks(leak): pass"
SUMMARY = "def pytest_terminal_summary(terminalreporter): terminalreporter.write_line('summed up')"


def check(spelling):
    return CHECK.format(**dict(zip(("start", "leak", "leaks", "fail"), spelling, strict=True)))


def roles(run):
    return dict(re.findall(r"role of (\S+): (\w+)", run.out))


@pytest.mark.parametrize("options", [["-j1"], ["-j2", "--lead=always"]], ids=" ".join)
def test_a_check_for_leaks_is_red_however_it_is_spelled(suite, options):
    for number, spelling in enumerate(SPELLINGS.values()):
        files = {"conftest.py": check(spelling), f"test_{number}.py": LEAKS}
        suite.write({f"d{number}/{name}": text for name, text in files.items()})
    asks = "import os\nWORKER = os.environ.get('PYTEST_XDIST_WORKER')"
    run = suite.write({"registry.py": REGISTRY, "asks.py": asks}).run(*options)
    statuses = dict(
        zip(SPELLINGS, (run.statuses[f"d{n}/test_{n}.py"] for n in range(99)), strict=False)
    )
    assert "passed" not in statuses.values()


def test_a_check_in_a_cleanup_is_red(suite):
    conftest = """
        import leaks
        def pytest_configure(config):
            def check():
                if leaks.found and not hasattr(config, "workerinput"): raise SystemExit(1)
            config.add_cleanup(check)
    """
    source = "import leaks\ndef test_it(): leaks.found.append(1)"
    suite.write({"conftest.py": conftest, "leaks.py": "found = []", "test_a.py": source})
    assert suite.write({"test_b.py": PASSING}).run("-j2").code == suite.pytest().code == 1


ROLES = {
    "def pytest_configure(config): hasattr(config, 'workerinput')": "lead",
    "def pytest_configure(config): getattr(config, 'worker' + 'output', None)": "lead",
    "import os; os.getenv('PYTEST_XDIST_WORKER_COUNT')": "lead",
    "from helper import is_worker\ndef pytest_configure(config): is_worker(config)": "lead",
    "from helper import pytest_configure": "lead",
    "from at_import import WORKER": "lead",
    "def pytest_testnodedown(): pass": "lead",
    "def pytest_configure(config): 'hasattr(config, \"workerinput\")'": "worker",
    "def pytest_runtest_setup(item): hasattr(item.config, 'workerinput')": "worker",
    "import helper\ndef pytest_sessionfinish(session): helper.is_worker(session.config)": "standalone",
    "def pytest_unconfigure(): pass": "standalone",
}


def test_a_role_follows_what_a_conftest_does_and_not_its_text(suite):
    helper = """
        def is_worker(config): return hasattr(config, "workerinput")
        def pytest_configure(config): is_worker(config)
    """
    at_import = "import os\nWORKER = 'PYTEST_XDIST_WORKER' in os.environ"
    suite.write({"helper.py": helper, "at_import.py": at_import})
    for number, conftest in enumerate(ROLES):
        suite.write({f"d{number}/conftest.py": conftest, f"d{number}/test_{number}.py": PASSING})
    run = suite.run("-v", "-j2")
    found = [roles(run)[f"d{number}/conftest.py"] for number in range(len(ROLES))]
    assert run.code == 0 and dict(zip(ROLES, found, strict=True)) == ROLES


@pytest.mark.parametrize("place", ["plain", "ros-packages", "installed", "pytest_plugins"])
def test_a_check_for_leaks_is_red_wherever_it_lies(suite, place):
    suite.write({f"{place}/leaks.py": check(SPELLINGS["literal"]), "test_b.py": PASSING})
    suite.env["PYTHONPATH"] = str(suite.root / place)
    if place == "installed":
        metadata = {
            "METADATA": "Name: leaks\nVersion: 1",
            "entry_points.txt": "[pytest11]\nl = leaks",
        }
        suite.write({f"installed/leaks-1.dist-info/{name}": it for name, it in metadata.items()})
        suite.use_installed_plugins()
    elif place != "pytest_plugins":
        suite.configure(pytest="addopts = -p leaks")
    suite.write({"test_a.py": "pytest_plugins = ['leaks']\n" * (place == "pytest_plugins") + LEAKS})
    assert suite.run("-j2").code == suite.pytest().code == 1


def test_verbose_shows_each_role_and_the_config_overrides_it(suite):
    suite.write({"conftest.py": SUMMARY, "sub/conftest.py": "", "sub/test_a.py": PASSING})
    run = suite.use_installed_plugins().run("-v")
    assert "role of conftest.py: standalone, since it has pytest_terminal_summary" in run.out
    assert "It also runs in the lead" in run.out
    assert (roles(run)["sub/conftest.py"], roles(run)["pytest_cov"]) == ("worker", "standalone")
    assert "summed up" in run.out and not roles(suite.run())

    table = "'conftest.py' = 'standalone', pytest-timeout = 'standalone', pytest_cvo = 'lead'"
    run = suite.configure(f"plugin-roles = {{ {table} }}").run("-v", cwd="sub")
    assert roles(run)["conftest.py"] == roles(run)["pytest_timeout"] == "standalone"
    assert "summed up" not in run.out and "LeadTask" not in run.debug_log
    assert "plugin-roles names pytest_cvo" in run.out and "'pytest_cov'" in run.out


def test_a_chosen_lead_judges_the_whole_run(suite):
    conftest = """
        import pathlib
        def pytest_sessionfinish(session):
            if not hasattr(session.config, "workerinput"):
                assert len(list(pathlib.Path().glob("*.done"))) == 2
    """
    source = "def test_it(): open(__name__ + '.done', 'w').close()"
    suite.write({"conftest.py": conftest, "test_a.py": source, "test_b.py": source})
    run = suite.run()
    assert run.code == 1
    run = suite.configure(re.search("plugin-roles = .*", run.out)[0]).run()
    assert run.code == 0 and "plugin-roles" not in run.out


def test_one_time_work_that_checks_its_own_end_stays_with_the_lead(suite):
    conftest = """
        import subprocess
        def pytest_configure(config):
            if not hasattr(config, "workerinput"): config.server = subprocess.Popen(["true"])
        def pytest_unconfigure(config):
            if not hasattr(config, "workerinput"): assert config.server.wait() == 0
    """
    run = suite.write({"conftest.py": conftest, "test_a.py": PASSING, "test_b.py": PASSING}).run()
    assert run.code == 0 and "role" not in run.out


def test_a_summary_that_fails_without_its_tests_gets_the_line_that_keeps_it_out_of_the_lead(suite):
    conftest = """
        times = []
        def pytest_runtest_call(): times.append(1)
        def pytest_terminal_summary(terminalreporter): terminalreporter.write_line(str(max(times)))
    """
    run = suite.write({"conftest.py": conftest, "test_a.py": PASSING, "test_b.py": PASSING}).run()
    assert run.code == 1 and "pytest_terminal_summary of conftest.py failed in the lead" in run.out
    assert suite.configure(re.search("plugin-roles = .*", run.out)[0]).run().code == 0


@pytest.mark.parametrize("hook", ["collection_modifyitems", "sessionfinish"])
def test_a_check_for_stale_entries_is_told_the_way_out(suite, hook):
    conftest = f"""
        import pytest
        def pytest_{hook}(session):
            stale = {{"test_a.py::test_ok", "test_b.py::test_ok"}} - {{it.nodeid for it in session.items}}
            if stale: raise pytest.UsageError(f"stale: {{stale}}")
    """
    run = suite.write({"conftest.py": conftest, "test_a.py": PASSING, "test_b.py": PASSING}).run()
    assert run.code == 1 and f"pytest_{hook} of conftest.py failed in a process" in run.out
    assert suite.run(*re.search(r"run with (-j 1 --isolate slot)", run.out)[1].split()).code == 0


def test_a_summary_that_asserts_keeps_its_files_together_under_changed(suite):
    conftest = "def pytest_terminal_summary(terminalreporter): assert len(terminalreporter.stats['skipped']) < 2"
    source = "import pytest\ndef test_it(): pytest.skip()\n" + PASSING
    assert suite.write({"conftest.py": conftest, "test_a.py": source}).run("--changed").code == 0
    assert suite.write({"test_b.py": source}).run("--changed").code == 1


def test_reading_a_conftest_wakes_nothing_and_survives_odd_hooks(suite):
    conftest = """
        import functools, events
        class Lazy:
            @property
            def __class__(self): events.note("woken", __import__("sys")._getframe(1).f_globals["__name__"]); return Lazy
        settings = Lazy()
        events.note("woken", "")
        pytest_sessionstart = lambda: settings
        exec("def pytest_unconfigure(): pass")
        @functools.cache
        def helper(): return settings
        def pytest_sessionfinish(): helper(), settings
    """
    assert suite.write({"conftest.py": conftest, "test_a.py": PASSING}).run("-j2").code == 0
    assert "testlanes" not in suite.read("woken")


def test_a_wrong_role_or_pattern_is_refused(suite):
    run = suite.configure("plugin-roles = { a = 'boss' }\nkeep-alive = ['(']").run()
    assert run.code == 2 and "'boss'" in run.err and "not a regular expression" in run.err


def test_only_a_standalone_plugins_own_hooks_miss_the_worker(suite):
    plugin = """
        import os, _pytest.runner, events
        def note(who, config):
            events.note("seen", (who, hasattr(config, "workerinput"), "PYTEST_XDIST_WORKER" in os.environ))
        def pytest_runtest_protocol(item, nextitem):
            _pytest.runner.runtestprotocol(item, nextitem=nextitem)
            note("plugin", item.config)
            return True
    """
    source = "import own\ndef test_it(pytestconfig): own.note('test', pytestconfig)"
    suite.configure("plugin-roles = { own = 'standalone' }", pytest="addopts = -p own")
    run = suite.write({"own.py": plugin, "test_a.py": source}).run("-j2", env={"PYTHONPATH": "."})
    assert (run.code, suite.lines("seen")) == (
        0,
        ["('test', True, True)", "('plugin', False, False)"],
    )


@pytest.mark.parametrize(
    "asks", ["hasattr(config, 'workerinput')", "'PYTEST_XDIST_WORKER' in os.environ"]
)
def test_a_plugin_that_refuses_xdist_is_not_told(suite, asks):
    plugin = f"""
        import os, pytest
        def pytest_configure(config):
            if {asks}: raise pytest.UsageError("not with xdist")
    """
    suite.configure(pytest="addopts = -p picky").write({"picky.py": plugin, "test_a.py": PASSING})
    run = suite.run("-j2", "-v", env={"PYTHONPATH": "."})
    assert (run.code, roles(run)["picky"]) == (0, "standalone")


def test_with_no_worker_id_the_suite_is_told_nothing_and_a_report_is_whole(suite):
    conftest = """
        def pytest_configure(config):
            if not hasattr(config, "workerinput"): config.is_built = True
    """
    source = """
        import os
        assert "PYTEST_XDIST_WORKER" not in os.environ
        def test_it(pytestconfig, worker_id):
            assert pytestconfig.is_built and not hasattr(pytestconfig, "workerinput")
            assert worker_id == "master" and "PYTEST_XDIST_WORKER" not in os.environ
    """
    suite.use_installed_plugins("html", "metadata")
    suite.write({"conftest.py": conftest, "test_a.py": source, "test_b.py": source})
    assert suite.run("-j2", "--no-worker-id", "--", "--html=r.html").code == 0
    assert "2 Passed" in suite.read("r.html")

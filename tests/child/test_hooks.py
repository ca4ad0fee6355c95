"""Hooks that change pytest's options, import test files, or rename reports."""

import pytest

from harness import FAILING, PASSING

pytestmark = pytest.mark.e2e

LOGS = "import logging\ndef test_{0}(): logging.warning('line of {0}')\n"
FILES = {f"test_{name}.py": LOGS.format(name) for name in "abcd"}
GUARD = "not hasattr(config, 'workerinput')"


@pytest.mark.parametrize("condition", ["True", GUARD])
@pytest.mark.parametrize("arguments", [["-j1"], ["-j2"], ["test_a.py"]], ids=" ".join)
def test_a_junit_path_that_a_hook_sets_gets_the_whole_run(suite, condition, arguments):
    conftest = f"""
        import os
        def pytest_configure(config):
            if {condition}: config.option.xmlpath = f"out/{{os.getpid()}}.xml"
    """
    assert suite.write(FILES | {"conftest.py": conftest}).run(*arguments).code == 0
    (report,) = suite.root.glob("out/*")
    assert len(suite.junit(report)) == (1 if arguments == ["test_a.py"] else 4)


def test_a_hook_sees_the_junit_path_that_was_typed(suite):
    conftest = (
        "def pytest_configure(config): config.option.xmlpath = config.option.xmlpath or 'b.xml'"
    )
    suite.write(FILES | {"conftest.py": conftest}).run("--", "--junitxml=a.xml")
    assert len(suite.junit("a.xml")) == 4 and not suite.has("b.xml")


@pytest.mark.parametrize("options", [["-j2"], ["-j2", "--isolate=slot"], ["-j1"]], ids=" ".join)
def test_a_log_file_for_each_worker_keeps_every_line(suite, options):
    conftest = """
        import os
        def pytest_configure(config):
            config.option.log_file = f"logs/{os.environ.get('PYTEST_XDIST_WORKER', 'main')}.log"
    """
    dies = LOGS.format("e") + "def test_dies(): __import__('os').abort()"
    suite.write(FILES | {"conftest.py": conftest, "test_e.py": dies}).run(*options)
    text = "".join(path.read_text() for path in suite.root.glob("logs/*.log"))
    assert sorted(line[-1] for line in text.splitlines()) == list("abcde")


def test_a_basetemp_that_a_hook_sets_keeps_each_files_folders(suite):
    conftest = "def pytest_configure(config): config.option.basetemp = 'scratch'"
    source = "def test_it(tmp_path): (tmp_path / 'left').touch()"
    suite.write({"conftest.py": conftest, "test_a.py": source, "test_b.py": source}).run()
    assert len({it.resolve() for it in suite.root.glob("scratch/**/left")}) == 2


def test_a_maxfail_that_a_hook_sets_counts_over_all_files(suite):
    conftest = "def pytest_configure(config): config.option.maxfail = 2"
    run = suite.write(dict.fromkeys(FILES, FAILING) | {"conftest.py": conftest}).run()
    assert sorted(run.statuses.values()) == ["failed", "failed", "not-run", "not-run"]


IMPORTS_EACH_MODULE = """
    import importlib
    def pytest_pycollect_makemodule(module_path): importlib.import_module(module_path.stem)
"""


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("__import__('os').abort()", "crashed"),
        ("__import__('os')._exit(0)", "crashed"),
        ("import no_such_module", "error"),
        ("__import__('time').sleep(1000)", "timeout"),
    ],
)
def test_a_file_that_ends_a_plugins_hook_takes_the_blame(suite, fault, status):
    suite.configure(pytest="addopts = -p eager").write({"eager.py": IMPORTS_EACH_MODULE})
    suite.write({"test_a.py": PASSING, "test_b.py": fault, "test_c.py": PASSING})
    limit = ["--startup-timeout=4"] if status == "timeout" else []
    run = suite.run(*limit, env={"PYTHONPATH": "."})
    assert run.code == 1 and "Check the paths" not in run.text
    assert run.statuses == {"test_a.py": "passed", "test_b.py": status, "test_c.py": "passed"}


def test_a_report_that_a_hook_renames_is_still_its_tests(suite):
    conftest = """
        import pytest
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item):
            report = yield
            report.nodeid = f"{item.nodeid} ({report.when})"
            return report
        def pytest_terminal_summary(terminalreporter):
            terminalreporter.write_line(terminalreporter.stats["failed"][0].nodeid)
    """
    suite.write({"conftest.py": conftest, "test_a.py": PASSING + FAILING, "test_b.py": FAILING})
    run = suite.run()
    assert run.outcomes == {"test_ok": "passed", "test_bad": "failed"}
    assert run.results["plugin_summary"] == "test_a.py::test_bad (call)"

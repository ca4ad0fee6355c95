"""`allow-at-exit` excuses how a process ends, and nothing else."""

import pytest

from harness import FAILING, PASSING

pytestmark = pytest.mark.e2e

ALL = "allow-at-exit = ['hang', 'crash', 'os-exit']\nexit-timeout = 1\n"
HEAD = "import atexit, os, sys, threading, pytest\nforever = threading.Event().wait\n"
NEVER_EXITS = "def pytest_collection_finish(): threading.Thread(target=forever).start()\n"
FINISH = "@pytest.hookimpl(trylast=True)\ndef pytest_sessionfinish(session, exitstatus): {}\n"
# Conftests, by the kind of their end.
UNCLEAN = {
    "hang": NEVER_EXITS,
    "hang_in_a_hook": FINISH.format("forever()"),
    "crash": "def pytest_collection_finish(): atexit.register(os.abort)",
    "crash_in_a_hook": FINISH.format("os.abort()"),
    "os-exit": FINISH.format("os._exit(exitstatus)"),
    "os-exit_by_system_exit": FINISH.format("sys.exit(exitstatus)"),
    "os-exit_before_other_hooks": "@pytest.hookimpl(wrapper=True, tryfirst=True)\n"
    "def pytest_sessionfinish(exitstatus): os._exit(exitstatus); yield",
}
LEAK_CHECK = """
class Check:
    def pytest_sessionfinish(self, session): session.exitstatus = 1
def pytest_configure(config): config.pluginmanager.register(Check())
"""
# Each has a conftest and a test file, and is red whatever is allowed.
STILL_RED = {
    "failure": (FINISH.format("os._exit(0)"), FAILING),
    "code": (FINISH.format("os._exit(3)"), PASSING),
    "code_1": (FINISH.format("os._exit(1)"), PASSING),
    "code_5": (FINISH.format("os._exit(5)"), PASSING),
    "exit_handler": ("def pytest_collection_finish(): atexit.register(os._exit, 23)", PASSING),
    "verdict_then_hang": (NEVER_EXITS + FINISH.format("session.exitstatus = 1"), PASSING),
    "verdict_and_hang": (FINISH.format("session.exitstatus = 1; forever()"), PASSING),
    "verdict_and_crash": (FINISH.format("session.exitstatus = 1; os.abort()"), PASSING),
    "verdict_and_exit": (FINISH.format("session.exitstatus = 1; os._exit(0)"), PASSING),
    "late_verdict": (
        FINISH.format("pytest.session = session")
        + "def pytest_unconfigure():\n if hasattr(pytest, 'session'): pytest.session.exitstatus = 1; forever()",
        PASSING,
    ),
    "verdict_then_exit": (LEAK_CHECK + FINISH.format("os._exit(0)"), PASSING),
    "exception_then_hang": (NEVER_EXITS + FINISH.format("1 / 0"), PASSING),
    "exception_then_cleanup": (
        "def pytest_collection_finish(session):\n if session.items: pytest.ran = True; session.config.add_cleanup(forever)\n"
        "def pytest_unconfigure(): assert not hasattr(pytest, 'ran')",
        PASSING,
    ),
    "exception_in_a_wrapper": (
        "def pytest_collection_finish(session): pytest.ran = bool(session.items)\n"
        "@pytest.hookimpl(wrapper=True, tryfirst=True)\ndef pytest_sessionfinish(): yield; 1 / 0\n"
        "def pytest_unconfigure(): getattr(pytest, 'ran', False) and forever()",
        PASSING,
    ),
    "no_result": (NEVER_EXITS + "def pytest_runtestloop(): return True", PASSING),
    "in_a_test": ("", "import os\ndef test_it(): os._exit(0)"),
    "in_a_teardown": (
        "@pytest.fixture(scope='session', autouse=True)\ndef rig():\n yield\n os._exit(0)",
        PASSING,
    ),
    "at_import": ("", "import os\nos._exit(0)"),
    "collection_error": (NEVER_EXITS, "1 / 0"),
}


def write(suite, cases):
    for name, (conftest, tests) in cases.items():
        suite.write({f"{name}/conftest.py": HEAD + conftest, f"{name}/test_it.py": tests})
    # Each conftest is loaded by its own file's process alone.
    return [f"{name}/test_it.py" for name in cases]


def test_each_is_red_by_default_and_the_message_names_its_kind(suite):
    write(suite.configure("exit-timeout = 1"), {it: (UNCLEAN[it], PASSING) for it in UNCLEAN})
    run = suite.run("-j2")
    messages = {path.split("/")[0]: file["fault"]["message"] for path, file in run.files.items()}
    named = {
        name: message.partition("set allow-at-exit = ")[2] for name, message in messages.items()
    }
    assert named == {name: f'["{name.partition("_")[0]}"]' for name in UNCLEAN}


@pytest.mark.parametrize("kind", ["hang", "crash", "os-exit"])
def test_only_the_kinds_that_are_listed_are_green_and_they_are_counted(suite, kind):
    suite.configure(f"allow-at-exit = ['{kind}']\nexit-timeout = 1")
    write(suite, {it: (UNCLEAN[it], PASSING) for it in UNCLEAN})
    run = suite.run("-j2")
    green = [path.split("/")[0] for path, status in run.statuses.items() if status == "passed"]
    assert sorted(green) == sorted(name for name in UNCLEAN if name.startswith(kind))
    counted = run.out.partition("allowed at exit:\n")[2].partition("files:")[0].splitlines()
    assert sum(int(line.partition("x")[0]) for line in counted) == len(green)


def test_a_failure_or_a_missing_result_is_never_excused(suite):
    write(suite.configure(ALL), STILL_RED)
    run = suite.run("-j2")
    assert [path for path, status in run.statuses.items() if status in ("passed", "flaky")] == []
    assert len(run.files) == len(STILL_RED) and "set allow-at-exit" not in run.out


@pytest.mark.parametrize("kind", ["hang", "os-exit"])
@pytest.mark.parametrize(
    "option", ["--isolate=slot", "--isolate=test", "--lead=always", "--retries=1", "--co"]
)
def test_it_holds_in_each_kind_of_process(suite, kind, option):
    source = PASSING + "import events\ndef test_it(): assert not events.first_time('has run')"
    suite.configure(ALL).write({"conftest.py": HEAD + UNCLEAN[kind], "test_a.py": source})
    if "retries" not in option:
        suite.write({"has run": ""})
    run = suite.write({"test_b.py": PASSING}).run("--junit-xml=junit.xml", option)
    assert run.code == 0


def test_the_rest_of_a_file_runs_after_a_sticky_error(suite):
    source = "import pytest\n@pytest.mark.xfail\ndef test_it(): raise RuntimeError('device lost')\n"
    suite.configure(ALL).write({"conftest.py": HEAD + NEVER_EXITS, "test_a.py": source + PASSING})
    run = suite.run("--restart-on=device lost")
    assert (run.code, run.outcomes) == (0, {"test_it": "xfailed", "test_ok": "passed"})


def test_a_wrappers_findings_cannot_be_hidden(suite):
    suite.configure(ALL).write({"conftest.py": HEAD + NEVER_EXITS, "test_a.py": PASSING})
    run = suite.run("--wrapper=env")
    assert run.code == 1 and "does not apply under a wrapper" in run.out

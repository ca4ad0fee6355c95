"""Every fault, under both launchers: the right blame, the other tests run, nothing is left."""

import re
import textwrap
import xml.etree.ElementTree as ET
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from harness import FAILING, PASSING
from testlanes.child.protocol import KEPT_BYTES

pytestmark = pytest.mark.e2e

IMPORTS = "import atexit, ctypes, os, signal, subprocess, sys, threading, time\nimport pytest\n"
SEGFAULT = "ctypes.string_at(0)"
SLEEP = "time.sleep(1000)"
# Only the faulty test has a short limit, so that a slow machine fails no other.
SHORT = "@pytest.mark.timeout(0.5)"
GRACE = ("grace = 0.5",)


@dataclass
class Fault:
    """`body` is the middle one of three tests; `top` runs at import."""

    status: str
    outcome: str | None = "passed"
    body: str = "pass"
    top: str = ""
    decorator: str = ""
    settings: tuple = ()
    shown: list = field(default_factory=list)

    def source(self):
        return (
            f"{IMPORTS}{textwrap.dedent(self.top)}\ndef test_before(): pass\n{self.decorator}\n"
            f"def test_culprit(request):\n{textwrap.indent(textwrap.dedent(self.body), '    ')}\n"
            "def test_after(): pass\n"
        )


FAULTS = {
    "segfault": Fault(
        "crashed",
        "crashed",
        f"print('last', 'words'); {SEGFAULT}",
        shown=["SIGSEGV", "in test_culprit", "last words"],
    ),
    "abort": Fault("crashed", "crashed", "os.abort()", shown=["SIGABRT"]),
    "exit 0": Fault("crashed", "crashed", "os._exit(0)", shown=["exited with code 0"]),
    "exec": Fault("crashed", "crashed", "os.execv('/bin/true', ['true'])"),
    "sigkill": Fault("crashed", "crashed", "os.kill(os.getpid(), 9)", shown=["SIGKILL", "memory"]),
    "kills its group": Fault("crashed", "crashed", "os.killpg(0, 15)", shown=["SIGTERM"]),
    "kills its parent": Fault(
        "crashed",
        "crashed",
        f"""
        subprocess.Popen(['sleep', '1000'], start_new_session=True)
        os.kill(os.getppid(), 9)
        {SLEEP}
        """,
        shown=["parent"],
    ),
    "stops itself": Fault(
        "timeout", "timeout", "os.kill(os.getpid(), signal.SIGSTOP)", "", SHORT, GRACE
    ),
    "sleep, signal": Fault("timeout", "timeout", SLEEP, decorator=SHORT, shown=["after 0.5s"]),
    "sleep, thread": Fault(
        "timeout", "timeout", SLEEP, "", SHORT, ("timeout-method = 'thread'",), ["test_culprit"]
    ),
    "holds the gil": Fault(
        "timeout",
        "timeout",
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.PyDLL(None).sleep(1000)
        """,
        decorator=SHORT,
        settings=GRACE,
        shown=["had to be killed", "in test_culprit"],
    ),
    "hang at import": Fault(
        "timeout", None, top=SLEEP, settings=("startup-timeout = 5",), shown=["in <module>"]
    ),
    "segfault at import": Fault("crashed", None, top=SEGFAULT, shown=["SIGSEGV", "in <module>"]),
    "sys.exit at import": Fault("error", None, top="sys.exit(0)"),
    "error at import": Fault("error", None, top="import absent", shown=["No module named"]),
    "thread blocks exit": Fault(
        "timeout",
        body="threading.Thread(target=time.sleep, args=(1000,)).start()",
        settings=("exit-timeout = 3",),
        shown=["exit-timeout", "in _shutdown"],
    ),
    "segfault at exit": Fault(
        "crashed", body="atexit.register(ctypes.string_at, 0)", shown=["SIGSEGV at exit"]
    ),
    "native exit handler aborts": Fault(
        "crashed", body="libc = ctypes.CDLL(None); libc.on_exit(libc.abort, None)"
    ),
    "destructor crashes at exit": Fault(
        "crashed",
        top="""
        class Device:
            def __del__(self, abort=os.abort): abort()
        device = Device()
        """,
    ),
    "exit code disagrees": Fault("error", body="atexit.register(os._exit, 7)", shown=["was 7"]),
    "grandchild holds stdout": Fault(
        "passed",
        body="subprocess.Popen(['sleep', '1000'], start_new_session=True)",
        shown=["warning:", "sleep 1000"],
    ),
    "double-forked daemon ignores TERM": Fault(
        "passed",
        body="""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            os.setsid()
            if os.fork() == 0:
                time.sleep(1000)
            os._exit(0)
        """,
        settings=GRACE,
        shown=["a fork of the test process"],
    ),
    "fork comes back into pytest": Fault("passed", body="if pid := os.fork(): os.waitpid(pid, 0)"),
    "KeyboardInterrupt": Fault("error", "error", "raise KeyboardInterrupt"),
    "failure hidden at exit": Fault("failed", "failed", "atexit.register(os._exit, 0); assert 0"),
    "teardown hangs after a failure": Fault(
        "timeout",
        "timeout",
        f"request.addfinalizer(lambda: {SLEEP}); assert 'apple' == 'pear'",
        decorator=SHORT,
        settings=GRACE,
        shown=["assert 'apple' == 'pear'", "timed out"],
    ),
    "teardown fails after a pass": Fault("failed", "error", "request.addfinalizer(lambda: 1 / 0)"),
    "swallows the timeout": Fault(
        "timeout",
        "timeout",
        f"try: {SLEEP}\nexcept BaseException: pass",
        decorator=SHORT,
        shown=["swallowed"],
    ),
    "swallows every timeout": Fault(
        "timeout",
        "timeout",
        f"while True:\n  try: {SLEEP}\n  except BaseException: pass",
        decorator=SHORT,
        settings=GRACE,
    ),
    "xfail may time out": Fault("passed", "xfailed", SLEEP, "", f"{SHORT}\n@pytest.mark.xfail"),
    "prints any bytes": Fault(
        "failed",
        "failed",
        r"os.write(1, bytes(range(256)) + b'\x1b[2J]]>'); raise ValueError('\udc80\0\x1b]0;x\a')",
    ),
    "eats memory": Fault(
        "crashed",
        "crashed",
        "subprocess.run([sys.executable, '-c', 'x = b\"x\" * 2**29; import time; time.sleep(999)'])",
        settings=("memory-limit = '300M'",),
        shown=["over the memory-limit of 300M"],
    ),
    "closes descriptors": Fault("crashed", "crashed", "os.closerange(3, 999)", shown=["closed"]),
    "changes folder": Fault("passed", body="os.chdir('/')"),
    "mocks the clock": Fault(
        "passed",
        body="time.monotonic = time.time = lambda: 1e12",
    ),
}


# Each fault's options are settings of its own file, so that one run has them all.
def config_for(number, fault):
    lines = [f"[[override]]\nfiles = ['f{number}/']\ngroup = 'f{number}'", *fault.settings]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "mode", ["--start=fork", "--start=spawn", "--isolate=slot", "--isolate=test", "--split"]
)
def test_every_fault(suite, mode):
    numbered = list(enumerate(FAULTS.values()))
    # A group to each, so that a fault shares a process only with its own bystander.
    # Two shared processes would both import a file whose import spoils their exit.
    size = 1 if mode == "--isolate=slot" else 2
    groups = "".join(f"f{number} = {size}\n" for number, _ in numbered)
    suite.configure(f"[groups]\n{groups}" + "".join(config_for(*each) for each in numbered))
    for number, fault in numbered:
        suite.write({f"f{number}/test_else{number}.py": PASSING})
        suite.write({f"f{number}/test_fault{number}.py": fault.source()})
    run = suite.run(mode, "-j3", "-v", "--junit-xml=junit.xml", patience=500)

    assert run.code == 1 and "\x1b" not in run.out
    assert run.launchers == {"spawn" if mode == "--start=spawn" else "fork"}
    cases = list(ET.parse(suite.root / "junit.xml").iter("testcase"))
    seen = {
        name: what_became_of(run, cases, n, fault) for n, (name, fault) in enumerate(FAULTS.items())
    }
    assert seen == {name: what_is_due(n, fault) for n, (name, fault) in enumerate(FAULTS.items())}
    most = max(len(file["attempts"]) for file in run.files.values())
    assert most <= (3 if mode == "--isolate=test" else 2)


def what_became_of(run, cases, number, fault):
    folder = f"f{number}"
    files = [run.files[f"{folder}/test_{name}{number}.py"] for name in ("fault", "else")]
    # A block, or a line, starts at the margin.
    blocks = [it for it in re.split(r"\n(?=\S)", run.out) if f"{folder}/" in it.partition("\n")[0]]
    red = [it for it in cases if it.find("error") is not None or it.find("failure") is not None]
    return {
        "statuses": [file["status"] for file in files],
        "outcomes": [test["outcome"] for file in files for test in file["tests"]],
        "junit": [
            it.get("name")
            for it in red
            if (it.get("classname") or it.get("name")).startswith(f"{folder}.")
        ],
        "titles": [it.partition("\n")[0] for it in blocks if it.startswith("--- ")],
        "not shown": [text for text in fault.shown if text not in "\n".join(blocks)],
    }


def what_is_due(number, fault):
    path = f"f{number}/test_fault{number}.py"
    if fault.status == "passed":
        junit, titles = [], []
    elif fault.outcome in ("passed", None):
        junit, titles = [f"f{number}.test_fault{number}"], [f"--- {fault.status} {path}"]
    else:
        junit, titles = ["test_culprit"], [f"--- {fault.outcome} {path}::test_culprit"]
    return {
        "statuses": [fault.status, "passed"],
        "outcomes": ["passed", fault.outcome, "passed"] * bool(fault.outcome) + ["passed"],
        "junit": junit,
        "titles": titles,
        "not shown": [],
    }


def test_no_file_sees_what_another_changed(suite, start):
    source = """
        import gc, json, os, random, sys, events
        def test_it():
            assert "POISON" not in os.environ and not hasattr(json, "poison")
            assert "poison" not in sys.path and sys.argv == ["pytest"]
            assert os.getpgrp() != os.getpgid(os.getppid()) and gc.isenabled()
            os.environ["POISON"] = json.poison = "yes"
            sys.path.append("poison")
            events.note("draws", random.random())
    """
    run = suite.write({"test_a.py": source, "test_b.py": source}).run(start)
    assert run.code == 0
    assert len(set(suite.lines("draws"))) == 2


@pytest.mark.parametrize("capture", ["fd", "no"])
def test_a_flood_is_capped_while_it_runs(suite, start, capture):
    source = """
        import os, time
        def test_flood():
            os.write(1, b"HEAD\\n")
            for _ in range(300):
                os.write(1, b"x" * 2**20)
            while os.fstat(1).st_blocks * 512 > 5 * 2**20:
                time.sleep(0.01)
            os.write(1, b"TA" + b"IL\\n")
            assert False
    """
    run = suite.write({"test_a.py": source}).run(start, "--", f"--capture={capture}")
    assert run.outcomes == {"test_flood": "failed"}
    log = Path(run.files["test_a.py"]["attempts"][0]["log"]).read_bytes()
    assert len(log) < 2 * KEPT_BYTES + 100
    assert b"HEAD\n" in log and b"TAIL\n" in log and b"bytes cut]" in log
    assert len(run.out) < 100_000


def test_endless_output_ends_as_a_timeout(suite, start):
    source = f"{IMPORTS}{SHORT}\ndef test_flood():\n    while True: print('x' * 10000)\n{PASSING}"
    run = suite.write({"test_a.py": source}).run(start, "--junit-xml", "junit.xml")
    assert run.outcomes == {"test_flood": "timeout", "test_ok": "passed"}
    assert (suite.root / "junit.xml").stat().st_size < 200_000


@pytest.mark.parametrize(
    "conftest",
    [
        "def pytest_runtestloop(): return True",
        "def pytest_runtest_protocol(): return True",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import pytest\ndef pytest_sessionstart(): pytest.exit('no', returncode=0)",
        "def pytest_sessionfinish(session): session.exitstatus = 0",
    ],
)
def test_a_conftest_cannot_turn_a_run_green(suite, conftest):
    run = suite.write({"conftest.py": conftest, "test_a.py": "def test_a(): assert 0"}).run()
    assert run.code == 1
    assert run.statuses["test_a.py"] in ("error", "crashed", "failed")


@pytest.mark.parametrize(("exit_code", "status"), [(0, "passed"), (1, "failed")])
def test_trust_exit_code(suite, exit_code, status):
    conftest = f"import pytest\ndef pytest_runtestloop(): pytest.exit('done', {exit_code})"
    suite.configure('[[override]]\nfiles = ["legacy/"]\ntrust-exit-code = true')
    run = suite.write({"legacy/conftest.py": conftest, "legacy/test_a.py": PASSING}).run()
    assert (run.code, run.statuses) == (exit_code, {"legacy/test_a.py": status})


def test_leaks_go_to_the_right_file_and_are_gone_before_the_next(suite, start):
    leaker = """
        import os, subprocess, events
        def test_leak():
            events.wait_for("innocent")
            subprocess.run("env -i setsid sleep 1000 & echo $! > pid", shell=True)
    """
    innocent = """
        import events
        def test_innocent():
            events.signal("innocent")
            events.wait_for("checked")
    """
    checker = """
        import os, events
        def test_gone():
            events.signal("checked")
            assert not os.path.exists(f"/proc/{open('pid').read().strip()}")
    """
    suite.write({"test_a.py": leaker, "test_b.py": innocent, "test_c.py": checker})
    run = suite.run(start, "-j2")
    assert run.code == 0
    leaks = {path: len(file["attempts"][0]["leaked"]) for path, file in run.files.items()}
    assert leaks == {"test_a.py": 1, "test_b.py": 0, "test_c.py": 0}


def test_resume_goes_by_node_id_not_by_position(suite):
    conftest = """
        import events
        def pytest_collection_modifyitems(items):
            if items and not events.first_time("collected"):
                items.reverse()
    """
    source = """
        import os, pytest, events
        @pytest.mark.parametrize("n", range(5))
        def test_it(n):
            events.note("ran", n)
            if n == 1: os.abort()
    """
    run = suite.write({"conftest.py": conftest, "test_a.py": source}).run()
    assert suite.lines("ran") == ["0", "1", "4", "3", "2"]
    assert list(run.outcomes.values()) == ["passed", "crashed", "passed", "passed", "passed"]


def test_a_test_that_is_not_collected_again_is_not_run(suite):
    source = """
        import os, pytest
        def test_crash(): os.abort()
        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_owed(pid): pass
    """
    run = suite.write({"test_a.py": source}).run("--junit-xml", "junit.xml")
    assert list(run.outcomes.values()) == ["crashed", "not-run"]
    assert "did not collect the same node ids" in run.out
    assert all("error" in tags for tags in suite.junit().values())


def test_restarts_are_bounded(suite):
    source = "import os, pytest\n@pytest.mark.parametrize('n', range(5))\ndef test(n): os.abort()"
    run = suite.configure("max-restarts = 2").write({"test_a.py": source}).run()
    assert list(run.outcomes.values()) == ["crashed"] * 3 + ["not-run"] * 2
    assert "max-restarts of 2" in run.out


def test_on_hang_runs_first_and_under_its_own_deadline(suite):
    suite.configure("""
        on-hang = ["sh", "-c", "kill -0 {pid} && echo alive-$((1+1)); sleep 1000"]
        command-timeout = 2
    """)
    source = f"{IMPORTS}{SHORT}\ndef test_a():\n    signal.setitimer(0, 0); {SLEEP}"
    run = suite.write({"test_a.py": source}).run("--grace=0.5")
    detail = run.tests["test_a"]["detail"]
    assert "alive-2" in detail and "did not end within 2s" in detail and "in test_a" in detail


@pytest.mark.parametrize(
    ("option", "other"), [("--file-timeout", "passed"), ("--run-timeout", "not-run")]
)
def test_file_and_run_deadlines(suite, option, other):
    source = f"""
        import time, pytest, events
        @pytest.fixture(scope="session")
        def rig():
            yield
            events.signal("powered off")
        def test_slow(rig): {SLEEP}
        def test_later(): pass
    """
    run = suite.write({"test_a.py": source, "test_b.py": PASSING}).run(option, "6", "--timeout=0")
    assert run.code == 1
    assert run.statuses == {"test_a.py": "timeout", "test_b.py": other}
    assert (run.outcomes["test_slow"], run.outcomes["test_later"]) == ("timeout", "not-run")
    assert option.lstrip("-") in run.tests["test_slow"]["message"]
    assert "in test_slow" in run.tests["test_slow"]["detail"] and suite.has("powered off")


def test_a_test_that_comes_back_too_late_lets_no_other_run_twice(suite):
    suite.configure('on-hang = ["sh", "-c", "touch hung; while kill -0 {pid}; do sleep 0.1; done"]')
    source = f"""
        import signal, pytest, events
        {SHORT}
        def test_late(): signal.setitimer(0, 0); events.wait_for("hung")
        def test_next(): events.note("ran", "next")
    """
    run = suite.write({"test_a.py": source}).run("--grace=0.5")
    assert run.outcomes == {"test_late": "timeout", "test_next": "passed"}
    assert suite.lines("ran") == ["next"]


def test_the_watchdog_works_without_pytest_timeout(suite):
    del suite.env["PYTEST_PLUGINS"]
    suite.write({"test_a.py": f"import time\ndef test_a(): {SLEEP}"})
    assert suite.run("--timeout", "0.5", "--grace=0.5").outcomes == {"test_a": "timeout"}


def test_func_only_leaves_fixtures_their_time(suite):
    source = """
        import time, pytest
        @pytest.fixture
        def simulator(): time.sleep(2)
        @pytest.mark.timeout(1, func_only=True)
        def test_a(simulator): pass
    """
    assert suite.write({"test_a.py": source}).run("--grace", "0.1").code == 0


def test_the_shown_command_keeps_the_node_ids_that_were_asked_for(suite):
    suite.write({"test_a.py": PASSING + FAILING})
    run = suite.run("test_a.py::test_bad", "test_a.py::test_ok")
    again = suite.shell(next(it for it in run.listed if "to debug" in it).partition("gdb: ")[2])
    assert again.code == 1 and "1 failed in" in again.out


def test_the_shown_command_reproduces_the_failure(suite):
    suite.configure('env = { MODE = "a b", HOME = "{tmp}" }\npytest-args = ["--slot", "{slot}"]')
    conftest = "def pytest_addoption(parser): parser.addoption('--slot')"
    source = """
        import os, pytest
        @pytest.mark.parametrize("x", ["it's [odd] $x"])
        def test_a(x, request):
            assert (os.environ["MODE"], request.config.option.slot) != ("a b", "0")
        def test_b(): assert False
    """
    run = suite.write({"conftest.py": conftest, "test_a.py": source}).run("-k", "test_a and odd")
    command = next(it for it in run.listed if "to debug" in it).partition("gdb: ")[2]
    again = suite.shell(command)
    assert again.code == 1 and "1 failed in" in again.out

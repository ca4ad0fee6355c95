"""Faults as Windows has them: the right blame, the other tests run, and nothing is left."""

import contextlib
import textwrap

import psutil
import pytest

from harness import PASSING, wait_until

IMPORTS = "import atexit, ctypes, faulthandler, os, subprocess, sys, threading, time\nimport events, pytest\n"
SLEEP = "time.sleep(1000)"
SHORT = "@pytest.mark.timeout(1)"
SLEEPER = "[sys.executable, '-c', 'import time; time.sleep(1000)']"
HOLDS_THE_GIL = "ctypes.PyDLL('kernel32').Sleep(10**9)"


def fault(status, outcome, body="pass", *, top="", decorator="", shown=(), options=()):
    source = (
        f"{IMPORTS}{top}\ndef test_before(): pass\n{decorator}\n"
        f"def test_culprit():\n{textwrap.indent(textwrap.dedent(body), '    ')}\ndef test_after(): pass\n"
    )
    return source, status, outcome, shown, options


FAULTS = {
    "access violation": fault(
        "crashed",
        "crashed",
        "print('last', 'words'); faulthandler._read_null()",
        shown=["killed by ACCESS_VIOLATION", "in test_culprit", "last words"],
    ),
    "stack overflow": fault(
        "crashed",
        "crashed",
        # At a real one, Wine 8 ends the thread alone, and raises nothing.
        "faulthandler._raise_exception(0xC00000FD, 1)",
        shown=["STACK_OVERFLOW", "in test_culprit"],
    ),
    "heap corruption": fault(
        "crashed",
        "crashed",
        "faulthandler._raise_exception(0xC0000374, 1)",
        shown=["HEAP_CORRUPTION"],
    ),
    "a status with no name": fault(
        "crashed",
        "crashed",
        "faulthandler._raise_exception(0xC0001234, 1)",
        shown=["status 0xC0001234"],
    ),
    "abort": fault("crashed", "crashed", "os.abort()", shown=["abort()", "in test_culprit"]),
    "exit 0": fault("crashed", "crashed", "os._exit(0)", shown=["exited with code 0"]),
    "exec": fault("crashed", "crashed", "os.execv(sys.executable, ['python', '-c', '0'])"),
    "an access violation that ctypes handles": fault(
        "failed", "failed", "ctypes.string_at(0)", shown=["OSError"]
    ),
    "sleep": fault(
        "timeout", "timeout", SLEEP, decorator=SHORT, shown=["after 1s", "test_culprit"]
    ),
    "holds the gil": fault(
        "timeout",
        "timeout",
        HOLDS_THE_GIL,
        decorator=SHORT,
        shown=["had to be killed", "in test_culprit"],
    ),
    "hang at import": fault("timeout", None, top=SLEEP, shown=["in <module>"]),
    "crash at import": fault(
        "crashed", None, top="faulthandler._read_null()", shown=["in <module>"]
    ),
    "error at import": fault("error", None, top="import absent", shown=["No module named"]),
    "thread blocks exit": fault(
        "timeout",
        "passed",
        "threading.Thread(target=time.sleep, args=(1000,)).start()",
        shown=["exit-timeout", "in run"],
    ),
    "crash at exit": fault(
        "crashed", "passed", "atexit.register(faulthandler._read_null)", shown=["VIOLATION at exit"]
    ),
    "destructor aborts": fault(
        "crashed",
        "passed",
        top="class Device:\n    def __del__(self, abort=os.abort): abort()\ndevice = Device()",
        shown=["abort()"],
    ),
    "detached grandchild": fault(
        "passed",
        "passed",
        f"""
        starter = "import subprocess, sys; subprocess.Popen(sys.argv[1:], creationflags=8)"
        subprocess.run([sys.executable, "-c", starter, *{SLEEPER}])
        """,
        shown=["left a process behind"],
    ),
    "a child cannot break away": fault(
        "passed",
        "passed",
        f"""
        with pytest.raises(PermissionError):
            subprocess.Popen({SLEEPER}, creationflags=subprocess.CREATE_BREAKAWAY_FROM_JOB)
        """,
    ),
    "eats memory": fault(
        "crashed",
        "crashed",
        "subprocess.run([sys.executable, '-c', 'x = b\"x\" * 2**29; import time; time.sleep(999)'])",
        options=["--memory-limit=400M"],
        shown=["over the memory-limit of 400M"],
    ),
    "prints any bytes": fault(
        "failed",
        "failed",
        r"os.write(1, bytes(range(256))); print('\u65e5'); raise ValueError('\udc80')",
    ),
    "keeps a file open": fault("passed", "passed", "global kept; kept = open('kept', 'w')"),
    "floods": fault("timeout", "timeout", "while True: print('x' * 10000)", decorator=SHORT),
}
CASES = [
    pytest.param(
        mode,
        *FAULTS[name],
        id=f"{name}, {mode}",
    )
    for name in FAULTS
    for mode in ("file", "slot")
]


@pytest.mark.parametrize(("mode", "source", "status", "outcome", "shown", "options"), CASES)
def test_fault(suite, mode, source, status, outcome, shown, options):
    suite.configure('[[override]]\nfiles = ["test_f*"]\nstartup-timeout = 15\nexit-timeout = 5\n')
    suite.write({"test_fault.py": source, "test_else.py": PASSING})
    run = suite.run(f"--isolate={mode}", "--grace=1", "--junit-xml=junit.xml", *options)

    assert run.code == (0 if status == "passed" else 1)
    assert run.statuses == {"test_fault.py": status, "test_else.py": "passed"}
    own = {"test_before": "passed", "test_culprit": outcome, "test_after": "passed"}
    assert run.outcomes == (own if outcome else {}) | {"test_ok": "passed"}
    assert [text for text in shown if text not in run.out] == []
    assert any({"error", "failure"} & {*tags} for tags in suite.junit().values()) == bool(run.code)


WAITS = f"""{IMPORTS}
@pytest.fixture
def device():
    yield
    events.signal("torn down")
def test_first(): pass
def test_waits(device):
    subprocess.Popen({SLEEPER})
    events.signal("waiting")
    {SLEEP}
"""
# In a console of its own, it starts the command, and presses the key once a test waits.
CTRL_C = """
    import ctypes, os, signal, subprocess, sys, events
    if not sys.argv[1:]:
        sys.exit(subprocess.call([sys.executable, __file__, "inside"], creationflags=subprocess.CREATE_NO_WINDOW))
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    signal.signal(signal.SIGINT, lambda *_: None)
    runner = subprocess.Popen([sys.executable, "-m", "testlanes", "--json=r.json"])
    events.wait_for("waiting")
    os.kill(0, signal.CTRL_C_EVENT)
    sys.exit(runner.wait())
"""
# Wine 8's console cannot send it. On Windows, the C runtime raises the signal in a thread.
CTRL_BREAK = """
    import signal, threading, events
    from testlanes.cli.main import main
    threading.Thread(target=lambda: (events.wait_for("waiting"), signal.raise_signal(signal.SIGBREAK))).start()
    main(["--json=r.json"])
"""


@pytest.mark.parametrize(
    ("keyboard", "code"),
    [(CTRL_C, 130), (CTRL_BREAK, 149)],
    ids=["Ctrl-C", "Ctrl-Break"],
)
def test_an_interrupt_tears_down_and_writes_the_reports(suite, keyboard, code):
    run = suite.write({"test_a.py": WAITS, "keyboard.py": keyboard}).python("keyboard.py")
    assert run.code == suite.json("r.json")["exit_code"] == code and suite.has("torn down")
    assert run.outcomes == {"test_first": "passed", "test_waits": "not-run"}
    wait_until(lambda: not suite.processes())


def test_nothing_outlives_a_killed_runner(suite):
    killer = """
        import subprocess, sys, events
        runner = subprocess.Popen([sys.executable, "-c", "import os, events; events.signal('pid', os.getpid()); from testlanes.cli.main import main; main()"])
        events.wait_for("waiting")
        import os
        os.kill(int(open("pid").read()), 9)
        events.signal("killed")
        events.wait_for("seen")
    """
    suite.write({"test_a.py": WAITS, "killer.py": killer})
    process = suite.start("killer.py", program="python")
    suite.wait_for("killed")

    def left():
        with contextlib.suppress(psutil.Error):
            return [it for it in suite.processes() if "-c" in it.cmdline()]
        return True

    wait_until(lambda: not left())
    suite.write({"seen": ""})
    assert suite.finish(process).code == 0 and not suite.has("torn down")


def test_the_run_timeout_takes_stacks_and_tears_down(suite):
    run = suite.write({"test_a.py": WAITS}).run("--run-timeout=15")
    assert run.outcomes["test_waits"] == "timeout" and "in test_waits" in run.out
    assert suite.has("torn down")

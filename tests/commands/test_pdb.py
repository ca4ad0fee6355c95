"""`--pdb`, on a pseudo-terminal."""

import fcntl
import os
import pty
import select
import termios

import pytest

from harness import PASSING, PATIENCE

pytestmark = pytest.mark.e2e


class Screen:
    def __init__(self, suite, *options):
        self.ours, self.theirs = pty.openpty()
        self.mode, self.text, self._unread = termios.tcgetattr(self.theirs), "", ""
        self.process = suite.start(
            "--pdb",
            *options,
            **dict.fromkeys(["stdin", "stdout", "stderr"], self.theirs),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            env={"TERM": "dumb", "NO_COLOR": "1"},
        )

    def wait_for(self, text):
        while text not in self._unread:
            assert select.select([self.ours], [], [], PATIENCE)[0], self.text
            data = os.read(self.ours, 4096).decode(errors="replace")
            self.text, self._unread = self.text + data, self._unread + data
        self._unread = self._unread.partition(text)[2]
        return self

    def type(self, keys):
        os.write(self.ours, keys.encode())
        return self

    def end(self):
        self.wait_for(", exit code")
        code = self.process.wait(PATIENCE)
        assert termios.tcgetattr(self.theirs) == self.mode
        os.close(self.ours), os.close(self.theirs)
        return code


def test_a_breakpoint_has_the_lease_and_no_deadline(suite):
    source = "import os, time, pytest\n@pytest.mark.timeout(0.01)\ndef test_it():\n  time.sleep(0.3); breakpoint()"
    suite.configure(
        "grace = 0.01\nfile-timeout = 0.01\njobs = 2\n[lanes.a]\nenv = { WHO = 'lane' }"
    )
    screen = Screen(
        suite.write({"test_a.py": source, "test_b.py": PASSING}), "--lane=a", "--devices=7"
    )
    screen.wait_for("(Pdb)").type("os.environ['WHO'] + os.environ['CUDA_VISIBLE_DEVICES']\n")
    screen.wait_for("'lane7'").wait_for("(Pdb)")
    # readline holds back a Ctrl-C that comes just after its prompt.
    while not select.select([screen.type("\x03").ours], [], [], 1)[0]:
        pass
    screen.wait_for("KeyboardInterrupt")
    assert screen.type("c\n").end() == 0 and "2 passed" in screen.text


@pytest.mark.parametrize("source", ["assert False", "breakpoint()"])
def test_quitting_ends_the_run_red(suite, source):
    suite.write({"test_a.py": f"def test_it(): {source}", "test_b.py": PASSING})
    screen = Screen(suite).wait_for("(Pdb)").type("q\n")
    assert screen.end() == 1 and "1 not-run" in screen.text


def test_a_crash_in_raw_mode_leaves_the_terminal_sane(suite):
    suite.write({"test_a.py": "import os, tty\ndef test_it(): breakpoint()\n" + PASSING})
    screen = Screen(suite).wait_for("(Pdb)").type("tty.setraw(0); os.abort()\n")
    assert screen.end() == 1 and "1 passed, 1 crashed" in screen.text


def test_ctrl_c_in_a_test_enters_the_debugger(suite):
    source = "import time, events\ndef test_it(): events.signal('in'); time.sleep(1000)"
    screen = Screen(suite.write({"test_a.py": source, "test_b.py": PASSING}))
    suite.wait_for("in")
    assert (
        screen.type("\x03").wait_for("(Pdb)").type("c\n").end() == 1 and "1 passed" in screen.text
    )


def test_without_a_terminal_it_is_refused(suite):
    run = suite.write({"test_a.py": PASSING}).run("--pdb")
    assert run.code == 2 and "needs a terminal" in run.err


@pytest.mark.parametrize("call", ["breakpoint()", "import pdb; pdb.set_trace()"])
def test_a_breakpoint_without_the_flag_fails_and_names_it(suite, call):
    run = suite.write({"test_a.py": f"def test_it(): {call}\n" + PASSING}).run()
    assert run.outcomes == {"test_it": "failed", "test_ok": "passed"}
    assert "--pdb" in run.tests["test_it"]["message"]

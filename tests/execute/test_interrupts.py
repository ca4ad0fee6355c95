"""What happens to the runner itself: signals, a closed output, a full disk, a dead template."""

import functools
import json
import os
import resource
import signal
import sys

import psutil
import pytest

from container import with_a_small_disk
from harness import COMMAND, PASSING, PATIENCE, wait_until

pytestmark = [pytest.mark.e2e, pytest.mark.real_command]

HANGS = """
    import os, subprocess, time, pytest, events
    @pytest.fixture
    def simulator():
        yield
        events.signal("torn down")
    def test_first(): pass
    def test_hangs(simulator):
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
        events.signal("running", os.getpid())
        time.sleep(1000)
    def test_later(): pass
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_run_with_complete_reports(suite, start, number):
    suite.write({"test_a.py": HANGS, "test_b.py": PASSING})
    # These tests may themselves be under nohup.
    heeding = functools.partial(signal.signal, number, signal.SIG_DFL)
    process = suite.start(start, "--junit-xml", "junit.xml", preexec_fn=heeding)
    suite.wait_for("running")
    process.send_signal(number)
    run = suite.finish(process)
    assert run.code == run.results["exit_code"] == 128 + number
    assert run.statuses == {"test_a.py": "not-run", "test_b.py": "not-run"}
    assert list(run.outcomes.values()) == ["passed", "not-run", "not-run"]
    assert "in test_hangs" in run.tests["test_hangs"]["detail"]
    assert suite.junit()["test_b"] == ["error"]
    assert suite.has("torn down")
    assert not suite.processes() and not os.listdir(suite.temp)


def test_a_second_signal_kills_at_once(suite):
    source = """
        import signal, time, events
        def test_stubborn():
            signal.signal(signal.SIGINT, lambda *_: events.signal("asked"))
            events.signal("running")
            time.sleep(1000)
    """
    process = suite.write({"test_a.py": source}).start("--grace", "1h")
    suite.wait_for("running")
    process.send_signal(signal.SIGINT)
    suite.wait_for("asked")
    process.send_signal(signal.SIGINT)
    assert suite.finish(process).code == 130
    assert not suite.processes()


def test_a_signal_while_listing(suite):
    conftest = "import time, events\nevents.signal('listing')\ntime.sleep(1000)"
    process = suite.write({"conftest.py": conftest, "test_a.py": PASSING}).start()
    suite.wait_for("listing")
    process.terminate()
    assert suite.finish(process).code == 143
    assert not suite.processes()


def test_a_killed_runner_leaves_nothing(suite, start):
    suite.write({"test_a.py": HANGS, "out.json": "an earlier run's report"})
    process = suite.start(start, "--json", "out.json")
    suite.wait_for("running")
    process.kill()
    wait_until(lambda: not suite.processes() and not os.listdir(suite.temp))
    assert not suite.has("out.json")
    report = suite.run("report")
    assert report.code == 1 and "killed before its end" in report.out


def test_a_runner_killed_during_a_preload_leaves_no_template(suite):
    preload = "import ctypes, events\nevents.signal('loading')\nctypes.PyDLL(None).sleep(1000)"
    process = suite.write({"stuck.py": preload, "test_a.py": PASSING}).start("--preload", "stuck")
    suite.wait_for("loading")
    process.kill()
    wait_until(lambda: not suite.processes())


@pytest.mark.parametrize("with_keeper", [False, True])
def test_a_dead_template_is_replaced(suite, with_keeper):
    waits = "import os, events\ndef test_a():\n  events.signal('pid', os.getpid())\n  events.wait_for('go')"
    process = suite.write({"test_a.py": waits, "test_b.py": PASSING}).start()
    keeper = psutil.Process(int(suite.wait_for("pid"))).parent()
    for victim in [keeper.parent(), *[keeper] * with_keeper]:
        victim.kill()
    suite.write({"go": ""} if not with_keeper else {})
    run = suite.finish(process)
    assert run.outcomes == {"test_a": "crashed" if with_keeper else "passed", "test_ok": "passed"}
    assert not suite.processes()


def test_a_closed_output_stops_the_run(suite):
    waits = "import events\ndef test_a(): events.wait_for('go')"
    process = suite.write({"test_a.py": waits, "test_b.py": HANGS}).start()
    process.stdout.readline()
    process.stdout.close()
    suite.write({"go": ""})
    assert process.wait() == 141
    assert process.stderr.read() == ""
    assert not suite.processes()


@pytest.mark.parametrize("command", ["", "list", "check", "--help"])
def test_a_full_output_is_exit_3_and_a_closed_one_is_discarded(suite, command):
    run = suite.write({"test_a.py": PASSING}).shell(f"run-tests {command} >/dev/full")
    assert run.code == 3 and "cannot write the output: No space left" in run.err
    assert suite.shell(f"run-tests {command} >&- 2>&-").code == 0


def test_a_deleted_current_folder(suite):
    run = suite.shell("mkdir gone; cd gone; rmdir ../gone; run-tests")
    assert run.code == 2 and "the current folder has been deleted" in run.err


def test_under_nohup_a_hang_up_is_ignored(suite):
    waits = "import events\ndef test_a(): events.signal('running'); events.wait_for('go')"
    process = suite.write({"test_a.py": waits}).start(command=["nohup", COMMAND])
    suite.wait_for("running")
    process.send_signal(signal.SIGHUP)
    suite.write({"go": ""})
    assert suite.finish(process).code == 0


def test_a_report_that_cannot_be_written_is_exit_3(suite):
    run = suite.write({"test_a.py": PASSING}).run("--junit-xml", "/dev/full")
    assert run.code == run.results["exit_code"] == 3
    assert "No space left on device" in run.out


def test_a_disk_that_fills_ends_red_and_cleanly(suite):
    source = "import pytest\n@pytest.mark.parametrize('n', range(500))\ndef test_it(n): pass"
    run = suite.write({"test_a.py": source}).run(
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    assert run.code == 3
    assert "cannot write" in run.out


FILLS = """
    import contextlib, os
    def test_before(): pass
    def test_fills():
        with contextlib.suppress(OSError), open(os.path.join({folder}, "big"), "wb", 0) as file:
            while True: file.write(bytes(4096))
    @__import__("pytest").mark.parametrize("n", range(100))
    def test_after(n): print("x" * 5000)
"""


def test_a_full_store_keeps_the_files_results_for_a_report_elsewhere(suite):
    suite.write({"test_a.py": FILLS.format(folder="'.run-tests'")})
    command = with_a_small_disk(suite.root / ".run-tests", "1M")
    run = suite.run("--junit-xml=junit.xml", "--", "-v", command=command)
    assert run.code == 3
    assert f"cannot write in {suite.root}/.run-tests/runs/" in run.out
    assert suite.junit()["test_before"] == suite.junit()["test_fills"] == []


def test_a_temp_folder_that_fills_is_exit_3(suite):
    suite.write({"test_a.py": FILLS.format(folder="os.environ['TMPDIR']")})
    run = suite.run(command=with_a_small_disk(suite.temp, "1M"))
    assert run.code == 3 and f"cannot write in {suite.temp}" in run.out
    assert run.outcomes["test_before"] == "passed"


def test_a_temp_folder_with_too_little_room_to_start_is_exit_3(suite):
    run = suite.write({"test_a.py": PASSING}).run(command=with_a_small_disk(suite.temp, "8K"))
    assert run.code == 3 and f"cannot write in {suite.temp}" in run.text


FLOODS = "def test_flood():\n    for _ in range(2000): print('x' * 100)"


@pytest.mark.parametrize("ending", ["signal", "run-timeout"])
def test_a_reader_that_stalls_keeps_no_run_from_going_on_or_from_ending(suite, ending):
    suite.write({"test_a.py": FLOODS, "test_b.py": HANGS})
    limit = ["--run-timeout=8"] * (ending == "run-timeout")
    process = suite.start("-s", "--grace=0.5", "--json=out.json", *limit)
    suite.wait_for("running")
    if ending == "signal":
        process.terminate()
    assert process.wait(PATIENCE) == (143 if ending == "signal" else 1)
    assert json.loads(suite.read("out.json"))["files"][0]["status"] == "passed"
    assert process.stderr.read() == ""


@pytest.mark.parametrize("blocks", [True, False])
def test_a_reader_that_comes_back_gets_all_the_output(suite, blocks):
    suite.write({"test_a.py": FLOODS})
    process = suite.start("-s", "--json=out.json", preexec_fn=lambda: os.set_blocking(1, blocks))
    suite.wait_for("out.json")
    run = suite.finish(process)
    # A line that is half written as the runner reads it is shown in two.
    assert run.out.replace("\n", "").count("x" * 100) == 2000
    assert run.code == 0 and "PASSED" in run.listed[-1]


def test_two_runs_in_one_checkout(suite):
    source = """
        import os, events
        def test_meet(tmp_path):
            (tmp_path / "mine").write_text(os.environ["ME"])
            events.signal(os.environ["ME"])
            events.wait_for("a"), events.wait_for("b")
            assert (tmp_path / "mine").read_text() == os.environ["ME"]
    """
    suite.write({"test_a.py": source})
    processes = [suite.start(env={"ME": name}) for name in "ab"]
    assert [suite.finish(process).code for process in processes] == [0, 0]
    assert len(list(suite.root.glob(".run-tests/runs/*/results.json"))) == 2


def test_an_unkillable_process_retires_its_device_and_fails_the_run(suite):
    # No test can wedge a driver, so here the runner's signals go nowhere.
    runner = """
        import psutil, testlanes.execute.watch.reaper as reaper
        from testlanes.cli.main import main
        reaper.KILL_WAIT = 0.5
        psutil.Process.kill = psutil.Process.terminate = lambda *_: None
        main()
    """
    leaks = "import subprocess\ndef test_a(): subprocess.Popen(['sleep', '1000'])"
    suite.write({"runner.py": runner, "test_a.py": leaks, "test_b.py": PASSING})
    run = suite.run("--devices", "3", "--grace", "0", command=[sys.executable, "runner.py"])
    assert (run.code, run.statuses) == (1, {"test_a.py": "error", "test_b.py": "not-run"})
    assert "could not be killed" in run.out and "device 3 was retired" in run.out

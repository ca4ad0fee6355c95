"""Runs that are killed and resumed, by the real command."""

import json
import shutil
import signal

import psutil
import pytest

from harness import PASSING, wait_until

pytestmark = pytest.mark.e2e

# Its last test waits to be killed for as long as `kills` has a file.
HEAD = """
import os, pathlib, subprocess, time
OUTSIDE = pathlib.Path(os.environ["TMPDIR"])
def run(name):
    with open(OUTSIDE / "ran", "a") as file: file.write(name + " ")
def wait_for_the_kill():
    for path in OUTSIDE.glob("kills/*"):
        path.unlink()
        (OUTSIDE / "waiting").touch()
        time.sleep(1000)
"""
FILES = {
    "test_a.py": HEAD + "import lib\ndef test_a(): run('a'); lib.used_by_a(); open('made.py', 'w')",
    "test_b.py": HEAD + "def test_b(): run('b'); subprocess.run(['touch', 'made.txt']); 1 / 0",
    "test_c.py": HEAD
    + "def test_once(): assert not list(OUTSIDE.glob('kills/*'))\n"
    + "def test_c(): run('c'); wait_for_the_kill()",
    "test_d.py": HEAD + "def test_d(): run('d')",
    "lib.py": "def used_by_a():\n    return 1\n",
    "data.txt": "1",
}
OUTCOMES = {
    "test_a": "passed",
    "test_b": "failed",
    "test_once": "failed",
    "test_c": "passed",
    "test_d": "passed",
}


def killed(suite, *arguments, how=signal.SIGKILL, all_of_it=False, once_seen="test_once"):
    (suite.temp / "kills").mkdir(exist_ok=True)
    (suite.temp / "kills/one").touch()
    process = suite.start(*arguments)
    wait_until((suite.temp / "waiting").exists)
    latest = max(suite.root.glob(".run-tests/runs/*"))
    wait_until(lambda: once_seen in (latest / "progress/records").read_text())
    wait_until((latest / "progress/fingerprint").exists)
    (suite.temp / "waiting").unlink()
    for child in psutil.Process(process.pid).children(recursive=True)[::-1] if all_of_it else ():
        child.send_signal(how)
    process.send_signal(how)
    suite.finish(process)
    wait_until(lambda: not (suite.processes() or list(suite.temp.glob("run-tests-*"))))


def ran(suite):
    names = (suite.temp / "ran").read_text().split()
    (suite.temp / "ran").unlink()
    return "".join(names)


def test_a_killed_run_is_reported_and_then_finished_elsewhere(suite):
    suite.use_installed_plugins().write(FILES)
    arguments = "--resume", "--junit-xml=junit.xml", "--keep-runs=1", "--", "--cov=lib", "-rf"
    killed(suite, *arguments)
    with open(suite.root / ".run-tests/latest/progress/records", "a") as records:
        records.write('["final", 2, {"warn')
    report = suite.run("report", f"--json={suite.temp}/partial.json")
    statuses = [
        it["status"] for it in json.loads((suite.temp / "partial.json").read_text())["files"]
    ]
    assert (report.code, statuses) == (1, ["passed", "failed", "failed", "not-run"])
    assert ran(suite) == "abc"

    suite.root = shutil.move(suite.root, suite.root.with_name("elsewhere"))
    (suite.root / "made.txt").unlink()
    run = suite.run(*arguments)
    assert (run.code, run.outcomes, ran(suite)) == (1, OUTCOMES, "dc")
    assert "carried over 2 files with 2 tests, and 1 failure" in run.out
    assert "last and alone" in run.out and "100%" in run.results["coverage"]
    assert len(suite.junit()) == 5 and run.results["plugin_summary"].count("FAILED") == 2
    assert "ZeroDivisionError" in suite.read(run.files["test_b.py"]["attempts"][0]["log"])
    assert suite.run(*arguments).outcomes["test_once"] == "passed"
    assert sorted(ran(suite)) == list("abcd")


def test_a_signal_to_the_whole_job_fails_no_test_and_shards_still_merge(suite):
    suite.write(FILES | {f"test_{name}2.py": PASSING for name in "abcd"})
    shard = "--shard=1/2", "--json=1.json"
    killed(suite, *shard, how=signal.SIGTERM, all_of_it=True)
    suite.run("--shard=2/2", f"--json={suite.temp}/2.json")
    killed(suite, *shard, "--resume")
    assert suite.run(*shard, "--resume").outcomes == OUTCOMES and ran(suite) == "abcdcc"
    merged = suite.run("report", "1.json", suite.temp / "2.json")
    assert "tests: 7 passed, 2 failed" in merged.out and "error:" not in merged.out


def test_a_pass_is_never_carried_over_to_other_code(suite):
    site = suite.temp / "site-packages"
    (site / "driver-1.0.dist-info").mkdir(parents=True)
    suite.env["PYTHONPATH"] = str(site)
    killed(suite.write(FILES))
    (site / "driver-1.0.dist-info").rename(site / "driver-1.1.dist-info")
    ran(suite.write({"lib.py": "def used_by_a(): 1 / 0", "data.txt": "2"}))
    run = suite.run("--resume", "--timeout=99")
    assert (run.outcomes["test_a"], run.outcomes["test_once"]) == ("failed", "passed")
    assert (
        "the setting timeout differs; the package driver-1.0 is gone; the package driver-1.1 is new; "
        "data.txt has changed; lib.py has changed\n"
    ) in run.out


def test_the_files_of_a_shared_process_owe_its_exit(suite):
    leaks = HEAD + "import atexit\ndef test_a(): atexit.register(os.abort)"
    waits = HEAD + "def test_b(): wait_for_the_kill()"
    killed(
        suite.write({"test_a.py": leaks, "test_b.py": waits}),
        "--isolate=slot",
        once_seen="started",
    )
    assert suite.run("--isolate=slot", "--resume").statuses["test_a.py"] == "crashed"


def test_a_file_that_always_kills_the_runner_cannot_keep_the_run_from_ending(suite):
    kills = """
        import os, psutil
        from events import wait_for
        def test_it():
            wait_for(".run-tests/latest/progress/fingerprint")
            psutil.Process().parents()[2].kill()
            wait_for("never")
    """
    suite.write({"test_a.py": kills, "test_b.py": PASSING})
    codes = []
    for _ in range(4):
        codes.append((run := suite.finish(suite.start("--resume"))).code)
    assert codes == [-9, -9, -9, 1]
    assert run.statuses == {"test_a.py": "crashed", "test_b.py": "passed"}


def test_a_run_that_its_own_timeout_has_ended_is_resumed_with_its_rounds(suite):
    waits = HEAD + "def test_b(): run('b'); wait_for_the_kill()"
    suite.write({"test_a.py": PASSING, "test_b.py": waits, suite.temp / "kills/one": ""})
    assert suite.run("--repeat=2", "--run-timeout=3").code == 1
    run = suite.run("--repeat=2", "--resume")
    assert run.code == 0 and [it["repeats"]["runs"] for it in run.tests.values()] == [2, 2]

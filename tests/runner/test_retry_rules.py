"""`retry-on`, `retry-match` and `retry-delay`."""

import pytest

from harness import PASSING

pytestmark = pytest.mark.e2e

HEAD = "import os, time, pytest\nfrom events import first_time\nONCE = first_time(__name__)\n"
# Each goes wrong in its first process alone.
FILES = {
    "startup": "ONCE and os.abort()\ndef test_it(): pass",
    "crash": "def test_it(): ONCE and os._exit(3)",
    "timeout": "@pytest.mark.timeout(0.1 * ONCE, func_only=True)\ndef test_it(): time.sleep(1000 * ONCE)",
    "sticky": "def test_it(): assert not ONCE, 'CUDA error: an illegal memory access was encountered'",
    "failure": "def test_it(): print('Connection', 'reset'); assert not ONCE",
    "failure_at_import": "assert not ONCE\ndef test_it(): pass",
    "crash_at_exit": "import atexit\ndef test_it(): ONCE and atexit.register(os.abort)",
}


def retried(suite, *options):
    suite.write({f"test_{name}.py": HEAD + source for name, source in FILES.items()})
    run = suite.run("--retries=1", "-j2", *options)
    flaky = {path[5:-3] for path, status in run.statuses.items() if status == "flaky"}
    with_a_retry = {path[5:-3] for path, file in run.files.items() if file["attempts"][1:]}
    assert flaky == with_a_retry and run.code == (flaky != FILES.keys())
    return flaky


@pytest.mark.parametrize("kind", ["startup", "crash", "timeout", "sticky", "failure"])
def test_only_the_kind_that_is_named_is_retried(suite, kind):
    assert retried(suite, "--retry-on", kind) == {name for name in FILES if name.startswith(kind)}


def test_a_pattern_alone_retries_only_what_matches_in_text_or_output(suite):
    assert retried(suite, "--retry-match", "Connection reset|code 3") == {"failure", "crash"}


def test_a_pattern_is_not_searched_for_in_the_tests_source(suite):
    source = "def test_it():\n assert True, 'accuracy too low'\n assert not ONCE"
    run = suite.write({"test_a.py": HEAD + source}).run("--retries=1", "--retry-match=accuracy")
    assert run.outcomes == {"test_it": "failed"}


def test_a_pattern_adds_to_the_kinds(suite):
    options = "--retry-on=startup,sticky", "--retry-match=Connection reset"
    assert retried(suite, *options) == {"startup", "sticky", "failure"}


def test_a_retry_of_the_file_does_not_redeem_a_failure_that_is_not_to_be_retried(suite):
    source = HEAD + "def test_bad(): assert not ONCE\n" + FILES["crash_at_exit"]
    run = suite.write({"test_a.py": source}).run("--retries=2", "--retry-on=crash")
    assert (run.code, run.outcomes) == (1, {"test_bad": "failed", "test_it": "passed"})


def test_a_timeout_in_the_retry_of_a_bad_start_ends_the_retries(suite):
    source = HEAD + "ONCE and os.abort()\ndef test_it(): time.sleep(1000)"
    suite.write({"test_a.py": source})
    run = suite.run("--retries=3", "--retry-on=startup", "--file-timeout=3")
    assert run.code == 1 and len(run.files["test_a.py"]["attempts"]) == 2


def test_a_bad_start_of_a_file_with_no_selected_test_is_redeemed(suite):
    suite.write({"test_a.py": HEAD + FILES["startup"], "test_b.py": PASSING})
    assert suite.run("--retries=1", "--retry-on=startup", "-k", "ok").code == 0


def test_exitfirst_stops_at_a_failure_that_will_not_be_retried(suite):
    suite.write({"test_a.py": "def test_bad(): assert False\n" + PASSING})
    run = suite.run("-x", "--retries=1", "--retry-on=startup")
    assert run.outcomes == {"test_bad": "failed", "test_ok": "not-run"}


@pytest.mark.parametrize("options", [[], ["--devices=1", "--device-mask=00X"]])
def test_a_round_of_retries_waits_once_and_lets_other_files_run(suite, options):
    tests = "@pytest.mark.parametrize('n', range(3))\n@pytest.mark.parametrize('device', ['cuda:1'])\ndef test_it(n, device): assert {}"
    suite.write({"test_a.py": HEAD + tests.format("not ONCE"), "test_b.py": HEAD + tests.format(1)})
    run = suite.run("--retries=1", "--retry-delay=2", *options)
    (first, retry, *_), (other,) = (file["attempts"] for file in run.files.values())
    assert run.code == 0 and retry["started"] >= first["started"] + first["duration"] + 2
    # Under a spread mask the file's node ids name its device, so it keeps that.
    assert (other["started"] < retry["started"]) == (not options)


def test_a_stop_ends_the_pause(suite):
    suite.write({"test_a.py": HEAD + FILES["failure"]})
    run = suite.run("--retries=1", "--retry-delay=1h", "--run-timeout=3")
    assert (run.code, run.outcomes) == (1, {"test_it": "failed"})


def test_wrong_and_idle_settings_are_named(suite):
    suite.write({"test_a.py": PASSING})
    assert "'start' is none of startup, crash" in suite.run("--retry-on=start").err
    assert "do nothing while retries is 0" in suite.run("--retry-on=crash").out

"""Retries, isolation by test, stopping early, and what earlier runs teach."""

import pytest

from harness import FAILING, PASSING

pytestmark = pytest.mark.e2e

POISONER = """
    import pytest
    @pytest.fixture(scope="module", autouse=True)
    def shared(): yield
    state = []
    def test_poisons():
        state.append(1)
        assert False
    def test_victim(): assert not state
    def test_other_victim(): assert not state
"""


def test_a_failure_that_poisoned_its_neighbours_leaves_one_red_test(suite):
    run = suite.write({"test_a.py": POISONER}).run("--retries", "2", "--junit-xml", "junit.xml")
    assert list(run.outcomes.values()) == ["failed", "flaky", "flaky"]
    assert len(run.tests["test_poisons"]["earlier"]) == 2
    assert "test_a.py::test_victim: failed (assert not [1]), then passed" in run.out
    assert suite.junit()["test_victim"] == ["flakyFailure"]
    assert suite.junit()["test_poisons"] == ["failure", "rerunFailure", "rerunFailure"]


@pytest.mark.parametrize(("options", "code"), [((), 0), (("--fail-on-flaky",), 1)])
@pytest.mark.parametrize(
    "source",
    [
        "def test_a():\n  if events.first_time('x'): os.abort()",
        "if events.first_time('x'): os.abort()\ndef test_a(): pass",
    ],
    ids=["in a test", "at import"],
)
def test_a_fault_that_goes_away_is_flaky(suite, source, options, code):
    run = suite.write({"test_a.py": f"import os, events\n{source}"}).run("--retries=1", *options)
    assert (run.code, run.statuses) == (code, {"test_a.py": "flaky"})
    assert [it["signal"] for it in run.files["test_a.py"]["attempts"]] == ["SIGABRT", None]


@pytest.mark.parametrize(
    "source",
    [
        "def test_a():\n  if first: os.abort()\n  pytest.skip('gone')",
        "if first:\n  def test_a(): os.abort()",
        "if first: os.abort()",
        "if first: os.abort()\npytest.skip('gone', allow_module_level=True)",
        "def test_a():\n  if first: os.abort()\n  atexit.register(os.abort)",
    ],
)
def test_a_retry_never_hides_a_fault_by_running_nothing(suite, source):
    head = "import atexit, os, pytest, events\nfirst = events.first_time('x')\n"
    run = suite.write({"test_a.py": head + source}).run("--retries=1")
    assert (run.code, run.statuses) == (1, {"test_a.py": "crashed"})


@pytest.mark.parametrize(
    ("teardown", "outcome"),
    [
        ("raise ValueError", "error"),
        ("os.abort()", "crashed"),
        ("assert not events.first_time('x')", "flaky"),
    ],
)
def test_a_shared_fixtures_teardown_is_retried_with_the_tests_that_used_it(
    suite, teardown, outcome
):
    source = f"""
        import os, pytest, events
        @pytest.fixture(scope="module")
        def simulator():
            yield
            {teardown}
        def test_user(simulator): pass
        def test_last(): pass
    """
    run = suite.write({"test_a.py": source}).run("--retries=2")
    assert run.outcomes == {"test_user": "passed", "test_last": outcome}
    assert run.code == (outcome != "flaky")


def test_isolate_test(suite, start):
    run = suite.write({"test_a.py": POISONER}).run("--isolate", "test", start)
    assert list(run.outcomes.values()) == ["failed", "passed", "passed"]
    assert len(run.files["test_a.py"]["attempts"]) == 3


@pytest.mark.parametrize(
    ("options", "failures"),
    [(["-x"], 1), (["--maxfail", "3"], 3), (["--", "-x"], 1), (["--isolate=test", "-x"], 1)],
)
def test_maxfail_counts_over_the_whole_run(suite, options, failures):
    suite.write(
        {f"test_{n}.py": f"def test_{n}a(): assert 0\ndef test_{n}b(): assert 0" for n in "abc"}
    )
    run = suite.run(*options)
    assert run.code == 1
    assert list(run.outcomes.values()) == ["failed"] * failures + ["not-run"]
    assert run.statuses["test_c.py"] == "not-run"
    assert "error" not in run.statuses.values()


def test_exitfirst_stops_a_file_that_is_running_elsewhere(suite):
    other = """
        import os, events
        def test_running():
            events.signal("running")
            events.wait_for(os.path.join(os.environ["RUN_TESTS_PROCESS"], "stop"))
        def test_later(): pass
    """
    fails = "import events\ndef test_bad():\n  events.wait_for('running')\n  assert 0"
    run = suite.write({"test_a.py": fails, "test_b.py": other}).run("-x", "-j2")
    assert list(run.outcomes.values()) == ["failed", "passed", "not-run"]
    assert run.statuses["test_b.py"] == "not-run"


def test_last_failed_takes_failures_crashes_and_what_did_not_run(suite):
    head = "import os, events\nbroken = not (events.HERE / 'fixed').exists()\n"
    suite.write(
        {
            "test_a.py": PASSING,
            "test_b.py": f"{head}def test_fine(): pass\ndef test_crash(): broken and os.abort()",
            "test_c.py": f"{head}assert not broken\ndef test_import(): pass",
            "test_d.py": "def test_unrun(): pass",
        }
    )
    first = suite.run("--maxfail=2")
    assert first.statuses["test_d.py"] == "not-run"
    suite.write({"fixed": ""})
    again = suite.run("--lf")
    assert again.outcomes == dict.fromkeys(["test_crash", "test_import", "test_unrun"], "passed")
    everything = suite.run("--lf")
    assert len(everything.outcomes) == 5 and "so all of it runs" in everything.out


def test_the_rerun_command_reruns_the_failures(suite):
    suite.write({"test_a.py": PASSING + FAILING, "test_b.py": "def test_b(): pass"})
    command = next(it for it in suite.run("-m", "not slow").listed if it.startswith("rerun: "))
    assert suite.shell(command.removeprefix("rerun: ")).outcomes == {"test_bad": "failed"}


def test_history_orders_failed_first_then_longest(suite):
    suite.write(
        {
            f"test_{n}.py": f"import events\ndef test_it(): events.note('order', '{n}')"
            for n in "abc"
        }
    )
    history = """{"format": 1, "files": {"test_a.py": {"": {"duration": 1}},
        "test_b.py": {"": {"duration": 9}}, "test_c.py": {"": {"duration": 0, "red_tests": ["x"]}}}}"""
    suite.write({".run-tests/history.json": history}).run()
    assert suite.lines("order") == ["c", "b", "a"]


@pytest.mark.parametrize("damage", [b"{", b"\xff\x00", b'{"files": 3}'])
def test_a_damaged_history_is_ignored_with_a_note(suite, damage):
    run = suite.write({"test_a.py": PASSING, ".run-tests/history.json": damage}).run("--lf")
    assert run.code == 0 and "is damaged" in run.out

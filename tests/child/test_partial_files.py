"""A process that runs part of a file looks to plugins like pytest given those node ids."""

import pytest

pytestmark = pytest.mark.e2e

SNAPSHOTS = """
    import os, pytest, events
    def test_a(snapshot): assert "a" == snapshot
    def test_ab(snapshot):
        if os.environ.get("FAULT") and events.first_time("faulted"):
            exec(os.environ["FAULT"])
        assert "ab" == snapshot
    @pytest.mark.parametrize("n", [1, 10])
    def test_n(snapshot, n): assert n == snapshot
"""
FILE = "__snapshots__/test_a.ambr"
both_ways = pytest.mark.parametrize(
    "update", [[], ["--", "--snapshot-update"]], ids=["check", "update"]
)


@pytest.fixture
def recorded(suite):
    suite.use_installed_plugins("syrupy").write({"test_a.py": SNAPSHOTS, "test_b.py": SNAPSHOTS})
    assert suite.pytest("--snapshot-update").code == 0
    return suite


@both_ways
@pytest.mark.parametrize(
    ("options", "fault", "code"),
    [
        (["--isolate=test"], "", 0),
        (["--isolate=test", "-k", "test_"], "", 0),
        (["--retries=1"], "os.abort()", 0),
        ([], "os.abort()", 1),
    ],
    ids=["isolate", "isolate and -k", "retry", "resume"],
)
def test_no_snapshot_is_lost_or_called_unused(recorded, options, fault, code, update):
    before = recorded.read(FILE)
    run = recorded.run(*options, *update, env={"FAULT": fault})
    assert run.code == code and not any(file["fault"] for file in run.files.values())
    assert recorded.read(FILE) == recorded.read(FILE.replace("_a.", "_b.")) == before


@both_ways
def test_last_failed_loses_none(recorded, update):
    before = recorded.read(FILE)
    assert recorded.run(env={"FAULT": "1/0"}).code == 1
    run = recorded.run("--lf", *update)
    assert (run.code, run.outcomes) == (0, {"test_ab": "passed"}) and recorded.read(FILE) == before


def test_collecting_alone_loses_none(recorded):
    before = recorded.read(FILE)
    assert recorded.run("check", "--collect", "--", "--snapshot-update").code == 0
    assert recorded.run("list", "--", "--snapshot-update").code == 0
    assert recorded.read(FILE) == before


@both_ways
@pytest.mark.parametrize(
    "options", [["--isolate=slot"], ["--split"], ["--split", "--isolate=slot"]]
)
def test_processes_that_share_out_the_tests_lose_none(recorded, options, update):
    before = recorded.read(FILE)
    slow = "import time, pytest\n@pytest.fixture(autouse=True)\ndef slow(): time.sleep(0.5)"
    run = recorded.write({"conftest.py": slow}).run("-j4", *options, *update)
    assert (
        run.code == 0 and recorded.read(FILE) == recorded.read(FILE.replace("_a.", "_b.")) == before
    )


def test_a_file_that_is_cut_short_loses_none(recorded):
    before = recorded.read(FILE)
    assert recorded.run("-x", "--", "--snapshot-update", env={"FAULT": "1/0"}).code == 1
    assert recorded.read(FILE) == before


def test_a_crash_that_a_retry_redeems_loses_no_new_snapshot(recorded):
    before = recorded.read(FILE)
    (recorded.root / FILE).unlink()
    run = recorded.run("--retries=1", "--", "--snapshot-update", env={"FAULT": "os.abort()"})
    assert run.code == 0 and recorded.read(FILE) == before


@pytest.mark.parametrize("options", [[], ["--retries=1"], ["--isolate=test"]])
def test_a_process_for_some_of_the_named_tests_still_finds_the_others(suite, options):
    source = """
        import os, pytest
        def test_dies(): os.abort()
        def test_unnamed(): pass
        @pytest.mark.parametrize("n", [1, 2])
        def test_cases(n): assert n == 1
        class TestGroup:
            def test_one(self): pass
        class TestOther:
            def test_two(self): assert False
    """
    names = ["test_dies", "test_cases[2]", "TestGroup", "TestOther::test_two"]
    run = suite.write({"test_a.py": source}).run(*options, *(f"test_a.py::{it}" for it in names))
    assert run.code == 1
    assert sorted(run.outcomes.values()) == ["crashed", "failed", "failed", "passed"]

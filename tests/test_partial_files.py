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

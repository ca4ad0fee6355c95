"""What a test process has of xdist's worker: an identity, its groups, and its temp folders."""

from pathlib import Path

import pytest

from harness import PASSING

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize("has_xdist", [False, True])
def test_live_processes_have_different_identities(suite, start, has_xdist):
    source = """
        import os, events
        AT_IMPORT = os.environ["PYTEST_XDIST_WORKER"]
        def test_it(worker_id, testrun_uid, tmp_path_factory):
            assert worker_id == AT_IMPORT and os.environ["PYTEST_XDIST_WORKER_COUNT"] == "2"
            events.signal(worker_id, (testrun_uid, tmp_path_factory.getbasetemp().parent))
            events.wait_for("gw0"), events.wait_for("gw1")
    """
    if has_xdist:
        suite.use_installed_plugins()
    assert suite.write({"test_a.py": source, "test_b.py": source}).run("-j2", start).code == 0
    assert suite.read("gw0") == suite.read("gw1")


def test_with_one_job_a_process_is_no_worker(suite):
    source = """
        import os
        def test_it(request, worker_id):
            assert worker_id == "master" and not hasattr(request.config, "workerinput")
            assert "PYTEST_XDIST_WORKER" not in os.environ
    """
    assert suite.write({"test_a.py": source}).run("--", "-ra").code == 0


@pytest.mark.parametrize("preload", ["engine", "auto"])
@pytest.mark.parametrize(
    "reading", ["os.environ.get(NAME)", "dict(os.environ).get(NAME)"], ids=["reads", "copies"]
)
def test_a_preload_that_reads_the_identity_gets_a_template_for_each_slot(suite, reading, preload):
    source = """
        import engine, events
        def test_it(worker_id):
            assert engine.WHO == worker_id
            events.signal(worker_id), events.wait_for("gw0"), events.wait_for("gw1")
    """
    engine = f"import os, sys\nNAME = 'PYTEST_XDIST_WORKER'\nWHO = {reading}\n"
    suite.write({"engine.py": engine} | {f"test_{name}.py": source for name in "abcd"})
    run = suite.run("-j2", f"--preload={preload}")
    assert (run.code, run.launchers) == (0, {"fork"})
    assert run.debug_log.count("preloads engine") == 3


IN_A_GROUP = """
    import os, pytest, events
    {}
    def test_it():
        events.note("log", f"start {{os.getpid()}}")
        events.wait_for("the other files are done")
        events.note("log", f"end {{os.getpid()}}")
"""
MARKS_BY_NAME = """
    import pytest
    def pytest_collection_modifyitems(items):
        for item in items:
            if "grouped" in item.nodeid: item.add_marker(pytest.mark.xdist_group(name="db"))
"""


@pytest.mark.parametrize("isolate", ["file", "slot"])
@pytest.mark.parametrize("marker", ['@pytest.mark.xdist_group("db")', ""], ids=["text", "hook"])
def test_a_group_never_runs_twice_at_once(suite, marker, isolate):
    # Were a second grouped file to start, it would be in the log before this one had a slot.
    last = "import events\ndef test_it(): events.signal('the other files are done')"
    suite.write({f"test_grouped_{name}.py": IN_A_GROUP.format(marker) for name in "abc"})
    suite.write({"test_z.py": last, "conftest.py": "" if marker else MARKS_BY_NAME})
    assert suite.run("-j2", f"--isolate={isolate}").code == 0
    words, pids = zip(*(line.split() for line in suite.lines("log")), strict=True)
    assert words == ("start", "end") * 3
    assert len(set(pids)) == (1 if isolate == "slot" else 3)


LEAVES_A_FILE = """
    import events
    def test_it(tmp_path):
        (tmp_path / "evidence").touch()
        events.note("{name}", tmp_path / "evidence")
        {end}
"""


@pytest.mark.parametrize(
    ("ini", "kept"),
    [
        ("", ["passes", "fails", "crashes"]),
        ("tmp_path_retention_policy = failed", ["fails", "crashes"]),
        ("tmp_path_retention_policy = none", []),
        ("tmp_path_retention_count = 0", []),
    ],
)
def test_tmp_paths_are_kept_by_pytests_policy(suite, ini, kept):
    ends = {"passes": "pass", "fails": "1 / 0", "crashes": "events.os.abort()"}
    for name, end in ends.items():
        suite.write({f"test_{name}.py": LEAVES_A_FILE.format(name=name, end=end)})
    suite.configure(pytest=ini).run("-j2")
    assert [name for name in ends if Path(suite.lines(name)[0]).exists()] == kept


def test_only_the_last_runs_tmp_paths_are_kept(suite):
    suite.configure(pytest="tmp_path_retention_count = 2")
    suite.write({"test_a.py": LEAVES_A_FILE.format(name="paths", end="pass"), "test_b.py": PASSING})
    for only in ("test_a.py", "test_a.py", "test_a.py", "test_b.py"):
        suite.run(only)
    assert [Path(path).exists() for path in suite.lines("paths")] == [False, True, True]
    assert len(list(suite.temp.iterdir())) == 2

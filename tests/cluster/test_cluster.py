"""A real Dask scheduler and real workers, on loopback."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from clusters import Cluster
from harness import FAILING, PASSING, needs, wait_until
from testlanes.cluster import snapshot
from testlanes.cluster.link import version_differences
from testlanes.model.errors import UsageError

pytestmark = pytest.mark.cluster

WAITS = """
    import os, subprocess, time, events
    def test_before(): pass
    def test_waits():
        if events.first_time("started"):
            subprocess.Popen(["sleep", "1000"], start_new_session=True)
            events.signal("running", f"{os.environ['WORKER']} {os.getpid()}")
            time.sleep(1000)
"""


@pytest.fixture
def cluster(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("cluster"))
    yield started
    started.home.close()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("pair"))
    started.add_worker("small", threads=2, RUN_TESTS_DEVICES="0")
    yield started.add_worker("large", threads=2, RUN_TESTS_DEVICES="4,5")
    started.home.close()


def on(cluster, suite):
    """The options for a run there, whose tests signal through the suite's own folder."""
    suite.write(
        {
            "events.py": suite.read("events.py").replace(
                'os.environ["SUITE_ROOT"]', repr(str(suite.root))
            )
        }
    )
    return "--cluster", cluster.address


def workers_of(run):
    return {path: [it["worker"] for it in file["attempts"]] for path, file in run.files.items()}


@pytest.mark.parametrize("source", ["auto", "snapshot"])
def test_the_same_results_as_a_local_run(suite, pair, source):
    crash = "import os\ndef test_crash(): print('last words'); os.abort()\n"
    where = "import os, events\ndef test_where(): events.signal('cwd', os.getcwd())"
    suite.write(
        {"a/test_a.py": crash + PASSING + FAILING, "test_b.py": where, "test_c.py": "import absent"}
    )
    options = on(pair, suite)
    local = suite.run()
    run = suite.run(*options, "--cluster-source", source)
    assert (run.code, run.statuses, run.outcomes) == (1, local.statuses, local.outcomes)
    assert {name for names in workers_of(run).values() for name in names} <= {"small", "large"}
    assert "last words" in Path(run.files["a/test_a.py"]["attempts"][0]["log"]).read_text()
    assert run.out.count("--- failed a/test_a.py::test_bad") == 1
    assert (suite.read("cwd") == str(suite.root)) == (source == "auto")
    assert not pair.test_processes() and not list(pair.home.temp.glob("run-tests-*"))


def test_only_configured_variables_travel(suite, pair):
    source = "import os\ndef test_it(): assert os.environ['SENT'] and 'SECRET' not in os.environ"
    suite.configure('env = { SENT = "1" }').write({"test_a.py": source})
    assert suite.run(*on(pair, suite), env={"SECRET": "1"}).code == 0


def test_each_worker_has_its_own_pool_and_an_unmet_need_is_an_error(suite, pair):
    source = "import os, pytest\n@pytest.mark.device_count({})\ndef test_{}(): assert os.environ['CUDA_VISIBLE_DEVICES'] == '4,5'"
    suite.write(
        {"test_a.py": source.format("1 + 1", "two"), "test_b.py": source.format(3, "three")}
    )
    run = suite.run(*on(pair, suite))
    assert run.outcomes == {"test_two": "passed", "test_three": "error"}
    assert workers_of(run)["test_a.py"] == ["large"]


def test_exclusive_holds_across_the_workers_of_one_machine(suite, pair):
    suite.configure("exclusive = true")
    source = """
        import fcntl, os, time, events
        def test_alone():
            fcntl.flock(os.open(events.HERE / "alone", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.3)
    """
    assert suite.write({f"test_{n}.py": source for n in range(4)}).run(*on(pair, suite)).code == 0


def test_coverage_comes_back_from_a_snapshot(suite, pair):
    suite.configure('env = { PYTEST_PLUGINS = "pytest_timeout,pytest_cov.plugin" }')
    suite.write({"lib.py": "def a():\n  return 1\ndef b():\n  return 2\ndef c():\n  return 3"})
    suite.write({f"test_{n}.py": f"import lib\ndef test_it(): lib.{n}()" for n in "ab"})
    run = suite.run(
        *on(pair, suite), "--cluster-source=snapshot", "--", "--cov=lib", "--cov-report=json"
    )
    files = json.loads(suite.read("coverage.json"))["files"]
    assert run.code == 0 and {name: it["missing_lines"] for name, it in files.items()} == {
        "lib.py": [6]
    }


def test_ctrl_c_stops_remote_processes(suite, pair):
    process = suite.write({"test_a.py": WAITS}).start(*on(pair, suite))
    suite.wait_for("running")
    process.send_signal(signal.SIGINT)
    run = suite.finish(process)
    assert (run.code, run.outcomes) == (130, {"test_before": "passed", "test_waits": "not-run"})
    assert not pair.test_processes()


def test_a_killed_coordinator_leaves_no_remote_process(suite, pair):
    process = suite.write({"test_a.py": WAITS}).start(*on(pair, suite), "--cluster-timeout=5")
    suite.wait_for("running")
    process.kill()
    wait_until(lambda: not pair.test_processes())


def test_a_lost_workers_file_runs_again_on_one_that_joins_and_counts_once(suite, cluster):
    cluster.add_worker("doomed")
    process = suite.write({"test_a.py": WAITS}).start(*on(cluster, suite))
    suite.wait_for("running")
    cluster.workers["doomed"].kill()
    wait_until(lambda: not cluster.test_processes())
    cluster.add_worker("late")
    run = suite.finish(process)
    assert (run.code, workers_of(run)) == (0, {"test_a.py": ["late"]})
    assert "worker doomed was lost" in run.out and "tests: 2 passed" in run.out


def test_a_file_that_kills_its_workers_is_given_up(suite, cluster):
    for name in "abcd":
        cluster.add_worker(name)
    kills = "import os, psutil, time\ndef test_it(): psutil.Process().parents()[2].kill(); time.sleep(1000)"
    run = suite.write({"test_a.py": kills}).run(*on(cluster, suite))
    assert run.statuses == {"test_a.py": "crashed"} and "3 workers were lost" in run.out
    assert sum(worker.poll() is None for worker in cluster.workers.values()) == 1


def test_a_lost_scheduler_ends_the_run_red(suite, cluster):
    cluster.add_worker("only")
    process = suite.write({"test_a.py": WAITS, "test_b.py": PASSING}).start(
        *on(cluster, suite), "--cluster-timeout=5"
    )
    suite.wait_for("running")
    cluster.scheduler.kill()
    run = suite.finish(process)
    assert (run.code, set(run.statuses.values())) == (1, {"not-run"})
    assert "lost the scheduler" in run.out
    wait_until(lambda: not cluster.test_processes())


def test_no_workers_and_no_scheduler(suite, cluster):
    run = suite.write({"test_a.py": PASSING}).run(*on(cluster, suite), "--cluster-timeout=3")
    assert (run.code, run.statuses) == (
        1,
        {"test_a.py": "not-run"},
    ) and "no usable worker" in run.out
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        run = suite.run(
            "--cluster", f"tcp://127.0.0.1:{unused.getsockname()[1]}", "--cluster-timeout=1"
        )
    assert (run.code, run.statuses) == (1, {"test_a.py": "not-run"}) and "cannot reach" in run.out


def test_versions_are_compared_first(suite, cluster):
    cluster.home.write({"old/pytest-7.0.dist-info/METADATA": "Name: pytest\nVersion: 7.0"})
    cluster.add_worker("old", PYTHONPATH=str(cluster.home.root / "old"))
    run = suite.write({"test_a.py": PASSING}).run(*on(cluster, suite))
    assert run.code == 2 and "here and 7.0 there" in run.out
    assert not version_differences({"Python": ("3.11.7", "3.11.9")})
    assert version_differences({"Python": ("3.11.7", "3.12.7")})


@needs("openssl")
def test_tls_through_dasks_own_settings(suite, tmp_path):
    pem = tmp_path / "both.pem"
    request = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-days",
        "1",
        "-subj",
        "/CN=localhost",
    ]
    subprocess.run(
        ["openssl", *request, "-keyout", pem, "-out", pem], check=True, capture_output=True
    )
    keys = ["CA_FILE", "SCHEDULER__CERT", "WORKER__CERT", "CLIENT__CERT"]
    env = {f"DASK_DISTRIBUTED__COMM__TLS__{key}": str(pem) for key in keys}
    secure = Cluster(tmp_path / "cluster", "--protocol", "tls", env=env)
    try:
        secure.add_worker("one", "--protocol", "tls")
        assert secure.address.startswith("tls://")
        assert suite.write({"test_a.py": PASSING}).run(*on(secure, suite), env=env).code == 0
    finally:
        secure.home.close()


def test_dask_is_needed_only_for_a_cluster(suite):
    runner = "import sys\nsys.modules['distributed'] = sys.modules['dask'] = None\nfrom testlanes.cli.main import main\nmain()"
    suite.write({"runner.py": runner, "test_a.py": PASSING})
    assert suite.run(command=[sys.executable, "runner.py"]).code == 0
    run = suite.run("--cluster", "tcp://127.0.0.1:1", command=[sys.executable, "runner.py"])
    assert run.code == 2 and "[cluster]" in run.err


@needs("git")
def test_a_snapshot_leaves_out_what_git_ignores_and_has_a_limit(suite, tmp_path, monkeypatch):
    suite.write(
        {
            ".gitignore": "*.bin\ntest_made.py",
            "big.bin": "x" * 9000,
            "test_made.py": "",
            "new.txt": "",
        }
    )
    subprocess.run(["git", "init", "-q"], cwd=suite.root, check=True)
    monkeypatch.setattr(snapshot, "SIZE_LIMIT", 5000)
    snapshot.unpack(
        snapshot.pack(str(suite.root), [str(suite.root / "test_made.py")]), tmp_path / "copy"
    )
    names = {path.name for path in (tmp_path / "copy").iterdir()}
    assert {"new.txt", "test_made.py"} <= names and not {"big.bin", ".git"} & names
    suite.write({".gitignore": ""})
    with pytest.raises(UsageError, match=r"big\.bin"):
        snapshot.pack(str(suite.root), [])


@pytest.mark.parametrize("isolate", ["file", "slot"])
def test_a_long_file_is_split_over_workers(suite, pair, isolate):
    source = """
        import os, pytest, events
        def test_first(): events.wait_for("taken over")
        @pytest.mark.parametrize("n", range(30))
        def test_n(n): events.note("ran", n)
        def test_last(): events.signal("taken over")
    """
    suite.write({"test_a.py": source, "test_b.py": "import os\ndef test_b(): os.abort()"})
    options = "--split", f"--isolate={isolate}", "-j4", "--cluster-source=snapshot"
    run = suite.run(*on(pair, suite), *options)
    assert run.statuses == {"test_a.py": "passed", "test_b.py": "crashed"}
    assert sorted(map(int, suite.lines("ran"))) == list(range(30))
    attempts = run.files["test_a.py"]["attempts"]
    assert len(attempts) > 1 and all((suite.root / it["log"]).exists() for it in attempts)


def test_a_lead_serves_the_workers_of_a_cluster(suite, cluster):
    conftest = """
        import os
        def pytest_configure(config):
            if not hasattr(config, "workerinput"): os.environ["BUILT"] = "yes"
        def pytest_configure_node(node): node.workerinput["mine"] = node.gateway.id
    """
    source = f"""
        import os, pathlib, time, pytest
        def test_it(request, worker_id):
            assert (os.environ["BUILT"], request.config.workerinput["mine"]) == ("yes", worker_id)
            pathlib.Path("{suite.root}", worker_id).touch()
            while len(list(pathlib.Path("{suite.root}").glob("gw*"))) < 2: time.sleep(0.01)
        def test_crashes(): os.abort()
    """
    cluster.add_worker("one").add_worker("two")
    suite.write({"conftest.py": conftest, "test_a.py": source, "test_b.py": source})
    run = suite.run("--cluster", cluster.address, "--cluster-source=snapshot", "--", "-rpf")
    for name in ("test_a.py", "test_b.py"):
        assert f"PASSED {name}::test_it" in run.out and f"FAILED {name}::test_crashes" in run.out

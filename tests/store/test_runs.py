"""Runs that start at the same moment do not prune each other."""

import shutil
import tempfile
import threading
from types import SimpleNamespace

import pytest

from harness import FAILING, PASSING, PATIENCE, REPOSITORY
from testlanes.execute.folders.tmp_paths import TmpPaths
from testlanes.store.runs import RunFolder
from testlanes.system import system


@pytest.fixture
def before_lock(monkeypatch):
    """Starts a rival just before a file is locked, and waits until it has ended or must wait."""
    try_lock, rivals, has_had_its_turn = system.try_lock, [], threading.Event()

    def arrange(is_the_moment, action):
        def act():
            action()
            has_had_its_turn.set()

        def late_lock(descriptor):
            if not rivals and is_the_moment():
                rivals.append(threading.Thread(target=act))
                rivals[0].start()
                assert has_had_its_turn.wait(PATIENCE)
            if not (is_locked := try_lock(descriptor)):
                has_had_its_turn.set()
            return is_locked

        monkeypatch.setattr(system, "try_lock", late_lock)
        return rivals

    return arrange


def test_a_run_folder_is_safe_before_it_is_locked(tmp_path, before_lock):
    rivals = before_lock(
        lambda: any(tmp_path.glob(".run-tests/runs/*/lock")),
        lambda: RunFolder.create(str(tmp_path)).prune_others(30),
    )
    folder = RunFolder.create(str(tmp_path))
    rivals[0].join()
    assert folder.logs.is_dir() and len(list(folder.path.parent.iterdir())) == 2


def test_a_folder_of_tmp_paths_is_safe_before_it_is_locked(tmp_path, before_lock, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    keep_none = SimpleNamespace(tmp_runs_kept=0, basetemp=None)
    ending, starting = TmpPaths(str(tmp_path)), TmpPaths(str(tmp_path))
    ending.settle(tempfile.mkdtemp(dir=ending.root(keep_none)), keep_none, is_red=False)
    rivals = before_lock(lambda: True, ending.close)
    root = starting.root(keep_none)
    rivals[0].join()
    assert [str(path) for path in tmp_path.iterdir() if path.is_dir()] == [root]
    starting.close()


@pytest.mark.e2e
def test_what_version_0_2_stored_still_opens(suite):
    released = REPOSITORY / "tests/data/released-0.2"
    shutil.copytree(released / "store", suite.root / ".run-tests")
    suite.configure((released / "run-tests.toml").read_text())
    suite.write({"test_a.py": PASSING, "test_b.py": PASSING + FAILING})
    shown = suite.run("report")
    assert shown.code == 1 and "test_b.py::test_bad" in shown.out
    # Its records follow older rules, and so vouch for nothing.
    assert suite.run("list").listed == ["test_a.py", "test_b.py"]
    assert suite.run("--lf").outcomes == {"test_bad": "failed"}


@pytest.mark.e2e
def test_a_run_after_the_clock_was_set_back_is_the_latest(suite):
    suite.write({"test_a.py": "def test_a(): pass"}).run()
    (green,) = suite.root.glob(".run-tests/runs/*")
    green.rename(green.with_name("29990101-000000.000000"))
    suite.write({"test_a.py": "def test_a(): assert False"}).run()
    assert suite.run("report").code == 1

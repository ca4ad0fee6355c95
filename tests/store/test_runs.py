"""Runs that start at the same moment do not prune each other."""

import tempfile
import threading
from types import SimpleNamespace

import pytest

from harness import PATIENCE
from testlanes.execute.tmp_paths import TmpPaths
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
        lambda: RunFolder.create(str(tmp_path), 30),
    )
    folder = RunFolder.create(str(tmp_path), 30)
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

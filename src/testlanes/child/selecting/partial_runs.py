"""Makes the command line name only the tests that ran, if those are a part of a file or suite.

Plugins judge by the command line what was meant to run. syrupy deletes snapshots by it.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from testlanes.child import internals
from testlanes.child.protocol import TestTask
from testlanes.child.selecting.focus import file_of
from testlanes.system import system

__tracebackhide__ = True

# Stands for tests that were collected here, and then left to another process or not run.
_OTHER_TESTS = "<not run here>"


class ArgumentsOfWhatRan:
    def __init__(self, task: TestTask, path_count: int) -> None:
        self._targets = [Path(os.path.abspath(target)) for target in task.targets]
        self._finish_lock = task.finish_lock
        self._path_count = path_count
        self._is_narrowed = False
        self._collected: list[pytest.Item] = []
        self._ran: set[str] = set()

    def narrow_to(self, config: pytest.Config, items: Sequence[pytest.Item]) -> None:
        self._is_narrowed = True
        # A session with no argument at all would look like a run of the whole suite.
        nothing = [f"{target}::{_OTHER_TESTS}" for target in self._targets]
        self._set_arguments(config, [_node_id(item) for item in items] or nothing)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._collected = session.items[:]

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._ran.add(nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        config = session.config
        if any(item.nodeid not in self._ran for item in self._collected):
            self._set_arguments(config, self._what_ran())
            self._is_narrowed = True
        elif not config.option.file_or_dir:
            # With no path, syrupy 4 takes other files' snapshots for unused ones.
            config.option.file_or_dir = list(config.args)
        if self._is_narrowed:
            # Fixtures may read -k, but a plugin that sums up would take it for the selection.
            config.option.keyword = ""
        # Plugins now read, change and write back what they keep for each file.
        # After an early stop, fixtures are torn down here too, and must not wait for the lock.
        was_stopped = session.shouldfail or session.exitstatus == pytest.ExitCode.INTERRUPTED
        lock = "" if was_stopped else self._finish_lock
        with system.holding_lock(lock) if lock else contextlib.nullcontext():
            return (yield)

    def _what_ran(self) -> list[str]:
        by_file: dict[Path, list[pytest.Item]] = defaultdict(list)
        for item in self._collected:
            by_file[file_of(item)].append(item)
        arguments = []
        for path, items in by_file.items():
            ran = [_node_id(item) for item in items if item.nodeid in self._ran]
            is_whole = len(ran) == len(items) and not self._is_narrowed
            arguments += [str(path)] if is_whole else [*ran, f"{path}::{_OTHER_TESTS}"]
        return arguments

    def _set_arguments(self, config: pytest.Config, arguments: list[str]) -> None:
        internals.pretend_arguments(config, arguments, self._path_count)
        self._path_count = len(arguments)


def _node_id(item: pytest.Item) -> str:
    return f"{file_of(item)}::{item.nodeid.partition('::')[2]}"

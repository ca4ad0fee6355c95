"""Keeps ranks in the same test, so that a collective never pairs with another test's."""

import io
import json
import os
import time
from collections import defaultdict
from collections.abc import Generator
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import RANK_MESSAGES, RANK_PREFIX, Rank, Step
from testlanes.child.recording.recorder import ASKED_BY_THE_RUNNER
from testlanes.system.interface import GrowingFile

__tracebackhide__ = True

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02


class Lockstep:
    """Has the ranks wait for each other after collection and each test. The runner ends a hang."""

    def __init__(self, rank: Rank, journal: JournalWriter) -> None:
        self._journal = journal
        self._paths = [
            os.path.join(rank.home, f"{RANK_PREFIX}{n}", RANK_MESSAGES) for n in range(rank.size)
        ]
        self._own = io.FileIO(self._paths[rank.number], "a")
        self._files: list[GrowingFile] = []
        self._unread: dict[GrowingFile, bytes] = defaultdict(bytes)
        # Bound now, because tests replace them.
        self._sleep, self._encode, self._decode = time.sleep, json.dumps, json.loads
        self._have_same_tests = True
        self._has_failed = self._has_xfailed = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, object, object]:
        self._journal.write(Step.AWAITS_RANKS)
        self._files = [self._open(path) for path in self._paths]
        lists = self._exchange([item.nodeid for item in session.items])
        self._have_same_tests = all(sorted(ids) == sorted(lists[0]) for ids in lists)
        if self._have_same_tests:
            positions = {nodeid: position for position, nodeid in enumerate(lists[0])}
            session.items.sort(key=lambda item: positions[item.nodeid])
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if not self._have_same_tests:
            internals.end_session(session)
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_failed |= report.failed
        self._has_xfailed |= report.skipped and hasattr(report, "wasxfail")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        result, session = (yield), item.session
        # A test that broke off may have left a message under way, which the next one would get.
        must_stop = self._has_failed or bool(session.shouldfail or session.shouldstop)
        stops, xfails = zip(*self._exchange([must_stop, self._has_xfailed]), strict=True)
        self._has_failed = self._has_xfailed = False
        if any(stops) or len(set(xfails)) > 1:
            self._journal.write(Step.STOPPED_EARLY)
            session.shouldfail = session.shouldfail or ASKED_BY_THE_RUNNER
        return result

    def pytest_unconfigure(self) -> None:
        for file in (self._own, *self._files):
            file.close()

    def _open(self, path: str) -> GrowingFile:
        while not os.path.exists(path):
            self._sleep(_LONGEST_PAUSE)
        return GrowingFile(path)

    def _exchange(self, message: object) -> list[Any]:
        """Sends this rank's message, waits for those of the others, and returns all by rank."""
        self._own.write(self._encode(message).encode() + b"\n")
        return [self._next_message(file) for file in self._files]

    def _next_message(self, file: GrowingFile) -> Any:
        pause = _SHORTEST_PAUSE
        while b"\n" not in self._unread[file]:
            if not (data := file.read_new()):
                self._sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            self._unread[file] += data
        line, _, self._unread[file] = self._unread[file].partition(b"\n")
        return self._decode(line.decode())

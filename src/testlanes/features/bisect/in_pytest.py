"""A trial's session: it imports some files, runs some of their tests, and then the one test."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Step
from testlanes.child.selecting.focus import file_of
from testlanes.child.selecting.selector import KEY, give_keys
from testlanes.features.bisect.messages import TrialTask

__tracebackhide__ = True


class TrialSession:
    def __init__(self, trial: TrialTask, journal: JournalWriter) -> None:
        self._trial, self._journal = trial, journal
        self._path = Path(os.path.abspath(trial.targets[0]))

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        session.config.option.continue_on_collection_errors = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        self._journal.write(Step.COLLECTING, path=str(file_of(collector)))
        report = yield
        if not report.passed and self._path.is_relative_to(file_of(collector)):
            if report.skipped:
                self._journal.write(Step.COLLECT_SKIPPED, message="")
            else:
                self._journal.write(Step.COLLECT_FAILED, message="", detail="")
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, object, object]:
        items = session.items
        give_keys(items)
        own = {it.nodeid.partition("::")[2]: it for it in items if file_of(it) == self._path}
        target = own.get(self._trial.name)
        by_key = {item.stash[KEY]: item for item in items}
        if target is None:
            items[:] = []
        elif self._trial.before is None:
            del items[items.index(target) + 1 :]
        else:
            items[:] = [*(by_key[key] for key in self._trial.before if key in by_key), target]
        keys = [item.stash[KEY] for item in items]
        # The file of each test; or, if the target is missing, the names that its file does have.
        taken = [[str(file_of(item)) for item in items] if target else list(own)]
        self._journal.write(Step.REACHED)
        if self._trial.before is None:
            items[:] = []
        self._journal.write(Step.COLLECTED, tests=keys, to_run=len(items), taken=taken)
        return (yield)

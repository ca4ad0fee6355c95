"""A session of its own for one unit, run by pytest's own loop."""

import os
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import REPEAT_SEPARATOR, Assignment
from testlanes.child.running.claims import Claims
from testlanes.child.selecting.partial_runs import ArgumentsOfWhatRan
from testlanes.child.selecting.selector import KEY, Selector, give_keys

__tracebackhide__ = True


class OneFile:
    def __init__(
        self,
        assignment: Assignment,
        folder: str,
        selector: Selector,
        arguments: ArgumentsOfWhatRan,
        journal: JournalWriter,
    ) -> None:
        self._assignment, self._folder, self._journal = assignment, folder, journal
        self._selector, self._arguments = selector, arguments
        self._path = Path(os.path.abspath(assignment.target))
        self._claims: Claims | None = None
        self._runs_nothing = False

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if self._assignment.may_prune and self._assignment.only:
            # pytest fails if it cannot find a node id among its arguments, ours to run or not.
            needed = [*self._assignment.only, *session.config.args]
            session.config.pluginmanager.register(_Pruner(needed))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, object, object]:
        # Select before any plugin takes the items for those that will run.
        select = self._selector.select
        self._selection = select(session.config, self._assignment, self._path, session.items)
        session.items[:] = self._selection.to_run
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        config, assignment, to_run = session.config, self._assignment, session.items
        selection = self._selection
        if to_run != selection.to_run:
            # A plugin has changed the items even after `pytest_collection_finish`.
            give_keys([item for item in to_run if KEY not in item.stash])
            waiting = set(selection.items).difference(selection.to_run)
            others = [item for item in selection.items if item in waiting]
            selection = replace(selection, items=[*to_run, *others], to_run=to_run[:])
        may_split = assignment.may_split and not internals.has_other_run_loop(config)
        if cut_points := self._selector.announce(config, selection, may_split):
            self._claims = Claims(self._folder, assignment.label, cut_points, self._journal)
        self._runs_nothing = selection.must_start_again or self._selector.only_collects
        if self._runs_nothing:
            self._arguments.narrow_to(config, [])
            # Not even a conftest's own run loop may start.
            internals.end_session(session)
        if assignment.only is not None or len(to_run) < selection.collected:
            self._arguments.narrow_to(config, to_run)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        if self._claims:
            self._claims.test_ended(item.session.items)
        return result

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._runs_nothing:
            session.exitstatus = pytest.ExitCode.OK


class _Pruner:
    """Spares pytest making items of the functions and classes that hold none of the keys."""

    def __init__(self, keys: Sequence[str]) -> None:
        addresses = [key.partition(REPEAT_SEPARATOR)[0].partition("::")[2] for key in keys]
        self._names = {name for it in addresses for name in it.partition("[")[0].split("::")}
        self._is_safe: dict[pytest.Collector, bool] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(
        self, collector: pytest.Module | pytest.Class, name: str
    ) -> list[pytest.Item] | None:
        if name in self._names:
            return None
        if collector not in self._is_safe:
            self._is_safe[collector] = not _generates_tests(collector)
        return [] if self._is_safe[collector] else None


def _generates_tests(collector: pytest.Module | pytest.Class) -> bool:
    """Returns whether the suite has a hook that may parametrize one function by the others."""
    hook = "pytest_generate_tests"
    chain = [it for it in collector.listchain() if isinstance(it, pytest.Module | pytest.Class)]
    is_in_file = any(hasattr(node.obj, hook) for node in chain)
    return is_in_file or internals.has_conftest_hook(collector.config, hook)

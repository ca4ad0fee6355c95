"""Prunes collection to one file, which pytest still reaches by walking its own arguments."""

import contextlib
import importlib.machinery
import os
import sys
import warnings
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Request, Step

__tracebackhide__ = True


def empty_report(collector: pytest.Collector) -> pytest.CollectReport:
    return pytest.CollectReport(collector.nodeid, "passed", None, [])


class Focus:
    def __init__(self, request: Request, journal: JournalWriter, preloaded: Sequence[str]) -> None:
        self._target = Path(os.path.abspath(request.target))
        self._borrowed_imports = request.borrowed_imports
        # pytest loads a folder's conftest as it passes through.
        ends = [self._target, *(Path(os.path.abspath(it)).parent for it in request.other_conftests)]
        self._way = {step for end in ends for step in (end, *end.parents)}
        self._journal = journal
        self._preloaded = {name.partition(".")[0] for name in preloaded}
        self._names: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        config = session.config
        arguments = config.args[:]
        config.args[:] = [
            it for it in arguments if internals.argument_path(config, it) in self._way
        ]
        try:
            with internals.scanning_only(self._way):
                result = yield
        except pytest.UsageError:
            self._report_unknown_node_ids(session)
            raise
        finally:
            config.args[:] = arguments
        self._check_preloads()
        self._import_what_other_files_would()
        return result

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._names.append(item.nodeid.partition("::")[2])

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if not isinstance(collector, pytest.File | pytest.Directory):
            return None
        if collector.path == self._target:
            self._journal.write(Step.REACHED)
        # A custom directory collector does not use pytest's scan, and may yield anything.
        in_a_file = any(isinstance(it, pytest.File) for it in collector.listchain()[:-1])
        return None if in_a_file or collector.path in self._way else empty_report(collector)

    def _report_unknown_node_ids(self, session: pytest.Session) -> None:
        asked = [argument for argument in session.config.args if "::" in argument]
        if not asked or self._names:
            return
        file = asked[0].partition("::")[0]
        with internals.scanning_only(self._way):
            session.perform_collect([file])
        for argument in asked:
            name = argument.partition("::")[2]
            parts = f"{name}::", f"{name}["
            if not any(known == name or known.startswith(parts) for known in self._names):
                known_ids = [f"{file}::{known}" for known in self._names]
                self._journal.write(Step.NOT_FOUND, node_id=argument, known=known_ids)
                return

    def _import_what_other_files_would(self) -> None:
        for name in self._borrowed_imports:
            # If it fails, so does the file that imports it, and this one when it reaches for it.
            with contextlib.suppress(Exception, pytest.skip.Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if name.rpartition(".")[0] in sys.modules:
                    importlib.import_module(name)

    def _check_preloads(self) -> None:
        for name in self._preloaded:
            spec = importlib.machinery.PathFinder.find_spec(name)
            loaded = getattr(sys.modules.get(name), "__file__", None)
            if not (spec and spec.origin and loaded) or os.path.samefile(spec.origin, loaded):
                continue
            # If its folder is not on this file's path, other test files put it there, as they
            # would in plain pytest. Only one that is there and is shadowed is the wrong copy.
            home = Path(loaded).parents[Path(loaded).stem == "__init__"]
            if str(home) in sys.path:
                raise pytest.UsageError(
                    f"{name} was preloaded from {loaded}, but this file would import "
                    f"{spec.origin}. Take it out of `preload` for this file."
                )

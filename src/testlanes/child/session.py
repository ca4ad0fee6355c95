"""Runs pytest with the suite's own arguments, and gives it our plugins at the last safe moment."""

import faulthandler
import os
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import pytest

from testlanes.child import internals
from testlanes.child.conftests import ConftestGuard
from testlanes.child.costs import Costs
from testlanes.child.coverage import CoverageMerger
from testlanes.child.focus import Focus
from testlanes.child.journal import JournalWriter
from testlanes.child.lister import Lister
from testlanes.child.options import OptionSetter
from testlanes.child.protocol import CAPTURES, Request
from testlanes.child.recorder import Recorder
from testlanes.child.selector import Selector

__tracebackhide__ = True


@dataclass(frozen=True)
class Work:
    request: Request
    journal: JournalWriter
    stacks: int
    preloaded: Sequence[str] = ()


def run_pytest(args: Sequence[str], get_work: Callable[[pytest.Config], Work]) -> int:
    return int(pytest.main(list(args), plugins=[_Bootstrap(get_work)]))


class _Bootstrap:
    def __init__(self, get_work: Callable[[pytest.Config], Work]) -> None:
        self._get_work = get_work

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, parser: pytest.Parser, args: list[str]
    ) -> Generator[None, object, object]:
        # A template forks here: the config is read and the plugins are imported, but nothing is
        # captured or measured yet, and no conftest has run.
        internals.remember_plugin_names(early_config)
        work = self._work = self._get_work(early_config)
        request, journal = work.request, work.journal
        if request.args != request.opening_args:
            internals.replace_arguments(early_config, args, request.args)
        options = OptionSetter(request, early_config)
        plugins: list[object] = [options]
        guard = None
        if request.role == "test":
            focus = Focus(request, journal, work.preloaded)
            plugins += [focus, Selector(request, journal), Recorder(request, journal)]
            plugins.append(Costs(journal))
        else:
            guard = ConftestGuard(early_config, request.skipped_conftests, journal)
            is_listing = request.role == "list"
            plugins.append(
                Lister(request, journal, guard) if is_listing else CoverageMerger(request, journal)
            )
        for plugin in plugins:
            early_config.pluginmanager.register(plugin, f"run-tests-{type(plugin).__name__}")
        captures = [os.path.join(request.folder, name) for name in CAPTURES]
        with internals.capturing_to(captures), internals.globbing_only_folders():
            result = yield
        if guard:
            guard.drop_unknown_arguments(parser, args, request.args[: request.path_count])
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None, object, object]:
        # pytest's own handler writes among its other output, where the runner cannot find it.
        faulthandler.enable(self._work.stacks)
        with internals.remembering_builtin_fixtures():
            return (yield)

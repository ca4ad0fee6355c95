"""Runs pytest with the suite's own arguments, and gives it our plugins at the last safe moment."""

import faulthandler
import os
import sys
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import pytest

from testlanes.child import internals
from testlanes.child.bugs import BugReporter, report_if_ours
from testlanes.child.conftests import ConftestGuard
from testlanes.child.costs import Costs
from testlanes.child.coverage import CoverageMerger
from testlanes.child.debugging import NoTerminal, OnTerminal
from testlanes.child.focus import Focus
from testlanes.child.journal import JournalWriter
from testlanes.child.lister import Lister
from testlanes.child.one_file import OneFile
from testlanes.child.options import OptionSetter
from testlanes.child.partial_runs import ArgumentsOfWhatRan, EarlyTeardowns
from testlanes.child.protocol import (
    CAPTURES,
    EVERY_CONFTEST,
    CoverageTask,
    LeadTask,
    ListTask,
    Request,
    TestTask,
)
from testlanes.child.recorder import Recorder, SessionJudges
from testlanes.child.selector import Selector
from testlanes.child.shared import SharedSession
from testlanes.features.bisect.in_pytest import TrialSession
from testlanes.features.lead.in_pytest import xdist_names
from testlanes.features.lead.in_pytest.requirements import Requirements
from testlanes.features.lead.in_pytest.session import Lead
from testlanes.features.lead.in_pytest.worker import Forwarder, Worker
from testlanes.features.plugins.in_pytest.dependencies import DependencyRecorder
from testlanes.features.plugins.in_pytest.suppressor import ReportSuppressor
from testlanes.features.ranks.identity import Rank
from testlanes.features.ranks.in_pytest import Lockstep

__tracebackhide__ = True


@dataclass(frozen=True)
class Work:
    request: Request
    journal: JournalWriter
    stacks: int
    preloaded: Sequence[str] = ()
    rank: Rank | None = None


def run_pytest(args: Sequence[str], get_work: Callable[[pytest.Config], Work]) -> int:
    bootstrap = _Bootstrap(get_work)
    try:
        return int(pytest.main(list(args), plugins=[bootstrap]))
    except Exception as error:
        if bootstrap.journal:
            report_if_ours(error, bootstrap.journal)
        raise


class _Bootstrap:
    def __init__(self, get_work: Callable[[pytest.Config], Work]) -> None:
        self._get_work = get_work
        self.journal: JournalWriter | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, parser: pytest.Parser, args: list[str]
    ) -> Generator[None, object, object]:
        # A template forks here: the config is read and the plugins are imported, but nothing is
        # captured or measured yet, and no conftest has run.
        internals.remember_plugin_names(early_config)
        work = self._work = self._get_work(early_config)
        request, journal = work.request, work.journal
        self.journal = journal
        if request.args != request.opening_args:
            internals.replace_arguments(early_config, args, request)
        plugins: list[object] = [BugReporter(journal), OptionSetter(request, early_config)]
        if not internals.has_hook_spec(early_config, "pytest_configure_node"):
            early_config.pluginmanager.register(xdist_names)
        worker = None
        if request.node and request.node.is_worker:
            plugins.append(worker := Worker(request.node, request, early_config))
        if request.only_looks:
            plugins.append(ReportSuppressor())
        guard = None
        match request.task:
            case TestTask() as task:
                plugins += _test_plugins(work, task)
            case ListTask() as task:
                assert worker is not None
                guard = ConftestGuard(early_config, task.skipped_conftests, journal)
                requirements = Requirements(task, request.folder, worker, journal, early_config)
                plugins += [
                    requirements,
                    Lister(task, request.folder, journal, guard, requirements),
                ]
            case CoverageTask() as task:
                guard = ConftestGuard(early_config, [EVERY_CONFTEST], journal)
                plugins.append(CoverageMerger(task, request.folder, journal))
            case LeadTask() as task:
                if task.skips_conftests:
                    guard = ConftestGuard(early_config, [EVERY_CONFTEST], journal)
                plugins.append(Lead(task, request.folder, journal, early_config))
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


def _test_plugins(work: Work, task: TestTask) -> list[object]:
    request, journal, rank = work.request, work.journal, work.rank
    selector = Selector(task, journal)
    recorder = Recorder(task, rank.home if rank else request.folder, journal)
    arguments = ArgumentsOfWhatRan(task, request.path_count)
    plugins: list[object] = [selector, recorder, arguments, Costs(journal), EarlyTeardowns(task)]
    if request.may_retry:
        plugins.append(SessionJudges(journal))
    plugins.append(OnTerminal(journal) if request.on_terminal else NoTerminal())
    if request.node and request.node.is_led:
        plugins.append(Forwarder(request.node, journal, lambda: recorder.assignment.reports))
    if {"pytest_dependency", "pytest_benchmark"} & sys.modules.keys():
        plugins.append(DependencyRecorder(journal))
    if task.trial:
        return [
            Focus(task, journal, _ignore, work.preloaded),
            TrialSession(task.trial, journal),
            *plugins,
        ]
    if task.assignment is None:
        shared = SharedSession(task, request.folder, journal, selector, recorder)
        return [Focus(task, journal, shared.keep_for_file, work.preloaded), shared, *plugins]
    focus = Focus(
        task, journal, lambda _, step, fields: journal.write(step, **fields), work.preloaded
    )
    if rank and rank.size > 1:
        # Last, so that its wrappers are the outermost.
        plugins.append(Lockstep(rank, journal))
    return [focus, OneFile(task.assignment, request.folder, selector, arguments, journal), *plugins]


def _ignore(*_: object) -> None:
    """A trial goes on past files that cannot be collected."""

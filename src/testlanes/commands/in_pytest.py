"""Which of our plugins each kind of pytest process gets. Features join the core here."""

import sys
from collections.abc import Iterator

import pytest

from testlanes.child import internals
from testlanes.child.conftests import ConftestGuard
from testlanes.child.costs import Costs
from testlanes.child.coverage import CoverageMerger
from testlanes.child.debugging import NoTerminal, OnTerminal
from testlanes.child.focus import Focus
from testlanes.child.lister import Lister
from testlanes.child.one_file import OneFile
from testlanes.child.partial_runs import ArgumentsOfWhatRan, EarlyTeardowns
from testlanes.child.protocol import EVERY_CONFTEST, CoverageTask, ListTask, Role, TestTask
from testlanes.child.recorder import Recorder, SessionJudges
from testlanes.child.selector import Selector
from testlanes.child.session import Work
from testlanes.child.shared import SharedSession
from testlanes.features.bisect.in_pytest import TrialSession
from testlanes.features.bisect.messages import TrialTask
from testlanes.features.lead.in_pytest import xdist_names
from testlanes.features.lead.in_pytest.requirements import Requirements
from testlanes.features.lead.in_pytest.session import Lead
from testlanes.features.lead.in_pytest.worker import Forwarder, Worker
from testlanes.features.lead.messages import LeadTask
from testlanes.features.plugins.in_pytest.adjustments import (
    Adjustments,
    DependencyRecorder,
    ReportSuppressor,
)
from testlanes.features.plugins.in_pytest.inventory import roles_from
from testlanes.features.plugins.in_pytest.overwrites import OverwriteWatch
from testlanes.features.plugins.in_pytest.roles import RoleFinder
from testlanes.features.ranks.in_pytest import Lockstep

# No lead can serve a plugin that only a test module loads.
_UNLISTED = Role(name="", kind="standalone", reason="the listing did not load it")


def plugins_for(work: Work, config: pytest.Config) -> Iterator[object]:
    """The order counts: of `tryfirst` hook wrappers, a later plugin's is the outer one."""
    request, journal, task = work.request, work.journal, work.request.task
    if not internals.has_hook_spec(config, "pytest_configure_node"):
        config.pluginmanager.register(xdist_names)
    finder = RoleFinder(task, config) if isinstance(task, ListTask) else None
    told = request.node.roles if request.node else ()
    role_of = finder.role_of if finder else roles_from(told, _UNLISTED)
    yield Adjustments(request, role_of)
    if request.node and request.node.is_worker:
        yield Worker(request.node, request, role_of, config)
    if task.only_looks:
        yield ReportSuppressor(role_of)
    match task:
        case TestTask():
            yield from _for_tests(work, task, config)
        case ListTask() if finder:
            yield (guard := ConftestGuard(config, task.skipped_conftests, journal))
            yield (requirements := Requirements(task, request.folder, finder, journal, config))
            yield Lister(task, request.folder, journal, guard, requirements.describe)
        case CoverageTask():
            yield ConftestGuard(config, [EVERY_CONFTEST], journal)
            yield CoverageMerger(task, request.folder, journal)
        case LeadTask():
            if task.skips_conftests:
                yield ConftestGuard(config, [EVERY_CONFTEST], journal)
            yield Lead(task, request.folder, journal, config)


def _for_tests(work: Work, task: TestTask, config: pytest.Config) -> Iterator[object]:
    request, journal, rank = work.request, work.journal, work.rank
    selector = Selector(task, journal)
    recorder = Recorder(task, rank.home if rank else request.folder, journal)
    arguments = ArgumentsOfWhatRan(task, request.path_count)
    if isinstance(task, TrialTask):
        # A trial goes on past files that cannot be collected.
        yield Focus(task, journal, lambda *_: None, work.preloaded)
        yield TrialSession(task, journal)
    elif task.assignment is None:
        shared = SharedSession(task, request.folder, journal, selector, recorder)
        yield Focus(task, journal, shared.keep_for_file, work.preloaded)
        yield shared
    else:
        yield Focus(task, journal, lambda _, step, it: journal.write(step, **it), work.preloaded)
        yield OneFile(task.assignment, request.folder, selector, arguments, journal)
    yield from (selector, recorder, arguments, Costs(journal), EarlyTeardowns(task))
    yield OnTerminal(journal) if request.on_terminal else NoTerminal()
    if request.may_retry:
        yield SessionJudges(journal)
    if not task.only_looks:
        yield OverwriteWatch(task, request.folder, journal, config)
    if request.node and request.node.is_led:
        yield Forwarder(request.node, journal, lambda: recorder.assignment.reports)
    if {"pytest_dependency", "pytest_benchmark"} & sys.modules.keys():
        yield DependencyRecorder(journal)
    if rank and rank.size > 1:
        yield Lockstep(rank, journal)

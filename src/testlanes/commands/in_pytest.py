"""Which of our plugins each kind of pytest process gets. Features join the core here.

What only some processes need is imported late: the others would pay for it at their shutdown.
"""

import os
from collections.abc import Iterator

import pytest

from testlanes.child import internals, protocol
from testlanes.child.listing.conftests import ConftestGuard
from testlanes.child.listing.marker_in_use import MarkerRecorder
from testlanes.child.protocol import CoverageTask, ListTask, Node, ParseTask, Role, TestTask
from testlanes.child.recording.costs import Costs
from testlanes.child.recording.recorder import Recorder
from testlanes.child.recording.session_status import SessionJudges, SessionStatus
from testlanes.child.running.debugging import NoTerminal, OnTerminal
from testlanes.child.running.early_teardowns import EarlyTeardowns
from testlanes.child.running.one_file import OneFile
from testlanes.child.running.sticky import StickyErrors
from testlanes.child.selecting.focus import Focus
from testlanes.child.selecting.partial_runs import ArgumentsOfWhatRan
from testlanes.child.selecting.selector import Selector
from testlanes.child.session import ProcessContext
from testlanes.features.lead.in_pytest import xdist_names
from testlanes.features.lead.in_pytest.worker import Forwarder, XdistWorker
from testlanes.features.plugins.in_pytest.adjustments import Adjustments
from testlanes.features.plugins.in_pytest.blame import HookBlame
from testlanes.features.plugins.in_pytest.hook_table import HookTable, Place
from testlanes.features.plugins.in_pytest.inventory import roles_from
from testlanes.features.plugins.in_pytest.overwrites import OverwriteWatch
from testlanes.features.plugins.in_pytest.workarounds import Workarounds
from testlanes.features.resume.in_pytest import LoadedCode
from testlanes.features.stacks.in_pytest.children import Children
from testlanes.features.stacks.in_pytest.hangs import Hangs

# No lead can serve a plugin that only a test module loads.
_UNLISTED = Role(name="", kind="standalone", reason="the listing did not load it")


def plugins_for(context: ProcessContext, config: pytest.Config) -> Iterator[object]:
    """Yields the plugins in order. Of two `tryfirst` wrappers, the later one is the outer one."""
    request, journal, task = context.request, context.journal, context.request.task
    if not internals.has_hook_spec(config, "pytest_configure_node"):
        config.pluginmanager.register(xdist_names)
    if isinstance(task, ListTask):
        yield from _for_a_listing(context, task, config)
        return
    if isinstance(task, ParseTask):
        yield from _for_parsing(context, task, config)
        return
    role_of = roles_from(request.node.roles if request.node else (), _UNLISTED)
    yield Adjustments(request)
    if request.node and request.node.is_worker:
        yield XdistWorker(request.node, request, role_of, config)
    if task.only_inspects:
        yield HookTable(Place.LISTING, role_of, config)
    elif isinstance(task, TestTask) and task.stream and request.node and request.node.is_led:
        yield HookTable(Place.STREAMED, role_of, config)
    if isinstance(task, TestTask):
        yield from _for_tests(context, task, config)
    elif isinstance(task, CoverageTask):
        from testlanes.child.recording.coverage import CoverageMerger

        yield ConftestGuard(config, [protocol.EVERY_CONFTEST], journal)
        yield CoverageMerger(task, request.folder, journal)
    else:
        yield from _for_a_lead(context, config)


def _for_a_listing(
    context: ProcessContext, task: ListTask, config: pytest.Config
) -> Iterator[object]:
    from testlanes.child.listing.file_guard import FileGuard
    from testlanes.child.listing.lister import FileLister
    from testlanes.features.lead.in_pytest.requirements import Requirements

    request, journal, folder = context.request, context.journal, context.request.folder
    assert request.node is not None
    skipped = [protocol.EVERY_CONFTEST] if task.skips_conftests else task.skipped_conftests
    guard = ConftestGuard(config, skipped, journal)
    options: dict[str, object] = {}
    # The two refer to each other, so the lambda looks `worker` up only when it is called.
    requirements = Requirements(task, folder, journal, config, options, lambda it: worker.join(it))
    worker = XdistWorker(request.node, request, requirements.finder.role_in_the_listing, config)
    yield Adjustments(request, lambda: task.skips_conftests and bool(guard.seen))
    yield from (worker, HookTable(Place.LISTING, requirements.role_of, config), guard, requirements)
    yield FileLister(task, folder, journal, guard, options, requirements.describe)
    yield FileGuard(task, journal)


def _for_parsing(
    context: ProcessContext, task: ParseTask, config: pytest.Config
) -> Iterator[object]:
    from testlanes.child.listing.parsing import PathFinder

    yield PathFinder(task, context.request.args, context.journal, config)
    # Conftests see a worker, so that their imports do no one-time work.
    os.environ.update(Node().variables())
    yield ConftestGuard(config, [], context.journal)


def _for_a_lead(context: ProcessContext, config: pytest.Config) -> Iterator[object]:
    from testlanes.features.lead.in_pytest.session import LeadSession
    from testlanes.features.lead.messages import LeadTask

    task = context.request.task
    assert isinstance(task, LeadTask)
    if task.skips_conftests:
        yield ConftestGuard(config, [protocol.EVERY_CONFTEST], context.journal)
    yield HookBlame(context.journal)
    yield SessionStatus(context.journal)
    yield LeadSession(task, context.request.folder, context.journal, config)


def _for_tests(context: ProcessContext, task: TestTask, config: pytest.Config) -> Iterator[object]:
    request, journal, rank = context.request, context.journal, context.rank
    selector = Selector(task, journal)
    recorder = Recorder(task, rank.home if rank else request.folder, journal)
    arguments = ArgumentsOfWhatRan(task, request.path_count)
    if type(task) is not TestTask:
        from testlanes.features.bisect.in_pytest import TrialSession
        from testlanes.features.bisect.messages import TrialTask

        assert isinstance(task, TrialTask)
        # A trial goes on past files that cannot be collected.
        yield Focus(task, journal, lambda *_: None, context.preloaded)
        yield TrialSession(task, journal)
    elif task.assignment is None:
        from testlanes.child.running.shared import SharedSession

        shared = SharedSession(task, request.folder, journal, selector, recorder)
        yield Focus(task, journal, shared.keep_for_file, context.preloaded)
        yield shared
    else:
        yield Focus(task, journal, lambda _, step, it: journal.write(step, **it), context.preloaded)
        yield OneFile(task.assignment, request.folder, selector, arguments, journal)
    yield from (selector, recorder, arguments, Costs(journal), EarlyTeardowns(task))
    yield SessionStatus(journal)
    yield OnTerminal(journal) if request.on_terminal else NoTerminal()
    if task.marker or task.collect_only:
        yield MarkerRecorder(task, journal)
    if task.known or task.only_known:
        from testlanes.features.known.in_pytest import KnownFailures

        yield KnownFailures(task, journal)
    if request.may_retry:
        yield SessionJudges(journal)
    if not task.only_inspects:
        yield OverwriteWatch(task, request, journal, config)
        yield HookBlame(journal)
        yield StickyErrors(task, journal)
        yield LoadedCode(journal)
        yield (children := Children(request, journal))
        yield Hangs(request.folder, journal, children, context.fault_handler.trap)
    if request.node and request.node.is_led:
        yield Forwarder(request.node, journal, recorder)
    if request.node and request.node.is_alone:
        from testlanes.features.lead.in_pytest.own_summary import OwnSummary

        yield OwnSummary(task, request, journal, config)
    yield Workarounds(journal)
    if rank and rank.size > 1:
        from testlanes.features.ranks.in_pytest import Lockstep

        yield Lockstep(rank, journal)

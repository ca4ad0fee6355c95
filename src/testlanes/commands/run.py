"""The `run` command, as a list of stages. Each stage takes what earlier ones have returned.

What few runs need is imported late, since imports are most of a short run.
"""

import functools
import importlib.util
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from testlanes.commands import refusals
from testlanes.commands.planning import plan_for
from testlanes.commands.workspace import Workspace
from testlanes.execute.backend import Backend, LocalBackend
from testlanes.execute.host import Host, RunPlaces
from testlanes.features.changed.recording import note_reports, record_inputs
from testlanes.features.lead.alone import needs_no_lead, plan_without_conftests
from testlanes.features.lead.nodes import WithNodes
from testlanes.features.plugins import HOOK_FAILED
from testlanes.features.plugins.copies import Copies
from testlanes.features.plugins.lost_files import save_lost_files
from testlanes.features.plugins.notes import (
    failed_hooks,
    killed_services,
    role_cautions,
    role_notes,
)
from testlanes.features.plugins.one_process import plugin_problems, require_sound_plugins
from testlanes.features.resume.carrying import Carried, plan_resuming
from testlanes.features.resume.progress import ProgressPaths
from testlanes.features.resume.recording import Recording
from testlanes.features.stacks.deaths import child_stacks_hints
from testlanes.model.errors import SIGNAL_BASE, UsageError
from testlanes.model.events import Event, RunStarted
from testlanes.model.exit_code import is_refused, with_exit_code
from testlanes.model.plan import Plan
from testlanes.model.results import RunResult
from testlanes.model.settings import Settings
from testlanes.plan.lister import Lister
from testlanes.plan.planner import with_options_of_overrides
from testlanes.plan.project import Project
from testlanes.plan.scope import Scope
from testlanes.report.terminal import Terminal
from testlanes.runner.assembly import assemble
from testlanes.runner.dispatcher import Dispatcher
from testlanes.runner.history_writer import HistoryWriter
from testlanes.runner.needs import local_worker
from testlanes.runner.repeats import folded, repeated
from testlanes.runner.state import Tally
from testlanes.store import stale
from testlanes.store.publishing import Destinations, publish
from testlanes.store.runs import RunFolder


@dataclass(frozen=True)
class _Planned:
    """The plan, and how much of it is still to run."""

    project: Project
    plan: Plan
    # The plan with a job for each round of `--repeat`.
    all_rounds: Plan
    # `all_rounds` without the jobs whose results `--resume` has carried over.
    remaining: Plan
    carried: Carried


@dataclass(frozen=True, kw_only=True)
class _Placed:
    """Where the tests run. `slots` is 0 for a cluster, whose workers have not joined yet."""

    backend: WithNodes
    slots: int


@dataclass(frozen=True, kw_only=True)
class _Records:
    """The writers that keep the run's state on disk while it goes."""

    folder: RunFolder
    recording: Recording
    history_writer: HistoryWriter


@dataclass(frozen=True, kw_only=True)
class _Finished:
    """The outcome of the run. `plan` is updated with what the tests and the leads have shown."""

    plan: Plan
    tally: Tally
    result: RunResult
    destinations: Destinations


def run(workspace: Workspace, scopes: list[Scope]) -> int:
    """Runs the tests, writes the reports, and returns the exit code."""
    planned = _plan(workspace, scopes)
    placed = _place(workspace, planned)
    planned = _with_notes_on_plugins(workspace, planned, placed.slots)
    records = _open_records(workspace.host, planned)
    planned = _with_notes(planned, records.folder.notes)
    with _terminal_for(workspace.host, planned) as terminal:
        _announce(terminal, planned, placed, records)
        tally = _run_tests(workspace, planned, placed, records, terminal)
        finished = _finish(workspace, planned, records, tally)
        result = _save(workspace, planned, records, finished)
        terminal.summarize(result)
    signals = workspace.host.control.signals
    if terminal.has_lost_its_reader and signals:
        return SIGNAL_BASE + signals[0]
    return result.exit_code


def _plan(workspace: Workspace, scopes: list[Scope]) -> _Planned:
    lister = workspace.lister
    sources = lister.project.sources
    settings = sources.run_settings([scope.lane for scope in scopes if scope.lane])
    # Old reports go first, so that a refused run leaves none for CI to show as new.
    Destinations.of(settings).clear(is_sure_to_run=False)
    refusals.require_a_terminal(sources.invocation.pdb)

    make_plan = functools.partial(plan_for, workspace, scopes)
    if settings.resume:
        project = lister.locate(scopes[0].arguments or (), scopes[0].settings)
        plan, carried = plan_resuming(project, make_plan)
    else:
        plan, carried = plan_without_conftests(lister, scopes, make_plan), Carried()

    plan = _checked(lister, plan)
    if carried.tally.files:
        carried = replace(carried, notes=[*carried.notes, *_notes_on_carried_tests(plan)])
    all_rounds = repeated(plan)
    return _Planned(lister.project, plan, all_rounds, carried.owed(all_rounds), carried)


def _checked(lister: Lister, plan: Plan) -> Plan:
    """Raises if the plan cannot work. Otherwise returns it, with warnings about the config."""
    project = lister.project
    plan = with_options_of_overrides(project, lister, plan)
    refusals.require_supported_options(plan)
    refusals.require_usable_wrappers(project, plan)
    if project.config.known:
        from testlanes.features.known.staleness import warnings_before

        plan = replace(plan, cautions=(*plan.cautions, *warnings_before(project, plan)))
    if plan.partitions:
        from testlanes.plan.partitions import require_sound_partitions

        notes = require_sound_partitions(project, lister.listings[0], plan)
        plan = replace(plan, notes=plan.notes + notes)
    return plan


def _notes_on_carried_tests(plan: Plan) -> list[str]:
    roles = [role for suite in plan.suites for role in suite.roles if role.calls_for_a_lead]
    if not roles:
        return []
    names = ", ".join(dict.fromkeys(role.name for role in roles))
    return [
        f"{names}: the tests that were carried over reach these only as reports. What their "
        "processes gathered or wrote in other ways, and their share of the time, may be missing"
    ]


def _place(workspace: Workspace, planned: _Planned) -> _Placed:
    """Finds the slots and the devices, and gives each job its lead."""
    host, leads, settings = workspace.host, workspace.leads, planned.plan.settings
    if settings.cluster:
        backend, slots = _cluster_backend(host, planned.remaining), 0
    else:
        worker = local_worker(host, workspace.lister.listings, planned.remaining)
        backend, slots = LocalBackend(host, worker), worker.slots
    needs_none = needs_no_lead(planned.plan, slots) and not planned.carried.earlier
    leads.assign(planned.all_rounds.jobs, needs_none=needs_none)
    return _Placed(backend=WithNodes(backend, host, leads, bool(settings.cluster)), slots=slots)


def _cluster_backend(host: Host, plan: Plan) -> Backend:
    if importlib.util.find_spec("distributed") is None:
        raise UsageError(
            "--cluster needs Dask, which is not installed",
            "Install the cluster extra, here and on every worker: in a clone of testlanes, "
            "pip install '.[cluster]'. Or add Dask alone: pip install distributed.",
        )
    from testlanes.cluster.backend import ClusterBackend

    return ClusterBackend(host, plan)


def _with_notes_on_plugins(workspace: Workspace, planned: _Planned, slots: int) -> _Planned:
    """Adds what there is to say about plugins. Raises if one cannot work with this many slots."""
    plan = planned.plan
    of_plugins = dict.fromkeys([*require_sound_plugins(plan, slots), *role_cautions(plan)])
    plan = replace(plan, cautions=(*plan.cautions, *workspace.host.pool.cautions, *of_plugins))
    planned = replace(planned, plan=plan)
    if planned.project.sources.invocation.verbosity > 0:
        planned = _with_notes(planned, role_notes(plan))
    return _with_notes(planned, workspace.leads.notes())


def _with_notes(planned: _Planned, notes: Iterable[str]) -> _Planned:
    return replace(planned, plan=replace(planned.plan, notes=(*planned.plan.notes, *notes)))


def _open_records(host: Host, planned: _Planned) -> _Records:
    """Makes the run's folder, and has the host's processes write there from now on."""
    plan, carried = planned.plan, planned.carried
    Destinations.of(plan.settings, plan.suites).clear()
    folder = RunFolder.create(plan.root)
    places = ProgressPaths(folder)
    places.parts.mkdir(parents=True)
    carried.copy_files_to(places)
    host.move_to(
        RunPlaces(
            logs=folder.logs.as_posix(),
            parts=str(places.parts),
            debug_log=folder.debug_log,
            earlier_roots=carried.other_roots(host.root),
            earlier_seconds=carried.seconds,
        )
    )
    recording = Recording(planned.project, host, places, planned.all_rounds, carried)
    folder.prune_others(plan.settings.keep_runs)
    history_writer = HistoryWriter(planned.all_rounds, carried.tally.files)
    return _Records(folder=folder, recording=recording, history_writer=history_writer)


def _terminal_for(host: Host, planned: _Planned) -> Terminal:
    settings, verbosity = planned.plan.settings, planned.project.sources.invocation.verbosity
    deadline = _ReaderDeadline(host, settings)
    return Terminal(settings.color, verbosity, host.control.interrupt, deadline.has_passed)


class _ReaderDeadline:
    """Ends the wait for a stalled reader such as `less`, `grace` after a signal or run-timeout."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self._host, self._settings = host, settings
        self._deadline = math.inf

    def has_passed(self) -> bool:
        now, run_timeout = time.monotonic(), self._settings.run_timeout
        if self._host.control.signals or 0 < run_timeout < now - self._host.began:
            self._deadline = min(self._deadline, now + max(self._settings.grace, 1))
        return now > self._deadline


def _announce(terminal: Terminal, planned: _Planned, placed: _Placed, records: _Records) -> None:
    plan, carried = planned.plan, planned.carried
    shown = replace(plan, jobs=planned.remaining.jobs, notes=(*plan.notes, *carried.notes))
    logs = planned.project.from_cwd(str(records.folder.logs))
    terminal.handle(RunStarted(shown, placed.slots, logs))
    terminal.show_failures(carried.tally.files.values())


def _run_tests(
    workspace: Workspace, planned: _Planned, placed: _Placed, records: _Records, terminal: Terminal
) -> Tally:
    host, carried = workspace.host, planned.carried.tally

    def emit(event: Event) -> None:
        records.recording.handle(event)
        records.history_writer.handle(event)
        terminal.handle(event)

    workspace.leads.start(placed.slots)
    placed.backend.replay_ends({job: carried.findings[job].parts for job in carried.files})
    plan, keep = planned.remaining, records.recording.keep
    dispatcher = Dispatcher(plan, placed.backend, emit, host.control, host.began, carried, keep)
    return folded(planned.all_rounds, dispatcher.run())


def _finish(workspace: Workspace, planned: _Planned, records: _Records, tally: Tally) -> _Finished:
    """Ends the leads, merges what the processes have written, and makes the run's result."""
    host, leads, project = workspace.host, workspace.leads, planned.project
    tests_ended_at = time.time()
    try:
        plan = _with_empty_shard_checked(project, host, planned.plan, tally)
        host.control.allow_last_steps()
        leads.finish(plan, tally)
        plan = leads.with_junit_of_hooks(plan, tally)
        copies, replaced = Copies(host.parts), records.folder.replaced
        lost_files = list(save_lost_files(plan, tally, copies, replaced, tests_ended_at))
        destinations = Destinations.of(plan.settings, plan.suites)
        result = records.recording.completed(_result(workspace, plan, tally, lost_files))
    except UsageError:
        records.history_writer.close()
        records.recording.close(is_refused=True)
        raise
    return _Finished(plan=plan, tally=tally, result=result, destinations=destinations)


def _with_empty_shard_checked(project: Project, host: Host, plan: Plan, tally: Tally) -> Plan:
    if not plan.shard:
        return plan
    from testlanes.runner.collect_only import checked_for_emptiness

    lanes = [checked_for_emptiness(project, host, plan, tally, lane) for lane in plan.lanes]
    return replace(plan, lanes=tuple(lanes))


def _result(workspace: Workspace, plan: Plan, tally: Tally, lost_files: list[str]) -> RunResult:
    leads, project = workspace.leads, workspace.lister.project
    problems = [*leads.problems, *plugin_problems(plan, tally)]
    result = assemble(project, workspace.host, workspace.lister.listings, plan, tally, problems)
    hints: list[str] = []
    if project.config.known:
        from testlanes.features.known.staleness import warnings_after

        hints += warnings_after(project, plan, tally)
    failed_in_leads = [fact for lead in leads.all for fact in lead.observed[HOOK_FAILED]]
    hints += failed_hooks(plan, tally, failed_in_leads)
    hints += lost_files
    hints += killed_services(result.files)
    hints += result.hints
    hints += child_stacks_hints(plan, result)
    return with_exit_code(replace(result, hints=tuple(hints), plugin_summary=leads.summary(tally)))


def _save(
    workspace: Workspace, planned: _Planned, records: _Records, finished: _Finished
) -> RunResult:
    """Writes the history and the reports. Returns the result, with any failure to write them."""
    plan, tally, destinations = finished.plan, finished.tally, finished.destinations
    if not is_refused(finished.result.problems):
        records.history_writer.conclude(plan, tally)
        # `--changed` has no record of what the files that were carried over have read.
        watched = replace(plan, jobs=()) if planned.carried.earlier else plan
        record_inputs(workspace.host, watched, tally, finished.result, workspace.leads.parts_by_job)
    records.history_writer.close()

    result = publish(finished.result, destinations.including(records.folder.results))
    # The recording closes last, so that a run killed before it writes its reports can be resumed.
    records.recording.close(is_refused(result.problems))
    written = destinations.files.keys() - {destinations.keep}
    note_reports(plan, written)
    stale.remember(plan.root, planned.project.sources.invocation.words, written)
    return result

"""`run-tests`: settings -> list -> filter -> pre-scan -> plan -> schedule -> verdict -> report.

What few runs need is imported late, since imports are most of a short run.
"""

import functools
import importlib.util
import math
import os
import time
from dataclasses import replace

from testlanes.commands.planning import plan_for
from testlanes.commands.workspace import Workspace
from testlanes.execute.backend import Backend, LocalBackend
from testlanes.execute.host import Host
from testlanes.execute.launch.commands import find_program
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
from testlanes.features.resume.recording import Recording
from testlanes.features.stacks.deaths import child_stacks_hints
from testlanes.model.errors import SIGNAL_BASE, UsageError
from testlanes.model.events import Event, RunStarted
from testlanes.model.exit_code import is_refused, with_exit_code
from testlanes.model.placeholders import placeholders_in
from testlanes.model.plan import Plan
from testlanes.model.results import RunResult
from testlanes.model.settings import Settings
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
from testlanes.system import system


def run(workspace: Workspace, scopes: list[Scope]) -> int:
    host, leads, sources = workspace.host, workspace.leads, workspace.lister.project.sources
    settings = sources.run_settings([scope.lane for scope in scopes if scope.lane])
    Destinations.of(settings).clear(is_sure_to_run=False)
    _require_a_terminal(sources.invocation.pdb)
    plan, carried = _planned(workspace, scopes, settings.resume)
    project = workspace.lister.project
    plan = _checked(project, workspace, plan)
    all_rounds = repeated(plan)
    owed = carried.owed(all_rounds)
    place, slots = _backend_for(workspace, owed)
    leads.assign(all_rounds.jobs, needs_none=needs_no_lead(plan, slots) and not carried.earlier)
    plan = _with_notes_on_plugins(project, workspace, plan, slots)
    carried.notes += _what_plugins_miss(plan) if carried.tally.files else []
    backend = WithNodes(place, host, leads, bool(plan.settings.cluster))
    destinations = Destinations.of(plan.settings, plan.suites)
    destinations.clear()
    folder, began = RunFolder.create(plan.root), host.began
    host.logs = folder.logs.as_posix()
    host.control.log.keep_in(folder.debug_log)
    recording = Recording(project, host, folder, all_rounds, carried)
    folder.prune_others(plan.settings.keep_runs)
    plan = replace(plan, notes=plan.notes + folder.notes)
    verbosity = sources.invocation.verbosity
    patience = _PatienceWithReader(host, plan.settings)
    terminal = Terminal(plan.settings.color, verbosity, host.control.interrupt, patience.is_over)
    with terminal:
        opening = replace(plan, jobs=owed.jobs, notes=(*plan.notes, *carried.notes))
        terminal.handle(RunStarted(opening, slots, project.from_cwd(str(folder.logs))))
        terminal.show_failures(carried.tally.files.values())
        leads.start(slots)
        history_writer = HistoryWriter(all_rounds, carried.tally.files)

        def emit(event: Event) -> None:
            recording.handle(event)
            history_writer.handle(event)
            terminal.handle(event)

        backend.replay_ends({job: carried.tally.findings[job].parts for job in carried.tally.files})
        control, keep = host.control, recording.keep
        tally = Dispatcher(owed, backend, emit, control, began, carried.tally, keep).run()
        tally = folded(all_rounds, tally)
        tests_ended_at = time.time()
        leads.finish(plan, tally)
        plan = leads.with_junit_of_hooks(plan, tally)
        lost = save_lost_files(plan, tally, Copies(host.parts), folder.replaced, tests_ended_at)
        try:
            destinations = Destinations.of(plan.settings, plan.suites)
            result = recording.whole(_result(project, workspace, plan, tally, tuple(lost)))
        except UsageError:
            history_writer.close()
            recording.close(is_refused=True)
            raise
        if not is_refused(result.problems):
            history_writer.conclude(plan, tally)
            # Nobody has seen what the files that were carried over read.
            watched = replace(plan, jobs=()) if carried.earlier else plan
            record_inputs(host, watched, tally, result, leads.parts_by_job)
        history_writer.close()
        result = publish(result, destinations.including(folder.results))
        recording.close(is_refused(result.problems))
        written = destinations.files.keys() - {destinations.keep}
        note_reports(plan, written)
        stale.remember(plan.root, sources.invocation.words, written)
        terminal.summarize(result)
    if terminal.has_lost_its_reader and host.control.signals:
        return SIGNAL_BASE + host.control.signals[0]
    return result.exit_code


class _PatienceWithReader:
    """A run waits for the reader of its output, as under `| less`, until it is told to end."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self._host, self._settings = host, settings
        self._deadline = math.inf

    def is_over(self) -> bool:
        now, run_timeout = time.monotonic(), self._settings.run_timeout
        if self._host.control.signals or 0 < run_timeout < now - self._host.began:
            self._deadline = min(self._deadline, now + max(self._settings.grace, 1))
        return now > self._deadline


def _planned(workspace: Workspace, scopes: list[Scope], resumes: bool) -> tuple[Plan, Carried]:
    make_plan = functools.partial(plan_for, workspace, scopes)
    if not resumes:
        return plan_without_conftests(workspace.lister, scopes, make_plan), Carried()
    project = workspace.lister.locate(scopes[0].arguments or (), scopes[0].settings)
    return plan_resuming(project, make_plan)


def _what_plugins_miss(plan: Plan) -> list[str]:
    roles = [role for suite in plan.suites for role in suite.roles if role.calls_for_a_lead]
    names = ", ".join(dict.fromkeys(role.name for role in roles))
    note = (
        f"{names}: the tests that were carried over reach these only as reports. What their "
        "processes gathered or wrote in other ways, and their share of the time, may be missing"
    )
    return [note] if roles else []


def _checked(project: Project, workspace: Workspace, plan: Plan) -> Plan:
    plan = with_options_of_overrides(project, workspace.lister, plan)
    _require_supported_options(plan)
    _require_usable_wrappers(project, plan)
    if project.config.known:
        from testlanes.features.known.staleness import warnings_before

        plan = replace(plan, cautions=(*plan.cautions, *warnings_before(project, plan)))
    if not plan.partitions:
        return plan
    from testlanes.plan.partitions import require_sound_partitions

    notes = require_sound_partitions(project, workspace.lister.listings[0], plan)
    return replace(plan, notes=plan.notes + notes)


def _with_notes_on_plugins(project: Project, workspace: Workspace, plan: Plan, slots: int) -> Plan:
    of_plugins = dict.fromkeys([*require_sound_plugins(plan, slots), *role_cautions(plan)])
    roles = role_notes(plan) if project.sources.invocation.verbosity > 0 else ()
    return replace(
        plan,
        cautions=(*plan.cautions, *workspace.host.pool.cautions, *of_plugins),
        notes=(*plan.notes, *roles, *workspace.leads.notes()),
    )


def _result(
    project: Project, workspace: Workspace, plan: Plan, tally: Tally, lost: tuple[str, ...]
) -> RunResult:
    host, leads = workspace.host, workspace.leads
    lanes = plan.lanes
    if plan.shard:
        from testlanes.runner.collect_only import checked_for_emptiness

        lanes = tuple(checked_for_emptiness(project, host, plan, tally, lane) for lane in lanes)
    problems = [*leads.problems, *plugin_problems(plan, tally)]
    listings = workspace.lister.listings
    result = assemble(project, host, listings, replace(plan, lanes=lanes), tally, problems)
    in_leads = [fact for lead in leads.all for fact in lead.observed[HOOK_FAILED]]
    hints = (
        *failed_hooks(plan, tally, in_leads),
        *lost,
        *killed_services(result.files),
        *result.hints,
    )
    hints = *hints, *child_stacks_hints(plan, result)
    if project.config.known:
        from testlanes.features.known.staleness import warnings_after

        hints = *warnings_after(project, plan, tally), *hints
    return with_exit_code(replace(result, hints=hints, plugin_summary=leads.summary(tally)))


def _backend_for(workspace: Workspace, plan: Plan) -> tuple[Backend, int]:
    """The backend, and its slots if they are known before it opens."""
    if not plan.settings.cluster:
        worker = local_worker(workspace.host, workspace.lister.listings, plan)
        return LocalBackend(workspace.host, worker), worker.slots
    if importlib.util.find_spec("distributed") is None:
        raise UsageError(
            "--cluster needs Dask, which is not installed",
            "Install the cluster extra, here and on every worker: in a clone of testlanes, "
            "pip install '.[cluster]'. Or add Dask alone: pip install distributed.",
        )
    from testlanes.cluster.backend import ClusterBackend

    return ClusterBackend(workspace.host, plan), 0


def _require_a_terminal(wants_pdb: bool) -> None:
    if wants_pdb and not (os.isatty(0) and os.isatty(1)):
        raise UsageError(
            "--pdb needs a terminal, for both input and output",
            "Run it in one, with no pipe or redirection; over ssh or docker, pass -t.",
        )


def _require_supported_options(plan: Plan) -> None:
    for flag in (flag for suite in plan.suites for flag in suite.unsupported):
        if not (plan.settings.pdb and flag in ("--pdb", "--trace")):
            raise UsageError(
                f"pytest's addopts, PYTEST_ADDOPTS or pytest-args has {flag}, which run-tests "
                "cannot honour there",
                "Move it to the command line. For one run, unset the variable, or pass -o addopts=",
            )
    why = system.lacks.get("signal-timeouts")
    if why and any(job.settings.timeout_method == "signal" for job in plan.jobs):
        raise UsageError(why, "Set timeout-method to thread, or leave it out.")


def _require_usable_wrappers(project: Project, plan: Plan) -> None:
    for settings in {id(job.settings): job.settings for job in plan.jobs}.values():
        if not settings.wrapper or settings.cluster:
            continue
        program, path = settings.wrapper[0], settings.env.get("PATH")
        folders = project.sources.cwd, project.root
        if not placeholders_in(program) and not find_program(program, *folders, path=path):
            raise UsageError(
                f"the wrapper {program} cannot be found, or is not executable",
                "Install it, or correct its name or PATH.",
            )
        if "device_count" in placeholders_in(*settings.wrapper) and not settings.devices:
            raise UsageError(
                "the wrapper has {device_count}, but there is no pool to count devices in",
                "Pass --devices. Without real ones, any ids will do, as in --devices 0-3.",
            )

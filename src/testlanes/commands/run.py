"""`run-tests`: settings -> list -> filter -> pre-scan -> plan -> schedule -> verdict -> report."""

import os
from dataclasses import replace

from testlanes.execute.commands import find_program
from testlanes.features.changed.recording import note_reports, record_inputs
from testlanes.features.lead.leads import finish_leads, start_leads
from testlanes.features.lead.nodes import WithNodes
from testlanes.features.plugins.one_process import require_sound_plugins
from testlanes.model.errors import UsageError
from testlanes.model.events import Event, RunStarted
from testlanes.model.exit_code import is_refused, with_exit_code
from testlanes.model.placeholders import placeholders_in
from testlanes.model.plan import Plan
from testlanes.plan.partitions import require_sound_partitions
from testlanes.plan.planner import make_plan, with_options_of_overrides
from testlanes.plan.project import Workspace
from testlanes.plan.scope import Scope
from testlanes.report.terminal import Terminal
from testlanes.runner.assembly import assemble
from testlanes.runner.collect_only import checked_for_emptiness
from testlanes.runner.dispatcher import Dispatcher
from testlanes.runner.learning import Learner
from testlanes.runner.needs import backend_for
from testlanes.runner.repeats import folded, repeated
from testlanes.store import stale
from testlanes.store.publishing import Destinations, publish
from testlanes.store.runs import RunFolder
from testlanes.system import system


def run(workspace: Workspace, scopes: list[Scope]) -> int:
    lanes = [scope.lane for scope in scopes if scope.lane]
    Destinations.of(workspace.sources.run_settings(lanes)).clear(is_sure_to_run=False)
    _require_a_terminal(workspace)
    plan = with_options_of_overrides(workspace, make_plan(workspace, scopes))
    _require_supported_options(plan)
    _require_usable_wrappers(workspace, plan)
    plan = replace(plan, notes=plan.notes + require_sound_partitions(workspace, plan))
    backend, slots = backend_for(workspace, repeated(plan))
    workspace.leads.assign(repeated(plan).jobs)
    cautions = (
        *plan.cautions,
        *workspace.host.pool.cautions,
        *dict.fromkeys(require_sound_plugins(plan, slots)),
    )
    plan = replace(plan, cautions=cautions, notes=(*plan.notes, *workspace.leads.notes()))
    backend = WithNodes(backend, workspace.host, workspace.leads, bool(plan.settings.cluster))
    destinations = Destinations.of(plan.settings, plan.suites)
    destinations.clear()
    folder = RunFolder.create(plan.root, plan.settings.keep_runs)
    host = workspace.host
    host.logs = folder.logs.as_posix()
    host.control.log.keep_in(folder.debug_log)
    plan = replace(plan, notes=plan.notes + folder.notes)
    verbosity = workspace.sources.invocation.verbosity
    with Terminal(plan.settings.color, verbosity, host.control.interrupt) as terminal:
        all_rounds = repeated(plan)
        terminal.handle(RunStarted(all_rounds, slots, workspace.from_cwd(str(folder.logs))))
        start_leads(workspace, slots)
        learner = Learner(all_rounds)

        def emit(event: Event) -> None:
            learner.handle(event)
            terminal.handle(event)

        tally = Dispatcher(all_rounds, backend, emit, host.control, host.began).run()
        tally = folded(all_rounds, tally)
        finish_leads(workspace, plan, tally)
        checked = tuple(checked_for_emptiness(workspace, plan, tally, it) for it in plan.lanes)
        result = with_exit_code(assemble(workspace, replace(plan, lanes=checked), tally))
        if not is_refused(result.problems):
            learner.conclude(plan, tally)
            record_inputs(workspace, plan, tally, result)
        learner.close()
        result = publish(result, destinations.including(folder.results))
        written = destinations.files.keys() - {destinations.keep}
        note_reports(plan, written)
        stale.remember(plan.root, workspace.sources.invocation.words, written)
        terminal.summarize(result)
    return result.exit_code


def _require_a_terminal(workspace: Workspace) -> None:
    if workspace.sources.invocation.pdb and not (os.isatty(0) and os.isatty(1)):
        raise UsageError(
            "--pdb needs a terminal, for both input and output",
            "Run it in one, with no pipe or redirection; over ssh or docker, pass -t.",
        )


def _require_supported_options(plan: Plan) -> None:
    for flag in (flag for suite in plan.suites for flag in suite.unsupported):
        raise UsageError(
            f"pytest's addopts or PYTEST_ADDOPTS has {flag}, which run-tests cannot honour",
            "Remove it there. For one run, unset the variable, or pass: -- -o addopts=",
        )
    why = system.lacks.get("signal-timeouts")
    if why and any(job.settings.timeout_method == "signal" for job in plan.jobs):
        raise UsageError(why, "Set timeout-method to thread, or leave it out.")


def _require_usable_wrappers(workspace: Workspace, plan: Plan) -> None:
    for settings in {id(job.settings): job.settings for job in plan.jobs}.values():
        if not settings.wrapper or settings.cluster:
            continue
        program, path = settings.wrapper[0], settings.env.get("PATH")
        folders = workspace.sources.cwd, workspace.root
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

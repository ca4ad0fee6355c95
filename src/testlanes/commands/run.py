"""`run-tests`: settings -> list -> filter -> pre-scan -> plan -> schedule -> verdict -> report."""

from dataclasses import replace

from testlanes.execute.attempts import run_turn
from testlanes.execute.ledger import Ledger
from testlanes.execute.turn import Turn
from testlanes.model.control import StopLevel
from testlanes.model.errors import UsageError
from testlanes.model.events import RunStarted
from testlanes.model.exit_code import holds_tests, is_refused, with_exit_code
from testlanes.model.plan import Job, Placement, Plan
from testlanes.model.results import LaneResult
from testlanes.plan.partitions import require_sound_partitions
from testlanes.plan.planner import make_plan, with_options_of_overrides
from testlanes.plan.scope import Scope
from testlanes.plan.workspace import Workspace
from testlanes.report.terminal import Terminal
from testlanes.runner.assembly import assemble
from testlanes.runner.dispatcher import Dispatcher, Tally
from testlanes.runner.resources import backend_for
from testlanes.store import stale
from testlanes.store.history import History
from testlanes.store.publishing import Destinations, publish
from testlanes.store.runs import RunFolder


def run(workspace: Workspace, scopes: list[Scope]) -> int:
    lanes = [scope.lane for scope in scopes if scope.lane]
    Destinations.of(workspace.sources.run_settings(lanes)).clear()
    plan = with_options_of_overrides(workspace, make_plan(workspace, scopes))
    _require_supported_options(plan)
    plan = replace(plan, notes=plan.notes + require_sound_partitions(workspace, plan))
    backend, slots = backend_for(workspace, plan)
    destinations = Destinations.of(plan.settings, plan.suites)
    destinations.clear()
    folder = RunFolder.create(plan.root)
    workspace.host.logs = str(folder.logs)
    workspace.host.control.log.keep_in(folder.debug_log)
    plan = replace(plan, notes=plan.notes + folder.notes)
    verbosity = workspace.sources.invocation.verbosity
    with Terminal(plan.settings.color, verbosity, workspace.interrupt) as terminal:
        terminal.handle(RunStarted(plan, slots, workspace.from_cwd(str(folder.logs))))
        tally = Dispatcher(workspace, plan, backend, terminal.handle).run()
        checked = tuple(_checked_for_emptiness(workspace, plan, tally, it) for it in plan.lanes)
        result = with_exit_code(assemble(workspace, replace(plan, lanes=checked), tally, slots))
        if not is_refused(result.problems):
            History.update(plan, result)
        result = publish(result, destinations.including(folder.results))
        written = destinations.files.keys() - {destinations.keep}
        stale.remember(plan.root, workspace.sources.invocation.words, written)
        terminal.summarize(result)
    return result.exit_code


def _require_supported_options(plan: Plan) -> None:
    for flag in (flag for suite in plan.suites for flag in suite.unsupported):
        raise UsageError(
            f"pytest's addopts or PYTEST_ADDOPTS has {flag}, which run-tests cannot honour",
            "Remove it there. For one run, unset the variable, or pass: -- -o addopts=",
        )


def _checked_for_emptiness(
    workspace: Workspace, plan: Plan, tally: Tally, lane: LaneResult
) -> LaneResult:
    """A shard may be empty only if the whole is not, so an empty one looks for a test."""
    own = [file for file in tally.files.values() if file.lane == lane.name]
    if not plan.shard or lane.allow_empty or lane.emptied_by or any(map(holds_tests, own)):
        return lane
    others = [job for job in plan.other_shards if job.lane == lane.name]
    if any(_may_hold_tests(workspace, job) for job in others):
        return lane
    return replace(lane, emptied_by="pytest selects none in the files of any shard")


def _may_hold_tests(workspace: Workspace, job: Job) -> bool:
    if workspace.host.control.level > StopLevel.RUN:
        return True
    job = replace(job, survey=(), settings=replace(job.settings, retries=0))
    turn = run_turn(workspace.host, Turn(job, Ledger(job.settings), Placement(job=job.id)))
    return bool(turn.findings.collected) or turn.ledger.close(job).status.is_red

"""Tells an empty shard from an empty selection."""

from dataclasses import replace

from testlanes.execute.slot import Slots
from testlanes.execute.work import Unit
from testlanes.model.control import StopLevel
from testlanes.model.exit_code import holds_tests
from testlanes.model.plan import Job, Placement, Plan, RunRequest
from testlanes.model.results import LaneResult
from testlanes.plan.project import Workspace
from testlanes.runner.state import Tally


def checked_for_emptiness(
    workspace: Workspace, plan: Plan, tally: Tally, lane: LaneResult
) -> LaneResult:
    """A shard may be empty only if the whole is not, so an empty one looks for a test."""
    own = [file for file in tally.files.values() if file.lane == lane.name]
    if any(left.tests for left in plan.left_out if left.lane == lane.name):
        return lane
    if not plan.shard or lane.allow_empty or lane.emptied_by or any(map(holds_tests, own)):
        return lane
    others = [job for job in plan.other_shards if job.lane == lane.name]
    if any(_may_hold_tests(workspace, job) for job in others):
        return lane
    return replace(lane, emptied_by="pytest selects none in the files of any shard")


def _may_hold_tests(workspace: Workspace, job: Job) -> bool:
    if workspace.host.control.level > StopLevel.RUN:
        return True
    unit = Unit(
        job=replace(job, collect_only=()), request=RunRequest(), placement=Placement(reservation=0)
    )
    done = Slots(workspace.host).run(unit)
    return bool(done.findings.collected) or done.verdict is None or done.verdict.is_red

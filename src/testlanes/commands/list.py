"""`run-tests list`: the plan, without the run."""

from testlanes.model.errors import EmptySelection, ExitCode
from testlanes.model.exit_code import emptiness_messages
from testlanes.plan.planner import make_plan
from testlanes.plan.scope import Scope
from testlanes.plan.workspace import Workspace
from testlanes.report.overviews import show_plan


def show_selection(workspace: Workspace, scopes: list[Scope], why: bool, as_json: bool) -> int:
    plan = make_plan(workspace, scopes)
    show_plan(plan, why, as_json)
    empty = {lane.name: lane.emptied_by for lane in plan.lanes if lane.emptied_by}
    if messages := emptiness_messages(plan.lanes, empty):
        raise EmptySelection("\n".join(messages))
    return ExitCode.OK

"""`run-tests list`: the plan, without the run."""

from testlanes.model.errors import EmptySelection, ExitCode
from testlanes.model.invocation import Invocation
from testlanes.model.judgement import emptiness_message
from testlanes.pipeline.planning import make_plan, scopes_of_run
from testlanes.pipeline.workspace import opened


def list_files(invocation: Invocation, why: bool, as_json: bool) -> int:
    with opened(invocation) as workspace:
        scopes = scopes_of_run(workspace)
        # Imported now, while the template does its own imports.
        from testlanes.report.overviews import show_plan

        plan = make_plan(workspace, scopes)
    show_plan(plan, why, as_json)
    empty = [lane for lane in plan.lanes if lane.emptied_by and not lane.allow_empty]
    if empty:
        raise EmptySelection("\n".join(emptiness_message(it, it.emptied_by) for it in empty))
    return ExitCode.OK

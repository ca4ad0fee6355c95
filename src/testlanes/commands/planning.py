"""The plan that `run`, `list` and `bisect` share."""

import functools

from testlanes.commands.workspace import Workspace
from testlanes.features.changed.changes import leave_out_unchanged
from testlanes.model.plan import Plan
from testlanes.plan.planner import make_plan
from testlanes.plan.project import Project
from testlanes.plan.scope import Scope


def plan_for(workspace: Workspace, scopes: list[Scope]) -> tuple[Project, Plan]:
    lister = workspace.lister
    project = lister.locate(scopes[0].arguments or (), scopes[0].settings)
    changed = functools.partial(leave_out_unchanged, project, workspace.host, lister)
    return project, make_plan(project, lister, scopes, changed)

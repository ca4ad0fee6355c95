"""The plan that `run`, `list` and `bisect` share."""

from typing import Any

from testlanes.commands.workspace import Workspace
from testlanes.model.plan import Job, Plan
from testlanes.plan.choice import Choice
from testlanes.plan.planner import make_plan
from testlanes.plan.scope import Scope


def plan_for(workspace: Workspace, scopes: list[Scope], follows_history: bool = True) -> Plan:
    """Makes the plan. The steps that higher layers supply are imported only if they are needed."""
    lister = workspace.lister
    project = lister.locate(scopes[0].arguments or (), scopes[0].settings)

    def changed(*arguments: Any) -> list[Job]:
        from testlanes.features.changed.changes import leave_out_unchanged

        return leave_out_unchanged(project, workspace.host, lister, *arguments)

    def known(choices: list[Choice], jobs: list[Job]) -> list[Job]:
        if not project.config.known and project.sources.invocation.known != "only":
            return jobs
        from testlanes.features.known.planning import with_known

        return with_known(project, choices, jobs)

    def collect(jobs: list[Job]) -> list[list[bool] | None]:
        from testlanes.runner.collect_only import selections_with_tests

        return selections_with_tests(project, workspace.host, jobs)

    return make_plan(project, lister, scopes, known, changed, collect, follows_history)

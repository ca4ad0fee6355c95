"""`run-tests list`: the plan, without the run."""

import os
from dataclasses import replace
from pathlib import Path

from testlanes.commands.planning import plan_for
from testlanes.commands.workspace import Workspace
from testlanes.execute.facts.journal import nodeid_of
from testlanes.execute.host import Host
from testlanes.model.errors import CommandError, EmptySelection, ExitCode
from testlanes.model.exit_code import emptiness_messages
from testlanes.model.plan import Job, Plan
from testlanes.plan.project import Project
from testlanes.plan.scope import Scope
from testlanes.report.overviews import show_plan
from testlanes.runner.collect_only import collect
from testlanes.system import paths


def show_selection(
    workspace: Workspace, scopes: list[Scope], why: bool, with_tests: bool, as_json: bool
) -> int:
    plan = plan_for(workspace, scopes)
    project = workspace.lister.project
    empty = {lane.name: lane.emptied_by for lane in plan.lanes if lane.emptied_by}
    if with_tests:
        empty = _show_tests(project, workspace.host, plan, why, as_json) | empty
    else:
        if any(job.keyword for job in plan.jobs):
            note = "-k chooses among tests, so it drops no file here: pass --tests"
            plan = replace(plan, notes=(*plan.notes, note))
        show_plan(plan, why, as_json)
    if messages := emptiness_messages(plan.lanes, empty):
        raise EmptySelection("\n".join(messages))
    return ExitCode.OK


def _as_argument(job: Job, nodeid: str) -> str:
    """Returns the node id with its file's path from here, or its module's name under --pyargs."""
    _, separator, name = nodeid.partition("::")
    if "--pyargs" in job.settings.pytest_args:
        return paths.module_name(Path(os.path.abspath(job.target))) + separator + name
    return paths.slashed(job.target) + separator + name


def _show_tests(
    project: Project, host: Host, plan: Plan, why: bool, as_json: bool
) -> dict[str | None, str]:
    """Collects and prints the selected tests. Returns a reason for each lane that has none."""
    jobs = [replace(job, collect_only=()) for job in plan.jobs]
    tally = collect(project, host, jobs)
    tests = {job.id: list(map(nodeid_of, tally.findings[job.id].collected)) for job in jobs}
    pasteable = {job.id: [_as_argument(job, it) for it in tests[job.id]] for job in jobs}
    show_plan(plan, why, as_json, tests if as_json else pasteable)
    errors = [problem.message for problem in tally.problems]
    for _, file in sorted(tally.files.items()):
        if file.status.is_red:
            errors.append(f"{file.path}: {file.fault.message if file.fault else file.message}")
    if errors:
        raise CommandError("\n".join(errors), "Their tests are missing from the list.")
    with_tests = {job.lane for job in jobs if tests[job.id]}
    with_tests |= {left.lane for left in plan.left_out if left.tests}
    lanes = [lane.name for lane in plan.lanes if lane.name not in with_tests and not plan.shard]
    return dict.fromkeys(lanes, "pytest selects none in its files")

"""`run-tests bisect`: why a test has one outcome alone, and another after other tests."""

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from testlanes.commands.planning import plan_for
from testlanes.commands.workspace import opened
from testlanes.execute.host import Host
from testlanes.features.bisect.search import Conclusion, search
from testlanes.features.bisect.trials import NOT_COLLECTED, Suspect, Trials
from testlanes.model.checks import Bisection
from testlanes.model.errors import ExitCode, UsageError, suggest
from testlanes.model.invocation import Invocation
from testlanes.model.plan import Job, Plan, Worker
from testlanes.plan.project import Project
from testlanes.plan.scope import scopes_of_run
from testlanes.report.overviews import show_bisection, show_progress
from testlanes.runner.needs import Needs


def bisect(invocation: Invocation, node_id: str, as_json: bool) -> int:
    target, separator, name = node_id.partition("::")
    if not separator:
        raise UsageError(
            f"{node_id} is not a test's node id",
            "Write FILE::TEST, as `run-tests list --tests` does.",
        )
    # `--changed` is turned off, since a file that has not changed may be the culprit.
    invocation = replace(invocation, flags=invocation.flags | {"changed": False})
    with opened(invocation) as workspace:
        plan = plan_for(workspace, scopes_of_run(workspace.lister))
        project = workspace.lister.project
        known: list[str] = []
        for job in _jobs_of(project, plan, target):
            trials = _trials(workspace.host, plan, job, name)
            conclusion = _search(plan, job, trials)
            if conclusion.verdict != "same" or conclusion.alone != NOT_COLLECTED:
                found = _bisection(plan, node_id, conclusion, trials)
                show_bisection(found, as_json, plan.settings.color)
                return ExitCode.OK if found.culprits else ExitCode.FAILED
            known += [f"{target}::{it}" for it in trials.known_names]
        hint = suggest(node_id, known) or "No test of that file is selected."
        raise UsageError(f"no such test is selected: {node_id}", hint)


def _jobs_of(project: Project, plan: Plan, target: str) -> list[Job]:
    """Returns the file's job in each lane that has it. `target` starts from here or the root."""
    path = project.relative(project.absolute(target)) if os.path.exists(target) else target
    if jobs := [job for job in sorted(plan.jobs, key=lambda job: job.id) if job.path == path]:
        return jobs
    if left := next((left for left in plan.left_out if left.path == path), None):
        raise UsageError(f"{path} is left out: {left.step}: {left.reason}", "Widen the selection.")
    hint = suggest(path, (job.path for job in plan.jobs))
    raise UsageError(f"{target} is not a test file of the suite", hint)


def _trials(host: Host, plan: Plan, job: Job, name: str) -> Trials:
    needs = Needs(plan)
    needs.add_worker(Worker(slots=1, devices=host.find_pool(plan.settings).ids))
    show = functools.partial(show_progress, color=plan.settings.color)
    if job.settings.wrapper:
        show("each trial runs without the wrapper")
    settings = replace(job.settings, wrapper=(), split=False, preload=())
    job = replace(job, settings=settings, auto_preload=())
    return Trials(host, job, name, needs.guess(job).devices, show)


def _search(plan: Plan, job: Job, trials: Trials) -> Conclusion[Suspect]:
    """Suspects the file's earlier tests, then the other files' imports, then their tests too."""
    lane = sorted((it for it in plan.jobs if it.lane == job.lane), key=lambda it: it.id)
    others = [other.target for other in lane if other.path != job.path]
    imports = [Suspect(target) for target in others]
    suspects: list[Callable[[], list[Suspect]]] = [
        lambda: trials.tests_before([]),
        lambda: imports,
        lambda: [*imports, *trials.tests_before(others)] if others else [],
    ]
    return search(trials.outcome_after, suspects)


def _bisection(plan: Plan, test: str, found: Conclusion[Suspect], trials: Trials) -> Bisection:
    culprits = found.culprits
    names = [str(cause) if cause.key else f"the import of {cause}" for cause in culprits]
    change = f"{test}: {found.alone} alone, but {found.in_company} after"
    messages = {
        "one": f"{change} {''.join(names)}",
        "two": f"{change} two culprits together: {' and '.join(names)}",
        "many": f"{change} the rest of the suite. It takes more than two culprits together.",
        "flaky": f"{test} is flaky: runs that are alike differ. --repeat N gives its rate.",
        "same": f"{test} is the same everywhere: {found.alone} alone, in its file, "
        "and after the rest of the suite",
    }
    file_ids = {job.target: job.file_id(plan.root) for job in plan.jobs}
    kind: Literal["test", "import"] = "test" if culprits and culprits[0].key else "import"
    return Bisection(
        test=test,
        verdict=kind if found.verdict == "one" else found.verdict,
        culprit=str(culprits[0]) if found.verdict == "one" else None,
        culprits=tuple(map(str, culprits)),
        alone=found.alone,
        in_company=found.in_company,
        message=messages[found.verdict],
        command=trials.command(culprits, file_ids) if culprits else "",
        runs=trials.runs,
    )

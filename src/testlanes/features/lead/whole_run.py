"""A run of one process is a whole pytest session, and needs no lead, unless that process dies.

If the arguments name one file, not even the listing imports its conftests.
"""

import os
from collections.abc import Callable
from dataclasses import replace

from testlanes.features.lead import SUMMED_UP, SUMS_UP
from testlanes.features.plugins.one_process import is_one_process
from testlanes.model.errors import UsageError
from testlanes.model.plan import Job, Plan
from testlanes.plan.lister import Lister
from testlanes.plan.scope import Scope
from testlanes.runner.state import Tally


def plan_without_conftests(
    lister: Lister, scopes: list[Scope], make_plan: Callable[[], Plan]
) -> Plan:
    """Wherever that leaves a doubt, the suite is listed again, with them."""
    if not _names_one_file(lister, scopes):
        return make_plan()
    lister.skips_conftests = True
    try:
        plan = make_plan()
        settings = plan.settings
        if can_be_whole(plan, slots=settings.jobs or (2 if settings.devices else 1)):
            return plan
    except UsageError:
        pass
    lister.load_conftests()
    return make_plan()


def can_be_whole(plan: Plan, slots: int) -> bool:
    def is_plain(job: Job) -> bool:
        # A lead that takes over has not heard what a plugin gathered in the processes before it.
        may_end_green_later = job.settings.retries or job.known
        needs_its_lead = may_end_green_later and job.suite.lead.needs_workers
        return not (needs_its_lead or job.settings.lead == "always" or job.settings.wrapper)

    settings, lanes = plan.settings, {job.lane for job in plan.jobs}
    if len(lanes) != 1 or settings.cluster or settings.repeat > 1:
        return False
    # Files that differ in a setting do not share a process.
    are_alike = all(job.settings is plan.jobs[0].settings for job in plan.jobs)
    return are_alike and all(map(is_plain, plan.jobs)) and is_one_process(plan.jobs, slots)


def summary_of(tally: Tally) -> str | None:
    """What plugins have printed at its end. None if no one process has seen the whole run."""
    attempts = [attempt for file in tally.files.values() for attempt in file.attempts]
    ends = [it for it in attempts if it.exit_code is not None or it.signal]
    summaries = [text for it in tally.findings.values() for text in it.observed(SUMMED_UP)]
    # Its plugins have taken such a test for a pass.
    is_overruled = any(it.fails_by_passing for file in tally.files.values() for it in file.tests)
    return summaries[0] if len(ends) == len(summaries) == 1 and not is_overruled else None


def with_conftests(lister: Lister, plan: Plan, tally: Tally) -> Plan:
    """After all, if they may want a lead. It raises for an argument that none of them knows."""
    (job,) = plan.jobs
    answers = tally.findings[job.id].observed(SUMS_UP)
    if answers and not any(answers) and not job.suite.lead.is_wanted:
        return plan
    lister.load_conftests(has_run=True)
    suite = lister.listing(job.arguments, job.settings).options
    return replace(plan, jobs=(replace(job, suite=suite),))


def _names_one_file(lister: Lister, scopes: list[Scope]) -> bool:
    invocation, (scope, *others) = lister.project.sources.invocation, scopes
    files = {argument.partition("::")[0] for argument in scope.arguments or ()}
    # These are judged by what the conftests hold, or by the whole suite's files.
    if others or invocation.shard or scope.settings.changed or scope.settings.include_files:
        return False
    return len(files) == 1 and all(it.endswith(".py") and os.path.isfile(it) for it in files)

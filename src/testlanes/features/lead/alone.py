"""A run that needs only one process is a plain pytest session, and most often needs no lead.

If the arguments name one file, not even the listing imports its conftests.
"""

import os
import re
from collections.abc import Callable

from testlanes.execute.facts.evidence import text_of
from testlanes.features.lead import PLUGIN_SUMMARY
from testlanes.features.plugins.one_process import is_one_process, processes_ended
from testlanes.model.errors import UsageError
from testlanes.model.plan import Job, Listing, Plan
from testlanes.plan.lister import Lister
from testlanes.plan.scope import Scope
from testlanes.runner.state import Tally

# A conftest with one of these words is imported by the listing after all, to get its role.
_MAY_GATHER_FROM_WORKERS = re.compile(r"\b(pytest_testnodedown|workeroutput)\b")


def plan_without_conftests(
    lister: Lister, scopes: list[Scope], make_plan: Callable[[], Plan]
) -> Plan:
    """Plans a run of one file without importing conftests. In any doubt, lists again with them."""
    if not _names_one_file(lister, scopes):
        return make_plan()
    lister.skips_conftests = True
    try:
        plan = make_plan()
        settings = plan.settings
        slots = settings.jobs or (2 if settings.devices else 1)
        if needs_no_lead(plan, slots) and all(map(_is_reliable_without_conftests, lister.listings)):
            return plan
    except UsageError:
        pass
    lister.load_conftests()
    return make_plan()


def needs_no_lead(plan: Plan, slots: int) -> bool:
    """Returns whether one process is to have all the tests, and no plugin gathers over a crash."""

    def can_do_without(job: Job) -> bool:
        # Only the runner knows how a known failure has ended, and only a lead can get that from it.
        if job.known and job.suite.lead.is_wanted:
            return False
        return not (job.suite.lead.gathers or job.settings.lead == "always" or job.settings.wrapper)

    settings, lanes = plan.settings, {job.lane for job in plan.jobs}
    if len(lanes) != 1 or settings.cluster or settings.repeat > 1:
        return False
    # Files that differ in a setting do not share a process.
    are_alike = all(job.settings is plan.jobs[0].settings for job in plan.jobs)
    return are_alike and all(map(can_do_without, plan.jobs)) and is_one_process(plan.jobs, slots)


def summary_of(tally: Tally) -> str:
    """Returns what plugins have printed at the end of each process."""
    findings = tally.findings.values()
    summaries = [text for found in findings for text in found.observed(PLUGIN_SUMMARY) if text]
    processes = processes_ended(tally.files.values())
    if summaries and processes > 1:
        summaries.append(
            f"The tests took {processes} processes, and each that ended has summed up only its "
            "own. For one summary of all, pass --lead always."
        )
    return "\n\n".join(summaries)


def _is_reliable_without_conftests(listing: Listing) -> bool:
    text = "".join(map(text_of, listing.conftests))
    # An option that no conftest spells is likely a typo, for which a listing has the best message.
    flags = [option.partition("=")[0] for option in listing.dropped_options]
    # A second file would come from an option's value that was taken for a path.
    is_understood = all(flag in text for flag in flags) and len(listing.files) <= 1
    return is_understood and not _MAY_GATHER_FROM_WORKERS.search(text)


def _names_one_file(lister: Lister, scopes: list[Scope]) -> bool:
    invocation, (scope, *others) = lister.project.sources.invocation, scopes
    files = {argument.partition("::")[0] for argument in scope.arguments or ()}
    # Lanes, shards, `--changed` and `include-files` need the conftests or the whole suite's files.
    if others or invocation.shard or scope.settings.changed or scope.settings.include_files:
        return False
    return len(files) == 1 and all(it.endswith(".py") and os.path.isfile(it) for it in files)

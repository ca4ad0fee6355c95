"""Which leads a run has, and which of them each file's processes belong to."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from testlanes.child.protocol import FinalResults
from testlanes.execute.host import Host
from testlanes.features.lead.process import Lead
from testlanes.model.errors import UsageError
from testlanes.model.plan import Job, LeadRequirements, SuiteOptions
from testlanes.model.settings import Settings


class Leads:
    """One serves all lanes, unless they give its plugins different options."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.all: list[Lead] = []
        self.by_job: dict[int, Lead] = {}

    def serving(self, arguments: Sequence[str], settings: Settings, suite: SuiteOptions) -> Lead:
        for lead in self.all:
            if _covers(lead.requirements, suite.lead):
                return lead
        name = f"lead-{len(self.all) + 1}" if self.all else "lead"
        self.all.append(Lead(self._host, name, arguments, settings, suite))
        return self.all[-1]

    def assign(self, jobs: Sequence[Job]) -> None:
        def demand(job: Job) -> tuple[int, int]:
            return -len(job.suite.lead.report_values), -len(job.suite.lead.plugins)

        for job in sorted(jobs, key=demand):
            mode, requirements = job.settings.lead, job.suite.lead
            if mode == "always" or (mode == "auto" and requirements.is_wanted):
                lead = self.by_job[job.id] = self.serving(job.arguments, job.settings, job.suite)
                needs_workers = (
                    lead.requirements.needs_workers
                    or requirements.needs_workers
                    or mode == "always"
                )
                if needs_workers != lead.requirements.needs_workers:
                    lead.requirements = replace(lead.requirements, needs_workers=True)
        self._require_separate_outputs()

    def notes(self) -> Iterator[str]:
        for lead in self.all:
            if lead.requirements.starts_late and lead.requirements.needs_workers:
                yield (
                    f"the lead starts after the tests, since {lead.requirements.holds} may hold "
                    "what they need. So a plugin's report has the wrong total time."
                )

    def close(self) -> None:
        """One that has started, for a run that then did not, still ends its session."""
        for lead in self.all:
            if lead.is_alive and not self._host.control.signals[1:]:
                lead.finish(FinalResults(is_complete=False), workers=1)
            lead.close()

    def _require_separate_outputs(self) -> None:
        for one, other in itertools.combinations(self.all, 2):
            for plugin, paths in set(one.requirements.outputs) & set(other.requirements.outputs):
                values = [
                    {*lead.requirements.setup_values, *lead.requirements.report_values}
                    for lead in (one, other)
                ]
                names = sorted({name for name, _ in values[0] ^ values[1]})
                difference = ", ".join(names) or "their conftests"
                raise UsageError(
                    f"{plugin} would write {paths or 'its report'} twice, each time with a part of "
                    f"the tests, since lanes or overrides differ in {difference}",
                    "Give each its own path in its pytest-args, or run one lane at a time.",
                )


def _covers(lead: LeadRequirements, requirements: LeadRequirements) -> bool:
    is_same_setup = lead.setup_values == requirements.setup_values and {*requirements.sets_up} <= {
        *lead.sets_up
    }
    return (
        (is_same_setup or not requirements.sets_up)
        and {*requirements.report_values} <= {*lead.report_values}
        and bool(lead.plugins or not requirements.plugins)
    )

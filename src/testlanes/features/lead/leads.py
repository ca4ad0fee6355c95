"""Which leads a run has, which files each serves, and the final results that each gets."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from testlanes.child.protocol import JUNIT_SET_BY_A_HOOK, REPORTS_SUFFIX
from testlanes.execute.connection import Connection
from testlanes.execute.host import Host
from testlanes.features.lead.alone import summary_of
from testlanes.features.lead.messages import FinalFile, FinalResults, FinalTest
from testlanes.features.lead.process import Lead, connect
from testlanes.model.control import Stopped
from testlanes.model.errors import UsageError
from testlanes.model.plan import Job, LeadRequirements, Plan, SuiteOptions
from testlanes.model.results import PRE_SCAN, CaseResult, FileResult, Outcome, Problem, Status
from testlanes.model.settings import Settings
from testlanes.runner.state import Tally

_MAX_REPEATS_OF_A_WARNING = 100


class Leads:
    """A run's leads. Lanes share a lead, unless they give its plugins different options."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.all: list[Lead] = []
        self.by_job: dict[int, Lead] = {}
        # The run's only process has no lead, and reports its plugins' summaries itself.
        self.is_alone = False
        # A likely lead that imports the conftests beside the listing, with its paths and settings.
        self._early_start: tuple[object, Connection] | None = None

    @property
    def problems(self) -> list[Problem]:
        return [lead.problem for lead in self.all if lead.problem]

    def summary(self, tally: Tally) -> str:
        """Returns what plugins have printed at the end of the run."""
        if self.is_alone:
            return summary_of(tally)
        return "\n\n".join(lead.summary for lead in self.all if lead.summary)

    @property
    def parts_by_job(self) -> dict[int, str]:
        return {job: lead.part for job, lead in self.by_job.items()}

    def start_early(self, paths: Sequence[str], settings: Settings) -> None:
        if not (self.all or self._early_start):
            connection = connect(self._host, "lead", paths, settings, loads_conftests=True)
            self._early_start = (tuple(paths), settings), connection

    def lead_for(self, arguments: Sequence[str], settings: Settings, suite: SuiteOptions) -> Lead:
        for lead in self.all:
            if _covers(lead.requirements, suite.lead):
                # Another lane may have other conftests.
                lead.roles = {role.name: role for role in suite.roles} | lead.roles
                return lead
        name = f"lead-{len(self.all) + 1}" if self.all else "lead"
        connection = None
        if self._early_start and self._early_start[0] == (tuple(arguments), settings):
            connection, self._early_start = self._early_start[1], None
        self._drop_early_start()
        self.all.append(Lead(self._host, name, arguments, settings, suite, connection))
        return self.all[-1]

    def assign(self, jobs: Sequence[Job], needs_none: bool) -> None:
        """Gives each job that wants a lead its lead, unless the run can do without any."""
        if needs_none and not self.all:
            job = jobs[0]
            wants_one = job.settings.lead == "auto" and job.suite.lead.is_wanted
            self.is_alone = wants_one or job.suite.lacks_conftests
            if self.is_alone:
                return

        def most_reports_first(job: Job) -> tuple[int, int]:
            return -len(job.suite.lead.report_values), -len(job.suite.lead.plugins)

        for job in sorted(jobs, key=most_reports_first):
            mode, requirements = job.settings.lead, job.suite.lead
            if mode == "always" or (mode == "auto" and requirements.is_wanted):
                lead = self.by_job[job.id] = self.lead_for(job.arguments, job.settings, job.suite)
                if requirements.needs_workers or mode == "always":
                    lead.requirements = replace(lead.requirements, needs_workers=True)
        self._require_separate_outputs()

    def notes(self) -> Iterator[str]:
        for lead in self.all:
            if lead.requirements.starts_late and lead.requirements.needs_workers:
                yield (
                    f"the lead starts after the tests, since {lead.requirements.holds} may hold "
                    "what they need. So a plugin's report has the wrong total time."
                )

    def start(self, slots: int) -> None:
        self._drop_early_start()
        for lead in self.all:
            if lead.requirements.starts_late:
                continue
            with contextlib.suppress(Stopped):
                # With one job, nobody has said that two processes may import a conftest at once.
                if lead.requirements.is_awaited or slots == 1:
                    lead.start(max(slots, 1))
                else:
                    lead.launch(max(slots, 1))

    def finish(self, plan: Plan, tally: Tally) -> None:
        for lead in self.all:
            if self._was_signalled_twice():
                return
            jobs = [job for job in plan.jobs if self.by_job.get(job.id) is lead]
            jobs.sort(key=lambda job: job.id)
            with contextlib.suppress(Stopped):
                lead.finish(_final_results(self._host, plan, jobs, tally), max(tally.slots, 1))

    def with_junit_of_hooks(self, plan: Plan, tally: Tally) -> Plan:
        """Returns the plan with the JUnit options that hooks have set where the listing could not.

        Such hooks run in a lead, which is no worker, or in conftests that the listing skipped.
        """
        by_suite: dict[SuiteOptions, SuiteOptions] = {}
        for job in {id(job.suite): job for job in reversed(plan.jobs)}.values():
            facts = []
            if lead := self.by_job.get(job.id):
                facts = lead.observed[JUNIT_SET_BY_A_HOOK]
            elif self.is_alone:
                facts = tally.findings[job.id].observed(JUNIT_SET_BY_A_HOOK)
            by_suite[job.suite] = replace(job.suite, **facts[0]) if facts else job.suite
        return replace(plan, suites=tuple(by_suite.get(suite, suite) for suite in plan.suites))

    def close(self) -> None:
        """Releases the leads. A lead that started for a run which never began ends its session."""
        self._drop_early_start()
        for lead in self.all:
            if lead.is_alive and not self._was_signalled_twice():
                lead.finish(FinalResults(is_complete=False), workers=1)
            lead.close()

    def _was_signalled_twice(self) -> bool:
        return len(self._host.control.signals) > 1

    def _drop_early_start(self) -> None:
        if self._early_start:
            self._early_start[1].release()
            self._early_start = None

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


def _covers(lead: LeadRequirements, wanted: LeadRequirements) -> bool:
    has_same_values = lead.setup_values == wanted.setup_values
    is_same_setup = has_same_values and {*wanted.sets_up} <= {*lead.sets_up}
    return (
        (is_same_setup or not wanted.sets_up)
        and {*wanted.report_values} <= {*lead.report_values}
        and bool(lead.plugins or not wanted.plugins)
    )


def _final_results(host: Host, plan: Plan, jobs: Sequence[Job], tally: Tally) -> FinalResults:
    results = [tally.files[job.id] for job in jobs]
    lanes_of_test = Counter(it for file in results for it in {test.nodeid for test in file.tests})
    ran = {job.path for job in jobs}
    is_narrowed = any(job.last_failed or job.piece for job in jobs)
    is_narrowed = is_narrowed or any(file.masked for file in results)
    keywords = {job.keyword for job in jobs}
    return FinalResults(
        files=[_final_file(host, job, tally, lanes_of_test) for job in jobs],
        conftests=list(dict.fromkeys(it for job in jobs for it in job.suite.lead.conftests)),
        arguments=list(dict.fromkeys(it for job in jobs for it in job.arguments)),
        keyword=keywords.pop() if len(keywords) == 1 and not is_narrowed else "",
        is_complete=not any(
            file.status is Status.NOT_RUN or file.fault or file.counts[Outcome.NOT_RUN]
            for file in results
        ),
        has_deselected=is_narrowed
        or any(left.step == PRE_SCAN and left.path not in ran for left in plan.left_out),
    )


def _final_file(host: Host, job: Job, tally: Tally, lanes_of_test: Counter[str]) -> FinalFile:
    file = tally.files[job.id]
    failure = ""
    if file.fault:
        failure = _text(file.fault.status.value, file.fault.message, file.fault.detail)
    elif file.status.is_red and not file.tests:
        failure = _text(file.status.value, file.message)
    return FinalFile(
        nodeid=job.file_id(host.root),
        tests=[
            _final_test(host, file, test, is_shared=lanes_of_test[test.nodeid] > 1)
            for test in file.tests
        ],
        failure=failure,
        skip_reason=file.message if file.status is Status.SKIPPED else None,
        warnings=[
            (warning.message, warning.location, warning.nodeid)
            for warning in tally.findings[job.id].warnings
            for _ in range(min(warning.count, _MAX_REPEATS_OF_A_WARNING))
        ],
    )


def _final_test(host: Host, file: FileResult, test: CaseResult, is_shared: bool) -> FinalTest:
    reports = ""
    if test.attempt is not None:
        unit = Path(file.attempts[test.attempt].log).stem
        reports = os.path.join(host.parts, unit + REPORTS_SUFFIX)
    outcome = test.outcome
    return FinalTest(
        nodeid=test.nodeid,
        # Plugins would take two lanes' results for one test. xdist marks a group in the same way.
        suffix=f"@{file.lane}" if is_shared else "",
        outcome=outcome.value,
        is_red=outcome.is_red,
        text=_text(outcome.value, test.message, test.detail) if outcome.is_red else test.message,
        duration=test.duration,
        reports=reports,
    )


def _text(status: str, message: str, detail: str = "") -> str:
    return f"{status}: {message}\n\n{detail}".strip()

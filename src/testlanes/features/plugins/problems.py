"""What only the run can show to have gone wrong with a plugin that needs one process."""

from collections.abc import Iterator

from testlanes.features.plugins.dependencies import dependencies_in
from testlanes.features.plugins.refusals import ONE_PROCESS, is_one_process
from testlanes.model.errors import ExitCode
from testlanes.model.plan import Job, Plan
from testlanes.model.results import Outcome, Problem
from testlanes.runner.state import Tally


def plugin_problems(plan: Plan, tally: Tally) -> Iterator[Problem]:
    for message in (*_lost_benchmarks(plan, tally), *list(_needless_skips(plan, tally))[:5]):
        yield Problem(exit_code=ExitCode.FAILED, message=message)


def _lost_benchmarks(plan: Plan, tally: Tally) -> Iterator[str]:
    saving = [job for job in plan.jobs if job.suite.one_process_plugins.benchmark_saving]
    for lane in dict.fromkeys(job.lane for job in saving):
        own = [job for job in saving if job.lane == lane]
        if (count := sum(tally.findings[job.id].processes_with_benchmarks for job in own)) > 1:
            flag = own[0].suite.one_process_plugins.benchmark_saving
            yield (
                f"benchmarks ran in {count} processes, so what {flag} has saved is incomplete. "
                f"{ONE_PROCESS}"
            )


def _needless_skips(plan: Plan, tally: Tally) -> Iterator[str]:
    for job in plan.jobs:
        missed = tally.findings[job.id].missed_dependencies
        lane = [other for other in plan.jobs if other.lane == job.lane] if missed else []
        if not missed or _had_one_process(lane, tally):
            continue
        for test in tally.files[job.id].tests:
            name = missed.get(test.nodeid) if test.outcome is Outcome.SKIPPED else None
            if name and any(_has_passed(name, other, job, test.attempt, tally) for other in lane):
                yield (
                    f"{test.nodeid} was skipped, because it depends on {name}, which passed in "
                    f"another process. {ONE_PROCESS}"
                )


def _had_one_process(jobs: list[Job], tally: Tally) -> bool:
    attempts = [attempt for job in jobs for attempt in tally.files[job.id].attempts]
    exits = sum(attempt.exit_code is not None or bool(attempt.signal) for attempt in attempts)
    return is_one_process(jobs, tally.slots) and exits <= 1


def _has_passed(name: str, job: Job, asker: Job, attempt: int | None, tally: Tally) -> bool:
    """Whether a test of that name has passed in the job's file, in another process."""
    passed = [
        test.nodeid
        for test in tally.files[job.id].tests
        if test.outcome in (Outcome.PASSED, Outcome.FLAKY)
        and (job is not asker or test.attempt != attempt)
    ]
    is_by_id = name in passed or (job is asker and any(it.endswith(f"::{name}") for it in passed))
    return is_by_id or (bool(passed) and name in dependencies_in(job.target).names)

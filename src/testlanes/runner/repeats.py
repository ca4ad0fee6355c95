"""`--repeat`: each file is run as several jobs, whose results are then folded into one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from testlanes.execute.work import Findings
from testlanes.model.errors import UsageError
from testlanes.model.plan import Plan
from testlanes.model.results import CaseResult, FileResult, Outcome, Repeats, Status
from testlanes.model.wording import device_name
from testlanes.runner.state import Tally

MAX_JOBS = 200_000


def repeated(plan: Plan) -> Plan:
    """Returns the plan with a job for each round of each file. The first round keeps its ids."""
    times = plan.settings.repeat
    if times > 1 and times * len(plan.jobs) > MAX_JOBS:
        raise UsageError(
            f"--repeat {times} would run {times * len(plan.jobs):,} files, over {MAX_JOBS:,}",
            "Repeat less often, or select fewer files.",
        )
    # New ids derive from the old ones, not from the jobs' order, which follows the history.
    step = max((job.id for job in plan.jobs), default=0) + 1
    more = [
        replace(job, id=job.id + round * step, round=round)
        for round in range(1, times)
        for job in plan.jobs
    ]
    return replace(plan, jobs=(*plan.jobs, *more))


def folded(all_rounds: Plan, tally: Tally) -> Tally:
    if all_rounds.settings.repeat == 1:
        return tally
    rounds: dict[object, list[int]] = defaultdict(list)
    for job in all_rounds.jobs:
        rounds[job.lane, job.path].append(job.id)
    files, findings = {}, {}
    # Under a spread mask, a file's node ids depend on the device that it gets.
    settings = all_rounds.settings
    are_ids_fixed = not (settings.has_shard_mask and (settings.devices or settings.cluster))
    for ids in rounds.values():
        files[ids[0]] = folded_file([tally.files[number] for number in ids], are_ids_fixed)
        findings[ids[0]] = Findings()
        for number in ids:
            findings[ids[0]].add(tally.findings[number])
        # A limit on warnings is for one go through the suite.
        findings[ids[0]].warnings = tally.findings[ids[0]].warnings
    return replace(tally, files=files, findings=findings)


def folded_file(rounds: Sequence[FileResult], are_ids_fixed: bool) -> FileResult:
    attempts = tuple(attempt for file in rounds for attempt in file.attempts)
    tries: dict[tuple[str, int], list[CaseResult]] = defaultdict(list)
    offset = 0
    for file in rounds:
        seen: Counter[str] = Counter()
        for test in file.tests:
            # Two tests of a file may have one node id.
            seen[test.nodeid] += 1
            tries[test.nodeid, seen[test.nodeid]].append(test.after_attempts(offset))
        offset += len(file.attempts)
    whole = replace(
        min(rounds, key=lambda file: file.status.rank),
        attempts=attempts,
        duration=round(sum(file.duration for file in rounds), 6),
        fault=next((file.fault for file in rounds if file.fault), None),
    )
    whole = replace(whole, tests=tuple(_folded_test(each, whole) for each in tries.values()))
    if whole.status.is_red:
        return whole
    if not whole.tests and whole.status is Status.PASSED:
        # Under `trust-exit-code`, a file passes without any test result.
        runs = sum(file.status is Status.PASSED for file in rounds)
        if runs == len(rounds):
            return whole
        return _as_not_run(whole, f"it {_ran_only(runs, len(rounds))}")
    shortfalls = [
        _shortfall(each, len(rounds) if are_ids_fixed else len(each)) for each in tries.values()
    ]
    if not any(shortfalls):
        return whole
    tests = tuple(
        replace(test, outcome=Outcome.NOT_RUN, message=why) if why else test
        for test, why in zip(whole.tests, shortfalls, strict=True)
    )
    first = next(test for test in tests if test.outcome is Outcome.NOT_RUN)
    return _as_not_run(replace(whole, tests=tests), f"{first.nodeid} {first.message}")


def _shortfall(tries: Sequence[CaseResult], times: int) -> str:
    """Returns why a test ran less often than asked, if so. An always skipped test is fine."""
    runs = sum(test.outcome is not Outcome.SKIPPED for test in tries)
    if runs in (0, times):
        return ""
    otherwise = "skipped" if len(tries) == times else "not collected"
    return f"{_ran_only(runs, times)}, and was {otherwise} in the others"


def _ran_only(runs: int, times: int) -> str:
    return f"ran only {runs:,} of {times:,} times"


def _as_not_run(file: FileResult, why: str) -> FileResult:
    return replace(file, status=Status.NOT_RUN, message=why)


def _folded_test(tries: Sequence[CaseResult], file: FileResult) -> CaseResult:
    ran = [test for test in tries if test.outcome is not Outcome.NOT_RUN]
    failed = [test for test in ran if test.outcome.is_failure]
    flaky = [test for test in ran if test.outcome is Outcome.FLAKY]
    devices = Counter(device for test in failed for device in _devices(test, file))
    repeats = Repeats(
        runs=len(ran),
        failures=len(failed),
        failures_by_device=dict(sorted(devices.items())),
        known_passes=sum(test.known.has_passed for test in ran if test.known),
    )
    failed.sort(key=lambda test: test.fails_by_passing)
    excused = [test for test in ran if test.is_known_failure]
    worst_first = [*failed, *flaky, *excused, *ran, *tries]
    return replace(worst_first[0], repeats=repeats)


def _devices(test: CaseResult, file: FileResult) -> Iterator[str]:
    if test.attempt is not None:
        attempt = file.attempts[test.attempt]
        yield from (device_name(attempt.worker, device) for device in attempt.devices)

"""Advice that ends a run: what would make it faster, and what may be set up wrongly."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from testlanes.child.protocol import PARAMETERS_FOUND
from testlanes.execute.facts.journal import TIMED_OUT_IN_A_FIXTURE
from testlanes.execute.work import Findings
from testlanes.model.plan import Job, Plan
from testlanes.model.results import FileResult, Outcome, Status
from testlanes.model.wording import counted, device_name, duration_text
from testlanes.plan.project import wrong_environment_hint
from testlanes.system import system

# Advice is given only if it saves this many seconds, and this fraction of the run.
_WORTH_SAVING = 10.0
_FRACTION_WORTH_SAVING = 0.2
# The lower limit for a run that someone repeats while they edit.
_WORTH_SAVING_BY_HAND = 2.0
_MODULES_NAMED, _FILES_NAMED = 3, 5
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Timing:
    """A finished run. `seconds` is from its first process's start to its last one's end."""

    files: Sequence[tuple[Job, FileResult]]
    findings: Findings
    slots: int
    seconds: float
    capacities: tuple[int, ...] = ()

    @property
    def busy(self) -> float:
        return sum(file.duration for _, file in self.files)

    def saved_by(self, less_work: float, longest_after: float) -> float:
        """Returns the seconds saved, if the longest file would then take `longest_after`.

        Work is spread over as many slots as were busy, on average.
        """
        spread = min(less_work / self.busy, 1) * self.seconds if self.busy else 0
        return min(spread, self.seconds - longest_after)

    def longest(self, seconds_of: Callable[[FileResult], float]) -> float:
        """Returns the longest time among the files that cannot be split."""
        whole = [file for job, file in self.files if not job.settings.split]
        return max(map(seconds_of, whole), default=0)

    def is_worth(self, saving: float, at_least: float | None = None) -> bool:
        return saving >= max(self.seconds * _FRACTION_WORTH_SAVING, at_least or _WORTH_SAVING)

    def estimate(self, saving: float) -> str:
        return f"{duration_text(saving)} of {duration_text(self.seconds)}"


def closing_hints(plan: Plan, timing: Timing, is_quiet: bool) -> Iterator[str]:
    yield from _wrong_environment(plan, timing)
    yield from _ineffective_memory_markers(plan, timing)
    yield from _slow_session_fixtures(timing)
    yield from _unknown_parameters(timing)
    yield from _one_failing_device(timing)
    if is_quiet:
        return
    # Any other advice would be for files that need not run at all.
    if narrowing := list(_name_the_files(timing)):
        yield from narrowing
        return
    for advice in (_preload, _share_a_process, _split, _cap_threads, _more_jobs):
        yield from advice(timing)


def _slow_session_fixtures(timing: Timing) -> Iterator[str]:
    for name in dict.fromkeys(timing.findings.observed(TIMED_OUT_IN_A_FIXTURE)):
        yield (
            f"a process timed out in its first test, while it set up the session fixture {name}. "
            "Each file's process sets that up again, within its first test's timeout. If it is "
            "only slow, set timeout_func_only = true in pytest's config, or raise --timeout; "
            "--isolate slot sets it up once for each job."
        )


def _unknown_parameters(timing: Timing) -> Iterator[str]:
    in_each_file = timing.findings.observed(PARAMETERS_FOUND)
    asked = {name for job, file in timing.files if file.tests for name in job.settings.isolate_by}
    for name in sorted(asked.difference(*in_each_file)):
        yield f"isolate-by names {name!r}, but no test of these files has such a parameter"


def _one_failing_device(timing: Timing) -> Iterator[str]:
    """Hints at a bad device, whose failures would look like the tests' own."""
    failed_on: list[set[str]] = []
    failed_files: set[str] = set()
    used: set[str] = set()
    passed_on: set[str] = set()
    for _, file in timing.files:
        devices = [{device_name(it.worker, name) for name in it.devices} for it in file.attempts]
        used.update(*devices)
        failures = [index for index, attempt in enumerate(file.attempts) if attempt.fault]
        for test in (each for last in file.tests for each in (last, *last.earlier)):
            if test.attempt is not None and test.outcome.is_failure:
                failures.append(test.attempt)
            elif test.attempt is not None and test.outcome is Outcome.PASSED:
                passed_on |= devices[test.attempt]
        failed_on += [devices[index] for index in failures]
        if failures and not file.interruptions:
            failed_files.add(file.path)
    common = set.intersection(*failed_on) if failed_files else set()
    if len(common) != 1 or len(used) == 1:
        return
    (device,) = common
    # A single failing file has run on one device anyway, so it needs more evidence.
    if len(failed_files) > 1 or device not in passed_on:
        yield (
            f"every failure of this run was on device {device}, of {len(used)} devices. If it is "
            "bad, leave it out of --devices, or set a device-check that finds it."
        )


def _name_the_files(timing: Timing) -> Iterator[str]:
    """Suggests naming the files, since `-k` has to import every file to select from it."""
    empty = [file for job, file in timing.files if job.keyword and file.status is Status.EMPTY]
    others = [file for _, file in timing.files if file.status is not Status.EMPTY]
    paths = list(dict.fromkeys(file.path for file in others))
    if not (empty and 0 < len(paths) <= _FILES_NAMED) or any("," in path for path in paths):
        return
    longest = max(file.duration for file in others)
    saving = timing.saved_by(sum(file.duration for file in empty), longest)
    if timing.is_worth(saving, at_least=_WORTH_SAVING_BY_HAND):
        option = system.shell.join(["--include-files", ",".join(paths)])
        yield (
            f"-k selected nothing in {counted(len(empty), 'file')}, each of which had to be "
            f"imported. {option} would save about {timing.estimate(saving)}."
        )


def _wrong_environment(plan: Plan, timing: Timing) -> Iterator[str]:
    faults = [it for _, file in timing.files for it in (file.fault, *file.tests) if it]
    is_missing = any("ModuleNotFoundError" in fault.message + fault.detail for fault in faults)
    if is_missing and (hint := wrong_environment_hint(plan.root)):
        yield hint


def _ineffective_memory_markers(plan: Plan, timing: Timing) -> Iterator[str]:
    sizes = [attempt.device_memory for _, file in timing.files for attempt in file.attempts]
    smallest, capacities = min(filter(None, sizes), default=0), timing.capacities
    if not smallest or len(timing.files) <= len(capacities):
        return
    are_slots_chosen = plan.settings.jobs or plan.settings.cluster
    if not any(capacities):
        yield "no files shared a device, since its size is not known: pass --device-memory"
    elif timing.slots <= len(capacities) and 2 * smallest <= capacities[0] and not are_slots_chosen:
        yield "more files would fit a device, by markers that only collection showed: pass --jobs"


def _preload(timing: Timing) -> Iterator[str]:
    """Suggests preloading slow imports by name, since `auto` may reject every one of them."""
    processes = timing.findings.import_seconds
    if not all(_may_take_a_preload(job, file) for job, file in timing.files):
        return
    tried = {name for job, _ in timing.files for name in (*job.settings.preload, *job.auto_preload)}
    totals = _totals(processes)
    counts = Counter(name for costs in processes for name in costs)
    # Each process has to shut a preloaded module down, also one that has no use for it.
    names = [it for it, _ in totals.most_common() if 2 * counts[it] > len(processes)]
    names = [it for it in names if it.partition(".")[0] not in sys.stdlib_module_names]
    names = [it for it in names if it not in tried][:_MODULES_NAMED]
    once = sum(totals[name] / counts[name] for name in names)
    # No slot starts before the template has imported the modules once.
    longest = timing.longest(lambda file: file.duration - once * len(file.attempts))
    saving = timing.saved_by(sum(totals[name] for name in names), longest) - once
    if timing.is_worth(saving):
        given = dict.fromkeys(it for job, _ in timing.files for it in job.settings.preload)
        yield (
            f"{counted(counts[names[0]], 'process')} each imported {names[0]}. "
            f"--preload {','.join([*given, *names])} would save about {timing.estimate(saving)}."
        )


def _may_take_a_preload(job: Job, file: FileResult) -> bool:
    # A native module may read any variable, so it cannot come before a conftest that sets one.
    sets_variables = any(not name.startswith("PYTEST_") for name, _ in job.suite.variables_set)
    was_forked = all(attempt.launcher == "fork" for attempt in file.attempts)
    return was_forked and not (job.suite.coverage or sets_variables)


def _share_a_process(timing: Timing) -> Iterator[str]:
    files = [
        file
        for job, file in timing.files
        if job.settings.isolate == "file" and file.attempts and not job.settings.wrapper
    ]
    if len(files) <= timing.slots:
        return
    outside_tests = sum(file.duration - _seconds_in_tests(file) for file in files)
    by_fixture = _totals(timing.findings.fixture_seconds)
    in_fixtures = by_fixture.total()
    less_work = (outside_tests + in_fixtures) * (1 - timing.slots / len(files))
    # The longest file's process still starts once, and sets the fixtures up.
    saving = timing.saved_by(less_work, timing.longest(lambda file: file.duration))
    if timing.is_worth(saving):
        cause = "starting and ending processes"
        if in_fixtures > outside_tests:
            name = by_fixture.most_common(1)[0][0] if by_fixture else ""
            processes = sum(name in costs for costs in timing.findings.fixture_seconds)
            cause = f"session fixtures, most of all {name} ({counted(processes, 'time')}),"
        yield (
            f"{cause} took much of the run. If files may share a process, --isolate slot would "
            f"save up to {timing.estimate(saving)}."
        )


def _split(timing: Timing) -> Iterator[str]:
    whole = [
        file
        for job, file in timing.files
        if not (job.settings.split or job.settings.exclusive or job.settings.wrapper)
    ]
    if timing.slots < 2 or not whole:
        return
    longest = max(whole, key=lambda file: file.duration)
    start = max((attempt.startup for attempt in longest.attempts), default=0)
    # A process keeps the test that it is in, and the next.
    two_longest = sum(sorted(test.duration for test in longest.tests)[-2:])
    shortest_run = max(timing.busy / timing.slots, two_longest) + start
    saving = min(timing.seconds, longest.duration) - shortest_run
    if timing.is_worth(saving):
        yield (
            f"slots were idle while {longest.path} ran for {duration_text(longest.duration)}. If "
            f"its tests are independent, --split would save about {timing.estimate(saving)}."
        )


def _cap_threads(timing: Timing) -> Iterator[str]:
    variables = {name for job, _ in timing.files for name in job.settings.env}.union(os.environ)
    saving = min(timing.findings.seconds_in_pools / system.usable_cpus(), timing.seconds / 2)
    if timing.slots > 1 and variables.isdisjoint(_THREAD_LIMITS) and timing.is_worth(saving):
        yield (
            "native thread pools competed with the other slots. A cap, as in "
            'env = { OMP_NUM_THREADS = "1", OPENBLAS_NUM_THREADS = "1" }, may save up to '
            f"{timing.estimate(saving)}."
        )


def _more_jobs(timing: Timing) -> Iterator[str]:
    settings = [job.settings for job, _ in timing.files]
    if any(it.jobs or it.devices or it.cluster or it.exclusive or it.group for it in settings):
        return
    cpus, longest = system.usable_cpus(), max((it.duration for _, it in timing.files), default=0)
    saving = timing.busy - max(timing.busy / cpus, longest)
    if timing.is_worth(saving):
        yield (
            f"files ran one at a time. If they can share the machine, -j {cpus} would save up to "
            f"{timing.estimate(saving)}."
        )


def _seconds_in_tests(file: FileResult) -> float:
    return sum(each.duration for test in file.tests for each in (test, *test.earlier))


def _totals(processes: Sequence[dict[str, float]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for costs in processes:
        totals.update(costs)
    return totals

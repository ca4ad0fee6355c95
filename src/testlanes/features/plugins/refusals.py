"""Refuses, or warns of, plugins that are right only if one process has all the tests."""

import itertools
import re
from collections.abc import Iterator, Sequence

from testlanes.features.plugins.dependencies import Dependencies, dependencies_in
from testlanes.model.errors import UsageError
from testlanes.model.plan import Job, Plan
from testlanes.selection.source import code_only, read_source

ONE_PROCESS = "Run these files with -j 1 --isolate slot, which gives them one process."
_TAKES_A_BENCHMARK = re.compile(r"\bdef \w+\([^)]*\bbenchmark(?:_weave)?\b")


def is_one_process(jobs: Sequence[Job], slots: int) -> bool:
    first = jobs[0].settings
    if len(jobs) == 1 and first.isolate != "test" and (slots == 1 or not first.split):
        return True
    is_alone = slots == 1 or first.jobs == 1 or first.exclusive
    return is_alone and all(job.settings.isolate == "slot" for job in jobs)


def require_sound_plugins(plan: Plan, slots: int) -> Iterator[str]:
    """Yields a warning for what may differ from plain pytest."""
    for lane in dict.fromkeys(job.lane for job in plan.jobs):
        jobs = [job for job in plan.jobs if job.lane == lane]
        yield from _check_options(plan, jobs, slots)
        if not is_one_process(jobs, slots):
            _check_benchmarks(jobs)
            yield from _check_markers(jobs)
        requirements = jobs[0].suite.lead
        if jobs[0].settings.lead == "never" and requirements.is_wanted:
            yield f"with --lead never, nothing shows the whole run to {requirements.describe()}"


def _check_options(plan: Plan, jobs: list[Job], slots: int) -> Iterator[str]:
    for plugins in {job.suite.one_process_plugins for job in jobs}:
        if plugins.splits > 1 and plan.found > 1:
            raise UsageError(
                "pytest-split's --splits would divide each file, not the suite",
                f"Use --shard I/{plugins.splits} in place of --splits and --group.",
            )
        if plugins.testmon_selects or (plugins.testmon_records and slots != 1):
            raise UsageError(
                "pytest-testmon needs one session that collects the whole suite",
                "Run it under plain pytest, and here pass: -- --no-testmon",
            )
        if plugins.writes_cucumber_json and not is_one_process(jobs, slots):
            raise UsageError("pytest-bdd's --cucumber-json would hold only one file", ONE_PROCESS)
        if plugins.testmon_records and not is_one_process(jobs, slots):
            yield "pytest-testmon records one file at a time, so its data may differ from pytest's"


def _check_benchmarks(jobs: list[Job]) -> None:
    saving = [job for job in jobs if job.suite.one_process_plugins.benchmark_saving]
    users = [job for job in saving if _TAKES_A_BENCHMARK.search(code_only(read_source(job.target)))]
    if users[1:] or (users and users[0].settings.isolate == "test"):
        flag = users[0].suite.one_process_plugins.benchmark_saving
        files = ", ".join(job.path for job in users[:3])
        raise UsageError(
            f"pytest-benchmark's {flag} would hold only a part of the benchmarks in {files}",
            ONE_PROCESS,
        )


def _check_markers(jobs: list[Job]) -> Iterator[str]:
    plugins = jobs[0].suite.one_process_plugins
    if not (plugins.has_dependency or plugins.has_order):
        return
    dependencies = {job.path: dependencies_in(job.target) for job in jobs}
    for path, own in dependencies.items():
        wanted = (own.depends_on - own.names) if plugins.has_dependency else set()
        for name in sorted(wanted | (own.neighbours if plugins.has_order else set())):
            if other := _file_with(name, dependencies, path):
                raise UsageError(
                    f"a marker in {path} refers to {name}, but {other} has its own process",
                    ONE_PROCESS,
                )
    ordered = {path: own.positions for path, own in dependencies.items() if own.positions}
    if not plugins.has_order or not ordered or len(dependencies) == 1:
        return
    within_files = "If they order only each file's own tests, pass: -- --order-scope=module"
    # Files that each count from the start are ordering their own tests.
    positions = list(itertools.chain(*ordered.values()))
    if len(ordered) > 1 and len(positions) == len(set(positions)):
        first, second, *_ = ordered
        raise UsageError(
            f"the order markers in {first} and {second} put tests of several files in one order",
            f"{ONE_PROCESS} {within_files}",
        )
    yield f"order markers hold only within each file. {ONE_PROCESS} {within_files}"


def _file_with(name: str, dependencies: dict[str, Dependencies], asker: str) -> str:
    """`name` is a given name, or a node id whose path may lack its first folders."""
    file, separator, _ = name.partition("::")

    def is_named(path: str) -> bool:
        is_same = f"/{path}".endswith(f"/{file}") or file.endswith(f"/{path}")
        return name in dependencies[path].names or bool(separator and is_same)

    return "" if is_named(asker) else next(filter(is_named, dependencies), "")

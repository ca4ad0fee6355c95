"""Plugins that are right only if one process has all the tests.

A use that shows in options or markers is refused up front. Any other use fails the run.
"""

import ast
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from testlanes.features.plugins import BENCHMARKED, DEPENDENCY_MISSED
from testlanes.model.errors import ExitCode, UsageError
from testlanes.model.plan import Job, Plan, Refusal
from testlanes.model.results import FileResult, Outcome, Problem
from testlanes.runner.state import Tally
from testlanes.selection.source import code_only, parse_file, read_source

ONE_PROCESS = "Run these files with -j 1 --isolate slot, which gives them one process."
_TAKES_A_BENCHMARK = re.compile(r"\bdef \w+\([^)]*\bbenchmark(?:_weave)?\b")
_WIDE_SCOPES = ("session", "package")


@dataclass
class Dependencies:
    """How one file's markers make it depend on the tests of other files."""

    # The names that the file's `dependency` markers give, and those that they look for in any file.
    names: set[str] = field(default_factory=set)
    depends_on: set[str] = field(default_factory=set)
    # The tests that `order` markers name in `before` or `after`, and the positions that they give.
    neighbours: set[str] = field(default_factory=set)
    positions: set[str] = field(default_factory=set)


def is_one_process(jobs: Sequence[Job], slots: int) -> bool:
    first = jobs[0].settings
    if any(job.settings.isolate_by for job in jobs):
        return False
    if len(jobs) == 1 and first.isolate != "test" and (slots == 1 or not first.split):
        return True
    is_alone = slots == 1 or first.jobs == 1 or first.exclusive
    return is_alone and all(job.settings.isolate == "slot" for job in jobs)


def require_sound_plugins(plan: Plan, slots: int) -> Iterator[str]:
    """Raises for a plugin that needs one process. Yields a caution where results may differ."""
    for lane in dict.fromkeys(job.lane for job in plan.jobs):
        jobs = [job for job in plan.jobs if job.lane == lane]
        yield from _check_options(jobs, slots)
        if not is_one_process(jobs, slots):
            _check_benchmarks(jobs)
            yield from _check_markers(jobs)
        requirements = jobs[0].suite.lead
        if jobs[0].settings.lead == "never" and requirements.is_wanted:
            served = requirements.describe()
            yield f"with --lead never, no process gives the whole run's results to {served}"


def _check_options(jobs: list[Job], slots: int) -> Iterator[str]:
    for plugins in {job.suite.one_process_plugins for job in jobs}:
        for refusal in plugins.refusals:
            if refusal.way_out or not is_one_process(jobs, slots):
                _refuse_if_used(refusal, jobs)
        if plugins.testmon_records and slots != 1:
            raise UsageError(
                "pytest-testmon needs one session that collects the whole suite",
                "Run it with -j 1, or pass: -- --no-testmon",
            )
        if plugins.testmon_records and not is_one_process(jobs, slots):
            yield "pytest-testmon records one file at a time, so its data may differ from pytest's"


def _refuse_if_used(refusal: Refusal, jobs: list[Job]) -> None:
    suite = jobs[0].suite
    conftests = [os.path.join(suite.rootdir, it.name) for it in suite.roles if it.is_own]
    files = filter(os.path.isfile, [*conftests, *(job.target for job in jobs)])
    if not refusal.used_by or any(re.search(refusal.used_by, read_source(it)) for it in files):
        raise UsageError(refusal.problem, refusal.way_out or ONE_PROCESS)


def _check_benchmarks(jobs: list[Job]) -> None:
    saving = [job for job in jobs if job.suite.one_process_plugins.benchmark_saving]
    users = [job for job in saving if _TAKES_A_BENCHMARK.search(code_only(read_source(job.target)))]
    if len(users) > 1 or (users and users[0].settings.isolate == "test"):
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
        wanted = own.depends_on - own.names if plugins.has_dependency else set()
        if plugins.has_order:
            wanted |= own.neighbours
        for name in sorted(wanted):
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
    """Returns the other file that has `name`: a marker's, or a node id less some first folders."""
    file, separator, _ = name.partition("::")

    def is_named(path: str) -> bool:
        is_same = f"/{path}".endswith(f"/{file}") or file.endswith(f"/{path}")
        return name in dependencies[path].names or bool(separator and is_same)

    return "" if is_named(asker) else next(filter(is_named, dependencies), "")


def plugin_problems(plan: Plan, tally: Tally) -> Iterator[Problem]:
    for message in (*_lost_benchmarks(plan, tally), *list(_needless_skips(plan, tally))[:5]):
        yield Problem(exit_code=ExitCode.FAILED, message=message)


def _lost_benchmarks(plan: Plan, tally: Tally) -> Iterator[str]:
    saving = [job for job in plan.jobs if job.suite.one_process_plugins.benchmark_saving]
    for lane in dict.fromkeys(job.lane for job in saving):
        own = [job for job in saving if job.lane == lane]
        if (count := sum(len(tally.findings[job.id].observed(BENCHMARKED)) for job in own)) > 1:
            flag = own[0].suite.one_process_plugins.benchmark_saving
            yield (
                f"benchmarks ran in {count} processes, so what {flag} has saved is incomplete. "
                f"{ONE_PROCESS}"
            )


def _needless_skips(plan: Plan, tally: Tally) -> Iterator[str]:
    for job in plan.jobs:
        missed = dict(tally.findings[job.id].observed(DEPENDENCY_MISSED))
        if not missed:
            continue
        lane = [other for other in plan.jobs if other.lane == job.lane]
        if _had_one_process(lane, tally):
            continue
        for test in tally.files[job.id].tests:
            name = missed.get(test.nodeid) if test.outcome is Outcome.SKIPPED else None
            if name and any(_has_passed(name, other, job, test.attempt, tally) for other in lane):
                yield (
                    f"{test.nodeid} was skipped, because it depends on {name}, which passed in "
                    f"another process. {ONE_PROCESS}"
                )


def processes_ended(files: Iterable[FileResult]) -> int:
    attempts = [attempt for file in files for attempt in file.attempts]
    return sum(attempt.exit_code is not None or bool(attempt.signal) for attempt in attempts)


def _had_one_process(jobs: list[Job], tally: Tally) -> bool:
    exits = processes_ended(tally.files[job.id] for job in jobs)
    return is_one_process(jobs, tally.slots) and exits <= 1


def _has_passed(name: str, job: Job, asker: Job, attempt: int | None, tally: Tally) -> bool:
    """Returns whether a test of that name has passed in the job's file, in another process."""
    passed = [
        test.nodeid
        for test in tally.files[job.id].tests
        if test.outcome in (Outcome.PASSED, Outcome.FLAKY)
        and (job is not asker or test.attempt != attempt)
    ]
    is_by_id = name in passed or (job is asker and any(it.endswith(f"::{name}") for it in passed))
    return is_by_id or (bool(passed) and name in dependencies_in(job.target).names)


def dependencies_in(path: str) -> Dependencies:
    dependencies, text = Dependencies(), read_source(path)
    if not re.search(r"depend|order[(=]", text) or not (tree := parse_file(path)):
        return dependencies
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        function = ast.unparse(call.func)
        given = {keyword.arg: _texts(keyword.value) for keyword in call.keywords}
        is_wide = not set(_WIDE_SCOPES).isdisjoint(given.get("scope", ()))
        if function.endswith("mark.dependency"):
            dependencies.names.update(given.get("name", ()))
            if is_wide:
                dependencies.depends_on.update(given.get("depends", ()))
        elif function.endswith("mark.depends"):
            dependencies.names.update(given.get("name", ()))
            dependencies.depends_on.update(given.get("on", ()))
        elif function.endswith("depends") and is_wide and call.args[1:]:
            dependencies.depends_on.update(_texts(call.args[1]))
        elif function.endswith("mark.run"):
            dependencies.positions.update(ast.unparse(it.value) for it in call.keywords)
        elif function.endswith("mark.order"):
            dependencies.neighbours.update(given.get("before", ()), given.get("after", ()))
            indexes = [*call.args, *(it.value for it in call.keywords if it.arg == "index")]
            dependencies.positions.update(map(ast.unparse, indexes))
    return dependencies


def _texts(node: ast.AST) -> list[str]:
    constants = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
    return [value for value in constants if isinstance(value, str)]

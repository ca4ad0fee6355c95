"""Joins what the files gave, and what each process kept private, into the run's result."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta, timezone

from testlanes.child.protocol import MARKER_IN_USE
from testlanes.execute.facts.journal import merge_warning
from testlanes.execute.host import Host
from testlanes.execute.work import Findings
from testlanes.model.control import Stopped
from testlanes.model.errors import SIGNAL_BASE, ExitCode
from testlanes.model.exit_code import is_refused, too_many_warnings
from testlanes.model.plan import Job, Listing, Plan
from testlanes.model.results import (
    FORMAT,
    CaseResult,
    FileResult,
    Options,
    Problem,
    RunResult,
    WarningGate,
    WarningGroup,
)
from testlanes.model.wording import counted, signal_name
from testlanes.plan.project import Project
from testlanes.runner.hints import Timing, closing_hints
from testlanes.runner.merging import Coverage, merge_coverage, merge_log_files, merge_pytest_cache
from testlanes.runner.state import Tally
from testlanes.system import system
from testlanes.system.git import commit_of, path_in_checkout
from testlanes.system.paths import slashed

_FILES_NAMED = 5
_OF_OUTPUT = ("junit-xml", "json", "html", "color")
_NOT_FOR_A_RERUN = (*_OF_OUTPUT, "include-files", "durations-from", "maxfail", "changed", "resume")
_NOT_FOR_BISECT = ("cluster", "cluster-source", "cluster-timeout", "keep-runs", "repeat", "retries")


def assemble(
    project: Project,
    host: Host,
    listings: Sequence[Listing],
    plan: Plan,
    tally: Tally,
    of_features: Sequence[Problem],
) -> RunResult:
    files = tuple(file for _, file in sorted(tally.files.items()))
    coverages = list(_coverages(host, plan, files))
    problems = [*tally.problems, *_listing_problems(listings, plan), *of_features]
    problems += dict.fromkeys(_wrong_prescans(plan, tally))
    problems += dict.fromkeys(coverage.problem for coverage in coverages if coverage.problem)
    try:
        merge_log_files(host)
        if not is_refused(problems):
            _merge_pytest_caches(plan, tally)
    except OSError as error:
        problems.append(Problem.of(error))
    warning_gates = tuple(_warning_gates(plan, tally))
    problems += too_many_warnings(warning_gates)
    if signals := host.control.signals:
        message = f"interrupted by {signal_name(signals[0])}"
        problems.insert(0, Problem(exit_code=SIGNAL_BASE + signals[0], message=message))
    duration = host.time_in_run(time.monotonic())
    started_at = datetime.now(timezone.utc) - timedelta(seconds=duration)
    options = _options(project, tally)
    timing = _timing(plan, tally)
    return replace(
        outline(plan),
        files=files,
        problems=tuple(problems),
        started_at=started_at.isoformat(timespec="seconds"),
        duration=round(duration, 3),
        options=options,
        devices=tuple(tally.devices),
        notes=(*plan.notes, *plan.cautions, *tally.notes),
        hints=(
            *(text.partition("\n")[0] for text in tally.retirements),
            *dict.fromkeys(it for coverage in coverages for it in _coverage_hints(tally, coverage)),
            *closing_hints(plan, timing, is_quiet=project.sources.invocation.verbosity < 0),
        ),
        rerun="" if is_refused(problems) else _rerun_command(project, options, files),
        bisect=_bisect_command(project, files),
        warnings=tuple(_warnings(tally, [job for job in plan.jobs if not job.suite.hide_warnings])),
        coverage="\n\n".join(dict.fromkeys(it.report for it in coverages if it.report)),
        coverage_gates=tuple(coverage.gate for coverage in coverages if coverage.gate),
        warning_gates=warning_gates,
        properties=tuple(timing.findings.suite_properties.items()),
    )


def outline(plan: Plan) -> RunResult:
    """Returns what is known of a run's result before any test has run."""
    junit = next((suite for suite in plan.suites if suite.junit_path), plan.suites[0])
    return RunResult(
        format=FORMAT,
        exit_code=0,
        shard=plan.shard,
        files=(),
        left_out=plan.left_out,
        lanes=plan.lanes,
        root=slashed(plan.root),
        commit=commit_of(plan.root),
        root_in_checkout=path_in_checkout(plan.root),
        selections=plan.selections,
        plan=plan.digest,
        selected_by=plan.selected_by,
        config=plan.config_digest,
        partitions=plan.partitions,
        junit_suite=junit.junit_suite,
        junit_prefix=junit.junit_prefix,
        junit_family=junit.junit_family,
        skip_shutdown=any(job.settings.skip_shutdown for job in plan.jobs),
    )


def _timing(plan: Plan, tally: Tally) -> Timing:
    findings = Findings()
    for _, found in sorted(tally.findings.items()):
        findings.add(found)
    attempts = [attempt for file in tally.files.values() for attempt in file.attempts]
    first = min((attempt.started for attempt in attempts), default=0)
    last = max((attempt.started + attempt.duration for attempt in attempts), default=0)
    files = [(job, tally.files[job.id]) for job in plan.jobs]
    return Timing(files, findings, tally.slots, last - first, tally.capacities)


def _wrong_prescans(plan: Plan, tally: Tally) -> Iterator[Problem]:
    for job in (job for job in plan.jobs if job.scanned_for is not None):
        for used in set(tally.findings[job.id].observed(MARKER_IN_USE)) - {job.scanned_for}:
            message = (
                f"the pre-scan left files out by -m {job.scanned_for!r}, but a hook then had "
                f"pytest select by {used!r}. Pass --no-prescan, or set no-prescan."
            )
            yield Problem(exit_code=ExitCode.FAILED, message=message)


def _listing_problems(listings: Sequence[Listing], plan: Plan) -> Iterator[Problem]:
    """Yields a problem if a hook broke the listing, which may hide files though none fails."""
    # A conftest that runs the tests its own way ends every session, the listing's too.
    are_all_trusted = bool(plan.jobs) and all(job.settings.trust_exit_code for job in plan.jobs)
    causes = [
        listing.broken[""]
        for listing in listings
        if "" in listing.broken and not (listing.was_exited and are_all_trusted)
    ]
    if causes:
        message = (
            f"pytest could not list the suite with its conftests ({causes[0]}), so tests may be "
            "missing. Try `pytest --collect-only`."
        )
        yield Problem(exit_code=ExitCode.FAILED, message=message)


def _warnings(tally: Tally, jobs: Iterable[Job]) -> list[WarningGroup]:
    groups: dict[tuple[str, str], WarningGroup] = {}
    for job in sorted(jobs, key=lambda job: job.id):
        for warning in tally.findings[job.id].warnings:
            merge_warning(groups, warning)
    return list(groups.values())


def _warning_gates(plan: Plan, tally: Tally) -> Iterator[WarningGate]:
    """Yields a gate for each `max_warnings`, over all the files that run under it."""
    limits = {suite.max_warnings for suite in plan.suites}
    for limit in sorted(limit for limit in limits if limit is not None):
        warnings = _warnings(tally, [job for job in plan.jobs if job.suite.max_warnings == limit])
        yield WarningGate(
            limit=limit,
            in_tests=sum(warning.count for warning in warnings if warning.nodeid),
            elsewhere=tuple(warning.message for warning in warnings if not warning.nodeid),
        )


def _coverages(host: Host, plan: Plan, files: Sequence[FileResult]) -> Iterator[Coverage]:
    """Reports and judges all coverage data, once for each set of pytest-cov's options."""
    if host.control.signals or not any(file.attempts for file in files):
        return
    measured = {job.suite.coverage_options: job for job in plan.jobs if job.suite.coverage}
    run_failed = any(file.status.is_red for file in files)
    is_shard = plan.shard is not None and plan.shard.total > 1
    with contextlib.suppress(Stopped):
        for job in measured.values():
            yield merge_coverage(host, job, run_failed, is_shard)


def _coverage_hints(tally: Tally, coverage: Coverage) -> Iterator[str]:
    lost = [tally.files[job].path for job, it in sorted(tally.findings.items()) if it.lost_coverage]
    if lost:
        names = ", ".join(lost[:_FILES_NAMED]) + (", ..." if len(lost) > _FILES_NAMED else "")
        yield f"coverage is incomplete: a process that was killed or crashed lost its data: {names}"
    elif coverage.is_empty:
        yield "coverage has no data: check the module or folder that --cov names"
    elif coverage.unreadable_parts:
        yield f"coverage is incomplete: {counted(coverage.unreadable_parts, 'process')} lost data"
    if coverage.gate:
        limit = coverage.gate.fail_under
        yield f"coverage's fail-under of {limit:g}% is judged by `report`, over all shards"


def _merge_pytest_caches(plan: Plan, tally: Tally) -> None:
    by_cache: dict[str, list[tuple[str, FileResult]]] = defaultdict(list)
    for job in sorted(plan.jobs, key=lambda job: job.id):
        if job.suite.cache_dir:
            by_cache[job.suite.cache_dir].append((job.file_id(plan.root), tally.files[job.id]))
    for cache_dir, files in by_cache.items():
        merge_pytest_cache(cache_dir, files)


def _options(project: Project, tally: Tally) -> Options:
    invocation = project.sources.invocation
    dropped = {*_NOT_FOR_A_RERUN, *tally.fatal_settings}
    words = _option("--config", invocation.config)
    words += _flags(project, without=dropped)
    if invocation.known != "apply":
        words += ["--known", invocation.known]
    return Options(words=tuple(words), pytest_args=invocation.pytest_args, shell=system.shell.name)


def _option(flag: str, value: str | None) -> list[str]:
    return [flag, value] if value else []


def _flags(project: Project, without: Collection[str]) -> Iterator[str]:
    """Yields the settings that were typed, as the words of a command line."""
    for key, typed in project.sources.typed.items():
        if key in without:
            continue
        for value in typed if isinstance(typed, tuple) else [typed]:
            yield "-k" if key == "k" else f"--{key}"
            if value is not True:
                yield value


def _bisect_command(project: Project, files: Sequence[FileResult]) -> str:
    """Returns a `bisect` command if a test may have died of an earlier one's work."""
    invocation = project.sources.invocation
    victims = [(file, test) for file in files for test in _victims_in(file)]
    if not victims:
        return ""
    file, test = max(victims, key=lambda victim: victim[1].passes_alone)
    target = project.from_cwd(os.path.join(project.root, file.path))
    words = ["run-tests", "bisect", f"{target}::{test.nodeid.partition('::')[2]}"]
    words += _option("--lane", file.lane) + _option("--config", invocation.config)
    words += _flags(project, without=(*_NOT_FOR_A_RERUN, *_NOT_FOR_BISECT))
    # `bisect` takes no paths of its own, so they go to pytest.
    if arguments := [*invocation.paths, *invocation.pytest_args]:
        words += ["--", *arguments]
    return system.shell.join(words)


def _victims_in(file: FileResult) -> Iterator[CaseResult]:
    processes = set()
    for test in file.tests:
        has_died = test.attempt is not None and file.attempts[test.attempt].signal
        is_suspect = test.may_be_a_victim and (has_died or test.is_sticky) and not test.earlier
        if test.passes_alone or (is_suspect and test.attempt in processes):
            yield test
        processes.add(test.attempt)


def _rerun_command(project: Project, options: Options, files: tuple[FileResult, ...]) -> str:
    """Returns a command for the red files. It names them, for a checkout with no history."""
    red_files = [file for file in files if file.status.is_red]
    red = list(dict.fromkeys(path for file in red_files for path in (*file.suspects, file.path)))
    if not red:
        return ""
    is_few = len(red) <= _FILES_NAMED and not any("," in path for path in red)
    named = ",".join(red) if is_few else project.sources.typed.get("include-files")
    paths = project.sources.invocation.paths
    of_path = {it: project.relative(project.absolute(it.partition("::")[0])) for it in paths}
    if paths and {*of_path.values()} <= {file.path for file in files}:
        # Each path names one file, so the red ones say it all.
        paths, named = tuple(it for it in paths if of_path[it] in red), None
    words = ["run-tests", "--last-failed", *paths]
    lanes = dict.fromkeys(file.lane for file in red_files if file.lane)
    words += [*_option("--lane", ",".join(lanes)), *options.words]
    words += _option("--include-files", named)
    if options.pytest_args:
        words += ["--", *options.pytest_args]
    return system.shell.join(words)

"""Joins what the files gave, and what each process kept private, into the run's result."""

import contextlib
import os
import shlex
import time
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta, timezone

from testlanes.execute.control import Level, Stopped
from testlanes.execute.journal import merge_warning
from testlanes.execute.merging import Coverage, merge_coverage, merge_log_files, merge_pytest_cache
from testlanes.model.errors import SIGNAL_BASE, ExitCode
from testlanes.model.plan import Plan
from testlanes.model.results import FORMAT, FileResult, Problem, RunResult, WarningGroup
from testlanes.model.wording import counted, signal_name
from testlanes.pipeline.dispatcher import Tally
from testlanes.pipeline.hints import closing_hints
from testlanes.pipeline.workspace import Workspace

_FILES_NAMED = 5
_NOT_FOR_A_RERUN = ("junit-xml", "json", "html", "durations-from", "maxfail", "color")


def assemble(workspace: Workspace, plan: Plan, tally: Tally, slots: int) -> RunResult:
    files = tuple(file for _, file in sorted(tally.files.items()))
    findings = [it for _, it in sorted(tally.findings.items())]
    coverage = _coverage(workspace, plan, files)
    problems = [*tally.problems, *_unlisted(workspace, plan), *filter(None, [coverage.problem])]
    try:
        _merge_pytest_files(workspace, plan, files)
    except OSError as error:
        problems.append(Problem.of(error))
    warnings: dict[tuple[str, str], WarningGroup] = {}
    for warning in (it for found in findings for it in found.warnings.values()):
        merge_warning(warnings, warning)
    problems += _too_many_warnings(plan.suite.max_warnings, warnings.values())
    for signal in workspace.signals[:1]:
        message = f"interrupted by {signal_name(signal)}"
        problems.insert(0, Problem(exit_code=SIGNAL_BASE + signal, message=message))
    duration = time.monotonic() - workspace.site.began
    started_at = datetime.now(timezone.utc) - timedelta(seconds=duration)
    imports = [costs for it in findings for costs in it.import_seconds]
    fixtures = [costs for it in findings for costs in it.fixture_seconds]
    return RunResult(
        format=FORMAT,
        exit_code=0,
        shard=plan.shard,
        files=files,
        left_out=plan.left_out,
        lanes=plan.lanes,
        problems=tuple(problems),
        started_at=started_at.isoformat(timespec="seconds"),
        duration=round(duration, 3),
        root=plan.root,
        selections=plan.selections,
        plan=plan.digest,
        config=plan.config_digest,
        partitions=plan.partitions,
        devices=tuple(tally.devices),
        notes=(*plan.notes, *tally.notes),
        hints=(
            *(story.partition("\n")[0] for story in tally.retirements),
            *_lost_coverage(tally, coverage),
            *closing_hints(plan, files, imports, fixtures, slots),
        ),
        rerun=_rerun_command(workspace, plan, files),
        warnings=() if plan.suite.hide_warnings else tuple(warnings.values()),
        coverage=coverage.report,
        junit_suite=plan.suite.junit_suite,
        junit_prefix=plan.suite.junit_prefix,
        properties=tuple({k: v for it in findings for k, v in it.suite_properties.items()}.items()),
    )


def _unlisted(workspace: Workspace, plan: Plan) -> Iterator[Problem]:
    """A hook that broke the listing may never fail for a single file, yet hide other files."""
    causes = [it.broken[""] for it in workspace.listings.values() if "" in it.broken]
    if causes and not any(job.settings.trust_exit_code for job in plan.jobs):
        message = (
            f"pytest could not list the suite with its conftests ({causes[0]}), so tests may be "
            "missing. `pytest --collect-only` shows the error."
        )
        yield Problem(exit_code=ExitCode.FAILED, message=message)


def _too_many_warnings(limit: int | None, warnings: Iterable[WarningGroup]) -> Iterator[Problem]:
    # One from outside any test, as from a conftest, comes again in every process.
    count = sum(it.count if it.nodeid else 1 for it in warnings)
    if limit is not None and count > limit:
        message = f"{counted(count, 'warning')}, over pytest's max_warnings of {limit}"
        yield Problem(exit_code=ExitCode.FAILED, message=message)


def _coverage(workspace: Workspace, plan: Plan, files: tuple[FileResult, ...]) -> Coverage:
    measured = next((job for job in plan.jobs if job.suite.coverage), None)
    if measured and not workspace.signals and any(file.attempts for file in files):
        site = workspace.site
        site.control.level = Level.RUN
        with contextlib.suppress(Stopped):
            return merge_coverage(site, measured, any(file.status.is_red for file in files))
    return Coverage()


def _lost_coverage(tally: Tally, coverage: Coverage) -> Iterator[str]:
    lost = [tally.files[job].path for job, it in sorted(tally.findings.items()) if it.lost_coverage]
    if lost:
        names = ", ".join(lost[:_FILES_NAMED]) + ", ..." * (len(lost) > _FILES_NAMED)
        yield f"coverage is incomplete: a process that was killed or crashed lost its data: {names}"
    elif coverage.is_empty:
        yield "coverage has no data: check the module or folder that --cov names"
    elif coverage.unreadable_parts:
        yield f"coverage is incomplete: {counted(coverage.unreadable_parts, 'process')} lost data"


def _merge_pytest_files(workspace: Workspace, plan: Plan, files: tuple[FileResult, ...]) -> None:
    if plan.suite.cache_dir:
        rootdir = plan.suite.rootdir
        paths = [os.path.relpath(os.path.join(plan.root, file.path), rootdir) for file in files]
        ids = [path.replace(os.sep, "/") for path in paths]
        merge_pytest_cache(plan.suite.cache_dir, list(zip(ids, files, strict=True)))
    if plan.suite.log_file:
        merge_log_files(workspace.site, plan.suite)


def _rerun_command(workspace: Workspace, plan: Plan, files: tuple[FileResult, ...]) -> str:
    """It works here by the history, and in another checkout by the files' names."""
    red = list(dict.fromkeys(file.path for file in files if file.status.is_red))
    if not red:
        return ""
    invocation = workspace.sources.invocation
    flags = {k: v for k, v in workspace.sources.typed.items() if k not in _NOT_FOR_A_RERUN}
    if len(red) <= _FILES_NAMED and not any("," in path for path in red):
        flags["include-files"] = ",".join(red)
    words = ["run-tests", "--last-failed", *invocation.paths]
    words += ["--config", invocation.config] if invocation.config else []
    lanes = dict.fromkeys(file.lane for file in files if file.lane and file.status.is_red)
    words += ["--lane", ",".join(lanes)] if lanes else []
    for key, value in flags.items():
        words += ["-k" if key == "k" else f"--{key}", *([] if value is True else [value])]
    words += ["--", *invocation.pytest_args] if invocation.pytest_args else []
    return shlex.join(words)

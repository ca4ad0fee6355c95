"""From settings to the plan: which files run, in which order, and what is left out."""

import hashlib
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from testlanes.model.errors import UsageError, suggest
from testlanes.model.plan import Job, Plan
from testlanes.model.results import SHARD, LaneResult, Shard
from testlanes.pipeline.choosing import Choice, filtered, listing_notes, prescan
from testlanes.pipeline.remarks import selections, surprises
from testlanes.pipeline.scope import Scope
from testlanes.pipeline.workspace import Workspace
from testlanes.report.history import History
from testlanes.report.saved import read_results
from testlanes.selection import shards
from testlanes.selection.borrowed import borrowed_imports
from testlanes.selection.filters import is_named


def make_plan(workspace: Workspace, scopes: list[Scope]) -> Plan:
    sources = workspace.sources
    lanes = [scope.lane for scope in scopes if scope.lane]
    settings = sources.run_settings(lanes)
    choices = [filtered(workspace, scope) for scope in scopes]
    _require_included_files(workspace, choices)
    notes = [*listing_notes(workspace), *prescan(workspace, choices)]
    everything = _jobs(workspace, choices)
    history = History.load(workspace.root)
    mine, digest = _shard(workspace, everything, settings.durations_from)
    others = tuple(job for job in everything if job.id not in mine)
    jobs = [job for job in everything if job.id in mine]
    _leave_out(choices, others, SHARD, "it belongs to another shard")
    if sources.invocation.last_failed:
        jobs = _last_failed(choices, jobs, history, notes)
    shard = sources.invocation.shard
    return Plan(
        root=workspace.root,
        settings=settings,
        jobs=_ordered(jobs, history),
        found=len({path for choice in choices for path in choice.listing.files}),
        lanes=tuple(
            _lane_result(choice, sources.invocation.last_failed, jobs) for choice in choices
        ),
        left_out=tuple(left for choice in choices for left in choice.left_out),
        selections=tuple(dict.fromkeys(selections(workspace, choices))),
        notes=tuple(dict.fromkeys([*notes, *history.notes, *surprises(choices, jobs)])),
        groups=workspace.config.groups,
        partitions={
            name: members
            for name, members in workspace.config.partitions.items()
            if set(members) & set(lanes)
        },
        shard=shard and Shard(index=shard[0], total=shard[1], files=len(everything)),
        other_shards=others,
        digest=digest,
        config_digest=workspace.config.digest,
        suite=choices[0].listing.options,
    )


def _require_included_files(workspace: Workspace, choices: list[Choice]) -> None:
    rules = [rule for it in choices for rule in it.scope.rules if rule.kind == "include-files"]
    for rule in dict.fromkeys(rules):
        for name in rule.values:
            suite: list[str] = []
            for paths in _wider_and_wider(workspace):
                suite += paths
                if any(is_named(path, [name]) for path in paths):
                    break
            else:
                known = suite if "/" in name else map(posixpath.basename, suite)
                raise UsageError(
                    f"{rule.origin} names {name}, which is not a test file of the suite",
                    suggest(name, known) or "Give a base name, or a path from the root.",
                )


def _wider_and_wider(workspace: Workspace) -> Iterator[list[str]]:
    """The files listed so far, then those that no PATH and no choice of lanes has narrowed."""
    for listing in list(workspace.listings.values()):
        yield [workspace.relative(path) for path in listing.files]
    for lane in (None, *workspace.config.lanes):
        settings = workspace.sources.settings(lane)
        listing = workspace.listing([workspace.from_cwd(it) for it in settings.paths], settings)
        yield [workspace.relative(path) for path in listing.files]


def _jobs(workspace: Workspace, choices: list[Choice]) -> list[Job]:
    files = [(choice, path, it) for choice in choices for path, it in choice.files.items()]
    borrowed = {
        choice.scope.lane: borrowed_imports(workspace.root, choice.listing, choice.files.values())
        for choice in choices
    }
    return [
        Job(
            id=number,
            path=path,
            target=workspace.from_cwd(absolute),
            lane=choice.scope.lane,
            settings=workspace.sources.settings(choice.scope.lane, path),
            arguments=choice.scope.arguments or (),
            marker=choice.scope.marker(choice.listing),
            keyword=choice.scope.keyword(choice.listing),
            suite=choice.listing.options,
            borrowed_imports=tuple(borrowed[choice.scope.lane].get(absolute, ())),
            stream=workspace.sources.invocation.stream,
        )
        for number, (choice, path, absolute) in enumerate(files)
    ]


def _shard(workspace: Workspace, jobs: list[Job], durations_from: str) -> tuple[set[int], str]:
    """The ids of this shard's jobs, and a digest on which all shards of one plan agree."""
    if (shard := workspace.sources.invocation.shard) is None:
        return {job.id for job in jobs}, ""
    saved = read_results(durations_from).files if durations_from else ()
    known = {(file.lane or "", file.path): file.duration for file in saved if file.attempts}
    by_key = {(job.lane or "", job.path): job for job in jobs}
    split = shards.split(shards.estimates(by_key, known), shard[1])
    digest = hashlib.sha256(ascii((shard[1], workspace.sources.invocation.paths)).encode())
    for key, job in sorted(by_key.items()):
        digest.update(ascii((key, split[key], job.marker, job.keyword)).encode())
        digest.update(Path(job.target).read_bytes().replace(b"\r\n", b"\n"))
    mine = {job.id for key, job in by_key.items() if split[key] == shard[0]}
    return mine, digest.hexdigest()[:16]


def _leave_out(choices: list[Choice], jobs: Sequence[Job], step: str, reason: str) -> None:
    for choice in choices:
        reasons = {job.path: reason for job in jobs if job.lane == choice.scope.lane}
        # These steps choose among a lane's files, and do not make the lane itself empty.
        emptied_by = choice.emptied_by
        choice.drop(step, step, reasons.get)
        choice.emptied_by = emptied_by


def _last_failed(
    choices: list[Choice], jobs: list[Job], history: History, notes: list[str]
) -> list[Job]:
    if not any(history.is_red(job.lane, job.path) for job in jobs):
        notes.append("--last-failed: nothing selected failed last time, so all of it runs")
        return jobs
    passed = [job for job in jobs if not history.is_red(job.lane, job.path)]
    _leave_out(choices, passed, "last-failed", "it did not fail last time")
    return [
        replace(job, last_failed=history.failed_tests(job.lane, job.path))
        for job in jobs
        if history.is_red(job.lane, job.path)
    ]


def _ordered(jobs: list[Job], history: History) -> tuple[Job, ...]:
    """Last failures first; then exclusive files last, as each drains the machine; then longest."""
    timed = [replace(job, expected_duration=history.duration(job.lane, job.path)) for job in jobs]

    def urgency(job: Job) -> tuple[bool, bool, float]:
        # A new file may be the longest.
        duration = float("inf") if job.expected_duration is None else job.expected_duration
        return not history.is_red(job.lane, job.path), job.settings.exclusive, -duration

    return tuple(sorted(timed, key=urgency))


def _lane_result(choice: Choice, last_failed: bool, jobs: list[Job]) -> LaneResult:
    scope = choice.scope
    # --last-failed passes over a lane that had no failure.
    had_no_failure = last_failed and bool(jobs) and not any(job.lane == scope.lane for job in jobs)
    return LaneResult(
        name=scope.lane,
        allow_empty=scope.settings.allow_empty or had_no_failure,
        fail_on_flaky=scope.settings.fail_on_flaky,
        narrowed=scope.narrowed,
        expect_tests=scope.settings.expect_tests,
        emptied_by=choice.emptied_by,
    )

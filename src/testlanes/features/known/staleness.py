"""Entries that are past their date, or match no test: warnings of a run, and errors of `check`."""

import datetime
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from testlanes.child.protocol import KnownTest, holds_here
from testlanes.config.known import KnownEntry
from testlanes.execute.facts.journal import nodeid_of
from testlanes.execute.host import Host
from testlanes.features.known import MATCHED
from testlanes.features.known.planning import assigned, tests_of
from testlanes.model.checks import Finding
from testlanes.model.plan import Job, Plan
from testlanes.model.results import FileResult, Status
from testlanes.model.wording import counted
from testlanes.node_patterns import NodePatterns, file_of_pattern
from testlanes.plan.partitions import LaneDefinition
from testlanes.plan.project import Project
from testlanes.runner.collect_only import Collected, collect
from testlanes.runner.state import Tally

_MAX_NAMED = 5
# A lane that sets one of these keys is collected again, with its own settings.
_MAY_CHANGE_NODE_IDS = {"env", "pytest-args", "device-mask"}


def expired(entries: Iterable[KnownEntry]) -> Iterator[Finding]:
    today = datetime.date.today()
    for entry in entries:
        if entry.until and entry.until < today:
            yield Finding(
                kind="known-expired",
                message=f"the known failure {entry} is past its until of {entry.until}",
                hint="Mend the test and remove the entry, or set a new date.",
            )


def warnings_before(project: Project, plan: Plan) -> list[str]:
    if project.sources.invocation.known == "ignore":
        return []
    entries = {id(it): it for lane in plan.lanes for it in project.config.known_in(lane.name)}
    return _first_few([it.message for it in expired(entries.values())], "run-tests check")


def warnings_after(project: Project, plan: Plan, tally: Tally) -> list[str]:
    """Warns of each pattern that matched nothing, if the run saw every test that it could match."""
    if project.sources.invocation.known == "ignore":
        return []
    facts = [fact for findings in tally.findings.values() for fact in findings.observed(MATCHED)]
    matched = {pattern for patterns, _ in facts for pattern in patterns}
    false_conditions = {when for _, whens in facts for when in whens}
    is_whole = not (plan.left_out or any(lane.narrowed for lane in plan.lanes))
    # Whether the run has seen all tests that an unmatched pattern could match.
    is_idle: dict[str, bool] = {}

    def is_unmatched(known: KnownTest) -> bool:
        return known.pattern not in matched and known.when not in false_conditions

    for job in plan.jobs:
        is_narrowed = job.node_ids or job.settings.device_mask
        shows_all = _is_collected(tally.files[job.id]) and not is_narrowed
        file_id = job.file_id(plan.root)
        for known in filter(is_unmatched, job.known):
            has_all_files = is_whole or _names_only_this_file(known.pattern, file_id, job)
            was_idle = is_idle.get(known.pattern, True)
            is_idle[known.pattern] = was_idle and shows_all and has_all_files
    if is_whole:
        entries = [it for lane in plan.lanes for it in project.config.known_in(lane.name)]
        for known in filter(is_unmatched, tests_of(entries)):
            if holds_here(known.when):
                is_idle.setdefault(known.pattern, True)
    idle = [f"{_idle_message(it)}: correct or remove it" for it in is_idle if is_idle[it]]
    return _first_few(idle, "run-tests check --collect")


def idle_by_collection(
    project: Project, host: Host, collected: Collected, lanes: dict[str, LaneDefinition]
) -> Iterator[Finding]:
    """Yields a finding for each pattern that matches no collected test, in any of its lanes."""
    config = project.config
    entries = [entry for entry in config.known if holds_here(entry.when)]
    idle = {(id(entry), pattern) for entry in entries for pattern in entry.tests}
    for lane in (None, *lanes):
        own = {(id(entry), pattern) for entry in config.known_in(lane) for pattern in entry.tests}
        if wanted := {pattern for _, pattern in own & idle}:
            used = _used_in(project, host, collected, lanes, lane, wanted)
            idle -= {(entry, pattern) for entry, pattern in own if pattern in used}
    for entry in entries:
        for pattern in (it for it in entry.tests if (id(entry), it) in idle):
            if config.skip_reason(file_of_pattern(pattern) or "") is None:
                where = f" of the lanes {', '.join(entry.lanes)}" if entry.lanes else ""
                hint = "Correct or remove it. `run-tests list --tests` shows the node ids."
                yield Finding(kind="known-idle", message=_idle_message(pattern) + where, hint=hint)


def _used_in(
    project: Project,
    host: Host,
    collected: Collected,
    lanes: dict[str, LaneDefinition],
    lane: str | None,
    wanted: set[str],
) -> set[str]:
    """Returns the patterns that match a test of the lane, or a file that was not collected."""
    walked = [job for job in collected.jobs if not lane or lanes[lane].shape.walks(job.path)]
    jobs = [
        replace(job, known=own)
        for job, own in assigned(project, [replace(job, lane=lane) for job in walked])
        if any(known.pattern in wanted for known in own)
    ]
    tally, place = collected.tally, list(lanes).index(lane) if lane else 0
    if lane and project.config.lanes[lane].keys() & _MAY_CHANGE_NODE_IDS:
        selections = ((lanes[lane].marker, lanes[lane].keyword),)
        jobs = [
            replace(
                job,
                settings=project.sources.settings(lane, job.path, job.override_markers),
                collect_only=selections,
            )
            for job in jobs
        ]
        tally, place = collect(project, host, jobs), 0
    patterns = NodePatterns(wanted)
    used: set[str] = set()
    for job in jobs:
        found = tally.findings[job.id]
        if not _is_collected(tally.files[job.id]):
            # None is the file of a pattern that has a wildcard there.
            files = None, job.file_id(project.root)
            used.update(it.pattern for it in job.known if file_of_pattern(it.pattern) in files)
            continue
        for key in found.taken[place] if lane else found.collected:
            used.update(patterns.matching(nodeid_of(key), f"{project.root}/{job.path}"))
    return used


def _is_collected(file: FileResult) -> bool:
    is_unseen = file.fault or file.status in (Status.SKIPPED, Status.NOT_RUN)
    return bool(file.attempts) and not is_unseen


def _names_only_this_file(pattern: str, file_id: str, job: Job) -> bool:
    """Whether the pattern can match no other file: it names this one, or one that is gone."""
    file = file_of_pattern(pattern)
    if file is None or file_id.startswith("../"):
        return False
    is_gone = file.endswith(".py") and not os.path.exists(f"{job.suite.rootdir}/{file}")
    return file == file_id or is_gone


def _idle_message(pattern: str) -> str:
    return f"the known failure {pattern} matches no test"


def _first_few(lines: list[str], command: str) -> list[str]:
    if len(lines) <= _MAX_NAMED:
        return lines
    others = counted(len(lines) - _MAX_NAMED, "more known failure")
    return [*lines[:_MAX_NAMED], f"the same is true of {others}: see `{command}`"]

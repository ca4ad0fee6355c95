"""Runs that only collect: for `list --tests`, `check --collect`, and to judge an empty shard."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from testlanes.execute.backend import LocalBackend
from testlanes.execute.facts.journal import nodeid_of
from testlanes.execute.host import Host
from testlanes.execute.work import Findings
from testlanes.model.checks import Finding
from testlanes.model.control import StopLevel, Stopped
from testlanes.model.exit_code import holds_tests
from testlanes.model.plan import Job, Plan, Worker
from testlanes.model.results import LaneResult
from testlanes.model.wording import counted
from testlanes.plan.audit import Suite
from testlanes.plan.override_markers import with_marker_overrides
from testlanes.plan.partitions import LaneDefinition
from testlanes.plan.project import Project
from testlanes.runner.dispatcher import Dispatcher
from testlanes.runner.state import Tally
from testlanes.selection.expression import names_in, parse
from testlanes.selection.prescan import Prescan, far_reaching_conftests


@dataclass(frozen=True)
class Collected:
    """Every file's collection. `Findings.taken` starts with the lanes, in the config's order."""

    jobs: list[Job]
    tally: Tally

    @property
    def count(self) -> int:
        return sum(len(found.collected) for found in self.tally.findings.values())


def check_by_collection(
    project: Project, host: Host, suite: Suite, lanes: dict[str, LaneDefinition], scan: Prescan
) -> tuple[Collected, list[Finding]]:
    """Collects the suite, and finds broken files, pre-scan misses, holes and overlaps."""
    # Each registered marker alone is tried too, since any may be given to --marker.
    markers = [it for it in suite.listing.markers if it.isidentifier()]
    selections = [(lane.marker, lane.keyword) for lane in lanes.values()]
    selections += [(marker, "") for marker in markers]
    marker_scan = Prescan(project.root, suite.listing, markers, suite.files.values())
    names = {name.name for marker, _ in selections for name in names_in(parse(marker))}
    conftests = [
        conftest
        for conftest in far_reaching_conftests(suite.listing, suite.files.values())
        if scan.may_apply(conftest, names) or marker_scan.may_apply(conftest, names)
    ]
    jobs = _jobs(project, suite, tuple(selections), tuple(map(project.from_cwd, conftests)))
    probe = functools.partial(selections_with_tests, project, host)
    jobs = with_marker_overrides(project, suite.listing, jobs, probe, notes=[])
    jobs = [replace(it, lane=None, settings=replace(it.settings, device_mask="")) for it in jobs]
    tally = collect(project, host, jobs)
    findings = [Finding(kind="uncollectable", message=it.message) for it in tally.problems]
    wrong: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for job in jobs:
        file, found = tally.files[job.id], tally.findings[job.id]
        if file.status.is_red:
            why = file.fault.message if file.fault else file.message
            message = f"{job.path} cannot be collected: {why}"
            hint = "Run this check where the suite can be imported."
            findings.append(Finding(kind="uncollectable", message=message, hint=hint))
            continue
        scans = [scan] * len(lanes) + [marker_scan] * len(markers)
        missed = [
            marker
            for (marker, _), its_scan, taken in zip(selections, scans, found.taken, strict=False)
            if taken and not its_scan.may_match(parse(marker), suite.files[job.path])
        ]
        if missed:
            message = f"the pre-scan would wrongly drop {job.path} for {missed[0]!r}"
            hint = "Spell the marker as pytest.mark.NAME in the file, or set no-prescan."
            findings.append(Finding(kind="prescan-miss", message=message, hint=hint))
        for partition, takers, nodeid in _misplaced(project, job.path, found, lanes):
            wrong[partition, takers].append(nodeid)
    for (partition, takers), nodeids in wrong.items():
        where = f"in {' and '.join(takers)}" if takers else "in no lane"
        finding = Finding(
            kind="overlap" if takers else "hole",
            message=f"partition {partition}: {counted(len(nodeids), 'test')} {where}",
            hint="Change the lanes or the markers, so that exactly one lane takes each.",
            lanes=takers,
            examples=tuple(nodeids),
            is_from_collection=True,
        )
        findings.append(finding)
    return Collected(jobs, tally), findings


def _jobs(
    project: Project,
    suite: Suite,
    selections: tuple[tuple[str, str], ...],
    conftests: tuple[str, ...],
) -> list[Job]:
    not_skipped = [it for it in suite.files.items() if project.config.skip_reason(it[0]) is None]
    return [
        Job(
            id=number,
            path=path,
            target=project.from_cwd(absolute),
            arguments=suite.listed_by[absolute][0],
            lane=suite.listed_by[absolute][1],
            settings=project.sources.settings(suite.listed_by[absolute][1], path),
            suite=replace(suite.listing.options, basetemp=""),
            other_conftests=conftests,
            collect_only=selections,
        )
        for number, (path, absolute) in enumerate(not_skipped)
    ]


def collect(project: Project, host: Host, jobs: list[Job]) -> Tally:
    """Collects these jobs. Each must have `collect_only` set, so that no test runs."""
    settings = replace(project.sources.run_settings([]), maxfail=0, cluster="")
    plan = Plan(
        root=project.root,
        settings=settings,
        jobs=tuple(replace(job, settings=replace(job.settings, retries=0)) for job in jobs),
        found=len(jobs),
        lanes=(),
        groups=project.config.groups,
    )
    backend = LocalBackend(host, Worker(slots=settings.jobs or 1))
    return Dispatcher(plan, backend, lambda event: None, host.control, host.began).run()


def selections_with_tests(project: Project, host: Host, jobs: list[Job]) -> list[list[bool] | None]:
    """Returns for each job which of its selections take a test, or None if it fails to collect."""
    tally = collect(project, host, jobs)
    if host.control.signals:
        raise Stopped
    return [
        None if tally.files[job.id].status.is_red else list(map(bool, tally.findings[job.id].taken))
        for job in jobs
    ]


def _misplaced(
    project: Project, path: str, found: Findings, lanes: dict[str, LaneDefinition]
) -> Iterator[tuple[str, tuple[str, ...], str]]:
    taken = {lane: set(keys) for lane, keys in zip(lanes, found.taken, strict=False)}
    for partition, members in project.config.partitions.items():
        lanes_with_file = [lane for lane in members if lanes[lane].shape.walks(path)]
        if not any(lanes[lane].shape.covers(path) for lane in members):
            continue
        for key in found.collected:
            if len(takers := tuple(lane for lane in lanes_with_file if key in taken[lane])) != 1:
                yield partition, takers, nodeid_of(key)


def checked_for_emptiness(
    project: Project, host: Host, plan: Plan, tally: Tally, lane: LaneResult
) -> LaneResult:
    """Returns the lane, marked as emptied if neither this shard nor another has a test."""
    own = [file for file in tally.files.values() if file.lane == lane.name]
    if any(left.tests for left in plan.left_out if left.lane == lane.name):
        return lane
    if not plan.shard or lane.allow_empty or lane.emptied_by or any(map(holds_tests, own)):
        return lane
    others = [job for job in plan.other_shards if job.lane == lane.name]
    if any(_may_hold_tests(project, host, job) for job in others):
        return lane
    return replace(lane, emptied_by="pytest selects none in the files of any shard")


def _may_hold_tests(project: Project, host: Host, job: Job) -> bool:
    if host.control.level > StopLevel.RUN:
        return True
    tally = collect(project, host, [replace(job, collect_only=())])
    return bool(tally.findings[job.id].collected) or tally.files[job.id].status.is_red

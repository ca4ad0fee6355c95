"""`run-tests check --collect`: collect every file for real, and see which lanes take each test."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from testlanes.execute.backend import LocalBackend
from testlanes.execute.journal import nodeid_of
from testlanes.execute.work import Findings
from testlanes.model.checks import Finding
from testlanes.model.plan import Job, Plan, Worker
from testlanes.model.wording import counted
from testlanes.plan.audit import Suite
from testlanes.plan.partitions import LaneDefinition
from testlanes.plan.project import Workspace
from testlanes.runner.dispatcher import Dispatcher
from testlanes.runner.state import Tally
from testlanes.selection.expression import names_in, parse
from testlanes.selection.prescan import Prescan, far_reaching_conftests


def check_by_collection(
    workspace: Workspace, suite: Suite, lanes: dict[str, LaneDefinition], scan: Prescan
) -> tuple[int, list[Finding]]:
    """How many tests there are, and what is wrong with them."""
    # Each registered marker alone is tried too, since any may be given to --marker.
    markers = [it for it in suite.listing.markers if it.isidentifier()]
    selections = [(lane.marker, lane.keyword) for lane in lanes.values()]
    selections += [(marker, "") for marker in markers]
    marker_scan = Prescan(workspace.root, suite.listing, markers, suite.files.values())
    names = {name.name for marker, _ in selections for name in names_in(parse(marker))}
    conftests = [
        conftest
        for conftest in far_reaching_conftests(suite.listing, suite.files.values())
        if scan.may_apply(conftest, names) or marker_scan.may_apply(conftest, names)
    ]
    jobs = _jobs(workspace, suite, tuple(selections), tuple(map(workspace.from_cwd, conftests)))
    tally = collect(workspace, jobs)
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
            findings.append(
                Finding(
                    kind="prescan-miss",
                    message=f"the pre-scan would wrongly drop {job.path} for {missed[0]!r}",
                    hint="Spell the marker as pytest.mark.NAME in the file, or set no-prescan.",
                )
            )
        for partition, takers, nodeid in _misplaced(workspace, job.path, found, lanes):
            wrong[partition, takers].append(nodeid)
    for (partition, takers), nodeids in wrong.items():
        fate = f"in {' and '.join(takers)}" if takers else "in no lane"
        findings.append(
            Finding(
                kind="overlap" if takers else "hole",
                message=f"partition {partition}: {counted(len(nodeids), 'test')} {fate}",
                hint="Change the lanes or the markers, so that exactly one lane takes each.",
                lanes=takers,
                examples=tuple(nodeids),
                is_from_collection=True,
            )
        )
    return sum(len(found.collected) for found in tally.findings.values()), findings


def _jobs(
    workspace: Workspace,
    suite: Suite,
    selections: tuple[tuple[str, str], ...],
    conftests: tuple[str, ...],
) -> list[Job]:
    live = [it for it in suite.files.items() if workspace.config.skip_reason(it[0]) is None]
    return [
        Job(
            id=number,
            path=path,
            target=workspace.from_cwd(absolute),
            arguments=suite.listed_by[absolute][0],
            settings=replace(
                workspace.sources.settings(suite.listed_by[absolute][1], path),
                retries=0,
                device_mask="",
            ),
            suite=replace(suite.listing.options, basetemp=""),
            other_conftests=conftests,
            collect_only=selections,
        )
        for number, (path, absolute) in enumerate(live)
    ]


def collect(workspace: Workspace, jobs: list[Job]) -> Tally:
    """Each job has `collect_only`, so it runs nothing."""
    settings = replace(workspace.sources.run_settings([]), maxfail=0, cluster="")
    plan = Plan(
        root=workspace.root,
        settings=settings,
        jobs=tuple(jobs),
        found=len(jobs),
        lanes=(),
        groups=workspace.config.groups,
    )
    backend = LocalBackend(workspace.host, Worker(slots=settings.jobs or 1))
    host = workspace.host
    return Dispatcher(plan, backend, lambda event: None, host.control, host.began).run()


def _misplaced(
    workspace: Workspace, path: str, found: Findings, lanes: dict[str, LaneDefinition]
) -> Iterator[tuple[str, tuple[str, ...], str]]:
    taken = {lane: set(keys) for lane, keys in zip(lanes, found.taken, strict=False)}
    for partition, members in workspace.config.partitions.items():
        walkers = [lane for lane in members if lanes[lane].shape.walks(path)]
        is_covered = any(lanes[lane].shape.covers(path) for lane in members)
        for key in found.collected if is_covered else ():
            if len(takers := tuple(lane for lane in walkers if key in taken[lane])) != 1:
                yield partition, takers, nodeid_of(key)

"""`run-tests check`: prove the partitions, and audit the config against the suite."""

import os
from collections.abc import Iterator
from dataclasses import replace

from testlanes.config.patterns import idle_lines
from testlanes.model.checks import CheckReport, Finding, PartitionReport
from testlanes.model.errors import suggest
from testlanes.model.invocation import Invocation
from testlanes.model.plan import Listing
from testlanes.model.wording import counted
from testlanes.pipeline.choosing import listing_notes
from testlanes.pipeline.proving import LaneDefinition, definition_of, report_on
from testlanes.pipeline.scope import default_paths
from testlanes.pipeline.survey import Suite, survey
from testlanes.pipeline.workspace import Workspace, opened
from testlanes.selection.expression import names_in
from testlanes.selection.prescan import Prescan


def check(invocation: Invocation, collect: bool) -> CheckReport:
    with opened(invocation) as workspace:
        config = workspace.config
        suite = _whole_suite(workspace)
        listing = suite.listing
        lanes = {name: definition_of(workspace, name, listing) for name in config.lanes}
        names = {it.name for lane in lanes.values() for it in names_in(lane.shape.expression)}
        names.update(listing.options.declared_markers)
        scan = Prescan(workspace.root, listing, names, suite.files.values())
        live = [path for path in suite.files if config.skip_reason(path) is None]
        partitions = [report_on(workspace, name, listing, live) for name in config.partitions]
        findings = [
            *(Finding(kind="caution", message=it, fails=False) for it in config.cautions),
            *_unreadable(workspace, listing),
            *_missing_paths(workspace),
            *_marked_but_skipped(workspace, suite, scan),
            *_idle_patterns(workspace, suite),
            *_unregistered_markers(lanes, listing, scan),
            *_outside_partitions(workspace, lanes, live),
        ]
        collected = None
        if collect:
            collected, found = survey(workspace, suite, lanes, scan)
            findings += found
            partitions = [_after_collection(it, lanes) for it in partitions]
        every = [*findings, *(finding for it in partitions for finding in it.findings)]
        return CheckReport(
            ok=not any(finding.fails for finding in every),
            partitions=tuple(partitions),
            findings=tuple(findings),
            notes=tuple(listing_notes(workspace)),
            collected=collected,
        )


def _after_collection(report: PartitionReport, lanes: dict[str, LaneDefinition]) -> PartitionReport:
    """Real collection has judged today's tests, so what cannot be proved is no longer a guess."""
    if any(lanes[name].is_beyond_collection for name in report.lanes):
        return report
    findings = tuple(replace(it, fails=it.kind != "unprovable") for it in report.findings)
    return replace(report, findings=findings)


def _whole_suite(workspace: Workspace) -> Suite:
    """What any lane walks, and what plain pytest does."""
    arguments: dict[str, tuple[tuple[str, ...], str | None]] = {}
    listings = []

    def add(paths: list[str], lane: str | None) -> Listing:
        given = tuple(workspace.from_cwd(path) for path in paths if os.path.exists(path))
        listings.append(workspace.listing(given, workspace.sources.settings(lane)))
        for path in listings[-1].files:
            arguments.setdefault(path, (given, lane))
        return listings[-1]

    first = add(list(workspace.sources.settings().paths), None)
    for lane, layer in workspace.config.lanes.items():
        if "paths" in layer or "pytest-args" in layer:
            add(list(workspace.sources.settings(lane).paths) or default_paths(first.options), lane)
    if workspace.config.top.get("paths") or workspace.sources.cwd != workspace.root:
        add(default_paths(first.options), None)
    listing = replace(
        first,
        files={path: kind for it in listings for path, kind in it.files.items()},
        markers=tuple({name for it in listings for name in it.markers}),
        conftests=tuple({path for it in listings for path in it.conftests}),
        unreadable={path: why for it in listings for path, why in it.unreadable.items()},
    )
    return Suite(listing, {workspace.relative(path): path for path in listing.files}, arguments)


def _unreadable(workspace: Workspace, listing: Listing) -> Iterator[Finding]:
    for path, why in listing.unreadable.items():
        if workspace.config.skip_reason(name := workspace.relative(path)) is None:
            message = f"cannot read {name}: {why}"
            yield Finding(kind="unreadable", message=message, hint="Repair or remove it.")


def _missing_paths(workspace: Workspace) -> Iterator[Finding]:
    config = workspace.config
    layers = {"the config": config.top} | {f"lane {name}": it for name, it in config.lanes.items()}
    for owner, layer in layers.items():
        for path in (*layer.get("paths", ()), *layer.get("exclude-paths", ())):
            if not os.path.exists(path):
                message = f"{owner} names {workspace.relative(path)}, which does not exist"
                yield Finding(kind="missing-path", message=message, hint="Correct or remove it.")


def _marked_but_skipped(workspace: Workspace, suite: Suite, scan: Prescan) -> Iterator[Finding]:
    for path, absolute in suite.files.items():
        if workspace.config.skip_reason(path) is not None and (marks := scan.spelled_in(absolute)):
            yield Finding(
                kind="marked-but-skipped",
                message=f"{path} has the marker {', '.join(sorted(marks))}, but it is on the skip "
                "list, so it never runs",
                hint="Take it off the skip list, or remove the marker.",
            )


def _idle_patterns(workspace: Workspace, suite: Suite) -> Iterator[Finding]:
    paths = [*suite.files, *map(workspace.relative, suite.listing.unreadable)]
    for owner, lines in workspace.config.pattern_lines.items():
        for line in idle_lines(lines, paths):
            yield Finding(
                kind="idle-pattern",
                message=f"the {owner} pattern {line!r} matches no test file",
                hint=f"{suggest(line, suite.files)} Correct or remove it.".strip(),
            )


def _unregistered_markers(
    lanes: dict[str, LaneDefinition], listing: Listing, scan: Prescan
) -> Iterator[Finding]:
    for lane, definition in lanes.items():
        for name in dict.fromkeys(it.name for it in names_in(definition.shape.expression)):
            if name not in listing.markers and not scan.is_registered_in_source(name):
                yield Finding(
                    kind="unregistered-marker",
                    message=f"lane {lane} uses the marker {name!r}, which nothing registers",
                    hint=f"{suggest(name, listing.markers)} If new, add it to pytest's `markers`.",
                    lanes=(lane,),
                )


def _outside_partitions(
    workspace: Workspace, lanes: dict[str, LaneDefinition], files: list[str]
) -> Iterator[Finding]:
    members = {lane for lanes in workspace.config.partitions.values() for lane in lanes}
    outside = [
        it for it in files if members and not any(lanes[m].shape.covers(it) for m in members)
    ]
    in_a_lane = {it for it in outside if any(lane.shape.walks(it) for lane in lanes.values())}
    for paths, fails in (
        ([it for it in outside if it not in in_a_lane], True),
        (sorted(in_a_lane), False),
    ):
        if paths:
            yield Finding(
                kind="outside-partitions",
                message=f"{counted(len(paths), 'test file')} under no partition's paths"
                + ("" if fails else ", where only a lane outside the partitions walks"),
                hint="Add the folder to a partition's lanes, or the files to the skip list.",
                examples=tuple(paths),
                fails=fails,
            )

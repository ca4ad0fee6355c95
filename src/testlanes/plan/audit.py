"""Checks the config against the suite as it is today."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from testlanes.config.patterns import unmatched_lines
from testlanes.model.checks import Finding
from testlanes.model.errors import suggest
from testlanes.model.plan import Listing
from testlanes.model.wording import counted
from testlanes.plan.lister import Lister
from testlanes.plan.partitions import LaneDefinition
from testlanes.plan.project import Project
from testlanes.plan.scope import default_paths
from testlanes.selection.expression import names_in
from testlanes.selection.prescan import Prescan


@dataclass(frozen=True)
class Suite:
    listing: Listing
    # The absolute path of each file, by its path from the root.
    files: dict[str, str]
    # The path arguments and the lane with which each file was first listed, by its absolute path.
    listed_by: dict[str, tuple[tuple[str, ...], str | None]]


def whole_suite(lister: Lister) -> Suite:
    """Lists every file that any lane, or plain pytest, would collect."""
    listed_by: dict[str, tuple[tuple[str, ...], str | None]] = {}
    listings = []
    by_lane: dict[str | None, Listing] = {}

    def add(paths: list[str], lane: str | None) -> Listing:
        given = tuple(lister.project.from_cwd(path) for path in paths if os.path.exists(path))
        listings.append(lister.listing(given, lister.project.sources.settings(lane)))
        for path in listings[-1].files:
            listed_by.setdefault(path, (given, lane))
        return listings[-1]

    first = add(list(lister.project.sources.settings().paths), None)
    project = lister.project
    for lane, layer in project.config.lanes.items():
        if "paths" in layer or "pytest-args" in layer:
            paths = list(project.sources.settings(lane).paths) or default_paths(first.options)
            by_lane[lane] = add(paths, lane)
    if project.config.top.get("paths") or project.sources.cwd != project.root:
        add(default_paths(first.options), None)
    listing = replace(
        first,
        files={path: kind for it in listings for path, kind in it.files.items()},
        markers=tuple({name for it in listings for name in it.markers}),
        conftests=tuple({path for it in listings for path in it.conftests}),
        marker_in_use=lambda marker, lane: by_lane.get(lane, first).marker_in_use(marker, lane),
        unreadable={path: why for it in listings for path, why in it.unreadable.items()},
    )
    return Suite(listing, {project.relative(path): path for path in listing.files}, listed_by)


def audit(
    project: Project, suite: Suite, lanes: dict[str, LaneDefinition], scan: Prescan, kept: list[str]
) -> list[Finding]:
    """Returns what is wrong with the config. `kept` are the files that are not on the skip list."""
    config, listing = project.config, suite.listing
    return [
        *(Finding(kind="caution", message=it, fails=False) for it in config.cautions),
        *_unreadable(project, listing),
        *_missing_paths(project),
        *_marked_but_skipped(project, suite, scan),
        *_unmatched_patterns(project, suite),
        *_unregistered_markers(lanes, listing, scan),
        *_outside_partitions(project, lanes, kept),
    ]


def _unreadable(project: Project, listing: Listing) -> Iterator[Finding]:
    for path, why in listing.unreadable.items():
        if project.config.skip_reason(name := project.relative(path)) is None:
            message = f"cannot read {name}: {why}"
            yield Finding(kind="unreadable", message=message, hint="Repair or remove it.")


def _missing_paths(project: Project) -> Iterator[Finding]:
    config = project.config
    layers = {"the config": config.top} | {f"lane {name}": it for name, it in config.lanes.items()}
    for owner, layer in layers.items():
        for path in (*layer.get("paths", ()), *layer.get("exclude-paths", ())):
            if not os.path.exists(path):
                message = f"{owner} names {project.relative(path)}, which does not exist"
                yield Finding(kind="missing-path", message=message, hint="Correct or remove it.")


def _marked_but_skipped(project: Project, suite: Suite, scan: Prescan) -> Iterator[Finding]:
    for path, absolute in suite.files.items():
        if project.config.skip_reason(path) is not None and (marks := scan.spelled_in(absolute)):
            yield Finding(
                kind="marked-but-skipped",
                message=f"{path} has the marker {', '.join(sorted(marks))}, but it is on the skip "
                "list, so it never runs",
                hint="Take it off the skip list, or remove the marker.",
            )


def _unmatched_patterns(project: Project, suite: Suite) -> Iterator[Finding]:
    paths = [*suite.files, *map(project.relative, suite.listing.unreadable)]
    for owner, lines in project.config.pattern_lines.items():
        for line in unmatched_lines(lines, paths):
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
    project: Project, lanes: dict[str, LaneDefinition], files: list[str]
) -> Iterator[Finding]:
    members = {lane for lanes in project.config.partitions.values() for lane in lanes}
    if not members:
        return
    outside = [path for path in files if not any(lanes[it].shape.covers(path) for it in members)]
    in_a_lane = {path for path in outside if any(it.shape.walks(path) for it in lanes.values())}
    if in_no_lane := [path for path in outside if path not in in_a_lane]:
        yield _outside(in_no_lane, "", fails=True)
    if in_a_lane:
        yield _outside(sorted(in_a_lane), ", run only by a lane in no partition", fails=False)


def _outside(paths: list[str], remark: str, fails: bool) -> Finding:
    message = f"{counted(len(paths), 'test file')} under no partition's paths{remark}"
    hint = "Add the folder to a partition's lanes, or the files to the skip list."
    return Finding(
        kind="outside-partitions", message=message, hint=hint, examples=tuple(paths), fails=fails
    )

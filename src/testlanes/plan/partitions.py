"""Proves the config's partitions, and says which of today's tests a defect concerns."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from testlanes.mask import Mask
from testlanes.model.checks import Finding, PartitionReport
from testlanes.model.errors import CommandError
from testlanes.model.plan import Listing, Plan
from testlanes.plan.project import Project
from testlanes.plan.scope import default_paths, narrowing_arguments
from testlanes.selection.expression import parse
from testlanes.selection.filters import RULE_KINDS, PathRule
from testlanes.selection.marks import MarkReader
from testlanes.selection.partition import MAX_MARKERS, Defect, LaneShape, prove
from testlanes.selection.source import parse_file


@dataclass(frozen=True)
class LaneDefinition:
    """A lane as the config and the suite define it, with no flag or variable applied."""

    shape: LaneShape
    marker: str
    keyword: str
    # The lane drops tests in a way that not even `check --collect` sees, such as `--deselect`.
    has_hidden_narrowing: bool


def definition_of(project: Project, lane: str, listing: Listing) -> LaneDefinition:
    layer = project.config.top | project.config.lanes[lane]
    marker = listing.marker_in_use(layer.get("marker", listing.options.marker), lane).expression
    keyword = layer.get("k", listing.options.keyword)
    hidden_narrowing = _hidden_narrowing(project, lane)
    paths = layer.get("paths") or default_paths(listing.options)
    rules = [
        PathRule(kind, tuple(map(project.relative, values)) if kind == "exclude-paths" else values)
        for kind in RULE_KINDS
        if (values := layer.get(kind))
    ]
    by_keyword = "selects by -k" if keyword else ""
    shape = LaneShape(
        name=lane,
        expression=parse(marker, f"lane {lane}"),
        paths=tuple(map(project.relative, paths)),
        rules=tuple(rules),
        unprovable_because=hidden_narrowing or by_keyword,
    )
    return LaneDefinition(shape, marker, keyword, has_hidden_narrowing=bool(hidden_narrowing))


def _hidden_narrowing(project: Project, lane: str) -> str:
    """Returns how the lane's own settings drop tests. What all lanes drop is not in the suite."""
    own = project.config.lanes[lane]
    if arguments := narrowing_arguments(own.get("pytest-args", ())):
        return f"passes {arguments[0]} to pytest"
    if "PYTEST_ADDOPTS" in own.get("env", {}):
        return "sets PYTEST_ADDOPTS"
    mask = (project.config.top | own).get("device-mask")
    return "selects by a device mask" if mask and Mask(mask).is_shard else ""


def report_on(
    project: Project, name: str, listing: Listing, files: Sequence[str] = ()
) -> PartitionReport:
    """Proves one partition. `files` are searched for examples of tests that a defect affects."""
    members = project.config.partitions[name]
    shapes = [definition_of(project, lane, listing).shape for lane in members]
    proof = prove(shapes)
    findings = []
    for why in proof.unprovable:
        message = f"cannot be proved: {why}"
        if proof.too_large:
            hint = f"Split it into partitions of up to {MAX_MARKERS} markers."
            findings.append(Finding(kind="too-large", message=message, hint=hint))
        else:
            hint = "Select by plain markers and paths. For -k, there is `check --collect`."
            findings.append(Finding(kind="unprovable", message=message, hint=hint))
    tests = list(_spelled_tests(project, files)) if proof.defects else []
    findings += [
        Finding(
            kind="overlap" if defect.lanes else "hole",
            message=str(defect),
            hint="Change the lanes' markers or paths, so that exactly one takes it.",
            lanes=defect.lanes or defect.near_misses or defect.walkers,
            examples=tuple(_affected_tests(defect, shapes, tests)),
        )
        for defect in proof.defects
    ]
    return PartitionReport(
        name=name,
        lanes=members,
        holds=not findings,
        markers=proof.markers,
        rows=proof.rows,
        findings=tuple(findings),
    )


def require_sound_partitions(project: Project, listing: Listing, plan: Plan) -> tuple[str, ...]:
    """Refuses a partition with a hole or an overlap. Returns notes on the unprovable ones."""
    notes = []
    for name in plan.partitions:
        report = report_on(project, name, listing)
        if defects := [it.message for it in report.findings if it.kind in ("hole", "overlap")]:
            raise CommandError(
                "\n  ".join([f"partition {name} does not hold, so nothing ran:", *defects]),
                "Fix the lanes. `run-tests check` shows the truth table.",
            )
        notes += [f"partition {name} {finding.message}" for finding in report.findings]
    return tuple(notes)


def _spelled_tests(project: Project, files: Sequence[str]) -> Iterator[tuple[str, str, set[str]]]:
    for path in files:
        absolute = os.path.join(project.root, path)
        if path.endswith(".py") and (tree := parse_file(absolute)):
            yield from ((path, name, marks) for name, marks in MarkReader(tree).tests().items())


def _affected_tests(
    defect: Defect, shapes: list[LaneShape], tests: list[tuple[str, str, set[str]]]
) -> Iterator[str]:
    for path, name, marks in tests:
        if marks.issuperset(defect.present) and marks.isdisjoint(defect.absent):
            is_covered = any(shape.covers(path) for shape in shapes)
            if is_covered and defect.walkers == tuple(it.name for it in shapes if it.walks(path)):
                yield f"{path}::{name}"

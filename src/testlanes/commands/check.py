"""`run-tests check`: prove the partitions, and audit the config against the suite."""

from dataclasses import replace

from testlanes.commands.workspace import opened
from testlanes.features.known.staleness import expired, idle_by_collection
from testlanes.model.checks import CheckReport, PartitionReport
from testlanes.model.invocation import Invocation
from testlanes.plan.audit import audit, whole_suite
from testlanes.plan.choice import listing_notes
from testlanes.plan.partitions import LaneDefinition, definition_of, report_on
from testlanes.runner.collect_only import check_by_collection
from testlanes.selection.expression import names_in
from testlanes.selection.prescan import Prescan


def check(invocation: Invocation, collect: bool) -> CheckReport:
    with opened(invocation) as workspace:
        suite = whole_suite(workspace.lister)
        project = workspace.lister.project
        config = project.config
        listing = suite.listing
        lanes = {name: definition_of(project, name, listing) for name in config.lanes}
        names = {it.name for lane in lanes.values() for it in names_in(lane.shape.expression)}
        names.update(listing.options.declared_markers)
        scan = Prescan(project.root, listing, names, suite.files.values())
        unskipped = [path for path in suite.files if config.skip_reason(path) is None]
        partitions = [report_on(project, name, listing, unskipped) for name in config.partitions]
        findings = [*audit(project, suite, lanes, scan, unskipped), *expired(config.known)]
        collected = None
        if collect:
            collected, found = check_by_collection(project, workspace.host, suite, lanes, scan)
            findings += [*found, *idle_by_collection(project, workspace.host, collected, lanes)]
            partitions = [_after_collection(it, lanes) for it in partitions]
        all_findings = [*findings, *(finding for it in partitions for finding in it.findings)]
        return CheckReport(
            ok=not any(finding.fails for finding in all_findings),
            partitions=tuple(partitions),
            findings=tuple(findings),
            notes=tuple(listing_notes(project, workspace.lister.listings)),
            collected=collected.count if collected else None,
        )


def _after_collection(report: PartitionReport, lanes: dict[str, LaneDefinition]) -> PartitionReport:
    """Turns "cannot be proved" into a warning, since collection has checked each existing test."""
    if any(lanes[name].has_hidden_narrowing for name in report.lanes):
        return report
    findings = tuple(replace(it, fails=it.kind != "unprovable") for it in report.findings)
    return replace(report, findings=findings)

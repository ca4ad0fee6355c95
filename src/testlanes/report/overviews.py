"""The output of `list`, `lanes`, `check`, `bisect` and `history`, and error messages."""

import contextlib
import json
import sys
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from rich.console import Console
from rich.text import Text

from testlanes.model.checks import (
    Bisection,
    CheckReport,
    Finding,
    HistoryReport,
    LaneEntry,
    PartitionReport,
    TestHistory,
)
from testlanes.model.plan import Job, Plan
from testlanes.model.results import SKIP_LIST
from testlanes.model.wording import counted
from testlanes.report.blocks import on_devices, with_lane
from testlanes.report.console import Stream, error, make_console, note, plain_table, warning
from testlanes.report.github import GitHub
from testlanes.report.text import one_line, printable

_EXAMPLES_SHOWN, _OUTCOMES_SHOWN = 20, 30
_LETTERS = {"passed": ".", "xpassed": ".", "xfailed": "x", "flaky": "~"}


def show_plan(
    plan: Plan, why: bool, as_json: bool, tests: Mapping[int, Sequence[str]] | None = None
) -> None:
    """Prints the selected files, or with `tests` each job's node ids. Remarks go to stderr."""
    out, err = _stdout("never"), _stderr(plan.settings.color)
    jobs = sorted(plan.jobs, key=lambda job: job.id)
    paths = list(dict.fromkeys(job.path for job in jobs))
    lines = [f"{len(paths):,} of {counted(plan.found, 'file')}"]
    lines += [f"  {selection}" for selection in plan.selections]
    if as_json:
        files = [_file_entry(job, tests) for job in jobs]
        rest = {"left_out": plan.left_out, "selections": plan.selections, "notes": plan.notes}
        _print_json({"root": plan.root, "files": files, **rest})
    else:
        if names := paths if tests is None else [it for job in jobs for it in tests[job.id]]:
            out.out("\n".join(map(one_line, dict.fromkeys(names))))
        for job in jobs:
            if why and job.changed_because:
                lines.append(f"runs: {with_lane(job.path, job.lane)}: {job.changed_because}")
        for left in plan.left_out:
            if why or left.step == SKIP_LIST:
                name = with_lane(left.path, left.lane)
                lines.append(f"left out: {name}: {left.step}: {left.reason}")
    err.out("\n".join(map(one_line, lines)))
    _show_notes(err, plan.notes)
    for text in plan.cautions:
        err.print(warning(text))


def _file_entry(job: Job, tests: Mapping[int, Sequence[str]] | None) -> dict[str, object]:
    entry: dict[str, object] = {"path": job.path, "lane": job.lane}
    if job.changed_because:
        entry["why"] = job.changed_because
    if tests is not None:
        entry["tests"] = tests[job.id]
    return entry


def show_bisection(found: Bisection, as_json: bool, color: str) -> None:
    if as_json:
        _print_json(found)
        return
    out = _stdout(color)
    out.print(Text(one_line(found.message), "bold"))
    if found.command:
        out.print(Text.assemble(("to see it: ", "bold"), one_line(found.command)))


def show_text(text: str, notes: Iterable[str], color: str) -> None:
    Stream(sys.stdout).write(text)
    _show_notes(_stderr(color), notes)


def show_history(history: HistoryReport, as_json: bool, color: str) -> None:
    if as_json:
        _print_json(history)
        return
    out = _stdout(color)
    _show_notes(out, history.notes)
    failed = counted(len(history.tests), "test") if history.tests else "no test"
    out.print(Text(f"{failed} failed in {counted(history.runs, 'run')}", "bold"))
    for test in history.tests:
        title = with_lane(test.nodeid, test.lane)
        out.print(Text.assemble((f"{test.trend:<7}", "bold"), one_line(title)))
        out.print(Text(f"       {one_line(_history_line(test))}"))
    if history.tests:
        legend = ". passed, F failed, E error, C crashed, T timeout, ~ flaky; the oldest first"
        out.print(Text(legend, "dim"))
    for entry in history.known_passing:
        passes = f"{counted(entry.passes, 'time')} of {entry.passes:,}"
        text = f"the known failure {entry.pattern} has passed {passes}: {entry.reason}"
        out.print(note(one_line(text)))


def _history_line(test: TestHistory) -> str:
    letters = "".join(_LETTERS.get(it.value, it.value[0].upper()) for it in test.outcomes)
    line = f"{letters[-_OUTCOMES_SHOWN:]}  failed {test.failures:,} of {test.runs:,}"
    line += f", since {test.since[:16].replace('T', ' ')}{on_devices(test.devices)}"
    return f"{line}, known: {test.known}" if test.known else line


def show_progress(text: str, color: str) -> None:
    _stderr(color).print(Text(one_line(text), "dim"))


def show_lanes(lanes: Sequence[LaneEntry], notes: Sequence[str], as_json: bool, color: str) -> None:
    if as_json:
        # The matrix is one line, since the output of a GitHub Actions step has to be.
        _print_json({"include": lanes}, indent=None)
    elif lanes:
        headers = ["lane", "marker", "paths", "partitions", "notes"]
        _print_table(_stdout(color), headers, [_lane_row(lane) for lane in lanes])
    reasons = [f"{it.lane} stays: {it.why}" for it in lanes if it.why]
    _show_notes(_stderr(color), [*reasons, *notes])


def _lane_row(lane: LaneEntry) -> list[str]:
    keywords = f"-k {lane.k!r}" if lane.k else ""
    filters = " ".join(filter(None, [lane.marker, keywords]))
    flags = {"default": lane.default, "exclusive": lane.exclusive}
    notes = ", ".join(name for name, is_set in flags.items() if is_set)
    return [lane.lane, filters, " ".join(lane.paths), " ".join(lane.partitions), notes]


def show_check(report: CheckReport, as_json: bool, color: str) -> None:
    if as_json:
        _print_json(report)
        return
    out = _stdout(color)
    _show_notes(out, report.notes)
    for partition in report.partitions:
        _show_partition(out, partition)
    if report.collected is not None:
        out.print(Text(f"collected {counted(report.collected, 'test')}"))
    for finding in report.findings:
        _show_finding(out, finding)
    out.print(Text("check passed", "bold green") if report.ok else Text("check failed", "bold red"))


def show_error(message: str, hint: str) -> None:
    err = make_console(Stream(sys.stderr, on_failure=lambda cause: None))
    # The message may quote what a conftest printed, which must not act as a workflow command.
    with GitHub.detect(err.out) or contextlib.nullcontext():
        err.print(error(message))
        if hint:
            err.print(Text(printable(hint)))


def _show_partition(out: Console, partition: PartitionReport) -> None:
    if partition.holds:
        verdict = ("holds", "green")
    elif any(it.kind in ("hole", "overlap") for it in partition.findings):
        verdict = ("does not hold", "red")
    else:
        verdict = ("is not proved", "red")
    heading = f"partition {partition.name} ({', '.join(partition.lanes)}) "
    out.print(Text.assemble((heading, "bold"), verdict))
    rows = []
    for row in partition.rows:
        has_markers = ["yes" if marker in row.markers else "no" for marker in partition.markers]
        rows.append([row.region, *has_markers, " + ".join(row.lanes) or "(none)"])
    if rows:
        _print_table(out, ["under", *partition.markers, "lane"], rows)
    for finding in partition.findings:
        _show_finding(out, finding)


def _show_finding(out: Console, finding: Finding) -> None:
    out.print(error(finding.message) if finding.fails else warning(finding.message))
    # A flaw in a partition can concern most of a suite, so only a few examples are shown. What
    # a real collection finds is listed in full, since each example needs its own fix.
    limit = None if finding.is_from_collection else _EXAMPLES_SHOWN
    lines = list(finding.examples[:limit])
    if more := len(finding.examples) - len(lines):
        lines.append(f"and {more:,} more, which --format json lists")
    if not lines and finding.kind in ("hole", "overlap"):
        lines.append("no such test exists yet, by the markers spelled in the files")
    for line in filter(None, [*lines, finding.hint]):
        out.print(Text(f"  {one_line(line)}"))


def _show_notes(console: Console, notes: Iterable[str]) -> None:
    for text in notes:
        console.print(note(text))


def _print_table(out: Console, headers: list[str], rows: list[list[str]]) -> None:
    table = plain_table()
    for header in headers:
        table.add_column(Text(one_line(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    out.print(table, soft_wrap=False)


def _print_json(value: object, indent: int | None = 2) -> None:
    Stream(sys.stdout).write(json.dumps(msgspec.to_builtins(value), indent=indent) + "\n")


def _stdout(color: str) -> Console:
    return make_console(Stream(sys.stdout), color)


def _stderr(color: str) -> Console:
    return make_console(Stream(sys.stderr), color)

"""What the commands print that run no test."""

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
from testlanes.report.console import Stream, error, make_console, note, plain_table, warning
from testlanes.report.github import GitHub
from testlanes.report.text import one_line, printable

_EXAMPLES_SHOWN, _OUTCOMES_SHOWN = 20, 30
_LETTERS = {"passed": ".", "xpassed": ".", "xfailed": "x", "flaky": "~"}


def show_plan(
    plan: Plan, why: bool, as_json: bool, tests: Mapping[int, Sequence[str]] | None = None
) -> None:
    """`tests` has each job's node ids, if those are asked for."""
    out, err = (
        make_console(Stream(sys.stdout), "never"),
        make_console(Stream(sys.stderr), plan.settings.color),
    )
    jobs = sorted(plan.jobs, key=lambda job: job.id)
    paths = list(dict.fromkeys(job.path for job in jobs))
    if as_json:
        files = [_file_entry(job, tests) for job in jobs]
        rest = {"left_out": plan.left_out, "selections": plan.selections, "notes": plan.notes}
        _print_json(out, {"root": plan.root, "files": files, **rest}, indent=2)
    elif shown := paths if tests is None else [it for job in jobs for it in tests[job.id]]:
        out.out("\n".join(map(one_line, dict.fromkeys(shown))))
    lines = [f"{len(paths):,} of {counted(plan.found, 'file')}"]
    lines += [f"  {selection}" for selection in plan.selections]
    for job in jobs if why and not as_json else ():
        lane = f" [{job.lane}]" if job.lane else ""
        lines += [f"runs: {job.path}{lane}: {job.changed_because}"] * bool(job.changed_because)
    for left in plan.left_out if not as_json else ():
        if why or left.step == SKIP_LIST:
            lane = f" [{left.lane}]" if left.lane else ""
            lines.append(f"left out: {left.path}{lane}: {left.step}: {left.reason}")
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
    out = make_console(Stream(sys.stdout), color)
    if as_json:
        _print_json(out, found, indent=2)
        return
    out.print(Text(one_line(found.message), "bold"))
    if found.command:
        out.print(Text.assemble(("to see it: ", "bold"), one_line(found.command)))


def show_text(text: str, notes: Iterable[str], color: str) -> None:
    make_console(Stream(sys.stdout), "never").file.write(text)
    _show_notes(make_console(Stream(sys.stderr), color), notes)


def show_history(history: HistoryReport, as_json: bool, color: str) -> None:
    out = make_console(Stream(sys.stdout), color)
    if as_json:
        _print_json(out, history, indent=2)
        return
    _show_notes(out, history.notes)
    failed = counted(len(history.tests), "test") if history.tests else "no test"
    out.print(Text(f"{failed} failed in {counted(history.runs, 'run')}", "bold"))
    for test in history.tests:
        title, facts = _history_lines(test)
        out.print(Text.assemble((f"{test.trend:<7}", "bold"), one_line(title)))
        out.print(Text(f"       {one_line(facts)}"))
    if history.tests:
        legend = ". passed, F failed, E error, C crashed, T timeout, ~ flaky; the oldest first"
        out.print(Text(legend, "dim"))
    for it in history.known_passing:
        passes = counted(it.passes, "time")
        text = f"the known failure {it.pattern} has passed {passes} of {it.passes:,}: {it.reason}"
        out.print(note(one_line(text)))


def _history_lines(test: TestHistory) -> tuple[str, str]:
    letters = "".join(_LETTERS.get(it.value, it.value[0].upper()) for it in test.outcomes)
    devices = ", ".join(f"{name} ({count:,}x)" for name, count in test.devices.items())
    facts = [
        f"{letters[-_OUTCOMES_SHOWN:]}  failed {test.failures:,} of {test.runs:,}",
        f"since {test.since[:16].replace('T', ' ')}",
        devices and f"on device {devices}",
        test.known and f"known: {test.known}",
    ]
    return test.nodeid + (f" [{test.lane}]" if test.lane else ""), ", ".join(filter(None, facts))


def show_progress(text: str, color: str) -> None:
    make_console(Stream(sys.stderr), color).print(Text(one_line(text), "dim"))


def show_lanes(lanes: Sequence[LaneEntry], notes: Sequence[str], as_json: bool, color: str) -> None:
    out, err = make_console(Stream(sys.stdout), color), make_console(Stream(sys.stderr), color)
    if as_json:
        # On one line, as a step's output has to be.
        _print_json(out, {"include": lanes}, indent=None)
    elif lanes:
        rows = [
            [
                it.lane,
                " ".join(filter(None, [it.marker, it.k and f"-k {it.k!r}"])),
                " ".join(it.paths),
                " ".join(it.partitions),
                ", ".join(["default"] * it.default + ["exclusive"] * it.exclusive),
            ]
            for it in lanes
        ]
        _print_table(out, ["lane", "marker", "paths", "partitions", "notes"], rows)
    _show_notes(err, [*(f"{it.lane} stays: {it.why}" for it in lanes if it.why), *notes])


def show_check(report: CheckReport, as_json: bool, color: str) -> None:
    out = make_console(Stream(sys.stdout), color)
    if as_json:
        _print_json(out, report, indent=2)
        return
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
    # The message may quote what a conftest printed.
    with GitHub.detect(err.out) or contextlib.nullcontext():
        err.print(error(message))
        if hint:
            err.print(Text(printable(hint)))


def _show_partition(out: Console, partition: PartitionReport) -> None:
    is_refuted = any(it.kind in ("hole", "overlap") for it in partition.findings)
    verdict = "holds" if partition.holds else "does not hold" if is_refuted else "is not proved"
    heading = f"partition {partition.name} ({', '.join(partition.lanes)}) "
    out.print(Text.assemble((heading, "bold"), (verdict, "green" if partition.holds else "red")))
    rows = [
        [
            row.region,
            *("yes" if marker in row.markers else "no" for marker in partition.markers),
            " + ".join(row.lanes) or "(none)",
        ]
        for row in partition.rows
    ]
    if rows:
        _print_table(out, ["under", *partition.markers, "lane"], rows)
    for finding in partition.findings:
        _show_finding(out, finding)


def _show_finding(out: Console, finding: Finding) -> None:
    out.print(error(finding.message) if finding.fails else warning(finding.message))
    # A proof's defect can concern most of a suite; a collection's are each to be fixed.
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


def _print_json(out: Console, value: object, indent: int | None) -> None:
    out.file.write(json.dumps(msgspec.to_builtins(value), indent=indent) + "\n")

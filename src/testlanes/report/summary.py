"""The end of a run, as a table and a few lines."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from testlanes.model.culprits import Culprit, causes_of, culprits_of, headline_of
from testlanes.model.exit_code import all_problems
from testlanes.model.results import (
    PRE_SCAN,
    SKIP_LIST,
    UNCHANGED,
    CaseResult,
    Change,
    Comparison,
    FileResult,
    Outcome,
    RunResult,
    Status,
)
from testlanes.model.wording import counted, device_name, duration_text, size_text
from testlanes.report.blocks import counts_text, file_name
from testlanes.report.console import STYLES, error, note, plain_table
from testlanes.report.failures import MOST_BLOCKS
from testlanes.report.text import one_line, printable

_SMALL_RUN = 20
_FEW = 5
# Below these widths the table gives up its memory column, and then its counts.
_ROOM_FOR_MEMORY, _ROOM_FOR_COUNTS = 80, 64
_SHORT_HEADERS = {
    "passed": "pass",
    "failed": "fail",
    "skipped": "skip",
    "memory": "mem",
    "devices": "dev",
}


def summary(run: RunResult, width: int, verbosity: int) -> Iterator[RenderableType]:
    limit = None if verbosity > 0 else _FEW
    for text in filter(None, [run.plugin_summary, run.coverage]):
        yield Text("\n" + printable(text))
    # Files without a selected test count only in the totals.
    files = [file for file in run.files if file.status is not Status.EMPTY or verbosity > 0]
    if rows := _files_to_list(files, verbosity):
        yield Text()
        yield _table(rows, width)
        if hidden := len(files) - len(rows):
            yield Text(f"and {counted(hidden, 'more file')}, which -v lists", "dim")
    yield Text()
    yield from _section("warnings", list(_warnings(run)), limit)
    yield from _section("causes", _causes(run), limit and 2 * limit)
    if run.comparison:
        yield from _changes(run, run.comparison, limit and 2 * limit)
    yield from _section("flaky", list(_flaky(run)), None)
    yield from _section("unsteady", list(_unsteady(run)), None)
    yield from _section("known failures", list(_known_failures(run)), limit)
    yield from _section("known, but passed", list(_known_passes(run)), limit and 4 * limit)
    yield from _section("allowed at exit", list(_allowed_exits(run)), limit)
    yield from _section("device memory", list(_device_memory(run)), limit and 2 * limit)
    yield from _section("artifacts", list(_artifacts(run)), limit)
    yield from _section("skip list", list(_skip_listed(run)), limit and 2 * limit)
    yield from _section("interrupted", list(_interrupted(run)), None)
    yield from _section("did not run", list(_not_run(run)), limit)
    yield from _totals(run)
    if run.skip_shutdown:
        yield note("skip-shutdown is on: a crash or a hang after the atexit handlers goes unseen")
    if run.unchanged and not run.files:
        yield note("nothing to run: every selected file was green, and its inputs are unchanged")
    for hint in run.hints:
        yield note(hint)
    for problem in all_problems(run):
        yield error(problem.message)
    for command in run.rerun.splitlines():
        yield Text.assemble(("rerun: ", "bold"), one_line(command))
    if run.bisect:
        yield Text.assemble(
            ("if an earlier test is the cause, this names it: ", "bold"), one_line(run.bisect)
        )
    verdict = ("FAILED", "bold red") if run.exit_code else ("PASSED", "bold green")
    ending = f" in {duration_text(run.duration)}, exit code {run.exit_code}"
    yield Text.assemble(verdict, ending, (", but incomplete" * bool(run.accepted_gaps), "yellow"))


def _files_to_list(files: Sequence[FileResult], verbosity: int) -> list[FileResult]:
    """Every file that started and is not green, and the slowest few."""
    if verbosity <= 0 and (len(files) > _SMALL_RUN or verbosity < 0):
        notable = [
            it for it in files if it.status.rank <= Status.FLAKY.rank and (it.attempts or it.fault)
        ]
        green = [it for it in files if it.status.rank > Status.FLAKY.rank and verbosity == 0]
        files = notable + sorted(green, key=lambda file: -file.duration)[:_FEW]
    return sorted(files, key=lambda file: file.status.rank)


def _table(files: list[FileResult], width: int) -> Table:
    has_devices = any(attempt.devices for file in files for attempt in file.attempts)
    cells = [_cells(file) for file in files]
    counted_columns = ["passed", "failed", "skipped"]
    if any(file.known_counts for file in files):
        counted_columns.append("known")
    names = [*(counted_columns if width >= _ROOM_FOR_COUNTS else ()), "exit", "time"]
    names += ["memory"] * (width >= _ROOM_FOR_MEMORY) + ["devices"] * has_devices
    is_tight = width < 120
    table = plain_table(is_tight)
    table.add_column("status", no_wrap=True)
    table.add_column("file", overflow="fold")
    for name in names:
        header = _SHORT_HEADERS.get(name, name) if is_tight else name
        table.add_column(header, justify="right", no_wrap=True)
    for file, row in zip(files, cells, strict=True):
        status = Text(file.status.value, STYLES[file.status.value])
        table.add_row(status, Text(file_name(file)), *(Text(one_line(row[name])) for name in names))
    return table


def _cells(file: FileResult) -> dict[str, str]:
    known, attempts = file.known_counts, file.attempts
    counts = file.counts - known
    memory = file.peak_memory
    return {
        "passed": str(counts[Outcome.PASSED] + counts[Outcome.XPASSED] + counts[Outcome.FLAKY]),
        "failed": str(sum(count for outcome, count in counts.items() if outcome.is_failure)),
        "skipped": str(counts[Outcome.SKIPPED] + counts[Outcome.XFAILED]),
        "known": str(known.total()),
        "exit": _exit_status(file),
        "time": duration_text(file.duration) if attempts else "-",
        "memory": size_text(memory) if memory else "-",
        "devices": ",".join(dict.fromkeys(it[:12] for a in attempts for it in a.devices)) or "-",
    }


def _exit_status(file: FileResult) -> str:
    """That of the process which explains the status: the first to end badly, else the last."""
    bad = [it for it in file.attempts if file.status.is_red and it.exit_code != 0]
    telling = next(iter([it for it in bad if it.signal] or bad or file.attempts[-1:]), None)
    if telling is None:
        return "-"
    if not file.status.is_red and (telling.signal or telling.exit_code not in (None, 0, 5)):
        return "excused"
    return telling.signal or ("-" if telling.exit_code is None else str(telling.exit_code))


def _section(title: str, lines: list[str], limit: int | None) -> Iterator[Text]:
    if lines:
        yield Text(f"{title}:", "bold")
        yield from (Text(f"  {one_line(line)}") for line in lines[:limit])
        if limit and lines[limit:]:
            yield Text(f"  and {len(lines) - limit:,} more, which -v lists", "dim")


def _warnings(run: RunResult) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for warning in run.warnings:
        first_line = warning.message.partition("\n")[0]
        counts[f"{warning.location.removeprefix(run.root + '/')}: {first_line}"] += warning.count
    return (f"{count:,}x {line}" for line, count in counts.most_common())


def _causes(run: RunResult) -> list[str]:
    """Only if some failures have had no block of their own, or the guilty function is known."""
    causes = causes_of(run)
    has_function = any(cause.culprits[0].blamed.function for cause in causes)
    if (
        len(causes) <= MOST_BLOCKS
        and all(cause.count == 1 for cause in causes)
        and not has_function
    ):
        return []
    causes.sort(key=lambda cause: -cause.count)
    return [f"{it.count:,}x {it.word}: {it.headline} (first: {it.first})" for it in causes]


def _changes(run: RunResult, comparison: Comparison, limit: int | None) -> Iterator[Text]:
    def name(change: Change) -> str:
        return (change.nodeid or change.path) + (f" [{change.lane}]" if change.lane else "")

    slower = [
        f"{name(it)}: {duration_text(it.seconds_before)} to {duration_text(it.seconds)}"
        for it in comparison.slower
    ]
    yield from _section("new", list(map(name, comparison.new)), limit)
    yield from _section("fixed", list(map(name, comparison.fixed)), limit)
    yield from _section("slower", slower, limit)
    known = len(list(culprits_of(run))) - len(comparison.new)
    counts = f"{len(comparison.new):,} new, {known:,} failing before, "
    counts += f"{len(comparison.fixed):,} fixed, {len(slower):,} slower"
    yield _labelled(f"since {comparison.baseline}", [Text(counts)])


def _flaky(run: RunResult) -> Iterator[str]:
    for file in run.files:
        for test in file.tests:
            if test.outcome is Outcome.FLAKY:
                tries = [
                    f"{it.outcome.value} ({it.message.partition(chr(10))[0]})"
                    for it in test.earlier
                ]
                yield f"{test.nodeid}: {', then '.join([*tries, 'passed'])}"
        faults = [attempt.fault for attempt in file.attempts if attempt.fault]
        if faults and file.status is Status.FLAKY:
            tries = [f"{fault.status.value} ({fault.message})" for fault in faults]
            yield f"{file.path}: {', then '.join([*tries, 'passed'])}"


def _unsteady(run: RunResult) -> Iterator[str]:
    for file in run.files:
        lane = f" [{file.lane}]" if file.lane else ""
        for test in file.tests:
            repeats = None if test.fails_by_passing else test.repeats
            if repeats and 0 < repeats.failures < repeats.runs:
                share = repeats.failures / repeats.runs
                rate = f"{repeats.failures:,} of {repeats.runs:,} ({share:.0%})"
                each = [
                    f"{name} ({count:,}x)" for name, count in repeats.failures_by_device.items()
                ]
                devices = f", on device {', '.join(each)}" if each else ""
                yield f"{test.nodeid}{lane}: failed {rate}{devices}"


def _known_failures(run: RunResult) -> Iterator[str]:
    for reason, tests in run.known_failures.items():
        counts = Counter(test.known.happened.value for test in tests if test.known)
        happened = ", ".join(f"{count:,} {word}" for word, count in counts.items())
        yield f"{reason}: {happened} ({'first: ' * bool(tests[1:])}{tests[0].nodeid})"


def _known_passes(run: RunResult) -> Iterator[str]:
    """One pass says little of a test that is listed as flaky."""
    for file in run.files:
        lane = f" [{file.lane}]" if file.lane else ""
        for test in (test for test in file.tests if test.known):
            assert test.known is not None
            repeats, is_flaky = test.repeats, test.known.expect == "flaky"
            runs, passes = (
                (repeats.runs, repeats.known_passes) if repeats else (1, test.known.has_passed)
            )
            if passes == runs and not (is_flaky and runs == 1):
                yield f"{test.nodeid}{lane}: passed {passes:,} of {runs:,}, so its entry can go"
            elif passes and runs > 1:
                advice = "" if is_flaky else ', so it needs expect = "flaky"'
                yield f"{test.nodeid}{lane}: passed only {passes:,} of {runs:,}{advice}"


def _allowed_exits(run: RunResult) -> Iterator[str]:
    for message, files in run.allowed_exits.items():
        yield f"{len(files):,}x {message} (first: {file_name(files[0])})"


def _device_memory(run: RunResult) -> Iterator[str]:
    for file in run.files:
        over = [it for it in file.attempts if 0 < it.device_memory < it.peak_device_memory]
        if worst := max(over, key=lambda attempt: attempt.peak_device_memory, default=None):
            taken, declared = size_text(worst.peak_device_memory), size_text(worst.device_memory)
            yield f"{file_name(file)} took {taken}, more than the {declared} that it declared"
        for attempt in (it for it in file.attempts if it.device_memory_left):
            left, devices = size_text(attempt.device_memory_left), ",".join(attempt.devices)
            yield f"{left} was not given back at once on device {devices}, after {file_name(file)}"


def _artifacts(run: RunResult) -> Iterator[str]:
    # A shared process has one folder for all its files.
    held = {it.artifacts: it.artifact_files for file in run.files for it in file.attempts}
    for folder, files in held.items():
        names = [str(file) for file in files[:_FEW]]
        names += [f"and {len(files) - _FEW:,} more"] * (len(files) > _FEW)
        if names:
            yield f"{folder.removeprefix(run.root + '/')}: {', '.join(names)}"


def _skip_listed(run: RunResult) -> Iterator[str]:
    reasons = {it.path: it.reason for it in run.left_out if it.step == SKIP_LIST}
    return (f"{path}: {reason}" for path, reason in reasons.items())


def _interrupted(run: RunResult) -> Iterator[str]:
    for file in run.files:
        for _, blamed in file.interruptions:
            yield f"{Culprit(file, blamed).name}: {headline_of(blamed)}"


def _not_run(run: RunResult) -> Iterator[str]:
    files = Counter(it.message for it in run.files if it.status is Status.NOT_RUN and not it.tests)
    yield from (f"{counted(count, 'file')}: {why}" for why, count in files.items())
    for file in run.files:
        interrupted = sum(isinstance(blamed, CaseResult) for _, blamed in file.interruptions)
        if count := file.counts[Outcome.NOT_RUN] - interrupted:
            yield f"{counted(count, 'test')} of {file_name(file)}: {file.message}"


def _totals(run: RunResult) -> Iterator[Text]:
    for lane in run.lanes:
        if lane.name:
            files = [file for file in run.files if file.lane == lane.name]
            counts = sum((file.counts for file in files), Counter[Outcome]())
            size = f"{counted(counts.total(), 'test')} in {counted(len(files), 'file')}"
            known = sum((file.known_counts for file in files), Counter[Outcome]())
            yield _labelled(f"lane {lane.name}", [Text(size), counts_text(counts, known)])
    statuses = Counter(file.status for file in run.files)
    steps = Counter(it.step for it in run.left_out if not run.lanes[1:] or it.step == SKIP_LIST)
    del steps[UNCHANGED]
    if SKIP_LIST in steps:
        steps[SKIP_LIST] = len(list(_skip_listed(run)))
    by_status = [
        Text(f"{statuses[it]:,} {it.value}", STYLES[it.value]) for it in Status if statuses[it]
    ]
    left_out = [
        Text(f"{count:,} left out by {_step_name(step)}", "dim") for step, count in steps.items()
    ]
    unchanged = [Text(f"{len(run.unchanged):,} unchanged", "dim")] * bool(run.unchanged)
    yield _labelled("files", by_status + unchanged + left_out)
    deselected = sum(file.deselected for file in run.files) * (not run.lanes[1:])
    masked = sum(file.masked for file in run.files)
    extras = [f"{deselected:,} deselected"] * bool(deselected)
    spared = sum(left.tests for left in run.unchanged)
    extras += [f"{spared:,} unchanged"] * bool(spared)
    extras += [f"{masked:,} deselected by the device mask"] * bool(masked)
    yield _labelled(
        "tests", [counts_text(run.counts, run.known_counts), *(Text(it, "dim") for it in extras)]
    )
    if run.devices and run.duration:
        yield _labelled("devices", [Text(one_line(_utilisation(run)))])


def _step_name(step: str) -> str:
    return one_line(f"the {step}" if step in (SKIP_LIST, PRE_SCAN) else step)


def _labelled(label: str, parts: list[Text]) -> Text:
    return Text.assemble(
        (f"{one_line(label)}: ", "bold"), Text(", ").join(filter(None, parts)) or "none"
    )


def _utilisation(run: RunResult) -> str:
    """The share of the run in which each device had a process."""
    busy = dict.fromkeys(run.devices, 0.0)
    busy_until = dict(busy)
    attempts = sorted((it for file in run.files for it in file.attempts), key=lambda it: it.started)
    for attempt in attempts:
        end = attempt.started + attempt.duration
        for device in (device_name(attempt.worker, it) for it in attempt.devices):
            if device in busy:
                busy[device] += max(end - max(attempt.started, busy_until[device]), 0)
                busy_until[device] = max(busy_until[device], end)
    each = ", ".join(f"{device}: {seconds / run.duration:.0%}" for device, seconds in busy.items())
    return f"pool utilisation {sum(busy.values()) / len(busy) / run.duration:.0%} ({each})"

"""The end of a run, as a table and a few lines."""

from collections import Counter
from collections.abc import Iterable, Iterator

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
from testlanes.report.blocks import comma_separated, counts_text, file_name, on_devices, with_lane
from testlanes.report.console import STYLES, error, note, plain_table
from testlanes.report.failures import MOST_BLOCKS
from testlanes.report.text import one_line, printable

# A run of up to this many files lists them all.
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
    yield from _sections(run, shows_all=verbosity > 0)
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
        label = "if an earlier test is the cause, this names it: "
        yield Text.assemble((label, "bold"), one_line(run.bisect))
    verdict = ("FAILED", "bold red") if run.exit_code else ("PASSED", "bold green")
    ending = f" in {duration_text(run.duration)}, exit code {run.exit_code}"
    caveat = ", but incomplete" if run.accepted_gaps else ""
    yield Text.assemble(verdict, ending, (caveat, "yellow"))


def _files_to_list(files: list[FileResult], verbosity: int) -> list[FileResult]:
    """Returns the table's files, worst first. A large run omits all but its slowest green files."""
    if verbosity < 0 or (verbosity == 0 and len(files) > _SMALL_RUN):
        green = [it for it in files if it.status.rank > Status.FLAKY.rank]
        others = [it for it in files if it.status.rank <= Status.FLAKY.rank]
        files = [it for it in others if it.attempts or it.fault]
        if verbosity == 0:
            files += sorted(green, key=lambda file: -file.duration)[:_FEW]
    return sorted(files, key=lambda file: file.status.rank)


def _table(files: list[FileResult], width: int) -> Table:
    has_column = {
        **dict.fromkeys(["passed", "failed", "skipped"], width >= _ROOM_FOR_COUNTS),
        "known": width >= _ROOM_FOR_COUNTS and any(file.known_counts for file in files),
        "exit": True,
        "time": True,
        "memory": width >= _ROOM_FOR_MEMORY,
        "devices": any(attempt.devices for file in files for attempt in file.attempts),
    }
    names = [name for name, is_shown in has_column.items() if is_shown]
    is_tight = width < 120
    table = plain_table(is_tight)
    table.add_column("status", no_wrap=True)
    table.add_column("file", overflow="fold")
    for name in names:
        header = _SHORT_HEADERS.get(name, name) if is_tight else name
        table.add_column(header, justify="right", no_wrap=True)
    for file in files:
        status, row = Text(file.status.value, STYLES[file.status.value]), _cells(file)
        table.add_row(status, Text(file_name(file)), *(Text(one_line(row[name])) for name in names))
    return table


def _cells(file: FileResult) -> dict[str, str]:
    known, attempts = file.known_counts, file.attempts
    counts = file.counts - known
    return {
        "passed": str(counts[Outcome.PASSED] + counts[Outcome.XPASSED] + counts[Outcome.FLAKY]),
        "failed": str(sum(count for outcome, count in counts.items() if outcome.is_failure)),
        "skipped": str(counts[Outcome.SKIPPED] + counts[Outcome.XFAILED]),
        "known": str(known.total()),
        "exit": _exit_status(file),
        "time": duration_text(file.duration) if attempts else "-",
        "memory": size_text(file.peak_memory) if file.peak_memory else "-",
        "devices": ",".join(dict.fromkeys(it[:12] for a in attempts for it in a.devices)) or "-",
    }


def _exit_status(file: FileResult) -> str:
    """Returns how the process ended that best explains the file's status."""
    if not file.attempts:
        return "-"
    attempt = file.attempts[-1]
    if file.status.is_red:
        unclean = [it for it in file.attempts if it.exit_code != 0]
        killed = [it for it in unclean if it.signal]
        attempt = [*killed, *unclean, attempt][0]
    elif attempt.signal or attempt.exit_code not in (None, 0, 5):
        return "excused"
    if attempt.signal:
        return attempt.signal
    return "-" if attempt.exit_code is None else str(attempt.exit_code)


def _sections(run: RunResult, shows_all: bool) -> Iterator[Text]:
    def section(title: str, lines: Iterable[str], limit: int | None = None) -> Iterator[Text]:
        lines = list(lines)
        shown = lines if shows_all else lines[:limit]
        if lines:
            yield Text(f"{title}:", "bold")
        yield from (Text(f"  {one_line(line)}") for line in shown)
        if hidden := len(lines) - len(shown):
            yield Text(f"  and {hidden:,} more, which -v lists", "dim")

    yield from section("warnings", _warnings(run), limit=5)
    yield from section("causes", _causes(run), limit=10)
    if comparison := run.comparison:
        yield from section("new", map(_changed_name, comparison.new), limit=10)
        yield from section("fixed", map(_changed_name, comparison.fixed), limit=10)
        yield from section("slower", map(_slowdown, comparison.slower), limit=10)
        yield _changes_total(run, comparison)
    yield from section("flaky", _flaky(run))
    yield from section("unsteady", _unsteady(run))
    yield from section("known failures", _known_failures(run), limit=5)
    yield from section("known, but passed", _known_passes(run), limit=20)
    yield from section("allowed at exit", _allowed_exits(run), limit=5)
    yield from section("device memory", _device_memory(run), limit=10)
    yield from section("artifacts", _artifacts(run), limit=5)
    yield from section("skip list", _skip_listed(run), limit=10)
    yield from section("interrupted", _interrupted(run))
    yield from section("did not run", _not_run(run), limit=5)


def _warnings(run: RunResult) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for warning in run.warnings:
        location = warning.location.removeprefix(run.root + "/")
        counts[f"{location}: {_first_line(warning.message)}"] += warning.count
    return (f"{count:,}x {line}" for line, count in counts.most_common())


def _causes(run: RunResult) -> list[str]:
    """Lists the causes, if some failure was not printed in full or a cause names a function."""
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


def _changed_name(change: Change) -> str:
    return with_lane(change.nodeid or change.path, change.lane)


def _slowdown(change: Change) -> str:
    before, now = duration_text(change.seconds_before), duration_text(change.seconds)
    return f"{_changed_name(change)}: {before} to {now}"


def _changes_total(run: RunResult, comparison: Comparison) -> Text:
    failing_before = len(list(culprits_of(run))) - len(comparison.new)
    counts = f"{len(comparison.new):,} new, {failing_before:,} failing before, "
    counts += f"{len(comparison.fixed):,} fixed, {len(comparison.slower):,} slower"
    return _labelled(f"since {comparison.baseline}", [Text(counts)])


def _flaky(run: RunResult) -> Iterator[str]:
    for file in run.files:
        for test in file.tests:
            if test.outcome is Outcome.FLAKY:
                tries = [f"{it.outcome.value} ({_first_line(it.message)})" for it in test.earlier]
                yield f"{test.nodeid}: {', then '.join([*tries, 'passed'])}"
        faults = [attempt.fault for attempt in file.attempts if attempt.fault]
        if faults and file.status is Status.FLAKY:
            tries = [f"{fault.status.value} ({fault.message})" for fault in faults]
            yield f"{file.path}: {', then '.join([*tries, 'passed'])}"


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


def _unsteady(run: RunResult) -> Iterator[str]:
    """Lists the tests that failed some of their --repeat runs, but not all."""
    for file in run.files:
        for test in file.tests:
            repeats = test.repeats
            if repeats and 0 < repeats.failures < repeats.runs and not test.fails_by_passing:
                fraction = repeats.failures / repeats.runs
                rate = f"{repeats.failures:,} of {repeats.runs:,} ({fraction:.0%})"
                devices = on_devices(repeats.failures_by_device)
                yield f"{with_lane(test.nodeid, file.lane)}: failed {rate}{devices}"


def _known_failures(run: RunResult) -> Iterator[str]:
    for reason, tests in run.known_failures.items():
        counts = Counter(test.known.happened.value for test in tests if test.known)
        happened = ", ".join(f"{count:,} {word}" for word, count in counts.items())
        example = f"first: {tests[0].nodeid}" if len(tests) > 1 else tests[0].nodeid
        yield f"{reason}: {happened} ({example})"


def _known_passes(run: RunResult) -> Iterator[str]:
    for file in run.files:
        for test in file.tests:
            if not test.known:
                continue
            name, is_flaky = with_lane(test.nodeid, file.lane), test.known.expect == "flaky"
            runs = test.repeats.runs if test.repeats else 1
            passes = test.repeats.known_passes if test.repeats else int(test.known.has_passed)
            # A single pass says little of a test that is listed as flaky.
            if passes == runs and not (is_flaky and runs == 1):
                yield f"{name}: passed {passes:,} of {runs:,}, so its entry can go"
            elif passes and runs > 1:
                advice = "" if is_flaky else ', so it needs expect = "flaky"'
                yield f"{name}: passed only {passes:,} of {runs:,}{advice}"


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
    folders = {it.artifacts: it.artifact_files for file in run.files for it in file.attempts}
    for folder, files in folders.items():
        names = [str(file) for file in files[:_FEW]]
        if len(files) > _FEW:
            names.append(f"and {len(files) - _FEW:,} more")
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
    by_status = [
        Text(f"{statuses[it]:,} {it.value}", STYLES[it.value]) for it in Status if statuses[it]
    ]
    yield _labelled("files", by_status, _files_not_selected(run))
    yield _labelled("tests", [counts_text(run.counts, run.known_counts)], _tests_not_selected(run))
    if run.devices and run.duration:
        yield _labelled("devices", [Text(one_line(_utilisation(run)))])


def _files_not_selected(run: RunResult) -> Iterator[str]:
    if run.unchanged:
        yield f"{len(run.unchanged):,} unchanged"
    # What one of several lanes leaves out, another may run. Only the skip list holds for all.
    steps = Counter(it.step for it in run.left_out if len(run.lanes) < 2 or it.step == SKIP_LIST)
    del steps[UNCHANGED]
    if SKIP_LIST in steps:
        steps[SKIP_LIST] = len(list(_skip_listed(run)))
    for step, count in steps.items():
        name = f"the {step}" if step in (SKIP_LIST, PRE_SCAN) else step
        yield f"{count:,} left out by {one_line(name)}"


def _tests_not_selected(run: RunResult) -> list[str]:
    counts = {
        "deselected": sum(file.deselected for file in run.files) if len(run.lanes) < 2 else 0,
        "unchanged": sum(left.tests for left in run.unchanged),
        "deselected by the device mask": sum(file.masked for file in run.files),
    }
    return [f"{count:,} {why}" for why, count in counts.items() if count]


def _labelled(label: str, parts: list[Text], remarks: Iterable[str] = ()) -> Text:
    text = comma_separated(parts, remarks) or "none"
    return Text.assemble((f"{one_line(label)}: ", "bold"), text)


def _utilisation(run: RunResult) -> str:
    """Returns for how much of the run each device had a process, and the average."""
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

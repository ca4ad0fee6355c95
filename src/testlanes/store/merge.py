"""Merges the results of shards and lanes, and says what keeps them from being the whole."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from testlanes.model.errors import SIGNAL_BASE, ExitCode
from testlanes.model.exit_code import too_many_warnings, with_exit_code
from testlanes.model.results import (
    ADD_THE_MISSING,
    SHARD,
    CoverageGate,
    FileCoverage,
    FileResult,
    LaneResult,
    LeftOut,
    Problem,
    RunResult,
    Status,
    WarningGate,
    digest_of_tests,
    partial_hint,
)
from testlanes.model.wording import counted

# A result, with the name of the file that it came from.
Named = tuple[str, RunResult]
_SHARDS_NAMED = 20


def merge(named: Sequence[Named], partial: bool = False) -> RunResult:
    """Returns the runs as one. With `partial`, a missing shard or lane is only a hint."""
    runs = [run for _, run in named]
    missing_shards = list(_missing_shards(named))
    missing = [*missing_shards, *_missing_lanes(runs)]
    gates = tuple(_combined_coverage(gate for run in runs for gate in run.coverage_gates))
    warning_gates = tuple(_warning_gates(runs))
    files = _files(runs)
    problems = [*_defects(named, files), *too_many_warnings(warning_gates)]
    if not missing:
        problems += _coverage_problems(gates)
    elif not partial:
        problems += _as_problems(missing)
    problems += _problems_of_the_runs(runs)
    accepted = tuple(missing) if partial else ()
    merged = replace(
        _joined_metadata(runs),
        shard=runs[0].shard if missing and len(runs) == 1 else None,
        files=files,
        left_out=_left_out(runs, files),
        lanes=_lanes(runs, is_whole=not missing_shards),
        problems=tuple(dict.fromkeys(problems)),
        hints=(*_hints_of_the_runs(runs), *map(partial_hint, accepted)),
        accepted_gaps=accepted,
        coverage=runs[0].coverage if len(runs) == 1 else _coverage_report(gates, bool(missing)),
        coverage_gates=gates,
        warning_gates=warning_gates,
    )
    return with_exit_code(merged)


def _joined_metadata(runs: list[RunResult]) -> RunResult:
    """Returns the first run, with the fields of the others that can simply be added."""
    is_alone = len(runs) == 1
    options = {run.options for run in runs if run.rerun}
    shards = {run.shard.as_selection for run in runs if run.shard and not is_alone}
    return replace(
        runs[0],
        plugin_summary="\n\n".join(filter(None, (run.plugin_summary for run in runs))),
        started_at=min(run.started_at for run in runs),
        duration=max(run.duration for run in runs),
        selections=_once_each(it for run in runs for it in run.selections if it not in shards),
        partitions=_partitions(runs),
        devices=runs[0].devices if is_alone else (),
        notes=_once_each(note for run in runs for note in run.notes),
        rerun="\n".join(_once_each(run.rerun for run in runs if run.rerun)),
        bisect=next(filter(None, (run.bisect for run in runs)), ""),
        warnings=tuple(warning for run in runs for warning in run.warnings),
        options=next(iter(options)) if len(options) == 1 else None,
        comparison=None,
        commit=next(filter(None, (run.commit for run in runs)), ""),
        skip_shutdown=any(run.skip_shutdown for run in runs),
        properties=tuple(dict(pair for run in runs for pair in run.properties).items()),
    )


def _files(runs: list[RunResult]) -> tuple[FileResult, ...]:
    files = [_labelled(it, run) if len(runs) > 1 else it for run in runs for it in run.files]
    # A file that is doubled counts once, at its worst. `_duplicates` makes the run red.
    best_first = sorted(_with_parts_joined(files), key=lambda file: -file.status.rank)
    by_key = {(file.lane or "", file.path): file for file in best_first}
    return tuple(by_key[key] for key in sorted(by_key))


def _warning_gates(runs: list[RunResult]) -> Iterator[WarningGate]:
    """Yields one gate for all shards of a plan, and the own gates of any other run."""
    by_plan: dict[tuple[str, int], list[WarningGate]] = defaultdict(list)
    for run in runs:
        for gate in run.warning_gates:
            if run.shard:
                by_plan[run.plan, gate.limit].append(gate)
            else:
                yield gate
    for (_, limit), gates in by_plan.items():
        elsewhere = _once_each(message for gate in gates for message in gate.elsewhere)
        in_tests = sum(gate.in_tests for gate in gates)
        yield WarningGate(limit=limit, in_tests=in_tests, elsewhere=elsewhere)


def _left_out(runs: list[RunResult], files: Sequence[FileResult]) -> tuple[LeftOut, ...]:
    ran = {(file.lane, file.path) for file in files}
    everything = dict.fromkeys(left for run in runs for left in run.left_out)
    unchanged = {(left.lane, left.path) for run in runs for left in run.unchanged}
    kept = [it for it in everything if it.step != SHARD or (it.lane, it.path) not in unchanged]
    return tuple(left for left in kept if (left.lane, left.path) not in ran)


def _partitions(runs: list[RunResult]) -> dict[str, tuple[str, ...]]:
    return {name: members for run in runs for name, members in run.partitions.items()}


def _defects(named: Sequence[Named], files: Sequence[FileResult]) -> Iterator[Problem]:
    """Yields the problems that no further results can mend."""
    messages = [*_unfinished(named), *_mismatches(named), *_duplicates(named)]
    for message in (*messages, *_wrongly_divided(files)):
        yield Problem(exit_code=ExitCode.FAILED, message=message)


def _as_problems(missing: Sequence[str]) -> Iterator[Problem]:
    for gap in missing:
        yield Problem(exit_code=ExitCode.FAILED, message=f"{gap} {ADD_THE_MISSING}", kind="missing")


def _problems_of_the_runs(runs: list[RunResult]) -> Iterator[Problem]:
    for problem in (problem for run in runs for problem in run.problems):
        # An interruption shows as an unfinished run, since the merge itself was not interrupted. A
        # problem with a kind is worked out afresh.
        if problem.exit_code < SIGNAL_BASE and not problem.kind:
            yield problem


def _hints_of_the_runs(runs: list[RunResult]) -> tuple[str, ...]:
    outdated = {partial_hint(gap) for run in runs for gap in run.accepted_gaps}
    return _once_each(hint for run in runs for hint in run.hints if hint not in outdated)


def _coverage_problems(gates: Sequence[CoverageGate]) -> Iterator[Problem]:
    for gate in gates:
        if not _meets_fail_under(gate):
            message = (
                f"coverage is {_percentage(gate):.2f}% over all shards, below the "
                f"fail-under of {gate.fail_under:g}%"
            )
            yield Problem(exit_code=ExitCode.FAILED, message=message, kind="coverage")


def _coverage_report(gates: Sequence[CoverageGate], is_partial: bool) -> str:
    scope = "a part of the run, so not judged" if is_partial else "all shards"
    return "\n".join(
        f"coverage: {_percentage(gate):.2f}% over {scope}; fail-under {gate.fail_under:g}%"
        for gate in gates
    )


def _once_each(texts: Iterator[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


def _lanes(runs: list[RunResult], is_whole: bool) -> tuple[LaneResult, ...]:
    lanes = {lane.name: lane for run in runs for lane in run.lanes}.values()
    # With a shard missing, a count or an empty lane proves nothing.
    return tuple(it if is_whole else replace(it, narrowed=True, allow_empty=True) for it in lanes)


def _labelled(file: FileResult, run: RunResult) -> FileResult:
    """Names the run as each attempt's worker, since its slots and devices were its own."""
    label = _describe(run)
    attempts = tuple(replace(it, worker=it.worker or label) for it in file.attempts)
    return replace(file, attempts=attempts)


def _describe(run: RunResult) -> str:
    lanes = "+".join(lane.name for lane in run.lanes if lane.name)
    return " ".join(str(it) for it in (lanes, run.shard) if it) or "the run"


def _by_lane(named: Sequence[Named]) -> dict[str, list[Named]]:
    """Groups the results by lane. A key is a phrase for messages, such as " of lane gpu"."""
    groups = defaultdict(list)
    for name, run in named:
        for lane in [it.name for it in run.lanes] or [None]:
            groups[f" of lane {lane}" if lane else ""].append((name, run))
    return groups


def _unfinished(named: Sequence[Named]) -> Iterator[str]:
    for name, run in named:
        not_run = sum(file.status is Status.NOT_RUN for file in run.files)
        if run.exit_code > SIGNAL_BASE or not_run:
            why = f"{counted(not_run, 'file')} did not run" if not_run else "it was interrupted"
            yield f"{_describe(run)} ({name}) is unfinished: {why}. Run it again."
        elif run.exit_code and not with_exit_code(run).exit_code:
            yield f"{_describe(run)} ({name}) ended with exit code {run.exit_code}"


def _mismatches(named: Sequence[Named]) -> Iterator[str]:
    first_name, first = named[0]
    for name, run in named:
        if run.config != first.config:
            yield f"{name} is from another plan than {first_name}: their configs differ"
    name_by_commit = {run.commit: name for name, run in reversed(named) if run.commit}
    if len(name_by_commit) > 1:
        each = sorted(f"{name} is from {commit[:12]}" for commit, name in name_by_commit.items())
        yield f"the results are from different commits: {', '.join(each)}. Run all on one."
    for group in _by_lane(named).values():
        first_name, first = group[0]
        for name, run in group:
            if run.plan != first.plan:
                inputs = {key for key, _ in run.selected_by.items() ^ first.selected_by.items()}
                differ = f": they differ in {', '.join(sorted(inputs)[:5])}" if inputs else ""
                yield (
                    f"{name} is from another plan than {first_name}{differ}. Shards need the same "
                    "checkout, selection, shard count and --durations-from."
                )


def _duplicates(named: Sequence[Named]) -> Iterator[str]:
    for of_lane, group in _by_lane(named).items():
        names = defaultdict(list)
        for name, run in group:
            names[str(run.shard or "the run")].append(name)
        for part, sources in names.items():
            if len(sources) > 1:
                yield f"{part}{of_lane} is doubled, in {' and '.join(sources)}. Give each once."
    runs_of_file: dict[tuple[str | None, str], list[Named]] = defaultdict(list)
    for name, run in named:
        for file in (file for file in run.files if not file.part):
            runs_of_file[file.lane, file.path].append((name, run))
    for (_, path), holders in runs_of_file.items():
        if len({run.shard for _, run in holders}) > 1:
            yield f"{path} is doubled, in {' and '.join(name for name, _ in holders)}."
            break


def _missing_shards(named: Sequence[Named]) -> Iterator[str]:
    for of_lane, group in _by_lane(named).items():
        if not (shard := next((run.shard for _, run in group if run.shard), None)):
            for name, run in group:
                if any(left.step == SHARD for left in run.left_out):
                    yield f"{name} was merged without some shards{of_lane}. Merge them all at once."
            continue
        indexes = {run.shard.index for _, run in group if run.shard}
        absent = [f"{it}/{shard.total}" for it in range(1, shard.total + 1) if it not in indexes]
        files = sum(len(run.files) + len(run.unchanged) for _, run in group)
        if absent:
            yield f"shard {', '.join(absent[:_SHARDS_NAMED])}{of_lane} is missing."
        elif files < shard.files:
            yield f"the shards{of_lane} hold {files} of {shard.files} files. Was --lf given?"


def _missing_lanes(runs: list[RunResult]) -> Iterator[str]:
    narrowing = {lane.name: (lane.narrowed, lane.narrowed_by) for run in runs for lane in run.lanes}
    present = {lane.name for run in runs for lane in run.lanes}
    partitions = _partitions(runs)
    whole = {it for members in partitions.values() if present.issuperset(members) for it in members}
    for name, members in partitions.items():
        # A lane that two partitions share does not call for both.
        is_called_for = present.intersection(members) - whole
        if is_called_for and (absent := [lane for lane in members if lane not in present]):
            yield f"partition {name} lacks lane {', '.join(absent)}."
        elif present.issuperset(members):
            cut = [lane for lane in members if any(narrowing[lane])]
            # If all its lanes were narrowed alike, that is the run's selection, and not a gap.
            if len({narrowing[lane] for lane in members}) > 1:
                yield f"partition {name} has only a part of lane {', '.join(cut)}."


def _combined_coverage(gates: Iterable[CoverageGate]) -> Iterator[CoverageGate]:
    """Joins the gates. A line or branch is missed if each shard that has its file missed it."""
    by_limit: dict[tuple[float, int], dict[str, FileCoverage]] = defaultdict(dict)
    for gate in gates:
        files = by_limit[gate.fail_under, gate.precision]
        for path, file in gate.files.items():
            missed_before = set(files.get(path, file).missed)
            missed = tuple(place for place in file.missed if place in missed_before)
            files[path] = FileCoverage(size=file.size, missed=missed)
    for (fail_under, precision), files in by_limit.items():
        yield CoverageGate(fail_under=fail_under, precision=precision, files=files)


def _percentage(gate: CoverageGate) -> float:
    size = sum(file.size for file in gate.files.values())
    missed = sum(len(file.missed) for file in gate.files.values())
    if not size:
        return 100.0 if gate.files else 0.0
    return 100 * (size - missed) / size


def _meets_fail_under(gate: CoverageGate) -> bool:
    """Judges as coverage.py does: by the rounded total, but only a true 100 meets 100."""
    total = _percentage(gate)
    if gate.fail_under == 100:
        return total == 100
    return round(total, gate.precision) >= gate.fail_under


def _with_parts_joined(files: Iterable[FileResult]) -> Iterator[FileResult]:
    parts: dict[tuple[str | None, str], list[FileResult]] = defaultdict(list)
    for file in files:
        if file.part:
            parts[file.lane, file.path].append(file)
        else:
            yield file
    yield from map(_joined_parts, parts.values())


def _wrongly_divided(files: Iterable[FileResult]) -> Iterator[str]:
    for file in files:
        part = file.part
        # An absent piece is reported as a missing shard, and a red file needs no second reason.
        if part and set(part.indexes) == set(range(part.total)) and not file.status.is_red:
            found = digest_of_tests(test.nodeid for test in file.tests)
            if found != part.whole:
                yield (
                    f"the shards that divided {file.path} did not run each of its tests once. "
                    "They must all collect the same node ids; or set split = false for it."
                )


def _joined_parts(parts: list[FileResult]) -> FileResult:
    whole = parts[0]
    for other in parts[1:]:
        assert whole.part and other.part
        worse = min(whole, other, key=lambda file: file.status.rank)
        agree = whole.part.whole == other.part.whole
        whole = replace(
            whole,
            status=worse.status,
            duration=round(whole.duration + other.duration, 6),
            attempts=whole.attempts + other.attempts,
            tests=whole.tests + tuple(it.after_attempts(len(whole.attempts)) for it in other.tests),
            fault=worse.fault or whole.fault or other.fault,
            message=worse.message,
            part=replace(
                whole.part,
                indexes=tuple(sorted(whole.part.indexes + other.part.indexes)),
                whole=whole.part.whole if agree else "",
            ),
        )
    return whole

"""Merges the results of shards and lanes, and says what keeps them from being the whole."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from testlanes.model.errors import SIGNAL_BASE, ExitCode
from testlanes.model.judgement import judged
from testlanes.model.results import (
    SHARD,
    CoverageGate,
    FileResult,
    LaneResult,
    Problem,
    RunResult,
    Status,
)
from testlanes.model.wording import counted
from testlanes.report import coverage

# A result, with the name of the file that it came from.
Named = tuple[str, RunResult]
_ADD_IT = "Add its results, or pass --partial."


def merge(named: Sequence[Named], partial: bool = False) -> RunResult:
    runs = [run for _, run in named]
    gaps = [*_unfinished(named), *_mismatches(named), *_doubles(named)]
    missing = [*_missing_shards(named), *_missing_lanes(runs)]
    problems = [Problem(exit_code=ExitCode.FAILED, message=it) for it in gaps]
    if not partial:
        problems += [
            Problem(exit_code=ExitCode.FAILED, message=it, kind="missing") for it in missing
        ]
    gates = tuple(coverage.combined(gate for run in runs for gate in run.coverage_gates))
    problems += [] if missing else _coverage_problems(gates)
    # An interruption shows as an unfinished run; the merge itself was not interrupted.
    # What an earlier merge missed is worked out afresh.
    earlier = [
        it for run in runs for it in run.problems if not (it.kind or it.message.endswith(_ADD_IT))
    ]
    problems += [it for it in earlier if it.exit_code < SIGNAL_BASE]
    files = [_labelled(file, run, len(runs)) for run in runs for file in run.files]
    ran = {(file.lane, file.path) for file in files}
    left_out = (it for run in runs for it in run.left_out if (it.lane, it.path) not in ran)
    lanes = _lanes(runs, is_whole=not any(_missing_shards(named)))
    merged = replace(
        runs[0],
        shard=runs[0].shard if missing and len(runs) == 1 else None,
        files=tuple(sorted(files, key=lambda file: (file.lane or "", file.path))),
        left_out=tuple(dict.fromkeys(left_out)),
        lanes=lanes,
        problems=tuple(dict.fromkeys(problems)),
        started_at=min(run.started_at for run in runs),
        duration=max(run.duration for run in runs),
        selections=_all(
            it
            for run in runs
            for it in run.selections
            if runs[1:] == [] or not it.startswith("shard ")
        ),
        partitions={name: members for run in runs for name, members in run.partitions.items()},
        devices=runs[0].devices if len(runs) == 1 else (),
        notes=_all(it for run in runs for it in run.notes),
        hints=(
            *_all(it for run in runs for it in run.hints if not it.startswith("partial: ")),
            *(f"partial: {it.removesuffix(' ' + _ADD_IT)}" for it in missing if partial),
        ),
        rerun="\n".join(_all(run.rerun for run in runs if run.rerun)),
        warnings=tuple(it for run in runs for it in run.warnings),
        skip_shutdown=any(run.skip_shutdown for run in runs),
        coverage=runs[0].coverage if len(runs) == 1 else _coverage_report(gates, bool(missing)),
        coverage_gates=gates,
        properties=tuple(dict(it for run in runs for it in run.properties).items()),
    )
    return judged(merged)


def _coverage_problems(gates: Sequence[CoverageGate]) -> list[Problem]:
    return [
        Problem(
            exit_code=ExitCode.FAILED,
            message=f"coverage is {coverage.percentage(gate):.2f}% over all shards, below the "
            f"fail-under of {gate.fail_under:g}%",
            kind="coverage",
        )
        for gate in gates
        if not coverage.is_met(gate)
    ]


def _coverage_report(gates: Sequence[CoverageGate], is_partial: bool) -> str:
    scope = "a part of the run, so not judged" if is_partial else "all shards"
    return "\n".join(
        f"coverage: {coverage.percentage(gate):.2f}% over {scope}; fail-under {gate.fail_under:g}%"
        for gate in gates
    )


def _all(texts: Iterator[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


def _lanes(runs: list[RunResult], is_whole: bool) -> tuple[LaneResult, ...]:
    lanes = {lane.name: lane for run in runs for lane in run.lanes}.values()
    # With a shard missing, a count or an empty lane proves nothing.
    return tuple(it if is_whole else replace(it, narrowed=True, allow_empty=True) for it in lanes)


def _labelled(file: FileResult, run: RunResult, runs: int) -> FileResult:
    """Each run had its own machine, so its slots and devices are its own."""
    if runs == 1:
        return file
    label = _describe(run)
    return replace(
        file, attempts=tuple(replace(it, worker=it.worker or label) for it in file.attempts)
    )


def _describe(run: RunResult) -> str:
    lanes = "+".join(lane.name for lane in run.lanes if lane.name)
    return " ".join(str(it) for it in (lanes, run.shard) if it) or "the run"


def _by_lane(named: Sequence[Named]) -> dict[str, list[Named]]:
    """Each lane's results, under words that name the lane."""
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
        elif run.exit_code and not judged(run).exit_code:
            yield f"{_describe(run)} ({name}) ended with exit code {run.exit_code}"


def _mismatches(named: Sequence[Named]) -> Iterator[str]:
    first_name, first = named[0]
    for name, run in named:
        if run.config != first.config:
            yield f"{name} is from another plan than {first_name}: their configs differ"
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


def _doubles(named: Sequence[Named]) -> Iterator[str]:
    for of_lane, group in _by_lane(named).items():
        names = defaultdict(list)
        for name, run in group:
            names[str(run.shard or "the run")].append(name)
        for part, sources in names.items():
            if sources[1:]:
                yield f"{part}{of_lane} is doubled, in {' and '.join(sources)}. Give each once."


def _missing_shards(named: Sequence[Named]) -> Iterator[str]:
    for of_lane, group in _by_lane(named).items():
        if not (shard := next((run.shard for _, run in group if run.shard), None)):
            for name, run in group:
                if any(left.step == SHARD for left in run.left_out):
                    yield f"{name} was merged without some shards{of_lane}. Merge them all at once."
            continue
        indexes = Counter(run.shard.index for _, run in group if run.shard)
        absent = [f"{it}/{shard.total}" for it in range(1, shard.total + 1) if it not in indexes]
        files = sum(len(run.files) for _, run in group)
        if absent:
            yield f"shard {', '.join(absent[:20])}{of_lane} is missing. {_ADD_IT}"
        elif files < shard.files:
            yield f"the shards{of_lane} hold {files} of {shard.files} files. Was --lf given?"


def _missing_lanes(runs: list[RunResult]) -> Iterator[str]:
    narrowing = {lane.name: (lane.narrowed, lane.narrowed_by) for run in runs for lane in run.lanes}
    present = {lane.name for run in runs for lane in run.lanes}
    partitions = {name: members for run in runs for name, members in run.partitions.items()}
    whole = {it for members in partitions.values() if present.issuperset(members) for it in members}
    for name, members in partitions.items():
        # A lane that two partitions share does not call for both.
        is_called_for = present.intersection(members) - whole
        if is_called_for and (absent := [lane for lane in members if lane not in present]):
            yield f"partition {name} lacks lane {', '.join(absent)}. {_ADD_IT}"
        elif present.issuperset(members):
            cut = [lane for lane in members if any(narrowing[lane])]
            # If all its lanes were narrowed alike, that is the run's selection, and not a gap.
            if len({narrowing[lane] for lane in members}) > 1:
                yield f"partition {name} has only a part of lane {', '.join(cut)}. {_ADD_IT}"

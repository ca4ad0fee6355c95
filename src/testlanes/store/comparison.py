"""Compares a run with an earlier one, for `report --baseline`."""

from collections.abc import Iterator
from dataclasses import replace

from testlanes.model.culprits import culprits_of
from testlanes.model.results import CaseResult, Change, Comparison, Outcome, RunResult

# A test is slower if it takes this many times as long, and this many seconds more.
SLOWER_BY_FACTOR, SLOWER_BY_SECONDS = 1.5, 0.5
_GREEN = (Outcome.PASSED, Outcome.XPASSED)


def compared(run: RunResult, baseline: RunResult, name: str) -> RunResult:
    baseline = _in_the_lanes_of(run, baseline)
    failing = [culprit.as_change for culprit in culprits_of(run)]
    failed = dict.fromkeys(culprit.as_change for culprit in culprits_of(baseline))
    passing, passed = dict(_passed(run)), dict(_passed(baseline))
    sound_files = {
        Change(lane=file.lane, path=file.path)
        for file in run.files
        if not file.fault and any(test.outcome in _GREEN for test in file.tests)
    }
    slower = [
        replace(change, seconds_before=passed[change].duration, seconds=test.duration)
        for change, test in passing.items()
        if change in passed and _is_slower(test, passed[change])
    ]
    slower.sort(key=lambda change: change.seconds_before - change.seconds)
    comparison = Comparison(
        baseline=name,
        new=tuple(change for change in failing if change not in failed),
        # A test that was skipped, flaky or left out is not known to be fixed.
        fixed=tuple(change for change in failed if change in passing or change in sound_files),
        slower=tuple(slower),
    )
    hints = run.hints
    if run.files and _files(run).isdisjoint(_files(baseline)):
        hints += (f"the baseline {name} has none of these files, so every failure counts as new",)
    return replace(run, comparison=comparison, hints=hints)


def _in_the_lanes_of(run: RunResult, baseline: RunResult) -> RunResult:
    """Returns the baseline with the run's lanes, if one of the two ran without any lane."""
    ours, theirs = ({file.lane for file in each.files} for each in (run, baseline))
    if ours == theirs or {None} not in (ours, theirs):
        return baseline
    files = [replace(file, lane=lane) for file in baseline.files for lane in ours]
    return replace(baseline, files=tuple(files))


def _passed(run: RunResult) -> Iterator[tuple[Change, CaseResult]]:
    for file in run.files:
        for test in (test for test in file.tests if test.outcome in _GREEN):
            yield Change(lane=file.lane, path=file.path, nodeid=test.nodeid), test


def _is_slower(now: CaseResult, before: CaseResult) -> bool:
    limit = max(before.duration * SLOWER_BY_FACTOR, before.duration + SLOWER_BY_SECONDS)
    return now.duration >= limit


def _files(run: RunResult) -> set[tuple[str | None, str]]:
    return {(file.lane, file.path) for file in run.files}

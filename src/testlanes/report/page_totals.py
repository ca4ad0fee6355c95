"""The line of totals at the top of the HTML page."""

from collections.abc import Iterator

from testlanes.model.culprits import culprits_of
from testlanes.model.results import Outcome, RunResult
from testlanes.model.wording import counted
from testlanes.report.blocks import counts_text


def totals_text(run: RunResult) -> str:
    return ", ".join(_totals(run))


def _totals(run: RunResult) -> Iterator[str]:
    counts, culprits = run.counts, list(culprits_of(run))
    failures = sum(bool(culprit.nodeid) for culprit in culprits)
    tests = f"{counted(counts.total(), 'test')} in {counted(len(run.files), 'file')}"
    yield f"{failures:,} failed of {tests}" if failures else tests
    if faults := len(culprits) - failures:
        yield f"{counted(faults, 'file')} broken outside any test"
    if run.comparison and culprits:
        yield f"{len(run.comparison.new):,} new"
    if known := run.known_counts:
        yield counts_text(known, known).plain
    others = {
        "not run": counts[Outcome.NOT_RUN],
        "flaky": counts[Outcome.FLAKY],
        "deselected": _deselected(run),
        "unchanged": sum(left.tests for left in run.unchanged),
    }
    yield from (f"{count:,} {word}" for word, count in others.items() if count)
    if left_out := len(run.ran_nowhere):
        yield f"{counted(left_out, 'file')} left out"
    if leaks := sum(len(attempt.leaked) for file in run.files for attempt in file.attempts):
        yield counted(leaks, "leaked process")


def _deselected(run: RunResult) -> int:
    """Counts the tests that no lane took. What one lane deselects, another may run."""
    sizes: dict[str, int] = {}
    taken: dict[str, set[str]] = {}
    for file in run.files:
        size = len(file.tests) + file.deselected + file.masked
        sizes[file.path] = max(sizes.get(file.path, 0), size)
        taken.setdefault(file.path, set()).update(test.nodeid for test in file.tests)
    filtered = {file.path for file in run.files if file.deselected or file.masked}
    return sum(max(sizes[path] - len(taken[path]), 0) for path in filtered)

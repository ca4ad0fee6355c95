"""From a run's results to its exit code."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from testlanes.model.errors import SIGNAL_BASE, ExitCode
from testlanes.model.results import (
    FileResult,
    LaneResult,
    Outcome,
    Problem,
    RunResult,
    Status,
    WarningGate,
)
from testlanes.model.wording import counted

_PRECEDENCE = (ExitCode.USAGE, ExitCode.INTERNAL, ExitCode.FAILED, ExitCode.EMPTY)


def with_exit_code(run: RunResult) -> RunResult:
    """Returns the run with the exit code that its files, lanes and problems call for."""
    codes = {problem.exit_code for problem in all_problems(run)}
    if any(_is_red(file) for file in run.files):
        codes.add(ExitCode.FAILED)
    signals = sorted(code for code in codes if code > SIGNAL_BASE)
    applying = [*signals, *(code for code in _PRECEDENCE if code in codes), ExitCode.OK]
    return replace(run, exit_code=int(applying[0]))


def all_problems(run: RunResult) -> list[Problem]:
    """Returns the problems met on the way, and those that follow from each lane's results."""
    problems = list(run.problems)
    is_whole = run.shard is None or run.shard.total == 1
    empty = {}
    for lane in run.lanes:
        files = [file for file in run.files if file.lane == lane.name]
        unchanged = sum(left.tests for left in run.unchanged if left.lane == lane.name)
        problems += _lane_problems(lane, files, unchanged, is_whole)
        if not (unchanged or any(map(holds_tests, files))) and (is_whole or lane.emptied_by):
            empty[lane.name] = lane.emptied_by or _why_empty(files)
    messages = emptiness_messages(run.lanes, empty)
    return problems + [Problem(exit_code=ExitCode.EMPTY, message=text) for text in messages]


def too_many_warnings(gates: Iterable[WarningGate]) -> Iterator[Problem]:
    for gate in gates:
        if (count := gate.in_tests + len(gate.elsewhere)) > gate.limit:
            message = f"{counted(count, 'warning')}, over pytest's max_warnings of {gate.limit}"
            yield Problem(exit_code=ExitCode.FAILED, message=message, kind="warnings")


def is_refused(problems: Sequence[Problem]) -> bool:
    """Returns whether a usage error ended the run, which then must not affect --last-failed."""
    return any(problem.exit_code == ExitCode.USAGE for problem in problems)


def holds_tests(file: FileResult) -> bool:
    """Returns False only if the file is known to have no selected test."""
    return file.status not in (Status.EMPTY, Status.SKIPPED)


def emptiness_messages(lanes: Sequence[LaneResult], empty: Mapping[str | None, str]) -> list[str]:
    """Returns a message for each lane that may not be empty. `empty` maps lanes to reasons."""
    is_all_empty = len(empty) == len(lanes)
    return [
        f"{_subject(lane)} selected no test: {empty[lane.name]}. {_way_out(lane)}"
        for lane in lanes
        if lane.name in empty and not lane.allow_empty and (is_all_empty or not lane.is_optional)
    ]


def _way_out(lane: LaneResult) -> str:
    if lane.is_all_skip_listed:
        return "Pass --no-skip-list to run what it holds."
    return "Widen the selection, or pass --allow-empty."


def _subject(lane: LaneResult) -> str:
    return f"lane {lane.name}" if lane.name else "the run"


def _is_red(file: FileResult) -> bool:
    return file.status.is_red or any(test.outcome.is_red for test in file.tests)


def _lane_problems(
    lane: LaneResult, files: list[FileResult], unchanged: int, is_whole: bool
) -> Iterator[Problem]:
    subject = _subject(lane)
    count = unchanged + sum(len(file.tests) for file in files)
    flaky = (file for file in files if file.status is Status.FLAKY or file.counts[Outcome.FLAKY])
    if lane.fail_on_flaky and any(flaky):
        message = f"{subject} has flaky tests, and fail-on-flaky is set"
        yield Problem(exit_code=ExitCode.FAILED, message=message)
    expected = lane.expect_tests
    count_is_known = is_whole and all(file.tests or not file.status.is_red for file in files)
    if expected and not lane.narrowed and count_is_known and not expected.holds(count):
        message = (
            f"{subject} took {counted(count, 'test')}, but its expect-tests is {expected}. "
            "Fix the tests' markers, or the expectation."
        )
        yield Problem(exit_code=ExitCode.FAILED, message=message)


def _why_empty(files: list[FileResult]) -> str:
    reasons = []
    if deselected := sum(file.deselected for file in files):
        reasons.append(f"pytest deselected {counted(deselected, 'test')} (-m, -k or a hook)")
    if masked := sum(file.masked for file in files):
        reasons.append(f"the device mask deselected {counted(masked, 'test')}")
    if skipped := sum(file.status is Status.SKIPPED for file in files):
        reasons.append(f"{counted(skipped, 'file')} skipped at import")
    return ", ".join(reasons) or f"pytest found none in {counted(len(files), 'file')}"

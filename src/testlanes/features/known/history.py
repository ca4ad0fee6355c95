"""`run-tests history`: each test that has failed, over many runs. No I/O."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from testlanes.config.tables import Config
from testlanes.model.checks import HistoryReport, SpareEntry, TestHistory, Trend
from testlanes.model.results import CaseResult, FileResult, Outcome, RunResult
from testlanes.model.wording import device_name
from testlanes.node_patterns import NodePatterns

# A test that was flaky is broken once it has failed this often in a row.
_STREAK = 3
_NO_RUN = (Outcome.SKIPPED, Outcome.NOT_RUN)


class _Try(NamedTuple):
    """A test in one run. `outcome` is as it would have been without `[[known]]`."""

    started_at: str
    outcome: Outcome
    runs: int
    failures: int
    devices: tuple[str, ...] = ()
    reason: str = ""


def history_of(
    runs: Iterable[RunResult], config: Config, are_in_order: bool = False
) -> HistoryReport:
    """Only one run is held at a time. Unless they are in order, their clocks give that."""
    tries: dict[tuple[str | None, str], list[_Try]] = defaultdict(list)
    seen: set[object] = set()
    count = 0
    for run in runs:
        # A merge, and a run that was resumed, repeat what other results hold.
        files = {_identity(file): file for file in run.files if file.attempts}
        fresh = [file for identity, file in files.items() if identity not in seen]
        seen.update(files)
        count += bool(fresh)
        # Most tries are alike, and share one object.
        passed = _Try(run.started_at, Outcome.PASSED, 1, 0)
        for file in fresh:
            for test in (test for test in file.tests if test.outcome not in _NO_RUN):
                is_plain = test.outcome is Outcome.PASSED and not (test.known or test.repeats)
                tries[file.lane, test.nodeid].append(passed if is_plain else _try(run, file, test))
    if not are_in_order:
        for own in tries.values():
            own.sort(key=lambda it: it.started_at)
    tests = [_history(*key, own) for key, own in tries.items() if any(it.failures for it in own)]
    tests.sort(key=lambda it: (it.trend, -it.failures, it.nodeid, it.lane or ""))
    return HistoryReport(runs=count, tests=tuple(tests), known_passing=tuple(_spare(tries, config)))


def _identity(file: FileResult) -> int:
    tests = tuple((test.outcome, test.duration) for test in file.tests)
    return hash((file.lane, file.path, file.duration, tests))


def _try(run: RunResult, file: FileResult, test: CaseResult) -> _Try:
    outcome = test.known.happened if test.known else test.outcome
    failed = [test] if outcome.is_failure else test.earlier if outcome is Outcome.FLAKY else []
    attempts = [file.attempts[it.attempt] for it in failed if it.attempt is not None]
    devices = [device_name(it.worker, device) for it in attempts for device in it.devices]
    runs, failures = 1, int(bool(failed) or outcome is Outcome.FLAKY)
    if repeats := test.repeats:
        runs = repeats.runs
        failures = runs - repeats.known_passes if test.known else max(failures, repeats.failures)
        devices = devices if test.known else [*Counter(repeats.failures_by_device).elements()]
        outcome = Outcome.FLAKY if 0 < failures < runs else outcome
    reason = test.known.reason if test.known else ""
    return _Try(run.started_at, outcome, runs, failures, tuple(devices), reason)


def _history(lane: str | None, nodeid: str, tries: Sequence[_Try]) -> TestHistory:
    streak = list(itertools.takewhile(lambda it: it.outcome.is_failure, reversed(tries)))
    trend = _trend([it.outcome for it in tries], len(streak))
    first = streak[-1] if trend == "broken" else next(it for it in tries if it.failures)
    return TestHistory(
        nodeid=nodeid,
        lane=lane,
        runs=sum(it.runs for it in tries),
        failures=sum(it.failures for it in tries),
        outcomes=tuple(it.outcome for it in tries),
        trend=trend,
        since=first.started_at,
        devices=dict(Counter(device for it in tries for device in it.devices).most_common()),
        known=tries[-1].reason,
    )


def _trend(outcomes: Sequence[Outcome], streak: int) -> Trend:
    """`streak` counts the failures at its end."""
    stretches = [len(list(it)) for fails, it in itertools.groupby(outcomes, _is_failure) if fails]
    has_flaked = Outcome.FLAKY in outcomes or len(stretches) > 1
    if streak >= _STREAK or (streak and not has_flaked):
        return "broken"
    is_one_off = stretches == [1] and not outcomes[0].is_failure
    return "flaky" if has_flaked or is_one_off else "fixed"


def _is_failure(outcome: Outcome) -> bool:
    return outcome.is_failure


def _spare(tries: dict[tuple[str | None, str], list[_Try]], config: Config) -> Iterator[SpareEntry]:
    """By the config's patterns. Without one, by the entries that the results name."""
    groups: dict[tuple[str, str], list[_Try]] = defaultdict(list)
    for lane in dict.fromkeys(lane for lane, _ in tries):
        entries = defaultdict(list)
        for entry in config.known_in(lane):
            for pattern in entry.tests:
                entries[pattern].append(entry)
        patterns = NodePatterns(entries)
        for nodeid, own in ((key[1], own) for key, own in tries.items() if key[0] == lane):
            if not config.path and own[-1].reason:
                groups[nodeid, own[-1].reason] += own
            for pattern in patterns.matching(nodeid):
                for entry in entries[pattern]:
                    # Only a result itself tells whether `when` held on its machine.
                    groups[pattern, entry.reason] += [
                        it for it in own if it.reason or not entry.when
                    ]
    for (pattern, reason), own in groups.items():
        if own and not any(it.failures or it.outcome is Outcome.XFAILED for it in own):
            yield SpareEntry(pattern=pattern, reason=reason, passes=sum(it.runs for it in own))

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
_BROKEN_STREAK = 3
_DID_NOT_RUN = (Outcome.SKIPPED, Outcome.NOT_RUN)


class _Sample(NamedTuple):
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
    """Builds the report, holding one run at a time. Runs not in order are sorted by their start."""
    samples: dict[tuple[str | None, str], list[_Sample]] = defaultdict(list)
    seen: set[object] = set()
    count = 0
    for run in runs:
        # A merge, and a run that was resumed, repeat what other results hold.
        files = {_identity(file): file for file in run.files if file.attempts}
        fresh = [file for identity, file in files.items() if identity not in seen]
        seen.update(files)
        count += bool(fresh)
        # Plain passes share one object, to save memory.
        passed = _Sample(run.started_at, Outcome.PASSED, 1, 0)
        for file in fresh:
            for test in (test for test in file.tests if test.outcome not in _DID_NOT_RUN):
                is_plain = test.outcome is Outcome.PASSED and not (test.known or test.repeats)
                sample = passed if is_plain else _sample_of(run, file, test)
                samples[file.lane, test.nodeid].append(sample)
    if not are_in_order:
        for of_test in samples.values():
            of_test.sort(key=lambda it: it.started_at)
    tests = [
        _history(*key, of_test)
        for key, of_test in samples.items()
        if any(it.failures for it in of_test)
    ]
    tests.sort(key=lambda it: (it.trend, -it.failures, it.nodeid, it.lane or ""))
    spare = tuple(_spare_entries(samples, config))
    return HistoryReport(runs=count, tests=tuple(tests), known_passing=spare)


def _identity(file: FileResult) -> int:
    tests = tuple((test.outcome, test.duration) for test in file.tests)
    return hash((file.lane, file.path, file.duration, tests))


def _sample_of(run: RunResult, file: FileResult, test: CaseResult) -> _Sample:
    outcome = test.known.happened if test.known else test.outcome
    failed: Sequence[CaseResult] = []
    if outcome.is_failure:
        failed = [test]
    elif outcome is Outcome.FLAKY:
        failed = test.earlier
    attempts = [file.attempts[it.attempt] for it in failed if it.attempt is not None]
    devices = [device_name(it.worker, device) for it in attempts for device in it.devices]
    runs, failures = 1, int(bool(failed) or outcome is Outcome.FLAKY)
    if repeats := test.repeats:
        runs = repeats.runs
        if test.known:
            failures = runs - repeats.known_passes
        else:
            failures = max(failures, repeats.failures)
            devices = [*Counter(repeats.failures_by_device).elements()]
        if 0 < failures < runs:
            outcome = Outcome.FLAKY
    reason = test.known.reason if test.known else ""
    return _Sample(run.started_at, outcome, runs, failures, tuple(devices), reason)


def _history(lane: str | None, nodeid: str, samples: Sequence[_Sample]) -> TestHistory:
    streak = list(itertools.takewhile(lambda it: it.outcome.is_failure, reversed(samples)))
    trend = _trend([it.outcome for it in samples], len(streak))
    first = streak[-1] if trend == "broken" else next(it for it in samples if it.failures)
    return TestHistory(
        nodeid=nodeid,
        lane=lane,
        runs=sum(it.runs for it in samples),
        failures=sum(it.failures for it in samples),
        outcomes=tuple(it.outcome for it in samples),
        trend=trend,
        since=first.started_at,
        devices=dict(Counter(device for it in samples for device in it.devices).most_common()),
        known=samples[-1].reason,
    )


def _trend(outcomes: Sequence[Outcome], streak: int) -> Trend:
    """Returns the trend of outcomes that end in `streak` failures."""
    by_failure = itertools.groupby(outcomes, lambda outcome: outcome.is_failure)
    stretches = [len(list(stretch)) for fails, stretch in by_failure if fails]
    has_flaked = Outcome.FLAKY in outcomes or len(stretches) > 1
    if streak >= _BROKEN_STREAK or (streak and not has_flaked):
        return "broken"
    is_one_off = stretches == [1] and not outcomes[0].is_failure
    return "flaky" if has_flaked or is_one_off else "fixed"


def _spare_entries(
    samples: dict[tuple[str | None, str], list[_Sample]], config: Config
) -> Iterator[SpareEntry]:
    """Yields the patterns whose tests always passed; with no config, the tests themselves."""
    groups: dict[tuple[str, str], list[_Sample]] = defaultdict(list)
    for lane in dict.fromkeys(lane for lane, _ in samples):
        entries = defaultdict(list)
        for entry in config.known_in(lane):
            for pattern in entry.tests:
                entries[pattern].append(entry)
        patterns = NodePatterns(entries)
        in_lane = {nodeid: it for (its_lane, nodeid), it in samples.items() if its_lane == lane}
        for nodeid, of_test in in_lane.items():
            if not config.path and of_test[-1].reason:
                groups[nodeid, of_test[-1].reason] += of_test
            for pattern in patterns.matching(nodeid):
                for entry in entries[pattern]:
                    # Only a result itself tells whether `when` held on its machine.
                    applying = [it for it in of_test if it.reason or not entry.when]
                    groups[pattern, entry.reason] += applying
    for (pattern, reason), of_test in groups.items():
        if of_test and not any(it.failures or it.outcome is Outcome.XFAILED for it in of_test):
            yield SpareEntry(pattern=pattern, reason=reason, passes=sum(it.runs for it in of_test))

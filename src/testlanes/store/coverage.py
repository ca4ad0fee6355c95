"""Judges coverage's `fail_under` once, on what all shards measured."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from testlanes.model.results import CoverageGate, FileCoverage


def combined(gates: Iterable[CoverageGate]) -> Iterator[CoverageGate]:
    """A statement or a branch is missed only if every shard that measured its file missed it."""
    by_limit: dict[tuple[float, int], dict[str, FileCoverage]] = defaultdict(dict)
    for gate in gates:
        files = by_limit[gate.fail_under, gate.precision]
        for path, file in gate.files.items():
            missed_before = set(files.get(path, file).missed)
            missed = tuple(place for place in file.missed if place in missed_before)
            files[path] = FileCoverage(size=file.size, missed=missed)
    for (fail_under, precision), files in by_limit.items():
        yield CoverageGate(fail_under=fail_under, precision=precision, files=files)


def percentage(gate: CoverageGate) -> float:
    size = sum(file.size for file in gate.files.values())
    missed = sum(len(file.missed) for file in gate.files.values())
    if not size:
        return 100.0 if gate.files else 0.0
    return 100 * (size - missed) / size


def is_met(gate: CoverageGate) -> bool:
    """As coverage.py judges: rounded, but only a true 100 meets 100."""
    total = percentage(gate)
    if gate.fail_under == 100:
        return total == 100
    return round(total, gate.precision) >= gate.fail_under

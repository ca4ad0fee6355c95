"""What `run-tests check`, `lanes`, `bisect` and `history` found."""

from dataclasses import dataclass
from typing import Literal

from testlanes.model.results import Outcome

Trend = Literal["broken", "flaky", "fixed"]


@dataclass(frozen=True, kw_only=True)
class Row:
    """Which lanes take a test that lies in `region` and has exactly these markers."""

    region: str
    markers: tuple[str, ...]
    lanes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    message: str
    hint: str = ""
    lanes: tuple[str, ...] = ()
    # The tests or files that it concerns today.
    examples: tuple[str, ...] = ()
    fails: bool = True
    is_from_collection: bool = False


@dataclass(frozen=True, kw_only=True)
class PartitionReport:
    name: str
    lanes: tuple[str, ...]
    holds: bool
    markers: tuple[str, ...] = ()
    rows: tuple[Row, ...] = ()
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    ok: bool
    partitions: tuple[PartitionReport, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()
    collected: int | None = None


@dataclass(frozen=True, kw_only=True)
class LaneEntry:
    lane: str
    marker: str
    k: str
    paths: tuple[str, ...]
    exclusive: bool
    default: bool
    partitions: tuple[str, ...]
    why: str = ""


@dataclass(frozen=True, kw_only=True)
class Bisection:
    """`culprit` is a node id, or a file whose import is enough. Two are only in `culprits`."""

    test: str
    verdict: Literal["test", "import", "two", "many", "flaky", "same"]
    culprit: str | None
    culprits: tuple[str, ...]
    # The test's outcome alone, and in the company that changes it.
    alone: str
    in_company: str
    message: str
    command: str
    runs: int


@dataclass(frozen=True, kw_only=True)
class TestHistory:
    """`since` is the start of a broken test's streak, and of any other's first failure."""

    __test__ = False

    nodeid: str
    lane: str | None
    runs: int
    failures: int
    # The oldest first.
    outcomes: tuple[Outcome, ...]
    trend: Trend
    since: str
    # Its failures on each.
    devices: dict[str, int]
    # The reason of its `[[known]]` entry.
    known: str


@dataclass(frozen=True, kw_only=True)
class SpareEntry:
    """A pattern of `[[known]]` whose tests have passed every time."""

    pattern: str
    reason: str
    passes: int


@dataclass(frozen=True, kw_only=True)
class HistoryReport:
    runs: int
    tests: tuple[TestHistory, ...]
    known_passing: tuple[SpareEntry, ...]
    notes: tuple[str, ...] = ()

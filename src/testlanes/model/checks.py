"""What `run-tests check`, `lanes`, `bisect` and `history` found."""

from dataclasses import dataclass
from typing import Literal

from testlanes.model.results import Outcome

Trend = Literal["broken", "flaky", "fixed"]


@dataclass(frozen=True, kw_only=True)
class Row:
    """A row of a partition's proof: the lanes that take a test in `region` with these markers."""

    region: str
    markers: tuple[str, ...]
    lanes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    message: str
    hint: str = ""
    lanes: tuple[str, ...] = ()
    # The existing tests or files that the finding applies to.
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
    """What `bisect` found. `culprit` is a single culprit: a node id, or a file to import."""

    test: str
    verdict: Literal["test", "import", "two", "many", "flaky", "same"]
    culprit: str | None
    culprits: tuple[str, ...]
    # The test's outcome alone, and after the tests or imports that change it.
    alone: str
    in_company: str
    message: str
    command: str
    runs: int


@dataclass(frozen=True, kw_only=True)
class TestHistory:
    __test__ = False

    nodeid: str
    lane: str | None
    runs: int
    failures: int
    outcomes: tuple[Outcome, ...]  # the oldest first
    trend: Trend
    # When a broken test's streak of failures began, or when any other test first failed.
    since: str
    devices: dict[str, int]  # the number of failures on each
    # The reason given in the test's `[[known]]` entry.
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

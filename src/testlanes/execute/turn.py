"""What the dispatcher sends to a slot, here or on a worker, and gets back."""

from dataclasses import dataclass, field

from testlanes.execute.ledger import Ledger
from testlanes.model.plan import Job, Placement
from testlanes.model.results import WarningGroup


@dataclass
class Findings:
    """What a file's processes told besides results, for the run to merge."""

    warnings: dict[tuple[str, str], WarningGroup] = field(default_factory=dict)
    suite_properties: dict[str, str] = field(default_factory=dict)
    import_seconds: list[dict[str, float]] = field(default_factory=list)
    fixture_seconds: list[dict[str, float]] = field(default_factory=list)
    lost_coverage: bool = False
    # For a survey: every test, and those that each selection takes.
    collected: list[str] = field(default_factory=list)
    survey: list[list[str]] = field(default_factory=list)


@dataclass
class Turn:
    """A file's time on one lease. It goes out as an order, and comes back filled in."""

    job: Job
    ledger: Ledger
    placement: Placement
    pool_size: int | None = None
    devices_per_process: int = 0
    failures_left: int = 0
    devices_are_settled: bool = False
    findings: Findings = field(default_factory=Findings)
    # Why it came back early, if it did.
    needs: int | None = None
    busy: tuple[str, str] | None = None
    retired: dict[str, str] = field(default_factory=dict)
    left_survivors: bool = False

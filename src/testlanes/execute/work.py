"""What the dispatcher hands to a slot, here or on a worker, and what it gets back."""

import re
from dataclasses import dataclass, field
from typing import Any

from testlanes.child.protocol import Node
from testlanes.execute.facts.verdict import Verdict
from testlanes.model.errors import RunnerError
from testlanes.model.plan import Demand, Job, Placement, RunRequest
from testlanes.model.results import Attempt, WarningGroup


@dataclass(frozen=True, kw_only=True)
class _Work:
    """What all work has. `job` gives the settings."""

    job: Job
    placement: Placement
    # The bytes of each device of the pool, the largest first, with 0 for an unknown size. None if
    # the job uses no pool.
    capacities: tuple[int, ...] | None = None
    node: Node | None = None


@dataclass(frozen=True, kw_only=True)
class Unit(_Work):
    """A request to run some tests of one file, in a new process or in the slot's shared one."""

    request: RunRequest
    is_shared: bool = False
    in_pytests_order: bool = False
    may_split: bool = False
    devices_per_process: int = 0
    # Collection may show that the file needs other devices.
    may_ask_for_devices: bool = False
    # The `xdist_group`s that the unit holds, or None if it need not hold any.
    groups: tuple[str, ...] | None = None
    is_led: bool = False
    failures_left: int = 0

    @property
    def name(self) -> str:
        return f"{part_prefix(self.job)}{self.request.number}"

    @property
    def label(self) -> str:
        return f"{self.job.id}-{self.request.number}"


@dataclass(frozen=True, kw_only=True)
class Opening(_Work):
    """A request to start the slot's shared process, and have it collect these files."""

    jobs: tuple[Job, ...]
    number: int

    @property
    def name(self) -> str:
        return f"{part_prefix(self.job)}0{self.number}"


@dataclass(frozen=True, kw_only=True)
class Closing(_Work):
    """A request to end the slot's shared process. `job` is the file that it served last."""


Work = Unit | Opening | Closing


@dataclass
class Findings:
    """What processes have reported besides results, for the run to merge."""

    warnings: list[WarningGroup] = field(default_factory=list)
    suite_properties: dict[str, str] = field(default_factory=dict)
    # Each process adds an entry to these two lists.
    import_seconds: list[dict[str, float]] = field(default_factory=list)
    fixture_seconds: list[dict[str, float]] = field(default_factory=list)
    seconds_in_pools: float = 0
    lost_coverage: bool = False
    # The start of the names of each process's parts.
    parts: list[str] = field(default_factory=list)
    # What the features have observed, as pairs of a topic and a fact.
    observations: list[tuple[str, Any]] = field(default_factory=list)
    # Tests that were red before, and that the run did not select.
    passed_over: list[str] = field(default_factory=list)
    # The tests that took the blame for a fixture which they may not use.
    stand_ins: list[str] = field(default_factory=list)
    bug: str = ""
    # A collect-only run finds every test, and those that each selection takes.
    collected: list[str] = field(default_factory=list)
    taken: list[list[str]] = field(default_factory=list)

    def observed(self, topic: str) -> list[Any]:
        return [fact for fact_topic, fact in self.observations if fact_topic == topic]

    def add(self, other: "Findings") -> None:
        self.warnings += other.warnings
        self.suite_properties |= other.suite_properties
        self.import_seconds += other.import_seconds
        self.fixture_seconds += other.fixture_seconds
        self.seconds_in_pools += other.seconds_in_pools
        self.parts += other.parts
        self.lost_coverage |= other.lost_coverage
        self.observations += other.observations
        self.passed_over += other.passed_over
        self.stand_ins += other.stand_ins
        self.collected = other.collected or self.collected
        self.taken = other.taken or self.taken


@dataclass(frozen=True, kw_only=True)
class WorkDone:
    """A slot's answer. Has a verdict and an attempt, unless nothing ran or an opening went well."""

    reservation: int
    verdict: Verdict | None = None
    attempt: Attempt | None = None
    findings: Findings = field(default_factory=Findings)
    # The logs and other parts that are complete, by the start of their names.
    names: tuple[str, ...] = ()

    # The devices that the file needs, if collection has shown that it was given others.
    needs: Demand | None = None
    # The `xdist_group`s that files have shown to have, by job.
    groups: dict[int, tuple[str, ...]] = field(default_factory=dict)
    # A device that is not free yet, and why.
    busy: tuple[str, str] | None = None
    retired: dict[str, str] = field(default_factory=dict)
    left_survivors: bool = False
    # An error that ends the run, such as a full disk. The verdict counts all the same.
    error: RunnerError | None = None
    # The process was killed to free memory, so only the verdict's red facts count.
    is_evicted: bool = False

    # The slot has a shared process, which waits for more.
    is_open: bool = False
    must_close: bool = False
    # After an opening: the jobs in pytest's order of their tests, the jobs that may have made it
    # fail, and why the files cannot share a process.
    route: tuple[int, ...] = ()
    culprits: tuple[int, ...] = ()
    obstacle: str = ""


def part_prefix(job: Job) -> str:
    """Returns the start of the names of a file's logs and other parts."""
    name = re.sub(r"[^\w.-]+", "_", "-".join(filter(None, [job.lane, job.path])), flags=re.ASCII)
    return f"{job.id:04}-{name[-120:]}."

"""What the runner says to a lead."""

from collections.abc import Sequence
from dataclasses import dataclass

from testlanes.child.protocol import Node, Role, Task

# The topic under which a listing journals the plugins that have looked for a worker.
ASKERS = "askers"


@dataclass(frozen=True, kw_only=True)
class LeadTask(Task):
    """Import the first conftests, and then wait for a briefing."""

    run_id: str
    skips_conftests: bool

    @property
    def only_inspects(self) -> bool:
        return False

    @property
    def is_long_lived(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Briefing:
    """What the listing has found. The runner sends another if the listing meets more conftests."""

    workers: int
    roles: Sequence[Role]
    # The listing is still under way, so a plugin may yet turn out to have the role `lead`.
    is_provisional: bool
    # Conftests for the lead to load, since pytest would meet them only while collecting.
    conftests: Sequence[str]
    tmp_root: str
    random_seed: int | None


@dataclass(frozen=True)
class NodeDown:
    node: Node
    # The file with the process's `workeroutput`, which is missing if the process died.
    output: str
    has_started: bool


@dataclass(frozen=True, kw_only=True, slots=True)
class FinalTest:
    """A test's result. `reports` is the file with pytest's reports from the try that gave it."""

    nodeid: str
    suffix: str
    outcome: str
    is_red: bool
    text: str
    duration: float
    reports: str


@dataclass(frozen=True, kw_only=True)
class FinalFile:
    nodeid: str
    tests: Sequence[FinalTest]
    failure: str
    skip_reason: str | None
    # Each warning is a text, a location and a node id.
    warnings: Sequence[tuple[str, str, str]]


@dataclass(frozen=True, kw_only=True)
class FinalResults:
    """A lead's last message: the results, and the selection that they are of."""

    is_complete: bool
    files: Sequence[FinalFile] = ()
    conftests: Sequence[str] = ()
    arguments: Sequence[str] = ()
    keyword: str = ""
    # The runner has left out tests that pytest would have collected, and then deselected.
    has_deselected: bool = False

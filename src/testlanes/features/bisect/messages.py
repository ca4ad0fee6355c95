"""What the runner asks of a trial's process."""

from collections.abc import Sequence
from dataclasses import dataclass

from testlanes.child.protocol import TestTask


@dataclass(frozen=True, kw_only=True)
class TrialTask(TestTask):
    """Asks to run one test of the first target, after some other tests."""

    name: str
    # The keys of the tests to run first. None runs nothing, and only lists the tests before it.
    before: Sequence[str] | None

    @property
    def only_inspects(self) -> bool:
        return True

"""What the runner asks of a trial's process."""

from collections.abc import Sequence
from dataclasses import dataclass

from testlanes.child.protocol import TestTask


@dataclass(frozen=True, kw_only=True)
class TrialTask(TestTask):
    """Run this test of the first target after these. With None, only say which come before it."""

    name: str
    before: Sequence[str] | None

    @property
    def only_looks(self) -> bool:
        return True

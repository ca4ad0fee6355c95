"""Under `--split`, a process claims its tests as it goes, so an idle slot can take the rest."""

from collections.abc import Collection

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Step, claim


class Claims:
    def __init__(
        self, folder: str, label: str, cut_points: Collection[int], journal: JournalWriter
    ) -> None:
        self._folder, self._label, self._journal = folder, label, journal
        self._cut_points = set(cut_points)
        self._done = 0

    def test_ended(self, items: list[pytest.Item]) -> None:
        """Claims the test after next. If the runner has claimed it, cuts `items` off there."""
        self._done += 1
        # The claim is one ahead, since a test's teardown must know which test follows.
        position = self._done + 1
        is_open = position in self._cut_points and position < len(items)
        if is_open and not claim(self._folder, self._label, position):
            del items[position:]
            self._journal.write(Step.CUT, to_run=position)

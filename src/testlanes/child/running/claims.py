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
        """Claim the test after next, which the next one's teardown must know of, or end there."""
        self._done += 1
        position = self._done + 1
        is_open = position in self._cut_points and position < len(items)
        if is_open and not claim(self._folder, self._label, position):
            del items[position:]
            self._journal.write(Step.CUT, to_run=position)

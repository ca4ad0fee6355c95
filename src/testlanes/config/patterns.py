"""gitignore-style patterns, for paths relative to the config file."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from testlanes.system.paths import folded

# The length of the substrings by which `PatternIndex` files patterns.
_PIECE = 4


class Patterns:
    def __init__(self, lines: Sequence[str]) -> None:
        # Imported here so that a run with no patterns does not pay for it.
        from pathspec import GitIgnoreSpec

        self.lines = tuple(map(folded, lines))
        anchored = [line[1:] if line.startswith("./") else line for line in self.lines]
        self._spec = GitIgnoreSpec.from_lines(anchored)

    def match(self, path: str) -> bool:
        # A plain path matches itself, even if its name has brackets.
        return folded(path) in self.lines or self._spec.match_file(folded(path))


class PatternIndex:
    """Finds which of many sets of patterns match a path, without trying each.

    A path can match a pattern only if it holds every piece of that pattern's plain text.
    """

    def __init__(self, sets: Sequence[Patterns]) -> None:
        self._sets = sets
        lines = [(number, _pieces(line)) for number, it in enumerate(sets) for line in it.lines]
        counts = Counter(piece for _, pieces in lines for piece in pieces)
        # A set is filed under the rarest piece of each line, or under "" for a line with none.
        self._by_piece: dict[str, list[int]] = {}
        for number, pieces in lines:
            rarest = min(pieces, key=counts.__getitem__, default="")
            self._by_piece.setdefault(rarest, []).append(number)

    def matching(self, path: str) -> list[int]:
        """Returns the indexes of the sets that match the path, in order."""
        if not self._sets:
            return []
        path = folded(path)
        pieces = ["", *(path[start : start + _PIECE] for start in range(len(path)))]
        candidates = {number for piece in pieces for number in self._by_piece.get(piece, ())}
        return [number for number in sorted(candidates) if self._sets[number].match(path)]


def unmatched_lines(lines: Sequence[str], paths: Iterable[str]) -> list[str]:
    """Returns the patterns that match none of the paths."""
    index = PatternIndex([Patterns([line.removeprefix("!")]) for line in lines])
    used = {number for path in paths for number in index.matching(path)} if lines else set()
    return [line for number, line in enumerate(lines) if number not in used]


def _pieces(line: str) -> list[str]:
    plain = re.split(r"[\[\\]", line)[0].lstrip("!")
    runs = re.split(r"[*?/\s]", plain)
    return [run[start : start + _PIECE] for run in runs for start in range(len(run) - _PIECE + 1)]

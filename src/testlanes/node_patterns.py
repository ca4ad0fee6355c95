"""Patterns for whole node ids. `*` is any text, `\\*` is a star, and nothing else is special."""

import re
from collections import Counter
from collections.abc import Iterable

_WILDCARD = re.compile(r"(?<!\\)\*")
_WORD = re.compile(r"\w+")
# A pattern such as `*/test_a.py::test_b` is also tried against the path of the test's file,
# because under `--pyargs` a node id may have no path.
_BY_PATH = re.compile(r"\*/[^*]+?::")


def pieces_of(pattern: str) -> list[str]:
    """Returns the plain texts before, between and after the pattern's wildcards."""
    if "*" not in pattern:
        return [pattern]
    return [piece.replace("\\*", "*") for piece in _WILDCARD.split(pattern)]


def escaped(nodeid: str) -> str:
    return nodeid.replace("*", "\\*")


def file_of_pattern(pattern: str) -> str | None:
    """Returns the file that the pattern names, or None if that part has a wildcard."""
    first, *others = pieces_of(pattern)
    return first.partition("::")[0] if "::" in first or not others else None


class NodePatterns:
    """Finds which of many patterns match a node id, without trying each."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._by_nodeid: dict[str, list[str]] = {}
        wild: dict[str, list[str]] = {}
        for pattern in dict.fromkeys(patterns):
            if len(pieces := pieces_of(pattern)) > 1:
                wild[pattern] = pieces
                continue
            # A pasted node id must match itself, even if it has a backslash before a star.
            for nodeid in {pattern, *pieces}:
                self._by_nodeid.setdefault(nodeid, []).append(pattern)
        self._has_any_by_path = any(map(_BY_PATH.match, wild))
        words = {pattern: _whole_words(pieces) for pattern, pieces in wild.items()}
        counts = Counter(word for own in words.values() for word in own)
        # Each wildcard pattern is filed under its rarest word, or under "" if it has no word.
        self._by_word: dict[str, list[tuple[str, list[str]]]] = {}
        for pattern, pieces in wild.items():
            rarest = min(reversed(words[pattern]), key=counts.__getitem__, default="")
            self._by_word.setdefault(rarest, []).append((pattern, pieces))

    def matching(self, nodeid: str, path: str = "") -> list[str]:
        """Returns the patterns that match a test. `path` is the absolute path of its file."""
        found = self._matching(nodeid)
        if path and self._has_any_by_path:
            by_path = self._matching(f"{path}::{nodeid.partition('::')[2]}")
            return found + [it for it in by_path if _BY_PATH.match(it) and it not in found]
        return found

    def _matching(self, nodeid: str) -> list[str]:
        found = self._by_nodeid.get(nodeid, [])
        if not self._by_word:
            return found
        words = self._by_word.keys() & ["", *_WORD.findall(nodeid)]
        candidates = (candidate for word in words for candidate in self._by_word[word])
        return found + [pattern for pattern, pieces in candidates if _fits(nodeid, pieces)]


def _whole_words(pieces: list[str]) -> list[str]:
    """Returns the words that touch no wildcard. Any matching node id has them as whole words."""
    joint = "_joint_of_pieces_"
    return [word for word in _WORD.findall(joint.join(pieces)) if joint not in word]


def _fits(nodeid: str, pieces: list[str]) -> bool:
    first, *middle, last = pieces
    if not nodeid.startswith(first):
        return False
    at = len(first)
    for piece in middle:
        if (at := nodeid.find(piece, at)) < 0:
            return False
        at += len(piece)
    return nodeid.endswith(last, at)

"""Rules that keep or drop a file by its path, which is relative to the root."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from testlanes.system.paths import folded

RuleKind = Literal["exclude-paths", "filter", "exclude", "include-files"]
RULE_KINDS: tuple[RuleKind, ...] = ("exclude-paths", "include-files", "filter", "exclude")


def is_within(path: str, folder: str) -> bool:
    if folder == ".":
        return not path.startswith("../")
    return (folded(path) + "/").startswith(folded(folder) + "/")


def is_named(path: str, names: Iterable[str]) -> bool:
    path = folded(path)
    return not {path, posixpath.basename(path)}.isdisjoint(map(folded, names))


@dataclass(frozen=True)
class PathRule:
    kind: RuleKind
    values: tuple[str, ...]
    origin: str = ""

    def keeps(self, path: str) -> bool:
        if self.kind == "exclude-paths":
            return not any(is_within(path, folder) for folder in self.values)
        if self.kind == "include-files":
            return is_named(path, self.values)
        has_text = any(folded(text) in folded(path) for text in self.values)
        return has_text if self.kind == "filter" else not has_text

    def __str__(self) -> str:
        return f"{self.kind} {','.join(self.values)} (from {self.origin})"


def narrowed_paths(lane_paths: Iterable[str], asked: Iterable[str]) -> list[str]:
    """Returns the overlap of a lane's paths with the paths or node ids that were asked for."""
    kept = []
    for argument in asked:
        path = argument.partition("::")[0]
        for folder in lane_paths:
            if is_within(path, folder):
                kept.append(argument)
            elif is_within(folder, path):
                kept.append(folder)
    return list(dict.fromkeys(kept))

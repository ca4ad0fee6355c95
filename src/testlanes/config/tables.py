"""What a config file holds."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from testlanes.config.known import KnownEntry
from testlanes.config.patterns import PatternIndex, Patterns
from testlanes.model.errors import UsageError, suggest

# The parsed settings of one table, or of the command line, by key.
Layer = dict[str, Any]
SECTIONS = ("default-lanes", "skip", "groups", "override", "lanes", "partitions", "known")


@dataclass(frozen=True)
class Override:
    """Settings for the files that match `files`, and that have a test with `marker` if given."""

    files: Patterns
    layer: Layer
    marker: str = ""


@dataclass(frozen=True, kw_only=True)
class Config:
    path: Path | None = None
    top: Layer = field(default_factory=dict)
    lanes: dict[str, Layer] = field(default_factory=dict)
    overrides: tuple[Override, ...] = ()
    skip: tuple[tuple[Patterns, str], ...] = ()
    groups: dict[str, int] = field(default_factory=dict)
    partitions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    default_lanes: tuple[str, ...] = ()
    known: tuple[KnownEntry, ...] = ()
    # A hash of the settings, which is equal for two checkouts with the same config.
    digest: str = ""
    is_under_tool: bool = True
    is_above_the_repository: bool = False
    # Warnings about settings that are valid, but do not do what they seem to.
    cautions: tuple[str, ...] = ()

    def heading(self, table: str) -> str:
        """Returns a table's heading as it must be written in this config file."""
        return f"[tool.run-tests.{table}]" if self.is_under_tool else f"[{table}]"

    def skip_reason(self, path: str) -> str | None:
        return next((self.skip[number][1] for number in self._skip_index.matching(path)), None)

    def known_in(self, lane: str | None) -> list[KnownEntry]:
        names = {lane, *(name for name, members in self.partitions.items() if lane in members)}
        return [it for it in self.known if it.lanes is None or not names.isdisjoint(it.lanes)]

    def overrides_for(self, path: str, markers: Collection[str] = ()) -> tuple[int, ...]:
        """Returns the indexes of the overrides for a file whose tests have these markers."""
        matching = self._override_index.matching(path)
        return tuple(at for at in matching if self.overrides[at].marker in ("", *markers))

    def override_markers_for(self, path: str) -> set[str]:
        """Returns the markers that decide which overrides apply to a file."""
        return {self.overrides[at].marker for at in self._override_index.matching(path)} - {""}

    @property
    def pattern_lines(self) -> dict[str, list[str]]:
        return {
            "skip": [line for patterns, _ in self.skip for line in patterns.lines],
            "override": [line for override in self.overrides for line in override.files.lines],
        }

    def lanes_named(self, names: Sequence[str], origin: str) -> list[str]:
        """Returns the named lanes, with each partition replaced by its members."""
        known = [*self.lanes, *self.partitions]
        for name in names:
            if name not in known:
                raise UsageError(
                    f"{origin} names {name!r}, which is neither a lane nor a partition",
                    suggest(name, known) or f"Define lanes under {self.heading('lanes')}.",
                )
        return list(dict.fromkeys(it for name in names for it in self.partitions.get(name, [name])))

    @functools.cached_property
    def _skip_index(self) -> PatternIndex:
        return PatternIndex([patterns for patterns, _ in self.skip])

    @functools.cached_property
    def _override_index(self) -> PatternIndex:
        return PatternIndex([override.files for override in self.overrides])

"""Proves that lanes take every test exactly once: for all markers, and for all paths."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from testlanes.model.checks import Row
from testlanes.selection.expression import Expression, columns, names_in, truth_table
from testlanes.selection.filters import PathRule, is_within

MAX_MARKERS = 20
MAX_PATH_TEXTS = 8
_MAX_ROWS_SHOWN = 32
_MAX_DEFECTS = 20


@dataclass(frozen=True, kw_only=True)
class LaneShape:
    name: str
    expression: Expression
    paths: tuple[str, ...]
    rules: tuple[PathRule, ...] = ()
    # How the lane selects, if the proof cannot reason about that: "selects by -k", for example.
    unprovable_because: str = ""

    def covers(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in self.paths)

    def walks(self, path: str) -> bool:
        """Returns whether the path is under the lane's paths, and passes its rules too."""
        return self.covers(path) and all(rule.keeps(path) for rule in self.rules)


@dataclass(frozen=True, kw_only=True)
class Defect:
    """A hole or an overlap: `lanes` take the tests in `region` with `present` and no `absent`."""

    region: str
    # The lanes whose paths and rules include the region.
    walkers: tuple[str, ...]
    present: tuple[str, ...]
    absent: tuple[str, ...]
    lanes: tuple[str, ...]
    # The lanes whose markers fit a hole, but whose paths do not.
    near_misses: tuple[str, ...] = ()

    def __str__(self) -> str:
        marks = f" marked {' and '.join(self.present)}" if self.present else ""
        marks += f" without {' or '.join(self.absent)}" if self.absent else ""
        if self.lanes:
            times = "twice" if len(self.lanes) == 2 else f"{len(self.lanes)} times"
            fate = f"would run {times}, in {' and '.join(self.lanes)}"
        elif self.near_misses:
            fate = f"would run nowhere: it is outside the paths of {', '.join(self.near_misses)}"
        else:
            fate = f"would run nowhere: none of {', '.join(self.walkers)} takes it"
        return f"a test{marks} under {self.region} {fate}"


@dataclass(frozen=True, kw_only=True)
class Proof:
    markers: tuple[str, ...] = ()
    rows: tuple[Row, ...] = ()
    defects: tuple[Defect, ...] = ()
    unprovable: tuple[str, ...] = ()
    too_large: bool = False


def prove(lanes: Sequence[LaneShape]) -> Proof:
    names = [it for lane in lanes for it in names_in(lane.expression)]
    markers = tuple(dict.fromkeys(it.name for it in names))
    if len(markers) > MAX_MARKERS or len(_path_texts(lanes)) > MAX_PATH_TEXTS:
        why = (
            f"it has {len(markers)} markers and {len(_path_texts(lanes))} filter or exclude texts, "
            f"and the limits are {MAX_MARKERS} and {MAX_PATH_TEXTS}"
        )
        return Proof(markers=markers, unprovable=(why,), too_large=True)
    if unprovable := tuple(_obstacles(lanes)):
        return Proof(markers=markers, unprovable=unprovable)
    tables = _TruthTables(markers, lanes)
    regions = _regions(lanes)
    defects = (it for walkers, region in regions.items() for it in tables.defects(region, walkers))
    is_small = len(regions) * 2 ** len(markers) <= _MAX_ROWS_SHOWN
    rows = (row for walkers, region in regions.items() for row in tables.rows(region, walkers))
    return Proof(
        markers=markers,
        rows=tuple(rows) if is_small else (),
        defects=tuple(itertools.islice(defects, _MAX_DEFECTS)),
    )


def _obstacles(lanes: Sequence[LaneShape]) -> Iterator[str]:
    for lane in lanes:
        if lane.unprovable_because:
            yield f"lane {lane.name} {lane.unprovable_because}"
        if any(it.arguments for it in names_in(lane.expression)):
            yield f"lane {lane.name} selects by a marker's arguments"
        if any(rule.kind == "include-files" for rule in lane.rules):
            yield f"lane {lane.name} selects by include-files"


def _path_texts(lanes: Sequence[LaneShape]) -> list[str]:
    rules = [rule for lane in lanes for rule in lane.rules if rule.kind in ("filter", "exclude")]
    return sorted({text for rule in rules for text in rule.values})


def _regions(lanes: Sequence[LaneShape]) -> dict[tuple[str, ...], str]:
    """Returns, for each set of lanes that share some paths, a description of those paths.

    Which lanes take a path depends only on the deepest listed folder above it, and on the filter
    texts in it. So one made-up path for each such case stands for all real ones.
    """
    walked = {folder for lane in lanes for folder in lane.paths}
    cut = [rule for lane in lanes for rule in lane.rules if rule.kind == "exclude-paths"]
    borders = walked.union(*(rule.values for rule in cut))
    texts = _path_texts(lanes)
    regions: dict[tuple[str, ...], list[str]] = {}
    for border in sorted(it for it in borders if any(lane.covers(it) for lane in lanes)):
        seen = set()
        is_file = border.endswith(".py")
        place = border if is_file else f"{border}/".removeprefix("./")
        for size in range(1 if is_file else len(texts) + 1):
            for inside in itertools.combinations(texts, size):
                path = "\0".join([place, *inside])
                walkers = tuple(lane.name for lane in lanes if lane.walks(path))
                suffix = f" (paths with {' and '.join(map(repr, inside))})" if inside else ""
                if walkers not in seen:
                    seen.add(walkers)
                    name = "the root" if border == "." else border
                    regions.setdefault(walkers, []).append(name + suffix)
    return {walkers: ", ".join(names) for walkers, names in regions.items()}


class _TruthTables:
    """Every combination of the markers, and where each lane's expression holds."""

    def __init__(self, markers: tuple[str, ...], lanes: Sequence[LaneShape]) -> None:
        self._markers = markers
        tables, self._always = columns(len(markers))
        self._columns = dict(zip(markers, tables, strict=True))
        self._tables = {
            lane.name: truth_table(lane.expression, lambda it: self._columns[it.name], self._always)
            for lane in lanes
        }

    def rows(self, region: str, walkers: tuple[str, ...]) -> Iterator[Row]:
        for row in range(1 << len(self._markers)):
            yield Row(region=region, markers=self._present(row), lanes=self._takers(row, walkers))

    def defects(self, region: str, walkers: tuple[str, ...]) -> Iterator[Defect]:
        once = again = 0
        for name in walkers:
            again |= once & self._tables[name]
            once |= self._tables[name]
        wrong = again | (self._always & ~once)
        while wrong:
            row = (wrong & -wrong).bit_length() - 1  # the lowest set bit
            takers = self._takers(row, walkers)
            same_takers = self._always
            for name in walkers:
                same_takers &= self._tables[name] if name in takers else ~self._tables[name]
            decisive, covered = self._generalize(row, same_takers)
            wrong &= ~covered
            yield Defect(
                region=region,
                walkers=walkers,
                present=tuple(it for it in decisive if it in self._present(row)),
                absent=tuple(it for it in decisive if it not in self._present(row)),
                lanes=takers,
                near_misses=() if takers else self._takers(row, tuple(self._tables)),
            )

    def _generalize(self, row: int, table: int) -> tuple[list[str], int]:
        """Returns the markers that keep a row inside the table, and the rows that agree on them."""
        present = self._present(row)

        def agreeing(markers: list[str]) -> int:
            rows = self._always
            for marker in markers:
                rows &= self._columns[marker] if marker in present else ~self._columns[marker]
            return rows

        decisive = list(self._markers)
        for marker in self._markers:
            others = [it for it in decisive if it != marker]
            if not agreeing(others) & ~table:
                decisive = others
        return decisive, agreeing(decisive)

    def _present(self, row: int) -> tuple[str, ...]:
        return tuple(marker for at, marker in enumerate(self._markers) if row >> at & 1)

    def _takers(self, row: int, lanes: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in lanes if self._tables[name] >> row & 1)

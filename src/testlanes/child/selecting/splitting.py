"""Where a file's tests may be divided, and which of them must stay together."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import pytest

from testlanes.child import internals
from testlanes.child.protocol import Part

# Markers by which a test leans on earlier ones. Apart, it would be skipped, or fail.
_CHAINING_MARKERS = ("dependency", "depends", "incremental", "order")


def cut_points(items: Sequence[pytest.Item]) -> list[int]:
    """Returns the positions, after the first, that no group of tests reaches across."""
    if len(set(items)) < len(items):
        return []
    groups = [list(_groups(item)) for item in items]
    last = {group: position for position, own in enumerate(groups) for group in own}
    found, reach = [], 0
    for position, own in enumerate(groups):
        if position > reach:
            found.append(position)
        reach = max(reach, position, *(last[group] for group in own))
    return found


def items_of_part(items: Sequence[pytest.Item], part: Part) -> list[pytest.Item]:
    """Returns a shard's items. All shards divide alike, in whatever order they have collected."""
    # Imported late, since few processes need it, and each would pay for its objects at shutdown.
    import statistics

    typical = statistics.median(part.durations.values()) if part.durations else 1.0
    by_weight = sorted(
        (-sum(part.durations.get(nodeid, typical) for nodeid in block), sorted(block))
        for block in _connected(items)
    )
    # Each block goes to the piece with least to do, and among equals with fewest blocks.
    loads = [(0.0, 0, index) for index in range(part.total)]
    mine: set[str] = set()
    for weight, block in by_weight:
        load, count, index = loads[0]
        heapq.heapreplace(loads, (load - weight, count + 1, index))
        if index in part.indexes:
            mine.update(block)
    return [item for item in items if item.nodeid in mine]


def inseparable(items: Sequence[pytest.Item]) -> list[list[pytest.Item]]:
    """Returns the items of each collector that is not pytest's own, such as a notebook's cells.

    Such an item may mean nothing without the others, so it never runs alone.
    """
    by_collector: dict[object, list[pytest.Item]] = defaultdict(list)
    for item in items:
        if collector := _foreign_collector(item):
            by_collector[collector].append(item)
    return list(by_collector.values())


def with_inseparable_tests(
    chosen: Sequence[pytest.Item], items: Sequence[pytest.Item]
) -> list[pytest.Item]:
    """Returns the chosen items and those that are inseparable from them, in the items' order."""
    wanted = set(chosen)
    blocks = [block for block in inseparable(items) if not wanted.isdisjoint(block)]
    wanted.update(*blocks)
    return [item for item in items if item in wanted]


def _foreign_collector(item: pytest.Item) -> object:
    in_file = itertools.dropwhile(lambda it: not isinstance(it, pytest.File), item.listchain()[:-1])
    return next((node for node in in_file if not internals.is_pytests_own(node)), None)


def xdist_groups(items: Sequence[pytest.Item]) -> list[str]:
    return sorted({_name_of(mark) for item in items for mark in item.iter_markers("xdist_group")})


def _name_of(group: pytest.Mark) -> str:
    return str(next(iter([*group.args, *group.kwargs.values()]), "default"))


def _connected(items: Sequence[pytest.Item]) -> Iterator[list[str]]:
    """Yields the node ids of each set of tests that groups hold together."""
    members: dict[object, list[pytest.Item]] = defaultdict(list)
    for item in items:
        for group in _groups(item):
            members[group].append(item)
    seen: set[pytest.Item] = set()
    for first in items:
        block, waiting = set(), [first]
        while waiting:
            if (item := waiting.pop()) not in seen:
                seen.add(item)
                block.add(item.nodeid)
                waiting += itertools.chain(*(members.pop(group, ()) for group in _groups(item)))
        if block:
            yield sorted(block)


def _groups(item: pytest.Item) -> Iterator[object]:
    """Yields a key for each group that the test is in. A group must stay in one process."""
    yield item.nodeid
    yield _foreign_collector(item) or item.nodeid
    yield from (node for node in item.listchain() if isinstance(node, pytest.Class))
    for marker in item.iter_markers():
        if marker.name == "xdist_group":
            yield "xdist_group", _name_of(marker)
        elif marker.name in _CHAINING_MARKERS:
            yield "chained"

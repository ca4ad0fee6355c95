"""Splits files into balanced parts. The same inputs give the same split on every machine."""

import heapq
import math
import statistics
from collections.abc import Collection, Mapping
from typing import TypeVar

# A lane's name, or "" for none, and a path.
FileKey = tuple[str, str]
_Key = TypeVar("_Key", FileKey, tuple[str, str, int])


def estimates(files: Collection[FileKey], known: Mapping[FileKey, float]) -> dict[FileKey, float]:
    """A file's own duration, else its longest in another lane, else the median of the others."""
    by_path: dict[str, float] = {}
    for (_, path), seconds in known.items():
        by_path[path] = max(seconds, by_path.get(path, 0))
    found = {file: known.get(file, by_path[file[1]]) for file in files if file[1] in by_path}
    typical = statistics.median(found.values()) if found else 1.0
    # Even an instant file costs a process.
    return {file: max(found.get(file, typical), 0.01) for file in files}


def split(durations: Mapping[_Key, float], total: int) -> dict[_Key, int]:
    """Each file's shard, from 1: longest first, each to the shard with least to do."""
    loads = [(0.0, shard) for shard in range(1, min(total, len(durations)) + 1)]
    shards = {}
    for file in sorted(durations, key=lambda file: (-durations[file], file)):
        load, shards[file] = loads[0]
        heapq.heapreplace(loads, (load + durations[file], shards[file]))
    return shards


def split_with_pieces(
    durations: Mapping[FileKey, float], total: int, divisible: Collection[FileKey]
) -> dict[FileKey, list[int]]:
    """The shard of each piece of each file. Only one that is longer than a shard has several."""
    fair_share = sum(durations.values()) / total
    counts = dict.fromkeys(durations, 1)
    for file in divisible:
        # Less a rounding error, which would give a file of exactly all the work a piece too many.
        counts[file] = math.ceil(durations[file] / fair_share - 1e-9) or 1
    pieces = {
        (*file, number): durations[file] / count
        for file, count in counts.items()
        for number in range(count)
    }
    homes = split(pieces, total)
    return {
        file: [homes[(*file, number)] for number in range(count)] for file, count in counts.items()
    }

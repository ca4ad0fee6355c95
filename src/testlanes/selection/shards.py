"""Splits files into balanced parts. The same inputs give the same split on every machine."""

import heapq
import statistics
from collections.abc import Collection, Mapping

# A lane's name, or "" for none, and a path.
FileKey = tuple[str, str]


def estimates(files: Collection[FileKey], known: Mapping[FileKey, float]) -> dict[FileKey, float]:
    """A file's own duration, else its longest in another lane, else the median of the others."""
    by_path: dict[str, float] = {}
    for (_, path), seconds in known.items():
        by_path[path] = max(seconds, by_path.get(path, 0))
    found = {file: known.get(file, by_path[file[1]]) for file in files if file[1] in by_path}
    typical = statistics.median(found.values()) if found else 1.0
    # Even an instant file costs a process.
    return {file: max(found.get(file, typical), 0.01) for file in files}


def split(durations: Mapping[FileKey, float], total: int) -> dict[FileKey, int]:
    """Each file's shard, from 1: longest first, each to the shard with least to do."""
    loads = [(0.0, shard) for shard in range(1, min(total, len(durations)) + 1)]
    shards = {}
    for file in sorted(durations, key=lambda file: (-durations[file], file)):
        load, shards[file] = loads[0]
        heapq.heapreplace(loads, (load + durations[file], shards[file]))
    return shards

"""Splits files into balanced parts. The same inputs give the same split on every machine."""

import ast
import heapq
import math
import statistics
from collections.abc import Collection, Iterator, Mapping
from typing import TypeVar

from testlanes.selection.source import parse_file

# A lane's name, or "" for none, and a path.
FileKey = tuple[str, str]
_Key = TypeVar("_Key", FileKey, tuple[str, str, int])

_COLLECTION_HOOKS = ("pytest_collect", "pytest_pycollect", "pytest_generate_tests", "pytest_itemc")


def estimates(files: Collection[FileKey], known: Mapping[FileKey, float]) -> dict[FileKey, float]:
    """Returns each file's known time, else its longest in another lane, else the others' median."""
    by_path: dict[str, float] = {}
    for (_, path), seconds in known.items():
        by_path[path] = max(seconds, by_path.get(path, 0))
    found = {file: known.get(file, by_path[file[1]]) for file in files if file[1] in by_path}
    typical = statistics.median(found.values()) if found else 1.0
    # Even an instant file costs a process.
    return {file: max(found.get(file, typical), 0.01) for file in files}


def split(durations: Mapping[_Key, float], total: int) -> dict[_Key, int]:
    """Returns each file's shard, from 1. Longest first, each goes to the least loaded shard."""
    loads = [(0.0, shard) for shard in range(1, min(total, len(durations)) + 1)]
    shards = {}
    for file in sorted(durations, key=lambda file: (-durations[file], file)):
        load, shards[file] = loads[0]
        heapq.heapreplace(loads, (load + durations[file], shards[file]))
    return shards


def split_with_pieces(
    durations: Mapping[FileKey, float], total: int, divisible: Collection[FileKey]
) -> dict[FileKey, list[int]]:
    """Returns the shard of each piece of each file. Only a file longer than a shard is divided."""
    fair_share = sum(durations.values()) / total
    counts = dict.fromkeys(durations, 1)
    for file in divisible:
        # Without the 1e-9, rounding could give a file with all the work one piece too many.
        counts[file] = math.ceil(durations[file] / fair_share - 1e-9) or 1
    pieces = {
        (*file, number): durations[file] / count
        for file, count in counts.items()
        for number in range(count)
    }
    shard_of = split(pieces, total)
    return {file: [shard_of[(*file, n)] for n in range(count)] for file, count in counts.items()}


def variables_that_select(conftest: str) -> set[str]:
    """Returns the variables that collection hooks read, also through the module's other names."""
    if (tree := parse_file(conftest)) is None:
        return set()
    definitions: dict[str, list[ast.stmt]] = {}
    for statement in tree.body:
        for name in _names_defined_by(statement):
            definitions.setdefault(name, []).append(statement)
    waiting = [name for name in definitions if name.startswith(_COLLECTION_HOOKS)]
    variables: set[str] = set()
    while waiting:
        for statement in definitions.pop(waiting.pop(), ()):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    waiting.append(node.id)
                variables.update(_variable_read_by(node))
    return variables


def _names_defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _variable_read_by(node: ast.AST) -> Iterator[str]:
    match node:
        case (
            ast.Call(source, [ast.Constant(str(name)), *_])
            | ast.Subscript(source, ast.Constant(str(name)))
            | ast.Compare(ast.Constant(str(name)), _, [source])
        ) if ast.unparse(source).endswith(("environ", "environ.get", "getenv")):
            yield name

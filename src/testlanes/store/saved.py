"""Results as JSON."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from testlanes.model.errors import CommandError, UsageError
from testlanes.model.invocation import MAX_SHARDS
from testlanes.model.results import ADD_THE_MISSING, FORMAT, RunResult, Shard, partial_hint

_LARGEST_NUMBER = 2**53


def json_chunks(run: RunResult) -> Iterator[str]:
    """Yields the JSON a file at a time, so that no second copy of all results is in memory."""
    head = msgspec.to_builtins(replace(run, files=()))
    del head["files"]
    yield json.dumps(head).removesuffix("}") + ', "files": ['
    for index, file in enumerate(run.files):
        yield ("," if index else "") + "\n" + json.dumps(msgspec.to_builtins(file))
    yield "\n]}\n"


def read_results(path: str) -> RunResult:
    try:
        document = json.loads(
            Path(path).read_bytes(),
            parse_int=lambda text: int(_in_range(text)),
            parse_float=_in_range,
            parse_constant=_in_range,
        )
    except OSError as error:
        hint = "Give a file that `run-tests --json` wrote."
        raise UsageError(f"cannot read the results {path}: {error.strerror}", hint) from None
    except (ValueError, RecursionError) as error:
        raise _refusal(path, f"it is cut short, or is not JSON ({error})") from None
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise UsageError(
            f"{path} has results in format {version}, and this run-tests reads up to {FORMAT}",
            "Upgrade run-tests here to the version that wrote them.",
        )
    try:
        run = msgspec.convert(document, RunResult)
        _require_consistency(run)
    except (msgspec.ValidationError, ValueError) as error:
        raise _refusal(path, f"it is not a run's results ({error})") from None
    return run if "accepted_gaps" in document else _migrated_from_0_1(run)


def shard_in(path: Path) -> tuple[str, Shard] | None:
    """Returns the plan's digest and the shard, if the file holds a shard's results."""
    try:
        run = read_results(str(path)) if path.is_file() else None
    except UsageError:
        return None
    return (run.plan, run.shard) if run and run.shard else None


def _migrated_from_0_1(run: RunResult) -> RunResult:
    """Fills in `Problem.kind` and `accepted_gaps`, which version 0.1.0 had only as text."""
    problems = [
        replace(problem, kind="missing") if problem.message.endswith(ADD_THE_MISSING) else problem
        for problem in run.problems
    ]
    prefix = partial_hint("")
    gaps = [hint.removeprefix(prefix) for hint in run.hints if hint.startswith(prefix)]
    return replace(run, problems=tuple(problems), accepted_gaps=tuple(gaps))


def _is_overlap_to_migrate_from_0_1(run: RunResult) -> bool:
    """Returns whether this is a red merge of overlapping runs, which 0.1.0 saved with doubles."""
    overlap = re.compile(" is doubled, in | is from another plan than ")
    return any(overlap.search(problem.message) for problem in run.problems)


def _in_range(text: str) -> float:
    if not abs(number := float(text)) <= _LARGEST_NUMBER:
        raise ValueError(f"the number {text[:30]} is out of range")
    return number


def _require_consistency(run: RunResult) -> None:
    if run.shard and not 1 <= run.shard.index <= run.shard.total <= MAX_SHARDS:
        raise ValueError(f"there is no {run.shard}")
    entries = Counter((file.lane, file.path) for file in run.files)
    if len(entries) < len(run.files) and not _is_overlap_to_migrate_from_0_1(run):
        (_, path), count = entries.most_common(1)[0]
        raise ValueError(f"the file {path} is doubled: it has {count} entries")
    for file in run.files:
        for test in file.tests:
            if test.attempt is not None and test.attempt not in range(len(file.attempts)):
                raise ValueError(f"{test.nodeid} names an attempt that its file lacks")


def _refusal(path: str, why: str) -> CommandError:
    return UsageError(f"cannot use {path}: {why}", "Fetch it again, or repeat its run with --json.")

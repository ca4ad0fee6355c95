"""Joins the parts of a file that shards divided, and proves that they hold each test once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from testlanes.model.results import CaseResult, FileResult, digest_of_tests


def joined(files: Iterable[FileResult]) -> Iterator[FileResult]:
    parts: dict[tuple[str | None, str], list[FileResult]] = defaultdict(list)
    for file in files:
        if file.part:
            parts[file.lane, file.path].append(file)
        else:
            yield file
    yield from map(_as_one, parts.values())


def defects(files: Iterable[FileResult]) -> Iterator[str]:
    """For joined files. Pieces that are absent show as a missing shard, and a red file is red."""
    for file in files:
        part = file.part
        if part and set(part.indexes) == set(range(part.total)) and not file.status.is_red:
            found = digest_of_tests(test.nodeid for test in file.tests)
            if found != part.whole:
                yield (
                    f"the shards that divided {file.path} did not run each of its tests once. "
                    "They must all collect the same node ids; or set split = false for it."
                )


def _as_one(parts: list[FileResult]) -> FileResult:
    whole = parts[0]
    for other in parts[1:]:
        assert whole.part and other.part
        worse = min(whole, other, key=lambda file: file.status.rank)
        agree = whole.part.whole == other.part.whole
        whole = replace(
            whole,
            status=worse.status,
            duration=round(whole.duration + other.duration, 6),
            attempts=whole.attempts + other.attempts,
            tests=whole.tests + tuple(_later(test, len(whole.attempts)) for test in other.tests),
            fault=worse.fault or whole.fault or other.fault,
            message=worse.message,
            part=replace(
                whole.part,
                indexes=tuple(sorted(whole.part.indexes + other.part.indexes)),
                whole=whole.part.whole if agree else "",
            ),
        )
    return whole


def _later(test: CaseResult, attempts_before: int) -> CaseResult:
    return replace(
        test,
        attempt=None if test.attempt is None else test.attempt + attempts_before,
        earlier=tuple(_later(earlier, attempts_before) for earlier in test.earlier),
    )

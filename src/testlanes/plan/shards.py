"""This shard's part of the jobs, and the digests on which all shards of one plan agree."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from testlanes.model.digests import digest, digest_of_source
from testlanes.model.plan import Job, Piece
from testlanes.model.results import FileResult
from testlanes.plan.choice import Choice
from testlanes.plan.project import Project
from testlanes.selection import shards
from testlanes.selection.imports import is_installed


@dataclass(frozen=True)
class Sharding:
    # The jobs of this shard.
    jobs: list[Job]
    # How many entries the results of all shards have together.
    entries: int
    # A digest of each input of the selection. Shards can be merged only if these are equal.
    selected_by: dict[str, str]


def shard_of(
    project: Project, choices: list[Choice], jobs: list[Job], saved: Sequence[FileResult]
) -> Sharding:
    if (shard := project.sources.invocation.shard) is None:
        return Sharding(jobs, len(jobs), {})
    index, total = shard
    timed = {(file.lane or "", file.path): file for file in saved if file.attempts}
    by_key = {(job.lane or "", job.path): job for job in jobs}
    durations = shards.estimates(by_key, {key: file.duration for key, file in timed.items()})
    divisible = {key for key, job in by_key.items() if _may_be_divided(job) and key in timed}
    split = shards.split_with_pieces(durations, total, divisible)
    own_jobs, weights = [], {}
    for key, job in by_key.items():
        piece = None
        if len(set(split[key])) > 1:
            weights[key] = {test.nodeid: test.duration for test in timed[key].tests}
            indexes = tuple(number for number, owner in enumerate(split[key]) if owner == index)
            piece = Piece(indexes=indexes, total=len(split[key]), durations=weights[key])
        if index in split[key]:
            own_jobs.append(replace(job, piece=piece))
    inputs: dict[str, list[object]] = defaultdict(list)
    inputs["the split"] = [total, sorted(split.items()), sorted(weights.items())]
    inputs["the test files"] = [digest_of_source(by_key[key].target) for key in sorted(by_key)]
    for choice in sorted(choices, key=lambda choice: choice.scope.lane or ""):
        for name, value in _selectors(project, choice):
            inputs[name].append((choice.scope.lane, value))
    selected_by = {name: digest(values) for name, values in inputs.items()}
    return Sharding(own_jobs, sum(len(set(each)) for each in split.values()), selected_by)


def _may_be_divided(job: Job) -> bool:
    settings = job.settings
    is_tied = settings.exclusive or settings.group or settings.has_shard_mask
    return settings.split and not (is_tied or settings.trust_exit_code)


def _selectors(project: Project, choice: Choice) -> Iterator[tuple[str, object]]:
    """Yields each input that selects among a lane's tests, under a name that the user knows."""
    scope, listing, invocation = choice.scope, choice.listing, project.sources.invocation
    yield "the paths", [project.relative(project.absolute(path)) for path in invocation.paths]
    yield "--marker", scope.marker(listing)
    yield "-k", scope.keyword(listing)
    yield "--device-mask", scope.settings.device_mask
    yield "--last-failed", invocation.last_failed
    if project.config.known:
        yield "the known failures", [invocation.known, project.config.known_in(scope.lane)]
    yield from listing.options.selectors
    own_plugins = [path for path in listing.plugins if not is_installed(path)]
    own_plugins = [path for path in own_plugins if path.startswith(project.root + os.sep)]
    for path in filter(None, [listing.options.ini_file, *listing.conftests, *own_plugins]):
        yield project.relative(path), digest_of_source(path)
    for path in (*listing.conftests, *own_plugins):
        for name in shards.variables_that_select(path):
            yield f"${name}", scope.settings.env.get(name, os.environ.get(name))

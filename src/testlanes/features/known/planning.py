"""Gives each file the patterns that may match its tests."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from testlanes.child.protocol import KnownTest, holds_here
from testlanes.config.known import KnownEntry
from testlanes.model.errors import UsageError
from testlanes.model.plan import Job
from testlanes.node_patterns import file_of_pattern, pieces_of
from testlanes.plan.choice import Choice
from testlanes.plan.project import Project

_STEP = "--known only"


def with_known(project: Project, choices: Sequence[Choice], jobs: list[Job]) -> list[Job]:
    mode = project.sources.invocation.known
    if mode == "ignore":
        return jobs
    if mode == "only" and not project.config.known:
        hint = f"Add some under [{project.config.heading('known')}], or leave the option out."
        raise UsageError("--known only: the config lists no known failure", hint)
    jobs = [replace(job, known=known) if known else job for job, known in assigned(project, jobs)]
    if mode == "apply":
        return jobs
    jobs = [replace(job, only_known=True) for job in jobs if _may_have_known_test(job)]
    kept = {(job.lane, job.path) for job in jobs}
    for choice in choices:
        others = [path for path in choice.files if (choice.scope.lane, path) not in kept]
        choice.drop(_STEP, _STEP, dict.fromkeys(others, "no entry lists a test of it").get)
    return jobs


def assigned(project: Project, jobs: Sequence[Job]) -> list[tuple[Job, tuple[KnownTest, ...]]]:
    indexes = {
        (lane, rootdir): _PatternIndex(project.config.known_in(lane), rootdir)
        for lane, rootdir in {(job.lane, job.suite.rootdir) for job in jobs}
    }
    return [
        (job, indexes[job.lane, job.suite.rootdir].of(job.file_id(project.root))) for job in jobs
    ]


def tests_of(entries: Iterable[KnownEntry]) -> list[KnownTest]:
    return [
        KnownTest(pattern, entry.expect, entry.reason, entry.excuses, entry.match, entry.when)
        for entry in entries
        for pattern in entry.tests
    ]


def _may_have_known_test(job: Job) -> bool:
    is_judged_elsewhere = job.settings.cluster or job.settings.wrapper
    return any(is_judged_elsewhere or holds_here(known.when) for known in job.known)


class _PatternIndex:
    def __init__(self, entries: Iterable[KnownEntry], rootdir: str) -> None:
        self._by_file: dict[str | None, list[KnownTest]] = defaultdict(list)
        for known in tests_of(entries):
            self._by_file[file_of_pattern(known.pattern)].append(known)
        # The patterns with a wildcard in their file's name, by the plain text that they start with.
        self._wildcards: dict[str, list[KnownTest]] = defaultdict(list)
        for known in self._by_file.pop(None, ()):
            self._wildcards[pieces_of(known.pattern)[0]].append(known)
        # Patterns that name no real file go to every file: a plugin may give its items any node id,
        # and so does pytest outside its rootdir.
        self._without_file = [
            known
            for file, patterns in self._by_file.items()
            if not os.path.isfile(os.path.join(rootdir, file or ""))
            for known in patterns
        ]

    def of(self, file_id: str) -> tuple[KnownTest, ...]:
        is_outside = file_id.startswith("../")
        starts = [it for it in self._wildcards if is_outside or f"{file_id}:".startswith(it)]
        wildcards = [known for start in starts for known in self._wildcards[start]]
        return *self._by_file.get(file_id, ()), *wildcards, *self._without_file

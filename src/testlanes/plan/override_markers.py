"""Finds the files to which an override with a `marker` applies."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from testlanes.model.errors import lookalike
from testlanes.model.plan import Job, Listing
from testlanes.model.wording import counted
from testlanes.plan.project import Project
from testlanes.selection.expression import parse
from testlanes.selection.prescan import Prescan, far_reaching_conftests
from testlanes.selection.source import code_only, read_source

# Collects files, and returns for each whether its `collect_only` selections take a test.
# The answer is None for a file that could not be collected.
Collect = Callable[[list[Job]], Sequence[Sequence[bool] | None]]


def with_marker_overrides(
    project: Project, listing: Listing, jobs: list[Job], collect: Collect, notes: list[str]
) -> list[Job]:
    """Returns the jobs of one listing, with the settings that their tests' markers give them.

    A marker that a file applies itself counts, and one that cannot reach the file does not. Only
    collection can tell for the rest, as when a hook or an imported decorator may apply it.
    """
    asked = {job.id: sorted(project.config.override_markers_for(job.path)) for job in jobs}
    names = {name for each in asked.values() for name in each}
    if not names:
        return jobs
    paths = {job.id: os.path.normpath(os.path.join(project.root, job.path)) for job in jobs}
    scan = Prescan(project.root, listing, names, paths.values())
    notes += _unknown_markers(names, listing, scan)
    conftests = far_reaching_conftests(listing, paths.values())
    conftests = [project.from_cwd(path) for path in conftests if scan.may_apply(path, names)]

    found: dict[int, list[str]] = {}
    probes = []
    for job in jobs:
        spelled = {it for it in scan.spelled_in(paths[job.id]) if _applies(paths[job.id], it)}
        found[job.id] = [name for name in asked[job.id] if name in spelled]
        others = [name for name in asked[job.id] if name not in spelled]
        if doubtful := [name for name in others if scan.may_match(parse(name), paths[job.id])]:
            # The file is collected with the overrides applied, since its imports may need them.
            marked = _with_markers(project, job, [*found[job.id], *doubtful])
            probes.append(_probe(marked, doubtful, conftests))

    if probes:
        notes.append(
            f"collected {counted(len(probes), 'file')} first, since a hook or an import may give "
            "their tests an override's marker. To spare that, narrow the override with `files`."
        )
        for probe, answers in zip(probes, collect(probes), strict=True):
            for index, (name, _) in enumerate(probe.collect_only or ()):
                # An override mostly gives more time or isolation, so in doubt it applies.
                if answers is None or answers[index]:
                    found[probe.id].append(name)
    return [_with_markers(project, job, found[job.id]) for job in jobs]


def _applies(path: str, marker: str) -> bool:
    """Returns whether the code has `mark.NAME`. The pre-scan accepts any attribute of that name."""
    return bool(re.search(rf"\bmark\.{marker}\b", code_only(read_source(path))))


def _with_markers(project: Project, job: Job, markers: list[str]) -> Job:
    settings = project.sources.settings(job.lane, job.path, markers)
    return replace(job, settings=settings, override_markers=tuple(markers))


def _probe(job: Job, markers: list[str], conftests: list[str]) -> Job:
    """Returns a job that collects all the file's tests, and looks for these markers."""
    return replace(
        job,
        marker="",
        keyword="",
        settings=replace(job.settings, device_mask="", pdb=False),
        suite=replace(job.suite, basetemp=""),
        other_conftests=tuple(conftests),
        collect_only=tuple((name, "") for name in markers),
    )


def _unknown_markers(names: set[str], listing: Listing, scan: Prescan) -> list[str]:
    notes = []
    for name in sorted(names):
        if name not in listing.markers and not scan.is_known(name):
            meant = lookalike(name, [*listing.markers, *scan.spelled_names()])
            hint = f"Did you mean {meant!r}?" if meant else "Correct or remove it."
            notes.append(f"an override's marker {name!r} is neither registered nor applied. {hint}")
    return notes

"""The order in which a plan's jobs start."""

import os
from collections.abc import Sequence
from dataclasses import replace

from testlanes.model.plan import Job
from testlanes.model.results import FileResult
from testlanes.selection.expression import names_in, parse
from testlanes.selection.source import read_source
from testlanes.store.history import History


def ordered(jobs: list[Job], history: History, saved: Sequence[FileResult]) -> tuple[Job, ...]:
    """Returns the jobs in the order in which they start.

    Files named by a node id come first, since an id that does not exist ends the run. Then come
    last failures, likely matches of `-k`, and the longest. Exclusive files wait for all others.
    """
    peaks = {(file.lane, file.path): file.memory_needed for file in saved}
    timed = [
        replace(
            job,
            expected_duration=history.duration(job.lane, job.path),
            expected_memory=history.peak_memory(job.lane, job.path)
            or peaks.get((job.lane, job.path), 0),
            is_urgent=bool(job.node_ids) or history.is_red(job.lane, job.path),
        )
        for job in jobs
    ]

    def rank(job: Job) -> tuple[bool, bool, bool, bool, float, int]:
        # A file with no history may be the longest.
        duration = float("inf") if job.expected_duration is None else job.expected_duration
        # Among files with no history, the largest is the likeliest to need splitting.
        size = os.path.getsize(job.target) if job.settings.split else 0
        is_green, is_exclusive = not history.is_red(job.lane, job.path), job.settings.exclusive
        return not job.node_ids, is_green, _lacks_keyword(job), is_exclusive, -duration, -size

    return tuple(sorted(timed, key=rank))


def _lacks_keyword(job: Job) -> bool:
    """Guesses whether `-k` selects no test of the file. The guess only decides the order."""
    if not job.keyword:
        return False
    expression, text = parse(job.keyword), (job.path + read_source(job.target)).lower()
    words = {name.name.lower() for name in names_in(expression)}
    return "not" not in job.keyword.split() and not any(word in text for word in words)

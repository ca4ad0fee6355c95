"""Sets up a process that a wrapper has started, perhaps as one of several ranks."""

import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from testlanes.child.protocol import (
    IDENTITY,
    JOURNAL,
    RANK_MESSAGES,
    RANK_PREFIX,
    TERMINATED,
    UNFINISHED,
    Rank,
    Request,
    TestTask,
    log_of_rank,
)
from testlanes.system import system

# The variables for a process's rank and the number of ranks: torchrun, Open MPI, MPICH and Slurm.
# A launcher that may start another comes after it, so that the innermost wins.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
# Holds the values that those variables had outside the wrapper, which say nothing of its ranks.
_OUTSIDE = "RUN_TESTS_OUTSIDE"


def outside_values(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        _OUTSIDE: json.dumps([[environment.get(it) for it in pair] for pair in _RANK_VARIABLES])
    }


def become_a_rank(request: Request) -> tuple[Request, Rank]:
    """Returns the request with the rank's own folder, log and parts."""
    given, size = _rank_and_size()
    # If the wrapper gives no number, or starts a rank again, the process takes the next free one.
    for number in itertools.chain([given], itertools.count(size)):
        folder = Path(request.folder, f"{RANK_PREFIX}{number}")
        try:
            folder.mkdir()
            break
        except FileExistsError:
            size = 1
    log = log_of_rank(request.log, number)
    for path in (folder / JOURNAL, folder / RANK_MESSAGES, Path(log)):
        path.touch()
    if not request.skip_shutdown and system.own.remove_at_exit(str(folder / UNFINISHED)):
        (folder / UNFINISHED).touch()
    if size > 1:
        # A launcher ends the others when one dies.
        system.dump_stacks_when_terminated(os.open(folder / TERMINATED, os.O_WRONLY | os.O_CREAT))
    (folder / "draft").write_text(json.dumps({"pid": os.getpid(), "size": size}))
    (folder / "draft").rename(folder / IDENTITY)
    own = replace(request, folder=str(folder), log=log, task=_own_task(request, number))
    if number:
        # Only rank 0 reports to the lead.
        node = replace(request.node, is_led=False) if request.node else None
        own = replace(own, part=f"{request.part}.rank{number}", node=node)
    return own, Rank(number, size, request.folder)


def _rank_and_size() -> tuple[int, int]:
    outside = json.loads(os.environ.get(_OUTSIDE, "[]"))
    for names, before in zip(_RANK_VARIABLES, outside, strict=False):
        values = [os.environ.get(name, "") for name in names]
        if values != before and all(map(str.isdecimal, values)):
            return int(values[0]), int(values[1])
    return 0, 1


def _own_task(request: Request, number: int) -> TestTask:
    task = request.task
    assert isinstance(task, TestTask)
    os.makedirs(task.basetemp, exist_ok=True)
    return replace(task, basetemp=os.path.join(task.basetemp, f"{RANK_PREFIX}{number}"))

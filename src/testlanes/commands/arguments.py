"""Works out which words of a command line are paths, with the help of pytest and earlier runs."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from testlanes.child.protocol import Node, ParseTask
from testlanes.config.sources import Sources
from testlanes.execute.host import Host
from testlanes.execute.launch.environment import Interpreter
from testlanes.execute.listing import ask_pytest
from testlanes.model.errors import SIGNAL_BASE, UsageError
from testlanes.model.invocation import Invocation
from testlanes.model.results import RunResult
from testlanes.plan.project import Project
from testlanes.store.runs import kept_runs
from testlanes.store.saved import read_results
from testlanes.system.paths import module_name

_RUNS_SEARCHED = 5


def resolve_arguments(sources: Sources, host: Host) -> Invocation:
    """Returns the invocation with every path in `paths`, written so that pytest finds it."""
    invocation = sources.invocation
    if invocation.possible_paths:
        invocation = _with_args_moved_to_paths(invocation, _paths_among_args(sources, host))
    return _with_pasted_ids_resolved(invocation, sources.cwd)


def hand_over_to_pytest(invocation: Invocation) -> int:
    """Runs plain pytest, for an option such as `--fixtures`, and returns its exit code."""
    given = {"-m": invocation.flags.get("marker"), "-k": invocation.flags.get("k")}
    selection = [word for flag, it in given.items() if it for word in (flag, str(it))]
    verbosity = ["-v" if invocation.verbosity > 0 else "-q"] * abs(invocation.verbosity)
    pytest = Interpreter.of_this_process().pytest_command()
    words = [*invocation.paths, *selection, *verbosity, *invocation.pytest_args]
    code = subprocess.call([*pytest, *words])
    return SIGNAL_BASE - code if code < 0 else code


def _paths_among_args(sources: Sources, host: Host) -> list[int]:
    """Returns the indexes of the doubtful arguments that pytest's parser takes for paths."""
    invocation, project = sources.invocation, Project(sources, sources.root or sources.cwd)
    settings = sources.settings(next(iter(sources.selected_lanes()[0]), None))
    # pytest needs paths to find the conftests that add options.
    paths = invocation.paths or tuple(map(project.from_cwd, settings.paths))
    task = ParseTask(typed=len(invocation.pytest_args))
    journal, _ = ask_pytest(host, paths, settings, task, Node(run_id=host.run_id))
    # Without an answer the words stay where they are, and the listing says what is wrong.
    found: list[int] = journal.answer["paths"] if journal.answer else []
    return [index for index in found if index in invocation.possible_paths]


def _with_args_moved_to_paths(invocation: Invocation, indexes: Sequence[int]) -> Invocation:
    paths = list(invocation.paths)
    for index in sorted(indexes, reverse=True):
        paths.insert(invocation.possible_paths[index], invocation.pytest_args[index])
    taken = set(indexes)
    others = [word for index, word in enumerate(invocation.pytest_args) if index not in taken]
    return replace(invocation, paths=tuple(paths), pytest_args=tuple(others), possible_paths={})


def _with_pasted_ids_resolved(invocation: Invocation, cwd: str) -> Invocation:
    """Finds the files of node ids that were pasted from a recent run, and do not exist from here.

    A printed node id starts from pytest's rootdir, or under --pyargs from a package.
    """
    # A word without "::" or ".py" is a module's name, or a mistake.
    ids = [word for word in invocation.paths if "::" in word or word.endswith(".py")]
    missing = {word for word in ids if not os.path.lexists(word.partition("::")[0])}
    if not missing:
        return invocation
    found: dict[str, str] = {}
    is_pyargs = False
    for run in _recent_results(cwd):
        for word in missing - found.keys():
            if file := _file_with(word, run):
                _, separator, name = word.partition("::")
                is_module = run.options is not None and "--pyargs" in run.options.pytest_args
                is_pyargs |= is_module
                found[word] = (module_name(file) if is_module else str(file)) + separator + name
        if len(found) == len(missing):
            break
    more = ("--pyargs",) if is_pyargs and "--pyargs" not in invocation.pytest_args else ()
    paths = tuple(found.get(word, word) for word in invocation.paths)
    return replace(invocation, paths=paths, pytest_args=(*more, *invocation.pytest_args))


def _recent_results(cwd: str) -> Iterator[RunResult]:
    with contextlib.suppress(UsageError):
        for run in kept_runs(Path(cwd))[::-1][:_RUNS_SEARCHED]:
            with contextlib.suppress(UsageError):
                yield read_results(str(run.results))


def _file_with(word: str, run: RunResult) -> Path | None:
    """Returns the run's file that has this path or node id, if there is exactly one."""
    starts = f"{word}::", f"{word}["
    paths = {
        file.path
        for file in run.files
        if file.path == word
        or any(test.nodeid == word or test.nodeid.startswith(starts) for test in file.tests)
    }
    files = [Path(os.path.normpath(os.path.join(run.root, path))) for path in paths]
    return files[0] if len(files) == 1 and files[0].exists() else None

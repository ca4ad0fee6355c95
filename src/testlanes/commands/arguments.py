"""Settles what a command line means, where only pytest or the kept results can tell."""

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
    """Returns the invocation with all its paths among `paths`, as pytest can find them."""
    invocation = sources.invocation
    if invocation.doubtful_args:
        invocation = _with_args_moved_to_paths(invocation, _paths_among_args(sources, host))
    return _with_pasted_ids_resolved(invocation, sources.cwd)


def hand_over_to_pytest(invocation: Invocation) -> int:
    """Runs plain pytest, for an option such as `--fixtures`, and returns its exit code."""
    given = {"-m": invocation.flags.get("marker"), "-k": invocation.flags.get("k")}
    selection = [word for flag, it in given.items() if it for word in (flag, str(it))]
    verbosity = ["-v"] * invocation.verbosity + ["-q"] * -invocation.verbosity
    pytest = Interpreter.of_this_process().pytest_command()
    words = [*invocation.paths, *selection, *verbosity, *invocation.pytest_args]
    code = subprocess.call([*pytest, *words])
    return SIGNAL_BASE - code if code < 0 else code


def _paths_among_args(sources: Sources, host: Host) -> list[int]:
    """Returns the indexes of those that pytest's parser takes for paths."""
    invocation, project = sources.invocation, Project(sources, sources.root or sources.cwd)
    settings = sources.settings(next(iter(sources.selected_lanes()[0]), None))
    # The conftests that add options are found by these.
    paths = invocation.paths or tuple(map(project.from_cwd, settings.paths))
    task = ParseTask(typed=len(invocation.pytest_args))
    journal, _ = ask_pytest(host, paths, settings, task, Node(run_id=host.run_id))
    # Without an answer the words stay where they are, and the listing says what is wrong.
    found: list[int] = journal.answer["paths"] if journal.answer else []
    return [index for index in found if index in invocation.doubtful_args]


def _with_args_moved_to_paths(invocation: Invocation, indexes: Sequence[int]) -> Invocation:
    paths = list(invocation.paths)
    for index in sorted(indexes, reverse=True):
        paths.insert(invocation.doubtful_args[index], invocation.pytest_args[index])
    taken = set(indexes)
    others = [word for index, word in enumerate(invocation.pytest_args) if index not in taken]
    return replace(invocation, paths=tuple(paths), pytest_args=tuple(others), doubtful_args={})


def _with_pasted_ids_resolved(invocation: Invocation, cwd: str) -> Invocation:
    """A node id counts from pytest's rootdir, or under --pyargs from a package, not from here."""
    # A word with neither is a module's name, or a mistake.
    ids = [word for word in invocation.paths if "::" in word or word.endswith(".py")]
    missing = [word for word in ids if not os.path.lexists(word.partition("::")[0])]
    found: dict[str, str] = {}
    is_pyargs = False
    for run in _recent_results(cwd) if missing else ():
        for word in set(missing) - found.keys():
            if file := _file_with(word, run):
                _, separator, name = word.partition("::")
                is_module = run.options is not None and "--pyargs" in run.options.pytest_args
                is_pyargs |= is_module
                found[word] = (module_name(file) if is_module else str(file)) + separator + name
        if len(found) == len(set(missing)):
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
    """Returns the one file of that run which this path or node id was printed for."""
    starts = f"{word}::", f"{word}["
    paths = {
        file.path
        for file in run.files
        if file.path == word
        or any(test.nodeid == word or test.nodeid.startswith(starts) for test in file.tests)
    }
    files = [Path(os.path.normpath(os.path.join(run.root, path))) for path in paths]
    return files[0] if len(files) == 1 and files[0].exists() else None

"""Asks pytest, in a supervised child, which files it would collect."""

import errno
import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from testlanes.child.protocol import (
    EVERY_CONFTEST,
    JOURNAL_UNWRITABLE,
    JUNIT_SET_BY_A_HOOK,
    MAX_FILES_FAILING_A_HOOK,
    OPTIONS_REFUSED,
    ListTask,
    Node,
    Task,
)
from testlanes.execute.facts.evidence import Evidence
from testlanes.execute.facts.journal import Journal
from testlanes.execute.facts.judging import judge
from testlanes.execute.facts.verdict import Ending, Terms
from testlanes.execute.host import Host
from testlanes.execute.launch.environment import Lease
from testlanes.execute.watch.watchdog import Watch
from testlanes.model.control import StopLevel, Stopped
from testlanes.model.errors import UnknownOptions, UsageError, bug
from testlanes.model.plan import FileKind, Listing, MarkerInUse, SuiteOptions
from testlanes.model.settings import Settings

_PYTEST_INTERNAL_ERROR, PYTEST_USAGE_ERROR = 3, 4
_EXITS_WITHIN = 10.0
_COLLECTOR_HOOK = re.compile(rb"pytest_collect_(file|directory)")


def list_files(task: ListTask, ask: Callable[[ListTask], tuple[Journal, Ending]]) -> Listing:
    """Lists the files, and again without any conftest or file that crashes or hangs the listing.

    The folder of such a conftest is listed by file name.
    """
    broken: dict[str, str] = {}
    fatal_files: list[str] = []
    was_exited = False
    while True:
        journal, ending = ask(replace(task, skipped_conftests=[*broken], skipped_files=fatal_files))
        broken |= journal.failed_conftests
        if journal.answer is not None:
            for junit in journal.observed[JUNIT_SET_BY_A_HOOK]:
                journal.answer["options"] |= junit
            listing = _listing(journal.answer, broken, task.skips_conftests)
            return replace(listing, was_exited=was_exited)
        if journal.collecting and len(fatal_files) < MAX_FILES_FAILING_A_HOOK:
            fatal_files.append(journal.collecting)
            continue
        for refusal in journal.observed[OPTIONS_REFUSED]:
            if refusal["unknown"]:
                raise UnknownOptions(refusal["unknown"], refusal["known"])
        is_usage_error = journal.exit_code == PYTEST_USAGE_ERROR
        if is_usage_error or EVERY_CONFTEST in broken:
            error = journal.collection_error
            complaint = error.detail if error else pytest_error_in(ending.log_tail)
            if "(at line 1, column 1)" in complaint:
                complaint += "\nIf the file starts with a byte order mark, save it without one."
            complaint = complaint or _failure(journal, ending)
            raise UsageError(
                f"pytest could not list the suite's files:\n{complaint}",
                "Check the paths, pytest's options, pytest-args, PYTEST_ADDOPTS and "
                "pytest's own config. `pytest --collect-only` tells whether plain pytest can.",
            )
        broken[journal.conftest_loading or EVERY_CONFTEST] = _failure(journal, ending)
        was_exited = _is_deliberate(journal, ending)


def _is_deliberate(journal: Journal, ending: Ending) -> bool:
    has_raised = journal.collection_error or journal.exit_code == _PYTEST_INTERNAL_ERROR
    return not (has_raised or ending.killed_for or ending.cause_of_death)


def ask_pytest(
    host: Host,
    paths: Sequence[str],
    settings: Settings,
    task: Task,
    node: Node,
    on_tick: Callable[[Evidence], None] = lambda evidence: None,
) -> tuple[Journal, Ending]:
    """Runs a pytest process that answers a question, and runs no test."""
    exit_timeout = min(settings.exit_timeout or _EXITS_WITHIN, _EXITS_WITHIN)
    # The exit is not judged, so Python's shutdown is skipped. No server is left for the run.
    settings = replace(settings, exit_timeout=exit_timeout, skip_shutdown=True, keep_alive=())
    with host.started("pytest", paths, Lease(settings), task, node) as started:
        evidence, limit = started.evidence, settings.startup_limit()
        watch = Watch(settings=settings, startup_limit=limit, on_tick=lambda: on_tick(evidence))
        ending = host.supervise(started, watch)
        if host.control.level > StopLevel.DRAIN:
            raise Stopped
        journal = evidence.journal
        if journal.answer is None:
            _require_disk_space(started.request.folder, ending)
        if journal.bug:
            raise bug(journal.bug, "a process that runs no test")
        return journal, ending


def _require_disk_space(folder: str, ending: Ending) -> None:
    """Raises for a full disk, a quota or a file size limit, which fail pytest in many ways."""
    temp_folder = str(Path(folder).parents[1])
    largest = max(path.stat().st_size for path in Path(folder).iterdir())
    try:
        Path(folder, "probe").write_bytes(bytes(largest + 2**12))
    except OSError as error:
        raise OSError(error.errno, error.strerror, temp_folder) from None
    if ending.returncode == JOURNAL_UNWRITABLE:
        raise OSError(errno.EIO, "pytest's process could not write its journal", temp_folder)


def pytest_error_in(log: str) -> str:
    """Returns pytest's error in a log. Of a traceback, that is the exception and its last frame."""
    lines = [it.removeprefix("INTERNALERROR> ") for it in log.splitlines()]
    frames = [at for at, line in enumerate(lines) if line.startswith('  File "')]
    if not frames:
        return log[max(log.find("ERROR: "), 0) :]
    exception = itertools.dropwhile(lambda line: line.startswith(" "), lines[frames[-1] :])
    return "\n".join([*itertools.takewhile(bool, exception), lines[frames[-1]]])


def _failure(journal: Journal, ending: Ending) -> str:
    if journal.collection_error:
        return journal.collection_error.message
    if journal.exit_code is not None:
        return ending.log_tail.rpartition("\n")[2].strip("!= ")
    fault = judge(journal, ending, Terms(runs_tests=False)).fault
    return fault.message if fault else ""


def _listing(answer: dict[str, Any], broken: dict[str, str], skips_conftests: bool) -> Listing:
    files: dict[str, FileKind] = answer["files"]
    options = msgspec.convert(answer["options"], SuiteOptions)
    if skips_conftests and answer["conftests"]:
        options = replace(options, lacks_conftests=True, unmatched_role_keys=())
    if not skips_conftests:
        for conftest in answer["skipped_conftests"]:
            folder = os.path.dirname(conftest) + os.sep
            # A skipped conftest may collect files that no name reveals. It is listed in their
            # place, and fails when it runs.
            if os.access(conftest, os.R_OK) and _COLLECTOR_HOOK.search(Path(conftest).read_bytes()):
                files[conftest] = "other"
            elif conftest in broken and not any(path.startswith(folder) for path in files):
                files[conftest] = "module"
    return Listing(
        files=files,
        options=options,
        markers=tuple(answer["markers"]),
        conftests=tuple(answer["conftests"]),
        initial_conftests=tuple(answer["initial_conftests"]),
        plugins=tuple(answer["plugins"]),
        unreadable=answer["unreadable"],
        flags=tuple(answer["flags"]),
        dropped_options=tuple(answer["dropped_options"]),
        own_marker=msgspec.convert(answer["marker_in_use"], MarkerInUse),
        broken={"" if path == EVERY_CONFTEST else path: why for path, why in broken.items()},
    )

"""`run-tests history`: what has failed in the kept runs, or in saved results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from testlanes.commands.report import expanded, results_at, start_of_search
from testlanes.config.file import load_config
from testlanes.features.known.history import history_of
from testlanes.model.checks import HistoryReport
from testlanes.model.errors import CommandError
from testlanes.model.invocation import Invocation
from testlanes.model.results import RunResult
from testlanes.store.runs import kept_runs, results_in


def history(invocation: Invocation, paths: Sequence[str]) -> HistoryReport:
    notes: list[str] = []

    def runs() -> Iterator[RunResult]:
        """Yields each run's results. An unreadable file is an error only if the user named it."""
        if paths:
            found = [(path, it) for path in expanded(paths) for it in results_in(path)]
        else:
            kept = kept_runs(start_of_search(invocation))
            ended = [run for run in kept if not run.is_live]
            found = [(Path(), it.results if it.results.exists() else it.path) for it in ended]
        for named, file in found:
            try:
                yield results_at(file)
            except CommandError as error:
                if file == named:
                    raise
                notes.append(f"left out: {error.message}")

    found = history_of(runs(), load_config(invocation.config, Path.cwd()), are_in_order=not paths)
    return replace(found, notes=tuple(notes))

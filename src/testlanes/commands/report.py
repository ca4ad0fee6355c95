"""`run-tests report`: show, merge or convert saved results."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from testlanes.config.file import FILE_NAME, load_config
from testlanes.config.sources import flag_settings
from testlanes.config.tables import Config
from testlanes.features.known.adoption import as_entries, still_red
from testlanes.features.resume.killed import results_of_killed
from testlanes.model.errors import ExitCode, UsageError
from testlanes.model.invocation import Invocation
from testlanes.model.results import RunResult
from testlanes.report.overviews import show_text
from testlanes.report.terminal import Terminal
from testlanes.store.comparison import compared
from testlanes.store.merge import Named, merge
from testlanes.store.publishing import Destinations, publish
from testlanes.store.runs import RunFolder, kept_runs, results_in
from testlanes.store.saved import read_results, shard_in


def report(
    invocation: Invocation, paths: Sequence[str], partial: bool, baseline: str, as_known: bool
) -> int:
    # The config is not read, so that a CI job which only merges needs no checkout.
    settings = flag_settings(invocation)
    earlier = _read([baseline], leaving_out=[]) if baseline else []
    if paths:
        # A folder may hold the baseline, or what an earlier merge has written there.
        named = _read(paths, leaving_out=[settings.json, *(name for name, _ in earlier)])
        _require_no_shard_lost(settings.json, [run for _, run in named])
        result = merge(named, partial)
    else:
        last = kept_runs(start_of_search(invocation))[-1]
        result = results_at(last.results if last.results.exists() else last.path)
    if earlier:
        result = compared(result, merge(earlier, partial=True), baseline)
    result = publish(result, Destinations.of(settings))
    if as_known:
        config = load_config(invocation.config, Path.cwd())
        _require_no_second_config(invocation, config)
        entries = as_entries(result, config)
        show_text(entries, list(still_red(result)), settings.color)
        return ExitCode.OK
    with Terminal(settings.color, invocation.verbosity) as terminal:
        terminal.show_failures(result.files)
        terminal.summarize(result)
    return result.exit_code


def _require_no_second_config(invocation: Invocation, config: Config) -> None:
    """Refuses `>> run-tests.toml` if that new file would conflict with the config, or hide it."""
    target = Path(FILE_NAME).resolve()
    is_output = target.is_file() and os.path.samestat(os.fstat(1), target.stat())
    if invocation.config or not is_output or target.stat().st_size:
        return
    in_use = load_config(None, target.parent.parent) if config.path == target else config
    if in_use.path:
        raise UsageError(
            f"the entries would go to a new {FILE_NAME}, but the settings are in {in_use.path}",
            f"Remove the empty {FILE_NAME}, and append to that file.",
        )


def results_at(path: Path) -> RunResult:
    """Reads a results file, or rebuilds the results from the folder of a run that was killed."""
    return results_of_killed(RunFolder(path)) if path.is_dir() else read_results(str(path))


def start_of_search(invocation: Invocation) -> Path:
    return Path(invocation.config).resolve().parent if invocation.config else Path.cwd()


def _read(paths: Sequence[str], leaving_out: Sequence[str]) -> list[Named]:
    """Reads the results in these files and folders. `leaving_out` applies only within folders."""
    unwanted = set(map(os.path.abspath, leaving_out))
    files = [
        str(file)
        for path in expanded(paths)
        for file in results_in(path)
        if file == path or os.path.abspath(file) not in unwanted
    ]
    return [(file, results_at(Path(file))) for file in files or paths]


def expanded(paths: Sequence[str]) -> list[Path]:
    """Returns the paths with globs expanded, which PowerShell and cmd leave to the program."""
    matches = [[] if os.path.lexists(path) else sorted(glob.glob(path)) for path in paths]
    return [Path(it) for path, found in zip(paths, matches, strict=True) for it in found or [path]]


def _require_no_shard_lost(output: str, runs: Sequence[RunResult]) -> None:
    """Refuses `report --json *.json`, which would write over the first shard's results."""
    if not output or not (held := shard_in(Path(output))):
        return
    plan, shard = held
    if plan in {run.plan for run in runs} and shard not in {run.shard for run in runs}:
        raise UsageError(
            f"will not write over {output}, which holds {shard} of the same run",
            "--json names the merged results: put a new name right after it.",
        )

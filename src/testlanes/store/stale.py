"""Removes an earlier run's reports when this one ends without its own, so that CI shows none.

The command line or the config may be what is wrong, so little here depends on either.
"""

import contextlib
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from testlanes import variables
from testlanes.config.file import load_config
from testlanes.model.errors import UsageError
from testlanes.store.files import load_state, save_state
from testlanes.store.publishing import is_report, remove_report
from testlanes.store.runs import STORE
from testlanes.store.saved import shard_in

_REPORT_FLAGS = ("--junit-xml", "--junitxml", "--json", "--html")
# This file has, for each choice of lanes, the reports that the config or addopts last named.
_RECORD = "reports.json"

Record = dict[str, dict[str, int]]


def remember(root: str, words: Sequence[str], reports: Iterable[Path]) -> None:
    """Records the reports that were written though the command line did not name them."""
    path = Path(root, STORE, _RECORD)
    configured = set(reports).difference(_paths_after(words, _REPORT_FLAGS))
    with contextlib.suppress(OSError):
        if configured or path.exists():
            stamps = {str(report): report.stat().st_mtime_ns for report in configured}
            save_state(path, _read(path) | {_record_key(words): stamps})


def discard(words: Sequence[str], *, is_run: bool) -> None:
    """Removes stale reports. `words` is the command line, after the command's name."""
    named = _paths_after(words, _REPORT_FLAGS)
    mentioned = [Path(os.path.abspath(os.path.expanduser(word))) for word in _split(words)]
    # A path that the command line also has elsewhere is an input, as of --durations-from.
    reports = {path for path in named if mentioned.count(path) == named.count(path)}
    if is_run:
        reports |= _remembered(words).difference(mentioned)
        reports -= _configured_inputs(words)
    for path in filter(is_report, reports):
        if is_run or not shard_in(path):
            remove_report(path)


def _remembered(words: Sequence[str]) -> set[Path]:
    configs = _paths_after(words, ["--config"])
    start = configs[-1].parent if configs else Path.cwd()
    records = [folder / STORE / _RECORD for folder in (start, *start.parents)]
    record = next((_read(path) for path in records if os.path.exists(path)), {})
    unchanged = set()
    for path, stamp in record.get(_record_key(words), {}).items():
        with contextlib.suppress(OSError):
            if os.stat(path).st_mtime_ns == stamp:
                unchanged.add(Path(path))
    return unchanged


def _configured_inputs(words: Sequence[str]) -> set[Path]:
    try:
        config = load_config(next(iter(_values_after(words, ["--config"])), None), Path.cwd())
    except UsageError:
        return set()
    layers = [config.top, *config.lanes.values()]
    return {Path(layer["durations-from"]) for layer in layers if layer.get("durations-from")}


def _record_key(words: Sequence[str]) -> str:
    lanes = _values_after(words, ["--lane"]) or [os.environ.get(variables.LANE, "")]
    return " ".join([*lanes, *_values_after(words, ["--config"])])


def _paths_after(words: Sequence[str], flags: Sequence[str]) -> list[Path]:
    return [Path(os.path.abspath(os.path.expanduser(it))) for it in _values_after(words, flags)]


def _values_after(words: Sequence[str], flags: Sequence[str]) -> list[str]:
    split = _split(words)
    return [value for flag, value in itertools.pairwise(split) if flag in flags and value]


def _split(words: Sequence[str]) -> list[str]:
    """Returns the words, with each `--flag=value` as two."""
    return [part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])]


def _read(path: Path) -> Record:
    return load_state(path, Record) or {}

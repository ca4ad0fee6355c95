"""Writes a result's report files."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from testlanes.model.errors import ExitCode, UsageError
from testlanes.model.exit_code import with_exit_code
from testlanes.model.plan import SuiteOptions
from testlanes.model.results import Problem, RunResult
from testlanes.model.settings import Settings
from testlanes.store.files import write_atomically
from testlanes.store.saved import json_chunks

Renderer = Callable[[RunResult], Iterable[str]]
_START_OF_A_REPORT = re.compile(rb'\{\s*"format"|(<\?xml[^>]*>\s*)?<testsuite|<!doctype html', re.I)


@dataclass(frozen=True)
class Destinations:
    # JSON comes last, so that it can record that another report could not be written.
    files: dict[Path, Renderer]
    keep: Path | None = None  # an input of the run, which `clear` must not remove

    @classmethod
    def of(cls, settings: Settings, suites: Sequence[SuiteOptions] = ()) -> "Destinations":
        wanted = [
            *((suite.junit_path, _junit) for suite in suites),
            (settings.junit_xml, _junit),
            (settings.html, _html),
            (settings.json, json_chunks),
        ]
        log_files = [suite.log_file for suite in suites]
        if path := next(filter(os.path.isdir, [*log_files, *(path for path, _ in wanted)]), ""):
            raise UsageError(f"cannot write a report to {path}, which is a folder", "Name a file.")
        for path, render in wanted:
            if path.endswith((".py", ".toml")):
                hint = "Put a report's name right after its flag, as in --json results.json."
                raise UsageError(f"will not write a report over the source file {path}", hint)
            if path and any(it == path and other is not render for it, other in wanted):
                raise UsageError(f"two kinds of report would go to {path}", "Give each its own.")
        keep = Path(settings.durations_from) if settings.durations_from else None
        return cls({Path(path): render for path, render in wanted if path}, keep)

    def including(self, results: Path) -> "Destinations":
        return replace(self, files=self.files | {results: json_chunks})

    def clear(self, *, is_sure_to_run: bool = True) -> None:
        """Removes earlier reports, which would pass for this run's own if it were killed."""
        for path in self.files.keys() - {self.keep}:
            if is_sure_to_run or is_report(path):
                remove_report(path)


def is_report(path: Path) -> bool:
    """Returns whether the file starts as a report does. A mistyped path may be a user's file."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(_START_OF_A_REPORT.match(file.read(200)))
    return False


def remove_report(path: Path) -> None:
    with contextlib.suppress(OSError):
        # As when a report is written, a link is followed, and a device is left alone.
        real = Path(os.path.realpath(path))
        if real.is_file() and not str(path).startswith(("/dev/", "/proc/")):
            real.unlink()


def publish(result: RunResult, destinations: Destinations) -> RunResult:
    """Returns the result, with a problem for each report that could not be written."""
    for path, render in destinations.files.items():
        try:
            write_atomically(path, render(result))
        except OSError as error:
            message = f"cannot write {path}: {error.strerror}. Check the path, and the free space."
            problem = Problem(exit_code=ExitCode.INTERNAL, message=message)
            result = with_exit_code(replace(result, problems=(*result.problems, problem)))
    return result


def _junit(result: RunResult) -> Iterable[str]:
    from testlanes.report.junit import junit_chunks

    return junit_chunks(result)


def _html(result: RunResult) -> Iterable[str]:
    from testlanes.report.html import render_html

    return [render_html(result, _read_log)]


def _read_log(path: str) -> str:
    # Saved results may come from anywhere, so only a run's own kind of file is read.
    if Path(path).suffix != ".log" or Path(path).parent.name != "logs":
        return ""
    try:
        return Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""

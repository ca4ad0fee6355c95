"""Prints each cause of failure in full once, and its other failures as a line each."""

import contextlib
import os

from rich.console import Console
from rich.text import Text

from testlanes.model.culprits import Causes, headline_of
from testlanes.model.results import CaseResult, Fault, FileResult
from testlanes.report.blocks import command_for_test, failure_block, file_name
from testlanes.report.console import STYLES, note
from testlanes.report.github import GitHub
from testlanes.report.text import one_line
from testlanes.system import paths

# Without -v: the causes printed in full, and the one-line failures of each cause and in all.
MOST_BLOCKS, _MOST_LINES_OF_A_CAUSE, _MOST_LINES = 50, 10, 500


class FailurePrinter:
    def __init__(self, console: Console, github: GitHub | None, shows_all: bool) -> None:
        self._console, self._github, self._shows_all = console, github, shows_all
        self._causes = Causes()
        self._lines_printed = 0
        self._has_noted_limit = False

    def show_test(self, test: CaseResult, command: str, log: str, shown: set[str]) -> None:
        """Prints a failed test unless its node id is in `shown`, and adds it there."""
        if test.nodeid not in shown:
            shown.add(test.nodeid)
            self._show(test.nodeid, test, command, log)

    def show_file(self, file: FileResult, shown: set[str]) -> None:
        """Prints a file's failed tests and fault, unless in `shown`, and its interruptions."""
        for test in file.tests:
            if test.outcome.is_failure:
                attempt = None if test.attempt is None else file.attempts[test.attempt]
                command, log = (attempt.command, attempt.log) if attempt else ("", "")
                command = command_for_test(test, command, attempt.shell if attempt else "sh")
                self.show_test(test, command, _relative_to_cwd(log), shown)
        if file.fault and file.fault.message not in shown:
            shown.add(file.fault.message)
            log = next((attempt.log for attempt in file.attempts if attempt.fault), "")
            command = file.attempts[-1].command if file.attempts else ""
            self._show(file_name(file), file.fault, command, _relative_to_cwd(log))
        for attempt, blamed in file.interruptions:
            name = blamed.nodeid if isinstance(blamed, CaseResult) else file_name(file)
            self._show(name, blamed, "", _relative_to_cwd(attempt.log))

    def _show(self, name: str, blamed: CaseResult | Fault, command: str, log: str) -> None:
        cause = self._causes.add(name, blamed)
        title = Text.assemble((f"--- {cause.word} ", STYLES[cause.word]), (one_line(name), "bold"))
        if self._shows_all or (cause.count == 1 and len(self._causes.all) <= MOST_BLOCKS):
            heading = title.plain.removeprefix("--- ")
            with self._github.group(heading) if self._github else contextlib.nullcontext():
                self._console.print(title + failure_block(blamed, command, log))
        elif cause.count <= 1 + _MOST_LINES_OF_A_CAUSE and self._lines_printed < _MOST_LINES:
            self._lines_printed += 1
            why = headline_of(blamed)
            if cause.first != name:
                why += f" (the same cause as {cause.first})"
            self._console.print(title + Text(f"\n    {one_line(why)}"))
        elif not self._has_noted_limit:
            self._has_noted_limit = True
            text = "some failures are only counted from here on: `run-tests report -v` has all"
            self._console.print(note(text))


def _relative_to_cwd(path: str) -> str:
    return path.removeprefix(paths.slashed(os.getcwd()) + "/")

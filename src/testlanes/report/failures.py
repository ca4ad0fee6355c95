"""Prints each cause of failure in full once, and its other failures as a line each."""

import contextlib

from rich.console import Console
from rich.text import Text

from testlanes.model.culprits import Causes, headline_of, word_of
from testlanes.model.results import CaseResult, Fault
from testlanes.report.blocks import failure_block, failure_title
from testlanes.report.console import note
from testlanes.report.github import GitHub
from testlanes.report.text import one_line

MOST_BLOCKS, _MOST_LINES_OF_A_CAUSE, _MOST_LINES = 50, 10, 500


class FailurePrinter:
    def __init__(self, console: Console, github: GitHub | None, shows_all: bool) -> None:
        self._console, self._github, self._shows_all = console, github, shows_all
        self._causes = Causes()
        self._lines_printed = 0
        self._has_held_back = False

    def show(self, name: str, blamed: CaseResult | Fault, command: str, log: str) -> None:
        cause = self._causes.add(name, blamed)
        title = failure_title(word_of(blamed), name)
        if self._shows_all or (cause.count == 1 and len(self._causes.all) <= MOST_BLOCKS):
            heading = title.plain.removeprefix("--- ")
            with self._github.group(heading) if self._github else contextlib.nullcontext():
                self._console.print(title + failure_block(blamed, command, log))
        elif cause.count <= 1 + _MOST_LINES_OF_A_CAUSE and self._lines_printed < _MOST_LINES:
            self._lines_printed += 1
            why = headline_of(blamed)
            why += f" (the same cause as {cause.first})" if cause.first != name else ""
            self._console.print(title + Text(f"\n    {one_line(why)}"))
        elif not self._has_held_back:
            self._has_held_back = True
            self._console.print(
                note("some failures are only counted from here on: `run-tests report -v` has all")
            )

"""In a run without a lead, a process reports what its plugins print at its end."""

import os
import sys
from collections.abc import Callable, Generator

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import KEPT_BYTES, Request, Step, TestTask, clip
from testlanes.features.lead import PLUGIN_SUMMARY

__tracebackhide__ = True


class OwnSummary:
    def __init__(
        self, task: TestTask, request: Request, journal: JournalWriter, config: pytest.Config
    ) -> None:
        self._log, self._journal = request.log, journal
        # The user has already seen the output of a process that is streamed, or has the terminal.
        self._keeps_summary = not (task.stream or request.on_terminal)
        # Positions in the log, where what plugins print begins and ends in turn.
        self._marks: list[int] = []
        config.add_cleanup(self._report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._keeps_summary and session.config.pluginmanager.has_plugin("terminalreporter"):
            self._mark()
            internals.replace_own_summaries(session.config, self._excluding_output)
        return (yield)

    def _excluding_output(self, function: Callable[..., None]) -> Callable[..., None]:
        def between_marks(*arguments: object) -> None:
            self._mark()
            function(*arguments)
            self._mark()

        return between_marks

    def _mark(self) -> None:
        if not sys.stdout.closed:
            sys.stdout.flush()
        self._marks.append(os.path.getsize(self._log))

    def _report(self) -> None:
        printed = b""
        if self._marks:
            self._mark()
            with open(self._log, "rb") as log:
                for start, end in zip(self._marks[::2], self._marks[1::2], strict=False):
                    log.seek(start)
                    printed += log.read(min(end - start, KEPT_BYTES))
        # pytest says in a line of "!" why it stopped early, which the runner says too.
        lines = [it for it in printed.decode(errors="replace").splitlines() if it[:4] != "!!!!"]
        summary = clip("\n".join(lines).strip("\n"))
        self._journal.write(Step.OBSERVED, topic=PLUGIN_SUMMARY, fact=summary)

"""Asks pytest's own parser what a command line means."""

from collections.abc import Generator, Sequence

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import ParseTask, Step

__tracebackhide__ = True


class _Argument(str):
    """An argument that knows its place, since a path and a value may be the same text."""

    index_in_line: int


class PathFinder:
    """Answers a `ParseTask`, and loads the conftests only if an option is unknown without them."""

    def __init__(
        self, task: ParseTask, args: Sequence[str], journal: JournalWriter, config: pytest.Config
    ) -> None:
        self._journal = journal
        self._arguments = list(map(_Argument, args))
        for index, word in enumerate(self._arguments, task.typed - len(args)):
            word.index_in_line = index
        self._answer_if_all_is_known(config)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._answer_if_all_is_known(config)
        self._journal.exit(pytest.ExitCode.USAGE_ERROR)
        return (yield)

    def _answer_if_all_is_known(self, config: pytest.Config) -> None:
        paths, unknown = internals.paths_and_unknown_options(config, self._arguments)
        if not unknown:
            indexes = [word.index_in_line for word in paths if isinstance(word, _Argument)]
            self._journal.write(Step.ANSWERED, paths=indexes)
            self._journal.exit(0)

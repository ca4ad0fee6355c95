"""Lets a listing go on past a file that a plugin's hook imports, and that fails or crashes."""

from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import MAX_FILES_FAILING_A_HOOK, ListTask, Step

__tracebackhide__ = True

FILE_HOOKS = ("pytest_collect_file", "pytest_pycollect_makemodule")


class _Unexamined(pytest.File):
    """A file for which a hook has failed. The file's own process meets that failure again."""

    def collect(self) -> list[pytest.Item]:
        return []


class _EndedAnEarlierListing(Exception):
    pass


class FileGuard:
    def __init__(self, task: ListTask, journal: JournalWriter) -> None:
        self._skipped, self._journal = set(map(Path, task.skipped_files)), journal
        self._failures = 0

    # pytest calls the hooks of one plugin in the reverse order of their names.
    @pytest.hookimpl(specname="pytest_collect_file", wrapper=True, tryfirst=True)
    def pytest_outer_collect_file(
        self, file_path: Path, parent: pytest.Collector
    ) -> Generator[None, Sequence[pytest.Collector], Sequence[pytest.Collector]]:
        if internals.is_only_implemented_by_pytest(parent.config, *FILE_HOOKS):
            return (yield)
        self._journal.write(Step.COLLECTING, path=str(file_path))
        try:
            collectors = yield
        except KeyboardInterrupt:
            raise
        except BaseException:
            self._failures += 1
            if self._failures > MAX_FILES_FAILING_A_HOOK:
                self._journal.write(Step.COLLECTING, path="")
                raise
            collectors = [_Unexamined.from_parent(parent, path=file_path)]
        self._journal.write(Step.COLLECTING, path="")
        return collectors

    @pytest.hookimpl(specname="pytest_collect_file", wrapper=True, tryfirst=True)
    def pytest_inner_collect_file(self, file_path: Path) -> Generator[None, object, object]:
        # Only by raising can a wrapper keep the hooks inside it from being called.
        if file_path in self._skipped:
            raise _EndedAnEarlierListing
        return (yield)

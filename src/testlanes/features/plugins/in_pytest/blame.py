"""Observes which plugin's hook has failed a session, so that the run can give a hint."""

import contextlib
import functools
from collections.abc import Generator, Iterator

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Step
from testlanes.child.recording.session_status import journal_exception
from testlanes.features.plugins import HOOK_FAILED
from testlanes.features.plugins.in_pytest.inventory import END_HOOKS, plugins_of

__tracebackhide__ = True

# Under plain pytest, these hooks see all the tests of the suite at once.
_SEE_THE_WHOLE_SUITE = ("pytest_collection_modifyitems", "pytest_collection_finish", *END_HOOKS)


class HookBlame:
    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal
        self._watched: set[internals.Hook] = set()
        self._has_blamed = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session
    ) -> Generator[None, object, object]:
        self._watch_new_hooks(session)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        self._watch_new_hooks(session)
        return (yield)

    def _watch_new_hooks(self, session: pytest.Session) -> None:
        for plugin in (it for it in plugins_of(session.config) if not it.row):
            for name in _SEE_THE_WHOLE_SUITE:
                for hook in set(plugin.hooks_named(name)) - self._watched:
                    self._watched.add(hook)
                    watch = functools.partial(self._watching, session, plugin.name, name)
                    internals.run_within(hook, watch)

    @contextlib.contextmanager
    def _watching(self, session: pytest.Session, plugin: str, hook: str) -> Iterator[None]:
        status_before = session.exitstatus
        try:
            yield
        except BaseException as error:
            # A hook wrapper returns by StopIteration.
            if not isinstance(error, StopIteration | KeyboardInterrupt | session.Failed):
                self._blame(plugin, hook)
                if hook in END_HOOKS:
                    # pytest cleans up before it lets the exception out, and may hang or die there.
                    journal_exception(error, self._journal)
            raise
        finally:
            if session.exitstatus not in (status_before, pytest.ExitCode.OK):
                self._blame(plugin, hook)

    def _blame(self, plugin: str, hook: str) -> None:
        # Only the first is blamed, since an exception goes on through other plugins' wrappers.
        if not self._has_blamed:
            self._has_blamed = True
            self._journal.write(Step.OBSERVED, topic=HOOK_FAILED, fact=[plugin, hook])

"""Finds the `-m` expression that pytest really selects by, since any hook may change it."""

import argparse
import contextlib
import inspect
import itertools
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import MARKER_IN_USE, Step, TestTask

__tracebackhide__ = True

_FRAMES_NOTED = 4
_PER_TEST_HOOKS = (
    *("pytest_itemcollected", "pytest_generate_tests"),
    *("pytest_pycollect_makeitem", "pytest_collectreport"),
)
# The source of hooks that run in the listing too, so that their effect is already known.
_EARLY_HOOK = re.compile(
    r"^def pytest_(configure|sessionstart|cmdline_main|collection)\(.*\n([ \t)].*\n?|\n)*",
    re.MULTILINE,
)
_ASSIGNMENT = re.compile(r"""\.markexpr\s*\+?=(?!=)|setattr\(.*["']markexpr""")


class MarkerProbe:
    """Watches `markexpr` in a listing, which collects no test. `marker` replaces the suite's."""

    def __init__(self, config: pytest.Config, marker: str | None) -> None:
        self._config, self._was_set = config, False
        # The modules that have read `markexpr`, and their callers.
        self._readers: set[object] = set()
        options = vars(config.option)
        options["markexpr"] = options["markexpr"] if marker is None else marker
        self._in_use: str = options["markexpr"]

        def read(_: object) -> Any:
            callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), _FRAMES_NOTED)
            modules = [frame.f_globals.get("__name__", "") for frame, _ in callers]
            self._readers.update(map(sys.modules.get, modules))
            return options["markexpr"]

        def write(_: object, value: str) -> None:
            self._was_set, options["markexpr"] = True, value

        watched = {"markexpr": property(read, write), "__reduce__": _as_plain_namespace}
        config.option.__class__ = type("Namespace", (argparse.Namespace,), watched)

    def answer(self, session: pytest.Session) -> dict[str, object]:
        """Returns the expression, and who may change it. Call in place of selecting the items."""
        config, given = self._config, self._in_use
        self._note_expression()
        before = self._in_use
        # Selection hooks may take long, as when they look for a GPU, so only likely ones are tried.
        # Each test process journals the expression that it used, so a miss makes the run red.
        hooks = internals.hooks_of_others(config, "pytest_collection_modifyitems")
        if likely := [hook.plugin for hook in hooks if _ASSIGNMENT.search(_source(hook.function))]:
            internals.before_selection_by_marker(config, self._note_expression)
            # Written for real items, a hook may fail on none.
            with contextlib.suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
                internals.modify_no_items(session, likely)
        unseen = list(_PER_TEST_HOOKS)
        if before == self._in_use:
            unseen.append("pytest_collection_modifyitems")
        setters = [name for name in unseen if _may_set_marker(config, name)]
        may_be_set = self._was_set or given != self._in_use or bool(likely or setters)
        may_be_set = may_be_set or any(_ASSIGNMENT.search(_source(it)) for it in [*self._readers])
        plugins = config.pluginmanager.get_plugins() if may_be_set else ()
        return {
            "expression": self._in_use,
            "may_be_set": may_be_set,
            "may_change_in": next(iter(setters), ""),
            "files": sorted({inspect.getfile(it) for it in plugins if "markexpr" in _source(it)}),
        }

    def _note_expression(self) -> None:
        self._in_use = vars(self._config.option)["markexpr"] or ""


class MarkerRecorder:
    """Journals the expression by which pytest selects in a test process."""

    def __init__(self, task: TestTask, journal: JournalWriter) -> None:
        self._task, self._journal = task, journal

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        internals.before_selection_by_marker(session.config, lambda: self._record(session.config))

    def _record(self, config: pytest.Config) -> None:
        if self._task.collect_only:
            # This process is to judge every test by the task's own expressions.
            config.option.markexpr = ""
        self._journal.write(Step.OBSERVED, topic=MARKER_IN_USE, fact=config.option.markexpr or "")


def _source(code: Any) -> str:
    """Returns the source of a module, or of a function's module. Empty for pytest's and ours."""
    name = getattr(code, "__name__" if inspect.ismodule(code) else "__module__", "")
    if str(name).partition(".")[0] not in ("_pytest", "testlanes"):
        with contextlib.suppress(OSError, TypeError):
            return Path(inspect.getfile(code)).read_text(errors="replace")
    return ""


def _may_set_marker(config: pytest.Config, name: str) -> bool:
    """Returns whether this hook may set `markexpr` by the tests it gets, which a listing lacks."""
    hooks = internals.hooks_of_others(config, name)
    sources = (_source(hook.function) for hook in hooks if set(hook.argnames) - {"config"})
    return any("markexpr" in it and _ASSIGNMENT.search(_EARLY_HOOK.sub("", it)) for it in sources)


def _as_plain_namespace(options: argparse.Namespace) -> tuple[object, ...]:
    """Lets a plugin copy or pickle the watched options."""
    return argparse.Namespace, (), vars(options)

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
    *("pytest_itemcollected", "pytest_generate_tests", "pytest_pycollect_makeitem"),
    "pytest_collectreport",
)
# What these do, the listing has seen.
_EARLY_HOOK = re.compile(
    r"^def pytest_(configure|sessionstart|cmdline_main|collection)\(.*\n([ \t)].*\n?|\n)*",
    re.MULTILINE,
)
_ASSIGNMENT = re.compile(r"""\.markexpr\s*\+?=(?!=)|setattr\(.*["']markexpr""")


class MarkerProbe:
    """For a listing, which collects no test. It may be given a `marker` to start from."""

    def __init__(self, config: pytest.Config, marker: str | None) -> None:
        self._config, self._was_set = config, False
        # The modules that have read it, and their callers.
        self._readers: set[object] = set()
        options = vars(config.option)
        options["markexpr"] = options["markexpr"] if marker is None else marker
        self._in_use: str = options["markexpr"]

        def read(_: object) -> Any:
            callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), _FRAMES_NOTED)
            self._readers.update(
                sys.modules.get(it.f_globals.get("__name__", "")) for it, _ in callers
            )
            return options["markexpr"]

        def write(_: object, value: str) -> None:
            self._was_set, options["markexpr"] = True, value

        watched = {"markexpr": property(read, write), "__reduce__": _as_plain_namespace}
        config.option.__class__ = type("Namespace", (argparse.Namespace,), watched)

    def answer(self, session: pytest.Session) -> dict[str, object]:
        """Where `pytest_collection_modifyitems` would begin."""
        config, given = self._config, self._in_use
        self._note_expression()
        before = self._in_use
        # These hooks may take long, as when they look for a GPU, so only likely ones are tried.
        # Each test process tells what it has really used, so a miss makes the run red.
        hooks = internals.selection_hooks(config)
        if likely := [hook.plugin for hook in hooks if _ASSIGNMENT.search(_source(hook.function))]:
            internals.before_selection_by_marker(config, self._note_expression)
            # Written for real items, a hook may fail on none.
            with contextlib.suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
                internals.modify_no_items(session, likely)
        waiting = [*_PER_TEST_HOOKS, *["pytest_collection_modifyitems"] * (before == self._in_use)]
        setters = [
            name
            for name in waiting
            if any(map(_may_set_marker, internals.hooks_of_others(config, name)))
        ]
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
    """For a test process."""

    def __init__(self, task: TestTask, journal: JournalWriter) -> None:
        self._task, self._journal = task, journal

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        internals.before_selection_by_marker(session.config, lambda: self._record(session.config))

    def _record(self, config: pytest.Config) -> None:
        if self._task.collect_only:
            # It is to judge every test by expressions of its own.
            config.option.markexpr = ""
        self._journal.write(Step.OBSERVED, topic=MARKER_IN_USE, fact=config.option.markexpr or "")


def _source(code: Any) -> str:
    """That of a module, or of a function's module. Of pytest's and ours, nothing."""
    name = getattr(code, "__name__" if inspect.ismodule(code) else "__module__", "")
    if str(name).partition(".")[0] not in ("_pytest", "testlanes"):
        with contextlib.suppress(OSError, TypeError):
            return Path(inspect.getfile(code)).read_text(errors="replace")
    return ""


def _may_set_marker(hook: internals.Hook) -> bool:
    """By what real tests it is given, which may be those of a file that the pre-scan would drop."""
    source = _source(hook.function) if set(hook.argnames) - {"config"} else ""
    return "markexpr" in source and bool(_ASSIGNMENT.search(_EARLY_HOOK.sub("", source)))


def _as_plain_namespace(options: argparse.Namespace) -> tuple[object, ...]:
    """A plugin may copy or pickle the options."""
    return argparse.Namespace, (), vars(options)

"""Has the runner look at a test that times out, and tells it of a test's children."""

import contextlib
import gc
import os
import subprocess
import sys
import types
from collections.abc import Generator, Iterable
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.modules import AfterImport
from testlanes.child.protocol import Request, Step
from testlanes.child.questions import ask
from testlanes.child.selector import KEY
from testlanes.child.watching import watch_audit_events
from testlanes.features.stacks import ALARM_SUFFIX, CHILD_DIED, LIVE
from testlanes.features.stacks.trap import new_pipe
from testlanes.system import system

__tracebackhide__ = True

# Each is the base of all of multiprocessing's ways to start a process on its systems.
_POPEN_MODULES = ("multiprocessing.popen_fork", "multiprocessing.popen_spawn_win32")
_PROCESS_MODULE = "multiprocessing.process"
_DEPTH_SEARCHED, _OBJECTS_SEARCHED = 8, 200_000
_NOT_SEARCHED = (types.ModuleType, type, types.FunctionType, types.FrameType, pytest.Config)


class Hangs:
    """pytest-timeout waits while the runner takes the stacks, and runs `on-hang`."""

    def __init__(self, request: Request, journal: JournalWriter, children: "Children") -> None:
        self._live, self._journal = os.path.join(request.folder, LIVE), journal
        self._children = children
        self._has_timed_out = False
        self._alarms_pipe = new_pipe(self._live, request.runner_pid, ALARM_SUFFIX)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        internals.on_timeout(session.config, self._timed_out)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self) -> Generator[None, object, object]:
        """Its signal may end a native call, which is over by the time that Python hears of it."""
        result = yield
        if self._alarms_pipe is not None:
            system.own.report_alarms_to(self._alarms_pipe)
        return result

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if self._alarms_pipe is not None:
            system.own.report_alarms_to(None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._has_timed_out = False
        result = yield
        # Python would wait for them at its exit, and the next test may want their device.
        if self._has_timed_out and (pids := self._children.of_this_test()):
            ask(self._live, pids)
        return result

    def _timed_out(self, item: pytest.Item, seconds: float) -> None:
        if not self._journal.in_forked_copy:
            self._has_timed_out = True
            ask(self._live, item.stash.get(KEY, item.nodeid))


class Children:
    """Who has started each child, and which of them a signal has killed."""

    def __init__(self, request: Request, journal: JournalWriter) -> None:
        self._request, self._journal = request, journal
        self._key = ""
        # Those that subprocess or multiprocessing has started in this test, by their names.
        self._started: dict[int, str] = {}
        # Those that were there before it, or that a wider fixture has started.
        self._of_others: set[int] = set()
        self._signalled: set[tuple[int, int]] = set()
        self._wider_values: dict[object, object] = {}
        watch_audit_events({"os.kill": lambda *sent: self._signalled.add(sent)})
        self._follow(subprocess.Popen)
        waiting = {*_POPEN_MODULES, _PROCESS_MODULE}
        for name in waiting.intersection(sys.modules):
            self._on_import(name)
        sys.meta_path.insert(0, AfterImport(waiting.difference(sys.modules), self._on_import))

    def of_this_test(self) -> list[int]:
        """A wider fixture's pool may have started its workers only when this test used it."""
        new = {*self._started, *self._direct()} - self._of_others - _helpers_of_multiprocessing()
        return sorted(new - _pids_held_by(self._wider_values.values())) if new else []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._key = item.stash.get(KEY, item.nodeid)
        self._started, self._signalled, self._of_others = {}, set(), self._direct()
        try:
            return (yield)
        finally:
            self._key = ""

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        before = {*self._started, *self._direct()}
        try:
            self._wider_values[fixturedef] = value = yield
            return value
        finally:
            self._of_others |= {*self._started, *self._direct()} - before

    def pytest_fixture_post_finalizer(self, fixturedef: object) -> None:
        self._wider_values.pop(fixturedef, None)

    def _direct(self) -> set[int]:
        # A test may have put anything in the place of the file system.
        with contextlib.suppress(Exception):
            return set(system.own.children() if system.own.has_children() else ())
        return set()

    def _on_import(self, name: str) -> None:
        if name in _POPEN_MODULES:
            self._follow(sys.modules[name].Popen)
        elif self._request.runner_pid:
            # A process pickles this table into each one that it starts.
            settings = sys.modules[name].current_process()._config
            settings["run-tests"] = _SetsATrap(self._request.folder, self._request.runner_pid)

    def _follow(self, kind: Any) -> None:
        """Neither module has an event for a child's start or end. Both set these attributes."""
        kind.pid = _OnSet("pid", self._on_start)
        kind.returncode = _OnSet("returncode", self._on_end)

    def _on_start(self, fields: dict[str, Any]) -> None:
        self._started[fields["pid"]] = _name_of(fields)

    def _on_end(self, fields: dict[str, Any]) -> None:
        pid, code = fields.get("pid"), fields["returncode"]
        if code < 0 and self._key and (pid, -code) not in self._signalled:
            fact = [pid, _name_of(fields), -code]
            self._journal.write(Step.NOTED, key=self._key, topic=CHILD_DIED, fact=fact)


class _OnSet:
    """With no `__get__`, an object's attribute is read as it would be without this."""

    def __init__(self, name: str, notify: Any) -> None:
        self._name, self._notify = name, notify

    def __set__(self, owner: object, value: object) -> None:
        vars(owner)[self._name] = value
        if type(value) is int and value:
            self._notify(vars(owner))

    def __delete__(self, owner: object) -> None:
        del vars(owner)[self._name]


class _SetsATrap:
    """When it is unpickled. The child may be another Python, which lacks run-tests."""

    _CODE = (
        "import contextlib\n"
        "with contextlib.suppress(Exception):\n"
        "    from testlanes.features.stacks.trap import set_trap_in_a_child\n"
        "    set_trap_in_a_child({!a}, {})\n"
    )

    def __init__(self, folder: str, runner: int) -> None:
        self._code = self._CODE.format(folder, runner)

    def __reduce__(self) -> tuple[object, ...]:
        return exec, (self._code, {})


def _name_of(fields: dict[str, Any]) -> str:
    words = fields.get("args", "a worker of multiprocessing")
    return " ".join(map(str, words)) if isinstance(words, list | tuple) else str(words)


def _helpers_of_multiprocessing() -> set[int]:
    """They start with the first process that needs them, and serve all the later ones."""
    tracker = getattr(
        sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None
    )
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return {getattr(tracker, "_pid", 0), getattr(server, "_forkserver_pid", 0)}


def _pids_held_by(values: Iterable[object]) -> set[int]:
    """Those of the process objects that these refer to, directly or not."""
    pids, level = set(), list(values)
    seen: set[int] = set()
    for _ in range(_DEPTH_SEARCHED):
        # Not `isinstance`, which wakes a lazy object.
        level = [
            it for it in level if id(it) not in seen and not issubclass(type(it), _NOT_SEARCHED)
        ]
        seen.update(map(id, level))
        for value in level:
            if isinstance(getattr(type(value), "pid", None), _OnSet):
                pids.add(vars(value).get("pid", 0))
        level = gc.get_referents(*level[:_OBJECTS_SEARCHED])
    return pids

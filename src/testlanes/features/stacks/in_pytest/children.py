"""Tells the runner of a test's children: who has started each, and which a signal has killed.

This plugin only listens to audit events. No class of `subprocess` or `multiprocessing` is changed,
no child is waited for, and no object lives longer than it would.
"""

import contextlib
import gc
import os
import sys
import types
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import KEPT_CHARACTERS, Request, Step
from testlanes.child.recording.watching import watch_audit_events
from testlanes.child.selecting.selector import KEY
from testlanes.features.stacks import CHILD_DIED, CHILD_DUMPED, CHILD_DUMPS
from testlanes.system import system

__tracebackhide__ = True

# The modules in which a `Popen` starts a child. The object then has its `pid` and `returncode`.
_STARTERS = ("subprocess", "multiprocessing.popen_fork")
_FRAMES_SEARCHED = 8
_DEPTH_SEARCHED, _OBJECTS_SEARCHED = 8, 200_000
_NOT_SEARCHED = (types.ModuleType, type, types.FunctionType, types.FrameType, pytest.Config)
# Bound now, because tests replace them.
_listdir, _stat, _remove = os.listdir, os.stat, os.remove
_open, _read, _close = os.open, os.read, os.close


class _Child:
    """Follows a `Popen` without keeping it alive. `on_release` gets its attributes as it goes."""

    def __init__(self, popen: object, on_release: Callable[["_Child"], None]) -> None:
        self.popen = weakref.ref(popen, lambda _: on_release(self))
        self.attributes: dict[str, Any] | None = vars(popen)

    @property
    def fields(self) -> dict[str, Any]:
        popen = self.popen()
        if popen is None:
            return self.attributes or {}
        return self.attributes or vars(popen)


class Children:
    def __init__(self, request: Request, journal: JournalWriter) -> None:
        self._request, self._journal = request, journal
        self._dumps = os.path.join(request.folder, CHILD_DUMPS)
        self._key = ""
        self._followed: set[_Child] = set()
        # The pids of the children that this test has started, and whose `Popen` is gone.
        self._released: set[int] = set()
        # The children that were there before this test, or that a wider fixture has started.
        self._foreign_pids: set[int] = set()
        self._signalled: set[tuple[int, int]] = set()
        self._wider_values: dict[object, object] = {}
        self._may_have_dumps = False
        self._has_found_multiprocessing = False
        self._find_multiprocessing()
        watch_audit_events(
            {
                "subprocess.Popen": self._on_start,
                "os.fork": self._on_fork,
                "os.forkpty": self._on_fork,
                "os.kill": lambda *sent: self._signalled.add(sent),
                "import": self._find_multiprocessing,
            }
        )

    def of_this_test(self) -> list[int]:
        """Returns the pids of the children that belong to the running test alone."""
        new = self._pids() - self._foreign_pids - _helpers_of_multiprocessing()
        # A wider fixture's pool may have started its workers only when this test used it.
        return sorted(new - self._pids_held_by(self._wider_values.values())) if new else []

    def note_deaths(self, has_failed: bool = True) -> None:
        for child in self._followed.copy():
            fields = child.fields
            code = fields.get("returncode")
            if code is None and has_failed and type(fields.get("pid")) is int:
                code = system.own.returncode_of_zombie(fields["pid"])
            if code is not None:
                self._followed.discard(child)
                self._note_end(fields, code)
        if self._may_have_dumps:
            self._note_dumps()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._released, self._signalled = set(), set()
        self._key, self._foreign_pids = item.stash.get(KEY, item.nodeid), self._pids()
        try:
            return (yield)
        finally:
            self._key = ""
            # A `Popen` whose attributes refer back to it could otherwise never be collected.
            for child in self._followed.copy():
                child.attributes = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._journal.in_forked_copy and (report.failed or report.when == "teardown"):
            self.note_deaths(report.failed)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        before = self._pids()
        try:
            self._wider_values[fixturedef] = value = yield
            return value
        finally:
            self._foreign_pids |= self._pids() - before

    def pytest_fixture_post_finalizer(self, fixturedef: object) -> None:
        self._wider_values.pop(fixturedef, None)

    def _pids(self) -> set[int]:
        """Returns the pids of all children, also those that a fork server has started for us."""
        pids = {child.fields.get("pid") for child in self._followed.copy()}
        # A test may have put anything in the place of the file system.
        with contextlib.suppress(Exception):
            pids.update(system.own.children() if system.own.has_children() else ())
        return {pid for pid in pids if type(pid) is int} | self._released

    def _on_start(self, *_: object) -> None:
        frame: types.FrameType | None = sys._getframe()
        for _depth in range(_FRAMES_SEARCHED):
            if frame is None:
                return
            if frame.f_globals.get("__name__") in _STARTERS:
                self._follow(frame.f_locals.get("self"))
                return
            frame = frame.f_back

    def _on_fork(self) -> None:
        self._may_have_dumps = True
        self._on_start()

    def _on_pickling_a_worker(self) -> None:
        self._may_have_dumps = True
        self._follow(sys.modules["multiprocessing.context"].get_spawning_popen())

    def _follow(self, popen: object) -> None:
        # A test's mock may allow no weak reference.
        with contextlib.suppress(TypeError):
            self._followed.add(_Child(popen, self._on_release))

    def _on_release(self, child: _Child) -> None:
        fields, child.attributes = child.fields, None
        if child in self._followed:
            self._followed.discard(child)
            if (code := fields.get("returncode")) is not None:
                self._note_end(fields, code)
            elif type(fields.get("pid")) is int:
                self._released.add(fields["pid"])

    def _note_end(self, fields: dict[str, Any], code: object) -> None:
        pid = fields.get("pid")
        if type(code) is int and code < 0 and self._key and (pid, -code) not in self._signalled:
            fact = [pid, _name_of(fields), -code]
            self._journal.write(Step.NOTED, key=self._key, topic=CHILD_DIED, fact=fact)

    def _note_dumps(self) -> None:
        """Moves each dump into the journal, so that no later test is taken for its cause."""
        with contextlib.suppress(OSError):
            for name in _listdir(self._dumps):
                # The runner removes the empty ones of children that have ended.
                with contextlib.suppress(OSError):
                    if _stat(path := f"{self._dumps}/{name}").st_size:
                        fact = [int(name), _head_of(path)]
                        self._journal.write(
                            Step.NOTED, key=self._key, topic=CHILD_DUMPED, fact=fact
                        )
                        _remove(path)

    def _find_multiprocessing(self, *_: object) -> None:
        """Adds our setup to multiprocessing's config, at the first import after its `process`.

        That comes before any `Process` is made, since the package itself imports more.
        """
        if self._has_found_multiprocessing:
            return
        module = sys.modules.get("multiprocessing.process")
        if process := vars(module).get("_current_process") if module else None:
            self._has_found_multiprocessing = True
            # A process pickles this table into each new interpreter that it starts.
            process._config["run-tests"] = _WorkerSetup(self._request, self._on_pickling_a_worker)

    def _pids_held_by(self, values: Iterable[object]) -> set[int]:
        """Returns the pids of the children that these values refer to, directly or not."""
        pid_by_id = {id(it.popen()): it.fields.get("pid", 0) for it in self._followed.copy()}
        level = list(values)
        seen: set[int] = set()
        for _ in range(_DEPTH_SEARCHED):
            # Not `isinstance`, which wakes a lazy object.
            level = [
                it for it in level if id(it) not in seen and not issubclass(type(it), _NOT_SEARCHED)
            ]
            seen.update(map(id, level))
            level = gc.get_referents(*level[:_OBJECTS_SEARCHED])
        return {pid_by_id[known] for known in seen & pid_by_id.keys()}


class _WorkerSetup:
    """Unpickling this in a worker points its faulthandler at a file, unless that is on already.

    The worker may be another Python, which lacks run-tests.
    """

    _DUMP = """
import contextlib, faulthandler, os
with contextlib.suppress(Exception):
    stacks = os.open(os.path.join({dumps!a}, str(os.getpid())), os.O_WRONLY | os.O_CREAT, 0o666)
    if not faulthandler.is_enabled():
        faulthandler.enable(stacks)
"""
    _TRAP = """
    from testlanes.features.stacks.trap import set_trap_in_a_worker
    set_trap_in_a_worker({order.runner}, {order.address!a}, {folder!a}, stacks)
"""

    def __init__(self, request: Request, on_pickling: Callable[[], None]) -> None:
        self._on_pickling = on_pickling
        self._code = self._DUMP.format(dumps=os.path.join(request.folder, CHILD_DUMPS))
        if request.trap and request.trap.holds_children:
            self._code += self._TRAP.format(order=request.trap, folder=request.folder)

    def __reduce__(self) -> tuple[object, ...]:
        self._on_pickling()
        return exec, (self._code, {})


def _head_of(path: str) -> str:
    descriptor = _open(path, os.O_RDONLY)
    try:
        return _read(descriptor, KEPT_CHARACTERS).decode(errors="replace")
    finally:
        _close(descriptor)


def _name_of(fields: dict[str, Any]) -> str:
    arguments = fields.get("args", "a worker of multiprocessing")
    return " ".join(map(str, arguments)) if isinstance(arguments, list | tuple) else str(arguments)


def _helpers_of_multiprocessing() -> set[int]:
    """Returns the pids of the resource tracker and the fork server, which outlive any one test."""
    module = sys.modules.get("multiprocessing.resource_tracker")
    tracker = getattr(module, "_resource_tracker", None)
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return {getattr(tracker, "_pid", 0), getattr(server, "_forkserver_pid", 0)}

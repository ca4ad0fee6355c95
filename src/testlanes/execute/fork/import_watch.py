"""Watches the template's imports for whatever would make a fork differ from a new interpreter.

A fork shares its parent's descriptors, helpers, files and shared memory. It loses its parent's
threads and timers. And it repeats what the imports read from the environment, or drew by chance.
"""

import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from testlanes.child.protocol import Inheritance
from testlanes.child.recording.modules import AfterImport, files_of_modules, is_native
from testlanes.child.recording.watching import watch_audit_events, watch_environment
from testlanes.system import forks, system

# Each test process installs handlers for these signals, and so would replace an import's.
_SIGNALS_OF_OURS = ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL", "SIGCHLD")
_THREADS_END_WITHIN = 0.5


@dataclass(frozen=True)
class _OpenResources:
    """What the process has at one moment."""

    descriptors: set[tuple[str, str]] = field(default_factory=system.own.open_descriptors)
    shared_memory: set[str] = field(default_factory=system.own.shared_memory)
    threads: dict[str, str] = field(default_factory=system.own.thread_names)
    signals: set[int] = field(default_factory=system.own.handled_signals)
    children: set[int] = field(
        default_factory=lambda: set(system.own.children() if system.own.has_children() else ())
    )
    modules: set[str] = field(default_factory=lambda: set(sys.modules))
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: str = field(default_factory=os.getcwd)
    streams: tuple[object, ...] = field(default_factory=lambda: (sys.stdout, sys.stderr))


class ImportWatch:
    """Watches the imports between its creation and `finish`.

    Plugins load at the same point in plain pytest. Preloads come earlier than they would, so for
    them it also matters what they change about the process.
    """

    def __init__(self, is_preload: bool) -> None:
        self._is_preload = is_preload
        # Without the cached value, asking for the temp folder shows as a read of TMPDIR.
        tempfile.tempdir = None
        self._before = _OpenResources()
        self._variables: set[str] = set()
        self._walked_variables = False
        # Answers that should differ from one process to the next, and the modules that asked.
        self._pids: list[tuple[str, object]] = []
        self._random_bytes: list[tuple[str, object]] = []
        self._seeds = SeedWatch()
        self._undo = contextlib.ExitStack()
        self._undo.callback(watch_environment(self._on_variable))
        self._undo.enter_context(self._seeds.watching())
        self._written: list[str] = []
        self._undo.callback(watch_audit_events(self._file_handlers()))
        if is_preload:
            self._undo.enter_context(_recording_calls("getpid", self._pids, _Pid))
            self._undo.enter_context(_recording_calls("urandom", self._random_bytes, bytes))

    def finish(self) -> Inheritance:
        self._undo.close()
        before, after = self._before, _OpenResources()
        changed = before.environment.items() ^ after.environment.items()
        return Inheritance(
            hazards=list(self._hazards(before, after)),
            variables_used=sorted(self._variables.union(name for name, _ in changed)),
            walked_variables=self._walked_variables,
            has_native_code=any(
                is_native(name, file)
                for name, file in files_of_modules().items()
                if name not in before.modules
            ),
            environment=after.environment,
        )

    def _hazards(self, before: _OpenResources, after: _OpenResources) -> Iterator[str]:
        python_threads = threading.enumerate()[1:]
        for thread in python_threads:
            yield f"started the thread {thread.name}"
        for pid in after.children - before.children:
            yield f"started a process (pid {pid})"
        for _, target in sorted(after.descriptors - before.descriptors):
            yield f"opened {target}"
        if after.shared_memory - before.shared_memory:
            yield "mapped shared memory"
        for path in filter(os.path.lexists, self._written):
            yield f"made or rewrote {path}"
        for name in self._seeds.used():
            yield f"seeded or drew from the generator of {name}"
        for name in _SIGNALS_OF_OURS:
            if getattr(signal, name, None) in after.signals - before.signals:
                yield f"installed a handler for {name}"
        if system.own.has_timer():
            yield "set a timer"
        # An unkept pid is the baseline: counting adds other references from Python 3.14 on.
        unkept, *counts = (sys.getrefcount(pid) for _, pid in [("", _Pid()), *self._pids])
        for (module, _pid), count in zip(self._pids, counts, strict=True):
            if count > unkept:
                yield f"kept its process id, in {module}"
        for module, _drawn in self._random_bytes:
            yield f"drew random bytes, in {module}"
        if self._is_preload and after.folder != before.folder:
            yield "changed the current folder"
        if self._is_preload and after.streams != before.streams:
            yield "replaced sys.stdout or sys.stderr"
        if not python_threads and len(after.threads) > 1 and (names := _threads_lost_in_a_fork()):
            yield f"started a native thread ({names[0]}), as OpenMP does for a parallel operation"

    def _on_variable(self, name: str | None) -> None:
        if name is None:
            self._walked_variables = True
        else:
            self._variables.add(name)

    def _file_handlers(self) -> dict[str, Callable[..., None]]:
        def on_open(path: Any, mode: object, flags: int) -> None:
            # Appending, as to a log, leaves the same file however often it is done.
            if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
                self._note_written(path)

        def on_making(path: Any, *_: object) -> None:
            if not os.path.lexists(path):
                self._note_written(path)

        return {
            "open": on_open,
            "os.mkdir": on_making,
            **dict.fromkeys(("os.symlink", "os.link"), lambda _, path, *rest: on_making(path)),
            "os.rename": lambda _, path, *rest: self._note_written(path),
        }

    def _note_written(self, path: Any) -> None:
        if not isinstance(path, int):
            path = os.path.abspath(os.fsdecode(path))
            if not _is_bytecode(path) and not path.startswith(("/dev/null", "/dev/tty")):
                self._written.append(path)


class _Pid(int):
    """A pid whose references can be counted: unlike a small `int`, it is an object of its own."""


@contextlib.contextmanager
def _recording_calls(
    name: str, answers: list[tuple[str, object]], kind: Callable[[Any], object]
) -> Iterator[None]:
    function: Callable[..., object] = getattr(os, name)

    def watched(*arguments: object) -> object:
        answer = function(*arguments)
        # A module may have kept this wrapper, and call it in a test.
        if getattr(os, name) is watched and (module := _importing_module()):
            answer = kind(answer)
            answers.append((module, answer))
        return answer

    setattr(os, name, watched)
    try:
        yield
    finally:
        setattr(os, name, function)


def _is_bytecode(path: str) -> bool:
    prefix = sys.pycache_prefix
    return "__pycache__" in path or bool(prefix and path.startswith(os.path.abspath(prefix)))


def _importing_module() -> str:
    """Returns the module whose import has called the watched function, if that matters.

    The standard library's calls for itself do not: it keeps its values right across a fork.
    """
    frame: Any = sys._getframe(2)
    if frame.f_globals.get("__name__") in ("logging", "tempfile", "_pytest.assertion.rewrite"):
        return ""
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    name = str(frame.f_globals.get("__name__")) if frame else "__main__"
    return "" if name.partition(".")[0] in sys.stdlib_module_names else name


def _threads_lost_in_a_fork() -> list[str]:
    """Forks, and names the threads left. A fork-safe pool, as OpenBLAS's, ends its own first."""
    if (pid := forks.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    # A thread stays listed for a moment after it was joined.
    deadline = time.monotonic() + _THREADS_END_WITHIN
    while len(threads := system.own.thread_names()) > 1 and time.monotonic() < deadline:
        time.sleep(0.002)
    return [name for number, name in threads.items() if number != str(os.getpid())]


@dataclass(frozen=True)
class _Generator:
    """How to read and to reseed a random generator, given its module."""

    state: Callable[[Any], object]
    reseed: Callable[[Any], object]


_GENERATORS = {
    "random": _Generator(lambda module: module.getstate(), lambda module: module.seed()),
    "numpy.random": _Generator(
        lambda module: (module.get_state()[1].tobytes(), module.get_state()[2:]),
        lambda module: module.seed(),
    ),
    "torch": _Generator(
        lambda module: module.default_generator.get_state().tolist(),
        lambda module: module.default_generator.seed(),
    ),
}


def reseed() -> None:
    for name, generator in _GENERATORS.items():
        if _state(name) is not None:
            generator.reseed(sys.modules[name])


def _state(name: str) -> object:
    try:
        return _GENERATORS[name].state(sys.modules[name])
    except (KeyError, AttributeError):
        # The module is not imported, or is another one of that name.
        return None


class SeedWatch:
    """Tells which generators were seeded or drawn from, once their own modules had made them."""

    def __init__(self) -> None:
        self._first_states = {name: _state(name) for name in _GENERATORS if name in sys.modules}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        finder = AfterImport(_GENERATORS.keys() - self._first_states.keys(), self._note_state)
        sys.meta_path.insert(0, finder)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)

    def used(self) -> list[str]:
        return [name for name, first in self._first_states.items() if _state(name) != first]

    def _note_state(self, name: str) -> None:
        self._first_states[name] = _state(name)

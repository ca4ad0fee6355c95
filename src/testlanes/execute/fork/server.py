"""The template imports what every test process needs, once, and forks the keepers."""

import atexit
import contextlib
import gc
import importlib
import os
import shutil
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from testlanes.child.protocol import TMP_PATHS_LOCK, TMP_PATHS_POINTER, Channel, Inheritance
from testlanes.execute.fork.import_watch import ImportWatch
from testlanes.execute.fork.keeper import keep
from testlanes.system import forks, system

_KEEPERS_EXIT_WITHIN = 5

Context = contextlib.AbstractContextManager[object]


class TemplateServer:
    def __init__(self, descriptor: int) -> None:
        self._channel = Channel(socket.socket(fileno=descriptor))
        self._channel.socket.set_inheritable(False)
        self._keepers: set[int] = set()
        self.preloaded: list[str] = []
        # Orphans are adopted from the start, so that a daemon which a plugin starts is seen too.
        system.own.adopt_orphans()

    def briefing(self) -> dict[str, Any]:
        """Waits for the runner's first message, which says what this is a template for."""
        try:
            while not (messages := self._channel.receive()):
                pass
        except EOFError:
            os._exit(0)
        self._scratch = messages[0]["scratch"]
        os.environ.update(messages[0]["env"])
        return messages[0]

    def busy(self) -> Context:
        """Has the template die with the runner while it imports, and so reads no message."""
        return forks.dying_on_hangup(self._channel.socket)

    def serve(
        self, plugins: Inheritance, suite_warnings: Callable[[], Context] = contextlib.nullcontext
    ) -> str:
        """Obeys the runner until it goes. Returns only in a test process, with its folder."""
        self._suite_warnings = suite_warnings
        with contextlib.suppress(EOFError, ConnectionError):
            self._channel.send(**asdict(plugins))
            while (keeper_channel := self._serve_until_forked()) is None:
                pass
            self._channel.close()
            return keep(keeper_channel)
        self._end_children()
        # The template cleans up the temp folders, since the runner may have been killed.
        with contextlib.suppress(OSError):
            tmp_paths = os.fsdecode(Path(self._scratch, TMP_PATHS_POINTER).read_bytes())
            if os.listdir(tmp_paths) == [TMP_PATHS_LOCK]:
                shutil.rmtree(tmp_paths)
        shutil.rmtree(self._scratch, ignore_errors=True)
        os._exit(0)

    def _serve_until_forked(self) -> Channel | None:
        with contextlib.closing(forks.ChildWatch()) as watch:
            self._reap()
            if not watch.wait_beside(self._channel.socket)[1]:
                return None
        for message in self._channel.receive():
            if "warm" in message:
                # Only a template that runs pytest is asked, so a bare one never imports it.
                from testlanes.execute.fork.warmup import warm_up

                warm_up(self._scratch)
            elif "preload" in message:
                self._channel.send(**asdict(self._preload(message["preload"], message["sys_path"])))
            elif "retire" in message:
                self._retire()
            elif channel := self._fork_keeper(*self._channel.take_descriptors()):
                return channel
        return None

    def _preload(self, modules: list[str], suite_path: list[str]) -> Inheritance:
        error = None
        with self.busy(), _with_path(suite_path), self._suite_warnings():
            watch = ImportWatch(is_preload=True)
            try:
                for module in modules:
                    importlib.import_module(module)
                    self.preloaded.append(module)
            except BaseException as raised:
                traceback.print_exc()
                error = raised
            found = watch.finish()
        if error is None:
            return found
        cause = "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, Warning):
            # The suite may import the module where that warning is allowed.
            return replace(found, hazards=[f"raised {cause}", *found.hazards])
        return replace(found, error=f"importing {module} raised {cause}")

    def _fork_keeper(self, descriptor: int) -> Channel | None:
        channel = Channel(socket.socket(fileno=descriptor))
        sys.stdout.flush()
        sys.stderr.flush()
        # Frozen objects are never scanned, so a child's collections copy no shared pages.
        gc.freeze()
        with contextlib.suppress(ConnectionError):
            try:
                if (pid := forks.fork()) == 0:
                    return channel
                self._keepers.add(pid)
            except OSError as error:
                channel.send(cannot_fork=error.errno)
        channel.close()
        return None

    def _retire(self) -> NoReturn:
        """Runs the imports' exit handlers, as no child will, to end helpers and remove files."""
        atexit._run_exitfuncs()
        self._end_children()
        os._exit(0)

    def _reap(self) -> None:
        for pid, returncode, _ in forks.reap()[0]:
            if pid in self._keepers:
                self._keepers.remove(pid)
                if returncode:
                    forks.kill_children(spare=self._keepers)

    def _end_children(self) -> None:
        watch = forks.ChildWatch()
        deadline = time.monotonic() + _KEEPERS_EXIT_WITHIN
        self._reap()
        while self._keepers and watch.wait(max(0, deadline - time.monotonic())):
            self._reap()
        if forks.reap()[1]:
            forks.kill_children()


@contextlib.contextmanager
def _with_path(suite_path: list[str]) -> Iterator[None]:
    own_path = sys.path[:]
    sys.path[:] = suite_path = list(dict.fromkeys([*suite_path, *own_path]))
    try:
        yield
    finally:
        # What a module added to the path stays, as it would after a test's own import.
        before = [entry for entry in sys.path[:1] if entry not in suite_path]
        after = [entry for entry in sys.path[1:] if entry not in suite_path]
        sys.path[:] = before + own_path + after

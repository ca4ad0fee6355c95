"""The template imports what every test process needs, once, and forks the keepers."""

import contextlib
import gc
import importlib
import os
import shutil
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from testlanes import system
from testlanes.child.keeper import keep
from testlanes.child.protocol import Channel
from testlanes.child.rebirth import has_native_code, mark_imports, namespaces_since_mark
from testlanes.child.torch_exit import TorchExit

_KEEPERS_EXIT_WITHIN = 5


class Template:
    def __init__(self, descriptor: int, scratch: str) -> None:
        self._channel = Channel(socket.socket(fileno=descriptor))
        self._channel.socket.set_inheritable(False)
        self._scratch = scratch
        self._own_connections = system.open_connections()
        self._variables_read: set[str] = set()
        self._keepers: set[int] = set()
        self._preloaded_native_code = False
        self.preloaded: list[str] = []
        self.torch_exit: TorchExit | None = None

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Note which variables the imports read: a child cannot be given its own value of one."""
        read, plain = self._variables_read, type(os.environ)

        class WatchedEnviron(plain):  # type: ignore[valid-type,misc]
            def __getitem__(self, name: str) -> Any:
                read.add(name)
                return super().__getitem__(name)

            def copy(self) -> dict[str, str]:
                return {name: plain.__getitem__(self, name) for name in self}

        os.environ.__class__ = WatchedEnviron
        try:
            with system.dying_on_hangup(self._channel.socket):
                yield
        finally:
            os.environ.__class__ = plain

    def serve(self) -> str:
        """Obey the runner until it goes. Returns only in a test process, with its folder."""
        system.adopt_orphans()
        with contextlib.suppress(EOFError, OSError):
            self._report_state()
            while (keeper_channel := self._serve_until_forked()) is None:
                pass
            self._channel.close()
            return keep(keeper_channel)
        self._clean_up()
        os._exit(0)

    def _serve_until_forked(self) -> Channel | None:
        with contextlib.closing(system.ChildWatch()) as watch:
            self._reap()
            if not watch.wait_beside(self._channel.socket)[1]:
                return None
        for message in self._channel.receive():
            if "warm" in message:
                # Only a template that runs pytest is asked, so a bare one never imports it.
                from testlanes.child.warmup import warm_up

                warm_up(self._scratch)
            elif "preload" in message:
                self._report_state(self._preload(message["preload"], message["sys_path"]))
            elif channel := self._fork_keeper(*self._channel.take_descriptors()):
                return channel
        return None

    def _preload(self, modules: list[str], suite_path: list[str]) -> str:
        own_path = sys.path[:]
        sys.path[:] = suite_path = list(dict.fromkeys([*suite_path, *own_path]))
        mark_imports()
        try:
            with self.importing():
                for module in modules:
                    importlib.import_module(module)
                    self.preloaded.append(module)
        except BaseException as error:
            cause = "".join(traceback.format_exception_only(error)).strip()
            return f"importing {module} raised {cause}"
        finally:
            # What a module added to the path stays, as it would after a test's own import.
            before = [entry for entry in sys.path[:1] if entry not in suite_path]
            after = [entry for entry in sys.path[1:] if entry not in suite_path]
            sys.path[:] = before + own_path + after
        self._preloaded_native_code = has_native_code(namespaces_since_mark())
        self.torch_exit = TorchExit.for_template(modules)
        return ""

    def _report_state(self, error: str = "") -> None:
        doubts = [f"started the thread {thread.name}" for thread in threading.enumerate()[1:]]
        doubts += [f"opened {name}" for name in system.open_connections() - self._own_connections]
        self._channel.send(
            doubts=doubts,
            variables_read=sorted(self._variables_read),
            native=self._preloaded_native_code,
            error=error,
        )

    def _fork_keeper(self, descriptor: int) -> Channel | None:
        sys.stdout.flush()
        sys.stderr.flush()
        mark_imports()
        # Frozen objects are never scanned, so a child's collections copy no shared pages.
        gc.freeze()
        with warnings.catch_warnings():
            # Native pools such as OpenBLAS's prepare for a fork; Python threads are a doubt above.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = system.fork()
        if pid == 0:
            return Channel(socket.socket(fileno=descriptor))
        self._keepers.add(pid)
        os.close(descriptor)
        return None

    def _reap(self) -> None:
        for pid, returncode, _ in system.reap()[0]:
            if pid in self._keepers:
                self._keepers.remove(pid)
                if returncode:
                    system.kill_children(spare=self._keepers)

    def _clean_up(self) -> None:
        watch = system.ChildWatch()
        deadline = time.monotonic() + _KEEPERS_EXIT_WITHIN
        self._reap()
        while self._keepers and watch.wait(max(0, deadline - time.monotonic())):
            self._reap()
        if system.reap()[1]:
            system.kill_children()
        shutil.rmtree(self._scratch, ignore_errors=True)

"""The runner's end of one template process."""

import contextlib
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from testlanes import variables
from testlanes.child.protocol import KEPT_CHARACTERS, Channel, Inheritance, Request, head_and_tail
from testlanes.execute.fork.starting import Blank, take_early
from testlanes.execute.launch.environment import TemplateKey
from testlanes.execute.launch.process import Keeper, KeptProcess, raise_if_fork_failed
from testlanes.model.control import TICK, Control, StopLevel, Stopped
from testlanes.model.wording import limit_text, signal_name
from testlanes.system import forks

_CLOSES_WITHIN = 10


class TemplateLost(Exception):
    """The template or a keeper died, or did not answer in time. The message says which."""


class Template:
    """A process that forks keepers. With a key it is a pytest; without, children exec Python."""

    def __init__(
        self, key: TemplateKey | None, cwd: str, command: list[str], scratch: str, control: Control
    ) -> None:
        self._control = control
        self._lock = threading.Lock()
        self._preparation = threading.Lock()
        self._idle: list[Keeper] = []
        self._plugins: Inheritance | None = None
        self._is_warm = False
        self._forks = key is not None
        self.env = variables.inherited() | dict(key.env if key else ())
        self.preloads = Inheritance()
        self.runs_tests = False
        self.has_forked_tests = False
        self.is_retired = False
        blank = take_early(command, cwd, self.env) if key else None
        if blank is None:
            blank = forks.retry_on_shortage(lambda: Blank(command, cwd, self.env, self._forks))
        self._popen, self._channel = blank.popen, Channel(blank.socket)
        self._output = os.path.join(scratch, f"template-{self._popen.pid}")
        with contextlib.suppress(ConnectionError):
            self._channel.send(
                scratch=scratch,
                output=self._output,
                env=dict(self.env.items() - blank.env.items()),
                args=key.args if key else None,
                argv=key.argv(key.args) if key else None,
            )
        self._name = f"template {self._popen.pid}"
        purpose = f"to fork pytest {' '.join(key.args)}" if key else "to spawn"
        control.log.write(f"{self._name} started, {purpose}")

    @property
    def has_started(self) -> bool:
        return self._plugins is not None

    def plugins(self, limit: float) -> Inheritance:
        """Waits until the template can fork, and returns what its plugins did at import."""
        with self._lock:
            if self._control.level > StopLevel.DRAIN:
                raise Stopped
            if self._plugins is None:
                self._plugins = Inheritance(**self._await(self._channel, limit))
                self._take_output()
            return self._plugins

    def warm_up(self) -> None:
        """Has the template do its dry run now, in the background."""
        with self._lock, contextlib.suppress(OSError):
            if self._forks and not self._is_warm:
                self._is_warm = True
                self._channel.send(warm=True)

    @contextlib.contextmanager
    def preparing(self, limit: float) -> Iterator[bool]:
        """Yields True to the one caller that is to make it ready for tests. The others wait."""
        with self._preparation:
            if self.runs_tests:
                yield False
                return
            self.plugins(limit)
            with self._lock:
                self.runs_tests = True
                self._close_idle_keepers()
            yield True

    def preload(self, modules: Sequence[str], sys_path: Sequence[str], limit: float) -> None:
        if not modules:
            return
        with self._lock:
            # This error stays only if the wait for the answer raises.
            earlier, self.preloads = self.preloads, Inheritance(error="the run was stopped")
            self._control.log.write(f"{self._name} preloads {', '.join(modules)}")
            with contextlib.suppress(OSError):
                self._channel.send(preload=modules, sys_path=sys_path)
            try:
                found = Inheritance(**self._await(self._channel, limit))
            except TemplateLost as lost:
                found = Inheritance(error=f"the template {lost}")
            finally:
                self._take_output()
            self.preloads = earlier.followed_by(found)

    def launch(self, request: Request, locks: Sequence[int], limit: float) -> KeptProcess:
        self.has_forked_tests |= self.runs_tests
        while True:
            keeper, is_new = self._take_keeper(limit)
            process = self._start(keeper, request, locks)
            if process.pid:
                process.launcher = "fork" if self._forks else "spawn"
                return process
            keeper.channel.close()
            if is_new:
                raise TemplateLost("lost a keeper before its first process")

    def retire(self) -> None:
        """Ends the template, whose imports may hold a device that the tests need."""
        self.is_retired = True
        self._close_idle_keepers()
        with contextlib.suppress(OSError):
            self._channel.send(retire=True)
        self.wait()

    def kill(self) -> None:
        if self._popen.poll() is None:
            self._control.log.write(f"SIGKILL to {self._name}")
            forks.kill_group(self._popen.pid)

    def hang_up(self) -> None:
        if not self.has_started:
            self.kill()
        # The output is taken first, since the template removes the scratch folder as it goes.
        self._take_output()
        self._close_idle_keepers()
        self._channel.close()

    def wait(self) -> None:
        # Popen.wait polls, which would add tens of milliseconds to every run.
        timer = threading.Timer(_CLOSES_WITHIN, self.kill)
        timer.start()
        self._popen.wait()
        timer.cancel()

    def _start(self, keeper: Keeper, request: Request, locks: Sequence[int]) -> KeptProcess:
        # A keeper that forked before the template was prepared is not kept for tests.
        is_reusable = self.runs_tests or not self._forks
        give_back = (lambda: self._idle.append(keeper)) if is_reusable else keeper.channel.close
        process = KeptProcess(keeper, request.folder, give_back)
        with contextlib.suppress(ConnectionError):
            keeper.channel.send(locks, folder=request.folder)
            process.wait_for_start(_CLOSES_WITHIN * 6)
        return process

    def _take_keeper(self, limit: float) -> tuple[Keeper, bool]:
        with self._lock:
            if self._idle:
                return self._idle.pop(), False
            ours, theirs = socket.socketpair()
            channel = Channel(ours)
            with theirs, contextlib.suppress(OSError):
                self._channel.send([theirs.fileno()], keeper=True)
        try:
            return Keeper(channel, self._await(channel, limit)["keeper"]), True
        except BaseException:
            channel.close()
            raise

    def _await(self, channel: Channel, limit: float) -> dict[str, Any]:
        began = time.monotonic()
        while not limit or time.monotonic() - began < limit:
            if self._control.level > StopLevel.DRAIN:
                raise Stopped
            try:
                if channel.has_mail(TICK) and (messages := channel.receive()):
                    raise_if_fork_failed(messages[0])
                    return messages[0]
            except EOFError:
                raise self._lost(self._how_it_ended()) from None
        raise self._lost(f"did not answer within {limit_text(limit)}")

    def _how_it_ended(self) -> str:
        try:
            code = self._popen.wait(1)
        except subprocess.TimeoutExpired:
            return "hung up"
        return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"

    def _lost(self, how: str) -> TemplateLost:
        self.kill()
        last_line = self._take_output().rpartition("\n")[2]
        self._control.log.write(f"{self._name} {how}")
        return TemplateLost(f"{how}, after it printed: {last_line}" if last_line else how)

    def _take_output(self) -> str:
        """Moves what the template has printed to the debug log, and returns it."""
        try:
            text = head_and_tail(self._output, KEPT_CHARACTERS).decode(errors="replace").strip()
            os.truncate(self._output, 0)
        except OSError:
            return ""
        if text:
            self._control.log.write(f"{self._name} printed:\n{text}")
        return text

    def _close_idle_keepers(self) -> None:
        while self._idle:
            self._idle.pop().channel.close()

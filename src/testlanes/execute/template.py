"""The runner's end of one template process."""

import contextlib
import json
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from typing import Any

from testlanes import system
from testlanes.child.protocol import Channel, Request
from testlanes.execute.control import TICK, Control, Level, Stopped
from testlanes.execute.environment import Recipe, inherited_environment
from testlanes.execute.process import Keeper, KeptProcess

_CLOSES_WITHIN = 10


class TemplateLost(Exception):
    """The template or a keeper died, or did not answer in time."""


class Template:
    """With a recipe, its children are forked from a pytest; without, each execs a new Python."""

    def __init__(
        self, recipe: Recipe | None, cwd: str, command: list[str], scratch: str, control: Control
    ) -> None:
        self._control = control
        self._lock = threading.Lock()
        self._idle: list[Keeper] = []
        self._state: dict[str, Any] | None = None
        self._is_warm = False
        self._forks = recipe is not None
        self.env = inherited_environment() | dict(recipe.env if recipe else ())
        self.runs_tests = False
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        arguments = [str(theirs.fileno()), scratch, *([json.dumps(recipe.args)] if recipe else [])]
        with theirs:
            self._popen = subprocess.Popen(
                [*command, "template", *arguments],
                cwd=cwd,
                env=self.env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                # If it cannot start, a spawned process fails the same way and says why.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # it must outlive a killed runner, to clean up
            )

    @property
    def has_started(self) -> bool:
        return self._state is not None

    def state(self, limit: float) -> dict[str, Any]:
        """What the template says of itself, once it is ready to fork."""
        with self._lock:
            if self._control.level > Level.DRAIN:
                raise Stopped
            if self._state is None:
                self._state = self._await(self._channel, limit)
            return self._state

    def warm_up(self) -> None:
        """Have it do its dry run now, in the background."""
        with self._lock, contextlib.suppress(OSError):
            self._warm_up()

    def prepare(self, preload: Sequence[str], sys_path: Sequence[str], limit: float) -> None:
        """Make it ready for test processes, once."""
        self.state(limit)
        with self._lock:
            if self.runs_tests:
                return
            self.runs_tests = True
            self._close_idle_keepers()
            if preload:
                self._state = {"error": "the template ended or hung while importing them"}
                with contextlib.suppress(TemplateLost, OSError):
                    self._channel.send(preload=preload, sys_path=sys_path)
                    self._state = self._await(self._channel, limit)

    def launch(self, request: Request, locks: Sequence[int], limit: float) -> KeptProcess:
        while True:
            keeper, is_new = self._take_keeper(limit)
            process = self._start(keeper, request, locks)
            if process.pid:
                process.launcher = "fork" if self._forks else "spawn"
                return process
            keeper.channel.close()
            if is_new:
                raise TemplateLost

    def kill(self) -> None:
        if self._popen.poll() is None:
            system.kill_group(self._popen.pid)

    def hang_up(self) -> None:
        if not self.has_started:
            self.kill()
        self._close_idle_keepers()
        self._channel.close()

    def wait(self) -> None:
        # Popen.wait polls, which would add tens of milliseconds to every run.
        timer = threading.Timer(_CLOSES_WITHIN, self.kill)
        timer.start()
        self._popen.wait()
        timer.cancel()

    def _warm_up(self) -> None:
        if self._forks and not self._is_warm:
            self._is_warm = True
            self._channel.send(warm=True)

    def _start(self, keeper: Keeper, request: Request, locks: Sequence[int]) -> KeptProcess:
        # A keeper that forked before the template was prepared is not kept for tests.
        is_reusable = self.runs_tests or not self._forks
        give_back = (lambda: self._idle.append(keeper)) if is_reusable else keeper.channel.close
        process = KeptProcess(keeper, request.folder, give_back)
        with contextlib.suppress(OSError):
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
                if self.runs_tests:
                    self._warm_up()
                self._channel.send([theirs.fileno()], keeper=True)
        try:
            return Keeper(channel, self._await(channel, limit)["keeper"]), True
        except BaseException:
            channel.close()
            raise

    def _await(self, channel: Channel, limit: float) -> dict[str, Any]:
        began = time.monotonic()
        while not limit or time.monotonic() - began < limit:
            if self._control.level > Level.DRAIN:
                raise Stopped
            try:
                if channel.has_mail(TICK) and (messages := channel.receive()):
                    return messages[0]
            except EOFError:
                break
        self.kill()
        raise TemplateLost

    def _close_idle_keepers(self) -> None:
        while self._idle:
            self._idle.pop().channel.close()

"""The runner's end of a shared process or a lead, which is handed message after message."""

import contextlib
import os
import pickle
from dataclasses import replace

from testlanes.child.protocol import ASSIGNMENT, CHILDS_BELL, RUNNERS_BELL
from testlanes.execute.facts.verdict import Ending
from testlanes.execute.host import Host, StartedProcess
from testlanes.execute.watch.reaper import Reaper
from testlanes.execute.watch.watchdog import Watch
from testlanes.system import system


class Connection:
    def __init__(
        self, host: Host, starting: contextlib.AbstractContextManager[StartedProcess]
    ) -> None:
        self._host = host
        self._resources = contextlib.ExitStack()
        self.started = self._resources.enter_context(starting)
        self._childs_bell, self._runners_bell = (
            self._resources.enter_context(contextlib.closing(system.bell(self._path(name))))
            for name in (CHILDS_BELL, RUNNERS_BELL)
        )
        self.is_alive = True

    def send(self, message: object) -> None:
        self.started.evidence.begin_unit()
        with open(self._path(ASSIGNMENT), "ab") as file:
            file.write(pickle.dumps(message))
        self._childs_bell.ring()

    def supervise(self, watch: Watch) -> Ending:
        """Supervises the process until it waits for the next message, or has ended."""
        self.is_alive = False
        watch = replace(watch, bell=self._runners_bell)
        ending = self._host.supervise(self.started, watch)
        self.is_alive = ending.lives_on
        return ending

    def release(self) -> None:
        if self.is_alive:
            self.is_alive = False
            Reaper(self.started.process, self.started.evidence, 0, self._host.control).kill()
            self.started.process.release()
        self._resources.close()

    def _path(self, name: str) -> str:
        return os.path.join(self.started.request.folder, name)

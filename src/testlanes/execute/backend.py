"""The dispatcher's interface to where work is done, and the backend for this machine."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from testlanes.execute.host import Host
from testlanes.execute.slots.slot import Slots
from testlanes.execute.work import Unit, Work, WorkDone
from testlanes.model.control import StopLevel
from testlanes.model.events import Event
from testlanes.model.plan import Worker


@dataclass(frozen=True)
class WorkersJoined:
    workers: tuple[Worker, ...]


@dataclass(frozen=True)
class WorkerLost:
    name: str
    why: str


@dataclass(frozen=True)
class WorkFailed:
    """An error in the runner, not in a test: the work was not done, and the run ends."""

    reservation: int
    error: BaseException


@dataclass(frozen=True)
class BackendFailed:
    error: BaseException


Message = Event | WorkersJoined | WorkerLost | WorkDone | WorkFailed | BackendFailed


class Backend(Protocol):
    def open(self, post: Callable[[Message], None]) -> None:
        """Begins to post messages, from any thread. The first names the workers."""

    def start(self, work: Work) -> None:
        """Starts the work, and later posts its end, its failure or the loss of its worker."""

    def cut(self, unit: Unit, position: int) -> None:
        """Takes away the tests from `position` on. Any answer is posted before the unit's end."""

    def set_level(self, level: StopLevel) -> None: ...

    def close(self) -> None: ...


class LocalBackend:
    """Runs work on this machine, in a thread for each slot."""

    def __init__(self, host: Host, worker: Worker) -> None:
        self._host = host
        self._worker = worker
        self._slots = Slots(host)
        self._threads = ThreadPoolExecutor(worker.slots, thread_name_prefix="slot")

    def open(self, post: Callable[[Message], None]) -> None:
        self._post = self._host.emit = post
        post(WorkersJoined((self._worker,)))

    def start(self, work: Work) -> None:
        self._threads.submit(self._run, work)

    def cut(self, unit: Unit, position: int) -> None:
        self._slots.cut(unit.placement.reservation, unit.label, position)

    def set_level(self, level: StopLevel) -> None:
        self._host.control.level = level

    def close(self) -> None:
        self._threads.shutdown()
        self._slots.close()

    def _run(self, work: Work) -> None:
        try:
            self._post(self._slots.run(work))
        except BaseException as error:
            self._post(WorkFailed(work.placement.reservation, error))

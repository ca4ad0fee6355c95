"""Where turns run, as the dispatcher sees it, and the local way to run them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from testlanes.execute.attempts import run_turn
from testlanes.execute.host import Host
from testlanes.execute.turn import Turn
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
class TurnEnded:
    turn: Turn


@dataclass(frozen=True)
class TurnFailed:
    """The runner's own fault: the file did not get its turn, and the run ends."""

    job: int
    error: BaseException


@dataclass(frozen=True)
class BackendFailed:
    error: BaseException


Message = Event | WorkersJoined | WorkerLost | TurnEnded | TurnFailed | BackendFailed


class Backend(Protocol):
    def open(self, post: Callable[[Message], None]) -> None:
        """Begin to post messages, from any thread: first of all the workers."""

    def start(self, turn: Turn) -> None:
        """Later, post its end or its failure, or the loss of its worker."""

    def set_level(self, level: StopLevel) -> None: ...

    def close(self) -> None: ...


class LocalBackend:
    """A thread for each slot, which sleeps while its process runs."""

    def __init__(self, host: Host, worker: Worker) -> None:
        self._host = host
        self._worker = worker
        self._threads = ThreadPoolExecutor(worker.slots, thread_name_prefix="slot")

    def open(self, post: Callable[[Message], None]) -> None:
        self._post = self._host.emit = post
        post(WorkersJoined((self._worker,)))

    def start(self, turn: Turn) -> None:
        self._threads.submit(self._run, turn)

    def set_level(self, level: StopLevel) -> None:
        self._host.control.level = level

    def close(self) -> None:
        self._threads.shutdown()

    def _run(self, turn: Turn) -> None:
        try:
            self._post(TurnEnded(run_turn(self._host, turn)))
        except BaseException as error:
            self._post(TurnFailed(turn.job.id, error))

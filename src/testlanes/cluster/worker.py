"""What runs inside a Dask worker: a host for each run, and a unit for each task."""

import asyncio
import contextlib
import os
import socket
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from testlanes import variables
from testlanes.child.protocol import COPY_PREFIX
from testlanes.cluster import snapshot
from testlanes.config import values
from testlanes.execute.folders.artifacts import files_in
from testlanes.execute.host import Host
from testlanes.execute.launch.environment import Interpreter
from testlanes.execute.slots.slot import Slots
from testlanes.execute.work import Opening, Work, WorkDone
from testlanes.features.joined import EXTENSIONS
from testlanes.model.control import StopLevel
from testlanes.model.errors import UsageError
from testlanes.model.events import Event
from testlanes.model.plan import Job, Worker
from testlanes.model.settings import Settings


@dataclass(frozen=True, kw_only=True)
class RunBriefing:
    """A run, as the coordinator's machine sees it. `base` holds the root and the cwd."""

    run: str
    base: str
    root: str
    cwd: str
    interpreter: Interpreter
    settings: Settings
    # The worker ends the run's processes if it hears nothing for this long.
    patience: float


@dataclass(frozen=True)
class Delivery:
    """Finished work, with its last events and the contents of the files that it left."""

    done: WorkDone
    events: list[Event]
    logs: dict[str, bytes]
    parts: dict[str, bytes]
    debug_lines: list[str]


class RunIsGone(Exception):
    """The worker has restarted, or has given the run up."""


class _HostedRun:
    """A worker's part in one run: its host, its slots and any copy of the checkout."""

    def __init__(self, briefing: RunBriefing, archive: bytes | None, name: str) -> None:
        self._briefing = briefing
        self._copy = tempfile.TemporaryDirectory(prefix="run-tests-", ignore_cleanup_errors=True)
        self.base = briefing.base
        if archive is not None:
            self.base = os.path.join(os.path.realpath(self._copy.name), Path(briefing.base).name)
            snapshot.unpack(archive, self.base)
            os.makedirs(self.here(briefing.cwd), exist_ok=True)
        self._changed = threading.Condition()
        self._events: list[Event] = []
        self._tasks = 0
        self._is_over = threading.Event()
        self.last_heard = time.monotonic()
        cwd = self.here(briefing.cwd)
        self.host = Host(cwd, self._keep_event, briefing.interpreter, EXTENSIONS, name)
        self.host.root = self.here(briefing.root)
        self.slots = Slots(self.host)

    def here(self, text: str) -> str:
        """Replaces the coordinator's path of the checkout by this worker's."""
        return text.replace(self._briefing.base, self.base)

    def watch_for_silence(self) -> None:
        while not self._is_over.wait(0.5):
            if time.monotonic() - self.last_heard > self._briefing.patience:
                _leave(self._briefing.run)

    def take_events(self, work: Work | None = None) -> list[Event]:
        """Takes the events, or only those of `work`: another's could arrive after its own end."""
        with self._changed:
            events, self._events = self._events, []
            if work is not None:
                self._events = [event for event in events if not _is_about(event, work)]
                events = [event for event in events if _is_about(event, work)]
        return events

    def run(self, work: Work) -> Delivery:
        with self._changed:
            self._tasks += 1
        try:
            local = replace(work, job=self._relocated(work.job))
            if isinstance(local, Opening):
                local = replace(local, jobs=tuple(map(self._relocated, local.jobs)))
            done = self.slots.run(local)
            logs = _take_files(self.host.logs, done.names)
            parts = _take_files(self.host.parts, (*done.names, COPY_PREFIX.rstrip(".")))
            if self._is_over.is_set():
                raise RunIsGone
            return Delivery(done, self.take_events(work), logs, parts, self.host.control.log.take())
        finally:
            with self._changed:
                self._tasks -= 1
                self._changed.notify_all()

    def end(self) -> None:
        self._is_over.set()
        self.host.control.level = StopLevel.KILL
        with self._changed:
            self._changed.wait_for(lambda: not self._tasks)
        self.slots.close()
        self.host.close()
        self._copy.cleanup()

    def _keep_event(self, event: Event) -> None:
        with self._changed:
            self._events.append(event)

    def _relocated(self, job: Job) -> Job:
        base, settings = self._briefing.base, job.settings
        own_path = [
            it for it in job.suite.sys_path if it.startswith(base) and "-packages" not in it
        ]
        return replace(
            job,
            settings=replace(
                settings,
                pytest_args=tuple(map(self.here, settings.pytest_args)),
                wrapper=tuple(map(self.here, settings.wrapper)),
                env={name: self.here(value) for name, value in settings.env.items()},
            ),
            suite=replace(
                job.suite,
                sys_path=tuple(map(self.here, own_path)),
                basetemp=self.here(job.suite.basetemp),
                cache_dir=self.here(job.suite.cache_dir),
                server_pid_files=tuple(map(self.here, job.suite.server_pid_files)),
            ),
        )


# The runs on this worker, by the name that the coordinator gave its part in each.
_hosted_runs: dict[str, _HostedRun] = {}


def can_see(*folders: str) -> bool:
    return all(map(os.path.isdir, folders))


async def join(
    briefing: RunBriefing, archive: bytes | None, dask_worker: Any
) -> tuple[Worker, str]:
    """Returns what the worker offers, and where it has the suite."""
    name, slots = str(dask_worker.name), dask_worker.state.nthreads
    return await asyncio.to_thread(_join, briefing, archive, name, slots)


def exchange(run: str, level: StopLevel, elapsed: float) -> list[Event]:
    hosted = _hosted_run(run)
    hosted.last_heard = time.monotonic()
    # The message took time to come, so the earliest estimate of the run's start is the best.
    hosted.host.began = min(hosted.host.began, hosted.last_heard - elapsed)
    hosted.host.control.level = max(hosted.host.control.level, level)
    return hosted.take_events()


def run_task(run: str, work: Work) -> Delivery:
    return _hosted_run(run).run(work)


def cut(run: str, reservation: int, label: str, position: int) -> None:
    _hosted_run(run).slots.cut(reservation, label, position)


async def leave(run: str) -> None:
    await asyncio.to_thread(_leave, run)


def _join(
    briefing: RunBriefing, archive: bytes | None, name: str, slots: int
) -> tuple[Worker, str]:
    try:
        named = values.devices(os.environ.get(variables.DEVICES, ""))
    except ValueError as error:
        raise UsageError(f"its {variables.DEVICES}: {error}") from None
    hosted = _hosted_runs[briefing.run] = _HostedRun(briefing, archive, name)
    try:
        pool = hosted.host.find_pool(replace(briefing.settings, devices=named))
    finally:
        hosted.last_heard = time.monotonic()
        threading.Thread(target=hosted.watch_for_silence, daemon=True).start()
    for caution in pool.cautions:
        hosted.host.say_once(f"worker {name}: {caution}")
    offer = Worker(
        name=name,
        host=socket.gethostname(),
        slots=slots,
        devices=pool.ids,
        memory=pool.memory,
        memory_budget=hosted.host.memory.begin(briefing.settings.memory_budget, slots),
    )
    return offer, hosted.base


def _leave(run: str) -> None:
    if hosted := _hosted_runs.pop(run, None):
        hosted.end()


def _hosted_run(run: str) -> _HostedRun:
    if run not in _hosted_runs:
        raise RunIsGone
    return _hosted_runs[run]


def _is_about(event: Event, work: Work) -> bool:
    if (reservation := getattr(event, "reservation", None)) is not None:
        return bool(reservation == work.placement.reservation)
    return isinstance(work, Opening) or getattr(event, "job", work.job.id) == work.job.id


def _take_files(folder: str, names: tuple[str, ...]) -> dict[str, bytes]:
    contents = {}
    for name in set(names):
        for found in Path(folder).glob(f"{name}.*"):
            for path in files_in(found) if found.is_dir() else [found]:
                # Copies of replaced files go with whichever unit ends first.
                with contextlib.suppress(FileNotFoundError):
                    contents[path.relative_to(folder).as_posix()] = path.read_bytes()
                    path.unlink()
    return contents

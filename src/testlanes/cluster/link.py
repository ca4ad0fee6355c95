"""The coordinator's connection to one Dask worker."""

import asyncio
import contextlib
import importlib.metadata
import os
import platform
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker

from testlanes.cluster import worker
from testlanes.execute.backend import Message, WorkerLost, WorkFailed
from testlanes.execute.host import Host
from testlanes.execute.work import Unit, Work
from testlanes.model.control import StopLevel
from testlanes.model.errors import UsageError
from testlanes.model.plan import Worker

EXCHANGE_EVERY = 0.5


class Link:
    def __init__(
        self,
        client: Client,
        address: str,
        briefing: worker.RunBriefing,
        host: Host,
        post: Callable[[Message], None],
    ) -> None:
        self._client, self._host, self._post = client, host, post
        self._briefing = replace(briefing, run=uuid.uuid4().hex)
        self._tasks: set[asyncio.Task[None]] = set()
        # The lock is held during an exchange, so that a file's end is posted after its events.
        self._in_order = asyncio.Lock()
        self.address = address
        self.offer: Worker | None = None
        self.is_lost = False

    async def join(self, snapshot: Callable[[], Awaitable[bytes]], source: str) -> None:
        await self._compare_versions()
        base = self._briefing.base
        # The run's own log folder is new, so a stale copy of the checkout does not have it.
        is_shared = source != "snapshot" and await self._ask(worker.can_see, base, self._host.logs)
        if source == "shared" and not is_shared:
            raise UsageError(
                f"it cannot see this checkout at {base}",
                "Mount it there under the same path, or pass --cluster-source snapshot.",
            )
        archive = None if is_shared else await snapshot()

        joined: tuple[Worker, str] = await self._call(worker.join, self._briefing, archive)
        offer, workers_base = joined
        self._host.path_aliases[workers_base + os.sep] = base + os.sep
        await self.exchange(StopLevel.RUN)
        self.offer = offer

    async def keep_in_touch(self, level: Callable[[], StopLevel]) -> None:
        last_heard = last_wanted = time.monotonic()
        time_to_stop = self._briefing.patience + 2 * self._briefing.settings.grace
        while not self.is_lost:
            await asyncio.sleep(EXCHANGE_EVERY)
            if level() < StopLevel.EXPIRE:
                last_wanted = time.monotonic()
            elif time.monotonic() - last_wanted > time_to_stop:
                # A task may be stuck in the queue of a worker that is paused or otherwise busy.
                self.lose("it did not stop in time")
            try:
                await self.exchange(level())
                last_heard = time.monotonic()
            except worker.RunIsGone:
                self.lose("it has restarted, or gave the run up")
            except Exception:
                if time.monotonic() - last_heard > self._briefing.patience:
                    self.lose(f"it did not answer for {self._briefing.patience:g}s")

    async def exchange(self, level: StopLevel) -> None:
        async with self._in_order:
            elapsed = self._host.time_in_run(time.monotonic())
            for event in await self._ask(worker.exchange, self._briefing.run, level, elapsed):
                if not self.is_lost:
                    self._post(event)

    def start(self, work: Work) -> None:
        self._in_background(self._run(work))

    def cut(self, unit: Unit, position: int) -> None:
        self._in_background(self._cut(unit, position))

    def lose(self, why: str) -> None:
        if not self.is_lost and self.offer:
            self._post(WorkerLost(self.offer.name, why))
        self.is_lost = True
        for task in self._tasks:
            task.cancel()

    async def leave(self) -> None:
        with contextlib.suppress(Exception):
            await self._ask(worker.leave, self._briefing.run)

    def _in_background(self, coroutine: Coroutine[Any, Any, None]) -> None:
        if self.is_lost:
            coroutine.close()
            return
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)

    async def _cut(self, unit: Unit, position: int) -> None:
        # Without an answer the unit goes on whole, or is resumed from the cut.
        with contextlib.suppress(Exception):
            where = unit.placement.reservation, unit.label, position
            await self._ask(worker.cut, self._briefing.run, *where)
            await self.exchange(StopLevel.RUN)

    async def _run(self, work: Work) -> None:
        try:
            # The task is pinned and never retried: only the dispatcher moves a file elsewhere.
            delivery: worker.Delivery = await self._client.submit(
                worker.run_task,
                self._briefing.run,
                work,
                key=f"run-tests-{uuid.uuid4().hex}",
                workers=[self.address],
                allow_other_workers=False,
                retries=0,
            )
            async with self._in_order:
                self._deliver(delivery)
        except (KilledWorker, worker.RunIsGone, asyncio.CancelledError, CancelledError):
            self.lose("its task ended without a result")
        except Exception as error:
            is_cut_off = isinstance(error, OSError) and error.errno is None
            if is_cut_off or self._client.status != "running":
                self.lose(f"the connection broke ({error})")
            elif not self.is_lost:
                self._post(WorkFailed(work.placement.reservation, error))

    def _deliver(self, delivery: worker.Delivery) -> None:
        host, done = self._host, delivery.done
        for folder, files in ((host.logs, delivery.logs), (host.parts, delivery.parts)):
            for name, content in files.items():
                # Whatever a worker says, the file stays in the folder.
                path = Path(folder, *(step for step in name.split("/") if step not in ("", "..")))
                path.parent.mkdir(parents=True, exist_ok=True)
                # The end of a shared process adds to the log of its last unit.
                with path.open("ab") as file:
                    file.write(content)
        host.control.log.extend([f"{self.address} {line}" for line in delivery.debug_lines])
        if done.attempt:
            done = replace(done, attempt=done.attempt.with_logs_in(host.logs))
        for message in (*delivery.events, done):
            self._post(message)

    async def _compare_versions(self) -> None:
        """Raises if versions differ. Asks by standard functions, since a worker may lack ours."""
        pairs = {"Python": (platform.python_version(), await self._ask(platform.python_version))}
        for name in ("testlanes", "pytest"):
            try:
                theirs = await self._ask(importlib.metadata.version, name)
            except ImportError:
                theirs = "not installed"
            pairs[name] = importlib.metadata.version(name), theirs
        if differences := version_differences(pairs):
            raise UsageError(
                f"its versions differ: {'; '.join(differences)}",
                "Install the same versions on every worker as here.",
            )

    async def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wait_for(self._call(function, *arguments), self._briefing.patience)

    async def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return (await self._client.run(function, *arguments, workers=[self.address]))[self.address]


def version_differences(pairs: dict[str, tuple[str, str]]) -> list[str]:
    """Describes each version that differs, except in Python's patch release."""
    return [
        f"{name} is {ours} here and {theirs} there"
        for name, (ours, theirs) in pairs.items()
        if ours != theirs
        and not (name == "Python" and ours.split(".")[:2] == theirs.split(".")[:2])
    ]

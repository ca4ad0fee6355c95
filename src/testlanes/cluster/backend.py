"""Runs units on Dask workers. The dispatcher decides; Dask carries the tasks and their results."""

import asyncio
import contextlib
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Coroutine
from typing import Any

from distributed import Client

from testlanes.cluster import snapshot
from testlanes.cluster.link import EXCHANGE_EVERY, Link
from testlanes.cluster.worker import RunBriefing
from testlanes.execute.backend import BackendFailed, Message, WorkersJoined
from testlanes.execute.host import Host
from testlanes.execute.work import Unit, Work
from testlanes.model.control import StopLevel
from testlanes.model.errors import CommandError, UsageError
from testlanes.model.events import Notice
from testlanes.model.plan import Plan
from testlanes.model.wording import counted, limit_text

# A worker or a scheduler that is silent for this long, or for a shorter cluster-timeout, is lost.
PATIENCE = 20.0


class ClusterBackend:
    def __init__(self, host: Host, plan: Plan) -> None:
        self._host, self._plan, self._settings = host, plan, plan.settings
        self._briefing = RunBriefing(
            run="",
            base=os.path.commonpath([plan.root, host.cwd, *(it.rootdir for it in plan.suites)]),
            root=plan.root,
            cwd=host.cwd,
            interpreter=host.interpreter,
            settings=plan.settings,
            patience=max(min(plan.settings.cluster_timeout or PATIENCE, PATIENCE), 3),
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="cluster", daemon=True)
        self._links: dict[str, Link] = {}
        self._background: set[asyncio.Task[Any]] = set()
        self._snapshot: asyncio.Task[bytes] | None = None
        self._client: Client | None = None
        self._level = StopLevel.RUN

    def open(self, post: Callable[[Message], None]) -> None:
        self._post = post
        # Dask's logs and warnings are silenced, since run-tests reports each failure itself, once.
        logging.disable(logging.CRITICAL)
        warnings.filterwarnings("ignore", module="distributed")
        self._thread.start()
        if self._plan.jobs:
            self._loop.call_soon_threadsafe(self._spawn, self._serve())

    def start(self, work: Work) -> None:
        self._loop.call_soon_threadsafe(self._start, work)

    def cut(self, unit: Unit, position: int) -> None:
        self._loop.call_soon_threadsafe(self._cut, unit, position)

    def set_level(self, level: StopLevel) -> None:
        self._level = level

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        self._background.add(task := asyncio.create_task(coroutine))
        return task

    def _start(self, work: Work) -> None:
        if link := self._link_to(work.placement.worker):
            link.start(work)

    def _cut(self, unit: Unit, position: int) -> None:
        if link := self._link_to(unit.placement.worker):
            link.cut(unit, position)

    def _link_to(self, name: str) -> Link | None:
        return next((it for it in self._links.values() if it.offer and it.offer.name == name), None)

    async def _serve(self) -> None:
        try:
            await self._follow_workers(await self._connect())
        except Exception as error:
            for link in self._links.values():
                link.is_lost = True
            self._post(BackendFailed(error))

    async def _connect(self) -> Client:
        address, limit = self._settings.cluster, self._settings.cluster_timeout
        hint = "Check the address, as in tcp://HOST:8786, and for tls:// Dask's own TLS settings."
        try:
            self._client = Client(
                address, asynchronous=True, set_as_default=False, timeout=limit or 1e6
            )
            await self._client
        except (OSError, asyncio.TimeoutError):
            message = f"cannot reach a scheduler at {address} within {limit_text(limit)}"
            raise CommandError(message, hint) from None
        except (ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"cannot use the cluster address {address}: {error}", hint) from None
        return self._client

    async def _follow_workers(self, client: Client) -> None:
        patience, limit = self._briefing.patience, self._settings.cluster_timeout
        last_heard = last_had_worker = time.monotonic()
        is_first_round = True
        while True:
            try:
                present = await asyncio.wait_for(client.nthreads(), patience)
            except Exception:
                if time.monotonic() - last_heard > patience:
                    message = f"lost the scheduler at {self._settings.cluster}"
                    hint = "Restart it, then rerun what did not run."
                    raise CommandError(message, hint) from None
            else:
                for address, link in list(self._links.items()):
                    if address not in present:
                        link.lose("it left the cluster")
                    # A worker that was lost but is still there may join afresh.
                    if link.is_lost:
                        del self._links[address]
                joining = self._add_links(client, [it for it in present if it not in self._links])
                if is_first_round and present:
                    # The first workers join together, so that needs are judged against them all.
                    is_first_round = False
                    await joining
                else:
                    task = self._spawn(self._join_late(joining))
                    task.add_done_callback(self._background.discard)
                last_heard = time.monotonic()
                if any(link.offer for link in self._links.values()):
                    last_had_worker = last_heard
                elif limit and last_heard - last_had_worker > limit:
                    raise CommandError(
                        f"the cluster had no usable worker for {limit_text(limit)}",
                        f"Start one with `dask worker {self._settings.cluster}`, or raise "
                        "--cluster-timeout.",
                    )
            await asyncio.sleep(EXCHANGE_EVERY)

    def _add_links(self, client: Client, addresses: list[str]) -> Coroutine[Any, Any, None]:
        links = [Link(client, it, self._briefing, self._host, self._post) for it in addresses]
        self._links |= {link.address: link for link in links}

        async def join_all() -> None:
            await asyncio.gather(*map(self._join, links))
            if offers := tuple(it.offer for it in links if it.offer and not it.is_lost):
                self._post(WorkersJoined(offers))
                slots = counted(sum(offer.slots for offer in offers), "slot")
                self._post(Notice(f"joined, with {slots}: {', '.join(it.name for it in offers)}"))

        return join_all()

    async def _join_late(self, joining: Coroutine[Any, Any, None]) -> None:
        try:
            await joining
        except CommandError as error:
            self._post(Notice(f"{error.message}. It is not used. {error.hint}"))

    async def _join(self, link: Link) -> None:
        try:
            await link.join(self._shared_snapshot, self._settings.cluster_source)
        except CommandError as error:
            raise UsageError(f"worker {link.address}: {error.message}", error.hint) from None
        except Exception as error:
            self._post(Notice(f"worker {link.address} could not join: {error!r}"))
        else:
            self._spawn(link.keep_in_touch(lambda: self._level))

    async def _shared_snapshot(self) -> bytes:
        if self._snapshot is None:
            base, cwd = self._briefing.base, self._host.cwd
            tests = [os.path.normpath(os.path.join(cwd, job.target)) for job in self._plan.jobs]
            self._snapshot = self._spawn(asyncio.to_thread(snapshot.pack, base, tests))
        return await asyncio.shield(self._snapshot)

    async def _close(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*(it.leave() for it in self._links.values() if not it.is_lost))
        if self._client:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._client.close(), 2)

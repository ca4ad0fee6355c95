"""Gives each test process its worker id, and has its lead configure it before it starts."""

import glob
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from testlanes.child.protocol import OUTPUT_SUFFIX, Node
from testlanes.execute.backend import Backend, Message, WorkerLost, WorkersJoined, WorkFailed
from testlanes.execute.host import Host
from testlanes.execute.work import Closing, Opening, Unit, Work, WorkDone
from testlanes.features.lead.leads import Leads
from testlanes.features.lead.messages import NodeDown
from testlanes.features.lead.process import Lead
from testlanes.model.control import StopLevel


class WithNodes:
    """Wraps a backend. Each slot has a worker id, `gw0` and on, so no live processes share one."""

    def __init__(self, backend: Backend, host: Host, leads: Leads, is_cluster: bool) -> None:
        self._backend, self._host, self._leads = backend, host, leads
        self._is_cluster = is_cluster
        self._first_numbers: dict[str, int] = {}
        self._slots = 0
        self._lock = threading.Lock()
        # The work that started each live process, by its reservation.
        self._live: dict[int, Unit | Opening] = {}
        # Leads are asked in this thread, so that the dispatcher never waits for one.
        self._lead_thread = ThreadPoolExecutor(1, thread_name_prefix="lead")

    def replay_ends(self, parts: Mapping[int, Sequence[str]]) -> None:
        """Gives each lead the `workeroutput` of the processes of a run that this one resumes."""
        leads = {it: lead for job, lead in self._leads.by_job.items() for it in parts.get(job, ())}
        for part, lead in leads.items():
            for output in glob.glob(f"{glob.escape(part)}.*{OUTPUT_SUFFIX}"):
                lead.node_down(NodeDown(Node(run_id=self._host.run_id), output, True))

    def open(self, post: Callable[[Message], None]) -> None:
        self._post = post
        self._backend.open(self._receive)

    def start(self, work: Work) -> None:
        lead = self._leads.by_job.get(work.job.id)
        if lead and isinstance(work, Unit):
            work = replace(work, is_led=True)
        if isinstance(work, Closing) or (isinstance(work, Unit) and work.is_shared):
            self._backend.start(work)
        elif lead:
            self._lead_thread.submit(self._start_led, work, lead)
        else:
            self._backend.start(replace(work, node=self._node(work, None)))

    def cut(self, unit: Unit, position: int) -> None:
        self._backend.cut(unit, position)

    def set_level(self, level: StopLevel) -> None:
        self._backend.set_level(level)

    def close(self) -> None:
        self._lead_thread.submit(lambda: None).result()
        self._backend.close()
        for reservation in list(self._live):
            self._note_end(reservation)
        self._lead_thread.shutdown()

    def _node(self, work: Work, lead: Lead | None) -> Node:
        if self._leads.is_alone:
            return Node(run_id=self._host.run_id, is_worker=False, is_alone=True)
        place = work.placement
        number = self._first_numbers[place.worker] + place.slot
        needs_workers = lead is not None and lead.requirements.needs_workers
        # A cluster may have one slot now, and more later.
        is_worker = self._slots > 1 or self._is_cluster or needs_workers
        name, run_id = f"gw{number}", self._host.run_id
        return Node(name, self._slots, run_id, is_worker=is_worker, is_remote=self._is_cluster)

    def _start_led(self, work: Unit | Opening, lead: Lead) -> None:
        try:
            work = replace(work, node=lead.node_up(self._node(work, lead)))
            with self._lock:
                self._live[work.placement.reservation] = work
            self._backend.start(work)
        except BaseException as error:
            self._post(WorkFailed(work.placement.reservation, error))

    def _receive(self, message: Message) -> None:
        match message:
            case WorkersJoined(workers):
                for worker in workers:
                    self._first_numbers[worker.name] = self._slots
                    self._slots += worker.slots
            case WorkDone(is_open=False):
                self._note_end(message.reservation, has_started=bool(message.names))
            case WorkFailed(reservation, _):
                self._note_end(reservation)
            case WorkerLost(name, _):
                with self._lock:
                    lost = [it for it, work in self._live.items() if work.placement.worker == name]
                for reservation in lost:
                    self._note_end(reservation)
        self._post(message)

    def _note_end(self, reservation: int, has_started: bool = True) -> None:
        with self._lock:
            work = self._live.pop(reservation, None)
        if work is None or work.node is None or not work.node.is_worker:
            return
        # The output is moved aside, since the same request may run again with other devices.
        output = os.path.join(self._host.parts, work.name + OUTPUT_SUFFIX)
        kept = os.path.join(self._host.parts, f"{work.name}.{reservation}{OUTPUT_SUFFIX}")
        if os.path.exists(output):
            os.replace(output, kept)
        node = Node(work.node.id, work.node.count, work.node.run_id)
        lead = self._leads.by_job[work.job.id]
        self._lead_thread.submit(lead.node_down, NodeDown(node, kept, has_started))

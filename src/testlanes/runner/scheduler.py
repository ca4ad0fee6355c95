"""Decides what starts next, where, and on which devices.

Tickets are placed in order. One that must wait reserves what it waits for, so a later one passes
it only by needing something else. That is why nothing starves.
"""

import copy
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from testlanes.model.plan import Placement, Worker

_EVERYTHING, _DEVICES = "\0everything", "\0devices"


@dataclass(frozen=True, kw_only=True)
class Need:
    ticket: int
    devices: int = 0
    exclusive: bool = False
    groups: tuple[str, ...] = ()
    # Only one owner at a time holds each of these, over all hosts.
    xdist_groups: tuple[str, ...] = ()
    owner: object = None


@dataclass(frozen=True)
class _Running:
    need: Need
    placement: Placement
    host: str


class Scheduler:
    """Slots belong to a worker. Devices, groups and `exclusive` belong to its host."""

    def __init__(self, group_limits: Mapping[str, int], processes_per_device: int = 1) -> None:
        self._group_limits = group_limits
        self._share = processes_per_device
        self._workers: dict[str, Worker] = {}
        self._waiting: deque[Need] = deque()
        self._running: dict[int, _Running] = {}
        self._leases_so_far: Counter[tuple[str, str]] = Counter()
        self._retired: set[tuple[str, str]] = set()
        self._held_elsewhere: set[tuple[str, str]] = set()
        self._hosts_with_survivors: set[str] = set()

    def add_worker(self, worker: Worker) -> None:
        self._workers[worker.name] = worker

    def remove_worker(self, name: str) -> list[int]:
        """Returns the tickets that were running there."""
        self._workers.pop(name, None)
        lost = [ticket for ticket, it in self._running.items() if it.placement.worker == name]
        for ticket in lost:
            self.finish(ticket)
        return lost

    def submit(self, need: Need, *, first: bool = False) -> None:
        self._waiting.insert(0 if first else len(self._waiting), need)

    def finish(self, ticket: int) -> None:
        del self._running[ticket]

    def retire(self, worker: str, device: str) -> None:
        self._retired.add((self._workers[worker].host, device))

    def note_held_elsewhere(self, worker: str, device: str) -> None:
        self._held_elsewhere.add((self._workers[worker].host, device))

    def forget_held_elsewhere(self) -> None:
        self._held_elsewhere.clear()

    def note_survivors(self, worker: str) -> None:
        """A process there cannot be killed, so nothing can be the only one alive any more."""
        self._hosts_with_survivors.add(self._workers[worker].host)

    def withdraw_all(self) -> list[Need]:
        withdrawn, self._waiting = list(self._waiting), deque()
        return withdrawn

    def withdraw_impossible(self) -> list[Need]:
        """The needs that none of the present workers could ever take."""
        impossible = [it for it in self._waiting if self._workers and not any(self._able(it))]
        for need in impossible:
            self._waiting.remove(need)
        return impossible

    def place_next(self) -> Placement | None:
        busy = Counter(it.placement.worker for it in self._running.values())
        reserved = {(it.host, _EVERYTHING) for it in self._running.values() if it.need.exclusive}
        for need in self._waiting:
            open_workers = {
                worker.name
                for worker in self._workers.values()
                if busy[worker.name] < worker.slots and (worker.host, _EVERYTHING) not in reserved
            }
            if not open_workers:
                break
            able = list(self._able(need))
            for worker in sorted(able, key=lambda it: busy[it.name] / it.slots):
                if worker.name in open_workers and self._fits(need, worker, reserved):
                    self._waiting.remove(need)
                    return self._place(need, worker)
            # Always on the first able worker, so that the same one drains each time.
            reserved.update(
                (worker.host, it) for worker in able[:1] for it in self._awaited(need, worker)
            )
        return None

    def room_for(self, need: Need) -> int:
        """How many more like it could start now."""
        trial = copy.copy(self)
        trial._running, trial._leases_so_far = dict(self._running), Counter()
        for count in itertools.count():
            trial._waiting = deque([replace(need, ticket=-1 - count)])
            if not trial.place_next():
                break
        return count

    def _able(self, need: Need) -> Iterator[Worker]:
        for worker in self._workers.values():
            healthy = sum((worker.host, it) not in self._retired for it in worker.devices)
            is_crowded = need.exclusive and worker.host in self._hosts_with_survivors
            if need.devices <= healthy and not is_crowded:
                yield worker

    def _fits(self, need: Need, worker: Worker, reserved: set[tuple[str, str]]) -> bool:
        wanted = (*need.groups, *_marked(need.xdist_groups), *([_DEVICES] if need.devices else []))
        return (
            not any((worker.host, it) in reserved for it in wanted)
            and not (need.exclusive and self._on_host(worker.host))
            and not self._full_groups(need, worker.host)
            and len(self._free_devices(worker)) >= need.devices
        )

    def _awaited(self, need: Need, worker: Worker) -> tuple[str, ...]:
        if need.exclusive:
            return (_EVERYTHING,)
        if full := self._full_groups(need, worker.host):
            # Until its group has room, holding devices back would only idle them.
            return full
        return (*need.groups, *_marked(need.xdist_groups), *([_DEVICES] if need.devices else []))

    def _full_groups(self, need: Need, host: str) -> tuple[str, ...]:
        members = [group for it in self._on_host(host) for group in it.need.groups]
        full = [it for it in need.groups if members.count(it) >= self._group_limits[it]]
        rivals = [it.need for it in self._running.values() if it.need.owner != need.owner]
        taken = {name for rival in rivals for name in rival.xdist_groups}
        return (*full, *_marked(taken.intersection(need.xdist_groups)))

    def _on_host(self, host: str) -> list[_Running]:
        return [it for it in self._running.values() if it.host == host]

    def _free_devices(self, worker: Worker) -> list[str]:
        """The least loaded first, then the least used, which spreads files over the pool."""
        host, barred = worker.host, self._retired | self._held_elsewhere
        load = Counter(device for it in self._on_host(host) for device in it.placement.devices)
        free = [it for it in worker.devices if load[it] < self._share and (host, it) not in barred]
        return sorted(free, key=lambda it: (load[it], self._leases_so_far[host, it]))

    def _place(self, need: Need, worker: Worker) -> Placement:
        chosen = self._free_devices(worker)[: need.devices]
        self._leases_so_far.update((worker.host, device) for device in chosen)
        placed = [it.placement for it in self._running.values()]
        taken = {it.slot for it in placed if it.worker == worker.name}
        placement = Placement(
            ticket=need.ticket,
            worker=worker.name,
            slot=next(slot for slot in range(worker.slots) if slot not in taken),
            devices=tuple(device for device in worker.devices if device in chosen),
        )
        self._running[need.ticket] = _Running(need, placement, worker.host)
        return placement


def _marked(xdist_groups: Iterable[str]) -> list[str]:
    """Apart from the config's groups of the same names."""
    return [f"\0xdist_group {name}" for name in xdist_groups]

"""Decides what starts next, where, and on which devices.

Reservations are placed in order. One that must wait sets aside what it waits for, so a later one
passes it only by needing something else, or memory that it will not need. So nothing starves.
"""

import copy
import functools
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from testlanes.model.plan import Placement, Worker

_EVERYTHING = "\0everything"
# A worker's memory budget is packed as one more card, of this name.
_BUDGET = ("\0budget",)
_PEAKS_REMEMBERED = 5

# The load of a full card, in units so fine that rounding down never admits a byte too many.
_WHOLE = 2**64


class Cards:
    """The loads of a host's devices, during one round of placing.

    A load is a part of `_WHOLE`. `memory` is a need's bytes on each card, or 0 if it declares none.
    """

    def __init__(
        self, totals: Mapping[str, int], processes_per_device: int, placed: Iterable[Placement]
    ) -> None:
        self._totals = totals
        self._undeclared = _WHOLE // processes_per_device
        self.loads = self._loads_of(placed)
        # What later needs may still put on a card that an earlier one waits for.
        self._spare: dict[str, int] = {}

    @property
    def has_set_aside(self) -> bool:
        return bool(self._spare)

    def free(self, memory: int, devices: Iterable[str]) -> list[str]:
        return [device for device in devices if self._load_of(memory, device) <= self._room(device)]

    def set_aside(
        self, count: int, memory: int, devices: Sequence[str], overtakers: Iterable[Placement]
    ) -> None:
        """Keeps room for a waiting need on the cards where least stands before it.

        `overtakers` have started while it waited. They may take only what it will not need, so it
        fits once the others have ended.
        """
        passed = self._loads_of(overtakers)
        spare = {name: _WHOLE - self._load_of(memory, name) - passed[name] for name in devices}
        nearest = sorted(devices, key=lambda it: (spare[it] < 0, self.loads[it] - passed[it]))
        self._spare = {name: spare[name] for name in nearest[:count]}

    def _loads_of(self, placed: Iterable[Placement]) -> dict[str, int]:
        loads: dict[str, int] = defaultdict(int)
        for placement in placed:
            for device in placement.devices:
                loads[device] += self._load_of(placement.memory, device)
        return loads

    def _load_of(self, memory: int, device: str) -> int:
        total = self._totals.get(device, 0)
        return memory * _WHOLE // total if memory and total else self._undeclared

    def _room(self, device: str) -> int:
        return min(_WHOLE - self.loads[device], self._spare.get(device, _WHOLE))


@dataclass(frozen=True, kw_only=True)
class Need:
    reservation: int
    devices: int = 0
    # Bytes on each device. With 0, devices are shared only as `processes_per_device` allows.
    memory: int = 0
    host_memory: int = 0  # the expected peak in bytes, or 0 if not known
    exclusive: bool = False
    groups: tuple[str, ...] = ()
    # Only one `owner` at a time holds each xdist group, over all hosts.
    xdist_groups: tuple[str, ...] = ()
    owner: object = None

    @functools.cached_property
    def kind(self) -> Hashable:
        """A key for needs that are alike: if one of them must wait, so must those behind it."""
        groups = self.groups, self.xdist_groups, self.owner if self.xdist_groups else None
        return self.devices, self.memory, self.host_memory.bit_length(), self.exclusive, groups


@dataclass(frozen=True)
class _Running:
    need: Need
    placement: Placement
    host: str
    number: int  # how many reservations were placed before this one


class Scheduler:
    """Places needs. Slots belong to a worker; devices, groups and `exclusive` to its host."""

    def __init__(self, group_limits: Mapping[str, int], processes_per_device: int = 1) -> None:
        self._group_limits = group_limits
        self._processes_per_device = processes_per_device
        self._workers: dict[str, Worker] = {}
        self._waiting: deque[Need] = deque()
        self._running: dict[int, _Running] = {}
        self._leases_so_far: Counter[tuple[str, str]] = Counter()
        self._retired: set[tuple[str, str]] = set()
        self._held_elsewhere: set[tuple[str, str]] = set()
        self._hosts_with_survivors: set[str] = set()
        self._placed_so_far = 0
        # By reservation: `_placed_so_far` when it first had room set aside.
        self._waits_since: dict[int, int] = {}
        self._memory_in_use: dict[int, int] = {}
        self._last_peaks: deque[int] = deque(maxlen=_PEAKS_REMEMBERED)

    def idle_copy(self) -> "Scheduler":
        idle = Scheduler(self._group_limits, self._processes_per_device)
        idle._workers = dict(self._workers)
        return idle

    def add_worker(self, worker: Worker) -> None:
        self._workers[worker.name] = worker

    def remove_worker(self, name: str) -> list[int]:
        """Forgets the worker, and returns the reservations that were running there."""
        self._workers.pop(name, None)
        lost = [number for number, it in self._running.items() if it.placement.worker == name]
        for reservation in lost:
            self.finish(reservation)
        return lost

    def submit(self, need: Need, *, first: bool = False) -> None:
        self._waiting.insert(0 if first else len(self._waiting), need)

    def finish(self, reservation: int) -> None:
        del self._running[reservation]
        self._memory_in_use.pop(reservation, None)

    def note_memory(self, worker: str, budget: int, used: Mapping[int, int]) -> None:
        if worker in self._workers:
            self._workers[worker] = replace(self._workers[worker], memory_budget=budget)
        self._memory_in_use |= {key: size for key, size in used.items() if key in self._running}

    def note_peak(self, size: int) -> None:
        """Remembers a process's peak memory, as an estimate for files without a history."""
        self._last_peaks.append(size)

    def retire(self, worker: str, device: str) -> None:
        self._retired.add((self._workers[worker].host, device))

    def note_held_elsewhere(self, worker: str, device: str) -> None:
        self._held_elsewhere.add((self._workers[worker].host, device))

    def forget_held_elsewhere(self) -> None:
        self._held_elsewhere.clear()

    def note_survivors(self, worker: str) -> None:
        """Notes a process that cannot be killed, which rules out exclusive needs on its host."""
        self._hosts_with_survivors.add(self._workers[worker].host)

    def withdraw_all(self) -> list[Need]:
        withdrawn, self._waiting = list(self._waiting), deque()
        return withdrawn

    def withdraw_impossible(self) -> list[Need]:
        """Removes and returns the needs that none of the present workers could ever take."""
        if not self._workers:
            return []
        impossible = [need for need in self._waiting if not any(self._able_workers(need))]
        for need in impossible:
            self._waiting.remove(need)
        return impossible

    def place_next(self) -> Placement | None:
        busy = Counter(it.placement.worker for it in self._running.values())
        set_aside = {(it.host, _EVERYTHING) for it in self._running.values() if it.need.exclusive}
        open_workers = {name for name, it in self._workers.items() if busy[name] < it.slots}
        cards = {worker.host: self._cards_of(worker.host) for worker in self._workers.values()}
        budgets = {name: self._budget_of(self._workers[name]) for name in open_workers}
        blocked: set[Hashable] = set()
        for need in self._waiting:
            if need.kind in blocked:
                continue
            blocked.add(need.kind)
            if self._can_only_wait(need, cards):
                continue
            open_workers = {
                it for it in open_workers if (self._workers[it].host, _EVERYTHING) not in set_aside
            }
            if not open_workers:
                break
            able = list(self._able_workers(need))
            for worker in sorted(able, key=lambda it: busy[it.name] / it.slots):
                devices = self._choose_devices(need, worker, cards[worker.host])
                is_open = worker.name in open_workers and len(devices) == need.devices
                if is_open and self._is_allowed(need, worker.host, set_aside):
                    if self._fits_budget(need, worker, budgets[worker.name]):
                        self._waiting.remove(need)
                        return self._place(need, worker, devices)
                    self._set_memory_aside(need, worker, budgets[worker.name])
            # Room is always set aside on the first able worker, so that the same one drains.
            if able:
                names = self._set_aside(need, able[0], cards[able[0].host])
                set_aside.update((able[0].host, name) for name in names)
        return None

    def room_for(self, need: Need) -> int:
        """Returns how many more needs like this one could start now."""
        trial = copy.copy(self)
        trial._running, trial._leases_so_far = dict(self._running), Counter()
        trial._waits_since = {}
        for count in itertools.count():
            trial._waiting = deque([replace(need, reservation=-1 - count)])
            if not trial.place_next():
                break
        return count

    def _budget_of(self, worker: Worker) -> Cards:
        placed = self._memory_on(worker, since=0) if worker.memory_budget else ()
        return Cards({_BUDGET[0]: worker.memory_budget}, 1, placed)

    def _memory_on(self, worker: Worker, since: int) -> Iterator[Placement]:
        for key, it in self._running.items():
            if it.placement.worker == worker.name and it.number >= since:
                size = max(self._host_memory(it.need, worker), self._memory_in_use.get(key, 0))
                yield Placement(reservation=key, devices=_BUDGET, memory=size)

    def _host_memory(self, need: Need, worker: Worker) -> int:
        """Returns the bytes that a need takes of the budget, which is at most all of it."""
        peaks = sorted(self._last_peaks) or [1]
        return max(min(need.host_memory or peaks[len(peaks) // 2], worker.memory_budget), 1)

    def _fits_budget(self, need: Need, worker: Worker, budget: Cards) -> bool:
        if not worker.memory_budget:
            return True
        return bool(budget.free(self._host_memory(need, worker), _BUDGET))

    def _set_memory_aside(self, need: Need, worker: Worker, budget: Cards) -> None:
        if not budget.has_set_aside:
            since = self._waits_since.setdefault(need.reservation, self._placed_so_far)
            size = self._host_memory(need, worker)
            budget.set_aside(1, size, _BUDGET, self._memory_on(worker, since))

    def _able_workers(self, need: Need) -> Iterator[Worker]:
        for worker in self._workers.values():
            is_never_alone = need.exclusive and worker.host in self._hosts_with_survivors
            if need.devices <= len(self._suitable_devices(need, worker)) and not is_never_alone:
                yield worker

    def _can_only_wait(self, need: Need, cards: Mapping[str, Cards]) -> bool:
        """Returns whether a need can neither start nor set room aside. Skipping it saves time."""
        if not need.devices or need.exclusive or need.groups or need.xdist_groups:
            return False
        return all(
            cards[it.host].has_set_aside and not cards[it.host].free(need.memory, it.devices)
            for it in self._workers.values()
        )

    def _suitable_devices(self, need: Need, worker: Worker) -> list[str]:
        """Returns the devices that are healthy, and large enough."""
        healthy = [name for name in worker.devices if (worker.host, name) not in self._retired]
        return [name for name in healthy if need.memory <= worker.memory.get(name, need.memory)]

    def _is_allowed(self, need: Need, host: str, set_aside: set[tuple[str, str]]) -> bool:
        groups = (*need.groups, *_xdist_keys(need.xdist_groups))
        if any((host, name) in set_aside for name in groups):
            return False
        return not (need.exclusive and self._on_host(host)) and not self._full_groups(need, host)

    def _set_aside(self, need: Need, worker: Worker, cards: Cards) -> tuple[str, ...]:
        """Sets devices aside for a waiting need, and returns the names of what else it awaits."""
        if need.exclusive:
            return (_EVERYTHING,)
        if full := self._full_groups(need, worker.host):
            # Until its group has room, holding devices back would only idle them.
            return full
        # Only the first need in the queue gets devices set aside. Each comes to be first.
        if need.devices and not cards.has_set_aside:
            since = self._waits_since.setdefault(need.reservation, self._placed_so_far)
            overtakers = [it.placement for it in self._on_host(worker.host) if it.number >= since]
            fit = self._suitable_devices(need, worker)
            available = [name for name in fit if (worker.host, name) not in self._held_elsewhere]
            cards.set_aside(need.devices, need.memory, available, overtakers)
        return (*need.groups, *_xdist_keys(need.xdist_groups))

    def _full_groups(self, need: Need, host: str) -> tuple[str, ...]:
        members = [group for it in self._on_host(host) for group in it.need.groups]
        full = [it for it in need.groups if members.count(it) >= self._group_limits[it]]
        others = [it.need for it in self._running.values() if it.need.owner != need.owner]
        taken = {name for other in others for name in other.xdist_groups}
        return (*full, *_xdist_keys(taken.intersection(need.xdist_groups)))

    def _on_host(self, host: str) -> list[_Running]:
        return [it for it in self._running.values() if it.host == host]

    def _cards_of(self, host: str) -> Cards:
        workers = [worker for worker in self._workers.values() if worker.host == host]
        totals = {name: size for worker in workers for name, size in worker.memory.items()}
        placed = [running.placement for running in self._on_host(host)]
        return Cards(totals, self._processes_per_device, placed)

    def _choose_devices(self, need: Need, worker: Worker, cards: Cards) -> list[str]:
        """Returns free devices: the least loaded, then the least used, to spread the files."""
        host = worker.host
        fit = self._suitable_devices(need, worker) if need.devices else []
        free = cards.free(need.memory, [it for it in fit if (host, it) not in self._held_elsewhere])
        # With a long queue, the fullest come first, to keep room for large needs.
        sign = -1 if need.memory and len(self._waiting) > len(fit) else 1
        free.sort(key=lambda name: (sign * cards.loads[name], self._leases_so_far[host, name]))
        return free[: need.devices]

    def _place(self, need: Need, worker: Worker, chosen: list[str]) -> Placement:
        self._waits_since.pop(need.reservation, None)
        self._leases_so_far.update((worker.host, device) for device in chosen)
        placed = [it.placement for it in self._running.values()]
        taken = {it.slot for it in placed if it.worker == worker.name}
        placement = Placement(
            reservation=need.reservation,
            worker=worker.name,
            slot=next(slot for slot in range(worker.slots) if slot not in taken),
            devices=tuple(device for device in worker.devices if device in chosen),
            memory=need.memory,
        )
        running = _Running(need, placement, worker.host, self._placed_so_far)
        self._running[need.reservation] = running
        self._placed_so_far += 1
        return placement


def _xdist_keys(xdist_groups: Iterable[str]) -> list[str]:
    """Returns names for xdist groups that cannot clash with the config's groups."""
    return [f"\0xdist_group {name}" for name in xdist_groups]

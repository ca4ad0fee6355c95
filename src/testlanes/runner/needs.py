"""What this machine offers, and what each job asks of it: devices, groups, or all of it."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from testlanes.config.values import MAX_JOBS
from testlanes.execute.host import Host
from testlanes.model.errors import UsageError
from testlanes.model.plan import Demand, Job, Listing, Plan, Worker
from testlanes.model.wording import counted
from testlanes.runner.ordering import Load, packing_order
from testlanes.runner.scheduler import Need, Scheduler
from testlanes.runner.sharing import Batch, is_spread
from testlanes.sizes import parse_size

_WITHOUT_DEVICES = "\0without devices"
# If no file's source shows a `device_memory` size, this many files may share a device.
_FILES_PER_DEVICE = 16
_ALL_MEMORY = 2**62


class Needs:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # The most that any worker has offered: the memory of each device, the largest first.
        self.capacities: tuple[int, ...] = ()
        self._slots = 0
        limits = {_lane_group(job): _lane_limit(job) for job in plan.jobs}
        self.group_limits = plan.groups | {name: limit for name, limit in limits.items() if limit}
        self._xdist_groups: dict[int, tuple[str, ...]] = {}
        # By job: the memory to set aside for a file that has been evicted.
        self._after_eviction: dict[int, int] = {}

    def add_worker(self, worker: Worker) -> None:
        offered = sorted((worker.memory.get(name, 0) for name in worker.devices), reverse=True)
        pairs = itertools.zip_longest(self.capacities, offered, fillvalue=0)
        self.capacities = tuple(map(max, pairs))
        self._slots += worker.slots
        # Slots that were added for small needs are not for files that need no device.
        held = self.pool_size * self._plan.settings.processes_per_device
        self.group_limits[_WITHOUT_DEVICES] = max(held, 1)

    @property
    def pool_size(self) -> int:
        return len(self.capacities)

    def of(self, reservation: int, job: Job, demand: Demand, batch: Batch | None = None) -> Need:
        settings = job.settings
        groups = [settings.group, _lane_group(job) if _lane_limit(job) else ""]
        if settings.devices and not (demand.devices or settings.jobs or settings.cluster):
            groups.append(_WITHOUT_DEVICES)
        return Need(
            reservation=reservation,
            devices=demand.devices,
            memory=demand.memory,
            host_memory=self._after_eviction.get(job.id, job.expected_memory),
            exclusive=settings.exclusive,
            groups=tuple(filter(None, groups)),
            xdist_groups=batch.xdist_groups if batch else self.xdist_groups(job) or (),
            # The parts of a split file have no group in common.
            owner=("shared", reservation) if batch else job.id,
        )

    def note_eviction(self, job: Job, peak: int) -> None:
        """Gives the file more than its peak, as it was still growing; the second time, all."""
        at_least = max(peak * 3 // 2, job.expected_memory)
        self._after_eviction[job.id] = _ALL_MEMORY if job.id in self._after_eviction else at_least

    def in_packing_order(self, scheduler: Scheduler) -> list[Job]:
        """Returns the plan's jobs, reordered if they share cards. Urgent ones stay first."""
        jobs = self._plan.jobs
        movable = {job.id: job for job in jobs if not (job.is_urgent or job.settings.exclusive)}
        demands = {job.id: self.guess(job) for job in movable.values() if any(self.capacities)}
        if not any(demand.memory for demand in demands.values()):
            return list(jobs)
        undeclared = 1 / self._plan.settings.processes_per_device
        loads = [
            Load(
                self.of(job, movable[job], demand),
                fraction=demand.memory / self.capacities[0] or undeclared,
                seconds=movable[job].expected_duration or 0,
            )
            for job, demand in demands.items()
        ]
        order = packing_order(loads, self.pool_size, scheduler.idle_copy)
        packed = [movable[load.need.reservation] for load in order]
        fixed = [job for job in jobs if job.id not in movable]
        urgent = [job for job in fixed if job.is_urgent]
        return [*urgent, *packed, *(job for job in fixed if not job.is_urgent)]

    def xdist_groups(self, job: Job) -> tuple[str, ...] | None:
        """Returns the groups that source and collection show, or None if they do not matter."""
        if (self._slots == 1 and not self._plan.settings.cluster) or job.collect_only is not None:
            return None
        if job.id not in self._xdist_groups:
            # A shared process reports all its files' groups, before any of them starts.
            text = b"" if job.settings.isolate == "slot" else _source_of(job.target)
            names = re.findall(rb"""xdist_group\(\s*(?:name\s*=\s*)?["']([\w -]+)["']\s*\)""", text)
            self._xdist_groups[job.id] = tuple(sorted({name.decode() for name in names}))
        return self._xdist_groups[job.id]

    def note_xdist_groups(self, found: Mapping[int, tuple[str, ...]]) -> None:
        for job, names in found.items():
            self._xdist_groups[job] = tuple(sorted({*self._xdist_groups.get(job, ()), *names}))

    def linked_xdist_groups(self, job: Job) -> tuple[str, ...]:
        """Returns the file's groups, and those of every file that a chain of groups ties to it."""
        linked = set(self.xdist_groups(job) or ())
        known = set(self._xdist_groups.values()) if linked else set()
        while touching := {names for names in known if linked.intersection(names)}:
            known -= touching
            linked.update(*touching)
        return tuple(sorted(linked))

    def runs_alone(self, job: Job, demand: Demand) -> bool:
        """Returns whether only one process with the job's settings can run at a time."""
        if self._plan.settings.cluster:
            return self._slots == 1
        places = self.pool_size * self._plan.settings.processes_per_device
        limits = [self._slots, _lane_limit(job), self._plan.groups.get(job.settings.group)]
        if demand.memory and all(self.capacities):
            places = sum(capacity // demand.memory for capacity in self.capacities)
        return job.settings.exclusive or 1 in limits or 0 < places < 2 * demand.devices

    def may_split(self, job: Job, demand: Demand) -> bool:
        settings = job.settings
        is_serial = settings.exclusive or self._plan.groups.get(settings.group) == 1
        is_tied = is_serial or is_spread(job, demand)
        # Ranks could not agree on where to stop.
        return settings.split and not is_tied and not settings.wrapper and job.collect_only is None

    def uses_pool(self, job: Job) -> bool:
        has_pool = bool(job.settings.devices or self._plan.settings.cluster)
        return has_pool and job.collect_only is None

    def capacities_for(self, job: Job) -> tuple[int, ...] | None:
        return self.capacities if self.uses_pool(job) else None

    def default_need(self, job: Job) -> int:
        # Workers without devices still run what asks for none in particular.
        need = job.settings.devices_per_process
        return need if self.uses_pool(job) and (self.pool_size or need > 1) else 0

    def guess(self, job: Job) -> Demand:
        """Guesses the demand from the source. If collection disagrees, the file starts again."""
        need, memory = self.default_need(job), 0
        if self.uses_pool(job) and self.pool_size:
            text = _source_of(job.target)
            counts = [int(it) for it in re.findall(rb"device_count\((\d+)\)", text)]
            is_for_all = re.search(rb"(?m)^pytestmark.*device_count\(\d+\)", text)
            need = max(counts if is_for_all else [need, *counts])
            count = min(need, self.pool_size)
            limit = self.capacities[count - 1] or math.inf
            if count:
                memory = max((size for size in _marked_sizes(text) if size <= limit), default=0)
        return Demand(min(need, self.pool_size), memory)


def _marked_sizes(text: bytes) -> Iterator[int]:
    """Yields the sizes of the `device_memory` markers in a file's source."""
    for size in re.findall(rb"""device_memory\(\s*(?:\w+\s*=\s*)?["']?([\w. ]+)["']?\s*\)""", text):
        with contextlib.suppress(ValueError):
            yield parse_size(size.decode())


def _source_of(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def _lane_group(job: Job) -> str:
    return f"lane {job.lane}"


def _lane_limit(job: Job) -> int | None:
    """Returns the lane's own `jobs`, which holds even if other lanes give the run more slots."""
    default = None if job.settings.devices or job.settings.cluster else 1
    return job.settings.jobs or default


def local_worker(host: Host, listings: list[Listing], plan: Plan) -> Worker:
    found = host.find_pool(plan.settings)
    pool, slots = found.ids, 1
    packed = _files_that_fit(listings, plan, found.memory)
    for job in plan.jobs:
        settings = job.settings
        need = settings.devices_per_process if settings.devices else 0
        if need > len(pool):
            raise UsageError(
                f"{job.path} needs {counted(need, 'device')} (devices-per-process), but the pool "
                f"has {len(pool)}: {', '.join(pool)}",
                "Widen --devices, or lower devices-per-process.",
            )
        places = len(pool) * plan.settings.processes_per_device
        held = places // max(need, 1) if settings.devices else 1
        slots = max(slots, settings.jobs or max(held, packed))
    budget = host.memory.begin(plan.settings.memory_budget, slots)
    return Worker(slots=slots, devices=pool, memory=found.memory, memory_budget=budget)


def _files_that_fit(listings: list[Listing], plan: Plan, memory: dict[str, int]) -> int:
    """Returns the most files that the devices could hold, by the smallest `device_memory`."""
    if not memory:
        return 0
    conftests = [path for listing in listings for path in listing.conftests]
    texts = [_source_of(path) for path in (*conftests, *(job.target for job in plan.jobs))]
    sizes = [[size for size in _marked_sizes(text) if size] for text in texts]
    known = [size for each in sizes for size in each]
    count = sum(total // min(known) for total in memory.values()) if known else 0
    is_computed = any(
        b"device_memory" in text and not own for text, own in zip(texts, sizes, strict=True)
    )
    if is_computed or (plan.settings.device_memory and not known):
        count = max(count, _FILES_PER_DEVICE * len(memory))
    parts = _FILES_PER_DEVICE if any(job.settings.split for job in plan.jobs) else 0
    return min(count, max(len(plan.jobs), parts), MAX_JOBS)

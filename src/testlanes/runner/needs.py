"""What each job asks of the scheduler: devices, groups, and the machine to itself."""

import re
from collections.abc import Mapping
from pathlib import Path

from testlanes.model.plan import Job, Plan, Worker
from testlanes.runner.scheduler import Need
from testlanes.runner.sharing import Batch


class Needs:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # The most devices that any worker has offered.
        self.pool_size = 0
        self._slots = 0
        self._xdist_groups: dict[int, tuple[str, ...]] = {}

    def add_worker(self, worker: Worker) -> None:
        self.pool_size = max(self.pool_size, len(worker.devices))
        self._slots += worker.slots

    @property
    def group_limits(self) -> dict[str, int]:
        limits = {_lane_group(job): _lane_limit(job) for job in self._plan.jobs}
        return self._plan.groups | {name: limit for name, limit in limits.items() if limit}

    def of(self, ticket: int, job: Job, devices: int, batch: Batch | None = None) -> Need:
        groups = [job.settings.group, _lane_group(job) if _lane_limit(job) else ""]
        return Need(
            ticket=ticket,
            devices=devices,
            exclusive=job.settings.exclusive,
            groups=tuple(filter(None, groups)),
            xdist_groups=batch.xdist_groups if batch else self.xdist_groups(job) or (),
            # The parts of a split file have no group in common.
            owner=("shared", ticket) if batch else job.id,
        )

    def xdist_groups(self, job: Job) -> tuple[str, ...] | None:
        """By its text, until collection says more. None if nothing runs beside it anyway."""
        if (self._slots == 1 and not self._plan.settings.cluster) or job.survey is not None:
            return None
        if job.id not in self._xdist_groups:
            # A shared process finds all its files' at once, before any of them starts.
            text = b"" if job.settings.isolate == "slot" else _text_of(job)
            names = re.findall(rb"""xdist_group\(\s*(?:name\s*=\s*)?["']([\w -]+)["']\s*\)""", text)
            self._xdist_groups[job.id] = tuple(sorted({name.decode() for name in names}))
        return self._xdist_groups[job.id]

    def note_xdist_groups(self, found: Mapping[int, tuple[str, ...]]) -> None:
        for job, names in found.items():
            self._xdist_groups[job] = tuple(sorted({*self._xdist_groups.get(job, ()), *names}))

    def linked_xdist_groups(self, job: Job) -> tuple[str, ...]:
        """Its own, and those of every file that a chain of groups ties it to."""
        linked = set(self.xdist_groups(job) or ())
        known = set(self._xdist_groups.values()) if linked else set()
        while touching := {names for names in known if linked.intersection(names)}:
            known -= touching
            linked.update(*touching)
        return tuple(sorted(linked))

    def runs_alone(self, job: Job, devices: int) -> bool:
        """Whether only one process with its settings can run at a time."""
        if self._plan.settings.cluster:
            return self._slots == 1
        shares = self.pool_size * self._plan.settings.processes_per_device
        limits = [self._slots, _lane_limit(job), self._plan.groups.get(job.settings.group)]
        return job.settings.exclusive or 1 in limits or (devices > 0 and shares < 2 * devices)

    def may_split(self, job: Job, devices: int) -> bool:
        settings = job.settings
        # Under a spread mask, its node ids depend on the device that it gets.
        is_spread = devices > 0 and settings.has_shard_mask
        is_tied = settings.exclusive or is_spread or self._plan.groups.get(settings.group) == 1
        return settings.split and not is_tied and job.survey is None

    def uses_pool(self, job: Job) -> bool:
        return bool(job.settings.devices or self._plan.settings.cluster) and job.survey is None

    def default_need(self, job: Job) -> int:
        # Workers without devices still run what asks for none in particular.
        need = job.settings.devices_per_process
        return need if self.uses_pool(job) and (self.pool_size or need > 1) else 0

    def guess(self, job: Job) -> int:
        """Its devices, by its text. If collection disagrees, the file starts again."""
        need = self.default_need(job)
        if self.uses_pool(job) and self.pool_size:
            text = _text_of(job)
            counts = [int(it) for it in re.findall(rb"device_count\((\d+)\)", text)]
            is_for_all = re.search(rb"(?m)^pytestmark.*device_count\(\d+\)", text)
            need = max(counts if is_for_all else [need, *counts])
        return min(need, self.pool_size)


def _text_of(job: Job) -> bytes:
    try:
        return Path(job.target).read_bytes()
    except OSError:
        return b""


def _lane_group(job: Job) -> str:
    return f"lane {job.lane}"


def _lane_limit(job: Job) -> int | None:
    """A lane's own `jobs` holds like a group's limit, when other lanes give the run more."""
    settings = job.settings
    return settings.jobs or (None if settings.devices or settings.cluster else 1)

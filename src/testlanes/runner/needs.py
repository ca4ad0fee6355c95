"""What each job asks of the scheduler: devices, groups, and the machine to itself."""

import contextlib
import re
from pathlib import Path

from testlanes.model.plan import Job, Plan, Worker
from testlanes.runner.scheduler import Need


class Needs:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # The most devices that any worker has offered.
        self.pool_size = 0
        self._slots = 0

    def add_worker(self, worker: Worker) -> None:
        self.pool_size = max(self.pool_size, len(worker.devices))
        self._slots += worker.slots

    @property
    def group_limits(self) -> dict[str, int]:
        limits = {_lane_group(job): _lane_limit(job) for job in self._plan.jobs}
        return self._plan.groups | {name: limit for name, limit in limits.items() if limit}

    def of(self, ticket: int, job: Job, devices: int) -> Need:
        groups = [job.settings.group, _lane_group(job) if _lane_limit(job) else ""]
        return Need(
            ticket=ticket,
            devices=devices,
            exclusive=job.settings.exclusive,
            groups=tuple(filter(None, groups)),
        )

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
            with contextlib.suppress(OSError):
                text = Path(job.target).read_bytes()
                counts = [int(it) for it in re.findall(rb"device_count\((\d+)\)", text)]
                is_for_all = re.search(rb"(?m)^pytestmark.*device_count\(\d+\)", text)
                need = max(counts if is_for_all else [need, *counts])
        return min(need, self.pool_size)


def _lane_group(job: Job) -> str:
    return f"lane {job.lane}"


def _lane_limit(job: Job) -> int | None:
    """A lane's own `jobs` holds like a group's limit, when other lanes give the run more."""
    settings = job.settings
    return settings.jobs or (None if settings.devices or settings.cluster else 1)

"""What each job asks of the scheduler: devices, groups, and the machine to itself."""

import contextlib
import re
from pathlib import Path

from testlanes.model.plan import Job, Plan
from testlanes.runner.scheduler import Need


class Needs:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # The most devices that any worker has offered.
        self.pool_size = 0

    @property
    def group_limits(self) -> dict[str, int]:
        limits = {_lane_group(job): _lane_limit(job) for job in self._plan.jobs}
        return self._plan.groups | {name: limit for name, limit in limits.items() if limit}

    def of(self, job: Job, devices: int | None = None) -> Need:
        """Without `devices`, a guess. If collection disagrees, the file starts again."""
        groups = [job.settings.group, _lane_group(job) if _lane_limit(job) else ""]
        return Need(
            job=job.id,
            devices=self._guess_from_text(job) if devices is None else devices,
            exclusive=job.settings.exclusive,
            groups=tuple(filter(None, groups)),
        )

    def uses_pool(self, job: Job) -> bool:
        return bool(job.settings.devices or self._plan.settings.cluster) and job.survey is None

    def default_need(self, job: Job) -> int:
        # Workers without devices still run what asks for none in particular.
        need = job.settings.devices_per_process
        return need if self.uses_pool(job) and (self.pool_size or need > 1) else 0

    def _guess_from_text(self, job: Job) -> int:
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

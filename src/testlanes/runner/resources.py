"""What a run may use: this machine's slots and devices, or a cluster's."""

import importlib.util

from testlanes.config.values import MAX_JOBS
from testlanes.execute.backend import Backend, LocalBackend
from testlanes.model.errors import UsageError
from testlanes.model.plan import Plan, Worker
from testlanes.model.wording import counted
from testlanes.plan.project import Workspace
from testlanes.runner.needs import sizes_in, text_of

# Where the text shows no size, this many files may share a device.
_FILES_A_DEVICE = 16


def local_worker(workspace: Workspace, plan: Plan) -> Worker:
    found = workspace.host.find_pool(plan.settings)
    pool, slots = found.ids, 1
    packed = _files_that_fit(workspace, plan, found.memory)
    for job in plan.jobs:
        settings = job.settings
        need = settings.devices_per_process if settings.devices else 0
        if need > len(pool):
            raise UsageError(
                f"{job.path} needs {counted(need, 'device')} (devices-per-process), but the pool "
                f"has {len(pool)}: {', '.join(pool)}",
                "Widen --devices, or lower devices-per-process.",
            )
        held = (
            len(pool) * plan.settings.processes_per_device // max(need, 1)
            if settings.devices
            else 1
        )
        slots = max(slots, settings.jobs or max(held, packed))
    return Worker(slots=slots, devices=pool, memory=found.memory)


def _files_that_fit(workspace: Workspace, plan: Plan, memory: dict[str, int]) -> int:
    """At most, by the smallest `device_memory` that the suite's text has."""
    if not memory:
        return 0
    conftests = [path for listing in workspace.listings.values() for path in listing.conftests]
    texts = [text_of(path) for path in (*conftests, *(job.target for job in plan.jobs))]
    sizes = [[size for size in sizes_in(text) if size] for text in texts]
    known = [size for each in sizes for size in each]
    count = sum(total // min(known) for total in memory.values()) if known else 0
    is_computed = any(
        b"device_memory" in text and not own for text, own in zip(texts, sizes, strict=True)
    )
    if is_computed or (plan.settings.device_memory and not known):
        count = max(count, _FILES_A_DEVICE * len(memory))
    may_split = any(job.settings.split for job in plan.jobs)
    return min(count, max(len(plan.jobs), may_split * _FILES_A_DEVICE), MAX_JOBS)


def backend_for(workspace: Workspace, plan: Plan) -> tuple[Backend, int]:
    """The backend, and its slots if they are known before it opens."""
    if not plan.settings.cluster:
        worker = local_worker(workspace, plan)
        return LocalBackend(workspace.host, worker), worker.slots
    if importlib.util.find_spec("distributed") is None:
        raise UsageError(
            "--cluster needs Dask, which is not installed",
            "Install the cluster extra, here and on every worker: in a clone of testlanes, "
            "pip install '.[cluster]'. Or add Dask alone: pip install distributed.",
        )
    from testlanes.cluster.backend import ClusterBackend

    return ClusterBackend(workspace.host, plan), 0

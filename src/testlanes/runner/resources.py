"""What a run may use: this machine's slots and devices, or a cluster's."""

import importlib.util

from testlanes.execute.backend import Backend, LocalBackend
from testlanes.model.errors import UsageError
from testlanes.model.plan import Plan, Worker
from testlanes.model.wording import counted
from testlanes.plan.workspace import Workspace


def local_worker(workspace: Workspace, plan: Plan) -> Worker:
    pool = workspace.host.device_pool(plan.settings)
    slots = 1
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
        slots = max(slots, settings.jobs or held)
    return Worker(slots=slots, devices=pool)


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

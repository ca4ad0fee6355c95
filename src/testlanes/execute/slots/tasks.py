"""Turns the dispatcher's work into the lease, the node and the task of a pytest process."""

import os
from collections.abc import Sequence
from dataclasses import replace

from testlanes.child.protocol import REPORTS_SUFFIX, Assignment, Node, Part, TestTask
from testlanes.execute.host import Host
from testlanes.execute.launch.environment import Lease
from testlanes.execute.work import Opening, Unit, Work
from testlanes.model.plan import Job
from testlanes.model.settings import DEFAULT_TIMEOUT


def lease_of(work: Work, host: Host) -> Lease:
    place = work.placement
    devices = place.devices if work.capacities else None
    return Lease(work.job.settings, place.slot, devices, place.memory, host.pool)


def node_of(work: Work) -> Node | None:
    suite = work.job.suite
    # A collect-only run is a worker as a listing is, so that plugins write no report.
    node = work.node if work.job.collect_only is None else Node()
    if node is None:
        return None
    return replace(node, suite_sees_worker=not work.job.settings.no_worker_id, roles=suite.roles)


def assignment_of(unit: Unit, host: Host) -> Assignment:
    job, request, settings = unit.job, unit.request, unit.job.settings
    place, part = unit.placement, None
    if piece := job.piece:
        part = Part(indexes=piece.indexes, total=piece.total, durations=piece.durations)
    return Assignment(
        target=job.target,
        label=unit.label,
        only=request.only,
        first_only=request.first_only,
        isolate_by=settings.isolate_by if job.collect_only is None else (),
        may_prune=request.may_prune and not unit.is_shared,
        last_failed=job.last_failed,
        red_before=job.red_before,
        lane_selection=job.lane_selection,
        part=part,
        may_split=unit.may_split,
        in_pytests_order=unit.in_pytests_order,
        timeout=settings.timeout,
        startup_limit=settings.startup_limit(job.suite.timeout),
        maxfail=0 if settings.retries_tests else unit.failures_left,
        devices_per_process=unit.devices_per_process,
        granted=(len(place.devices), place.memory) if unit.may_ask_for_devices else None,
        groups_granted=unit.groups,
        reports=os.path.join(host.parts, unit.name + REPORTS_SUFFIX) if unit.is_led else "",
    )


def basetemp_of(work: Unit | Opening, host: Host) -> str:
    suite = work.job.suite
    if work.job.collect_only is not None:
        return ""
    if suite.basetemp:
        os.makedirs(suite.basetemp, exist_ok=True)
        return os.path.join(suite.basetemp, work.name)
    # The name is short, since the path of a socket in the folder has at most 107 bytes.
    name = work.label if isinstance(work, Unit) else f"shared-{work.number}"
    return os.path.join(host.tmp_paths.root(suite), name)


def task_of(work: Unit | Opening, host: Host) -> TestTask:
    job, settings, suite = work.job, work.job.settings, work.job.suite
    jobs: Sequence[Job] = work.jobs if isinstance(work, Opening) else [job]
    finish_lock = ""
    if settings.split and not settings.wrapper:
        # A shared process may have run a part of any file, so all of them take one lock.
        scope = "shared" if settings.isolate == "slot" else job.id
        finish_lock = os.path.join(host.scratch, f"finish-{scope}")
    return TestTask(
        targets=[each.target for each in jobs],
        assignment=assignment_of(work, host) if isinstance(work, Unit) else None,
        marker=job.marker,
        keyword=job.keyword,
        implicit_imports=list(dict.fromkeys(it for each in jobs for it in each.implicit_imports)),
        other_conftests=job.other_conftests,
        ends_the_suite=any(each.ends_the_suite for each in jobs),
        collect_only=job.collect_only,
        default_timeout=DEFAULT_TIMEOUT,
        timeout_method=settings.timeout_method,
        stream=job.stream,
        no_capture=job.no_capture,
        verbosity=job.verbosity,
        has_unchecked_arguments=suite.lacks_conftests,
        keep_passing_output=suite.junit_logs_passes,
        basetemp=basetemp_of(work, host),
        random_seed=suite.random_seed,
        mask=lease_of(work, host).mask,
        run_mask=settings.device_mask,
        capacities=work.capacities,
        restart_on=settings.restart_on,
        known=list(dict.fromkeys(known for each in jobs for known in each.known)),
        only_known=job.only_known,
        finish_lock=finish_lock,
        tests_began_at=host.tests_began_at,
    )

"""Finds the run to resume, holds it against this one, and carries its results over."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from testlanes.execute.host import Host
from testlanes.execute.work import Findings
from testlanes.features.resume.fingerprint import (
    Fingerprint,
    Writes,
    command_of,
    differences,
    plan_digests,
    take_fingerprint,
)
from testlanes.features.resume.progress import (
    Places,
    PlannedFile,
    Progress,
    names_in,
    read_progress,
)
from testlanes.model.plan import Job, Plan
from testlanes.model.results import Fault, FileResult, Status
from testlanes.model.wording import counted
from testlanes.plan.project import Project
from testlanes.runner.repeats import repeated
from testlanes.runner.state import Tally
from testlanes.store.files import load_state
from testlanes.store.runs import runs_in
from testlanes.system import paths, system

_NAMED = 5
# A file is given up when it alone was running this often as the runner ended.
_ENDS_ALONE = 2


@dataclass
class Carried:
    """What a run takes from the one that it resumes. Nothing, without `earlier`."""

    earlier: Progress | None = None
    fingerprint: Fingerprint | None = None
    # Absolute paths that tests have written.
    written: set[str] = field(default_factory=set)
    files: dict[int, PlannedFile] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    # For the start of the run, and for its summary.
    notes: list[str] = field(default_factory=list)

    def owed(self, all_rounds: Plan) -> Plan:
        if self.earlier is None:
            return all_rounds
        jobs = [self._as_owed(job) for job in all_rounds.jobs if job.id not in self.tally.files]
        jobs.sort(key=lambda job: self.files[job.id].is_suspect)
        return replace(all_rounds, jobs=tuple(jobs))

    def move_in(self, places: Places, host: Host) -> None:
        """Copies the logs and the parts of its files. The run's clock goes on from the earlier."""
        if self.earlier is None:
            return
        old = self.earlier.places
        _copy_parts(self.tally, old.parts, places.parts)
        for job, file in self.tally.files.items():
            attempts = tuple(it.with_logs_in(places.run.logs.as_posix()) for it in file.attempts)
            self.tally.files[job] = replace(file, attempts=attempts)
            for new in {
                Path(it) for a in attempts for it in (a.log, *a.rank_logs, a.artifacts) if it
            }:
                _copy(old.run.logs / new.name, new)
        host.began -= self.earlier.duration
        if (old_root := self.earlier.header.outline.root) != paths.slashed(host.root):
            host.path_aliases[old_root] = host.root

    def _as_owed(self, job: Job) -> Job:
        assert self.earlier is not None
        job = replace(job, failed_before=tuple(self.earlier.failures.get(job.id, {}).values()))
        if not self.files[job.id].is_suspect:
            return job
        isolate = "file" if job.settings.isolate == "slot" else job.settings.isolate
        settings = replace(job.settings, exclusive=True, isolate=isolate)
        return replace(job, settings=settings, is_urgent=False)


def plan_resuming(
    project: Project, host: Host, make_plan: Callable[[bool], Plan]
) -> tuple[Plan, Carried]:
    """`make_plan` is told whether `--lf` and `--changed` are to follow the history."""
    earlier = _run_to_resume(project)

    def afresh(*notes: str) -> tuple[Plan, Carried]:
        # Whoever passes --resume expects a kill, however early.
        plan = make_plan(True)
        return plan, Carried(fingerprint=take_fingerprint(plan), notes=list(notes))

    if earlier is None:
        return afresh()
    plan = _with_files_of(earlier, make_plan(False), project)
    digests, before = plan_digests(project, repeated(plan)), earlier.header.plan
    found = [f"{name} differs" for name in digests if digests[name] != before.get(name)]
    carried = Carried(earlier, take_fingerprint(plan))
    found += _differences_of_code(project, host, plan, carried)
    if found:
        more = f"; and {len(found) - _NAMED:,} more" * (len(found) > _NAMED)
        named = "; ".join(found[:_NAMED]) + more
        return afresh(f"--resume cannot carry the last run over, and runs everything: {named}")
    _take_results(carried, earlier)
    return plan, carried


def _run_to_resume(project: Project) -> Progress | None:
    """The last of this command, or else the last of all, to say how that one differs."""
    command = command_of(project, project.sources.invocation)
    runs = [run for run in runs_in(project.root) if Places(run).command.exists()]
    alike = [run for run in runs if load_state(Places(run).command, str) == command]
    for run in (alike or runs)[-1:]:
        return None if run.is_live else read_progress(run)
    return None


def _with_files_of(earlier: Progress, plan: Plan, project: Project) -> Plan:
    """The earlier run has itself changed the history by which those options chose its files."""
    if not (plan.settings.changed or project.sources.invocation.last_failed):
        return plan
    files, outline = earlier.header.files, earlier.header.outline
    jobs = [replace(it, last_failed=files[it.id].last_failed) for it in plan.jobs if it.id in files]
    return replace(plan, jobs=tuple(jobs), left_out=outline.left_out, lanes=outline.lanes)


def _differences_of_code(project: Project, host: Host, plan: Plan, carried: Carried) -> list[str]:
    assert carried.earlier and carried.fingerprint
    earlier, root = carried.earlier, project.root
    before = load_state(earlier.places.fingerprint, Fingerprint)
    if before is None:
        has_results = earlier.final or earlier.failures
        return ["it was cut short before it had noted its sources"] if has_results else []
    old_root = earlier.header.outline.root
    names = [paths.relative(path, old_root) for path in names_in(earlier.places.written)]
    seen = {os.path.normpath(os.path.join(root, name)) for name in names}
    seen |= {*names_in(host.list_of_writes), *own_outputs(project)}
    writes = Writes(root, seen, earlier.header.began_at, earlier.alive_at)
    found, excused = differences(plan, before, carried.fingerprint, writes)
    guessed = [it for it in excused if os.path.normpath(os.path.join(root, it)) not in seen]
    carried.written = seen | {os.path.normpath(os.path.join(root, name)) for name in guessed}
    if guessed:
        carried.notes.append(f"--resume takes {_few(guessed)} for what the tests have written")
    return found


def own_outputs(project: Project) -> Iterator[str]:
    sources = project.sources
    settings = sources.run_settings(sources.selected_lanes()[0])
    yield from filter(None, [settings.json, settings.junit_xml, settings.html])
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            yield from filter(os.path.isabs, [system.own.path_of(descriptor)])


def _take_results(carried: Carried, earlier: Progress) -> None:
    tally, owed = carried.tally, earlier.header.files.keys() - earlier.final.keys()
    tally.files = {job: earlier.finished[job] for job in earlier.final}
    tally.findings, tally.problems = dict(earlier.final), earlier.problems[:]
    failures = sum(map(len, earlier.failures.values()))
    tests = sum(len(file.tests) for file in tally.files.values())
    carried.notes.append(
        f"--resume carried over {counted(len(tally.files), 'file')} with {counted(tests, 'test')}"
        + f", and {counted(failures, 'failure')} of other files," * bool(failures)
        + f" from the run of {earlier.header.outline.started_at}, which still owed "
        + counted(len(owed), "file")
    )
    for job, file in earlier.header.files.items():
        if job in earlier.running:
            file = _after_its_end(file, earlier.stopped_by_hand, is_only=len(owed) == 1)
        carried.files[job] = file
        if job in owed and file.ends_alone >= _ENDS_ALONE:
            tally.files[job], tally.findings[job] = _given_up(file, earlier, job), Findings()
    if last := [
        carried.files[job].path
        for job in sorted(owed - tally.files.keys())
        if carried.files[job].is_suspect
    ]:
        carried.notes.append(
            f"run last and alone, since the runner ended while they ran: {_few(last)}"
        )


def _after_its_end(file: PlannedFile, stopped_by_hand: bool | None, is_only: bool) -> PlannedFile:
    if stopped_by_hand:
        return file
    has_died = stopped_by_hand is None
    # After the others, a file may merely have had too little of a job's time left.
    was_alone = file.is_suspect and (has_died or is_only)
    return replace(
        file,
        deaths=file.deaths + has_died,
        stops=file.stops + (not has_died),
        ends_alone=file.ends_alone + was_alone,
    )


def _given_up(file: PlannedFile, earlier: Progress, job: int) -> FileResult:
    message = (
        f"the runner has ended {file.deaths + file.stops} times while it ran, and twice with "
        "nothing else running. It may take the machine down, or need longer than the job has"
    )
    failures = earlier.failures.get(job, {}).values()
    return FileResult(
        path=file.path,
        lane=file.lane,
        status=Status.CRASHED,
        duration=0,
        attempts=(),
        tests=tuple(replace(test, attempt=None, earlier=()) for test in failures),
        fault=Fault(status=Status.CRASHED, message=message),
    )


def _copy_parts(tally: Tally, old: Path, new: Path) -> None:
    """A shared process's number starts with 0. It gains another, so that no new one has it."""
    renamed = {
        Path(it.log).stem: Path(it.log).stem
        for file in tally.files.values()
        for it in file.attempts
    }
    for findings in tally.findings.values():
        names = [re.split(r"[/\\]", part)[-1] for part in findings.parts]
        renamed |= {name: re.sub(r"\.(0\d+)$", r".0\1", name) for name in names}
        findings.parts = [str(new / renamed[name]) for name in names]
    for path in old.glob("*"):
        stems = (path.name[: dot.start()] for dot in re.finditer(r"\.", path.name))
        if stem := next(filter(renamed.__contains__, stems), None):
            _copy(path, new / (renamed[stem] + path.name.removeprefix(stem)))


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    elif source.exists():
        shutil.copyfile(source, target)


def _few(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:_NAMED]) + f", and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)

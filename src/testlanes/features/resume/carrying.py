"""Finds the run to resume, compares it with this one, and carries its results over."""

import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from testlanes.execute.facts.verdict import Verdict
from testlanes.execute.work import Findings
from testlanes.features.resume.fingerprint import (
    Difference,
    Fingerprint,
    RunTimes,
    command_digest,
    differences_of_files,
    differences_of_packages,
    differences_of_plans,
    plan_digests,
    take_fingerprint,
)
from testlanes.features.resume.outputs import note_outputs, outputs_of_runs
from testlanes.features.resume.progress import (
    FORMAT,
    PlannedFile,
    ProgressPaths,
    SavedProgress,
    read_progress,
)
from testlanes.features.resume.sources import MOST_FILES, FileState, SourceFiles
from testlanes.model.plan import Job, Plan
from testlanes.model.results import Fault, Status
from testlanes.model.wording import counted
from testlanes.plan.project import Project
from testlanes.runner.attempts import Entry
from testlanes.runner.repeats import repeated
from testlanes.runner.state import Tally
from testlanes.store.files import load_state
from testlanes.store.runs import RunFolder, runs_in
from testlanes.system import paths

_MAX_NAMED = 5
# A file is given up when it alone was running this often as the runner ended.
_MAX_ENDS_ALONE = 2
_GONE = FileState(0, 0, 0, 0)
_ADVICE = {
    "changed-ignore": "a file that no test reads in changed-ignore",
    "resume-ignore-env": "a variable that does not matter in resume-ignore-env",
}


@dataclass
class Carried:
    """What a run takes from the one that it resumes. `earlier` is None if it resumes none."""

    earlier: SavedProgress | None = None
    sources: SourceFiles | None = None
    fingerprint: Fingerprint | None = None
    # The current state of the modules and libraries that the earlier run's processes had loaded.
    loaded: dict[str, FileState] = field(default_factory=dict)
    files: dict[int, PlannedFile] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    # Shown at the start of the run, and again in its summary.
    notes: list[str] = field(default_factory=list)

    def owed(self, all_rounds: Plan) -> Plan:
        """Returns the plan without the jobs that are carried over, and with the suspects last."""
        if self.earlier is None:
            return all_rounds
        remaining = [job for job in all_rounds.jobs if job.id not in self.tally.files]
        remaining.sort(key=lambda job: self.files[job.id].is_suspect)
        return replace(all_rounds, jobs=tuple(map(self._isolated_if_suspect, remaining)))

    @property
    def seconds(self) -> float:
        return self.earlier.duration if self.earlier else 0

    def other_roots(self, root: str) -> list[str]:
        """Returns the root of the earlier run, if that was another folder."""
        earlier_roots = [self.earlier.header.outline.root] if self.earlier else []
        return [it for it in earlier_roots if it != paths.slashed(root)]

    def copy_files_to(self, places: ProgressPaths) -> None:
        """Copies the logs and the parts of the files that are carried over into the new run."""
        if self.earlier is None:
            return
        old = self.earlier.places
        _copy_parts(self.tally, old.parts, places.parts)
        for job, file in self.tally.files.items():
            attempts = tuple(it.with_logs_in(places.run.logs.as_posix()) for it in file.attempts)
            self.tally.files[job] = replace(file, attempts=attempts)
            named = {path for it in attempts for path in (it.log, *it.rank_logs, it.artifacts)}
            for new in map(Path, filter(None, named)):
                _copy(old.run.logs / new.name, new)

    def _isolated_if_suspect(self, job: Job) -> Job:
        if not self.files[job.id].is_suspect:
            return job
        isolate = "file" if job.settings.isolate == "slot" else job.settings.isolate
        settings = replace(job.settings, exclusive=True, isolate=isolate)
        return replace(job, settings=settings, is_urgent=False)


class _CannotCarry(Exception):
    """Raised with the reason why the earlier run's results cannot be carried over."""


def plan_resuming(project: Project, make_plan: Callable[[bool], Plan]) -> tuple[Plan, Carried]:
    """Returns the plan, and what it carries over from a run that was cut short.

    The argument of `make_plan` says whether `--lf` and `--changed` are to follow the history.
    """
    notes = []
    if cut_short := [run for run in runs_in(project.root) if run.progress.exists()]:
        try:
            return _resume(project, make_plan(False), cut_short)
        except _CannotCarry as why:
            notes.append(f"--resume cannot carry the last run over, and runs everything: {why}")
    # The fingerprint is taken now, since under --resume a kill may come at any time.
    sources = SourceFiles(plan := make_plan(True))
    return plan, Carried(sources=sources, fingerprint=take_fingerprint(plan, sources), notes=notes)


def _resume(project: Project, plan: Plan, cut_short: list[RunFolder]) -> tuple[Plan, Carried]:
    earlier = _run_to_resume(command_digest(project, plan), cut_short)
    plan = _with_files_of(earlier, plan, project)
    sources = SourceFiles(plan)
    carried = Carried(earlier, sources, take_fingerprint(plan, sources))
    note_outputs(plan)
    found = differences_of_plans(earlier.header.plan, plan_digests(project, repeated(plan)))
    differences, touched = _differences_of_code(plan, carried)
    found += differences
    if not all(difference.is_uncertain for difference in found):
        raise _CannotCarry(_describe(found))
    finished = set(earlier.final)
    if found:
        finished = set()
    elif touched:
        finished &= earlier.vouched
        doubts = [f"{name} may have changed and changed back" for name in touched]
        found = [Difference(text, "changed-ignore") for text in doubts]
    if again := len(earlier.final) - len(finished):
        files = counted(again, "finished file")
        carried.notes.append(f"--resume runs {files} again: {_describe(found)}")
    _take_results(carried, earlier, finished)
    return plan, carried


def _run_to_resume(command: str, cut_short: list[RunFolder]) -> SavedProgress:
    """Returns the last run of this command; or else of any, to tell the user what differs."""
    resumable = [run for run in cut_short if run.command.exists()]
    runs = [run for run in resumable if load_state(run.command, str) == command]
    if not runs:
        runs = [run for run in resumable if not run.is_live] or cut_short
    run = runs[-1]
    if run.is_live:
        raise _CannotCarry("it is still going")
    progress = read_progress(run)
    if progress is None:
        raise _CannotCarry("its records cannot be read")
    if progress.header.format != FORMAT:
        raise _CannotCarry("another version of run-tests has recorded it")
    if run not in resumable:
        raise _CannotCarry("a later run has taken its place")
    return progress


def _with_files_of(earlier: SavedProgress, plan: Plan, project: Project) -> Plan:
    """Takes over that run's choice by `--lf` or `--changed`, whose history it has since changed."""
    if not (plan.settings.changed or project.sources.invocation.last_failed):
        return plan
    files, outline = earlier.header.files, earlier.header.outline
    jobs = [replace(it, last_failed=files[it.id].last_failed) for it in plan.jobs if it.id in files]
    return replace(plan, jobs=tuple(jobs), left_out=outline.left_out, lanes=outline.lanes)


def _differences_of_code(plan: Plan, carried: Carried) -> tuple[list[Difference], list[str]]:
    """Returns the differences, and the files that were written or copied since that run."""
    earlier, sources, now = carried.earlier, carried.sources, carried.fingerprint
    assert earlier and sources and now
    before = load_state(earlier.places.fingerprint, Fingerprint)
    if before is None:
        text = "it was cut short before it had noted its sources"
        return [Difference(text, is_uncertain=True)], []
    if before.files is None or now.files is None:
        text = f"the checkout has more than {MOST_FILES:,} files"
        return [Difference(text, "changed-ignore", is_uncertain=True)], []
    loaded = _loaded_states(earlier, sources)
    carried.loaded = sources.states_of(loaded)
    written = map(PurePath, outputs_of_runs(plan.root))
    outputs = {it.as_posix() for path in written for it in (path, *path.parents)}
    listed = {name: it for name, it in before.files.items() if not sources.is_ignored(name)}
    old = {name: it for name, it in (loaded | listed).items() if name not in outputs}
    # A folder that is no longer empty is not listed, but is still there.
    present = sources.states_of(old.keys() - now.files.keys()) | now.files
    new = {name: it for name, it in present.items() if name not in outputs}
    run = RunTimes(earlier.header.began_at, earlier.header.tests_began_at, earlier.alive_at)
    found = list(differences_of_packages(before.packages, now.packages))
    found += differences_of_files(sources, old, new, run)
    touched = [name for name in old if name in new and old[name].stamp != new[name].stamp]
    return found, [name for name in sorted(touched) if not sources.is_ignored(name)]


def _loaded_states(earlier: SavedProgress, sources: SourceFiles) -> dict[str, FileState]:
    """Returns what the run had loaded. A file that it never noted must be older than the run."""
    names = map(sources.name_of, earlier.unnoted)
    return {name: sources.state_of(name) or _GONE for name in names} | earlier.noted


def _describe(found: Sequence[Difference]) -> str:
    text = _first_few([difference.text for difference in found], "; ")
    if advice := dict.fromkeys(_ADVICE[it.setting] for it in found if it.setting):
        text += f". Name {', or '.join(advice)}."
    return text


def _take_results(carried: Carried, earlier: SavedProgress, whole: set[int]) -> None:
    """Takes the results of the jobs in `whole`, and only the red facts of the others."""
    tally, owed = carried.tally, earlier.header.files.keys() - whole
    tally.carried = {job: earlier.entries[job] for job in whole}
    tally.carried |= {job: earlier.red_facts(job) for job in owed}
    tally.files = {job: earlier.result(job) for job in earlier.final if job in whole}
    tally.findings = {job: earlier.final[job] for job in tally.files}
    tally.problems = earlier.problems[:]
    red = [entry.facts for job in owed for entry in tally.carried[job]]
    failures = sum(len(facts.tests) + len(facts.faults) for facts in red)
    tests = sum(len(file.tests) for file in tally.files.values())
    taken = f"{counted(len(tally.files), 'file')} with {counted(tests, 'test')}"
    if failures:
        taken += f", and {counted(failures, 'failure')} of other files,"
    carried.notes.append(
        f"--resume carried over {taken} from the run of {earlier.header.outline.started_at}, "
        f"which still owed {counted(len(owed), 'file')}"
    )
    for job, file in earlier.header.files.items():
        if job in earlier.running:
            file = _count_end(file, earlier.stopped_by_hand, is_only=len(owed) == 1)
        carried.files[job] = file
        if job in owed and file.ends_alone >= _MAX_ENDS_ALONE:
            tally.carried[job].append(_give_up_entry(file))
            tally.files[job] = earlier.result_from(job, tally.carried[job], "")
            tally.findings[job] = Findings()
    last = [carried.files[job] for job in sorted(owed - tally.files.keys())]
    if suspects := dict.fromkeys(file.path for file in last if file.is_suspect):
        names = _first_few(list(suspects), ", ")
        carried.notes.append(f"run last and alone, since the runner ended while they ran: {names}")


def _count_end(file: PlannedFile, stopped_by_hand: bool | None, is_only: bool) -> PlannedFile:
    if stopped_by_hand:
        return file
    has_died = stopped_by_hand is None
    # A suspect that ran after other files may merely have met a time limit that they had used up.
    was_alone = file.is_suspect and (has_died or is_only)
    return replace(
        file,
        deaths=file.deaths + has_died,
        stops=file.stops + (not has_died),
        ends_alone=file.ends_alone + was_alone,
    )


def _give_up_entry(file: PlannedFile) -> Entry:
    message = (
        f"the runner has ended {file.deaths + file.stops} times while it ran, and twice with "
        "nothing else running. It may take the machine down, or need longer than the job has"
    )
    fault = Fault(status=Status.CRASHED, message=message)
    return Entry(facts=Verdict(selected=None, faults=(fault,)))


def _copy_parts(tally: Tally, old: Path, new: Path) -> None:
    """Copies what the carried files' processes wrote for merging, such as coverage data.

    A shared process's number starts with 0, and gains another so that it clashes with no new one.
    """
    logs = [attempt.log for file in tally.files.values() for attempt in file.attempts]
    renamed = {Path(log).stem: Path(log).stem for log in logs}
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


def _first_few(items: list[str], separator: str) -> str:
    if len(items) > _MAX_NAMED:
        items = [*items[:_MAX_NAMED], f"and {len(items) - _MAX_NAMED:,} more"]
    return separator.join(items)

"""`--changed`: which files were green, and would now run with the very same inputs."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from testlanes import variables
from testlanes.config.patterns import Patterns
from testlanes.execute.host import Host
from testlanes.features.changed.cache_keys import CacheKeys
from testlanes.features.changed.records import Damaged, Record, Records
from testlanes.model.digests import digest
from testlanes.model.plan import Job, Listing
from testlanes.model.results import UNCHANGED, LeftOut
from testlanes.model.wording import counted
from testlanes.plan.choice import Choice
from testlanes.plan.lister import Lister
from testlanes.plan.planner import options_of_job
from testlanes.plan.project import Project
from testlanes.store import states
from testlanes.store.history import History
from testlanes.store.states import Checkout, States, is_within
from testlanes.system import system

_CHANGE_MESSAGES = {
    states.FILE: "{} changed",
    states.PRESENCE: "{} appeared or went",
    states.LISTING: "the folder {} has other files",
    states.MODULE: "a module {} appeared or went",
    states.VARIABLE: "the variable {} changed",
    states.LIBRARIES: "it loads native code, and the libraries in {} changed",
}
_NO_RECORD = "there is no record of a green run"


def leave_out_unchanged(
    project: Project,
    host: Host,
    lister: Lister,
    choices: list[Choice],
    jobs: list[Job],
    history: History,
    notes: list[str],
) -> list[Job]:
    """Returns the jobs that must run. Adds the others to their lane's `left_out`."""
    changes = _Changes(project, host, lister, history)
    changed = []
    for choice in choices:
        in_lane = [job for job in jobs if job.lane == choice.scope.lane]
        own = [replace(job, suite=options_of_job(project, lister, job)) for job in in_lane]
        for job, (judged, tests) in zip(in_lane, changes.judge(own, choice.listing), strict=True):
            if judged.changed_because:
                changed.append(replace(judged, suite=job.suite))
                continue
            reason = "it was green, and its inputs are the same"
            left = LeftOut(path=job.path, lane=job.lane, step=UNCHANGED, reason=reason, tests=tests)
            choice.left_out.append(left)
    for why in sorted({_why_it_always_runs(job) for job in changed} - {""}):
        notes.append(f"--changed runs files that may be unchanged, because {why}")
    causes = Counter(job.changed_because for job in changed if not _why_it_always_runs(job))
    del causes[_NO_RECORD]
    if causes:
        why, count = causes.most_common(1)[0]
        more = " `list --changed --why` has each file's reason." if len(changed) > count else ""
        notes.append(f"--changed runs {counted(count, 'file')} for this reason: {why}.{more}")
    return changed


class _Changes:
    def __init__(self, project: Project, host: Host, lister: Lister, history: History) -> None:
        self._project, self._lister, self._history = project, lister, history
        self._states = States(project.root, variables.inherited())
        self._records = Records(project.root)
        self._checkout = Checkout(project.root, self._states)
        self._change_in = functools.cache(self._find_change_in)
        self._unnamed_change = functools.cache(self._find_unnamed_change)
        self._cache_keys = CacheKeys(project, host, self._states)

    def judge(self, jobs: Sequence[Job], listing: Listing) -> list[tuple[Job, int]]:
        """Returns each job of a lane with its `changed_because`, and its recorded test count.

        Files that share processes may affect each other, so they run all together or not at all.
        So do the files that a lead judges as a whole.
        """
        judge = listing.options.lead.judge
        grouped = {job.path for job in jobs if judge or job.settings.isolate == "slot"}
        link = f"{judge} judges it together" if judge else "it may share a process"
        group_key = {"the set of files that run together": digest(sorted(grouped))}
        judged = []
        for job in jobs:
            key = self._cache_keys.of(job, listing) | (group_key if job.path in grouped else {})
            why, tests = self._why_it_runs(job, key)
            judged.append((replace(job, cache_key=key, changed_because=why), tests))
        running = [job.path for job, _ in judged if job.path in grouped and job.changed_because]
        for index, (job, tests) in enumerate(judged):
            if running and job.path in grouped and not job.changed_because:
                why = f"{link} with {running[0]}, which runs"
                judged[index] = replace(job, changed_because=why), tests
        return judged

    def _why_it_runs(self, job: Job, cache_key: dict[str, str]) -> tuple[str, int]:
        """Returns the reason, or "" for an unchanged file; and the recorded test count."""
        try:
            record = self._records.of(job)
            if why := _why_it_always_runs(job):
                return why, 0
            if record and record.reason_not_to_cache:
                return record.reason_not_to_cache, 0
            if record is None or self._history.is_red(job.lane, job.path):
                return _NO_RECORD, 0
            if differences := cache_key.items() ^ record.cache_key.items():
                return f"{min(name for name, _ in differences)} changed", record.tests
            if changes := list(filter(None, map(self._change_in, record.sets))):
                return changes[0], record.tests
            return self._native_change(job, record), record.tests
        except Damaged:
            return "its record is damaged", 0

    def _find_change_in(self, name: str) -> str:
        for key, state in self._records.inputs(name).items():
            if self._states.of(key) != state:
                kind, _, subject = key.partition(" ")
                if key == f"{states.VARIABLE} {states.EVERY_VARIABLE}":
                    return "it reads the whole environment, and a variable changed"
                return _CHANGE_MESSAGES[kind].format(subject.removeprefix("<root>/"))
        return ""

    def _native_change(self, job: Job, record: Record) -> str:
        if not record.checkout:
            return ""
        if not (path := self._unnamed_change(record.checkout, job.settings.changed_ignore)):
            return ""
        return (
            f"it loads native code, which may read {path}, and that changed. Declare what it "
            "reads in `inputs`, or add that file to `changed-ignore`"
        )

    def _find_unnamed_change(self, name: str, ignored: tuple[str, ...]) -> str:
        """Returns the first changed file of the checkout that no record names, or ""."""
        before, now = self._records.inputs(name), self._checkout.snapshot(ignored)
        for key in sorted({key for key, _ in before.items() ^ now.items()}):
            path = key.partition(" ")[2]
            # A file that `changed-ignore` has since hidden is missing from `now`, but not gone.
            is_ignored = key not in now and os.path.lexists(self._states.local(path))
            if not is_ignored and not self._is_named(self._states.local(path)):
                return path.removeprefix("<root>/")
        return ""

    def _is_named(self, path: str) -> bool:
        """Whether the file's readers are known, so that a change to it runs only those."""
        config, relative = self._project.config, self._project.relative(path)
        layers = [config.top, *config.lanes.values(), *(it.layer for it in config.overrides)]
        is_declared = any(Patterns(it["inputs"]).match(relative) for it in layers if "inputs" in it)
        read, written = self._named
        # A library may be opened by native code although another file has loaded it too.
        is_read = path in read and not states.LIBRARY.fullmatch(path)
        return is_declared or is_read or is_within(path, written)

    @functools.cached_property
    def _named(self) -> tuple[set[str], set[str]]:
        """The files that tests and runs have read, and those that they have written."""
        by_kind: dict[str, set[str]] = defaultdict(set)
        for kind, _, name in (key.partition(" ") for key in self._records.keys_of_all()):
            by_kind[kind].add(self._states.local(name))
        ini_files = [listing.options.ini_file for listing in self._lister.listings]
        configs = {str(self._project.config.path), *ini_files}
        reports = {self._states.local(f"<root>/{name}") for name in self._records.reports()}
        return by_kind[states.FILE] | configs, by_kind[states.OUTPUT] | reports


def _why_it_always_runs(job: Job) -> str:
    if job.settings.cluster:
        return "inputs are not followed on a cluster"
    if job.settings.wrapper:
        return "the inputs of a wrapper are not followed"
    if job.piece:
        return "shards divide the file"
    if job.suite.has_coverage_gate or job.suite.max_warnings is not None:
        return "a limit on coverage or warnings needs every file"
    return system.lacks.get("changed", "")

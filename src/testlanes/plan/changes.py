"""`--changed`: which files were green, and would now run with the very same inputs."""

import dataclasses
import functools
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from testlanes.child.protocol import BY_PRODUCTS, names_in_folder
from testlanes.config.patterns import Patterns
from testlanes.execute.environment import inherited_environment
from testlanes.model.plan import Job, Listing
from testlanes.plan.workspace import Workspace
from testlanes.store import states
from testlanes.store.history import History
from testlanes.store.records import Damaged, Records
from testlanes.store.states import States, digest
from testlanes.system import system

# They choose files, or say how fast and where to report; or they count in another way.
_NOT_OF_THE_OUTCOME = {
    *("paths", "exclude_paths", "marker", "k", "filter", "exclude", "include_files", "no_prescan"),
    *(
        "no_skip_list",
        "changed",
        "inputs",
        "allow_empty",
        "expect_tests",
        "watch",
        "durations_from",
    ),
    *("jobs", "run_timeout", "repeat", "retries", "fail_on_flaky", "maxfail", "devices"),
    *("cluster_source", "cluster_timeout", "junit_xml", "json", "html", "color", "keep_runs"),
}
_WORDS = {
    states.FILE: "{} changed",
    states.PRESENCE: "{} appeared or went",
    states.LISTING: "the folder {} has other files",
    states.MODULE: "a module {} appeared or went",
    states.VARIABLE: "the variable {} changed",
}


class Changes:
    def __init__(self, workspace: Workspace, history: History) -> None:
        self._workspace, self._history = workspace, history
        self._states = States(workspace.root, inherited_environment())
        self._records = Records(workspace.root)
        self._change_in = functools.cache(self._find_change_in)
        self._of_settings: dict[int, dict[str, str]] = {}
        self._of_listing: dict[int, dict[str, str]] = {}

    def judge(self, jobs: Sequence[Job], listing: Listing) -> list[tuple[Job, int]]:
        """Each job of a lane, with why it runs, if it does; and how many tests it had.

        Files that share processes may spoil each other, so they run all together or not at all.
        """
        sharing = {job.path for job in jobs if job.settings.isolate == "slot"}
        company = {"the set of files that share its process": digest(sorted(sharing))}
        judged = [self._judge(job, listing, company if job.path in sharing else {}) for job in jobs]
        running = [job.path for job, _ in judged if job.path in sharing and job.changed_because]
        for index, (job, tests) in enumerate(judged):
            if running and job.path in sharing and not job.changed_because:
                why = f"it may share a process with {running[0]}, which runs"
                judged[index] = replace(job, changed_because=why), tests
        return judged

    def _judge(self, job: Job, listing: Listing, company: dict[str, str]) -> tuple[Job, int]:
        job = replace(job, circumstances=self._circumstances(job, listing) | company)
        try:
            record = self._records.of(job)
            if why := cannot_be_left_out(job) or (record and record.doubt):
                return replace(job, changed_because=why), 0
            if record is None or self._history.is_red(job.lane, job.path):
                return replace(job, changed_because="there is no record of a green run"), 0
            differences = job.circumstances.items() ^ record.circumstances.items()
            whys = [f"{name} changed" for name in sorted({name for name, _ in differences})]
            whys = whys or list(filter(None, map(self._change_in, record.sets)))
        except Damaged:
            return replace(job, changed_because="its record is damaged"), 0
        return replace(job, changed_because=next(iter(whys), "")), record.tests

    def _find_change_in(self, name: str) -> str:
        for key, state in self._records.inputs(name).items():
            if self._states.of(key) != state:
                kind, _, subject = key.partition(" ")
                if key == f"{states.VARIABLE} {states.EVERY_VARIABLE}":
                    return "it reads the whole environment, and a variable changed"
                return _WORDS[kind].format(subject.removeprefix("<root>/"))
        return ""

    def _circumstances(self, job: Job, listing: Listing) -> dict[str, str]:
        """Digests, each by words that a user knows it by."""
        settings = job.settings
        if id(settings) not in self._of_settings:
            self._of_settings[id(settings)] = dict(self._settings_of(job))
        if id(listing) not in self._of_listing:
            self._of_listing[id(listing)] = dict(self._surroundings(listing))
        node_ids = [
            it.partition("::")[2] for it in job.arguments if it.startswith(f"{job.target}::")
        ]
        selection = job.marker, job.keyword, node_ids, job.last_failed
        helpers = job.borrowed_imports, job.other_conftests
        own = {
            "the selection": digest(selection),
            "what other files import for it": digest(helpers),
        }
        return self._of_settings[id(settings)] | self._of_listing[id(listing)] | own

    def _settings_of(self, job: Job) -> Iterator[tuple[str, str]]:
        settings = job.settings
        for field in dataclasses.fields(settings):
            value = getattr(settings, field.name)
            if field.name not in _NOT_OF_THE_OUTCOME and value != field.default:
                yield f"the setting {field.name.replace('_', '-')}", self._digest(value)
        yield "whether there is a pool of devices", digest(bool(settings.devices))
        if settings.split or settings.isolate == "slot":
            # It decides which tests meet in one process.
            yield "the number of jobs", digest(settings.jobs)
        if settings.inputs:
            patterns = Patterns(settings.inputs)
            for path in filter(patterns.match, self._project_files):
                yield path, self._states.of(f"{states.FILE} <root>/{path}")

    def _surroundings(self, listing: Listing) -> Iterator[tuple[str, str]]:
        workspace, suite = self._workspace, listing.options
        interpreter = workspace.host.interpreter
        yield "the interpreter", digest([sys.version, platform.machine(), interpreter])
        yield "the current folder", self._digest(workspace.sources.cwd)
        sites = [it for it in suite.sys_path if it.endswith("-packages") and os.path.isdir(it)]
        yield "the installed packages", digest([names_in_folder(site) for site in sites])
        yield "pytest's options", self._digest(suite.selectors)
        if suite.ini_file:
            ini = f"{states.FILE} {self._states.portable(suite.ini_file)}"
            yield workspace.relative(suite.ini_file), self._states.of(ini)
        yield "the set of conftests that load at the start", self._digest(listing.initial_conftests)

    def _digest(self, value: object) -> str:
        return digest(self._states.without_places(repr(value)))

    @functools.cached_property
    def _project_files(self) -> list[str]:
        """Those that git ignores too, since a build's output may be an input."""
        files = []
        for folder, folders, names in os.walk(self._workspace.root):
            if "pyvenv.cfg" in names:
                folders.clear()
            folders[:] = sorted(set(folders) - {".git", *BY_PRODUCTS})
            files += [self._workspace.relative(os.path.join(folder, name)) for name in names]
        return sorted(files)


def cannot_be_left_out(job: Job) -> str:
    if job.settings.cluster:
        return "inputs are not followed on a cluster"
    if job.settings.wrapper:
        return "the inputs of a wrapper are not followed"
    if job.piece:
        return "shards divide the file"
    if job.suite.has_coverage_gate or job.suite.max_warnings is not None:
        return "a limit on coverage or warnings needs every file"
    return system.lacks.get("changed", "")

"""`--changed`: which files were green, and would now run with the very same inputs."""

import contextlib
import dataclasses
import functools
import glob
import os
import platform
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from testlanes import variables
from testlanes.child.protocol import holds_here, names_in_folder
from testlanes.config.patterns import Patterns
from testlanes.devices.vendors import VENDORS, ToolFailed
from testlanes.execute.host import Host
from testlanes.features.changed.records import Damaged, Record, Records
from testlanes.model.control import RunCommand
from testlanes.model.digests import digest
from testlanes.model.plan import Job, Listing
from testlanes.model.results import UNCHANGED, LeftOut
from testlanes.model.settings import Settings
from testlanes.model.wording import counted
from testlanes.plan.choice import Choice
from testlanes.plan.lister import Lister
from testlanes.plan.planner import own_options
from testlanes.plan.project import Project
from testlanes.store import states
from testlanes.store.history import History
from testlanes.store.states import Checkout, States, files_below, is_within
from testlanes.system import system

# They choose files, or say how fast and where to report; or they count in another way.
_SETTINGS_NOT_IN_KEY = {
    *("paths", "exclude_paths", "marker", "k", "filter", "exclude", "include_files", "no_prescan"),
    *("no_skip_list", "changed", "changed_ignore", "inputs", "allow_empty", "expect_tests"),
    *("watch", "durations_from", "resume", "resume_ignore_env"),
    *("jobs", "run_timeout", "repeat", "retries", "fail_on_flaky", "maxfail", "devices"),
    *("retry_on", "retry_match", "retry_delay", "device_free_timeout"),
    *("cluster_source", "cluster_timeout", "junit_xml", "json", "html", "color", "keep_runs"),
}
_CHANGE_MESSAGES = {
    states.FILE: "{} changed",
    states.PRESENCE: "{} appeared or went",
    states.LISTING: "the folder {} has other files",
    states.MODULE: "a module {} appeared or went",
    states.VARIABLE: "the variable {} changed",
    states.LIBRARIES: "it loads native code, and the libraries in {} changed",
}

_DRIVER_VERSIONS = (
    "/proc/driver/nvidia/version",
    "/sys/module/amdgpu/version",
    "/usr/local/Ascend/driver/version.info",
)
# A container has those of its own cards alone. nvidia-uvm and its kin come with the first use.
_DEVICE_FILES = (
    *("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg", "/dev/dri/renderD*"),
    *("/dev/davinci[0-9]*", "/dev/accel/*"),
)
_NO_RECORD = "there is no record of a green run"
# Display controllers, co-processors and accelerators.
_PCI_CLASSES = ("0x03", "0x0b40", "0x12")


def leave_out_unchanged(
    project: Project,
    host: Host,
    lister: Lister,
    choices: list[Choice],
    jobs: list[Job],
    history: History,
    notes: list[str],
) -> list[Job]:
    changes = Changes(project, host, lister, history)
    changed = []
    for choice in choices:
        in_lane = [job for job in jobs if job.lane == choice.scope.lane]
        own = [replace(job, suite=own_options(project, lister, job)) for job in in_lane]
        for job, (judged, tests) in zip(in_lane, changes.judge(own, choice.listing), strict=True):
            if judged.changed_because:
                changed.append(replace(judged, suite=job.suite))
                continue
            reason = "it was green, and its inputs are the same"
            left = LeftOut(path=job.path, lane=job.lane, step=UNCHANGED, reason=reason, tests=tests)
            choice.left_out.append(left)
    for why in sorted({cannot_be_left_out(job) for job in changed} - {""}):
        notes.append(f"--changed runs files that may be unchanged, because {why}")
    causes = Counter(job.changed_because for job in changed if not cannot_be_left_out(job))
    del causes[_NO_RECORD]
    for why, count in causes.most_common(1):
        more = " `list --changed --why` has each file's reason." if len(changed) > count else ""
        notes.append(f"--changed runs {counted(count, 'file')} for this reason: {why}.{more}")
    return changed


class Changes:
    def __init__(self, project: Project, host: Host, lister: Lister, history: History) -> None:
        self._project, self._host, self._lister, self._history = project, host, lister, history
        self._states = States(project.root, variables.inherited())
        self._records = Records(project.root)
        self._checkout = Checkout(project.root, self._states)
        self._change_in = functools.cache(self._find_change_in)
        self._unnamed_change = functools.cache(self._find_unnamed_change)
        self._by_settings: dict[int, dict[str, str]] = {}
        self._by_listing: dict[int, dict[str, str]] = {}

    def judge(self, jobs: Sequence[Job], listing: Listing) -> list[tuple[Job, int]]:
        """Each job of a lane, with why it runs, if it does; and how many tests it had.

        Files that share processes may spoil each other, so they run all together or not at all.
        So do those that a lead judges as a whole.
        """
        judge = listing.options.lead.judge
        grouped = {job.path for job in jobs if judge or job.settings.isolate == "slot"}
        tie = f"{judge} judges it together" if judge else "it may share a process"
        group_key = {"the set of files that run together": digest(sorted(grouped))}
        judged = [
            self._judge(job, listing, group_key if job.path in grouped else {}) for job in jobs
        ]
        running = [job.path for job, _ in judged if job.path in grouped and job.changed_because]
        for index, (job, tests) in enumerate(judged):
            if running and job.path in grouped and not job.changed_because:
                why = f"{tie} with {running[0]}, which runs"
                judged[index] = replace(job, changed_because=why), tests
        return judged

    def _judge(self, job: Job, listing: Listing, group_key: dict[str, str]) -> tuple[Job, int]:
        job = replace(job, cache_key=self._cache_key(job, listing) | group_key)
        try:
            record = self._records.of(job)
            if why := cannot_be_left_out(job) or (record and record.reason_not_to_cache):
                return replace(job, changed_because=why), 0
            if record is None or self._history.is_red(job.lane, job.path):
                return replace(job, changed_because=_NO_RECORD), 0
            differences = job.cache_key.items() ^ record.cache_key.items()
            whys = [f"{name} changed" for name in sorted({name for name, _ in differences})]
            whys = whys or list(filter(None, map(self._change_in, record.sets)))
            whys = whys or [self._native_change(job, record)]
        except Damaged:
            return replace(job, changed_because="its record is damaged"), 0
        return replace(job, changed_because=whys[0]), record.tests

    def _find_change_in(self, name: str) -> str:
        for key, state in self._records.inputs(name).items():
            if self._states.of(key) != state:
                kind, _, subject = key.partition(" ")
                if key == f"{states.VARIABLE} {states.EVERY_VARIABLE}":
                    return "it reads the whole environment, and a variable changed"
                return _CHANGE_MESSAGES[kind].format(subject.removeprefix("<root>/"))
        return ""

    def _native_change(self, job: Job, record: Record) -> str:
        path = record.checkout and self._unnamed_change(
            record.checkout, job.settings.changed_ignore
        )
        return path and (
            f"it loads native code, which may read {path}, and that changed. Declare what it "
            "reads in `inputs`, or add that file to `changed-ignore`"
        )

    def _find_unnamed_change(self, name: str, ignored: tuple[str, ...]) -> str:
        before, now = self._records.inputs(name), self._checkout.snapshot(ignored)
        for key in sorted({key for key, _ in before.items() ^ now.items()}):
            path = key.partition(" ")[2]
            # What a later `changed-ignore` has hidden is missing now, and still the same.
            is_ignored = key not in now and os.path.lexists(self._states.local(path))
            if not is_ignored and not self._is_named(self._states.local(path)):
                return path.removeprefix("<root>/")
        return ""

    def _is_named(self, path: str) -> bool:
        """Whether its readers are known, so that a change to it has run those."""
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
        project = self._project
        by_kind: dict[str, set[str]] = defaultdict(set)
        for kind, _, name in (key.partition(" ") for key in self._records.keys_of_all()):
            by_kind[kind].add(self._states.local(name))
        configs = {
            str(project.config.path),
            *(it.options.ini_file for it in self._lister.listings),
        }
        reports = {self._states.local(f"<root>/{name}") for name in self._records.reports()}
        return by_kind[states.FILE] | configs, by_kind[states.OUTPUT] | reports

    def _cache_key(self, job: Job, listing: Listing) -> dict[str, str]:
        """Digests, each by words that a user knows it by."""
        settings = job.settings
        if id(settings) not in self._by_settings:
            self._by_settings[id(settings)] = dict(self._setting_digests(job))
        if id(listing) not in self._by_listing:
            self._by_listing[id(listing)] = dict(self._environment_digests(listing))
        node_ids = [node_id.partition("::")[2] for node_id in job.node_ids]
        selection = job.marker, job.keyword, node_ids, job.last_failed
        helpers = job.implicit_imports, job.other_conftests
        own = {
            "the selection": digest(selection),
            "what other files import for it": digest(helpers),
        }
        if job.known:
            applying = sorted(known for known in job.known if holds_here(known.when))
            own["its list of known failures"] = digest([applying, job.only_known])
        return self._by_settings[id(settings)] | self._by_listing[id(listing)] | own

    def _setting_digests(self, job: Job) -> Iterator[tuple[str, str]]:
        settings = job.settings
        for field in dataclasses.fields(settings):
            value = getattr(settings, field.name)
            if field.name not in _SETTINGS_NOT_IN_KEY and value != field.default:
                yield f"the setting {field.name.replace('_', '-')}", self._digest(value)
        yield "whether it declares its inputs", digest(settings.inputs is not None)
        if not settings.cluster:
            yield "the kinds of device in the pool", digest(self._kinds_in_pool(settings))
        if settings.split or settings.isolate == "slot":
            # It decides which tests meet in one process.
            yield "the number of jobs", digest(settings.jobs)
        if settings.inputs:
            patterns = Patterns(settings.inputs)
            for path in filter(patterns.match, self._project_files):
                yield path, self._states.of(f"{states.FILE} <root>/{path}")

    def _kinds_in_pool(self, settings: Settings) -> list[tuple[str, int]]:
        devices = self._host.find_pool(settings).devices if settings.devices else {}
        return sorted({(it.card.model if it.card else "", it.memory) for it in devices.values()})

    @functools.cached_property
    def _machine(self) -> str:
        return digest(describe_machine(self._host.ask_tool))

    def _environment_digests(self, listing: Listing) -> Iterator[tuple[str, str]]:
        project, suite = self._project, listing.options
        interpreter = self._host.interpreter
        yield "the interpreter", digest([sys.version, platform.machine(), interpreter])
        yield "the current folder", self._digest(project.sources.cwd)
        sites = [it for it in suite.sys_path if it.endswith("-packages") and os.path.isdir(it)]
        yield "the installed packages", digest([names_in_folder(site) for site in sites])
        # They say where an editable install has its source, and Python reads them before we watch.
        for path in (it for site in sites for it in glob.glob(f"{glob.escape(site)}/*.pth")):
            key = f"{states.FILE} {self._states.portable(os.path.normpath(path))}"
            yield f"the installed {os.path.basename(path)}", self._states.of(key)
        yield "the machine's devices or their driver", self._machine
        yield "pytest's options", self._digest(suite.selectors)
        if suite.ini_file:
            ini = f"{states.FILE} {self._states.portable(suite.ini_file)}"
            yield project.relative(suite.ini_file), self._states.of(ini)
        yield "the set of conftests that load at the start", self._digest(listing.initial_conftests)

    def _digest(self, value: object) -> str:
        return digest(self._states.without_places(repr(value)))

    @functools.cached_property
    def _project_files(self) -> list[str]:
        return list(map(self._project.relative, files_below(self._project.root)))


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


def describe_machine(run: RunCommand) -> list[str]:
    """Equal for two machines that have as many cards of the same models."""
    counts = [f"{len(glob.glob(pattern))} of {pattern}" for pattern in _DEVICE_FILES]
    return sorted([*_cards(run), *_pci_models(), *map(_read_text, _DRIVER_VERSIONS), *counts])


def _cards(run: RunCommand) -> Iterator[str]:
    for vendor in (vendor for vendor in VENDORS if vendor.is_installed):
        with contextlib.suppress(ToolFailed):
            yield from (f"{vendor.tool} {card.model} {card.memory}" for card in vendor.cards(run))


def _pci_models() -> Iterator[str]:
    for device in glob.glob("/sys/bus/pci/devices/*"):
        if _read_text(f"{device}/class").startswith(_PCI_CLASSES):
            yield _read_text(f"{device}/vendor") + _read_text(f"{device}/device")


def _read_text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""

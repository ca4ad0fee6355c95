"""What a file's result depends on, as far as that is known before the file runs."""

import contextlib
import dataclasses
import functools
import glob
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

from testlanes.child.protocol import holds_here, names_in_folder
from testlanes.config.patterns import Patterns
from testlanes.devices.vendors import VENDORS, ToolFailed
from testlanes.execute.host import Host
from testlanes.model.control import RunCommand
from testlanes.model.digests import digest
from testlanes.model.plan import Job, Listing
from testlanes.model.settings import Settings
from testlanes.plan.project import Project
from testlanes.store.states import FILE, States, files_below

# Settings that only choose files, set the speed or name a report; or whose effect is tracked apart.
_NOT_IN_CACHE_KEY = {
    *("paths", "exclude_paths", "marker", "k", "filter", "exclude", "include_files", "no_prescan"),
    *("no_skip_list", "changed", "changed_ignore", "inputs", "allow_empty", "expect_tests"),
    *("watch", "durations_from", "resume", "resume_ignore_env"),
    *("jobs", "run_timeout", "repeat", "retries", "fail_on_flaky", "maxfail", "devices"),
    *("retry_on", "retry_match", "retry_delay", "device_free_timeout"),
    *("cluster_source", "cluster_timeout", "junit_xml", "json", "html", "color", "keep_runs"),
}
_DRIVER_VERSIONS = (
    "/proc/driver/nvidia/version",
    "/sys/module/amdgpu/version",
    "/usr/local/Ascend/driver/version.info",
)
# A container has files for its own cards only. Those like nvidia-uvm appear at the first use.
_DEVICE_FILES = (
    *("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg", "/dev/dri/renderD*"),
    *("/dev/davinci[0-9]*", "/dev/accel/*"),
)
# Display controllers, co-processors and accelerators.
_PCI_CLASSES = ("0x03", "0x0b40", "0x12")


class CacheKeys:
    def __init__(self, project: Project, host: Host, states: States) -> None:
        self._project, self._host, self._states = project, host, states
        # The digests that many jobs share, by the `id` of the settings or the listing.
        self._by_settings: dict[int, dict[str, str]] = {}
        self._by_listing: dict[int, dict[str, str]] = {}

    def of(self, job: Job, listing: Listing) -> dict[str, str]:
        """Returns the job's digests, each under the name that the user reads when it changes."""
        settings = job.settings
        if id(settings) not in self._by_settings:
            self._by_settings[id(settings)] = dict(self._setting_digests(settings))
        if id(listing) not in self._by_listing:
            self._by_listing[id(listing)] = dict(self._environment_digests(listing))
        key = self._by_settings[id(settings)] | self._by_listing[id(listing)]
        node_ids = [node_id.partition("::")[2] for node_id in job.node_ids]
        key["the selection"] = digest((job.marker, job.keyword, node_ids, job.last_failed))
        key["what other files import for it"] = digest((job.implicit_imports, job.other_conftests))
        if job.known:
            applying = sorted(known for known in job.known if holds_here(known.when))
            key["its list of known failures"] = digest([applying, job.only_known])
        return key

    def _setting_digests(self, settings: Settings) -> Iterator[tuple[str, str]]:
        for field in dataclasses.fields(settings):
            value = getattr(settings, field.name)
            if field.name not in _NOT_IN_CACHE_KEY and value != field.default:
                yield f"the setting {field.name.replace('_', '-')}", self._digest(value)
        yield "whether it declares its inputs", digest(settings.inputs is not None)
        if not settings.cluster:
            yield "the kinds of device in the pool", digest(self._kinds_in_pool(settings))
        if settings.split or settings.isolate == "slot":
            # In these modes, `--jobs` decides which tests meet in one process.
            yield "the number of jobs", digest(settings.jobs)
        if settings.inputs:
            for path in filter(Patterns(settings.inputs).match, self._project_files):
                yield path, self._states.of(f"{FILE} <root>/{path}")

    def _environment_digests(self, listing: Listing) -> Iterator[tuple[str, str]]:
        project, suite = self._project, listing.options
        yield "the interpreter", digest([sys.version, platform.machine(), self._host.interpreter])
        yield "the current folder", self._digest(project.sources.cwd)
        sites = [it for it in suite.sys_path if it.endswith("-packages") and os.path.isdir(it)]
        yield "the installed packages", digest([names_in_folder(site) for site in sites])
        # A .pth file points to an editable install's source. Python reads it before we track reads.
        for path in (it for site in sites for it in glob.glob(f"{glob.escape(site)}/*.pth")):
            key = f"{FILE} {self._states.portable(os.path.normpath(path))}"
            yield f"the installed {os.path.basename(path)}", self._states.of(key)
        yield "the machine's devices or their driver", self._machine
        yield "pytest's options", self._digest(suite.selectors)
        if suite.ini_file:
            key = f"{FILE} {self._states.portable(suite.ini_file)}"
            yield project.relative(suite.ini_file), self._states.of(key)
        yield "the set of conftests that load at the start", self._digest(listing.initial_conftests)

    def _kinds_in_pool(self, settings: Settings) -> list[tuple[str, int]]:
        devices = self._host.find_pool(settings).devices if settings.devices else {}
        return sorted({(it.card.model if it.card else "", it.memory) for it in devices.values()})

    def _digest(self, value: object) -> str:
        return digest(self._states.without_places(repr(value)))

    @functools.cached_property
    def _machine(self) -> str:
        """A digest that is equal for two machines with the same cards and drivers."""
        counts = [f"{len(glob.glob(pattern))} of {pattern}" for pattern in _DEVICE_FILES]
        drivers = map(_read_text, _DRIVER_VERSIONS)
        return digest(sorted([*_cards(self._host.ask_tool), *_pci_models(), *drivers, *counts]))

    @functools.cached_property
    def _project_files(self) -> list[str]:
        return list(map(self._project.relative, files_below(self._project.root)))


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

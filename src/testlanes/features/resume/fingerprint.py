"""What must be the same to resume a run: its plan, variables, files and installed packages."""

import contextlib
import dataclasses
import platform
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from testlanes.features.resume.environment import digests_of_variables
from testlanes.features.resume.sources import FileState, SourceFiles, TooManyFiles, is_installed
from testlanes.model.digests import digest
from testlanes.model.plan import Plan
from testlanes.plan.project import Project
from testlanes.store.publishing import is_report
from testlanes.store.states import is_code

# Settings that say where, how fast or how long a run goes, or what it writes. A run can be
# resumed with other values of these.
_FREE_TO_DIFFER = {
    *("resume", "jobs", "devices", "device_memory", "processes_per_device", "memory_budget"),
    *("run_timeout", "cluster", "cluster_source", "cluster_timeout", "durations_from"),
    *("retry_delay", "device_free_timeout"),
    *("junit_xml", "json", "html", "color", "keep_runs", "changed_ignore", "resume_ignore_env"),
}
# Lines of a package's RECORD whose files hold the environment's own path, or are made later.
_UNPORTABLE_LINE = re.compile(
    rb"\.\.[./]*/(bin|Scripts)/|__editable__|[^,]*(\.dist-info/|\.(pyc|pth),)"
)


class Package(NamedTuple):
    """Digests of a package's RECORD, which lists its files and their hashes."""

    whole: str
    # Equal in any environment, but slower to compute, and so taken only under `--resume`.
    portable: str

    def is_same_as(self, other: "Package") -> bool:
        return self.whole == other.whole or bool(self.portable and self.portable == other.portable)


@dataclass(frozen=True)
class Fingerprint:
    # None if the checkout has too many files.
    files: dict[str, FileState] | None
    packages: dict[str, Package]


class Difference(NamedTuple):
    text: str
    # The setting by which a user says that it does not matter.
    setting: str = ""
    # The code may be the same, as when a test wrote the file. Then the run's failures still count.
    is_uncertain: bool = False


@dataclass(frozen=True)
class RunTimes:
    """The moments of a run, in seconds since the epoch."""

    began: float
    tests_began: float
    last_alive: float

    def is_written_too_late(self, name: str, state: FileState) -> bool:
        """Whether the file was written too late for all tests to have seen it as it is."""
        # A template imports modules before any test begins.
        return state.changed_ns / 1e9 >= (self.began if name.endswith(".py") else self.tests_began)

    def is_written_in_run(self, state: FileState) -> bool:
        return self.began <= state.modified_ns / 1e9 <= self.last_alive


def command_digest(project: Project, plan: Plan) -> str:
    """Returns what tells apart the steps of a CI job, each of which has its own run to resume."""
    sources = project.sources
    asked = [project.relative(project.absolute(path)) for path in sources.invocation.paths]
    given = {key: it for key, it in sources.given.items() if not _may_differ(key)}
    chosen = [sources.selected_lanes()[0], sources.invocation.shard, asked]
    return digest([*chosen, _without_root(project, sorted(given.items())), _variables(plan)])


def plan_digests(project: Project, all_rounds: Plan) -> dict[str, str]:
    """Returns the plan's digests, each under the name that the user reads when it differs."""
    sources, jobs = project.sources, sorted(all_rounds.jobs, key=lambda job: job.id)
    digests = {
        "the selection of files": digest([(job.id, job.lane, job.path) for job in jobs]),
        "the selection of tests": digest(
            [(job.marker, job.keyword, job.node_ids, job.last_failed) for job in jobs]
        ),
        "the shards' plan": digest([all_rounds.digest, all_rounds.shard]),
        "the config": all_rounds.config_digest,
        "the current folder": project.relative(sources.cwd),
        "--known": sources.invocation.known,
        "--last-failed": str(sources.invocation.last_failed),
        "Python": f"{platform.python_version()} {platform.machine()}",
    }
    lanes = [vars(sources.settings(lane.name)) for lane in all_rounds.lanes]
    for name in (it.name for it in dataclasses.fields(all_rounds.settings)):
        if not _may_differ(name):
            values = _without_root(project, [lane[name] for lane in lanes])
            digests[f"the setting {name.replace('_', '-')}"] = digest(values)
    return digests | {f"${name}": it for name, it in _variables(all_rounds)}


def differences_of_plans(before: Mapping[str, str], now: Mapping[str, str]) -> list[Difference]:
    return [
        Difference(f"{name} differs", "resume-ignore-env" if name.startswith("$") else "")
        for name in {**now, **before}
        if before.get(name) != now.get(name)
    ]


def take_fingerprint(plan: Plan, sources: SourceFiles) -> Fingerprint:
    folders = dict.fromkeys(it for suite in plan.suites for it in suite.sys_path)
    packages = {
        info.stem: _package(info, plan.settings.resume)
        for folder in filter(is_installed, folders)
        for info in Path(folder).glob("*.*-info")
    }
    try:
        return Fingerprint(sources.with_contents(sources.listed()), packages)
    except TooManyFiles:
        return Fingerprint(None, packages)


def differences_of_packages(
    before: Mapping[str, Package], now: Mapping[str, Package]
) -> Iterator[Difference]:
    for name in sorted({*before, *now}):
        if not (name in before and name in now and before[name].is_same_as(now[name])):
            yield Difference(f"the package {name} {_change_text(name in before, name in now)}")


def differences_of_files(
    sources: SourceFiles,
    before: Mapping[str, FileState],
    now: Mapping[str, FileState],
    run: RunTimes,
) -> Iterator[Difference]:
    """Yields how the files differ. An ignored file is in `before` only if the run has loaded it."""
    for name in sorted({*before, *now}):
        old, new, is_ignored = before.get(name), now.get(name), sources.is_ignored(name)
        if old is None and is_report(Path(sources.path_of(name))):
            continue
        if not (old and new and sources.is_same(name, old, new)):
            change = _change_text(bool(old), bool(new))
        elif run.is_written_too_late(name, old) and not is_ignored:
            change = "was written while the tests ran"
        else:
            continue
        is_uncertain = bool(new and run.is_written_in_run(new)) and not (old and is_code(name))
        yield Difference(f"{name} {change}", "" if is_ignored else "changed-ignore", is_uncertain)


def _change_text(was_there: bool, is_there: bool) -> str:
    if not was_there:
        return "is new"
    return "has changed" if is_there else "is gone"


def _may_differ(setting: str) -> bool:
    return setting.replace("-", "_") in _FREE_TO_DIFFER


def _variables(plan: Plan) -> list[tuple[str, str]]:
    return sorted(digests_of_variables(plan.root, plan.settings.resume_ignore_env).items())


def _without_root(project: Project, value: object) -> str:
    return repr(value).replace(repr(project.root)[1:-1], "<root>")


def _package(info: Path, wants_portable: bool) -> Package:
    record = b""
    with contextlib.suppress(OSError):
        record = (info / "RECORD").read_bytes()
    own = (line for line in record.splitlines() if not _UNPORTABLE_LINE.match(line))
    return Package(digest(record), digest(b"".join(sorted(own))) if wants_portable else "")

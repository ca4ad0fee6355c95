"""What a run's passes are true of: its plan, the checkout's sources and the installed packages."""

import contextlib
import dataclasses
import glob
import math
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from testlanes.child.protocol import head_and_tail
from testlanes.config.patterns import Patterns
from testlanes.model.digests import digest
from testlanes.model.invocation import Invocation
from testlanes.model.plan import Plan
from testlanes.plan.project import Project
from testlanes.store import states
from testlanes.store.states import States, files_below, files_of_checkout, is_code, is_within
from testlanes.system import paths

# They say where, how fast or how long it runs, and what it writes. Or the jobs show their effect.
_FREE_TO_DIFFER = {
    *("resume", "jobs", "devices", "device_memory", "processes_per_device", "memory_budget"),
    *("run_timeout", "cluster", "cluster_source", "cluster_timeout", "durations_from"),
    *("junit_xml", "json", "html", "color", "keep_runs", "changed_ignore"),
}
# What a job's script, coverage or the kernel leaves in a checkout.
_NO_SOURCES = ("*.log", "*.out", "*.err", ".coverage", ".coverage.*", "core.[0-9]*")
# Of a larger file that is no code, only its size and both its ends count.
_LARGEST_DATA = 2**24
# The state of a file that has changed since the tests began, before it could be read.
_UNKNOWN = ""


@dataclass(frozen=True)
class Fingerprint:
    # By their paths from the root; those of installed projects by the paths that import them.
    sources: dict[str, str]
    packages: dict[str, str]


def command_of(project: Project, invocation: Invocation) -> str:
    """Tells apart the steps of one job, each of which has its own run to resume."""
    sources = project.sources
    asked = [project.relative(project.absolute(path)) for path in invocation.paths]
    chosen = [
        sources.given.get(key) for key in ("marker", "k", "filter", "exclude", "include-files")
    ]
    return digest([sources.selected_lanes()[0], invocation.shard, asked, chosen])


def plan_digests(project: Project, all_rounds: Plan) -> dict[str, str]:
    sources, jobs = project.sources, sorted(all_rounds.jobs, key=lambda job: job.id)
    digests = {
        "the selected files": digest([(job.id, job.lane, job.path) for job in jobs]),
        "the selected tests": digest(
            [(job.marker, job.keyword, job.node_ids, job.last_failed) for job in jobs]
        ),
        "the shards' plan": digest([all_rounds.digest, all_rounds.shard]),
        "the config": all_rounds.config_digest,
        "the current folder": project.relative(sources.cwd),
        "--known": sources.invocation.known,
        "--last-failed": str(sources.invocation.last_failed),
        "PYTEST_ADDOPTS": digest(os.environ.get("PYTEST_ADDOPTS", "")),
        "Python": f"{platform.python_version()} {platform.machine()}",
    }
    lanes = [vars(sources.settings(lane.name)) for lane in all_rounds.lanes]
    root = repr(project.root)[1:-1]
    for name in (it.name for it in dataclasses.fields(all_rounds.settings)):
        if name not in _FREE_TO_DIFFER:
            values = repr([lane[name] for lane in lanes]).replace(root, "<root>")
            digests[f"the setting {name.replace('_', '-')}"] = digest(values)
    return digests


def take_fingerprint(plan: Plan, tests_began_at: float = math.inf) -> Fingerprint:
    known = States(plan.root, {}, cache="source-digests")

    def state_of(path: str) -> str:
        with contextlib.suppress(OSError):
            if not is_code(path) and (size := os.path.getsize(path)) > _LARGEST_DATA:
                state = f"{size} {digest(head_and_tail(path))}"
            else:
                state = known.of(f"{states.FILE} {path}")
            return _UNKNOWN if os.stat(path).st_ctime >= tests_began_at else state
        return states.ABSENT

    names = *files_of_checkout(plan.root), *(job.path for job in plan.jobs)
    files = {name: os.path.join(plan.root, name) for name in names}
    folders = dict.fromkeys(it for suite in plan.suites for it in suite.sys_path)
    files |= dict(_imported_from_elsewhere(plan.root, list(folders)))
    sources = {name: state_of(path) for name, path in files.items()}
    known.save()
    return Fingerprint(sources, dict(it for folder in folders for it in _packages_in(folder)))


@dataclass(frozen=True)
class Writes:
    """What the earlier run's processes were seen to write, and when that run lived."""

    root: str
    seen: set[str]
    began_at: float
    alive_at: float

    def explain(self, name: str, was_there: bool) -> bool:
        """A program that a test starts is not watched, so a new file goes by its time."""
        path = os.path.normpath(os.path.join(self.root, name))
        try:
            written_at = os.lstat(path).st_mtime
        except OSError:
            return not (was_there or is_code(name)) or is_within(path, self.seen)
        if is_within(path, self.seen):
            return not is_code(name) or written_at <= self.alive_at
        return not (was_there or is_code(name)) and self.began_at <= written_at <= self.alive_at


def differences(
    plan: Plan, before: Fingerprint, now: Fingerprint, writes: Writes
) -> tuple[list[str], list[str]]:
    """What differs, in words; and the files that differ only because the run has written them."""
    found, excused = [], []
    ignored = Patterns([*plan.settings.changed_ignore, *_NO_SOURCES])
    tests = {job.path for job in plan.jobs}
    for name in sorted({name for name, _ in before.packages.items() ^ now.packages.items()}):
        found.append(f"the package {name} {_fate(name, before.packages, now.packages)}")
    for name in sorted({name for name, _ in before.sources.items() ^ now.sources.items()}):
        if ignored.match(name.replace("../", "above/")) and not (is_code(name) or name in tests):
            continue
        if writes.explain(name, was_there=bool(before.sources.get(name))):
            excused.append(name)
        else:
            found.append(f"{name} {_fate(name, before.sources, now.sources)}")
    return found, excused


def _fate(name: str, before: dict[str, str], now: dict[str, str]) -> str:
    return "is new" if name not in before else "has changed" if name in now else "is gone"


def _packages_in(folder: str) -> Iterator[tuple[str, str]]:
    for info in glob.glob("*.*-info", root_dir=folder) if _is_installed(folder) else ():
        lines = []
        with contextlib.suppress(OSError):
            lines = Path(folder, info, "RECORD").read_bytes().splitlines()
        # Its other files may hold the environment's own path, as scripts do.
        code = [
            it for it in lines if (b".py," in it or b".so" in it) and it[:2] not in (b"..", b"__")
        ]
        yield info.rpartition(".")[0], digest(b"".join(code))


def _imported_from_elsewhere(root: str, folders: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The code of editable installs, and of PYTHONPATH."""
    for folder in folders:
        if os.path.isdir(folder) and not (_is_installed(folder) or is_within(folder, {root})):
            packages = glob.glob(os.path.join(glob.escape(folder), "*", "__init__.py"))
            below = [path for it in packages for path in files_below(os.path.dirname(it))]
            for path in filter(is_code, (*below, *glob.glob(f"{glob.escape(folder)}/*.*"))):
                if not is_within(path, {root}):
                    yield f"<sys.path>/{paths.relative(path, folder)}", path


def _is_installed(folder: str) -> bool:
    homes = [
        os.path.join(it, name)
        for it in (sys.prefix, sys.base_prefix)
        for name in ("lib", "Lib", "lib64", "DLLs")
    ]
    return folder.endswith("-packages") or folder.startswith(tuple(homes))

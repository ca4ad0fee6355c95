"""The files that must be the same to resume a run, and how each is compared."""

import contextlib
import functools
import glob
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from testlanes import variables
from testlanes.child.protocol import BY_PRODUCTS
from testlanes.config.patterns import Patterns
from testlanes.model.plan import Plan
from testlanes.store import states
from testlanes.store.states import LIBRARY, States, is_code, is_within, top_of_checkout
from testlanes.system import git, paths

MOST_FILES = 200_000
# What a job's script, coverage, linters or the kernel leave in a checkout.
_NOT_SOURCES = (
    *("slurm-*.out", "slurm-*.err", "nohup.out", "core.[0-9]*", ".nfs0*", ".DS_Store"),
    *(".coverage", ".coverage.*", "/coverage.xml", "/coverage.json", "/coverage.lcov", "/htmlcov/"),
    *(".mypy_cache/", ".ruff_cache/"),
)
# How many bytes are read to compare files by content. Under --resume, a resume is more likely.
_READ_BUDGET, _READ_BUDGET_TO_RESUME = 2**26, 2**30
# Opening a file takes as long as reading this much.
_COST_OF_A_FILE = 2**13
_FOLDER = "a folder"
_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
_SYSTEM_FOLDERS = tuple(
    os.path.join(prefix, name, "")
    for prefix in (sys.prefix, sys.base_prefix, "/usr", "/")
    for name in ("lib", "Lib", "lib64", "DLLs")
)


class TooManyFiles(Exception):
    pass


class FileState(NamedTuple):
    size: int
    modified_ns: int
    # A write changes `changed_ns`, and a copy changes both fields.
    inode: int
    changed_ns: int
    # A digest, if the file was read.
    content: str = ""

    @property
    def stamp(self) -> tuple[int, ...]:
        # Only the presence of a folder counts, and not what is made and removed in it.
        return () if self.content == _FOLDER else self[:4]


class SourceFiles:
    """A run's sources, named from the root in the checkout, and elsewhere by `States.portable`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.path_of = functools.cache(self._path_of)
        self._tests = {job.path for job in plan.jobs}
        self._states = States(plan.root, {}, cache="source-digests")
        self._bytes_left = _READ_BUDGET_TO_RESUME if plan.settings.resume else _READ_BUDGET

    @functools.cached_property
    def _ignored(self) -> Patterns:
        return Patterns([*self._plan.settings.changed_ignore, *_NOT_SOURCES])

    @functools.cached_property
    def _top(self) -> str:
        root = self._plan.root
        top = top_of_checkout(root)
        # A repository that ignores the whole project, as in a home folder, is not its checkout.
        return root if top != root and git.is_ignored(root) else top

    def name_of(self, path: str) -> str:
        if path.startswith(os.path.join(self._top, "")) and not is_installed(path):
            return paths.relative(path, self._plan.root)
        return paths.slashed(self._states.portable(path))

    def _path_of(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._plan.root, self._states.local(name)))

    def is_ignored(self, name: str) -> bool:
        # Outside the root, only a pattern that is not anchored holds.
        is_outside = name.startswith("../") or not _is_in_checkout(name)
        matched = f"outside/{name.replace('../', '').lstrip('/')}" if is_outside else name
        return name not in self._tests and self._ignored.match(matched)

    def listed(self) -> dict[str, FileState]:
        """Returns the files that count even if no process has loaded them, without contents."""
        names = dict.fromkeys(self._tests)
        for name in map(self.name_of, self._candidates()):
            names[name] = None
            if len(names) > MOST_FILES:
                raise TooManyFiles
        return self.states_of(name for name in names if not self.is_ignored(name))

    def states_of(self, names: Iterable[str]) -> dict[str, FileState]:
        """Returns the state of each name that is a plain file or a folder."""
        return {name: state for name in names if (state := self.state_of(name))}

    def state_of(self, name: str) -> FileState | None:
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(self.path_of(name))
            if stat.S_ISREG(status.st_mode):
                return FileState(
                    status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns
                )
            if stat.S_ISDIR(status.st_mode):
                return FileState(0, status.st_mtime_ns, 0, 0, _FOLDER)
        return None

    def with_contents(self, files: Mapping[str, FileState]) -> dict[str, FileState]:
        """Adds digests of the contents, the smallest files first, while the budget lasts."""
        found = dict(files)
        for name, state in sorted(files.items(), key=lambda file: file[1].size):
            if self._bytes_left < state.size:
                break
            # Files outside the checkout are seldom copied, so their stamps mostly suffice.
            if not state.content and (self._plan.settings.resume or _is_in_checkout(name)):
                self._bytes_left -= state.size + _COST_OF_A_FILE
                content = self._content_of(name)
                # The digest counts only if the file was not written meanwhile.
                if self.state_of(name) == state:
                    found[name] = state._replace(content=content)
        self._states.save()
        return found

    def is_same(self, name: str, before: FileState, now: FileState) -> bool:
        if before.stamp == now.stamp:
            return True
        if before.content:
            return before.content == (now.content or self._content_of(name))
        # A copy has another inode. A file that has kept its own was written to.
        is_copy = before.inode != now.inode
        return is_copy and (before.size, before.modified_ns) == (now.size, now.modified_ns)

    def _content_of(self, name: str) -> str:
        return self._states.of(f"{states.FILE} {self.path_of(name)}")

    def _candidates(self) -> Iterator[str]:
        yield from self._files_below(self._top)
        # A program that a test starts imports from these folders too, and would find a new file.
        for folder in dict.fromkeys(it for suite in self._plan.suites for it in suite.sys_path):
            if not (is_installed(folder) or is_within(folder, {self._top})):
                yield from filter(is_code, glob.glob(os.path.join(glob.escape(folder), "*.*")))
                for package in glob.glob(os.path.join(glob.escape(folder), "*", "__init__.py")):
                    yield from self._files_below(os.path.dirname(package))
        environment = variables.inherited() | self._plan.settings.env
        for variable in _LOADER_VARIABLES:
            for folder in filter(os.path.isabs, environment.get(variable, "").split(os.pathsep)):
                yield from filter(LIBRARY.fullmatch, glob.glob(f"{glob.escape(folder)}/*"))

    def _files_below(self, top: str) -> Iterator[str]:
        is_skipped = {".git", *BY_PRODUCTS}.__contains__
        for parent, folders, names in paths.walk(top, is_skipped, follows_links=True):
            # Only an empty folder is listed, since the others are known by their files.
            if not (folders or names):
                yield parent
            folders[:] = [it for it in folders if self._is_entered(os.path.join(parent, it))]
            yield from (os.path.join(parent, name) for name in names if name != ".git")

    def _is_entered(self, folder: str) -> bool:
        # A link that leads upwards would bring in all that lies beside the checkout.
        leads_up = os.path.islink(folder) and is_within(self._top, {os.path.realpath(folder)})
        return not (leads_up or self.is_ignored(self.name_of(folder) + "/"))


def _is_in_checkout(name: str) -> bool:
    return not (name.startswith("<") or os.path.isabs(name))


def is_installed(path: str) -> bool:
    """Whether the path belongs to Python, to an environment's packages or to the system."""
    folder = os.path.join(path, "")
    is_in_packages = any(f"{os.sep}{it}-packages{os.sep}" in folder for it in ("site", "dist"))
    return is_in_packages or folder.startswith(_SYSTEM_FOLDERS)

"""Lists the files that pytest would collect, without importing any of them."""

import functools
import os
from collections.abc import Callable, Collection, Generator
from fnmatch import fnmatch
from pathlib import Path

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.listing import suite
from testlanes.child.listing.conftests import ConftestGuard
from testlanes.child.listing.file_guard import FILE_HOOKS
from testlanes.child.listing.marker_in_use import MarkerProbe
from testlanes.child.protocol import SCRATCH_PREFIX, TMP_PATHS_PREFIX, ListTask, Step, clip
from testlanes.child.recording import coverage
from testlanes.child.selecting.focus import empty_report

_OUR_FOLDERS = (SCRATCH_PREFIX, TMP_PATHS_PREFIX)
_COLLECTOR_HOOKS = (*FILE_HOOKS, "pytest_make_collect_report")


class FileLister:
    """Journals the files, and `options`, to which `describe(files)` adds the features' fields."""

    def __init__(
        self,
        task: ListTask,
        folder: str,
        journal: JournalWriter,
        guard: ConftestGuard,
        options: dict[str, object],
        describe: Callable[[Collection[str]], dict[str, object]],
    ) -> None:
        self._temp_folder = Path(folder).parents[1]
        self._options_only, self._marker = task.options_only, task.marker
        self._journal = journal
        self._guard = guard
        self._describe = describe
        self._files: dict[str, str] = {}
        self._unreadable: dict[str, str] = {}
        self._options = options
        self._initial_conftests: list[str] = []
        # The position of each path argument.
        self._arguments: dict[str, int] = {}
        self._failure = ""
        self._first_environment = dict(os.environ)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        # Registered after the option setter, so this sees the suite's own values.
        self._options |= suite.options(config)
        if self._options["coverage"]:
            self._options["has_coverage_gate"] = coverage.has_gate(config)
        self._initial_conftests = self._guard.seen
        for name in suite.UNSUPPORTED:
            setattr(config.option, name, False)
        # The header is slow, since it reads each plugin's metadata.
        config.option.collectonly = config.option.no_header = True
        self._marker_probe = MarkerProbe(config, self._marker)
        self._journal.write(Step.REACHED)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        config = session.config
        files = dict.fromkeys(argument.partition("::")[0] for argument in config.args)
        config.args[:] = [] if self._options_only else files
        paths = [str(internals.argument_path(config, it)) for it in config.args]
        self._arguments = {path: index for index, path in enumerate(paths)}
        with internals.scanning_with(functools.partial(self._scan, session)):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if isinstance(collector, pytest.File):
            kinds = ("module", "doctest", "other")
            path = str(collector.path)
            found = _kind(collector), self._files.get(path, "module")
            self._files[path] = max(found, key=kinds.index)
            return empty_report(collector)
        if isinstance(collector, pytest.Directory) and not _can_enter(collector.path):
            self._unreadable[str(collector.path)] = "permission denied"
            return empty_report(collector)
        return None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._failure = report.longreprtext

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session) -> Generator[None, None, None]:
        config = session.config
        if self._failure:
            message = self._failure.strip().rpartition("\n")[2].removeprefix("E").strip()
            self._journal.write(Step.COLLECT_FAILED, message=message, detail=clip(self._failure))
            internals.end_session(session)
        self._options["random_seed"] = getattr(config.option, "randomly_seed", None)
        self._options["sys_path"] = suite.import_path(config, self._files)
        self._options |= suite.limits(config) | self._describe(self._files)
        changed = {name for name, _ in self._first_environment.items() ^ os.environ.items()}
        self._options["variables_set"] = [(name, os.environ.get(name)) for name in sorted(changed)]
        self._journal.write(
            Step.ANSWERED,
            files={path: self._files[path] for path in sorted(self._files, key=self._position)},
            options=self._options,
            markers=suite.marker_names(config),
            conftests=self._guard.seen,
            initial_conftests=self._initial_conftests,
            skipped_conftests=self._guard.skipped,
            plugins=suite.plugin_files(config),
            unreadable=self._unreadable,
            flags=internals.flags_of(config),
            dropped_options=self._guard.dropped_options,
            marker_in_use=self._marker_probe.answer(session),
        )
        internals.end_session(session)
        yield

    def _scan(
        self, session: pytest.Session, folder: Path, scan: Callable[[], internals.Entries]
    ) -> internals.Entries:
        """Returns the entries that pytest must see, and lists plain modules itself, for speed."""
        entries, config = scan(), session.config
        if folder == self._temp_folder:
            # The temp folder is in the suite. Runs keep their warm-up and `tmp_path`s there.
            entries = [entry for entry in entries if not entry.name.startswith(_OUR_FOLDERS)]
        if not any(str(it) in self._arguments for it in (folder, *folder.parents)):
            return entries
        patterns = config.getini("python_files")
        is_ignored = internals.ignore_predicate(session, folder)
        test_like = [*(pattern.rpartition("/")[2] for pattern in patterns), "conftest.py", "tests"]
        # pytest passes over a broken link in silence, and the tests that it stands for never run.
        with os.scandir(folder) as everything:
            links = [it for it in everything if it.is_symlink() and not os.path.exists(it)]
        for link in links:
            if any(fnmatch(link.name, it) for it in test_like) and not is_ignored(Path(link)):
                self._unreadable[link.path] = f"it is a broken link to {os.readlink(link)}"
        for closed in [it for it in entries if it.is_dir() and not _can_enter(it.path)]:
            entries.remove(closed)
            if not is_ignored(Path(closed)):
                self._unreadable[closed.path] = "permission denied"
        if not (internals.is_tested_version() and _collects_by_name_alone(config)):
            return entries
        left = []
        for entry in entries:
            is_test = entry.name.endswith(".py") and any(fnmatch(entry.name, it) for it in patterns)
            path = folder / entry.name
            if not (is_test and entry.is_file()) or internals.is_named_in_arguments(session, path):
                left.append(entry)
            elif not is_ignored(path):
                self._files.setdefault(entry.path, "module")
        return left

    def _position(self, path: str) -> tuple[int, list[str]]:
        """Returns a sort key for pytest's order: by argument, then by name."""
        parts = path.split(os.sep)
        above = (os.sep.join(parts[:count]) for count in range(1, len(parts) + 1))
        return min((self._arguments[it] for it in above if it in self._arguments), default=0), parts


def _can_enter(folder: str | Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)


def _collects_by_name_alone(config: pytest.Config) -> bool:
    options = vars(config.option)
    has_doctests = options.get("doctestmodules") or options.get("doctestglob")
    return not has_doctests and internals.is_only_implemented_by_pytest(config, *_COLLECTOR_HOOKS)


def _kind(collector: pytest.File) -> str:
    if type(collector) is pytest.Module and collector.path.suffix == ".py":
        return "module"
    return "doctest" if internals.is_doctest_module(collector) else "other"

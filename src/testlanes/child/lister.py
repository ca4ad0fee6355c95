"""Lists the files that pytest would collect, without importing any of them."""

import functools
import os
import sys
import traceback
import types
from collections.abc import Callable, Generator, Sequence
from fnmatch import fnmatch
from pathlib import Path

import pytest

from testlanes.child import internals
from testlanes.child.focus import empty_report
from testlanes.child.journal import JournalWriter
from testlanes.child.options import ini, option_or_ini, suite_timeout
from testlanes.child.protocol import EVERY_CONFTEST, Step, clip

_COLLECTOR_HOOKS = (
    "pytest_collect_file",
    "pytest_pycollect_makemodule",
    "pytest_make_collect_report",
)
_UNSUPPORTED = {
    "usepdb": "--pdb",
    "lf": "--lf",
    "trace": "--trace",
    "collectonly": "--collect-only",
    "stepwise": "--stepwise",
    "stepwise_skip": "--stepwise-skip",
    "setuponly": "--setup-only",
    "setupplan": "--setup-plan",
    "showfixtures": "--fixtures",
    "looponfail": "--looponfail",
}


class ConftestGuard:
    """Journals each conftest's import, and goes on without one that fails or is known to."""

    def __init__(self, config: pytest.Config, skip: Sequence[str], journal: JournalWriter) -> None:
        self._config = config
        self._journal = journal
        self._skip_all = EVERY_CONFTEST in skip
        self._broken = [Path(path) for path in skip]
        self._modules: dict[Path, types.ModuleType] = {}
        self.skipped: list[str] = []
        internals.around_conftest_imports(config, self._load)

    @property
    def seen(self) -> list[str]:
        return [str(path) for path in self._modules]

    def drop_unknown_arguments(
        self, parser: pytest.Parser, args: list[str], paths: Sequence[str]
    ) -> None:
        """A conftest that is not loaded has not added its options."""
        if self.skipped:
            known, unknown = parser.parse_known_and_unknown_args(args)
            values = [it for it in known.file_or_dir if not os.path.exists(it.partition("::")[0])]
            dropped = {*unknown, *([] if known.pyargs else values)} - set(paths)
            args[:] = [it for it in args if it not in dropped]

    def _load(self, path: Path, load: Callable[[], types.ModuleType]) -> types.ModuleType:
        if path not in self._modules:
            module = None
            if not (self._skip_all or any(it.parent in path.parents for it in self._broken)):
                module = self._try(path, load)
            if module is None:
                self.skipped.append(str(path))
            self._modules[path] = module or types.ModuleType("conftest")
        return self._modules[path]

    def _try(self, path: Path, load: Callable[[], types.ModuleType]) -> types.ModuleType | None:
        self._journal.write(Step.CONFTEST, path=str(path), state="loading")
        try:
            module = load()
        except BaseException as error:
            cause = "".join(traceback.format_exception_only(error.__cause__ or error)).strip()
            self._broken.append(path)
            self._journal.write(Step.CONFTEST, path=str(path), state="failed", why=clip(cause, 500))
            return None
        self._journal.write(Step.CONFTEST, path=str(path), state="loaded")
        return module


class Lister:
    def __init__(self, journal: JournalWriter, guard: ConftestGuard) -> None:
        self._journal = journal
        self._guard = guard
        self._files: dict[str, str] = {}
        self._unreadable: dict[str, str] = {}
        self._options: dict[str, object] = {}
        self._initial_conftests: list[str] = []
        # The position of each path argument.
        self._arguments: dict[str, int] = {}
        self._failure = ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        # Registered after the option setter, so this sees the suite's own values.
        self._options = _suite_options(config)
        self._initial_conftests = self._guard.seen
        for name in _UNSUPPORTED:
            setattr(config.option, name, False)
        config.option.collectonly = True
        self._journal.write(Step.REACHED)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        config = session.config
        config.args[:] = dict.fromkeys(argument.partition("::")[0] for argument in config.args)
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
        self._options["sys_path"] = _import_path(config, self._files)
        self._journal.write(
            Step.ANSWERED,
            files={path: self._files[path] for path in sorted(self._files, key=self._position)},
            options=self._options,
            markers=_marker_names(config),
            conftests=self._guard.seen,
            initial_conftests=self._initial_conftests,
            skipped_conftests=self._guard.skipped,
            plugins=_plugin_files(config),
            unreadable=self._unreadable,
        )
        internals.end_session(session)
        yield

    def _scan(
        self, session: pytest.Session, folder: Path, scan: Callable[[], internals.Entries]
    ) -> internals.Entries:
        """The entries that pytest must look at. Plain test modules are listed here, for speed."""
        entries, config = scan(), session.config
        if not any(str(it) in self._arguments for it in (folder, *folder.parents)):
            return entries
        patterns, hooks = config.getini("python_files"), session.gethookproxy(folder)

        def is_ignored(path: Path) -> bool:
            return bool(hooks.pytest_ignore_collect(collection_path=path, config=config))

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
        if not _collects_by_name_alone(config):
            return entries
        left = []
        for entry in entries:
            is_test = entry.name.endswith(".py") and any(fnmatch(entry.name, it) for it in patterns)
            if not (is_test and entry.is_file()) or session.isinitpath(path := folder / entry.name):
                left.append(entry)
            elif not is_ignored(path):
                self._files.setdefault(entry.path, "module")
        return left

    def _position(self, path: str) -> tuple[int, list[str]]:
        """As pytest walks: by argument, then by name."""
        parts = path.split(os.sep)
        above = (os.sep.join(parts[:count]) for count in range(1, len(parts) + 1))
        return min((self._arguments[it] for it in above if it in self._arguments), default=0), parts


def _can_enter(folder: str | Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)


def _collects_by_name_alone(config: pytest.Config) -> bool:
    options = vars(config.option)
    return not (options.get("doctestmodules") or options.get("doctestglob")) and all(
        internals.is_only_implemented_by_pytest(config, hook) for hook in _COLLECTOR_HOOKS
    )


def _marker_names(config: pytest.Config) -> list[str]:
    return [line.split(":")[0].split("(")[0].strip() for line in config.getini("markers")]


def _kind(collector: pytest.File) -> str:
    if type(collector) is pytest.Module and collector.path.suffix == ".py":
        return "module"
    return "doctest" if type(collector).__name__ == "DoctestModule" else "other"


def _suite_options(config: pytest.Config) -> dict[str, object]:
    option = config.option

    def absolute(path: object) -> str:
        return os.path.abspath(os.path.expanduser(os.path.expandvars(str(path)))) if path else ""

    cache_dir = os.path.expanduser(os.path.expandvars(ini(config, "cache_dir") or ""))
    return {
        "rootdir": str(config.rootpath),
        "marker": option.markexpr,
        "keyword": option.keyword,
        "maxfail": option.maxfail or 0,
        "timeout": suite_timeout(config),
        "testpaths": config.getini("testpaths"),
        # Plugins have not added theirs yet.
        "declared_markers": _marker_names(config),
        "junit_path": absolute(getattr(option, "xmlpath", None)),
        "junit_prefix": getattr(option, "junitprefix", None) or "",
        "junit_suite": ini(config, "junit_suite_name") or "pytest",
        "junit_logs_passes": ini(config, "junit_logging") not in (None, "no")
        and ini(config, "junit_log_passing_tests"),
        "log_file": absolute(option_or_ini(config, "log_file")),
        "log_file_appends": option_or_ini(config, "log_file_mode") == "a",
        "basetemp": absolute(option.basetemp),
        "cache_dir": cache_dir and str(config.rootpath / cache_dir),
        "coverage": bool(getattr(option, "cov_source", None) and not option.no_cov),
        "xdist": bool(getattr(option, "numprocesses", None)),
        "hide_warnings": getattr(option, "disable_warnings", False),
        "unsupported": [flag for name, flag in _UNSUPPORTED.items() if vars(option).get(name)],
    }


def _import_path(config: pytest.Config, files: dict[str, str]) -> list[str]:
    """`sys.path` as test modules will see it: pytest adds the folder above each one's package."""
    mode = config.getoption("importmode")
    roots = []
    for folder in dict.fromkeys(map(os.path.dirname, files) if mode != "importlib" else ()):
        root = folder
        while os.path.isfile(os.path.join(root, "__init__.py")) and root != os.path.dirname(root):
            root = os.path.dirname(root)
        if root != folder or config.rootpath == Path(folder):
            roots.append(root)
    return list(dict.fromkeys([*roots, *sys.path] if mode == "prepend" else [*sys.path, *roots]))


def _plugin_files(config: pytest.Config) -> list[str]:
    """The source of each plugin that could mark a test."""
    files = []
    for plugin in config.pluginmanager.get_plugins():
        is_module = isinstance(plugin, types.ModuleType)
        name = getattr(plugin, "__name__" if is_module else "__module__", "")
        package = str(name).partition(".")[0]
        path = getattr(plugin if is_module else sys.modules.get(name), "__file__", None)
        if not path or package in ("_pytest", "testlanes") or Path(path).name == "conftest.py":
            continue
        # It turns Django's test tags into markers, but only in a suite that uses Django.
        if package == "pytest_django" and "django.conf" not in sys.modules:
            continue
        files.append(os.path.abspath(path))
    return sorted(set(files))

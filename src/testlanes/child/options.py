"""Sets pytest's options for one process, and makes private what processes would fight over."""

import functools
import json
import os
import shutil
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from testlanes.child import internals, protocol
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import CoverageTask, ListTask, Request, Step, TestTask
from testlanes.child.selecting import demands

__tracebackhide__ = True


def option_or_ini(config: pytest.Config, name: str) -> Any:
    value = getattr(config.option, name, None)
    return ini(config, name) if value is None else value


def ini(config: pytest.Config, name: str) -> Any:
    """Returns an ini value, or None if the plugin that has it is not loaded."""
    try:
        return config.getini(name)
    except ValueError:
        return None


def suite_timeout(config: pytest.Config) -> float | None:
    values = getattr(config.option, "timeout", None), os.environ.get("PYTEST_TIMEOUT")
    value = next((it for it in (*values, ini(config, "timeout")) if it not in (None, "")), None)
    try:
        return None if value is None else float(value)
    except ValueError:
        raise pytest.UsageError(f"the suite's timeout, {value!r}, is not a number") from None


def absolute_path(path: object) -> str:
    return os.path.abspath(os.path.expanduser(os.path.expandvars(str(path)))) if path else ""


def junit_options(config: pytest.Config) -> dict[str, object]:
    """Returns the JUnit fields of `SuiteOptions`."""
    return {
        "junit_path": absolute_path(getattr(config.option, "xmlpath", None)),
        "junit_prefix": getattr(config.option, "junitprefix", None) or "",
        "junit_suite": ini(config, "junit_suite_name") or "pytest",
        "junit_family": ini(config, "junit_family") or "xunit2",
    }


class OptionSetter:
    """Sets the options. A path is replaced just before pytest uses it: any hook may set it."""

    def __init__(
        self, request: Request, journal: JournalWriter, early_config: pytest.Config
    ) -> None:
        self._request, self._journal = request, journal
        early = self._early = internals.early_options(early_config)
        _turn_off_xdist(early)
        match request.task:
            case TestTask(no_capture=no_capture):
                if no_capture:
                    early.capture = "no"
                if getattr(early, "cov_source", None):
                    os.environ["COVERAGE_FILE"] = request.part + protocol.COVERAGE_SUFFIX
            case task if not isinstance(task, CoverageTask):
                early.no_cov = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        task, option = self._request.task, config.option
        _turn_off_xdist(option)
        prepares_run = isinstance(task, ListTask) and task.prepare_run
        if prepares_run and option.basetemp:
            # pytest empties `--basetemp` when a run starts; here each process gets a folder inside.
            shutil.rmtree(option.basetemp, ignore_errors=True)
        option.cacheclear = getattr(option, "cacheclear", False) if prepares_run else False
        self._typed_junit, self._typed_basetemp = junit_options(config), option.basetemp
        overrides = {
            "tmpdir": self._take_basetemp,
            "junitxml": self._take_junit_path,
            "logging": self._take_log_file,
            "xdist": lambda config: _turn_off_xdist(config.option),
        }
        for plugin, override in overrides.items():
            internals.before_configure_of(config, plugin, functools.partial(override, config))
        if isinstance(task, TestTask):
            self._set_test_options(config, task)
        return (yield)

    def _take_basetemp(self, config: pytest.Config) -> None:
        request, option = self._request, config.option
        own = request.task.basetemp if isinstance(request.task, TestTask) else ""
        if own and option.basetemp and option.basetemp != self._typed_basetemp:
            # pytest would empty the folder that a hook has named, in each process.
            os.makedirs(option.basetemp, exist_ok=True)
            own = os.path.join(option.basetemp, os.path.basename(request.part))
        option.basetemp = own or os.path.join(request.folder, "pytest")

    def _take_junit_path(self, config: pytest.Config) -> None:
        if (current := junit_options(config)) != self._typed_junit:
            self._journal.write(Step.OBSERVED, topic=protocol.JUNIT_SET_BY_A_HOOK, fact=current)
        config.option.xmlpath = None

    def _take_log_file(self, config: pytest.Config) -> None:
        if path := option_or_ini(config, "log_file"):
            part, mode = self._request.part, option_or_ini(config, "log_file_mode") or "w"
            # The target is relative, since a cluster's worker has the suite in another folder.
            here, path = config.invocation_params.dir, Path(os.path.abspath(path))
            target = path.relative_to(here) if path.is_relative_to(here) else path
            Path(part + protocol.LOG_TARGET_SUFFIX).write_text(json.dumps([str(target), mode]))
            config.option.log_file = part + protocol.LOG_FILE_SUFFIX

    def _set_test_options(self, config: pytest.Config, task: TestTask) -> None:
        option, assignment = config.option, task.assignment
        option.markexpr = task.marker
        option.keyword = task.keyword
        option.maxfail = assignment.maxfail if assignment else 0
        # Under `-p no:terminal`, pytest has no such option.
        option.verbose = getattr(option, "verbose", 0) + task.verbosity
        if task.no_capture:
            option.capture = "no"
        if task.random_seed is not None:
            option.randomly_seed = task.random_seed
        own_timeout = assignment.timeout if assignment else None
        limits = own_timeout, suite_timeout(config), task.default_timeout
        option.timeout = next(limit for limit in limits if limit is not None)
        if task.timeout_method:
            option.timeout_method = task.timeout_method
        # Warnings and coverage are judged once, over all processes.
        option.max_warnings = sys.maxsize
        self._early.cov_report, self._early.cov_fail_under = {}, None

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        for line in demands.MARKERS:
            config.addinivalue_line("markers", line)
        internals.leave_run_history_alone(config)


def _turn_off_xdist(options: Any) -> None:
    if hasattr(options, "numprocesses"):
        options.numprocesses, options.dist, options.distload, options.tx = 0, "no", False, []

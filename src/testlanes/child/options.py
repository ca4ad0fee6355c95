"""Sets pytest's options for one process, and makes private what processes would fight over."""

import os
import shutil
import sys
from collections.abc import Generator
from typing import Any

import pytest

from testlanes.child import demands, internals
from testlanes.child.protocol import (
    COVERAGE_SUFFIX,
    LOG_FILE_SUFFIX,
    CoverageTask,
    ListTask,
    Request,
    TestTask,
)

__tracebackhide__ = True


def option_or_ini(config: pytest.Config, name: str) -> Any:
    value = getattr(config.option, name, None)
    return ini(config, name) if value is None else value


def ini(config: pytest.Config, name: str) -> Any:
    """An ini value, or None if the plugin that has it is not loaded."""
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


class OptionSetter:
    def __init__(self, request: Request, early_config: pytest.Config) -> None:
        self._request = request
        early = self._early = internals.early_options(early_config)
        _turn_off_xdist(early)
        match request.task:
            case TestTask(stream=stream):
                if stream:
                    early.capture = "no"
                if getattr(early, "cov_source", None):
                    os.environ["COVERAGE_FILE"] = request.part + COVERAGE_SUFFIX
            case task if not isinstance(task, CoverageTask):
                early.no_cov = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        request, task, option = self._request, self._request.task, config.option
        _turn_off_xdist(option)
        prepares_run = isinstance(task, ListTask) and task.prepare_run
        if prepares_run and option.basetemp:
            # pytest empties it when a run starts; here each process gets a folder inside.
            shutil.rmtree(option.basetemp, ignore_errors=True)
        option.basetemp = os.path.join(request.folder, "pytest")
        option.cacheclear = prepares_run and getattr(option, "cacheclear", False)
        option.xmlpath = None
        if option_or_ini(config, "log_file"):
            option.log_file = request.part + LOG_FILE_SUFFIX
        if isinstance(task, TestTask):
            self._set_test_options(config, task)
        return (yield)

    def _set_test_options(self, config: pytest.Config, task: TestTask) -> None:
        option, assignment = config.option, task.assignment
        option.basetemp = task.basetemp or option.basetemp
        option.markexpr = task.marker
        option.keyword = task.keyword
        option.maxfail = assignment.maxfail if assignment else 0
        if task.stream:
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

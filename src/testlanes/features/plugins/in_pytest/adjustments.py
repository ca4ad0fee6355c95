"""Keeps known plugins from doing in every session what a run is to do once, or not at all."""

import shutil
import types
from collections.abc import Callable, Generator
from pathlib import Path

import pytest

from testlanes.child.protocol import ListTask, Request, TestTask
from testlanes.features.plugins.in_pytest.inventory import plugins_of
from testlanes.features.plugins.known import Clears

__tracebackhide__ = True


class Adjustments:
    """Sets the options that the table of known plugins gives for this kind of process."""

    def __init__(
        self, request: Request, lacks_conftests: Callable[[], bool] = lambda: False
    ) -> None:
        self._task, self._lacks_conftests = request.task, lacks_conftests
        self._runs_tests = request.runs_tests and not request.task.only_inspects
        self._is_alone = bool(request.node and request.node.is_alone)
        self._is_led = bool(request.node and request.node.is_led) and self._runs_tests

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        rows = [plugin.row for plugin in plugins_of(config) if plugin.row]
        for row in rows:
            if not self._runs_tests:
                vars(config.option).update(row.outside_tests)
            if self._is_led:
                vars(config.option).update(row.when_led)
        if not self._clears_by_itself():
            for clears in (row.clears for row in rows if row.clears):
                if _keep_from_clearing(config, clears) and self._clears_for_the_run():
                    _clear(config, clears)
        if self._is_led and isinstance(self._task, TestTask) and self._task.stream:
            # The lead prints these summaries.
            config.option.durations, config.option.reportchars = None, "N"
        return (yield)

    def _clears_by_itself(self) -> bool:
        """Returns whether this is the first process of a run that needs only one."""
        assignment = self._task.assignment if isinstance(self._task, TestTask) else None
        return self._is_alone and assignment is not None and assignment.only is None

    def _clears_for_the_run(self) -> bool:
        task = self._task
        return isinstance(task, ListTask) and task.prepare_run and not self._lacks_conftests()


def _keep_from_clearing(config: pytest.Config, clears: Clears) -> bool:
    """Keeps the plugin from emptying its folder. Returns whether it would have done so."""
    if clears.fixture:
        override = types.ModuleType(f"testlanes.{clears.fixture}")
        vars(override)[clears.fixture] = pytest.fixture(scope="session")(lambda: None)
        config.pluginmanager.register(override)
        return True
    was_on = bool(vars(config.option).get(clears.switch))
    vars(config.option)[clears.switch] = False
    return was_on


def _clear(config: pytest.Config, clears: Clears) -> None:
    own = [getattr(it, "__file__", "") for it in config.pluginmanager.get_plugins()]
    conftests = [file for file in own if str(file).endswith("conftest.py")]
    # A conftest that overrides the fixture decides for itself what is emptied.
    if clears.fixture and any(clears.fixture.encode() in Path(it).read_bytes() for it in conftests):
        return
    if folder := vars(config.option).get(clears.folder):
        shutil.rmtree(folder, ignore_errors=True)

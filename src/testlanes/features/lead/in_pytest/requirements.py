"""Finds out, during a listing, who in a suite needs a lead, and for what."""

import contextlib
import functools
import os
import types
from collections.abc import Callable, Collection, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import ListTask, Step
from testlanes.features.lead.in_pytest.worker import Worker
from testlanes.features.plugins.in_pytest.inventory import (
    END_HOOKS,
    START_HOOKS,
    Plugin,
    asks_at_import,
    expects_a_controller,
    is_always_apart,
    is_suites_own,
    plugins_of,
    source_of,
)
from testlanes.system import paths, system

__tracebackhide__ = True

_SUMMARY_OPTIONS = {"-r": "-r", "--report-chars": "-r", "--durations": "--durations"}


class Requirements:
    def __init__(
        self,
        task: ListTask,
        folder: str,
        worker: Worker,
        journal: JournalWriter,
        config: pytest.Config,
    ) -> None:
        self._journal = journal
        self._task, self._folder, self._worker, self._config = task, folder, worker, config
        self._setting_up: dict[str, Plugin] = {}
        self._summing_up: dict[str, Plugin] = {}
        self._conftests: list[str] = []
        self._holds = ""
        self._has_answered = False
        internals.around_conftest_imports(config, self._import_conftest)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        for plugin in self._look_at_plugins():
            if plugin.name in self._setting_up and self._task.may_want_lead:
                # They may count on a lead's work. The runner lists again once it has one.
                for name in START_HOOKS:
                    internals.mute(plugin.hooks.get(name, ()))
            elif plugin.is_own:
                self._watch_configure(plugin)
        try:
            return (yield)
        finally:
            # A listing that has failed may have done so for want of a lead.
            if not self._has_answered:
                self._journal.write(
                    Step.LEAD_WANTED, requirements=self.of(()), last_asker=self._worker.last_asker
                )

    def of(self, files: Collection[str]) -> dict[str, object]:
        """The fields of a `LeadRequirements`."""
        config, askers = self._config, self._worker.askers
        self._has_answered = True
        everyone = {plugin.name: plugin for plugin in self._look_at_plugins()}
        for name, module in askers.items():
            file = str(module.get("__file__"))
            plugin = everyone.get(name) or Plugin(name, is_suites_own(file), {file})
            is_setup = plugin.is_own or expects_a_controller(name)
            (self._setting_up if is_setup else self._summing_up)[name] = plugin
        if "syrupy" in self._summing_up and not _has_snapshots(config, files):
            del self._summing_up["syrupy"]
        wanting = self._summing_up | self._setting_up
        changed = [
            (flag, str(value).replace(self._folder, ""))
            for _, flag, value in internals.changed_options(config)
        ]
        core = [(_SUMMARY_OPTIONS[flag], it) for flag, it in changed if flag in _SUMMARY_OPTIONS]
        installed = [plugin for plugin in wanting.values() if not plugin.is_own]
        options = {plugin.name: _mentioned(changed, [plugin]) for plugin in installed}
        return {
            "plugins": [self._shown(name) for name in wanting],
            "flags": [flag for flag, _ in core],
            "needs_workers": bool(self._setting_up)
            or any(name in askers or it.knows_xdist_in(*END_HOOKS) for name, it in wanting.items()),
            "sets_up": [self._shown(name) for name in self._setting_up],
            "conftests": [path for path in self._conftests if path in wanting],
            "judge": next((self._shown(it.name) for it in wanting.values() if it.judges), ""),
            "holds": self._holds,
            "setup_values": _mentioned(
                [*changed, *self._task.variables], self._setting_up.values()
            ),
            "report_values": [*core, *(pair for pairs in options.values() for pair in pairs)],
            "outputs": [
                (name, paths)
                for name, pairs in options.items()
                if (paths := " ".join(value for _, value in pairs if Path(value).suffix))
                or (pairs and name in askers)
            ],
        }

    def _look_at_plugins(self) -> list[Plugin]:
        plugins = [it for it in plugins_of(self._config) if not is_always_apart(it.name)]
        plugins = [plugin for plugin in plugins if plugin.name not in self._worker.node.apart]
        for plugin in plugins:
            if plugin.is_own and plugin.sets_up:
                self._setting_up.setdefault(plugin.name, plugin)
            elif plugin.sums_up and not plugin.is_quiet(self._config):
                self._summing_up[plugin.name] = plugin
        return plugins

    def _import_conftest(self, path: Path, load: Callable[[], types.ModuleType]) -> Any:
        file = str(path)
        if file in self._conftests:
            return load()
        self._conftests.append(file)
        with self._watching_open_resources(file):
            module = load()
        # One that failed has no hooks to look at, and may have failed for want of a lead.
        has_failed = not hasattr(module, "__file__")
        if asks_at_import(file) or (has_failed and b"workerinput" in source_of(file)):
            self._setting_up[file] = Plugin(file, True, {file})
        return module

    def _watch_configure(self, plugin: Plugin) -> None:
        for hook in plugin.hooks.get("pytest_configure", ()):
            if "pytest_unconfigure" in plugin.hooks:
                self._holds = self._shown(plugin.name)
            internals.run_within(
                hook, functools.partial(self._watching_open_resources, plugin.name)
            )

    @contextlib.contextmanager
    def _watching_open_resources(self, name: str) -> Iterator[None]:
        before = system.own.scarce_resources()
        yield
        if system.own.scarce_resources() - before:
            self._holds = self._shown(name)

    def _shown(self, name: str) -> str:
        return paths.relative(name, self._config.rootpath) if os.path.isabs(name) else name


def _mentioned(pairs: list[tuple[str, str]], plugins: Collection[Plugin]) -> list[tuple[str, str]]:
    """The options or variables, with their values, that one of the plugins has a use for."""

    def is_used(name: str, plugin: Plugin) -> bool:
        return any(plugin.mentions(f"{quote}{name}{quote}") for quote in "'\"")

    return [pair for pair in pairs if any(is_used(pair[0], plugin) for plugin in plugins)]


def _has_snapshots(config: pytest.Config, files: Collection[str]) -> bool:
    name = getattr(config.option, "snapshot_dirname", "__snapshots__")
    folders = {os.path.join(os.path.dirname(file), name) for file in files}
    return bool(config.getoption("update_snapshots", False)) or any(map(os.path.isdir, folders))

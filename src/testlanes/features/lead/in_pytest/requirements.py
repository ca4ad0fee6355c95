"""Finds out, during a listing, who in a suite needs a lead, and for what."""

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import ListTask, Node, Role, Step
from testlanes.child.questions import ask
from testlanes.features.lead.messages import LISTING_FAILED
from testlanes.features.plugins.in_pytest.inventory import START_HOOKS, Plugin, conftest_name
from testlanes.features.plugins.in_pytest.roles import RoleFinder
from testlanes.features.plugins.in_pytest.texts import source_of
from testlanes.system import system

__tracebackhide__ = True

_SUMMARY_OPTIONS = {"-r": "-r", "--report-chars": "-r", "--durations": "--durations"}


class Requirements:
    """`options` are those that the listing has so far. `join` makes it the worker of a lead."""

    def __init__(
        self,
        task: ListTask,
        folder: str,
        roles: RoleFinder,
        journal: JournalWriter,
        config: pytest.Config,
        options: dict[str, object],
        join: Callable[[Node], None],
    ) -> None:
        self._options, self._join = options, join
        self._journal = journal
        self._task, self._folder, self._roles, self._config = task, folder, roles, config
        # By name.
        self._conftests: dict[str, str] = {}
        self._holds = ""
        # The plugin that has raised as it started, and that asks whether this is a worker.
        self._culprit = ""
        self._has_answered = False
        internals.around_conftest_imports(config, self._import_conftest)

    # The last, so that a lead's work comes after all that the run clears.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        everyone = [(plugin, self._roles.role_of(plugin)) for plugin in self._roles.plugins()]
        lacks_lead = self._task.may_want_lead and not self._wait_for_a_lead(everyone)
        for plugin, role in everyone:
            starts, is_led = plugin.hooks_named(*START_HOOKS), role.kind == "lead"
            if is_led and role.is_own and role.sets_up and lacks_lead:
                # They may count on a lead's work. The runner lists again once it has one.
                internals.mute(starts)
                continue
            for hook in starts if is_led and role.asks else ():
                internals.run_within(hook, functools.partial(self._blaming, plugin.name))
            if plugin.is_own:
                self._watch_configure(plugin)
        try:
            return (yield)
        finally:
            # A listing that has failed may have done so for want of a lead.
            if not self._has_answered:
                fact = {"options": self.describe(()), "culprit": self._culprit}
                self._journal.write(Step.OBSERVED, topic=LISTING_FAILED, fact=fact)

    def describe(self, files: Collection[str]) -> dict[str, object]:
        """Fields of the suite's options."""
        self._has_answered = True
        return self._roles.describe(files) | {"lead": self._requirements()}

    def _wait_for_a_lead(self, everyone: list[tuple[Plugin, Role]]) -> bool:
        """Returns whether it has one now. It spares the conftests a second listing's import."""
        setting_up = [role for _, role in everyone if role.calls_for_a_lead and role.sets_up]
        has_missed_it = any(role.asks_at_import or it.has_failed for it, role in everyone)
        # pytest would clear the cache of what the lead has put there.
        is_too_soon = self._task.options_only or self._config.option.cacheclear
        if not setting_up or has_missed_it or is_too_soon:
            return False
        known = self._roles.describe(()) | {"lead": self._requirements()}
        node = ask(self._folder, self._options | known)
        if node:
            self._join(node)
        return bool(node)

    def _requirements(self) -> dict[str, object]:
        """The fields of a `LeadRequirements`."""
        everyone = [(plugin, self._roles.role_of(plugin)) for plugin in self._roles.plugins()]
        wanting = [(plugin, role) for plugin, role in everyone if role.calls_for_a_lead]
        setting_up = [plugin for plugin, role in wanting if role.sets_up]
        changed = [
            (flag, str(value).replace(self._folder, ""))
            for _, flag, value in internals.changed_options(self._config)
        ]
        core = [(_SUMMARY_OPTIONS[flag], it) for flag, it in changed if flag in _SUMMARY_OPTIONS]
        options = {role: _mentioned(changed, [it]) for it, role in wanting if not role.is_own}
        names = [role.name for _, role in wanting]
        return {
            "plugins": names,
            "flags": [flag for flag, _ in core],
            "needs_workers": any(role.asks for _, role in wanting),
            "sets_up": [plugin.name for plugin in setting_up],
            "is_awaited": any(role.sets_up or role.is_awaited for _, role in wanting),
            "conftests": [path for name, path in self._conftests.items() if name in names],
            "judge": next((role.name for _, role in wanting if role.judges), ""),
            "holds": self._holds,
            "setup_values": _mentioned([*changed, *self._task.variables], setting_up),
            "report_values": [*core, *(pair for pairs in options.values() for pair in pairs)],
            "outputs": [
                (role.name, paths)
                for role, pairs in options.items()
                if (paths := " ".join(value for _, value in pairs if Path(value).suffix))
                or (pairs and role.asks and not role.gives_output)
            ],
        }

    def _import_conftest(self, path: Path, load: Callable[[], types.ModuleType]) -> Any:
        name = conftest_name(self._config, path)
        if name in self._conftests or self._task.skips_conftests:
            return load()
        self._conftests[name] = str(path)
        with self._watching_open_resources(name):
            module = load()
        has_failed = not hasattr(module, "__file__")
        self._roles.conftests.append(Plugin(name, True, {str(path)}, has_failed=has_failed))
        return module

    def _watch_configure(self, plugin: Plugin) -> None:
        for hook in plugin.hooks_named("pytest_configure"):
            if "pytest_unconfigure" in plugin.hooks:
                self._holds = plugin.name
            watch = functools.partial(self._watching_open_resources, plugin.name)
            internals.run_within(hook, watch)

    @contextlib.contextmanager
    def _watching_open_resources(self, name: str) -> Iterator[None]:
        before = system.own.scarce_resources()
        yield
        if system.own.scarce_resources() - before:
            self._holds = name

    @contextlib.contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        before, self._culprit = self._culprit, name
        yield
        self._culprit = before


def _mentioned(pairs: list[tuple[str, str]], plugins: Collection[Plugin]) -> list[tuple[str, str]]:
    """The options or variables, with their values, that one of the plugins has a use for."""
    text = "".join(source_of(file) for plugin in plugins for file in plugin.files)
    return [pair for pair in pairs if f"'{pair[0]}'" in text or f'"{pair[0]}"' in text]

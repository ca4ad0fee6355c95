"""Finds out, during a listing, who in a suite needs a lead, and for what."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import ListTask, Node, Role, Step
from testlanes.child.questions import ask
from testlanes.features.lead.messages import ASKERS
from testlanes.features.plugins.in_pytest.inventory import (
    CONTROLLER_HOOKS,
    END_HOOKS,
    Plugin,
    plugins_of,
)
from testlanes.features.plugins.in_pytest.observation import Asking, StartObserver, has_raised
from testlanes.features.plugins.in_pytest.options import describe_rows
from testlanes.features.plugins.in_pytest.roles import RoleFinder
from testlanes.system import system

__tracebackhide__ = True

_SUMMARY_OPTIONS = {"-r": "-r", "--report-chars": "-r", "--durations": "--durations"}

_Roles = list[tuple[Plugin, Role]]


class Requirements:
    """Observes plugins in a listing. When a conftest looks for a worker, waits for a lead.

    `options` holds the `SuiteOptions` so far. `join` makes this process the new lead's worker.
    """

    def __init__(
        self,
        task: ListTask,
        folder: str,
        journal: JournalWriter,
        config: pytest.Config,
        options: dict[str, object],
        join: Callable[[Node], None],
    ) -> None:
        self._task, self._folder, self._journal, self._config = task, folder, journal, config
        self._options, self._join = options, join
        self._observer = StartObserver(config, self._on_worker_check)
        self.finder = RoleFinder(task, config, self._observer)
        # Every conftest met so far, by name, since one without a hook has a role too.
        self._conftests: dict[str, Plugin] = {}
        self._resource_holder = ""
        self._has_parsed_options = False
        # The plugins that have looked for a worker, and those of them for which a lead was started.
        self._answered: set[str] = set()
        self._served: set[str] = set()
        self._failed_conftests: set[str] = set()
        self._error: BaseException | None = None
        self._final_roles: _Roles = []
        internals.around_conftest_imports(config, self._import_conftest)

    # The innermost wrapper, so that a lead's work comes after all that the run clears.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        self._answered |= {plugin.name for plugin in self._askers()}
        self._has_parsed_options = True
        for plugin in plugins_of(self._config):
            if plugin.is_own:
                self._watch_configure(plugin)
        try:
            return (yield)
        finally:
            self._report_askers()

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._error = excinfo.value

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._error = excinfo.value

    def describe(self, files: Collection[str]) -> dict[str, object]:
        """Returns fields of the suite's options, once the listing has found these files."""
        self._final_roles = self._roles(files)
        return self._option_fields(self._final_roles, len(files))

    def role_of(self, plugin: Plugin) -> Role:
        """Returns the plugin's final role, or in a failed listing the role that it had by then."""
        final = (role for _, role in self._final_roles if role.name == plugin.name)
        return next(final, None) or self.finder.role_of(plugin)

    def _plugins(self) -> list[Plugin]:
        loaded = {plugin.name: plugin for plugin in plugins_of(self._config)}
        return list((self._conftests | loaded).values())

    def _roles(self, files: Collection[str] = ()) -> _Roles:
        return [(plugin, self.finder.role_of(plugin, files)) for plugin in self._plugins()]

    def _askers(self) -> list[Plugin]:
        unknown = [plugin for plugin in self._plugins() if not plugin.row]
        return [plugin for plugin in unknown if self._observer.asking(plugin) is not Asking.NO]

    def _on_worker_check(self) -> None:
        new = [plugin for plugin in self._askers() if plugin.name not in self._answered]
        self._answered |= {plugin.name for plugin in new}
        if self._can_wait_for_a_lead() and any(self.finder.role_of(it).sets_up for it in new):
            # A module that a conftest imports may ask before that conftest has shown its hooks.
            new = [it for it in new if self._observer.asking(it) is Asking.YES or it.hooks]
            if new and (node := ask(self._folder, self._all_options(self._roles()))):
                self._join(node)
                self._served |= {plugin.name for plugin in new}

    def _can_wait_for_a_lead(self) -> bool:
        if not (self._task.may_want_lead and self._has_parsed_options):
            return False
        # pytest would clear its cache of what the lead has put there.
        is_about_to_clear = self._config.option.cacheclear and not hasattr(self._config, "cache")
        return not (self._task.options_only or is_about_to_clear)

    def _report_askers(self) -> None:
        """Journals who has looked for a worker, so that the runner can decide to list again."""
        askers, error = self._askers(), sys.exc_info()[1] or self._error
        if askers:
            failed = [plugin.name for plugin in askers if error and has_raised(plugin, error)]
            fact = {
                "options": self._all_options(self._final_roles or self._roles()),
                "askers": [plugin.name for plugin in askers],
                "served": list(self._served),
                "failed": [*failed, *self._failed_conftests],
            }
            self._journal.write(Step.OBSERVED, topic=ASKERS, fact=fact)

    def _all_options(self, roles: _Roles) -> dict[str, object]:
        return self._options | self._option_fields(roles)

    def _option_fields(self, roles: _Roles, files: int = 0) -> dict[str, object]:
        plugins = [plugin for plugin, _ in roles]
        return {
            "roles": [asdict(role) for _, role in roles],
            "unmatched_role_keys": self.finder.unmatched_keys(plugins),
            "lead": self._requirements([pair for pair in roles if pair[1].calls_for_a_lead]),
            **describe_rows(self._config, [it.row for it in plugins if it.row], files),
        }

    def _requirements(self, in_the_lead: _Roles) -> dict[str, object]:
        """Returns the fields of a `LeadRequirements`."""
        leading = [plugin for plugin, role in in_the_lead if role.kind == "lead"]
        setting_up = [plugin for plugin, role in in_the_lead if role.sets_up]
        changed = [
            (flag, str(value).replace(self._folder, ""))
            for _, flag, value in internals.changed_options(self._config)
        ]
        core = [(_SUMMARY_OPTIONS[flag], it) for flag, it in changed if flag in _SUMMARY_OPTIONS]
        installed = [(it, _mentioned(changed, [it])) for it, _ in in_the_lead if not it.is_own]
        conftests = [it for it, _ in in_the_lead if it.name in self._conftests]
        judges = [it.name for it, _ in in_the_lead if it.is_own and it.hooks_named(*END_HOOKS)]
        outputs = []
        for plugin, pairs in installed:
            paths, row = " ".join(value for _, value in pairs if Path(value).suffix), plugin.row
            if paths or (pairs and row and row.asks and not row.gives_output):
                outputs.append((plugin.name, paths))
        return {
            "plugins": [plugin.name for plugin, _ in in_the_lead],
            "flags": [flag for flag, _ in core],
            "needs_workers": any(not it.row or it.row.asks for it in leading),
            "gathers": any(not it.is_own or it.hooks_named(*CONTROLLER_HOOKS) for it in leading),
            "sets_up": [plugin.name for plugin in setting_up],
            "is_awaited": bool(setting_up)
            or any(not it.row or it.row.is_awaited for it in leading),
            "conftests": [file for it in conftests for file in self._conftests[it.name].files],
            "judge": next(iter(judges), ""),
            "holds": self._resource_holder,
            "setup_values": _mentioned([*changed, *self._task.variables], setting_up),
            "report_values": [*core, *(pair for _, pairs in installed for pair in pairs)],
            "outputs": outputs,
        }

    def _import_conftest(self, path: Path, load: Callable[[], types.ModuleType]) -> Any:
        conftest = Plugin.of_conftest(self._config, path)
        if conftest.name in self._conftests or self._task.skips_conftests:
            return load()
        self._conftests[conftest.name] = conftest
        with self._watching_open_resources(conftest.name):
            module = load()
        if not hasattr(module, "__file__"):
            self._failed_conftests.add(conftest.name)
        return module

    def _watch_configure(self, plugin: Plugin) -> None:
        for hook in plugin.hooks_named("pytest_configure"):
            if "pytest_unconfigure" in plugin.hooks:
                self._resource_holder = plugin.name
            watch = functools.partial(self._watching_open_resources, plugin.name)
            internals.run_within(hook, watch)

    @contextlib.contextmanager
    def _watching_open_resources(self, name: str) -> Iterator[None]:
        before = system.own.scarce_resources()
        yield
        if system.own.scarce_resources() - before:
            self._resource_holder = name


def _mentioned(pairs: list[tuple[str, str]], plugins: Collection[Plugin]) -> list[tuple[str, str]]:
    """Returns the options or variables, with their values, that one of the plugins spells.

    Lanes that differ in none of these share a lead.
    """
    files = [Path(file) for plugin in plugins for file in plugin.files]
    text = "".join(file.read_text("utf-8", errors="replace") for file in files if file.is_file())
    return [pair for pair in pairs if f"'{pair[0]}'" in text or f'"{pair[0]}"' in text]

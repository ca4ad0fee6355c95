"""Gives each plugin and conftest its role. Only the listing does so; other processes are told.

No source is read. A role follows from `plugin-roles`, the table of known plugins, the names of the
plugin's hooks, and whether it has looked for a worker while pytest started.
"""

import os
import sys
from collections.abc import Collection

import pytest

from testlanes.child import internals
from testlanes.child.protocol import ListTask, Role, RoleKind
from testlanes.features.plugins.in_pytest.inventory import CONTROLLER_HOOKS, END_HOOKS, Plugin
from testlanes.features.plugins.in_pytest.observation import Asking, StartObserver
from testlanes.features.plugins.in_pytest.options import is_in_use
from testlanes.features.plugins.known import KNOWN, KnownPlugin

_HEAR_THE_RESULTS = ("pytest_runtest_logreport", "pytest_terminal_summary")


class RoleFinder:
    def __init__(self, task: ListTask, config: pytest.Config, observer: StartObserver) -> None:
        self._task, self._config, self._observer = task, config, observer

    def role_of(self, plugin: Plugin, test_files: Collection[str] = ()) -> Role:
        """Returns the role by what has been observed so far. The first rule that fits gives it."""
        task, asking = self._task, self._observer.asking(plugin)
        chosen = self._chosen_for(plugin)
        controller_hook = next((it for it in CONTROLLER_HOOKS if it in plugin.hooks), "")
        knows_xdist = bool(controller_hook) or asking is not Asking.NO
        end_hook = next((it for it in END_HOOKS if it in plugin.hooks), "")
        if not end_hook and self._observer.has_added_a_cleanup(plugin):
            end_hook = "a cleanup"

        def role(kind: RoleKind, reason: str, is_repeated: bool = False) -> Role:
            if plugin.row:
                sets_up = plugin.row.takes_input
            else:
                sets_up = "pytest_configure_node" in plugin.hooks or (plugin.is_own and knows_xdist)
            return Role(
                name=plugin.name,
                kind=kind,
                reason=reason,
                is_own=plugin.is_own,
                is_repeated=is_repeated,
                sets_up=sets_up and kind == "lead",
            )

        if plugin.name in task.failed_as_workers:
            return role("standalone", "it failed the listing as a worker")
        if task.no_worker_id and plugin.is_own and knows_xdist:
            return role("standalone", "no-worker-id is set")
        if chosen:
            return role(chosen, "plugin-roles says so")
        if plugin.row:
            return role(*self._by_row(plugin.row, test_files))
        if controller_hook:
            return role("lead", f"it has xdist's {controller_hook}")
        if asking is Asking.YES:
            return role("lead", "it looks for xdist's worker as pytest starts")
        # A library's look for a worker must not switch off the checks in a plugin's end hook.
        if asking is Asking.THROUGH_AN_IMPORT and not end_hook:
            return role("lead", "a module that it imports looks for xdist's worker")
        is_forced = task.repeats_every_conftest and plugin.is_own
        is_forced = is_forced or self._adds_to_a_report(plugin)
        if end_hook:
            is_repeated = is_forced or bool(plugin.hooks_named(*_HEAR_THE_RESULTS))
            reason = f"it has {end_hook}, and is not written for xdist"
            return role("standalone", reason, is_repeated)
        return role("worker", "it has no hook for a session's end", is_repeated=is_forced)

    def role_in_the_listing(self, plugin: Plugin) -> Role:
        """Returns the plugin's first role. A plugin that is yet to be observed sees a worker."""
        is_decided = plugin.name in self._task.failed_as_workers or self._chosen_for(plugin)
        if is_decided or plugin.row:
            return self.role_of(plugin)
        return Role(name=plugin.name, kind="lead", reason="", is_own=plugin.is_own)

    def unmatched_keys(self, plugins: Collection[Plugin]) -> list[str]:
        """Returns the keys of `plugin-roles` that name none of these plugins."""
        names = {name for plugin in plugins for name in self._names_of(plugin)}
        return [key for key, _ in self._task.chosen_roles if _normalized(key) not in names]

    def _chosen_for(self, plugin: Plugin) -> RoleKind | None:
        names, chosen = self._names_of(plugin), reversed(self._task.chosen_roles)
        return next((kind for key, kind in chosen if _normalized(key) in names), None)

    def _names_of(self, plugin: Plugin) -> set[str]:
        """Returns every name by which `plugin-roles` may refer to the plugin."""
        if not self._task.chosen_roles:
            return set()
        names = {plugin.name, plugin.name.partition(".")[0], *plugin.files}
        if distribution := internals.installed_packages(self._config).get(plugin.name):
            names.add(distribution.project_name)
        return set(map(_normalized, names))

    def _adds_to_a_report(self, plugin: Plugin) -> bool:
        """Returns whether the plugin has a hook that adds to a report which the lead writes."""
        rows = [row for row in KNOWN.values() if row.hook_prefix]
        prefixes = tuple(row.hook_prefix for row in rows if is_in_use(self._config, row, ()))
        return any(hook.startswith(prefixes) for hook in plugin.hooks)

    def _by_row(self, row: KnownPlugin, test_files: Collection[str]) -> tuple[RoleKind, str]:
        if row.merges_with:
            module, name = row.merges_with
            if not hasattr(sys.modules.get(module), name):
                return "standalone", "this version cannot merge workers"
        if row.kind == "lead" and not is_in_use(self._config, row, test_files):
            return "worker", "it is idle"
        return row.kind, row.reason


def _normalized(name: str) -> str:
    return os.path.realpath(name) if os.path.isabs(name) else name.lower().replace("-", "_")

"""Gives each plugin and conftest its role. Only the listing does so; other processes are told.

`plugin-roles` wins over the table of known plugins, and that over a plugin's own hooks.
"""

import glob
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.modules import files_of_modules
from testlanes.child.options import ini
from testlanes.child.protocol import ListTask, Role, RoleKind
from testlanes.features.plugins.in_pytest.inventory import (
    END_HOOKS,
    START_HOOKS,
    Plugin,
    plugins_of,
)
from testlanes.features.plugins.in_pytest.texts import Code, code_of, run_at_import, source_of
from testlanes.features.plugins.known import KNOWN, Known

_ASKS = re.compile(
    r"\b(workerinput|slaveinput|workeroutput|PYTEST_XDIST_WORKER|get_xdist_worker_id"
    r"|is_xdist_(worker|controller|master))\b"
)
_SETS_THE_STATUS = re.compile(r"\.exitstatus *[|+]?=[^=]|[\"']exitstatus[\"']|exit\(")
_RAISES = re.compile(r"\braise\b|\bassert|\bfail\(")
_COUNTS_TESTS = re.compile(r"\btestscollected\b|\.stats\b")
_READS_THE_OUTCOME = re.compile(r"\b(terminalreporter|exitstatus|testsfailed|testscollected)\b")
_HEARS_REPORTS = "pytest_runtest_logreport"
_RUN_WITH_A_TEST = ("pytest_runtest_", "pytest_pyfunc_call", "pytest_fixture_")


class RoleFinder:
    def __init__(self, task: ListTask, config: pytest.Config) -> None:
        self._task, self._config = task, config
        self._test_files: Collection[str] = ()
        self._used_keys: set[str] = set()
        # All that were met, since one without a hook has a role too.
        self.conftests: list[Plugin] = []

    def plugins(self) -> list[Plugin]:
        found = {plugin.name: plugin for plugin in (*self.conftests, *plugins_of(self._config))}
        # pytest may have registered some of its hooks before one raised.
        found |= {conftest.name: conftest for conftest in self.conftests if conftest.has_failed}
        return list(found.values())

    def role_of(self, plugin: Plugin) -> Role:
        known = None if plugin.is_own else KNOWN.get(plugin.name)
        role = self._by_table(plugin, known) if known else _by_hooks(plugin)
        if plugin.is_own and (package := self._gatherer_read_by(plugin)):
            role = replace(role, kind="standalone", reason=f"it reads what {package} gathers")
        if kind := self._chosen_for(plugin):
            role = replace(role, kind=kind, reason="plugin-roles says so", is_chosen=True)
            role = replace(role, sums_up=role.sums_up or kind == "lead")
        if plugin.name in self._task.failed_as_workers:
            role = replace(role, kind="standalone", reason="it failed the listing as a worker")
        if self._task.no_worker_id and role.is_own and role.asks:
            role = replace(role, kind="standalone", reason="no-worker-id is set")
        return role

    def describe(self, test_files: Collection[str]) -> dict[str, object]:
        """Fields of the suite's options."""
        self._test_files = test_files
        plugins = self.plugins()
        roles = [asdict(self.role_of(plugin)) for plugin in plugins]
        rows = [KNOWN[it.name] for it in plugins if not it.is_own and it.name in KNOWN]
        cache = glob.escape(str(self._config.rootpath / (ini(self._config, "cache_dir") or "")))
        return {
            "roles": roles,
            "idle_role_keys": [
                it for it, _ in self._task.chosen_roles if it not in self._used_keys
            ],
            "server_pid_files": [
                os.path.join(cache, row.server_pid_files) for row in rows if row.server_pid_files
            ],
            "one_process_plugins": _one_process_plugins(self._config, rows, len(test_files)),
        }

    def _gatherer_read_by(self, plugin: Plugin) -> str:
        for package in internals.installed_packages(self._config).keys() & KNOWN.keys():
            patterns = [it.used_by for it in KNOWN[package].refused if it.used_by]
            if any(re.search(it, _code(plugin, *END_HOOKS).text) for it in patterns):
                return package
        return ""

    def _chosen_for(self, plugin: Plugin) -> RoleKind | None:
        names = {plugin.name, plugin.name.partition(".")[0], *plugin.files}
        if self._task.chosen_roles and not plugin.is_own:
            distribution = internals.installed_packages(self._config).get(plugin.name)
            names |= {distribution.project_name} if distribution else set()
        spellings = set(map(_normalized, names))
        matches = [pair for pair in self._task.chosen_roles if _normalized(pair[0]) in spellings]
        self._used_keys.update(key for key, _ in matches)
        return matches[-1][1] if matches else None

    def _by_table(self, plugin: Plugin, row: Known) -> Role:
        role = Role(name=plugin.name, kind=row.kind, reason=row.reason)
        if row.kind != "lead":
            return role
        if row.merges_with and not internals.is_loaded(*row.merges_with):
            return replace(role, kind="standalone", reason="this version cannot merge workers")
        role = replace(role, takes_input=row.takes_input, gives_output=row.gives_output)
        if not self._is_in_use(row):
            return replace(role, kind="worker", reason="it is idle")
        return replace(
            role, sums_up=True, sets_up=row.takes_input, asks=row.asks, is_awaited=row.is_awaited
        )

    def _is_in_use(self, row: Known) -> bool:
        folders: set[str] = set()
        if row.when_beside:
            name = _value(self._config, row.when_beside[0]) or row.when_beside[1]
            folders = {os.path.join(os.path.dirname(file), name) for file in self._test_files}
        return _is_any_set(self._config, row.when) or any(map(os.path.isdir, folders))


def _by_hooks(plugin: Plugin) -> Role:
    start = _code(plugin, *START_HOOKS)
    end = code_of(_functions(plugin, *END_HOOKS), cleanups_of=_functions(plugin, *START_HOOKS))
    # One that has failed may have done so for want of a lead.
    at_import = map(source_of if plugin.has_failed else run_at_import, plugin.files)
    asks_at_import = plugin.is_own and any(map(_ASKS.search, at_import))
    asks_at_start = asks_at_import or bool(_ASKS.search(start.text))
    takes_input = "pytest_configure_node" in plugin.hooks or (
        asks_at_start and _mentions(_files_of_package(plugin), "def pytest_configure_node")
    )
    gives_output = "pytest_testnodedown" in plugin.hooks or _mentions(plugin.files, "workeroutput")
    role = Role(
        name=plugin.name,
        kind="worker",
        reason="it has no hook for the run as a whole",
        is_own=plugin.is_own,
        sets_up=takes_input or (plugin.is_own and asks_at_start),
        judges=bool(
            _SETS_THE_STATUS.search(end.text) or (plugin.is_own and _RAISES.search(end.text))
        ),
        asks=asks_at_start or takes_input or gives_output or bool(_ASKS.search(end.text)),
        asks_at_import=asks_at_import,
        is_awaited=asks_at_start,
        asks_at_session_start=bool(_ASKS.search(_code(plugin, "pytest_sessionstart").text)),
        takes_input=takes_input,
        gives_output=gives_output,
    )
    if why := _why_standalone(plugin, role, start, end, asks_at_start):
        has_summary = plugin.is_own and "pytest_terminal_summary" in plugin.hooks
        return replace(role, kind="standalone", reason=why, sums_up=has_summary)
    if why := _why_it_sums_up(plugin, role, end, asks_at_start):
        role = replace(role, kind="lead", reason=why, sums_up=True)
    elif _mentions(plugin.files, "metadata_key") or _mentions(plugin.files, "def pytest_html_"):
        role = replace(role, kind="lead", reason="it adds to another plugin's report")
    if role.sets_up:
        return replace(role, kind="lead", reason="it does one-time work outside workers")
    return role


def _why_standalone(plugin: Plugin, role: Role, start: Code, end: Code, asks_at_start: bool) -> str:
    """No test runs in a lead, so there it would pass a check, or write an empty report."""
    if role.gives_output or not end.text:
        return ""
    from_reports = end.reads_what_is_kept_by(_code(plugin, _HEARS_REPORTS))
    ending = _code(plugin, "pytest_sessionfinish", "pytest_terminal_summary")
    from_tests = (end if role.judges else ending).reads_what_is_kept_by(_run_with_tests(plugin))
    from_tests -= from_reports
    is_for_many_processes = asks_at_start or role.takes_input or _HEARS_REPORTS in plugin.hooks
    if from_tests and (role.judges or not is_for_many_processes):
        return f"at its end it reads `{min(from_tests)}`, which it also uses while tests run"
    ends_its_own_work = role.takes_input or (role.sets_up and end.reads_what_is_kept_by(start))
    if role.judges and not (ends_its_own_work or from_reports or _COUNTS_TESTS.search(end.text)):
        return "it may fail a session, by something other than the tests' reports"
    return ""


def _why_it_sums_up(plugin: Plugin, role: Role, end: Code, asks_at_start: bool) -> str:
    if "pytest_terminal_summary" in plugin.hooks:
        return "it has pytest_terminal_summary"
    if _HEARS_REPORTS in plugin.hooks and plugin.hooks_named(*END_HOOKS):
        return "it gathers the tests' reports"
    if role.gives_output:
        return "it gathers what workers have found"
    if _ASKS.search(end.text) or (asks_at_start and not plugin.is_own):
        return "it tells a worker from a controller"
    return "it reads a session's outcome" if _READS_THE_OUTCOME.search(end.text) else ""


def _code(plugin: Plugin, *hooks: str) -> Code:
    return code_of(_functions(plugin, *hooks))


def _functions(plugin: Plugin, *hooks: str) -> list[object]:
    return [internals.original_function(hook) for hook in plugin.hooks_named(*hooks)]


def _run_with_tests(plugin: Plugin) -> Code:
    names = [it for it in plugin.hooks if it.startswith(_RUN_WITH_A_TEST) and it != _HEARS_REPORTS]
    holders = {id(it.plugin): it.plugin for it in plugin.hooks_named(*plugin.hooks)}.values()
    fixtures = [it for holder in holders for it in internals.fixture_functions(holder)]
    return code_of([*_functions(plugin, *names), *fixtures])


def _files_of_package(plugin: Plugin) -> Collection[str]:
    """Its hooks for a controller may be in a module that only xdist's presence registers."""
    modules = {} if plugin.is_own else files_of_modules()
    return [*plugin.files, *(it for name, it in modules.items() if name.startswith(plugin.name))]


def _mentions(files: Collection[str], text: str) -> bool:
    return any(text in source_of(file) for file in files)


def _normalized(name: str) -> str:
    return os.path.realpath(name) if os.path.isabs(name) else name.lower().replace("-", "_")


def _value(config: pytest.Config, name: str) -> Any:
    return vars(config.option).get(name) or ini(config, name)


def _is_any_set(config: pytest.Config, names: Collection[str]) -> bool:
    return any(_value(config, name) not in (None, False, "", 0, []) for name in names)


def _is_any_given(config: pytest.Config, names: Collection[str]) -> bool:
    """By the user, and not by a row of the table."""
    return any(map(vars(internals.early_options(config)).get, names))


def _one_process_plugins(config: pytest.Config, rows: list[Known], files: int) -> dict[str, object]:
    """The fields of a `OneProcessPlugins`."""
    options = vars(config.option)
    saving = ("benchmark_json", "benchmark_save", "benchmark_autosave")
    saves = [f"--{name.replace('_', '-')}" for name in saving if options.get(name)]
    scope_of_order = options.get("order_scope", "module")
    return {
        "refusals": list(_refusals(config, rows, files)),
        "benchmark_saving": saves[0] if saves else "",
        "testmon_records": _is_any_given(config, ["testmon_noselect"])
        and not _is_any_given(config, ["no-testmon"]),
        "has_dependency": bool({"ignore_unknown_dependency", "list_dependency_names"} & {*options}),
        "has_order": scope_of_order not in ("module", "class")
        or "pytest_ordering" in internals.installed_packages(config),
    }


def _refusals(config: pytest.Config, rows: list[Known], files: int) -> Iterator[dict[str, str]]:
    for refused in (it for row in rows for it in row.refused):
        is_on = not refused.when or _is_any_set(config, refused.when)
        is_whole = refused.is_count and 1 in (files, _value(config, refused.when[0]))
        if is_on and not (is_whole or _is_any_given(config, refused.unless)):
            way_out = refused.way_out.format_map(vars(config.option))
            yield {"problem": refused.problem, "way_out": way_out, "used_by": refused.used_by}

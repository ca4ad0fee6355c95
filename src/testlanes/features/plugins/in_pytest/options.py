"""What the options of known plugins say: who is in use, and what must be refused."""

import glob
import os
from collections.abc import Collection, Iterator
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.options import ini
from testlanes.features.plugins.known import KnownPlugin


def is_in_use(config: pytest.Config, row: KnownPlugin, test_files: Collection[str]) -> bool:
    folders: set[str] = set()
    if row.when_folder:
        name = _value(config, row.when_folder[0]) or row.when_folder[1]
        folders = {os.path.join(os.path.dirname(file), name) for file in test_files}
    return _is_any_set(config, row.when) or any(map(os.path.isdir, folders))


def describe_rows(config: pytest.Config, rows: list[KnownPlugin], files: int) -> dict[str, object]:
    """Returns the fields of the suite's options that follow from these plugins' rows."""
    cache = glob.escape(str(config.rootpath / (ini(config, "cache_dir") or "")))
    patterns = [row.server_pid_files for row in rows if row.server_pid_files]
    return {
        "server_pid_files": [os.path.join(cache, pattern) for pattern in patterns],
        "one_process_plugins": _one_process_plugins(config, rows, files),
    }


def _value(config: pytest.Config, name: str) -> Any:
    return vars(config.option).get(name) or ini(config, name)


def _is_any_set(config: pytest.Config, names: Collection[str]) -> bool:
    return any(_value(config, name) not in (None, False, "", 0, []) for name in names)


def _is_any_given(config: pytest.Config, names: Collection[str]) -> bool:
    """Returns whether the user, and not a row of the table, has set one of the options."""
    return any(map(vars(internals.early_options(config)).get, names))


def _one_process_plugins(
    config: pytest.Config, rows: list[KnownPlugin], files: int
) -> dict[str, object]:
    """Returns the fields of a `OneProcessPlugins`."""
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


def _refusals(
    config: pytest.Config, rows: list[KnownPlugin], files: int
) -> Iterator[dict[str, str]]:
    for refused in (it for row in rows for it in row.refused):
        is_on = not refused.when or _is_any_set(config, refused.when)
        is_whole = refused.is_count and 1 in (files, _value(config, refused.when[0]))
        if is_on and not (is_whole or _is_any_given(config, refused.unless)):
            way_out = refused.way_out.format_map(vars(config.option))
            yield {"problem": refused.problem, "way_out": way_out, "used_by": refused.used_by}

"""What a suite's own config and plugins ask for, as the runner needs to know it."""

import os
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path

import pytest

from testlanes.child import internals
from testlanes.child.options import absolute_path, ini, junit_options, option_or_ini, suite_timeout
from testlanes.system import paths

UNSUPPORTED = {
    "usepdb": "--pdb",
    "lf": "--lf",
    "trace": "--trace",
    "collectonly": "--collect-only",
    "stepwise": "--stepwise",
    "stepwise_skip": "--stepwise-skip",
    "setuponly": "--setup-only",
    "setupplan": "--setup-plan",
    "showfixtures": "--fixtures",
    "markers": "--markers",
    "cacheshow": "--cache-show",
    "looponfail": "--looponfail",
}
_GROUPS_NOT_SELECTING = re.compile("report|logg|^cov$|timeout|xdist|re-?run|randomly|metadata")
# -m and -k do select, but the runner passes them on, and so accounts for them itself.
_NOT_SELECTING = {
    *("-m", "-k", "-s", "--capture", "--exitfirst", "--maxfail", "--cache-clear", "--failed-first"),
    *("--new-first", "--setup-show", "--basetemp", "--rootdir", "--config-file", "--debug"),
    *("--assert", "--pythonwarnings", "--max-warnings"),
    *("--strict", "--strict-markers", "--strict-config"),
}
_INI_NOT_SELECTING = (
    *("junit_", "log_", "cache_dir", "tmp_path_", "console_", "faulthandler_", "verbosity_"),
    *("timeout", "strict", "filterwarnings"),
)


def marker_names(config: pytest.Config) -> list[str]:
    return [line.split(":")[0].split("(")[0].strip() for line in config.getini("markers")]


def options(config: pytest.Config) -> dict[str, object]:
    """Returns the fields of `SuiteOptions` that are known before any plugin is configured."""
    option = config.option
    cache_dir = os.path.expanduser(os.path.expandvars(ini(config, "cache_dir") or ""))
    tmp_policy = ini(config, "tmp_path_retention_policy")
    tmp_runs = 0 if tmp_policy == "none" else int(ini(config, "tmp_path_retention_count") or 0)
    strict = getattr(option, "strict_markers", None) or ini(config, "strict_markers")
    return {
        "rootdir": str(config.rootpath),
        "positionals": option.file_or_dir,
        "marker": option.markexpr,
        "keyword": option.keyword,
        "timeout": suite_timeout(config),
        "testpaths": config.getini("testpaths"),
        # Only the config's markers: plugins have not added theirs yet.
        "declared_markers": marker_names(config),
        **junit_options(config),
        **limits(config),
        "junit_logs_passes": ini(config, "junit_logging") not in (None, "no")
        and ini(config, "junit_log_passing_tests"),
        "log_file": absolute_path(option_or_ini(config, "log_file")),
        "basetemp": absolute_path(option.basetemp),
        "cache_dir": str(config.rootpath / cache_dir) if cache_dir else "",
        "coverage": bool(getattr(option, "cov_source", None) and not option.no_cov),
        "coverage_options": repr({k: v for k, v in vars(option).items() if k.startswith("cov_")}),
        "selectors": sorted(_selectors(config)),
        "ini_file": str(config.inipath or ""),
        "xdist": bool(getattr(option, "numprocesses", None)),
        "strict_markers": bool(ini(config, "strict") if strict is None else strict),
        "shows_output": getattr(option, "capture", "") in ("no", "tee-sys")
        or bool(getattr(option, "setupshow", False) or getattr(option, "log_cli_level", None)),
        "tmp_runs_kept": tmp_runs,
        "tmp_keeps_only_failed": tmp_policy == "failed",
        "unsupported": [flag for name, flag in UNSUPPORTED.items() if vars(option).get(name)],
    }


def limits(config: pytest.Config) -> dict[str, object]:
    """Returns the options that the runner applies to the whole run, and that a hook may set."""
    max_warnings = option_or_ini(config, "max_warnings")
    return {
        "maxfail": config.option.maxfail or 0,
        "max_warnings": None if max_warnings is None else int(max_warnings),
        "untested_pytest": internals.warning_about_version(),
        "runs_none_without_failures": vars(config.option).get("last_failed_no_failures") == "none",
        "hide_warnings": getattr(config.option, "disable_warnings", False),
    }


def _selectors(config: pytest.Config) -> Iterator[tuple[str, str]]:
    """Yields the options that may select tests: through a hook, any that is not known not to."""
    for group, flag, value in internals.changed_options(config):
        if flag == "--override-ini" and isinstance(value, list):
            value = [setting for setting in value if not setting.startswith(_INI_NOT_SELECTING)]
        if value != [] and flag not in _NOT_SELECTING and not _GROUPS_NOT_SELECTING.search(group):
            # Shards on Linux and on Windows must agree. A list's text doubles each back slash.
            text = paths.slashed(str(value)).replace("//", "/")
            yield flag, text.replace(config.rootpath.as_posix(), "")


def import_path(config: pytest.Config, files: dict[str, str]) -> list[str]:
    """Returns `sys.path` as test modules see it, with the folders above their packages."""
    mode = config.getoption("importmode")
    if mode == "importlib":
        return list(dict.fromkeys(sys.path))
    roots = []
    for folder in dict.fromkeys(map(os.path.dirname, files)):
        root = folder
        while os.path.isfile(os.path.join(root, "__init__.py")) and root != os.path.dirname(root):
            root = os.path.dirname(root)
        if root != folder or config.rootpath == Path(folder):
            roots.append(root)
    return list(dict.fromkeys([*roots, *sys.path] if mode == "prepend" else [*sys.path, *roots]))


def plugin_files(config: pytest.Config) -> list[str]:
    """Returns the source file of each plugin that could mark a test."""
    files = []
    for plugin in config.pluginmanager.get_plugins():
        is_module = isinstance(plugin, types.ModuleType)
        name = getattr(plugin, "__name__" if is_module else "__module__", "")
        package = str(name).partition(".")[0]
        path = getattr(plugin if is_module else sys.modules.get(name), "__file__", None)
        if not path or package in ("_pytest", "testlanes") or Path(path).name == "conftest.py":
            continue
        # pytest-django turns Django's test tags into markers, but only in a suite that uses Django.
        if package == "pytest_django" and "django.conf" not in sys.modules:
            continue
        files.append(os.path.abspath(path))
    return sorted(set(files))

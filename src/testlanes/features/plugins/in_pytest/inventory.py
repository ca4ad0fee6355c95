"""What a suite's plugins and conftests expect of a run, as their own code shows it."""

import dis
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from testlanes.child import internals
from testlanes.child.modules import files_of_modules
from testlanes.features.plugins.in_pytest import accumulators

START_HOOKS = ("pytest_cmdline_main", "pytest_configure", "pytest_sessionstart")
END_HOOKS = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
_OTHER_HOOKS = ("pytest_runtest_logreport", "pytest_configure_node", "pytest_testnodedown")

# Each of these does its work right within one process, and would not as xdist's worker.
_ALWAYS_APART = {
    "inline_snapshot",  # turns itself off
    "pytest_bdd",  # in 9, leaves its steps out of the reports that a controller gets
    "pytest_benchmark",  # turns itself off
    "pytest_cov",  # hands its data to a controller; we combine it, over crashes and shards too
    "pytest_mypy",  # has the first worker check the files that it collected, and answer for all
    "pytest_randomly",  # asks a controller for the seed, which the listing has drawn
    "pytest_rerunfailures",  # calls a controller on loopback, which a cluster's worker cannot
    "testmon",  # leaves its database to a controller that has seen every test collected
}
# Their summaries are empty unless this option is set.
_QUIET_WITHOUT = {"_hypothesis_pytestplugin": "hypothesis_show_statistics"}

_IMPORTED = re.compile(r"(?:from|import) \.*([\w.]+)")
_SETS_THE_STATUS = re.compile(rb"\.exitstatus *[|+]?=[^=]|\bexit\(")
_SIGNS_OF_XDIST = {
    *("workerinput", "slaveinput", "workeroutput", "PYTEST_XDIST_WORKER"),
    *("is_xdist_worker", "is_xdist_controller", "is_xdist_master", "get_xdist_worker_id"),
}
_SIGNS_OF_SUMMING_UP = {
    *("terminalreporter", "exitstatus", "testsfailed", "testscollected", "metadata_key")
}


@dataclass
class Plugin:
    """An installed package, or one of the suite's own files, with its hooks."""

    name: str
    is_own: bool
    files: set[str] = field(default_factory=set)
    hooks: dict[str, list[internals.Hook]] = field(default_factory=dict)
    # Hooks of a session's end that look at what tests have left in the process. Not in `hooks`.
    of_one_process: list[internals.Hook] = field(default_factory=list)

    def mentions(self, text: str) -> bool:
        return any(text.encode() in source_of(file) for file in self.files)

    def knows_xdist_in(self, *hooks: str) -> bool:
        return not _SIGNS_OF_XDIST.isdisjoint(self._words_in(*hooks))

    @property
    def sets_up(self) -> bool:
        """It does something in a controller that its workers count on."""
        if self.mentions("def pytest_configure_node") or self.knows_xdist_in(*START_HOOKS):
            return True
        return any(map(asks_at_import, self.files))

    @property
    def sums_up(self) -> bool:
        """It takes its session for the whole run, and says or writes something of it."""
        hears_reports = "pytest_runtest_logreport" in self.hooks
        return (
            "pytest_terminal_summary" in self.hooks
            or (hears_reports and not self.hooks.keys().isdisjoint(END_HOOKS))
            or self.knows_xdist_in(*END_HOOKS)
            or not _SIGNS_OF_SUMMING_UP.isdisjoint(self._words_in(*END_HOOKS))
        )

    @property
    def judges(self) -> bool:
        """It is the suite's own, and sets the exit status."""
        return self.is_own and any(_SETS_THE_STATUS.search(source_of(it)) for it in self.files)

    @property
    def adds_to_a_report(self) -> bool:
        return self.mentions("metadata_key") or self.mentions("def pytest_html_")

    def is_quiet(self, config: pytest.Config) -> bool:
        return self.name in _QUIET_WITHOUT and not config.getoption(_QUIET_WITHOUT[self.name], None)

    def set_aside_hooks_of_one_process(self) -> None:
        """In a lead they would find nothing, and so pass a check or write an empty report."""
        ends = self.hooks.keys() & {"pytest_sessionfinish", "pytest_terminal_summary"}
        if not (self.is_own and ends) or self.sets_up or self.mentions("workeroutput"):
            return
        sources = map(source_of, self.files | self._helper_files())
        gathered = {name for source in sources for name in accumulators.assigned_in(source)}
        # A lead fills these itself.
        gathered -= self._words_in(*_OTHER_HOOKS)
        for name in ends:
            if gathered & self._words_in(name):
                self.of_one_process += self.hooks.pop(name)

    def _helper_files(self) -> set[str]:
        """The suite's own modules that it imports, or imports from."""
        texts = [source_of(file).decode(errors="replace") for file in self.files]
        names = {name for text in texts for name in _IMPORTED.findall(text)}
        last_parts = {name.rpartition(".")[2] for name in names}
        return {
            file
            for name, file in files_of_modules().items()
            if name.rpartition(".")[2] in last_parts
            and name.partition(".")[0] not in sys.stdlib_module_names
            and is_suites_own(file)
        }

    def _words_in(self, *hooks: str) -> set[str]:
        seen: set[object] = set()
        functions = [
            internals.original_function(hook) for name in hooks for hook in self.hooks.get(name, ())
        ]
        return {word for function in functions for word in _words(function, seen)}


def plugins_of(config: pytest.Config) -> list[Plugin]:
    """All that have a hook of a session as a whole, apart from pytest's and ours."""
    found: dict[str, Plugin] = {}
    for name in (*START_HOOKS, *END_HOOKS, *_OTHER_HOOKS):
        for hook in internals.hooks_of_others(config, name):
            module = getattr(internals.original_function(hook), "__globals__", {})
            if not (file := module.get("__file__")) or package_of(module) == "xdist":
                continue
            owner = owner_of(module)
            plugin = found.setdefault(owner, Plugin(owner, is_own=owner == file))
            plugin.files.add(file)
            plugin.hooks.setdefault(name, []).append(hook)
    for plugin in found.values():
        plugin.set_aside_hooks_of_one_process()
    return list(found.values())


def may_judge_the_session(config: pytest.Config) -> bool:
    """Whether a plugin or a conftest has a hook in which sessions are failed as a whole."""
    wrappers = [
        hook
        for name in ("pytest_cmdline_main", "pytest_runtestloop")
        for hook in internals.hooks_of_others(config, name)
    ]
    ends = [hook for name in END_HOOKS for hook in internals.hooks_of_others(config, name)]
    installed = {plugin for plugin, _ in config.pluginmanager.list_plugin_distinfo()}
    has_own = any(
        hook.plugin not in installed and is_suites_own(_file_of(hook)) for hook in wrappers + ends
    )
    return has_own or bool(internals.hooks_of_others(config, "pytest_sessionfinish"))


def _file_of(hook: internals.Hook) -> str:
    return str(getattr(internals.original_function(hook), "__globals__", {}).get("__file__"))


def package_of(module: dict[str, object]) -> str:
    """`module` is its globals."""
    return str(module.get("__name__")).partition(".")[0]


def owner_of(module: dict[str, object]) -> str:
    """The name of the `Plugin` that it belongs to."""
    file = str(module.get("__file__"))
    # `pip install --target` and editable installs put a package anywhere.
    is_known = package_of(module) in (*_ALWAYS_APART, "syrupy")
    return file if is_suites_own(file) and not is_known else package_of(module)


def is_suites_own(file: str) -> bool:
    return "-packages" not in file or Path(file).name == "conftest.py"


def is_always_apart(package: str) -> bool:
    return package in _ALWAYS_APART or (package == "syrupy" and not internals.can_syrupy_merge())


@functools.cache
def expects_a_controller(package: str) -> bool:
    """As a worker, it would look for what its `pytest_configure_node` has put in `workerinput`."""
    files = [it for name, it in files_of_modules().items() if name.partition(".")[0] == package]
    return any(b"def pytest_configure_node" in source_of(file) for file in files)


@functools.cache
def source_of(file: str) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError:
        return b""


def asks_at_import(file: str) -> bool:
    if b"PYTEST_XDIST_WORKER" not in source_of(file):
        return False
    try:
        code = compile(source_of(file), file, "exec")
    except (SyntaxError, ValueError):
        return False
    functions = {part.co_name: part for part in code.co_consts if inspect.iscode(part)}
    called = [functions[name] for name in functions.keys() & _words_of_code(code)]
    return any("PYTEST_XDIST_WORKER" in part.co_consts for part in (code, *called))


def _words(function: object, seen: set[object]) -> Iterator[str]:
    """The names and strings that it reads, and those of the helpers that it names."""
    holder = getattr(function, "__self__", None)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or function in seen:
        return
    seen.add(function)
    words = set(_words_of_code(function.__code__, nested=True))
    yield from words
    named = [function.__globals__.get(word) for word in words]
    scopes = [type(holder), *(value for value in named if _is_nearby_scope(value, function))]
    named += [vars(scope).get(word) for scope in scopes for word in (*words, "__init__")]
    for helper in named:
        if inspect.isfunction(helper) and _is_nearby(helper.__globals__, function):
            yield from _words(helper, seen)


def _is_nearby_scope(value: object, function: types.FunctionType) -> bool:
    if type(value) is type:
        module = sys.modules.get(value.__module__)
        return value.__module__ == function.__module__ or _is_nearby_scope(module, function)
    return type(value) is types.ModuleType and _is_nearby(vars(value), function)


def _is_nearby(module: dict[str, object], function: types.FunctionType) -> bool:
    package = package_of(module)
    is_local = is_suites_own(str(module.get("__file__"))) and package not in sys.stdlib_module_names
    return is_local or package == package_of(function.__globals__)


def _words_of_code(code: types.CodeType, nested: bool = False) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if not instruction.opname.startswith("LOAD"):
            continue
        value = instruction.argval
        # From Python 3.13 on, one instruction may load two variables.
        for word in value if isinstance(value, tuple) else [value]:
            if isinstance(word, str):
                yield word
            elif nested and inspect.iscode(word):
                yield from _words_of_code(word, nested)

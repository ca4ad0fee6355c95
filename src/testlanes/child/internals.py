"""Every use of the private API of pytest, pluggy and pytest-timeout, in sections by subject."""

import argparse
import contextlib
import copy
import dataclasses
import functools
import inspect
import io
import os
import sys
import types
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import _pytest.capture
import _pytest.config
import _pytest.fixtures
import _pytest.junitxml
import _pytest.main
import _pytest.mark
import _pytest.python
import _pytest.terminal
import _pytest.warnings
import pluggy
import pytest

from testlanes.child.protocol import KEPT_BYTES, Request, head_and_tail

__tracebackhide__ = True

Entries = list[Any]
Hook = pluggy.HookImpl
# pytest-timeout's settings for one test.
TimeoutSettings = Any

# A patch that only buys speed is off outside these versions, since it may no longer be harmless.
_OLDEST_TESTED, _NEWEST_TESTED = (8, 0), (9, 2)
ASSERTION_REWRITER = "_pytest.assertion.rewrite"
_RUN_HISTORY = ("cache/lastfailed", "cache/nodeids")
_OWN = ("_pytest.", "testlanes.")
_builtin_fixtures: dict[object, list[str]] = {}
_replaced_functions: dict[Hook, Callable[..., object]] = {}


# --- Versions ---
def is_tested_version() -> bool:
    return _OLDEST_TESTED <= pytest.version_tuple[:2] <= _NEWEST_TESTED


def warning_about_version() -> str:
    """Returns a warning if this pytest is newer than those tested, or else an empty text."""
    if pytest.version_tuple[:2] <= _NEWEST_TESTED:
        return ""
    major, minor = _NEWEST_TESTED
    return (
        f"pytest {pytest.__version__} is newer than {major}.{minor}, the newest that run-tests was "
        "tested with. If the results differ from plain pytest's, upgrade run-tests, or install "
        f"'pytest<{major}.{minor + 1}'."
    )


# --- Options and arguments ---
def early_options(config: pytest.Config) -> argparse.Namespace:
    """Returns the options as first parsed, from which capture and pytest-cov start."""
    return config.known_args_namespace


def changed_options(config: pytest.Config) -> Iterator[tuple[str, str, object]]:
    """Yields the group, flag and value of each option that is not at its default."""
    defaults = config._parser.parse_known_args([])
    for group in (*config._parser._groups, config._parser._anonymous):
        for option in group.options:
            value = getattr(config.option, option.dest, None)
            if value != getattr(defaults, option.dest, None):
                yield group.name, max(option.names(), key=len), value


def flags_of(config: pytest.Config) -> list[str]:
    """Returns every flag that pytest, the plugins and the loaded conftests have."""
    groups = (*config._parser._groups, config._parser._anonymous)
    return [name for group in groups for option in group.options for name in option.names()]


def paths_and_unknown_options(
    config: pytest.Config, args: Sequence[str]
) -> tuple[list[str], list[str]]:
    known, others = config._parser.parse_known_and_unknown_args(args)
    # pytest 8 leaves the paths that follow an option among the others.
    paths = [*known.file_or_dir, *(word for word in others if not word.startswith("-"))]
    return paths, [word for word in others if word.startswith("-")]


def replace_arguments(config: pytest.Config, args: list[str], request: Request) -> None:
    """Swaps `request.opening_args` for `request.args` mid-parse. `addopts` precede them."""
    opening, own = request.opening_args, request.args
    args[len(args) - len(opening) :] = own
    config.invocation_params = dataclasses.replace(config.invocation_params, args=tuple(own))
    early = config.known_args_namespace
    parsed = vars(config._parser.parse_known_args(args, namespace=copy.copy(config.option)))
    # The paths decide which conftests load first, and a placeholder's value is no test path.
    opening_paths = opening[: len(opening) - len(own) + request.path_count]
    others = [path for path in early.file_or_dir if path not in opening_paths]
    parsed["file_or_dir"] = [*own[: request.path_count], *others]
    del parsed["confcutdir"]
    vars(early).update(parsed)


def pretend_arguments(config: pytest.Config, node_ids: Sequence[str], path_count: int) -> None:
    """Makes the command line name these tests in place of its first `path_count` arguments."""
    config.args[:] = node_ids
    config.args_source = pytest.Config.ArgsSource.ARGS
    for options in (config.option, config.known_args_namespace):
        options.file_or_dir = list(node_ids)
        options.pyargs = False
    given = (*node_ids, *config.invocation_params.args[path_count:])
    config.invocation_params = dataclasses.replace(config.invocation_params, args=given)


def argument_path(config: pytest.Config, argument: str) -> Path:
    """Returns the file or folder that one of pytest's positional arguments names."""
    name = argument.partition("::")[0]
    if config.option.pyargs:
        options = {}
        with contextlib.suppress(ValueError):
            if config.getini("consider_namespace_packages") and pytest.version_tuple >= (9,):
                options["consider_namespace_packages"] = True
        name = _pytest.main.search_pypath(name, **options) or name
    return Path(os.path.abspath(config.invocation_params.dir / name))


# --- Finding plugins and hooks ---
def _implementations(config: pytest.Config, hook: str) -> list[pluggy.HookImpl]:
    # In pytest 8, `config.hook` is a proxy whose hooks are plain functions.
    caller: pluggy.HookCaller = getattr(config.pluginmanager.hook, hook)
    return caller.get_hookimpls()


def is_wrapper(hook: Hook) -> bool:
    return hook.wrapper or hook.hookwrapper


def hooks_of_others(config: pytest.Config, name: str, wrappers: bool = True) -> list[Hook]:
    """Returns the implementations of a hook by plugins and conftests: not pytest's, nor ours."""
    if not hasattr(config.pluginmanager.hook, name):
        return []
    hooks = _implementations(config, name)
    others = [it for it in hooks if not str(original_function(it).__module__).startswith(_OWN)]
    return [hook for hook in others if wrappers or not is_wrapper(hook)]


def every_hook_of_others(config: pytest.Config) -> Iterator[tuple[str, Hook]]:
    for name in list(vars(config.pluginmanager.hook)):
        yield from ((name, hook) for hook in hooks_of_others(config, name))


def is_only_implemented_by_pytest(config: pytest.Config, *hooks: str) -> bool:
    return not any(hooks_of_others(config, name) for name in hooks)


def has_hook_spec(config: pytest.Config, name: str) -> bool:
    caller = getattr(config.pluginmanager.hook, name, None)
    return caller is not None and bool(caller.has_spec())


def has_conftest_hook(config: pytest.Config, hook: str) -> bool:
    return any(it.plugin_name.endswith("conftest.py") for it in _implementations(config, hook))


def has_other_run_loop(config: pytest.Config) -> bool:
    return bool(hooks_of_others(config, "pytest_runtestloop", wrappers=False))


def may_judge_the_session(config: pytest.Config) -> bool:
    """Returns whether a plugin or conftest has a hook that could fail the session as a whole."""
    installed = installed_packages(config)
    others = ("cmdline_main", "runtestloop", "terminal_summary", "unconfigure")
    hooks = [hook for name in others for hook in hooks_of_others(config, f"pytest_{name}")]
    has_own = any(package_of(module_of(hook)) not in installed for hook in hooks)
    return has_own or bool(hooks_of_others(config, "pytest_sessionfinish"))


def faulthandler_hooks(config: pytest.Config) -> list[Hook]:
    """Returns pytest's hooks that switch faulthandler on and off: none if its plugin is blocked."""
    hooks = [_implementations(config, f"pytest_{name}") for name in ("configure", "unconfigure")]
    return [hook for each in hooks for hook in each if hook.plugin_name == "faulthandler"]


def installed_packages(config: pytest.Config) -> dict[str, Any]:
    """Returns the distribution of each installed package that has a plugin, by package name."""
    found = {}
    for plugin, distribution in config.pluginmanager.list_plugin_distinfo():
        is_module = isinstance(plugin, types.ModuleType)
        module = plugin.__name__ if is_module else plugin.__module__  # type: ignore[attr-defined]
        found[module.partition(".")[0]] = distribution
    return found


def module_of(hook: Hook) -> dict[str, Any]:
    """Returns the globals of the hook's plugin, or of the module that defines that plugin."""
    if isinstance(hook.plugin, types.ModuleType):
        return vars(hook.plugin)
    return getattr(inspect.unwrap(original_function(hook)), "__globals__", {})


def package_of(module: dict[str, Any]) -> str:
    return str(module.get("__name__")).partition(".")[0]


# --- Changing plugins and hooks ---
def original_function(hook: Hook) -> Callable[..., object]:
    return _replaced_functions.get(hook, hook.function)


def replace_hook(hook: Hook, function: Callable[..., object]) -> None:
    """Replaces the hook's function in place, so that a call already under way uses it too."""
    _replaced_functions.setdefault(hook, hook.function)
    hook.function = function  # type: ignore[misc]


def run_within(hook: Hook, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Makes the hook's own code run inside `context()` from now on."""
    function: Any = hook.function

    def call(*arguments: object) -> object:
        with context():
            return function(*arguments)

    def wrap(*arguments: object) -> Generator[None, object, object]:
        # The hooks that a wrapper yields to run outside of the context.
        steps = function(*arguments)
        with context():
            next(steps)
        try:
            try:
                inner = yield
            except BaseException as error:
                with context():
                    steps.throw(error)
            else:
                with context():
                    steps.send(inner)
        except StopIteration as end:
            return end.value
        raise RuntimeError(f"{function} yields twice")

    replace_hook(hook, wrap if is_wrapper(hook) else call)


def mute(hooks: Iterable[Hook], only_if: Callable[[], bool] = lambda: True) -> None:
    """Makes the hooks do nothing in each call at which `only_if()` is true."""

    def pass_through() -> Generator[None, object, object]:
        return (yield)

    def call(hook: Hook, function: Callable[..., object], *arguments: object) -> object:
        if not only_if():
            return function(*arguments)
        return pass_through() if is_wrapper(hook) else None

    for hook in hooks:
        replace_hook(hook, functools.partial(call, hook, hook.function))


def before_configure_of(config: pytest.Config, builtin: str, call: Callable[[], None]) -> None:
    """Calls back just before one of pytest's own plugins reads its options."""
    for hook in _implementations(config, "pytest_configure"):
        if hook.plugin_name == builtin:
            _call_before(hook, call)


def _call_before(hook: Hook, first: Callable[[], None]) -> None:
    function = hook.function

    def call(*arguments: object) -> object:
        first()
        return function(*arguments)

    replace_hook(hook, call)


def start_session_for(session: pytest.Session, hooks: Collection[Hook]) -> None:
    """Calls `pytest_sessionstart` of only the plugins that own these hooks."""
    manager, owners = session.config.pluginmanager, [hook.plugin for hook in hooks]
    others = [plugin for plugin in manager.get_plugins() if plugin not in owners]
    manager.subset_hook_caller("pytest_sessionstart", others)(session=session)


def register_despite_block(config: pytest.Config, plugin: object, name: str) -> None:
    config.pluginmanager._name2plugin.pop(name, None)
    config.pluginmanager.register(plugin, name)


def load_conftests_of(config: pytest.Config, path: Path) -> None:
    """Loads the conftests of the path's folder, and of the folders above."""
    options: dict[str, Any] = {}
    if pytest.version_tuple >= (8, 1):
        options["consider_namespace_packages"] = config.getini("consider_namespace_packages")
    mode = config.getoption("importmode")
    config.pluginmanager._loadconftestmodules(path, mode, config.rootpath, **options)


def around_conftest_imports(
    config: pytest.Config,
    wrapper: Callable[[Path, Callable[[], types.ModuleType]], types.ModuleType],
) -> None:
    load = config.pluginmanager._importconftest
    vars(config.pluginmanager)["_importconftest"] = lambda path, *args, **kwargs: wrapper(
        path, lambda: load(path, *args, **kwargs)
    )


# --- Collection ---
class _Entry:
    """As much of `os.DirEntry` as pytest's folder collectors use."""

    def __init__(self, path: Path) -> None:
        self.name, self.path = path.name, str(path)
        self.is_dir, self.is_file = path.is_dir, path.is_file


def scanning_only(paths: Collection[Path]) -> contextlib.AbstractContextManager[None]:
    """Makes each folder among the paths seem to hold only others of them, for speed."""
    if not is_tested_version():
        return contextlib.nullcontext()
    children: dict[Path, Entries] = {path: [] for path in paths}
    for path in sorted(paths):
        if path.name:
            children[path.parent].append(_Entry(path))

    def scan_only(folder: Path, scan: Callable[[], Entries]) -> Entries:
        if folder not in children:
            return scan()
        names = {entry.name for entry in children[folder]}
        if len(names) > 1:
            # Only pytest's own scan knows the order of several entries.
            return [entry for entry in scan() if entry.name in names]
        return children[folder]

    return scanning_with(scan_only)


@contextlib.contextmanager
def scanning_with(scanner: Callable[[Path, Callable[[], Entries]], Entries]) -> Iterator[None]:
    """Has pytest list folders through `scanner`, which is given the folder and the real scan."""
    scandir = vars(_pytest.main)["scandir"]

    def scan(folder: Any, *args: Any, **kwargs: Any) -> Entries:
        return scanner(Path(folder), lambda: scandir(folder, *args, **kwargs))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pytest.main, "scandir", scan)
        patch.setattr(_pytest.python, "scandir", scan)
        yield


def is_named_in_arguments(session: pytest.Session, path: Path) -> bool:
    return session.isinitpath(path)


def ignore_predicate(session: pytest.Session, folder: Path) -> Callable[[Path], bool]:
    """Returns a function that says whether the hooks of `folder` ignore a path in it."""
    hooks, config = session.gethookproxy(folder), session.config
    return lambda path: bool(hooks.pytest_ignore_collect(collection_path=path, config=config))


def warnings_of_collection(config: pytest.Config) -> contextlib.AbstractContextManager[None]:
    """Records warnings under the suite's filters. Plugins registered later still get each one."""
    return _pytest.warnings.catch_warnings_for_item(config, config.hook, "collect", None)


def is_pytests_own(node: object) -> bool:
    return type(node).__module__.startswith("_pytest.")


def is_doctest_module(collector: pytest.Collector) -> bool:
    return type(collector).__name__ == "DoctestModule"


def parameters(item: pytest.Item) -> dict[str, object]:
    """Returns the values that `parametrize` and fixtures' `params` give this test, by name."""
    callspec = getattr(item, "callspec", None)
    return callspec.params if callspec else {}


# --- Selection by -m and -k ---
def matching_items(
    config: pytest.Config, items: list[pytest.Item], marker: str, keyword: str
) -> list[pytest.Item]:
    """Returns the items that pytest itself keeps under `-m marker -k keyword`."""
    kept = items[:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config.option, "markexpr", marker)
        patch.setattr(config.option, "keyword", keyword)
        # Nothing is really deselected, so no plugin may get `pytest_deselected`.
        patch.setattr(config, "hook", types.SimpleNamespace(pytest_deselected=lambda items: None))
        _pytest.mark.deselect_by_keyword(kept, config)
        _pytest.mark.deselect_by_mark(kept, config)
    return kept


def before_selection_by_marker(config: pytest.Config, call: Callable[[], None]) -> None:
    """Calls back just before pytest reads `markexpr`, which any earlier hook may have changed."""
    for hook in _implementations(config, "pytest_collection_modifyitems"):
        if hook.plugin is _pytest.mark:
            _call_before(hook, call)


def modify_no_items(session: pytest.Session, plugins: Collection[object]) -> None:
    """Runs these plugins' `pytest_collection_modifyitems` around pytest's own, on no items."""
    manager = session.config.pluginmanager
    others = [it for it in manager.get_plugins() if it is not _pytest.mark and it not in plugins]
    hook = manager.subset_hook_caller("pytest_collection_modifyitems", others)
    hook(session=session, config=session.config, items=[])


# --- Teardown ---
def tear_down_for(session: pytest.Session, item: pytest.Item | None) -> None:
    """Tears down the fixtures that `item` does not share with the last test; for None, all."""
    session._setupstate.teardown_exact(item)


@contextlib.contextmanager
def watching_teardowns(
    session: pytest.Session, nodes: Iterable[Any], on_failure: Callable[[], None]
) -> Iterator[None]:
    """Calls `on_failure` if a fixture or a finalizer of one of these nodes raises meanwhile."""

    def run(finalizer: Callable[[], object]) -> None:
        try:
            finalizer()
        except BaseException:
            on_failure()
            raise

    stack = session._setupstate.stack
    lists = [stack[node][0] for node in nodes if node in stack]
    originals: dict[object, Callable[[], object]] = {}
    for finalizers in lists:
        watched = [functools.partial(run, finalizer) for finalizer in finalizers]
        originals |= zip(watched, finalizers, strict=True)
        finalizers[:] = watched
    try:
        yield
    finally:
        for finalizers in lists:
            finalizers[:] = [originals.get(finalizer, finalizer) for finalizer in finalizers]


def watch_exit_status(session: pytest.Session, notify: Callable[[object], None]) -> None:
    """Calls `notify` with each value that `session.exitstatus` is set to from now on."""

    def set_status(instance: pytest.Session, status: object) -> None:
        vars(instance)["exitstatus"] = status
        if instance is session:
            notify(status)

    watched = property(lambda instance: vars(instance).get("exitstatus"), set_status)
    type(session).exitstatus = watched  # type: ignore[assignment]


def end_session(session: pytest.Session) -> NoReturn:
    """Ends the session. Unlike `pytest.exit`, this formats no traceback."""
    raise session.Failed


# --- pytest-timeout, which is a dependency of ours ---
def timeout_of(item: pytest.Item) -> tuple[float, bool]:
    """Returns a test's timeout, and whether pytest-timeout applies it to the call alone."""
    if not hasattr(item.config, "_env_timeout"):
        marker = item.get_closest_marker("timeout")
        given = [*marker.args[:1], marker.kwargs.get("timeout")] if marker else []
        limit = next(it for it in (*given, item.config.option.timeout) if it is not None)
        return float(limit), False
    settings = sys.modules["pytest_timeout"]._get_item_settings(item)
    return max(settings.timeout or 0, 0), bool(settings.func_only)


def set_timeout(config: pytest.Config, seconds: float) -> None:
    """Sets the default timeout, also in the copy that pytest-timeout made as it was configured."""
    config.option.timeout = seconds
    if hasattr(config, "_env_timeout"):
        config._env_timeout = seconds


def on_timeout(config: pytest.Config, notify: Callable[[pytest.Item, float], None]) -> None:
    """Calls `notify` when pytest-timeout fires, since a test may swallow what it raises."""
    module = sys.modules.get("pytest_timeout")

    def notifying(fire: Callable[[pytest.Item, Any], None]) -> Callable[[pytest.Item, Any], None]:
        def notify_and_fire(item: pytest.Item, settings: Any) -> None:
            if item.config is config:
                notify(item, settings.timeout)
            fire(item, settings)

        return notify_and_fire

    if module:
        for name in ("timeout_sigalrm", "timeout_timer"):
            setattr(module, name, notifying(getattr(module, name)))


# --- Reports and summaries ---
def is_subtest(report: pytest.TestReport) -> bool:
    # pytest 9 has SubtestReport, and pytest-subtests SubTestReport.
    return type(report).__name__.lower() == "subtestreport"


def crash_message(report: pytest.TestReport | pytest.CollectReport) -> str | None:
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message) if crash else None


def traceback_places(report: pytest.TestReport) -> list[tuple[str, int]]:
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", ())
    places = [getattr(entry, "reprfileloc", None) for entry in entries]
    return [(place.path, int(place.lineno)) for place in places if place]


def intercept_junit_fixtures(
    config: pytest.Config,
    on_suite_property: Callable[[str, object], None],
    on_attribute: Callable[[str, object], None],
) -> None:
    """Takes the calls of the fixtures `record_testsuite_property` and `record_xml_attribute`."""

    class Writer:
        family = "xunit1"
        add_global_property = staticmethod(on_suite_property)

        def node_reporter(self, _: object) -> object:
            return types.SimpleNamespace(add_attribute=on_attribute)

    writer: Any = Writer()
    config.stash[_pytest.junitxml.xml_key] = writer
    config.pluginmanager.register(writer)


def print_only_summaries(config: pytest.Config) -> None:
    """Silences pytest's failures, warnings and totals, which the runner shows itself."""
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        reporter.ensure_newline()
        replace_own_summaries(config, lambda _: lambda *_: None)


def replace_own_summaries(
    config: pytest.Config, replace: Callable[[Callable[..., None]], Callable[..., None]]
) -> None:
    """Passes each function by which pytest prints what the runner shows too through `replace`."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    names = ["summary_errors", "summary_failures", "summary_warnings", "summary_stats"]
    names.append("_report_keyboardinterrupt")
    if config.option.reportchars == _pytest.terminal._REPORTCHARS_DEFAULT:
        names.append("short_test_summary")
    for name in names:
        setattr(reporter, name, replace(getattr(reporter, name)))


# --- Capture, cache and temp folders ---
class _CaptureFile(io.FileIO):
    def __init__(self, path: str) -> None:
        super().__init__(path, "r+", opener=lambda it, flags: os.open(it, flags | os.O_APPEND))
        self._path = path

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size < 0:
            if self.seek(0, os.SEEK_END) > 2 * KEPT_BYTES:
                return head_and_tail(self._path)
            self.seek(0)
        return super().read(size) or b""


@contextlib.contextmanager
def capturing_to(paths: Sequence[str]) -> Iterator[None]:
    """Has pytest capture to named files, which the runner can cap, and read after a crash."""
    remaining = list(paths)
    temporary_file = vars(_pytest.capture)["TemporaryFile"]

    def open_next(**options: Any) -> Any:
        if not remaining:
            return temporary_file(**options)
        Path(remaining[0]).touch()
        return _CaptureFile(remaining.pop(0))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pytest.capture, "TemporaryFile", open_next)
        yield


def leave_run_history_alone(config: pytest.Config) -> None:
    """Keeps pytest from writing the `--lf` data that the runner merges. Must precede the cache."""
    if not config.pluginmanager.has_plugin("cacheprovider"):
        return
    patch = pytest.MonkeyPatch()
    create = pytest.Cache.for_config
    options = vars(config.option)
    reads_history = any(options.get(name) for name in ("lf", "failedfirst", "newfirst"))

    def create_private(config: pytest.Config, **kwargs: Any) -> pytest.Cache:
        patch.undo()
        cache = create(config, **kwargs)
        get, set_ = cache.get, cache.set
        unread = () if reads_history else _RUN_HISTORY
        vars(cache).update(
            get=lambda key, default: default if key in unread else get(key, default),
            set=lambda key, value: None if key in _RUN_HISTORY else set_(key, value),
        )
        return cache

    patch.setattr(pytest.Cache, "for_config", staticmethod(create_private))


def adopt_basetemp(config: pytest.Config, folder: Path) -> None:
    """Uses the folder as `--basetemp`, but does not empty it: the workers' folders are in there."""
    if factory := getattr(config, "_tmp_path_factory", None):
        folder.mkdir(parents=True, exist_ok=True)
        factory._basetemp = folder


# --- Work that a template does once, for speed ---
@contextlib.contextmanager
def remembering_builtin_fixtures() -> Iterator[None]:
    """Has each of pytest's own plugins searched for fixtures only once, in the template.

    A session otherwise inspects their 2,500 attributes, which is a third of a short file's time.
    """

    def fixture_candidates(holder: object) -> list[str]:
        is_instance = not issubclass(type(holder), types.ModuleType | type)
        owner: Any = type(holder) if is_instance else holder
        module = owner.__name__ if isinstance(owner, types.ModuleType) else owner.__module__
        if module.startswith("testlanes.") and is_instance:
            return []
        if not module.startswith("_pytest."):
            return dir(holder)
        if owner not in _builtin_fixtures:
            bases = [owner] if isinstance(owner, types.ModuleType) else owner.__mro__[-2::-1]
            values = {name: value for base in bases for name, value in vars(base).items()}
            _builtin_fixtures[owner] = [
                name
                for name, value in sorted(values.items())
                if _pytest.fixtures.getfixturemarker(getattr(value, "__func__", value))
            ]
        return _builtin_fixtures[owner]

    with pytest.MonkeyPatch.context() as patch:
        if is_tested_version():
            patch.setitem(vars(_pytest.fixtures), "dir", fixture_candidates)
        yield


def remember_plugin_versions(config: pytest.Config) -> None:
    """Reads plugins' versions once. Each session's header would parse all their metadata twice."""
    if not is_tested_version():
        return
    describe = _pytest.terminal._plugin_nameversions
    known = config.pluginmanager.list_plugin_distinfo()
    names = describe(known)

    def remembered(plugins: Any) -> list[str]:
        is_same = [id(plugin) for plugin, _ in plugins] == [id(plugin) for plugin, _ in known]
        return names if is_same else describe(plugins)

    vars(_pytest.terminal)["_plugin_nameversions"] = remembered

"""Makes a process look like an xdist worker to plugins, and keeps its reports for a lead."""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import OUTPUT_SUFFIX, Node, Request, plain
from testlanes.child.recording.recorder import Recorder
from testlanes.features.plugins.in_pytest.inventory import Plugin, RoleOf, plugins_of
from testlanes.system.interface import BINARY

__tracebackhide__ = True

# Unless it is a wrapper, a plugin's implementation of one of these hooks calls the suite's code.
_CALLS_THE_SUITE = ("pytest_pyfunc_call", "pytest_fixture_setup", "pytest_make_collect_report")
_RUNS_TESTS = ("pytest_runtestloop", "pytest_runtest_protocol")


class XdistWorker:
    """Shows `workerinput` and xdist's variables, or hides them, as each plugin's role asks."""

    def __init__(
        self, node: Node, request: Request, role_of: RoleOf, config: pytest.Config
    ) -> None:
        self._node, self._request, self._role_of, self._config = node, request, role_of, config
        self._output: dict[str, object] = {}
        given = node.first_input() | (pickle.loads(node.input) if node.input else {})
        self._attributes = {"workerinput": given, "workeroutput": self._output}
        self._pid, self._getpid, self._environ = os.getpid(), os.getpid, os.environ
        self._seen: set[internals.Hook] = set()
        self._is_monitoring = False
        for name in node.unset:
            os.environ.pop(name, None)
        # A test process has the variables from its start, so that its imports can see them.
        has_variables = (
            node.suite_sees_worker and request.runs_tests and not request.task.only_inspects
        )
        self._variables = {} if has_variables else node.variables()
        self._is_visible = False
        self._set_visible(node.suite_sees_worker)
        if request.runs_tests:
            vars(config)["add_cleanup"] = self._add_cleanup
        internals.around_conftest_imports(config, self._import_conftest)

    def join(self, node: Node) -> None:
        """Makes a listing the worker of a lead that has only now started."""
        self._node = node
        self._attributes["workerinput"].update(pickle.loads(node.input) if node.input else {})
        os.environ.update(node.env)
        for name in node.unset:
            os.environ.pop(name, None)
        self._take_options()

    def _take_options(self) -> None:
        options = vars(self._config.option)
        options |= {name: it for name, it in self._node.options.items() if not options.get(name)}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        self._take_options()
        return (yield from self._apply_roles())

    # Plugins register more plugins as a session goes on.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None, object, object]:
        return (yield from self._apply_roles())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self) -> Generator[None, object, object]:
        return (yield from self._apply_roles())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        self._output["exitstatus"] = int(session.exitstatus)
        self._output["shouldfail"] = session.shouldfail
        self._output["shouldstop"] = session.shouldstop
        result = yield from self._apply_roles()
        if self._node.is_led and self._request.runs_tests and self._getpid() == self._pid:
            _append(self._request.part + OUTPUT_SUFFIX, self._output)
        return result

    def _apply_roles(self) -> Generator[None, object, object]:
        for plugin in plugins_of(self._config):
            hooks = {hook: name for name, hooks in plugin.hooks.items() for hook in hooks}
            new = hooks.keys() - self._seen
            if not new:
                continue
            self._seen |= new
            is_visible = self._sees_a_worker(plugin)
            if is_visible != self._node.suite_sees_worker:
                for hook in new:
                    self._wrap_hook(hooks[hook], hook, is_visible)
        return (yield)

    def _sees_a_worker(self, plugin: Plugin) -> bool:
        node, role, row = self._node, self._role_of(plugin), plugin.row
        if role.kind == "standalone":
            return False
        if plugin.is_own:
            return node.suite_sees_worker
        takes_input = row.takes_input if row else role.sets_up
        gives_output = row.gives_output if row else "pytest_testnodedown" in plugin.hooks
        # What a lead gives may be a port on its own machine.
        lacks_input = takes_input and (node.is_remote or not node.is_configured)
        lacks_reader = gives_output and not (node.is_led or self._request.task.only_inspects)
        # A plugin that works in a lead counts on its worker's half here.
        has_other_half = role.kind == "lead" or node.is_led
        return not (lacks_input or lacks_reader) and (has_other_half or node.suite_sees_worker)

    def _wrap_hook(self, name: str, hook: internals.Hook, is_visible: bool) -> None:
        is_plain = not internals.is_wrapper(hook)
        if is_plain and name in _RUNS_TESTS:
            self._restore_around_tests()
        if not (is_plain and name in _CALLS_THE_SUITE):
            internals.run_within(hook, functools.partial(self._with_visibility, is_visible))

    def _restore_around_tests(self) -> None:
        """Lets tests see the suite's state, even under a plugin that runs them, as for retries."""
        states: list[bool] = []

        def before(name: str, *_: object) -> None:
            if name.startswith("pytest_runtest_"):
                states.append(self._is_visible)
                self._set_visible(self._node.suite_sees_worker)

        def after(outcome: object, name: str, *_: object) -> None:
            if name.startswith("pytest_runtest_"):
                self._set_visible(states.pop())

        if not self._is_monitoring:
            self._is_monitoring = True
            self._config.pluginmanager.add_hookcall_monitoring(before, after)

    def _import_conftest(self, path: Path, load: Callable[[], Any]) -> Any:
        with self._with_visibility(self._sees_a_worker(Plugin.of_conftest(self._config, path))):
            return load()

    def _add_cleanup(self, cleanup: Callable[[], None]) -> None:
        """Adds a cleanup that sees a worker only if the hook that adds it does."""
        is_visible = self._is_visible

        def call() -> None:
            with self._with_visibility(is_visible):
                cleanup()

        type(self._config).add_cleanup(self._config, call)

    @contextlib.contextmanager
    def _with_visibility(self, is_visible: bool) -> Iterator[None]:
        before = self._is_visible
        self._set_visible(is_visible)
        try:
            yield
        finally:
            self._set_visible(before)

    def _set_visible(self, is_visible: bool) -> None:
        if is_visible and not self._is_visible:
            vars(self._config).update(self._attributes)
            self._environ.update(self._variables)
        elif self._is_visible and not is_visible:
            for name in self._attributes:
                vars(self._config).pop(name, None)
            # The current values are kept, since a test may have changed them.
            present = [name for name in self._node.variables() if name in self._environ]
            self._variables = {name: self._environ.pop(name) for name in present}
        self._is_visible = is_visible


class Forwarder:
    """Keeps each unit's reports, for the lead to replay those that turn out to be final."""

    def __init__(self, node: Node, journal: JournalWriter, recorder: Recorder) -> None:
        self._node, self._journal, self._recorder = node, journal, recorder

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config = self._config
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        path, item = self._recorder.assignment.reports, self._recorder.item_of(report)
        if data and path and not self._journal.in_forked_copy:
            test = item.nodeid if item else report.nodeid
            _append(path, (test, data | {"worker_id": self._node.id}))


def _append(path: str, value: object) -> None:
    # The lead makes up for what is missing, from the runner's own results.
    with contextlib.suppress(OSError):
        descriptor = _open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | BINARY, 0o600)
        try:
            _write(descriptor, _pickle(plain(value)))
        finally:
            _close(descriptor)


# Bound now, because a test may patch them.
_open, _write, _close, _pickle = os.open, os.write, os.close, pickle.dumps

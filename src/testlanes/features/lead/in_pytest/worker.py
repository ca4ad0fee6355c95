"""Makes a process one of xdist's workers, to plugins, and keeps what a lead is to hear of it."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Generator, Iterator
from types import FrameType

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import OUTPUT_SUFFIX, Node, Request, plain
from testlanes.features.plugins.in_pytest import inventory
from testlanes.system.interface import BINARY

__tracebackhide__ = True

# Plugins that are kept apart, and that tell a worker by the environment.
_READ_THE_VARIABLE = ("inline_snapshot", "pytest_benchmark", "syrupy")


class Worker:
    def __init__(self, node: Node, request: Request, config: pytest.Config) -> None:
        self.node, self._request = node, request
        self._input = node.first_input() | (pickle.loads(node.input) if node.input else {})
        self._output: dict[str, object] = {}
        self._pid, self._getpid = os.getpid(), os.getpid
        # The globals of each module that has asked whether this is a worker, by its plugin.
        self.askers: dict[str, dict[str, object]] = {}
        self.last_asker = ""
        self._is_alone = False
        for name in node.unset:
            os.environ.pop(name, None)
        if request.only_looks and not node.is_plain_to_conftests:
            # A test process has them from its start, where its imports can see them.
            os.environ.update(node.variables())
        internals.answer_for_missing_attributes(config, self._attribute)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        apart = [name for name in _READ_THE_VARIABLE if self._is_package_apart(name)]
        if any(name in sys.modules for name in apart):
            for plugin in inventory.plugins_of(config):
                for hooks in plugin.hooks.values() if plugin.name in apart else ():
                    self._run_as_if_alone(hooks)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        self._output["exitstatus"] = int(session.exitstatus)
        self._output["shouldfail"] = session.shouldfail
        self._output["shouldstop"] = session.shouldstop
        for plugin in inventory.plugins_of(session.config):
            self._run_as_if_alone(plugin.of_one_process)
        result = yield
        if self.node.is_led and self._request.runs_tests and self._getpid() == self._pid:
            _append(self._request.part + OUTPUT_SUFFIX, self._output)
        return result

    def _run_as_if_alone(self, hooks: list[internals.Hook]) -> None:
        for hook in hooks:
            internals.run_within(hook, self._alone)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self, "_is_alone", True)
            for name in self.node.variables():
                patch.delenv(name, raising=False)
            yield

    def _attribute(self, name: str, caller: FrameType) -> object:
        """Not stored on the config, so that the answer can depend on who asks."""
        if name not in ("workerinput", "workeroutput") or self._is_alone:
            raise AttributeError(name)
        while inventory.package_of(caller.f_globals) in ("xdist", "testlanes") and caller.f_back:
            caller = caller.f_back
        module = caller.f_globals
        package = inventory.package_of(module)
        if self._is_package_apart(package):
            raise AttributeError(name)
        if name == "workerinput" and package not in ("_pytest", "pluggy"):
            self.last_asker = inventory.owner_of(module)
            self.askers[self.last_asker] = module
        if self._is_module_apart(module):
            raise AttributeError(name)
        return self._input if name == "workerinput" else self._output

    def _is_package_apart(self, package: str) -> bool:
        # With no lead to judge its snapshots, syrupy must do so in each process.
        is_left_alone = package == "syrupy" and not self.node.is_led
        return is_left_alone or package in self.node.apart or inventory.is_always_apart(package)

    def _is_module_apart(self, module: dict[str, object]) -> bool:
        node = self.node
        if inventory.is_suites_own(str(module.get("__file__"))):
            return node.is_plain_to_conftests
        # What a lead gives may be a port on its own machine.
        is_served = node.is_configured and not node.is_remote
        return not is_served and inventory.expects_a_controller(inventory.package_of(module))


class Forwarder:
    """Keeps each unit's reports, for the lead to replay those that turn out to be final."""

    def __init__(self, node: Node, journal: JournalWriter, path: Callable[[], str]) -> None:
        self._node, self._journal, self._path = node, journal, path

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config = self._config
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        if data and self._path() and not self._journal.in_forked_copy:
            _append(self._path(), data | {"worker_id": self._node.id})


def _append(path: str, value: object) -> None:
    # The lead makes up for what is missing, from the runner's own results.
    with contextlib.suppress(OSError):
        descriptor = _open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | BINARY, 0o600)
        try:
            _write(descriptor, _pickle(plain(value)))
        finally:
            _close(descriptor)


# Bound now, because tests replace them.
_open, _write, _close, _pickle = os.open, os.write, os.close, pickle.dumps

"""A session that collects nothing, and is to plugins what xdist's controller is."""

import contextlib
import os
import pickle
import platform
import sys
import types
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter, Mailbox
from testlanes.child.protocol import (
    WORKER_VARIABLE,
    FinalResults,
    LeadTask,
    Node,
    NodeDown,
    Step,
    plain,
)
from testlanes.features.lead.in_pytest.replay import Replay
from testlanes.features.plugins.in_pytest.inventory import (
    START_HOOKS,
    Plugin,
    is_always_apart,
    plugins_of,
)

__tracebackhide__ = True

_SESSION_HOOKS = ("pytest_sessionstart", "pytest_runtest_logreport", "pytest_sessionfinish")


class _NodeView:
    """As much of xdist's `WorkerController` as plugins use."""

    def __init__(self, config: pytest.Config, node: Node) -> None:
        spec = types.SimpleNamespace(id=node.id, popen=True, chdir=None)
        self.config = config
        self.gateway = types.SimpleNamespace(id=node.id, spec=spec)
        self.workerinput = node.first_input()
        self.workerinfo = {
            "id": node.id,
            "spec": spec,
            "sysplatform": sys.platform,
            "platform": platform.system(),
            "version": sys.version,
            "version_info": tuple(sys.version_info),
            "executable": sys.executable,
            "cwd": str(config.invocation_params.dir),
        }

    def __repr__(self) -> str:
        return f"<WorkerController {self.gateway.id}>"


class Lead:
    def __init__(
        self, task: LeadTask, folder: str, journal: JournalWriter, config: pytest.Config
    ) -> None:
        self._task, self._journal, self._config = task, journal, config
        self._mailbox = Mailbox(folder, journal)
        self._nodes: dict[str, _NodeView] = {}
        self._sessions = 0
        self._has_replayed = False
        self._waiting: list[internals.Hook] = []
        os.environ.pop(WORKER_VARIABLE, None)
        self._first_environment = dict(os.environ)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._load(self._task.conftests)
        for plugin in filter(self._is_apart, plugins_of(config)):
            for hook in (it for name in START_HOOKS for it in plugin.hooks.get(name, ())):
                internals.run_within(hook, self._as_if_alone)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        # Only now, or xdist would start workers of its own.
        config.option.dist, config.option.numprocesses = "load", self._task.workers
        config.option.tx = []
        # Plugins register their hooks for a controller only if they find this name.
        if not config.pluginmanager.has_plugin("xdist"):
            internals.register_despite_block(config, object(), "xdist")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._task.tmp_root:
            internals.adopt_basetemp(session.config, Path(self._task.tmp_root))
        self._hold_back(plugins_of(session.config))
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        config = session.config
        views = [_NodeView(config, Node(f"gw{number}")) for number in range(self._task.workers)]
        config.hook.pytest_xdist_setupnodes(config=config, specs=[it.gateway.spec for it in views])
        self._answer(configures_nodes=self._has_live("pytest_configure_node"))
        while True:
            *downs, last = self._mailbox.receive()
            for down in downs:
                self._node_down(down)
            if isinstance(last, FinalResults):
                self._conclude(session, last)
                return True
            node = self._node_up(last)
            self._answer(input=pickle.dumps(plain(node.workerinput)).hex())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        if self._has_replayed:
            # The runner shows what is printed from here on.
            internals.print_only_summaries(session.config)
            self._answer(has_failures=bool(session.testsfailed))
            self._mailbox.receive()
            # To the runner, the end is a unit with no test.
            self._journal.write(Step.REACHED)
            self._journal.write(Step.COLLECTED, tests=[], to_run=0)
        return (yield)

    def pytest_unconfigure(self) -> None:
        self._mailbox.close()

    def _answer(self, **fields: object) -> None:
        changed = {name for name, _ in self._first_environment.items() ^ os.environ.items()}
        variables = {name: os.environ.get(name) for name in changed}
        self._journal.write(Step.ANSWERED, variables=variables, **fields)
        self._mailbox.pause(Step.UNIT_ENDED)

    def _has_live(self, hook: str) -> bool:
        plugins = plugins_of(self._config)
        return any(hook in it.hooks and not self._is_apart(it) for it in plugins)

    def _is_apart(self, plugin: Plugin) -> bool:
        return plugin.name in self._task.apart or is_always_apart(plugin.name)

    @contextlib.contextmanager
    def _as_if_alone(self) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self._config.option, "numprocesses", 0, raising=False)
            patch.setattr(self._config.option, "dist", "no", raising=False)
            yield

    def _load(self, conftests: Sequence[str]) -> None:
        for path in conftests:
            internals.load_conftests_of(self._config, Path(path))

    def _hold_back(self, plugins: list[Plugin]) -> None:
        """A lead must not hold what tests need, nor undo what plugins have done in a process."""
        for name in ("pytest_collection", "pytest_runtestloop"):
            internals.mute(internals.hooks_of_others(self._config, name, wrappers=False))
        starts: list[internals.Hook] = []
        for plugin in plugins:
            hooks = plugin.hooks
            has_nodes = "pytest_configure_node" in hooks or "pytest_testnodedown" in hooks
            if self._is_apart(plugin):
                for name in hooks.keys() - {"pytest_unconfigure", "pytest_sessionstart"}:
                    internals.mute(hooks[name])
            elif not plugin.is_own or has_nodes or plugin.knows_xdist_in("pytest_sessionstart"):
                continue
            elif (
                self._task.is_forced or plugin.sums_up or plugin.sets_up or plugin.adds_to_a_report
            ):
                # It may bind a port or open a device, so it starts once the tests have ended.
                starts += hooks.get("pytest_sessionstart", ())
            else:
                internals.mute([hook for name in _SESSION_HOOKS for hook in hooks.get(name, ())])
        if starts:
            # These want to see what the others have done, as pytest-html does their metadata.
            installed = [plugin.hooks for plugin in plugins if not plugin.is_own]
            others = [hook for hooks in installed for hook in hooks.get("pytest_sessionstart", ())]
            starts += [hook for hook in others if hook.trylast]
        self._waiting = starts
        internals.mute(starts)

    def _node_up(self, node: Node) -> _NodeView:
        view = self._nodes[node.id] = _NodeView(self._config, node)
        self._config.hook.pytest_configure_node(node=view)
        self._config.hook.pytest_testnodeready(node=view)
        return view

    def _node_down(self, down: NodeDown) -> None:
        view: Any = self._nodes.pop(down.node.id, None)
        if view is None:
            view = self._node_up(down.node)
            del self._nodes[down.node.id]
        error = None
        try:
            view.workeroutput = pickle.loads(Path(down.output).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            error = "Not properly terminated" if down.has_started else None
        self._sessions += down.has_started
        self._config.hook.pytest_testnodedown(node=view, error=error)

    def _conclude(self, session: pytest.Session, final_results: FinalResults) -> None:
        config = self._config
        # pytest starts no session for a conftest that it meets on its way, and neither do we.
        self._load(final_results.conftests)
        for plugin in plugins_of(config):
            internals.mute(plugin.of_one_process)
        for hook in self._waiting:
            internals.replace_hook(hook, internals.original_function(hook))
        internals.start_session_for(session, self._waiting)
        replay = Replay(session, self._task.run_id, lambda name: _NodeView(config, Node(name)))
        replay.learn_from(final_results.files)
        for file in final_results.files:
            for _ in replay.file(file):
                # Each test has its own time.
                self._journal.write(Step.LIMIT, limit=0)
        internals.settle_snapshots(
            config,
            sessions=self._sessions + (not final_results.is_complete),
            arguments=final_results.arguments,
            keyword=final_results.keyword,
            has_deselected=final_results.has_deselected,
        )
        self._has_replayed = True

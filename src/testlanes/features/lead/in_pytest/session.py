"""A session that collects nothing, and is to plugins what xdist's controller is."""

import contextlib
import functools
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
from testlanes.child.protocol import WORKER_VARIABLE, Node, Role, Step, plain
from testlanes.features.lead.in_pytest.replay import Replay
from testlanes.features.lead.messages import Briefing, FinalResults, LeadTask, NodeDown
from testlanes.features.plugins.in_pytest import hook_table, inventory
from testlanes.features.plugins.in_pytest.hook_table import START, Place, waits_for_the_results
from testlanes.features.plugins.in_pytest.inventory import Plugin, plugins_of
from testlanes.features.plugins.in_pytest.workarounds import syrupy

__tracebackhide__ = True

_NOT_FOR_WORKERS = ("dist", "numprocesses", "markexpr", "keyword")
_UNLISTED = Role(name="", kind="lead", reason="only a controller loads it", sets_up=True)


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


class LeadSession:
    def __init__(
        self, task: LeadTask, folder: str, journal: JournalWriter, config: pytest.Config
    ) -> None:
        self._task, self._journal, self._config = task, journal, config
        self._mailbox = Mailbox(folder, journal)
        self._nodes: dict[str, _NodeView] = {}
        self._sessions = 0
        self._has_replayed = False
        self._table = hook_table.HookTable(Place.LEAD, lambda plugin: self._role_of(plugin), config)
        # The plugins' `pytest_sessionstart` hooks that have not run yet.
        self._waiting_starts: dict[internals.Hook, Plugin] = {}
        os.environ.pop(WORKER_VARIABLE, None)
        self._first_environment = dict(os.environ)
        self._unset_options: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._take_briefing(*self._mailbox.receive())
        option = config.option
        option.maxfail, option.max_warnings = 0, sys.maxsize
        option.randomly_seed = self._briefing.random_seed or getattr(option, "randomly_seed", None)
        for plugin in plugins_of(config):
            is_decided = plugin.row or not self._briefing.is_provisional
            if is_decided and self._role_of(plugin).kind == "standalone":
                for hook in plugin.hooks_named(*inventory.START_HOOKS):
                    internals.run_within(hook, self._as_if_alone)
        return (yield)

    @pytest.hookimpl(specname="pytest_cmdline_main", wrapper=True, trylast=True)
    def pytest_note_options(self, config: pytest.Config) -> Generator[None, object, object]:
        unset = [name for name, value in vars(config.option).items() if not value]
        self._unset_options = [name for name in unset if name not in _NOT_FOR_WORKERS]
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        # Set any earlier, these options would make xdist start workers of its own.
        config.option.dist, config.option.numprocesses = "load", self._briefing.workers
        config.option.tx = []
        # Plugins register their hooks for a controller only if they find this name.
        if not config.pluginmanager.has_plugin("xdist"):
            internals.register_despite_block(config, object(), "xdist")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, object, object]:
        internals.adopt_basetemp(session.config, Path(self._briefing.tmp_root))
        for name in ("pytest_collection", "pytest_runtestloop"):
            internals.mute(internals.hooks_of_others(self._config, name, wrappers=False))
        self._table.apply_to_new_hooks()
        for plugin in plugins_of(self._config):
            for hook in plugin.hooks_named(START):
                self._waiting_starts[hook] = plugin
                internals.mute([hook], functools.partial(self._waiting_starts.__contains__, hook))
        self._release_starts(has_results=False)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        config = session.config
        views = [_NodeView(config, Node(f"gw{number}")) for number in range(self._briefing.workers)]
        config.hook.pytest_xdist_setupnodes(config=config, specs=[it.gateway.spec for it in views])
        self._answer(configures_nodes=self._configures_nodes())
        while True:
            *downs, last = self._mailbox.receive()
            for down in downs:
                self._node_down(down)
            if isinstance(last, FinalResults):
                self._replay(session, last)
                return True
            if isinstance(last, Briefing):
                self._take_briefing(last)
                self._table.apply_to_new_hooks()
                internals.start_session_for(session, self._release_starts(has_results=False))
                self._answer(configures_nodes=self._configures_nodes())
                continue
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
            self._journal.write(Step.SESSION_STATUS, code=int(session.exitstatus))
        return (yield)

    def pytest_unconfigure(self) -> None:
        self._mailbox.close()

    def _take_briefing(self, briefing: Briefing) -> None:
        self._briefing = briefing
        self._role_of = inventory.roles_from(briefing.roles, _UNLISTED)
        self._load_conftests(briefing.conftests)

    def _answer(self, **fields: object) -> None:
        changed = {name for name, _ in self._first_environment.items() ^ os.environ.items()}
        variables = {name: os.environ.get(name) for name in changed}
        # xdist's workers get the controller's options, so plugins leave their one-time work there.
        values = {name: getattr(self._config.option, name, None) for name in self._unset_options}
        options = {name: it for name, it in values.items() if it and type(it) in (str, int, bool)}
        self._journal.write(Step.ANSWERED, variables=variables, options=options, **fields)
        self._mailbox.pause(Step.UNIT_ENDED)

    def _configures_nodes(self) -> bool:
        hook = "pytest_configure_node"
        return any(hook in it.hooks and self._runs(it, hook) for it in plugins_of(self._config))

    def _runs(self, plugin: Plugin, hook: str) -> bool:
        return not hook_table.is_left_out(Place.LEAD, plugin, self._role_of(plugin), hook)

    @contextlib.contextmanager
    def _as_if_alone(self) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self._config.option, "numprocesses", 0, raising=False)
            patch.setattr(self._config.option, "dist", "no", raising=False)
            yield

    def _load_conftests(self, conftests: Sequence[str]) -> None:
        for path in conftests:
            internals.load_conftests_of(self._config, Path(path))

    def _release_starts(self, has_results: bool) -> list[internals.Hook]:
        """Returns the `pytest_sessionstart` hooks that were waiting, and may now run."""
        starts = {hook: it for hook, it in self._waiting_starts.items() if self._runs(it, START)}
        late = [hook for hook, it in starts.items() if waits_for_the_results(it, self._role_of(it))]
        if late:
            # `trylast` hooks want to see what the others have done, as pytest-html does metadata.
            late += [hook for hook, plugin in starts.items() if hook.trylast and not plugin.is_own]
        due = [hook for hook in starts if has_results or hook not in late]
        for hook in due:
            del self._waiting_starts[hook]
        return due

    def _node_up(self, node: Node) -> _NodeView:
        view = self._nodes[node.id] = _NodeView(self._config, node)
        self._config.hook.pytest_configure_node(node=view)
        self._config.hook.pytest_testnodeready(node=view)
        return view

    def _node_down(self, down: NodeDown) -> None:
        if down.node.id not in self._nodes:
            self._node_up(down.node)
        view: Any = self._nodes.pop(down.node.id)
        error = None
        try:
            view.workeroutput = pickle.loads(Path(down.output).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            error = "Not properly terminated" if down.has_started else None
        self._sessions += down.has_started
        self._config.hook.pytest_testnodedown(node=view, error=error)

    def _replay(self, session: pytest.Session, final_results: FinalResults) -> None:
        config = self._config
        # pytest starts no session for a conftest that it meets on its way, and neither do we.
        self._load_conftests(final_results.conftests)
        self._table.apply_to_new_hooks()
        internals.start_session_for(session, self._release_starts(has_results=True))
        replay = Replay(session, self._task.run_id, lambda name: _NodeView(config, Node(name)))
        replay.note_report_attributes(final_results.files)
        for file in final_results.files:
            for _ in replay.replay_file(file):
                # Restarts the runner's clock, so that the deadline holds for each test alone.
                self._journal.write(Step.LIMIT, limit=0)
        syrupy.prepare_snapshot_report(
            config,
            sessions=self._sessions + (not final_results.is_complete),
            arguments=list(final_results.arguments),
            keyword=final_results.keyword,
            has_deselected=final_results.has_deselected,
        )
        self._has_replayed = True

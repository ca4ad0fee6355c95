"""The runner's end of one lead: its start, its workers' comings and goings, and its end."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from testlanes import variables
from testlanes.child.protocol import Node, clip, head_and_tail
from testlanes.execute.connection import Connection
from testlanes.execute.facts.exits import codes_before_an_unclean_exit, unclean_exit
from testlanes.execute.facts.judging import judge
from testlanes.execute.facts.verdict import Ending, Terms
from testlanes.execute.host import Host
from testlanes.execute.launch.environment import Lease
from testlanes.execute.listing import pytest_error_in
from testlanes.execute.watch.watchdog import Watch
from testlanes.features.lead.messages import Briefing, FinalResults, LeadTask, NodeDown
from testlanes.model.control import Control, StopLevel
from testlanes.model.errors import ExitCode, bug
from testlanes.model.plan import SuiteOptions
from testlanes.model.results import Problem, Status
from testlanes.model.settings import Settings

_TESTS_FAILED, _NO_TESTS_COLLECTED = 1, 5
# Workers do not get these variables from the lead: they describe one process, or pytest's state.
_NOT_PASSED_ON = ("PYTEST_VERSION", "PYTEST_XDIST_", "COV_CORE_", "COVERAGE_", variables.PROCESS)
_HINT = "Its plugins' reports may be missing. To run without it, pass `--lead never`."


def connect(
    host: Host, name: str, paths: Sequence[str], settings: Settings, loads_conftests: bool
) -> Connection:
    """Starts a lead's process, which gets as far as the first conftests by itself."""
    task = LeadTask(run_id=host.run_id, skips_conftests=not loads_conftests)
    # Servers that the lead starts end with it, at the end of the run.
    lease = Lease(replace(settings, keep_alive=()))
    return Connection(host, host.started(name, paths, lease, task))


class Lead:
    """A lead's process. Once it has failed, it does nothing more, and the tests go on."""

    def __init__(
        self,
        host: Host,
        name: str,
        paths: Sequence[str],
        settings: Settings,
        suite: SuiteOptions,
        connection: Connection | None = None,
    ) -> None:
        self._host, self._name, self._paths = host, name, paths
        self._settings, self._suite = settings, suite
        self._connection = connection
        # The number of workers in the briefing, or 0 until the lead is launched.
        self._workers = 0
        self._has_started = self._is_provisional = False
        # A control of its own lets the lead outlive a stop of the tests, and report them.
        self._control = Control(log=host.control.log)
        self._stopped_at: float | None = None
        self._unsent_downs: list[NodeDown] = []
        self._variables: dict[str, str | None] = {}
        self._options: dict[str, object] = {}
        self._inputs: dict[str, bytes] = {}
        self._output = os.path.join(host.scratch, f"{name}.output")
        self.requirements = suite.lead
        self.roles = {role.name: role for role in suite.roles}
        self.configures_nodes = False
        self.problem: Problem | None = None
        self.summary = ""
        # The facts that the lead has journaled, by topic.
        self.observed: dict[str, list[Any]] = defaultdict(list)

    @property
    def is_alive(self) -> bool:
        return self._has_started and self._connection is not None and self._connection.is_alive

    @property
    def part(self) -> str:
        """The lead's `Request.part`, which is elsewhere if it started before the run's folder."""
        if self._connection:
            return self._connection.started.request.part
        return os.path.join(self._host.parts, self._name)

    def launch(self, workers: int) -> None:
        """Starts the lead and sends its briefing, without waiting for it."""
        if self._workers:
            return
        self._connection = self._connection or connect(
            self._host, self._name, self._paths, self._settings, bool(self.requirements.plugins)
        )
        self._workers = workers
        self._connection.send([self._briefing()])

    def start(self, workers: int) -> None:
        """Launches the lead, and waits until its session has started."""
        self.launch(workers)
        if not self._has_started:
            self._has_started = True
            answer = self._await("as it started", self._settings.startup_limit())
            self.configures_nodes = answer.get("configures_nodes", False)

    def update_briefing(self, suite: SuiteOptions, is_provisional: bool) -> None:
        """Passes on what the listing has found since the lead started for it."""
        before = self._briefing()
        self._suite, self.requirements = suite, suite.lead
        self._is_provisional = is_provisional
        self.roles |= {role.name: role for role in suite.roles}
        if self._has_started and (briefing := self._briefing()) != before:
            answer = self._ask(briefing, "as it started", self._settings.startup_limit())
            self.configures_nodes = answer.get("configures_nodes", False)

    def node_up(self, node: Node) -> Node:
        """Returns the node of a process that is about to start, with what the lead gives it."""
        if self.configures_nodes:
            limit = self._settings.startup_limit()
            if answer := self._ask(node, "in pytest_configure_node or pytest_testnodedown", limit):
                self._inputs[node.id] = bytes.fromhex(answer["input"])
        passed_on = self._variables if self.requirements.needs_workers else {}
        return replace(
            node,
            is_led=True,
            is_configured=bool(self._inputs) or self.is_alive,
            input=self._inputs.get(node.id) or next(iter(self._inputs.values()), b""),
            env={name: value for name, value in passed_on.items() if value is not None},
            options=self._options if self.requirements.needs_workers else {},
            unset=tuple(name for name, value in passed_on.items() if value is None),
        )

    def node_down(self, down: NodeDown) -> None:
        """Queues the end of a process, which goes to the lead with the next message."""
        self._unsent_downs.append(down)

    def finish(self, final_results: FinalResults, workers: int) -> None:
        settings = self._settings
        self._control.level, self._stopped_at = StopLevel.RUN, None
        self.start(workers)
        limit = min(filter(None, [settings.startup_limit(), settings.exit_timeout]), default=0)
        answer = self._ask(final_results, "as it was told the results", limit)
        if answer and self._connection:
            self._connection.send(None)
            ending = self._supervise(settings.exit_timeout)
            self._conclude(self._connection, ending, answer["has_failures"])
        self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.release()
        with contextlib.suppress(FileNotFoundError):
            Path(self._log).write_bytes(head_and_tail(self._output))

    @property
    def _log(self) -> str:
        return os.path.join(self._host.logs, f"{self._name}.log")

    def _briefing(self) -> Briefing:
        return Briefing(
            workers=self._workers,
            conftests=self.requirements.conftests,
            roles=list(self.roles.values()),
            is_provisional=self._is_provisional,
            tmp_root=self._suite.basetemp or self._host.tmp_paths.root(self._suite),
            random_seed=self._suite.random_seed,
        )

    def _ask(
        self, message: Briefing | Node | FinalResults, when: str, limit: float
    ) -> dict[str, Any]:
        if not (self._connection and self._connection.is_alive):
            return {}
        downs, self._unsent_downs = self._unsent_downs, []
        self._connection.send([*downs, message])
        return self._await(when, limit)

    def _await(self, when: str, limit: float) -> dict[str, Any]:
        assert self._connection is not None
        ending, evidence = self._supervise(limit), self._connection.started.evidence
        answer = evidence.journal.answer if ending.lives_on else None
        if answer is None:
            self._fail(self._connection, ending, when)
            return {}
        evidence.move_log(self._output)
        self._options = answer["options"]
        changed = answer["variables"].items()
        self._variables = {k: v for k, v in changed if not k.startswith(_NOT_PASSED_ON)}
        return answer

    def _supervise(self, limit: float) -> Ending:
        assert self._connection is not None
        settings = replace(self._settings, memory_limit=0, exit_timeout=limit, pdb=False)
        watch = Watch(
            settings=settings,
            startup_limit=limit,
            on_tick=self._follow_a_stop,
            control=self._control,
        )
        ending = self._connection.supervise(watch)
        for topic, facts in self._connection.started.evidence.journal.observed.items():
            self.observed[topic] += facts
        return ending

    def _follow_a_stop(self) -> None:
        """Stops the lead too, once the run has been stopped for `grace`, or is being killed."""
        level = self._host.control.level
        if level > StopLevel.DRAIN:
            self._stopped_at = self._stopped_at or time.monotonic()
            is_late = time.monotonic() - self._stopped_at > self._settings.grace
            if is_late or level is StopLevel.KILL:
                self._control.level = level

    def _conclude(self, connection: Connection, ending: Ending, has_failures: bool) -> None:
        evidence = connection.started.evidence
        codes = {evidence.journal.exit_code, ending.returncode}
        expected = {0, _NO_TESTS_COLLECTED, _TESTS_FAILED if has_failures else 0}
        if evidence.journal.exit_code is not None:
            self.summary = clip(head_and_tail(evidence.log).decode(errors="replace").strip("\n"))
        is_allowed = unclean_exit(evidence.journal, ending) in self._settings.allow_at_exit
        if is_allowed:
            codes = {*codes_before_an_unclean_exit(evidence.journal, ending)}
            self.summary += "\nThe lead did not exit cleanly, which allow-at-exit allows."
        if (ending.killed_for and not is_allowed) or ending.survivors or not codes <= expected:
            self._fail(connection, ending, "at the end of its session")
        evidence.move_log(self._output)

    def _fail(self, connection: Connection, ending: Ending, when: str) -> None:
        evidence = connection.started.evidence
        journal = evidence.journal
        terms = Terms(runs_tests=False, had_failures=True)
        fault = judge(journal, ending, terms).fault
        if ending.killed_for and ending.killed_for.status is Status.TIMEOUT:
            what, detail = "hung, and was killed,", ending.stacks
        elif fault and (journal.exit_code is None or ending.cause_of_death):
            what, detail = "died", f"{fault.message}\n{fault.detail}"
        else:
            code = ending.returncode or journal.exit_code
            is_verdict = code == journal.exit_code == _TESTS_FAILED
            what = "failed the run" if is_verdict else f"exited with code {code}"
            detail = "" if self.summary or is_verdict else pytest_error_in(ending.log_tail)
        evidence.finish_log(evidence.stacks(whole=True))
        evidence.move_log(self._output)
        lines = [f"the lead, which serves {self.requirements.describe()}, {what} {when}"]
        lines.append(clip(detail.strip(), 2000))
        if not self.summary and what != "failed the run":
            lines.append(_HINT)
        self.problem = Problem(exit_code=ExitCode.FAILED, message="\n".join(filter(None, lines)))
        if journal.bug:
            self.problem = Problem.of(bug(journal.bug, "the lead"))

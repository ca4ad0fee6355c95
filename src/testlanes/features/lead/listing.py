"""Lists a suite as a worker, so that plugins write no report and conftests do no one-time work.

If the suite counts on such work, the listing waits for a lead to do it, and goes on as its worker.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec

from testlanes.child.protocol import ListTask, Node
from testlanes.child.questions import open_questions
from testlanes.execute.facts.evidence import Evidence, text_of
from testlanes.execute.facts.journal import Journal
from testlanes.execute.facts.verdict import Ending
from testlanes.execute.host import Host
from testlanes.execute.listing import ask_pytest, list_files
from testlanes.features.lead.leads import Leads
from testlanes.features.lead.messages import ASKERS, NodeDown
from testlanes.features.lead.process import Lead
from testlanes.model.plan import Listing, SuiteOptions
from testlanes.model.settings import Settings

# A conftest that matches is written for xdist, so a lead may import it beside the listing. A wrong
# guess costs an import, and changes no role.
_DOES_ONE_TIME_WORK = re.compile(
    r"^def pytest_configure_node\b|^def pytest_(configure|sessionstart)\(.*\n([ \t].*\n|\n)*?"
    r"[ \t].*\b(workerinput|PYTEST_XDIST_WORKER|is_xdist_\w+)\b",
    re.MULTILINE,
)


def list_as_worker(
    host: Host, leads: Leads, paths: Sequence[str], settings: Settings, task: ListTask
) -> Listing:
    return _WorkersListing(host, leads, paths, settings, task).listing()


@dataclass(frozen=True, kw_only=True)
class _Askers:
    """What a listing has observed of the plugins that looked for a worker in it."""

    options: SuiteOptions = field(default_factory=SuiteOptions)
    askers: frozenset[str] = frozenset()
    # The askers for which the listing has waited until a lead had started.
    served: frozenset[str] = frozenset()
    # The plugins whose import or start has raised.
    failed: frozenset[str] = frozenset()


class _WorkersListing:
    def __init__(
        self, host: Host, leads: Leads, paths: Sequence[str], settings: Settings, task: ListTask
    ) -> None:
        self._host, self._leads, self._paths, self._settings = host, leads, paths, settings
        self._task = task
        self._may_start_a_lead = task.may_want_lead and not task.options_only
        self._node = Node(run_id=host.run_id, suite_sees_worker=not settings.no_worker_id)
        self._lead: Lead | None = None
        # False also for another lane's lead, which is used as it is.
        self._owns_the_lead = False
        # The plugins that a lead has started for, and those that fail as its workers all the same.
        self._served: set[str] = set()
        self._failed_as_workers: set[str] = set()

    def listing(self) -> Listing:
        listing = list_files(self._task, self._ask)
        if self._lead:
            self._lead.node_down(NodeDown(Node(run_id=self._host.run_id), "", has_started=False))
            if self._owns_the_lead:
                self._lead.update_briefing(listing.options, is_provisional=False)
        return listing

    def _ask(self, task: ListTask) -> tuple[Journal, Ending]:
        journal, ending = self._ask_once(task)
        # Each round serves a plugin or makes one standalone, so there are at most two for each.
        while self._prepare_to_list_again(journal):
            journal, ending = self._ask_once(task)
        return journal, ending

    def _ask_once(self, task: ListTask) -> tuple[Journal, Ending]:
        task = replace(
            task,
            failed_as_workers=sorted(self._failed_as_workers),
            prepare_run=task.prepare_run and not self._lead,
        )
        return ask_pytest(self._host, self._paths, self._settings, task, self._node, self._follow)

    def _follow(self, evidence: Evidence) -> None:
        if not self._may_start_a_lead:
            return
        conftest, settings = evidence.journal.conftest_loading, self._settings
        is_overruled = settings.no_worker_id or "standalone" in settings.plugin_roles.values()
        if conftest and not is_overruled and _DOES_ONE_TIME_WORK.search(text_of(conftest)):
            self._leads.start_early(self._paths, settings)
        for asked in open_questions(evidence.folder):
            self._join_lead(msgspec.convert(asked.question, SuiteOptions))
            # The wait for the lead does not count against the listing's deadline.
            evidence.journal.restarts_of_clock += 1
            asked.answer(self._node)

    def _join_lead(self, suite: SuiteOptions) -> None:
        host, settings = self._host, self._settings
        if not self._owns_the_lead:
            others = list(self._leads.all)
            self._lead = self._leads.lead_for(self._paths, settings, suite)
            self._owns_the_lead = self._lead not in others
        assert self._lead is not None
        if self._owns_the_lead:
            self._lead.update_briefing(suite, is_provisional=True)
        workers = settings.jobs or len(host.find_pool(settings).ids) * settings.processes_per_device
        self._lead.start(max(workers, 1))
        self._node = self._lead.node_up(replace(self._node, count=max(workers, 1)))

    def _prepare_to_list_again(self, journal: Journal) -> bool:
        """Starts the lead that a plugin lacked, or marks it standalone. Returns whether it did."""
        found = msgspec.convert(next(iter(journal.observed[ASKERS]), {}), _Askers)
        self._served |= found.served
        has_failed = journal.answer is None or bool(journal.failed_conftests)
        suspects = (found.askers & found.failed) - self._failed_as_workers
        # A conftest that asks at its import does so before pytest knows the options for a lead.
        unserved = (found.askers.intersection(found.options.lead.sets_up) | suspects) - self._served
        if unserved and self._may_start_a_lead and self._node.suite_sees_worker:
            self._served |= unserved
            self._join_lead(found.options)
            return True
        if has_failed and not suspects and not self._lead:
            # Any code may have failed for want of the one-time work that the askers have skipped.
            suspects = found.askers - self._failed_as_workers
        self._failed_as_workers |= suspects
        return bool(suspects) and self._node.suite_sees_worker

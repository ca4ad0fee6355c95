"""Lists a suite as a worker, so that plugins write no report and conftests do no one-time work.

If the suite counts on such work, the listing waits for a lead to do it, and goes on as its worker.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from testlanes.child.protocol import ListTask, Node
from testlanes.child.questions import open_questions
from testlanes.execute.evidence import Evidence, text_of
from testlanes.execute.host import Host
from testlanes.execute.journal import Journal
from testlanes.execute.listing import PYTEST_USAGE_ERROR, ask_pytest, list_files
from testlanes.execute.verdict import Ending
from testlanes.features.lead.leads import Leads
from testlanes.features.lead.messages import LISTING_FAILED, NodeDown
from testlanes.features.lead.process import Lead
from testlanes.model.plan import Listing, SuiteOptions
from testlanes.model.settings import Settings

# A conftest with this is written for xdist, whose processes import it side by side too. A wrong
# guess costs an import, and changes no role.
_DOES_ONE_TIME_WORK = re.compile(
    r"^def pytest_configure_node\b|^def pytest_(configure|sessionstart)\(.*\n([ \t].*\n|\n)*?"
    r"[ \t].*\b(workerinput|PYTEST_XDIST_WORKER|is_xdist_\w+)\b",
    re.MULTILINE,
)


def list_as_worker(
    host: Host, leads: Leads, paths: Sequence[str], settings: Settings, task: ListTask
) -> Listing:
    return _Attempts(host, leads, paths, settings, task).listing()


class _Attempts:
    """Who fails on hearing that this is a worker is not told so in the next attempt."""

    def __init__(
        self, host: Host, leads: Leads, paths: Sequence[str], settings: Settings, task: ListTask
    ) -> None:
        self._host, self._leads, self._paths, self._settings = host, leads, paths, settings
        self._task = task
        self._node = Node(run_id=host.run_id, tells_the_suite=not settings.no_worker_id)
        self._failed_as_workers: list[str] = []
        self._suite_fails_as_worker = False
        self._lead: Lead | None = None
        # This listing has started it, when it knew only the first conftests.
        self._is_lead_provisional = False

    def listing(self) -> Listing:
        listing = list_files(self._task, self._ask)
        if self._lead:
            self._lead.node_down(NodeDown(Node(run_id=self._host.run_id), "", has_started=False))
        options = replace(listing.options, fails_as_worker=self._suite_fails_as_worker)
        return replace(listing, options=options)

    @property
    def _may_start_a_lead(self) -> bool:
        task = self._task
        return task.may_want_lead and not (task.options_only or self._suite_fails_as_worker)

    def _ask(self, task: ListTask) -> tuple[Journal, Ending]:
        while True:
            task = replace(
                task,
                failed_as_workers=self._failed_as_workers,
                may_want_lead=task.may_want_lead
                and not (self._suite_fails_as_worker or self._lead),
                prepare_run=task.prepare_run and not self._lead,
            )
            journal, ending = ask_pytest(
                self._host, self._paths, self._settings, task, self._node, self._follow
            )
            if not self._learn_from(journal):
                return journal, ending

    def _follow(self, evidence: Evidence) -> None:
        if not self._may_start_a_lead or self._lead:
            return
        conftest, settings = evidence.journal.conftest_loading, self._settings
        is_overruled = settings.no_worker_id or "standalone" in settings.plugin_roles.values()
        if conftest and not is_overruled and _DOES_ONE_TIME_WORK.search(text_of(conftest)):
            self._leads.anticipate(self._paths, settings)
        for asked in open_questions(evidence.folder):
            self._is_lead_provisional = not self._leads.all
            self._join_lead(msgspec.convert(asked.question, SuiteOptions))
            # The lead has had its own time.
            evidence.journal.restarts_of_clock += 1
            asked.answer(self._node)

    def _join_lead(self, suite: SuiteOptions) -> None:
        host, settings = self._host, self._settings
        self._lead = self._leads.serving(self._paths, settings, suite)
        workers = settings.jobs or len(host.find_pool(settings).ids) * settings.processes_per_device
        self._lead.start(max(workers, 1))
        self._node = self._lead.node_up(replace(self._node, count=max(workers, 1)))

    def _learn_from(self, journal: Journal) -> bool:
        """Returns whether another attempt may do better."""
        found = journal.answer or next(iter(journal.observed[LISTING_FAILED]), {})
        suite = msgspec.convert(found.get("options", {}), SuiteOptions)
        culprit, node = found.get("culprit"), self._node
        lacks_its_lead = culprit in suite.lead.sets_up and not node.is_configured
        if culprit and not lacks_its_lead and culprit not in self._failed_as_workers:
            self._failed_as_workers.append(culprit)
            return True
        done = self._lead.requirements.sets_up if self._lead else ()
        lacks_work = self._may_start_a_lead and not {*suite.lead.sets_up} <= {*done}
        if self._lead and self._is_lead_provisional and journal.answer:
            self._lead.widen(suite)
        if lacks_work:
            self._join_lead(suite)
            return True
        has_failed = journal.answer is None or journal.failed_conftests
        # A plugin may refuse the mere variable.
        is_suspect = suite.lead.sets_up or journal.exit_code == PYTEST_USAGE_ERROR
        if has_failed and is_suspect and node.tells_the_suite and not node.is_configured:
            self._node, self._suite_fails_as_worker = replace(node, tells_the_suite=False), True
            return True
        return False

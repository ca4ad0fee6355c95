"""Lists a suite as a worker, so that plugins write no report and conftests do no one-time work."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from testlanes.child.protocol import ListTask, Node
from testlanes.execute.host import Host
from testlanes.execute.journal import Journal
from testlanes.execute.listing import PYTEST_USAGE_ERROR, ask_pytest, list_files
from testlanes.execute.verdict import Ending
from testlanes.features.lead.leads import Leads
from testlanes.features.lead.messages import LISTING_FAILED, NodeDown
from testlanes.model.plan import Listing, SuiteOptions
from testlanes.model.settings import Settings


class _LeadFirst(Exception):
    """The suite counts on a lead's work, and must be listed as that one's worker."""

    def __init__(self, suite: SuiteOptions) -> None:
        self.suite = suite


def list_as_worker(
    host: Host, leads: Leads, paths: Sequence[str], settings: Settings, task: ListTask
) -> Listing:
    node = Node(run_id=host.run_id, tells_the_suite=not settings.no_worker_id)
    try:
        return _Attempts(host, paths, settings, node).listing(task)
    except _LeadFirst as wanted:
        suite = wanted.suite
    lead = leads.serving(paths, settings, suite)
    workers = settings.jobs or len(host.find_pool(settings).ids) * settings.processes_per_device
    lead.start(max(workers, 1))
    node = lead.node_up(replace(node, count=max(workers, 1)))
    task = replace(task, may_want_lead=False, prepare_run=False)
    listing = _Attempts(host, paths, settings, node).listing(task)
    lead.node_down(NodeDown(Node(run_id=host.run_id), output="", has_started=False))
    return replace(listing, options=replace(listing.options, lead=suite.lead))


class _Attempts:
    """Who fails on hearing that this is a worker is not told so in the next attempt."""

    def __init__(self, host: Host, paths: Sequence[str], settings: Settings, node: Node) -> None:
        self._host, self._paths, self._settings, self._node = host, paths, settings, node
        self._failed_as_workers: list[str] = []
        self._suite_fails_as_worker = False

    def listing(self, task: ListTask) -> Listing:
        listing = list_files(task, self._ask)
        options = replace(listing.options, fails_as_worker=self._suite_fails_as_worker)
        return replace(listing, options=options)

    def _ask(self, task: ListTask) -> tuple[Journal, Ending]:
        while True:
            task = replace(task, failed_as_workers=self._failed_as_workers)
            task = replace(
                task, may_want_lead=task.may_want_lead and not self._suite_fails_as_worker
            )
            journal, ending = ask_pytest(self._host, self._paths, self._settings, task, self._node)
            if not self._learn_from(journal, task):
                return journal, ending

    def _learn_from(self, journal: Journal, task: ListTask) -> bool:
        """Returns whether another attempt may do better."""
        found = journal.answer or next(iter(journal.observed[LISTING_FAILED]), {})
        suite = msgspec.convert(found.get("options", {}), SuiteOptions)
        culprit, node = found.get("culprit"), self._node
        lacks_its_lead = culprit in suite.lead.sets_up and not node.is_configured
        if culprit and not lacks_its_lead and culprit not in self._failed_as_workers:
            self._failed_as_workers.append(culprit)
            return True
        if task.may_want_lead and suite.lead.sets_up and not task.options_only:
            raise _LeadFirst(suite)
        has_failed = journal.answer is None or journal.failed_conftests
        # A plugin may refuse the mere variable.
        is_suspect = suite.lead.sets_up or journal.exit_code == PYTEST_USAGE_ERROR
        if has_failed and is_suspect and node.tells_the_suite and not node.is_configured:
            self._node, self._suite_fails_as_worker = replace(node, tells_the_suite=False), True
            return True
        return False

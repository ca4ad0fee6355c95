"""A session that collects many files once, and then runs unit after unit as it is handed them."""

import itertools
import os
import traceback
from collections import defaultdict
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter, Mailbox
from testlanes.child.protocol import Assignment, Step, TestTask, clip
from testlanes.child.recording.recorder import Recorder
from testlanes.child.running.claims import Claims
from testlanes.child.selecting import splitting
from testlanes.child.selecting.focus import file_of
from testlanes.child.selecting.selector import Selector

__tracebackhide__ = True


class SharedSession:
    def __init__(
        self,
        task: TestTask,
        folder: str,
        journal: JournalWriter,
        selector: Selector,
        recorder: Recorder,
    ) -> None:
        self._folder, self._journal = folder, journal
        self._selector, self._recorder = selector, recorder
        # Tests may change the current folder.
        self._paths = {target: Path(os.path.abspath(target)) for target in task.targets}
        self._mailbox = Mailbox(folder, journal)
        self._collection_steps: dict[Path, list[tuple[Step, dict[str, object]]]] = defaultdict(list)
        self._items: dict[Path, list[pytest.Item]] = defaultdict(list)
        # Each item's successor in pytest's order, and the number of its file's unbroken stretch.
        self._next: dict[pytest.Item, pytest.Item] = {}
        self._stretch: dict[pytest.Item, int] = {}

    def keep_for_file(self, path: Path, step: Step, fields: dict[str, object]) -> None:
        """Keeps a step of collection, to journal it with the unit of the file that it concerns."""
        self._collection_steps[path].append((step, fields))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        self._journal.write(Step.COLLECTING, path=str(file_of(collector)))
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self) -> Generator[None, object, object]:
        self._journal.write(Step.COLLECTING, path="")
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        # A file that could not be collected fails in its own unit, perhaps in another process.
        session.testsfailed = 0
        self._default_timeout = session.config.option.timeout
        self._report_opening(session)
        while assignment := self._mailbox.receive():
            self._serve(session, assignment)
            if session.shouldfail:
                raise session.Failed(session.shouldfail)
            if session.shouldstop:
                raise session.Interrupted(session.shouldstop)
            self._pause(Step.UNIT_ENDED)
        # To the runner, the end is a unit with no test.
        self._journal.write(Step.REACHED)
        self._journal.write(Step.COLLECTED, tests=[], to_run=0)
        self._tear_down_for(session, None)
        return True

    def pytest_unconfigure(self) -> None:
        self._mailbox.close()

    def _report_opening(self, session: pytest.Session) -> None:
        targets = {path: target for target, path in self._paths.items()}
        route = []
        for number, (path, stretch) in enumerate(itertools.groupby(session.items, file_of)):
            items = list(stretch)
            route.append(targets.get(path))
            self._items[path] += items
            self._stretch |= dict.fromkeys(items, number)
        self._next = dict(itertools.pairwise(session.items))
        obstacle = ""
        if internals.has_other_run_loop(session.config):
            obstacle = "a conftest or a plugin has its own pytest_runtestloop"
        elif None in route:
            obstacle = "a collector makes tests that belong to no file"
        groups = {
            target: splitting.xdist_groups(self._items[path])
            for target, path in self._paths.items()
        }
        self._pause(Step.OPENED, route=route, obstacle=obstacle, groups=groups)

    def _pause(self, step: Step, **fields: object) -> None:
        self._recorder.flush_warnings()
        self._mailbox.pause(step, **fields)

    def _serve(self, session: pytest.Session, assignment: Assignment) -> None:
        config, path = session.config, self._paths[assignment.target]
        for concerned in (*reversed(path.parents), path):
            for step, fields in self._collection_steps.get(concerned, ()):
                self._journal.write(step, **fields)
        selection = self._selector.select(config, assignment, path, self._items[path])
        if assignment.in_pytests_order and selection.to_run:
            first = self._stretch[selection.to_run[0]]
            to_run = [item for item in selection.to_run if self._stretch[item] == first]
            selection = replace(selection, to_run=to_run)
        cut_points = self._selector.announce(config, selection, assignment.may_split)
        items = selection.to_run[:]
        if selection.must_start_again or not items:
            return
        self._recorder.assignment = assignment
        timeout = self._default_timeout if assignment.timeout is None else assignment.timeout
        internals.set_timeout(config, timeout)
        maxfail = assignment.maxfail
        config.option.maxfail = session.testsfailed + maxfail if maxfail else 0
        self._tear_down_for(session, items[0])
        claims = Claims(self._folder, assignment.label, cut_points, self._journal)
        for following, item in enumerate(items, 1):
            is_last = following == len(items)
            nextitem = self._likely_next(session, item, assignment) if is_last else items[following]
            config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
            if session.shouldfail or session.shouldstop:
                return
            claims.test_ended(items)

    def _likely_next(
        self, session: pytest.Session, last: pytest.Item, assignment: Assignment
    ) -> pytest.Item | None:
        """Returns a guess at the next unit's first test. None would tear down session fixtures."""
        if assignment.in_pytests_order:
            return self._next.get(last)
        end_of_file = self._items[file_of(last)][-1]
        following = self._next.get(end_of_file) or session.items[0]
        # With no other file to follow, this file's fixtures would outlive its last test.
        return None if file_of(following) == file_of(last) else following

    def _tear_down_for(self, session: pytest.Session, item: pytest.Item | None) -> None:
        """Tears down the fixtures that were kept for a wrong guess at the next test."""
        try:
            internals.tear_down_for(session, item)
        except (pytest.exit.Exception, KeyboardInterrupt):
            raise
        except BaseException as error:
            cause = clip(traceback.format_exception_only(error)[0].strip(), 1000)
            detail = clip("".join(traceback.format_exception(error)))
            self._journal.write(Step.TEARDOWN_FAILED, message=cause, detail=detail)

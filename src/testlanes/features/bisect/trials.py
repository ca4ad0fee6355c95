"""Runs one test in a supervised process, after other files' imports and other tests."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from testlanes.child.protocol import Node
from testlanes.devices.locks import DeviceBusy
from testlanes.execute.facts.journal import Journal, nodeid_of
from testlanes.execute.facts.judging import judge
from testlanes.execute.facts.verdict import Terms, Verdict
from testlanes.execute.host import Host
from testlanes.execute.launch.environment import Lease
from testlanes.execute.slots.reproduction import plain_command
from testlanes.execute.slots.tasks import lease_of, task_of
from testlanes.execute.watch.watchdog import Watch
from testlanes.execute.work import Unit
from testlanes.features.bisect.messages import TrialTask
from testlanes.model.control import TICK, StopLevel, Stopped
from testlanes.model.errors import CommandError
from testlanes.model.plan import Job, Placement, RunRequest
from testlanes.model.wording import counted

NOT_COLLECTED = "not collected"


@dataclass(frozen=True)
class Suspect:
    """A test, with the import of its file. With no key, the suspect is only that import."""

    target: str
    key: str = ""

    def __str__(self) -> str:
        name = nodeid_of(self.key).partition("::")[2]
        return f"{self.target}::{name}" if self.key else self.target


class Trials:
    def __init__(
        self, host: Host, job: Job, name: str, devices: int, say: Callable[[str], None]
    ) -> None:
        self._host, self._job, self._name, self._say = host, job, name, say
        placement = Placement(reservation=0, devices=host.pool.ids[:devices])
        self._unit = Unit(
            job=job,
            request=RunRequest(),
            placement=placement,
            capacities=(0,) * len(host.pool.ids) or None,
        )
        # The suspects that end a process before the test is reached.
        self._fatal: set[Suspect] = set()
        self.runs = 0
        self._has_seen_a_timeout = False
        # The file's tests, if the one that is asked for was not among them.
        self.known_names: list[str] = []

    @property
    def lease(self) -> Lease:
        return lease_of(self._unit, self._host)

    def outcome_after(self, suspects: Sequence[Suspect]) -> str:
        while True:
            left = [it for it in suspects if self._fatal.isdisjoint([it, Suspect(it.target)])]
            keys = [suspect.key for suspect in left if suspect.key]
            journal, verdict = self._run([suspect.target for suspect in left], keys)
            if outcome := self._outcome(journal, verdict, left):
                files = {suspect.target for suspect in left} - {self._job.target}
                imports = counted(len(files), "other file")
                after = f"after {counted(len(keys), 'test')}, with {imports} imported"
                self._say(f"{after if left else 'alone'}: {outcome}")
                return outcome

    def tests_before(self, targets: Sequence[str]) -> list[Suspect]:
        """Returns the tests that pytest runs before the test, if it also collects these files."""
        while True:
            imports = [Suspect(target) for target in targets if Suspect(target) not in self._fatal]
            journal, _ = self._run([suspect.target for suspect in imports], None)
            if collection := journal.collection:
                if not collection.tests:
                    return []
                targets_by_path = {self._absolute(it): it for it in (*targets, self._job.target)}
                pairs = zip(collection.taken[0], collection.tests[:-1], strict=False)
                return [
                    Suspect(targets_by_path[path], key)
                    for path, key in pairs
                    if path in targets_by_path
                ]
            if not self._drop_fatal_import(journal, imports):
                return []

    def command(self, suspects: Sequence[Suspect], file_ids: dict[str, str]) -> str:
        """Returns the plain pytest command that runs the test after these suspects."""
        arguments = [*map(str, suspects), f"{self._job.target}::{self._name}"]
        arguments += [f"--deselect={file_ids[it.target]}" for it in suspects if not it.key]
        return plain_command(
            self._job,
            self.lease,
            self._host.interpreter,
            arguments=arguments,
            has_timeout=self._has_seen_a_timeout,
        )

    def _outcome(self, journal: Journal, verdict: Verdict, suspects: Sequence[Suspect]) -> str:
        """Returns the outcome; or "" if a suspect ended the process first, and is now left out."""
        collection = journal.collection
        if collection is None:
            if self._drop_fatal_import(journal, suspects):
                return ""
            return verdict.fault.status.value if verdict.fault else "error"
        if not collection.tests:
            self.known_names = collection.taken[0]
            if journal.collection_error:
                return "error"
            return NOT_COLLECTED if journal.skip_reason is None else "skipped"
        if test := verdict.tests.get(collection.tests[-1]):
            self._has_seen_a_timeout |= test.outcome.value == "timeout"
            return test.outcome.value
        last = next(reversed(verdict.tests), None)
        if (fatal := next((suspect for suspect in suspects if suspect.key == last), None)) is None:
            why = verdict.fault.message if verdict.fault else "pytest ended first"
            hint = "Run the suite with run-tests, to see why the process ends before this test."
            raise CommandError(f"the test was never reached: {why}", hint)
        self._leave_out(fatal)
        return ""

    def _drop_fatal_import(self, journal: Journal, suspects: Sequence[Suspect]) -> bool:
        """Leaves out the other files whose collection ended the process. False if there is none."""

        def was_being_collected(target: str) -> bool:
            return (self._absolute(target) + os.sep).startswith(journal.collecting + os.sep)

        if was_being_collected(self._job.target):
            return False
        fatal = list(filter(was_being_collected, {suspect.target for suspect in suspects}))
        for target in fatal:
            self._leave_out(Suspect(target))
        return bool(fatal)

    def _leave_out(self, suspect: Suspect) -> None:
        self._fatal.add(suspect)
        self._say(f"{suspect} ends the process before the test, and is left out")

    def _absolute(self, target: str) -> str:
        return os.path.normpath(os.path.join(self._host.cwd, target))

    def _run(self, others: Sequence[str], before: Sequence[str] | None) -> tuple[Journal, Verdict]:
        """Runs one trial. If `before` is None, the process only collects."""
        host, job, unit = self._host, self._job, self._unit
        self.runs += 1
        targets = list(dict.fromkeys([job.target, *others]))
        plain = replace(task_of(unit, host), targets=targets, implicit_imports=(), basetemp="")
        # No `[[known]]` entry applies, since a trial must show what the test really does.
        plain = replace(plain, known=(), only_known=False)
        task = TrialTask(**vars(plain), name=self._name, before=before)
        # Conftests do their one-time work in this process, as under the command that is printed.
        node = Node(suite_sees_worker=False, roles=job.suite.roles)
        with (
            self._locks() as locks,
            host.started("trial", job.arguments, self.lease, task, node, job, locks) as started,
        ):
            ending = host.supervise(started, Watch.of(unit, time.monotonic(), lambda: None))
            if host.control.level > StopLevel.RUN:
                raise Stopped
            return started.evidence.journal, judge(started.evidence.journal, ending, Terms())

    @contextlib.contextmanager
    def _locks(self) -> Iterator[list[int]]:
        host = self._host
        devices = {name: host.pool.devices[name] for name in self._unit.placement.devices}
        holder = f"run-tests bisect (pid {os.getpid()}) in {host.root}"
        with contextlib.ExitStack() as stack:
            locks, has_said = None, False
            while locks is None and host.control.level is StopLevel.RUN:
                try:
                    locks = stack.enter_context(host.locks.holding(devices, holder))
                except DeviceBusy as busy:
                    if not has_said:
                        self._say(f"device {busy.device} {busy.why}: waiting")
                    has_said = True
                    time.sleep(TICK)
            if locks is None:
                raise Stopped
            yield locks

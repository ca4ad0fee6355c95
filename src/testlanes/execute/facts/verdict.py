"""The types of judging: how a process ended, what it was asked to do, and the verdict on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from testlanes.model.errors import RunnerError
from testlanes.model.plan import Job
from testlanes.model.results import CaseResult, Fault, Status
from testlanes.model.settings import UncleanExit
from testlanes.system import system


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How a process ended. `killed_for` is why the watchdog ended it, if it did."""

    returncode: int | None
    # A shared process or a lead has done its work, and waits for more.
    lives_on: bool = False
    killed_for: Fault | None = None
    # pytest has reached its end, but its wrapper has not ended well.
    wrappers_fault: Fault | None = None
    # The file's or the run's deadline passed, or the run was stopped: nothing more may start.
    forbids_restart: bool = False
    was_drained: bool = False
    # The process was killed to free memory for others, and its tests are to run again.
    is_evicted: bool = False
    # The cgroup has counted an OOM kill while the process ran.
    has_oom_kill: bool = False
    stacks: str = ""
    # The user's function in which a fatal signal came, and why any native stack is missing.
    crashed_in: str = ""
    crash_note: str = ""
    captured: str = ""
    log_tail: str = ""
    time_in_test: float = 0.0
    # The descendants that outlived the process, and those that could not be killed.
    leaked: tuple[str, ...] = ()
    survivors: tuple[str, ...] = ()
    lost_its_keeper: bool = False
    # Set if the process has ended badly and a disk is full, which may be the cause.
    full_disk: RunnerError | None = None

    @property
    def cause_of_death(self) -> str | None:
        return system.cause_of_death(self.returncode or 0)

    @property
    def stacks_or_log(self) -> str:
        return self.stacks or self.log_tail


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What the process was asked to do."""

    runs_tests: bool = True
    stops_at_failures: bool = False
    trust_exit_code: bool = False
    is_wrapped: bool = False
    # Earlier units of the same process had failures, which show in its exit code.
    had_failures: bool = False
    allowed_at_exit: tuple[UncleanExit, ...] = ()

    @classmethod
    def of(cls, job: Job, failures_left: int) -> "Terms":
        return cls(
            runs_tests=job.collect_only is None,
            stops_at_failures=bool(failures_left) and not job.settings.retries_tests,
            trust_exit_code=job.settings.trust_exit_code and job.collect_only is None,
            is_wrapped=bool(job.settings.wrapper),
            allowed_at_exit=job.settings.allow_at_exit,
        )


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The facts of one attempt. `selected` is None if its tests are not known, or not to run."""

    selected: tuple[str, ...] | None
    tests: dict[str, CaseResult] = field(default_factory=dict)
    # Tests that took the blame for a fixture which other tests set up or used.
    stand_ins: frozenset[str] = frozenset()
    faults: tuple[Fault, ...] = ()
    # An unclean exit that `allow-at-exit` lists. It is not among `faults`.
    allowed_exit: Fault | None = None
    # The process crashed or hung before its first test.
    failed_to_start: bool = False
    # The file's status if it has neither tests nor a fault.
    bare_status: Status = Status.EMPTY
    message: str = ""
    deselected: int = 0
    masked: int = 0
    ended_abruptly: bool = False
    forbids_restart: bool = False
    # A test's failure or death may have hidden an exit that would have been red.
    hides_exit: bool = False
    # The tests whose failure matches `restart-on`, expected or not.
    sticky: frozenset[str] = frozenset()
    # A test has died, hung or met a sticky error, whatever its result has become since.
    may_have_harmed_devices: bool = False
    inseparable: tuple[tuple[str, ...], ...] = ()
    # The tests before which the file may be divided, and its node ids if shards have divided it.
    block_starts: frozenset[str] = frozenset()
    whole: tuple[str, ...] | None = None
    # The fault is surely the file's: it could not be collected, or passed its file-timeout.
    is_own_fault: bool = False
    # The fault, or these tests' failures, may come from other files of a shared process.
    is_shared_fault: bool = False
    shared_fault_tests: frozenset[str] = frozenset()

    @property
    def fault(self) -> Fault | None:
        return joined_fault(self.faults)

    @property
    def is_red(self) -> bool:
        return bool(self.faults) or any(test.outcome.is_failure for test in self.tests.values())

    @property
    def needs_a_restart(self) -> bool:
        return self.ended_abruptly or bool(self.sticky)

    def red_facts(self) -> "Verdict":
        """Returns what still counts of a process that was cut short, and whose tests run again."""
        return Verdict(
            selected=None,
            # A flaky test is red under `fail-on-flaky`.
            tests={key: test for key, test in self.tests.items() if test.has_failed_at_all},
            faults=tuple(fault for fault in self.faults if fault.status is not Status.NOT_RUN),
            failed_to_start=self.failed_to_start,
            stand_ins=self.stand_ins,
            is_shared_fault=self.is_shared_fault,
            shared_fault_tests=self.shared_fault_tests,
        )

    @staticmethod
    def joined(red_facts: Sequence["Verdict"]) -> "Verdict":
        """Merges the red facts of several processes. Of each test it keeps the last failure."""
        tests = [pair for each in red_facts for pair in each.tests.items()]
        return Verdict(
            selected=None,
            tests=dict(sorted(tests, key=lambda pair: pair[1].outcome.is_failure)),
            faults=tuple(dict.fromkeys(fault for each in red_facts for fault in each.faults)),
            failed_to_start=all(each.failed_to_start for each in red_facts if each.faults),
            stand_ins=frozenset(key for each in red_facts for key in each.stand_ins),
            is_shared_fault=any(each.is_shared_fault for each in red_facts),
            shared_fault_tests=frozenset(k for each in red_facts for k in each.shared_fault_tests),
        )

    @property
    def victims(self) -> set[str]:
        """The tests that an earlier test's device work, which is asynchronous, may have failed."""
        return {key for key, test in self.tests.items() if test.may_be_a_victim}


def joined_fault(faults: Sequence[Fault]) -> Fault | None:
    """Returns the worst fault, with the others in its detail, since reports show only one."""
    if not faults:
        return None
    # A retry may meet a fault again, so only the first with each message is kept.
    different: dict[str, Fault] = {}
    for fault in faults:
        different.setdefault(fault.message, fault)
    worst, *others = sorted(different.values(), key=lambda fault: fault.status.rank)
    also = [f"Also {it.status.value}: {it.message}\n{it.detail}".rstrip() for it in others]
    return replace(worst, detail="\n\n".join(filter(None, [worst.detail, *also])))

"""Results of a test, a process, a file and a run. Saved results are these, as JSON."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal

from testlanes.child.protocol import Expect
from testlanes.model.digests import digest
from testlanes.model.errors import explained
from testlanes.model.settings import Expectation
from testlanes.model.wording import size_text
from testlanes.system.shells import ShellName

FORMAT = 1
ADD_THE_MISSING = "Add its results, or pass --partial."

Reason = Literal["first", "resume", "isolate", "retry", "split"]


class Outcome(str, Enum):
    """What became of a test."""

    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    SKIPPED = "skipped"
    XFAILED = "xfailed"
    XPASSED = "xpassed"
    FLAKY = "flaky"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    NOT_RUN = "not-run"

    @property
    def is_failure(self) -> bool:
        return self in _FAILURES

    @property
    def is_red(self) -> bool:
        return self in _FAILURES or self is Outcome.NOT_RUN


_FAILURES = frozenset({Outcome.FAILED, Outcome.ERROR, Outcome.CRASHED, Outcome.TIMEOUT})


class Status(str, Enum):
    """What became of a file, worst first."""

    TIMEOUT = "timeout"
    CRASHED = "crashed"
    ERROR = "error"
    FAILED = "failed"
    NOT_RUN = "not-run"
    FLAKY = "flaky"
    PASSED = "passed"
    SKIPPED = "skipped"
    EMPTY = "empty"

    @property
    def rank(self) -> int:
        return _RANKS[self]

    @property
    def is_red(self) -> bool:
        return self.rank <= Status.NOT_RUN.rank


_RANKS = {status: rank for rank, status in enumerate(Status)}


@dataclass(frozen=True, kw_only=True, slots=True)
class Repeats:
    """Under `--repeat`: how often a test ran and failed, and how often on each device."""

    runs: int
    failures: int
    failures_by_device: dict[str, int] = field(default_factory=dict)
    # For a test that `[[known]]` lists: how often it really passed.
    known_passes: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Known:
    """The `[[known]]` entry that has applied to a test, and its outcome had there been none."""

    reason: str
    expect: Expect
    happened: Outcome

    @property
    def has_passed(self) -> bool:
        return self.happened in (Outcome.PASSED, Outcome.XPASSED, Outcome.FLAKY)


@dataclass(frozen=True, kw_only=True, slots=True)
class CaseResult:
    """One test. `attempt` indexes its file's attempts; `earlier` holds its failed tries."""

    nodeid: str
    outcome: Outcome
    duration: float = 0.0
    message: str = ""
    detail: str = ""
    output: str = ""
    phase: Literal["", "setup", "call", "teardown"] = ""
    line: int | None = None
    attempt: int | None = None
    properties: tuple[tuple[str, str], ...] = ()
    # For its JUnit `testcase`: from `record_xml_attribute`, and under xunit1 `file` and `line`.
    junit_attributes: tuple[tuple[str, str], ...] = ()
    # Without its fixtures' time. It is kept only under `junit_duration_report = call`.
    call_duration: float | None = None
    earlier: "tuple[CaseResult, ...]" = ()
    repeats: Repeats | None = None
    # The innermost function of the user's own code, where it or its child has crashed or hung.
    function: str = ""
    # A child has crashed whose native frames `child-stacks` would show.
    lacks_child_stacks: bool = False
    # Its failure matches `restart-on`.
    is_sticky: bool = False
    # It has passed on a retry, and failed again after the tests that came before it.
    passes_alone: bool = False
    # It may have taken the blame for a wider fixture's teardown, or has for a wider deadline.
    is_stand_in: bool = False
    known: Known | None = None

    @property
    def is_known_failure(self) -> bool:
        return self.known is not None and self.outcome in (Outcome.XFAILED, Outcome.SKIPPED)

    @property
    def has_failed_at_all(self) -> bool:
        return self.outcome.is_failure or self.outcome is Outcome.FLAKY

    @property
    def fails_by_passing(self) -> bool:
        return self.known is not None and self.known.has_passed and self.outcome.is_failure

    @property
    def may_be_a_victim(self) -> bool:
        return self.outcome is Outcome.CRASHED or (self.is_sticky and self.outcome.is_failure)


@dataclass(frozen=True, kw_only=True, slots=True)
class Fault:
    """What went wrong with a process outside any test."""

    status: Status
    message: str
    detail: str = ""
    function: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Artifact:
    """A file in a process's artifacts folder. One that was too large has been deleted."""

    name: str
    size: int
    was_too_large: bool = False

    def __str__(self) -> str:
        size = size_text(self.size) if self.size >= 2**20 else f"{self.size:,} bytes"
        return f"{self.name} ({size}{', deleted: over the limit' * self.was_too_large})"


@dataclass(frozen=True, kw_only=True, slots=True)
class Attempt:
    """One process, or one file's time in a shared one, which has no exit code unless it ends there.

    `started` counts from the run's start; `startup` ends with collection.
    """

    started: float
    duration: float
    exit_code: int | None
    signal: str | None
    devices: tuple[str, ...]
    log: str
    startup: float = 0.0
    reason: Reason = "first"
    launcher: Literal["fork", "spawn"] = "spawn"
    slot: int = 0
    worker: str | None = None
    peak_memory: int = 0
    # What the memory budget sets aside for it: its peak without mapped files, and with its share
    # of what the machine has lost to device allocations, where those come from the same memory.
    memory_needed: int = 0
    leaked: tuple[str, ...] = ()
    fault: Fault | None = None
    # A hang, a crash or an `os._exit` after its last test, which `allow-at-exit` has excused.
    allowed_exit: Fault | None = None
    command: str = ""
    # That for which `command` is quoted.
    shell: ShellName = "sh"
    # After a fault that any of them may have caused: the files that its process had served.
    served: tuple[str, ...] = ()
    # Bytes on a device: what its markers declared, the most that the vendor's tool saw it take,
    # and what was still taken once it had ended. 0 is none, or not known.
    device_memory: int = 0
    peak_device_memory: int = 0
    device_memory_left: int = 0
    # If a wrapper started several ranks. `log` then has the wrapper's own output.
    rank_logs: tuple[str, ...] = ()
    # Its artifacts folder, if that was kept, and what it held.
    artifacts: str = ""
    artifact_files: tuple[Artifact, ...] = ()

    def with_logs_in(self, folder: str) -> "Attempt":
        def moved(path: str) -> str:
            return path and f"{folder}/{path.replace(chr(92), '/').rpartition('/')[2]}"

        rank_logs = tuple(map(moved, self.rank_logs))
        return replace(
            self, log=moved(self.log), rank_logs=rank_logs, artifacts=moved(self.artifacts)
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class FilePart:
    """Which of a file's `total` pieces a shard has. `whole` is the digest of all its tests."""

    indexes: tuple[int, ...]
    total: int
    whole: str


def digest_of_tests(nodeids: Iterable[str]) -> str:
    return digest(sorted(nodeids))


@dataclass(frozen=True, kw_only=True, slots=True)
class FileResult:
    """One file of one lane. `message` says why it was skipped or did not run."""

    path: str
    lane: str | None
    status: Status
    duration: float
    attempts: tuple[Attempt, ...]
    tests: tuple[CaseResult, ...]
    fault: Fault | None = None
    message: str = ""
    deselected: int = 0
    masked: int = 0
    part: FilePart | None = None

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(test.outcome for test in self.tests)

    @property
    def known_counts(self) -> Counter[Outcome]:
        return Counter(test.outcome for test in self.tests if test.known and test.is_known_failure)

    @property
    def peak_memory(self) -> int:
        return max((attempt.peak_memory for attempt in self.attempts), default=0)

    @property
    def memory_needed(self) -> int:
        # Results of version 0.2 have only the peak.
        return max((it.memory_needed or it.peak_memory for it in self.attempts), default=0)

    @property
    def interruptions(self) -> list[tuple[Attempt, CaseResult | Fault]]:
        """The processes that a stop of the run has ended, each with its test or else its fault."""
        tests = {test.attempt: test for test in self.tests if test.outcome is Outcome.NOT_RUN}
        return [
            (attempt, tests.get(index, attempt.fault))
            for index, attempt in enumerate(self.attempts)
            if attempt.fault and attempt.fault.status is Status.NOT_RUN
        ]

    @property
    def suspects(self) -> list[str]:
        """The files that must all run again to show that its shared process's fault is gone."""
        return [path for attempt in self.attempts for path in attempt.served]


@dataclass(frozen=True, kw_only=True, slots=True)
class LeftOut:
    """A file that pytest would collect and the run did not start."""

    path: str
    lane: str | None
    step: str
    reason: str
    # For one that is unchanged: how many tests it had.
    tests: int = 0


# Steps that more than one stage names.
SKIP_LIST, SHARD, PRE_SCAN, UNCHANGED = "skip list", "shard", "pre-scan", "unchanged"


@dataclass(frozen=True, kw_only=True)
class LaneResult:
    """A lane of the run, or with no name the run's one selection."""

    name: str | None
    allow_empty: bool = False
    fail_on_flaky: bool = False
    narrowed: bool = False
    # A digest of what narrowed it. The lanes of a partition are whole only if theirs are equal.
    narrowed_by: str = ""
    # One of several default lanes that the user narrowed: it may be empty if another is not.
    is_optional: bool = False
    expect_tests: Expectation | None = None
    emptied_by: str = ""
    is_all_skip_listed: bool = False


@dataclass(frozen=True, kw_only=True)
class Shard:
    """The `index`-th of `total` parts, which together hold `files` files."""

    index: int
    total: int
    files: int = 0

    def __str__(self) -> str:
        return f"shard {self.index}/{self.total}"

    @property
    def as_selection(self) -> str:
        return f"{self} (from --shard)"


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A reason for the run's exit code that no single file shows."""

    exit_code: int
    message: str
    # One that has a kind is judged on the whole, and a merge works it out afresh.
    kind: Literal["", "missing", "coverage", "warnings"] = ""

    @classmethod
    def of(cls, error: BaseException) -> "Problem":
        known = explained(error)
        return cls(exit_code=known.exit_code, message=f"{known.message}\n{known.hint}".strip())


@dataclass(frozen=True, kw_only=True)
class WarningGroup:
    """A Python warning that pytest recorded, with how often, and the first test that gave it."""

    message: str
    location: str
    nodeid: str
    count: int


@dataclass(frozen=True, kw_only=True)
class FileCoverage:
    """How many statements and branches it has, and those that did not run: `7`, or `7>9`."""

    size: int
    missed: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class CoverageGate:
    """A shard's part of the data on which `report` judges coverage's `fail_under`."""

    fail_under: float
    precision: int
    files: dict[str, FileCoverage]


@dataclass(frozen=True, kw_only=True)
class WarningGate:
    """The warnings that count towards pytest's `max_warnings`.

    One from outside any test, as from a conftest, comes again in every process, and counts once.
    """

    limit: int
    in_tests: int
    elsewhere: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a run was given, less its choice of files and lanes, and its reports."""

    words: tuple[str, ...]
    pytest_args: tuple[str, ...]
    shell: ShellName


@dataclass(frozen=True, kw_only=True, slots=True)
class Change:
    """A test, or with no `nodeid` a whole file. The seconds are for one that got slower."""

    lane: str | None
    path: str
    nodeid: str = ""
    seconds_before: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `report --baseline` has found. A failure that is not `new` was there before."""

    baseline: str
    new: tuple[Change, ...]
    fixed: tuple[Change, ...]
    slower: tuple[Change, ...]


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """The results of a run, or of several that were merged."""

    format: int
    exit_code: int
    shard: Shard | None
    files: tuple[FileResult, ...]
    left_out: tuple[LeftOut, ...] = ()
    lanes: tuple[LaneResult, ...] = ()
    problems: tuple[Problem, ...] = ()
    started_at: str = ""
    duration: float = 0.0
    root: str = ""
    selections: tuple[str, ...] = ()
    plan: str = ""
    # A digest of each input of `plan`, so that a merge can name the one that differs.
    selected_by: dict[str, str] = field(default_factory=dict)
    config: str = ""
    partitions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    devices: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()
    # The missing shards and lanes that `report --partial` accepted. Each has a hint too.
    accepted_gaps: tuple[str, ...] = ()
    rerun: str = ""
    # The command for a test that may have died of what an earlier one did.
    bisect: str = ""
    warnings: tuple[WarningGroup, ...] = ()
    coverage: str = ""
    # What plugins, `-r` and `--durations` have printed at the end of a lead's session.
    plugin_summary: str = ""
    coverage_gates: tuple[CoverageGate, ...] = ()
    warning_gates: tuple[WarningGate, ...] = ()
    junit_suite: str = "pytest"
    junit_prefix: str = ""
    junit_family: str = "xunit2"
    properties: tuple[tuple[str, str], ...] = ()
    # Some processes ended after their atexit handlers, so a later crash went unseen.
    skip_shutdown: bool = False
    # The commit that was checked out, if the root lies in a git checkout.
    commit: str = ""
    # The root, from the top of its git checkout.
    root_in_checkout: str | None = None
    # None if merged runs differ in them.
    options: Options | None = None
    comparison: Comparison | None = None

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(test.outcome for file in self.files for test in file.tests)

    @property
    def known_counts(self) -> Counter[Outcome]:
        return sum((file.known_counts for file in self.files), Counter[Outcome]())

    @property
    def known_failures(self) -> dict[str, list[CaseResult]]:
        """By reason, the most frequent first."""
        groups: dict[str, list[CaseResult]] = {}
        for test in (test for file in self.files for test in file.tests):
            if test.known and test.is_known_failure:
                groups.setdefault(test.known.reason, []).append(test)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))

    @property
    def allowed_exits(self) -> dict[str, list[FileResult]]:
        """The file of each process that `allow-at-exit` has excused, by what happened."""
        groups: dict[str, list[FileResult]] = {}
        for file in self.files:
            for attempt in file.attempts:
                if attempt.allowed_exit:
                    groups.setdefault(attempt.allowed_exit.message, []).append(file)
        return groups

    @property
    def unchanged(self) -> list[LeftOut]:
        return [left for left in self.left_out if left.step == UNCHANGED]

    @property
    def ran_nowhere(self) -> list[LeftOut]:
        """Each file that no lane has run, once, with the reason that says most."""
        ran = {file.path for file in self.files}
        preference = {SKIP_LIST: 0, UNCHANGED: 1, SHARD: 2}
        by_path: dict[str, LeftOut] = {}
        for left in sorted(
            self.left_out, key=lambda left: preference.get(left.step, len(preference))
        ):
            if left.path not in ran:
                by_path.setdefault(left.path, left)
        return list(by_path.values())


def partial_hint(gap: str) -> str:
    return f"partial: {gap}"

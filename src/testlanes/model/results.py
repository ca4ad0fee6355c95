"""Results of a test, a process, a file and a run, which are also saved as JSON.

The docstrings of these classes are the descriptions in `docs/results.schema.json`.
"""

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
    """The outcome of a test."""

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
    """The status of a file. The values are defined from worst to best."""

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
    """How often a test ran and failed under `--repeat`, with its failures on each device."""

    runs: int
    failures: int
    failures_by_device: dict[str, int] = field(default_factory=dict)
    # How often a test that `[[known]]` lists really passed.
    known_passes: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class Known:
    """The `[[known]]` entry that matched a test. `happened` is the outcome without the entry."""

    reason: str
    expect: Expect
    happened: Outcome

    @property
    def has_passed(self) -> bool:
        return self.happened in (Outcome.PASSED, Outcome.XPASSED, Outcome.FLAKY)


@dataclass(frozen=True, kw_only=True, slots=True)
class CaseResult:
    """The result of a test.

    `attempt` is an index into its file's `attempts`. `earlier` has its earlier, failed tries.
    """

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
    # Attributes of the JUnit `testcase`: from `record_xml_attribute`, and xunit1's file and line.
    junit_attributes: tuple[tuple[str, str], ...] = ()
    # The duration without fixtures, kept only under `junit_duration_report = call`.
    call_duration: float | None = None
    earlier: "tuple[CaseResult, ...]" = ()
    repeats: Repeats | None = None
    # The innermost function of the user's code in which the test or a child crashed or hung.
    function: str = ""
    # A child process has crashed, and `child-stacks` would show its native frames.
    lacks_child_stacks: bool = False
    # The failure matches `restart-on`.
    is_sticky: bool = False
    # The test passed on a retry, and failed again after the tests that came before it.
    passes_alone: bool = False
    # The test may have been blamed for a wider fixture's teardown, or was for a wider deadline.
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
        """Whether an earlier test may be the cause, as when device work is asynchronous."""
        return self.outcome is Outcome.CRASHED or (self.is_sticky and self.outcome.is_failure)

    def after_attempts(self, count: int) -> "CaseResult":
        """Returns the result for a list of attempts that has `count` others put in front."""
        attempt = None if self.attempt is None else self.attempt + count
        earlier = tuple(test.after_attempts(count) for test in self.earlier)
        return replace(self, attempt=attempt, earlier=earlier)


@dataclass(frozen=True, kw_only=True, slots=True)
class Fault:
    """What went wrong with a process outside any test."""

    status: Status
    message: str
    detail: str = ""
    function: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Artifact:
    """A file in a process's artifacts folder. With `was_too_large`, it has been deleted."""

    name: str
    size: int
    was_too_large: bool = False

    def __str__(self) -> str:
        size = size_text(self.size) if self.size >= 2**20 else f"{self.size:,} bytes"
        remark = ", deleted: over the limit" if self.was_too_large else ""
        return f"{self.name} ({size}{remark})"


@dataclass(frozen=True, kw_only=True, slots=True)
class Attempt:
    """A process that ran tests of a file, or the file's turn in a shared process.

    A turn has an exit code only if the process ended there. Times are in seconds: `started` counts
    from the run's start, and `startup` lasts until collection has ended.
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
    # What the memory budget sets aside: the peak without mapped files, plus the process's part of
    # any device allocations that come from the machine's own memory.
    memory_needed: int = 0
    leaked: tuple[str, ...] = ()
    fault: Fault | None = None
    # A hang, a crash or an `os._exit` after the last test, which `allow-at-exit` has excused.
    allowed_exit: Fault | None = None
    command: str = ""
    shell: ShellName = "sh"  # the shell that `command` is quoted for
    # The files that a shared process had served, if any of them may have caused its fault.
    served: tuple[str, ...] = ()
    # Bytes on a device: what the file's markers declared, the most that the vendor's tool saw the
    # process take, and what was still taken after its end. 0 is none, or not known.
    device_memory: int = 0
    peak_device_memory: int = 0
    device_memory_left: int = 0
    # The log of each rank, if a wrapper started several. `log` then has the wrapper's output.
    rank_logs: tuple[str, ...] = ()
    # The artifacts folder, if it was kept, and the files in it.
    artifacts: str = ""
    artifact_files: tuple[Artifact, ...] = ()

    def with_logs_in(self, folder: str) -> "Attempt":
        def moved(path: str) -> str:
            name = path.replace("\\", "/").rpartition("/")[2]
            return f"{folder}/{name}" if path else ""

        log, rank_logs = moved(self.log), tuple(map(moved, self.rank_logs))
        return replace(self, log=log, rank_logs=rank_logs, artifacts=moved(self.artifacts))


def _memory_needed_migrated_from_0_2(attempt: Attempt) -> int:
    return attempt.memory_needed or attempt.peak_memory  # version 0.2 saved only the peak


@dataclass(frozen=True, kw_only=True, slots=True)
class FilePart:
    """A shard's pieces of a file, out of `total`. `whole` is a digest of all the file's tests."""

    indexes: tuple[int, ...]
    total: int
    whole: str


def digest_of_tests(nodeids: Iterable[str]) -> str:
    return digest(sorted(nodeids))


@dataclass(frozen=True, kw_only=True, slots=True)
class FileResult:
    """The result of a file in one lane. `message` says why it was skipped or did not run."""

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
        return max(map(_memory_needed_migrated_from_0_2, self.attempts), default=0)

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
    """A file that pytest would collect, but that a `step` of the selection left out."""

    path: str
    lane: str | None
    step: str
    reason: str
    tests: int = 0  # how many the file had, if `--changed` left it out


# The values of `LeftOut.step` that several modules use.
SKIP_LIST, SHARD, PRE_SCAN, UNCHANGED = "skip list", "shard", "pre-scan", "unchanged"


@dataclass(frozen=True, kw_only=True)
class LaneResult:
    """A lane of the run. A run without lanes has one entry, whose `name` is null."""

    name: str | None
    allow_empty: bool = False
    fail_on_flaky: bool = False
    narrowed: bool = False
    # A digest of the flags that narrowed the lane. All lanes of a partition must have the same.
    narrowed_by: str = ""
    # The user narrowed several default lanes, so this one may be empty if another is not.
    is_optional: bool = False
    expect_tests: Expectation | None = None
    emptied_by: str = ""
    is_all_skip_listed: bool = False


@dataclass(frozen=True, kw_only=True)
class Shard:
    """Shard number `index` of `total`, counted from 1. All shards together hold `files` files."""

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
    # A problem with a kind concerns the whole run, so a merge works it out afresh.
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
    """A file's count of statements and branches, and those missed: line `7`, or branch `7>9`."""

    size: int
    missed: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class CoverageGate:
    """A shard's coverage, from which `run-tests report` judges `fail_under` over all shards."""

    fail_under: float
    precision: int
    files: dict[str, FileCoverage]


@dataclass(frozen=True, kw_only=True)
class WarningGate:
    """The warnings that count towards pytest's `max_warnings`.

    `elsewhere` has those from outside any test. Every process repeats them, so each counts once.
    """

    limit: int
    in_tests: int
    elsewhere: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The run's options, without those that choose files and lanes or name reports."""

    words: tuple[str, ...]
    pytest_args: tuple[str, ...]
    shell: ShellName


@dataclass(frozen=True, kw_only=True, slots=True)
class Change:
    """A test that differs from the baseline, or a file if `nodeid` is empty.

    The two times are set only for a test that got slower.
    """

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
    # A `bisect` command, for a test that may have died of what an earlier one did.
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
    commit: str = ""  # empty outside a git checkout
    root_in_checkout: str | None = None  # the root's path from the top of its git checkout
    options: Options | None = None  # None if merged runs had different options
    comparison: Comparison | None = None

    @property
    def counts(self) -> Counter[Outcome]:
        return Counter(test.outcome for file in self.files for test in file.tests)

    @property
    def known_counts(self) -> Counter[Outcome]:
        return sum((file.known_counts for file in self.files), Counter[Outcome]())

    @property
    def known_failures(self) -> dict[str, list[CaseResult]]:
        """The known failures by reason, the most frequent reason first."""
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
        """Each file that no lane has run, once, with its most informative reason."""
        ran = {file.path for file in self.files}
        preference = {SKIP_LIST: 0, UNCHANGED: 1, SHARD: 2}
        by_path: dict[str, LeftOut] = {}
        for left in sorted(self.left_out, key=lambda it: preference.get(it.step, len(preference))):
            if left.path not in ran:
                by_path.setdefault(left.path, left)
        return list(by_path.values())


def partial_hint(gap: str) -> str:
    return f"partial: {gap}"

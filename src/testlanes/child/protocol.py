"""What the runner and its children say to each other."""

import functools
import json
import os
import pickle
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Literal, NamedTuple

from testlanes.system import forks

# A run's scratch folder is in the temp folder, and holds a private folder for each process.
SCRATCH_PREFIX = "run-tests-"
# A run's `tmp_path`s are in another folder, which outlasts the run.
TMP_PATHS_PREFIX = "pytest-run-"
# The file in the scratch folder that names the `tmp_path`s' folder, and the lock in that one.
TMP_PATHS_POINTER, TMP_PATHS_LOCK = "tmp-paths", ".lock"
# Files in a process's private folder.
REQUEST, JOURNAL, STACKS, STOP, TMP = "request", "journal", "stacks", "stop", "tmp"
CAPTURES = ("stdout", "stderr")
# The stacks that the runner has read from the process at a crash.
READ_STACKS = "read-stacks"
# The messages to a shared process or a lead, and a bell that each side rings for the other.
ASSIGNMENT, CHILDS_BELL, RUNNERS_BELL = "assignment", "childs-bell", "runners-bell"
# A rank's own folder, the file with its pid and the ranks' number, and its messages to the others.
RANK_PREFIX, IDENTITY, RANK_MESSAGES = "rank-", "identity", "words"
# A rank's stacks at a SIGTERM, and a file that is removed when the rank exits normally.
TERMINATED, UNFINISHED = "terminated", "unfinished"
COVERAGE_SUFFIX = ".coverage"
# A process's part of pytest's `log_file`, and the name of the file that it belongs in.
LOG_FILE_SUFFIX, LOG_TARGET_SUFFIX = ".log-file", ".log-target"
# Copies of the files that hooks have replaced.
COPY_PREFIX = "copy."
# A unit's reports and a process's `workeroutput`, which a lead reads.
REPORTS_SUFFIX, OUTPUT_SUFFIX = ".reports", ".output"
# The inputs that a process has used, which `--changed` records.
INPUTS_SUFFIX = ".inputs"
WORKER_VARIABLE = "PYTEST_XDIST_WORKER"

# The exit codes of a child that cannot go on writing its journal.
JOURNAL_CLOSED, JOURNAL_UNWRITABLE = 213, 214

# A log or a test's captured output keeps this many bytes of its head, and as many of its tail.
KEPT_BYTES = 2**20
# A traceback or an output in the results keeps this many characters.
KEPT_CHARACTERS = 32_000
# Tells apart the tests of a file that share a node id: `nodeid`, `nodeid\0 2`, ...
REPEAT_SEPARATOR = "\0"
EVERY_CONFTEST = "*"
# Topics of the steps `NOTED` and `OBSERVED`, each with the fact that it carries.
STICKY = "sticky"  # a test's failure has left the device unusable, or matches `restart-on`
LOADED = "loaded"  # the modules and libraries that a process has loaded
MARKER_IN_USE = "marker in use"  # the `-m` expression by which pytest has selected
JUNIT_SET_BY_A_HOOK = "junit set by a hook"  # the JUnit options, if a hook has changed them
OPTIONS_REFUSED = "options refused"  # pytest's parser has refused the command line
PARAMETERS_FOUND = "parameters found"  # the names in `isolate-by` that the file's tests have
# A listing gives up on hooks that fail for more files than this.
MAX_FILES_FAILING_A_HOOK = 20
RoleKind = Literal["lead", "standalone", "worker"]
Expect = Literal["fail", "flaky", "skip"]
Failure = Literal["failed", "error", "crashed", "timeout"]
BY_PRODUCTS = frozenset({"__pycache__", ".pytest_cache", ".run-tests", ".hypothesis"})
# Bound now, because a test may patch them.
_mkdir, _scandir = os.mkdir, os.scandir


class Step(str, Enum):
    """A journal line is `[step, fields]`. `execute.facts.journal` has a method for each step."""

    COLLECTING = "collecting"
    OPENED = "opened"
    REACHED = "reached"
    COLLECT_FAILED = "collect_failed"
    COLLECT_SKIPPED = "collect_skipped"
    NOT_FOUND = "not_found"
    COLLECTED = "collected"
    STARTED = "started"
    LIMIT = "limit"
    PRINTED = "printed"
    REPORTED = "reported"
    TIMED_OUT = "timed_out"
    SHARED_SETUP = "shared_setup"
    SHARED_TEARDOWN = "shared_teardown"
    SHARED_TEARDOWN_ENDED = "shared_teardown_ended"
    JUNIT_ATTRIBUTE = "junit_attribute"
    ABORTED = "aborted"
    FINISHED = "finished"
    STOP_ASKED = "stop_asked"
    AWAITS_RANKS = "awaits_ranks"
    STOPPED_EARLY = "stopped_early"
    CUT = "cut"
    TEARDOWN_FAILED = "teardown_failed"
    UNIT_ENDED = "unit_ended"
    WARNED = "warned"
    OBSERVED = "observed"
    NOTED = "noted"
    SUITE_PROPERTY = "suite_property"
    COSTS = "costs"
    CONFTEST = "conftest"
    ANSWERED = "answered"
    SESSION_JUDGED = "session_judged"
    SESSION_STATUS = "session_status"
    BUG = "bug"
    ENDED = "ended"


@dataclass(frozen=True, kw_only=True)
class Part:
    """A shard's pieces, of the `total` into which a file is divided by its tests' `durations`."""

    indexes: tuple[int, ...]
    total: int
    durations: dict[str, float] = field(default_factory=dict)


class KnownTest(NamedTuple):
    """A single pattern of a `[[known]]` entry."""

    pattern: str
    expect: Expect
    reason: str
    # The kinds of failure that it excuses.
    outcomes: Sequence[Failure]
    match: str = ""
    when: str = ""


@functools.cache
def holds_here(when: str) -> bool:
    """Evaluates a PEP 508 marker. An empty one holds, and one that cannot be evaluated does not."""
    if not when:
        return True
    from packaging.markers import Marker

    try:
        return Marker(when).evaluate()
    except (ValueError, KeyError):
        return False


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """A unit, as its process needs to know it: which tests of which file."""

    target: str
    # Tells this unit's claims from those of the process's other units.
    label: str = ""
    only: Sequence[str] | None = None
    first_only: bool = False
    # Parameter names. The process runs only the tests that agree in the values of these.
    isolate_by: Sequence[str] = ()
    # pytest need not make items of the file's other functions.
    may_prune: bool = False
    last_failed: Sequence[str] = ()
    # The tests that `--lf` remembers, and the marker and keyword of the lane itself.
    red_before: Sequence[str] = ()
    lane_selection: tuple[str, str] = ("", "")
    part: Part | None = None
    may_split: bool = False
    # In a shared process: stop where pytest's order goes on to another file.
    in_pytests_order: bool = False
    timeout: float | None = None
    startup_limit: float = 0
    maxfail: int = 0
    devices_per_process: int = 1
    # The lease: devices, and bytes on each. If the tests need another, the process runs none.
    granted: tuple[int, int] | None = None
    # The `xdist_group`s that the unit holds. If the tests have another, the process runs none.
    groups_granted: Sequence[str] | None = None
    # The file for the unit's reports, if a lead is to get them.
    reports: str = ""


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a pytest process is for. A feature may add a kind."""

    @property
    def only_inspects(self) -> bool:
        """Whether the process only inspects the suite, so that plugins must write no report."""
        return True

    @property
    def is_long_lived(self) -> bool:
        """Whether the process stays alive, and is handed message after message."""
        return False


@dataclass(frozen=True, kw_only=True)
class TestTask(Task):
    """Collect the targets, and run the assignment: without one, each that the mailbox brings."""

    __test__ = False

    targets: Sequence[str]
    assignment: Assignment | None
    marker: str = ""
    keyword: str = ""
    implicit_imports: Sequence[str] = ()
    other_conftests: Sequence[str] = ()
    # The listing had no conftests, so it could not tell their options' values from paths.
    has_unchecked_arguments: bool = False
    # The last file in pytest's order is among the targets.
    ends_the_suite: bool = False
    # Run nothing, and say which of these (marker, keyword) pairs take each test.
    collect_only: Sequence[tuple[str, str]] | None = None
    default_timeout: float = 0
    timeout_method: str | None = None
    # The runner shows the log as it grows. With `no_capture`, that has all that the tests print.
    stream: bool = False
    no_capture: bool = False
    # How many times `-v` was given.
    verbosity: int = 0
    keep_passing_output: bool = False
    basetemp: str = ""
    random_seed: int | None = None
    # The process's device mask, and the run's, which was spread over the pool to give it.
    mask: str = ""
    run_mask: str = ""
    # The bytes that each device of the pool holds, the largest first. 0 is not known.
    capacities: Sequence[int] | None = None
    # Patterns of sticky errors, besides those in `running/sticky.py`.
    restart_on: Sequence[str] = ()
    # The `[[known]]` patterns that may match the tests; and whether to run only tests that match.
    known: Sequence[KnownTest] = ()
    only_known: bool = False
    # A lock to hold while the session finishes, if other processes may run parts of the same file.
    finish_lock: str = ""
    # When the run's first test process started, by the clock that files' times follow.
    tests_began_at: float = 0

    @property
    def only_inspects(self) -> bool:
        return self.collect_only is not None

    @property
    def is_long_lived(self) -> bool:
        return self.assignment is None


@dataclass(frozen=True, kw_only=True)
class ListTask(Task):
    skipped_conftests: Sequence[str] = ()
    # The files that have ended an earlier listing while a plugin's hook looked at them.
    skipped_files: Sequence[str] = ()
    # Import no conftest: the run is to have one process, and only that one imports them.
    skips_conftests: bool = False
    # Do what pytest does once a run, such as clearing the cache.
    prepare_run: bool = False
    options_only: bool = False
    # Replaces the suite's own `-m`, to see what the suite's hooks make of this expression.
    marker: str | None = None
    # The runner can start a lead, for a listing that waits or for the next.
    may_want_lead: bool = False
    # The lane's `env`.
    variables: Sequence[tuple[str, str]] = ()
    # The config's `plugin-roles`, with each conftest's path made absolute.
    chosen_roles: Sequence[tuple[str, RoleKind]] = ()
    no_worker_id: bool = False
    # Run every conftest in the lead too, as `--lead always` asks.
    repeats_every_conftest: bool = False
    # The plugins that have failed an earlier listing, which was a worker to them.
    failed_as_workers: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class ParseTask(Task):
    """Say which of the last `typed` arguments are paths, and not the value of an option."""

    typed: int


@dataclass(frozen=True, kw_only=True)
class CoverageTask(Task):
    data_files: Sequence[str]
    path_aliases: dict[str, str]
    run_failed: bool
    is_shard: bool


@dataclass(frozen=True, kw_only=True)
class Role:
    """How one plugin or conftest is run, as the listing has decided.

    A `lead` plugin runs as under xdist. To a `standalone` one, each process is a plain pytest
    session. A `worker` one has nothing to do for the run as a whole.
    """

    # An installed plugin's package, another's module, or a conftest's path from the rootdir.
    name: str
    kind: RoleKind
    reason: str
    # The plugin is a part of the suite, and no installed package.
    is_own: bool = False
    # The plugin is not written for xdist, but runs once more in the lead, on all tests' reports.
    is_repeated: bool = False
    # Tests and the listing count on what the plugin does as the lead starts.
    sets_up: bool = False

    @property
    def calls_for_a_lead(self) -> bool:
        return self.kind == "lead" or self.is_repeated


@dataclass(frozen=True)
class Node:
    """Who a process is to plugins, in the terms of xdist's workers."""

    id: str = "gw0"
    count: int = 1
    run_id: str = ""
    is_worker: bool = True
    # The process keeps its reports for a lead.
    is_led: bool = False
    # The run needs only one process, and has no lead. The process reports its plugins' summaries.
    is_alone: bool = False
    # A lead has started, and has given the process this pickled `workerinput` and these variables.
    is_configured: bool = False
    input: bytes = b""
    env: dict[str, str] = field(default_factory=dict)
    unset: Sequence[str] = ()
    # The options that plugins have set in the lead.
    options: dict[str, object] = field(default_factory=dict)
    is_remote: bool = False
    # Tests and conftests see a worker. If not, only installed plugins that work in a lead do.
    suite_sees_worker: bool = True
    roles: Sequence[Role] = ()

    def first_input(self) -> dict[str, object]:
        return {
            "workerid": self.id,
            "workercount": self.count,
            "testrunuid": self.run_id,
            "mainargv": ["pytest"],
        }

    def variables(self) -> dict[str, str]:
        return {
            WORKER_VARIABLE: self.id,
            "PYTEST_XDIST_WORKER_COUNT": str(self.count),
            "PYTEST_XDIST_TESTRUNUID": self.run_id,
        }


@dataclass(frozen=True)
class Rank:
    """A process that a wrapper has started, perhaps among several."""

    number: int
    # The number of ranks, or 1 if the wrapper does not say.
    size: int
    # The folder that holds each rank's own folder.
    home: str


class TrapOrder(NamedTuple):
    """Asks that a crash hold the process for the runner, at this pid and socket address."""

    runner: int
    address: str
    holds_children: bool


@dataclass(frozen=True, kw_only=True)
class Request:
    """The work of one pytest process."""

    task: Task
    folder: str
    log: str
    # pytest starts with `opening_args`, which a template's children share. They become `args`,
    # with this process's paths and placeholder values, before any conftest is loaded.
    opening_args: Sequence[str]
    args: Sequence[str]
    path_count: int
    argv: Sequence[str]
    skip_shutdown: bool
    env: dict[str, str]
    # The path, less a suffix, of each file that the process writes for the runner to merge.
    part: str
    node: Node | None = None
    wrapper: Sequence[str] = ()
    # The process has the runner's terminal, for a debugger.
    on_terminal: bool = False
    # A retry may clear the failed tests, so their exit code must not hide how the process exits.
    may_retry: bool = False
    # None if nobody would read the process's stacks at a crash.
    trap: TrapOrder | None = None

    @property
    def runs_tests(self) -> bool:
        return isinstance(self.task, TestTask)

    def save(self) -> None:
        Path(self.folder, REQUEST).write_bytes(pickle.dumps(self))

    @classmethod
    def load(cls, folder: str) -> "Request":
        request: Request = pickle.loads(Path(folder, REQUEST).read_bytes())
        return request


@dataclass(frozen=True, kw_only=True)
class Inheritance:
    """What a template's plugins, or its preloads, did when they were imported."""

    # Why a fork is unsafe. Each text ends the sentence "a plugin or a preloaded module ...".
    hazards: Sequence[str] = ()
    variables_used: Sequence[str] = ()
    # An import has iterated over the whole environment, as a copy does.
    walked_variables: bool = False
    has_native_code: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    error: str = ""

    def followed_by(self, later: "Inheritance") -> "Inheritance":
        return Inheritance(
            hazards=[*self.hazards, *later.hazards],
            variables_used=[*self.variables_used, *later.variables_used],
            walked_variables=self.walked_variables or later.walked_variables,
            has_native_code=self.has_native_code or later.has_native_code,
            environment=later.environment,
            error=self.error or later.error,
        )


class Channel:
    """JSON lines over a socket, with open descriptors beside them."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._buffer = b""
        self._descriptors: list[int] = []

    def has_mail(self, within: float) -> bool:
        return bool(forks.readable([self.socket.fileno()], within))

    def send(self, descriptors: Sequence[int] = (), /, **message: object) -> None:
        forks.send_with_descriptors(self.socket, json.dumps(message).encode() + b"\n", descriptors)

    def receive(self) -> list[dict[str, Any]]:
        """Returns the messages that one read completes. Raises `EOFError` once the peer is gone."""
        try:
            data, descriptors = forks.receive_with_descriptors(self.socket)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        self._descriptors += descriptors
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def take_descriptors(self) -> list[int]:
        taken, self._descriptors = self._descriptors, []
        return taken

    def close(self) -> None:
        self.socket.close()


def claim(folder: str, label: str, position: int) -> bool:
    """Claims a unit's tests from `position` on. Of a process and its runner, only one succeeds."""
    try:
        _mkdir(os.path.join(folder, f"claim-{label}-{position}"))
    except FileExistsError:
        return False
    return True


def names_in_folder(folder: str) -> list[str]:
    """Returns the sorted names, less `BY_PRODUCTS`. The name of a folder ends in a slash."""
    with _scandir(folder) as entries:
        kept = [entry for entry in entries if entry.name not in BY_PRODUCTS]
        return sorted(f"{entry.name}/" if entry.is_dir() else entry.name for entry in kept)


def log_of_rank(log: str, number: int) -> str:
    return f"{log.removesuffix('.log')}.rank{number}.log"


def as_text(value: object) -> str:
    """Returns `str(value)`, or the name of the type if a test's `__str__` fails."""
    try:
        # `str.__str__` turns an instance of a subclass into a plain string.
        return str.__str__(value if isinstance(value, str) else str(value))
    except Exception:
        return f"<{type(value).__name__}>"


def plain(value: object, depth: int = 20) -> object:
    """Returns the value in built-in types, so that unpickling imports none of the suite's code."""
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if depth and isinstance(value, dict):
        return {plain(key, depth - 1): plain(part, depth - 1) for key, part in value.items()}
    for kind in (list, tuple, set, frozenset):
        if depth and isinstance(value, kind):
            return kind(plain(part, depth - 1) for part in value)
    for number in (int, float):
        if isinstance(value, number):
            return number(value)
    return as_text(value)


def clip(text: str, limit: int = KEPT_CHARACTERS) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters cut]\n{text[-limit // 2 :]}"


def head_and_tail(path: str, kept: int = KEPT_BYTES) -> bytes:
    with open(path, "rb") as file:
        cut = os.fstat(file.fileno()).st_size - 2 * kept
        if cut <= 0:
            return file.read(2 * kept)
        head = file.read(kept)
        file.seek(cut, os.SEEK_CUR)
        return b"%b\n[%b bytes cut]\n%b" % (head, f"{cut:,}".encode(), file.read(kept))

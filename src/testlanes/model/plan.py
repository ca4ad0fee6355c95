"""What pytest would collect, and what a run makes of it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from testlanes.child.protocol import KnownTest, Role
from testlanes.model.results import FilePart, LaneResult, LeftOut, Reason, Shard
from testlanes.model.settings import Settings
from testlanes.system import paths

Values = tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class LeadRequirements:
    """The plugins and flags of a suite that need a lead, and what they need of it."""

    plugins: tuple[str, ...] = ()
    # pytest's own flags that need a lead, such as `-r`.
    flags: tuple[str, ...] = ()
    # A plugin asks whether a process is an xdist worker, so each must be one, even with -j 1.
    needs_workers: bool = False
    # A plugin gathers the run's results, and only a lead has them all if a process dies.
    gathers: bool = False
    # The plugins that set something up in xdist's controller, which the tests rely on.
    sets_up: tuple[str, ...] = ()
    # A plugin may set something in the lead for the workers, so those wait for its start.
    is_awaited: bool = False
    conftests: tuple[str, ...] = ()
    # A plugin of the suite's own that may fail the run by what all its tests did together.
    judge: str = ""
    # A conftest that takes a port, a lock or a device before any session starts.
    holds: str = ""
    # The options and variables that the `sets_up` plugins use; then the options of reports.
    setup_values: Values = ()
    report_values: Values = ()
    # Each plugin that writes a report, with the paths that it is given.
    outputs: Values = ()

    @property
    def is_wanted(self) -> bool:
        return bool(self.plugins or self.flags)

    @property
    def starts_late(self) -> bool:
        return bool(self.holds) and not self.sets_up

    def describe(self) -> str:
        return ", ".join((*self.plugins, *self.flags)) or "every plugin"


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """A use of a plugin that is refused. With no `way_out`, it works in a single process."""

    problem: str
    way_out: str = ""
    # If set, the refusal holds only where a test file or a conftest matches this pattern.
    used_by: str = ""


@dataclass(frozen=True, kw_only=True)
class OneProcessPlugins:
    """The suite's use of plugins that work properly only if one process has all the tests."""

    refusals: tuple[Refusal, ...] = ()
    benchmark_saving: str = ""
    testmon_records: bool = False
    has_dependency: bool = False
    has_order: bool = False


@dataclass(frozen=True, kw_only=True)
class SuiteOptions:
    """What the suite's own pytest config and arguments ask for."""

    rootdir: str = ""
    marker: str = ""
    keyword: str = ""
    maxfail: int = 0
    timeout: float | None = None
    testpaths: tuple[str, ...] = ()
    declared_markers: tuple[str, ...] = ()
    junit_path: str = ""
    junit_prefix: str = ""
    junit_suite: str = "pytest"
    junit_family: str = "xunit2"
    junit_logs_passes: bool = False
    log_file: str = ""
    basetemp: str = ""
    cache_dir: str = ""
    coverage: bool = False
    has_coverage_gate: bool = False
    # A key that is equal for suites whose coverage is reported and judged in the same way.
    coverage_options: str = ""
    xdist: bool = False
    random_seed: int | None = None
    hide_warnings: bool = False
    # From `--last-failed-no-failures none`.
    runs_none_without_failures: bool = False
    # A warning for the user, if this pytest is newer than those that run-tests was tested with.
    untested_pytest: str = ""
    # An option such as `-s` or `--setup-show` is set, whose output the user wants to watch.
    shows_output: bool = False
    max_warnings: int | None = None
    strict_markers: bool = False
    unsupported: tuple[str, ...] = ()
    sys_path: tuple[str, ...] = ()
    # The value of each option that may change which tests there are, by its flag.
    selectors: tuple[tuple[str, str], ...] = ()
    ini_file: str = ""
    # What conftests and plugins put in the environment. None is a variable that they remove.
    variables_set: tuple[tuple[str, str | None], ...] = ()
    tmp_runs_kept: int = 3
    tmp_keeps_only_failed: bool = False
    lead: LeadRequirements = LeadRequirements()
    one_process_plugins: OneProcessPlugins = OneProcessPlugins()
    # The listing left the conftests to the run's only process, so these options lack theirs.
    lacks_conftests: bool = False
    # The arguments that pytest takes for paths or modules.
    positionals: tuple[str, ...] = ()
    roles: tuple[Role, ...] = ()
    # The keys of `plugin-roles` that name no plugin of the suite.
    unmatched_role_keys: tuple[str, ...] = ()
    # Patterns for files that each name a server which is to outlive its process.
    server_pid_files: tuple[str, ...] = ()


# "module": only pytest's own Python collector. "doctest": its doctests too. "other": anything else.
FileKind = Literal["module", "doctest", "other"]


@dataclass(frozen=True, kw_only=True)
class MarkerInUse:
    """The `-m` expression that pytest selects by, after the hooks of conftests and plugins."""

    expression: str = ""
    # A hook has set the expression, or looks as if it would set a different one.
    may_be_set: bool = False
    # A hook that seems to set the expression from the tests, so that it cannot be foreseen.
    may_change_in: str = ""
    # The source files of the plugins that mention `markexpr`.
    files: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Listing:
    """The files that pytest would collect, by absolute path, in its order."""

    files: dict[str, FileKind]
    options: SuiteOptions
    markers: tuple[str, ...] = ()
    conftests: tuple[str, ...] = ()
    initial_conftests: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    unreadable: dict[str, str] = field(default_factory=dict)
    # The flags that pytest accepts; and given ones that only a skipped conftest may add.
    flags: tuple[str, ...] = ()
    dropped_options: tuple[str, ...] = ()
    # Conftests that could not be loaded, and why. Their folders were listed by file name.
    broken: dict[str, str] = field(default_factory=dict)
    # A hook ended the listing on purpose, as one does that runs the tests its own way.
    was_exited: bool = False
    # What the hooks make of the listing's own `-m`; and of any expression, in any lane.
    own_marker: MarkerInUse = MarkerInUse()
    marker_in_use: Callable[[str, str | None], MarkerInUse] = field(
        default=lambda marker, lane: MarkerInUse(expression=marker), compare=False
    )


@dataclass(frozen=True, kw_only=True)
class Piece:
    """A shard's pieces of a divided file, out of `total`, and its tests' known durations."""

    indexes: tuple[int, ...]
    total: int
    durations: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Try:
    """A go through a file, or through these `tests` of it, in as many processes as it takes.

    An exit check runs tests that have their results, to show how a process of theirs ends.
    """

    number: int = 0
    purpose: Literal["first", "file retry", "test retry", "exit check"] = "first"
    tests: tuple[str, ...] | None = None
    # In an exit check: the tests that have crashed after others, and have since passed alone.
    victims: tuple[str, ...] = ()

    @property
    def is_retry(self) -> bool:
        return self.purpose in ("file retry", "test retry")


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """What a file's ledger wants run next: all that is selected, or `only` these."""

    number: int = 1
    reason: Reason = "first"
    only: tuple[str, ...] | None = None
    # Under `--isolate test`: run only the first test, with those inseparable from it.
    first_only: bool = False
    # The process need not collect the file's other tests.
    may_prune: bool = False
    of_try: Try = Try()
    # How much of the file-timeout earlier units have used.
    spent: float = 0
    # The seconds of `retry-delay` that must pass before the request starts.
    delay: float = 0

    @property
    def is_for_exit_check(self) -> bool:
        return self.of_try.purpose == "exit check"


@dataclass(frozen=True, kw_only=True)
class Job:
    """A file of one lane. `path` is relative to the root; `target` and `arguments` to the cwd."""

    id: int
    path: str
    target: str
    settings: Settings
    lane: str | None = None
    arguments: tuple[str, ...] = ()
    marker: str = ""
    keyword: str = ""
    # The marker expression by which the pre-scan left other files out, if it did.
    scanned_for: str | None = None
    suite: SuiteOptions = SuiteOptions()
    # The lane's marker and keyword, before any flag has narrowed them.
    lane_selection: tuple[str, str] = ("", "")
    # The file is the last of its lane in pytest's order.
    ends_the_suite: bool = False
    # The file's tests that are still red from earlier runs; and the ones that `--lf` runs.
    red_before: tuple[str, ...] = ()
    last_failed: tuple[str, ...] = ()
    # The markers in this file that an override's `marker` asks for.
    override_markers: tuple[str, ...] = ()
    implicit_imports: tuple[str, ...] = ()
    # Conftests of other folders, whose hooks may mark this file's tests.
    other_conftests: tuple[str, ...] = ()
    # What `--preload auto` tries, after the modules that are named.
    auto_preload: tuple[str, ...] = ()
    piece: Piece | None = None
    expected_duration: float | None = None
    expected_memory: int = 0  # the peak in bytes, or 0 if not known
    # The file goes first, since it failed last time or has a node id to check.
    is_urgent: bool = False
    # The `[[known]]` patterns that may match the file's tests; and whether to run only those.
    known: tuple[KnownTest, ...] = ()
    only_known: bool = False
    round: int = 0  # under `--repeat`, counted from 0
    # Under `--changed`: why the file runs, and the digests of what it runs with.
    changed_because: str = ""
    cache_key: dict[str, str] = field(default_factory=dict)
    no_capture: bool = False  # from `-s`
    verbosity: int = 0
    # Collect without running, and say which of these (marker, keyword) pairs take each test.
    collect_only: tuple[tuple[str, str], ...] | None = None

    @property
    def stream(self) -> bool:
        """Whether its process's output is shown as it comes."""
        return self.no_capture or self.suite.shows_output

    @property
    def node_ids(self) -> list[str]:
        """The arguments that name tests of this file."""
        return [argument for argument in self.arguments if argument.startswith(f"{self.target}::")]

    @property
    def part(self) -> FilePart | None:
        """This shard's part, if shards divide the file. Collection fills in `whole`."""
        piece = self.piece
        return FilePart(indexes=piece.indexes, total=piece.total, whole="") if piece else None

    def file_id(self, root: str) -> str:
        """Returns the file's own node id."""
        return paths.relative(os.path.join(root, self.path), self.suite.rootdir)


@dataclass(frozen=True, kw_only=True)
class Plan:
    root: str
    settings: Settings
    jobs: tuple[Job, ...]
    found: int
    lanes: tuple[LaneResult, ...]
    left_out: tuple[LeftOut, ...] = ()
    selections: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    groups: dict[str, int] = field(default_factory=dict)
    partitions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    shard: Shard | None = None
    other_shards: tuple[Job, ...] = ()
    digest: str = ""
    selected_by: dict[str, str] = field(default_factory=dict)
    config_digest: str = ""
    # Warnings about settings that do not do what they seem to.
    cautions: tuple[str, ...] = ()
    # Lanes and overrides may each give pytest other options.
    suites: tuple[SuiteOptions, ...] = (SuiteOptions(),)


@dataclass(frozen=True, kw_only=True)
class Worker:
    """A place that runs files. A local run has one, with no name."""

    name: str = ""
    host: str = ""
    slots: int
    devices: tuple[str, ...] = ()
    memory: dict[str, int] = field(default_factory=dict)  # bytes by device, where known
    memory_budget: int = 0  # in bytes, for all test processes together; 0 is no limit


@dataclass(frozen=True)
class Demand:
    """How many devices a process needs, and the bytes on each, or 0 if it declares none."""

    devices: int = 0
    memory: int = 0


@dataclass(frozen=True, kw_only=True)
class Placement:
    reservation: int
    worker: str = ""
    slot: int = 0
    devices: tuple[str, ...] = ()
    memory: int = 0  # the bytes that the process has declared, and gets, on each device

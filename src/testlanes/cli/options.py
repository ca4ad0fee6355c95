"""The options, in the groups that `--help` shows."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from testlanes import variables
from testlanes.model.invocation import MAX_SHARDS

Decorated = TypeVar("Decorated", bound=Callable[..., object])
Option = Callable[[Any], Any]


class GroupedOption(click.Option):
    def __init__(self, *args: Any, group: str, is_setting: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group
        self.is_setting = is_setting


def _option(
    group: str, flags: str, metavar: str, help: str, *, is_setting: bool = False, **extra: Any
) -> Option:
    if re.fullmatch(r"[a-z]+(\|[a-z]+)+", metavar):
        extra["type"] = click.Choice(metavar.split("|"))
    if metavar == "FILE":
        extra["type"] = click.Path()
    if metavar:
        extra["metavar"] = metavar
    elif "count" not in extra:
        extra["is_flag"] = True
    return click.option(
        *flags.split(), cls=GroupedOption, group=group, is_setting=is_setting, help=help, **extra
    )


def _setting(group: str, flags: str, metavar: str, help: str, **extra: Any) -> Option:
    """A flag that is also a config key. Its value stays text: `config` parses both alike."""
    if names := variables.BY_KEY.get(flags.split()[-1].lstrip("-")):
        help += f" [env: {', '.join(names)}]"
    return _option(group, flags, metavar, help, is_setting=True, **extra)


def _shard(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise click.BadParameter(f"write I/N, as in 1/3, with 1 <= I <= N <= {MAX_SHARDS}")
    return int(match[1]), int(match[2])


def with_options(*options: Option | Sequence[Option]) -> Callable[[Decorated], Decorated]:
    def decorate(function: Decorated) -> Decorated:
        flat = [
            it for group in options for it in (group if isinstance(group, Sequence) else [group])
        ]
        for option in reversed(flat):
            function = option(function)
        return function

    return decorate


_SELECT, _RUN, _LIMITS, _FAILURES = "Selection", "Running", "Limits", "Failures"
_DEVICES, _OUTPUT, GENERAL = "Devices and machines", "Output", "General"

LANE = _option(
    _SELECT,
    "--lane lanes",
    "NAME",
    f"A lane, or a partition for all its lanes. Repeatable. [env: {variables.LANE}]",
    multiple=True,
)
SELECTION = [
    _setting(
        _SELECT,
        "-m --marker",
        "EXPR",
        "Tests that match, as for pytest's -m. Other files are never imported.",
    ),
    _setting(_SELECT, "-k", "EXPR", "Tests whose names match, as for pytest's -k."),
    _setting(
        _SELECT,
        "--filter",
        "TEXT",
        "Keep paths that contain any. Repeatable, or with commas.",
        multiple=True,
    ),
    _setting(_SELECT, "--exclude", "TEXT", "Drop paths that contain any.", multiple=True),
    _setting(_SELECT, "--include-files", "NAME", "Keep these base names or paths.", multiple=True),
    _setting(_SELECT, "--no-prescan", "", "Start every file, and let pytest select."),
    _setting(_SELECT, "--no-skip-list", "", "Run the files that the skip list holds too."),
    _setting(_SELECT, "--changed", "", "Leave out files that were green with the same inputs."),
    _setting(_SELECT, "--allow-empty", "", "Exit 0 if nothing is selected."),
    _option(
        _SELECT,
        "--known",
        "apply|ignore|only",
        "The config's known failures. only runs just those, the skipped ones too.",
    ),
    LANE,
    _option(_SELECT, "--shard", "I/N", "The I-th of N balanced parts, from 1.", callback=_shard),
    _setting(_SELECT, "--durations-from", "FILE", "Saved results to balance shards with."),
    _option(_SELECT, "--lf --last-failed last_failed", "", "What failed or did not run last time."),
]
JOBS = _setting(
    _RUN, "-j --jobs", "N|auto", "Files at once. Default: 1, or what the device pool holds."
)
START = _setting(
    _RUN, "--start", "auto|fork|spawn", "How a process starts. auto forks where that is safe."
)
STARTUP_TIMEOUT = _setting(
    _LIMITS,
    "--startup-timeout",
    "T",
    "For imports and collection. Default: 600s, or --timeout if longer.",
)
RUNNING = [
    JOBS,
    START,
    _setting(
        _RUN,
        "--preload",
        "MODULE",
        "Import once, before forking; auto finds them. Repeatable.",
        multiple=True,
    ),
    _setting(
        _RUN,
        "--isolate",
        "file|test|slot",
        "A process for each file (the default), each test, or each slot.",
    ),
    _setting(_RUN, "--split", "", "Idle slots take over tests of a long file."),
    _setting(
        _RUN, "--lead", "auto|always|never", "A session that sees the whole run, for plugins."
    ),
    _setting(_RUN, "--no-worker-id", "", "Tell no test or conftest that it is in xdist's worker."),
    _setting(
        _RUN, "--skip-shutdown", "", "Exit after atexit handlers. A later crash or hang is unseen."
    ),
    _setting(_RUN, "--wrapper", "COMMAND", "In front of each test process, as valgrind or mpirun."),
    _setting(_RUN, "--pass-argv", "", "Put pytest's arguments in the tests' sys.argv."),
    _setting(
        _LIMITS,
        "--timeout",
        "T",
        "For each test: 90, 90s, 30m, 1h, or 0 for none. Default: the suite's own, else 600s.",
    ),
    _setting(_LIMITS, "--timeout-method", "signal|thread", "How pytest-timeout ends a test."),
    STARTUP_TIMEOUT,
    _setting(
        _LIMITS, "--exit-timeout", "T", "From the last test's end to the process's. Default: 600s."
    ),
    _setting(_LIMITS, "--file-timeout", "T", "For a whole file."),
    _setting(_LIMITS, "--run-timeout", "T", "For the whole run."),
    _setting(
        _LIMITS,
        "--grace",
        "T",
        "Before the watchdog acts on a test, and from TERM to KILL. Default: 5s.",
    ),
    _setting(_LIMITS, "--memory-limit", "SIZE", "For a file's whole process tree, as 512M or 8G."),
    _setting(
        _LIMITS,
        "--memory-budget",
        "SIZE",
        "For all test processes together; 0 is none. Default: what the cgroup and machine leave.",
    ),
    _setting(_FAILURES, "--repeat", "N", "Run the selection N times, in fresh processes."),
    _setting(_FAILURES, "--retries", "N", "Run what failed again, in a fresh process."),
    _setting(
        _FAILURES,
        "--retry-on",
        "KIND",
        "Retry only these: startup, crash, timeout, sticky, failure. Repeatable.",
        multiple=True,
    ),
    _setting(
        _FAILURES,
        "--retry-match",
        "REGEX",
        "Retry a failure whose text or output matches. Repeatable.",
        multiple=True,
    ),
    _setting(_FAILURES, "--retry-delay", "T", "The pause before a retry. Other files run in it."),
    _setting(
        _FAILURES,
        "--restart-on",
        "REGEX",
        "After a failure that matches, a fresh process runs the rest. Repeatable.",
        multiple=True,
    ),
    _setting(
        _FAILURES,
        "--child-stacks",
        "",
        "Hold a test's crashed children until their native stacks are read. They die later.",
    ),
    _setting(_FAILURES, "--fail-on-flaky", "", "Exit 1 if a test passed only on a retry."),
    _option(_FAILURES, "-x --exitfirst", "", "Stop at the first failure."),
    _setting(_FAILURES, "--maxfail", "N", "Stop after N failed tests in the whole run."),
    _setting(_DEVICES, "--devices", "0,2|4-7|auto", "The pool to lease from."),
    _setting(
        _DEVICES, "--devices-per-process", "N", "Default: 1. A device_count(n) marker changes it."
    ),
    _setting(_DEVICES, "--processes-per-device", "N", "Let processes share a device. Default: 1."),
    _setting(
        _DEVICES,
        "--device-memory",
        "SIZE",
        "What each device holds. Default: as its vendor's tool says.",
    ),
]
DEVICE_MASK = _setting(
    _DEVICES,
    "--device-mask",
    "MASK",
    "Active devices, as in 110 or 00X: cpu, cuda:0, cuda:1 and on.",
)
CLUSTER = [
    _setting(_DEVICES, "--cluster", "ADDRESS", "Run on the workers of this Dask scheduler."),
    _setting(_DEVICES, "--cluster-source", "auto|shared|snapshot", "How workers get the suite."),
    _setting(_DEVICES, "--cluster-timeout", "T", "For a scheduler, or any worker. Default: 60s."),
]
COLOR = _setting(_OUTPUT, "--color", "auto|always|never", "auto obeys NO_COLOR and FORCE_COLOR.")
REPORTS = [
    _setting(_OUTPUT, "--junit-xml", "FILE", "Write a JUnit report."),
    _setting(_OUTPUT, "--json", "FILE", "Write the results, for `report` and --durations-from."),
    _setting(_OUTPUT, "--html", "FILE", "Write a self-contained page."),
    _option(
        _OUTPUT,
        "-v --verbose",
        "",
        "List every file; twice, every test. pytest gets it too.",
        count=True,
    ),
    _option(_OUTPUT, "-q --quiet", "", "Show only failures and totals.", count=True),
    COLOR,
]
STREAM = _option(_OUTPUT, "-s stream", "", "Stream the tests' output.")
PDB = _option(
    _FAILURES, "--pdb", "", "Debug: one process at a time, on the terminal, with no deadlines."
)
COLLECT_ONLY = _option(
    _SELECT, "--co --collect-only collect_only", "", "Show the selected node ids, and run none."
)
RESUME = _setting(_RUN, "--resume", "", "Finish the last run, if it was cut short.")
KEEP_RUNS = _setting(_OUTPUT, "--keep-runs", "N", "How many runs keep their logs. Default: 30.")
TESTS = _option(_OUTPUT, "--tests", "", "Show the selected node ids, by really collecting.")
FORMAT = _option(_OUTPUT, "--format output_format", "text|json", "Default: text.", default="text")
WHY = _option(_OUTPUT, "--why", "", "Also say what would not run, and why.")
COLLECT = _option(
    _RUN, "--collect", "", "Also collect every file for real, each in its own process."
)
CHANGED_SINCE = _option(
    _SELECT,
    "--changed-since",
    "REF",
    "Only lanes whose watch patterns match a file changed since this git ref.",
)
PARTIAL = _option(_SELECT, "--partial", "", "Accept that shards or lanes are missing.")
AS_KNOWN = _option(_OUTPUT, "--as-known", "", "Print only the failures, as [[known]] entries.")
BASELINE = _option(
    _OUTPUT,
    "--baseline",
    "RESULTS",
    "Mark what is new, fixed or slower since these results, a file or a folder.",
)
CONFIG = _option(
    GENERAL,
    "--config",
    "FILE",
    "Default: the nearest run-tests.toml or pyproject.toml that has our settings.",
)

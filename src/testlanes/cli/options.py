"""The options, in the groups that `--help` shows. The help is for people who know only pytest."""

import re
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(frozen=True)
class _Group:
    """Makes the options of one section of the help."""

    title: str

    def option(
        self, usage: str, help: str, name: str = "", is_setting: bool = False, **extra: Any
    ) -> Option:
        """Returns the option for a `usage` such as "-j --jobs N". `name` renames its parameter."""
        names = usage.split()
        metavar = "" if names[-1].startswith("-") else names.pop()
        if re.fullmatch(r"[a-z]+(\|[a-z]+)+", metavar):
            extra["type"] = click.Choice(metavar.split("|"))
        if metavar == "FILE":
            extra["type"] = click.Path()
        if metavar:
            extra["metavar"] = metavar
        elif "count" not in extra:
            extra["is_flag"] = True
        if is_setting and (in_env := variables.BY_KEY.get(names[-1].lstrip("-"))):
            help += f" [env: {', '.join(in_env)}]"
        if name:
            names.append(name)
        extra.update(group=self.title, is_setting=is_setting, help=help)
        return click.option(*names, cls=GroupedOption, **extra)

    def setting(self, usage: str, help: str) -> Option:
        """Returns an option that is also a config key. `config` parses the values of both."""
        return self.option(usage, help, is_setting=True)

    def repeatable(self, usage: str, help: str) -> Option:
        """Returns a setting that takes a list."""
        help += " Repeatable." if usage.endswith("REGEX") else " Repeatable, or with commas."
        return self.option(usage, help, is_setting=True, multiple=True)


def _shard(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise click.BadParameter(f"write I/N, as in 1/3, with 1 <= I <= N <= {MAX_SHARDS}")
    return int(match[1]), int(match[2])


def with_options(*options: Option) -> Callable[[Decorated], Decorated]:
    def decorate(function: Decorated) -> Decorated:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


_SELECT, _RUN, _LIMITS = _Group("Selection"), _Group("Running"), _Group("Limits")
_FAILURES, _DEVICES = _Group("Failures"), _Group("Devices and machines")
_OUTPUT, GENERAL = _Group("Output"), _Group("General")

LANE = _SELECT.option(
    "--lane NAME",
    "A lane (a named selection of tests in the config), or a partition (a named list of lanes). "
    f"Repeatable. [env: {variables.LANE}]",
    name="lanes",
    multiple=True,
)
SELECTION = [
    _SELECT.setting(
        "-m --marker EXPR",
        "Select tests by marker, as in pytest. Files that cannot match are not imported.",
    ),
    _SELECT.setting("-k EXPR", "Select tests by name, as in pytest."),
    _SELECT.repeatable("--filter TEXT", "Run only the files whose path contains TEXT."),
    _SELECT.repeatable("--exclude TEXT", "Leave out the files whose path contains TEXT."),
    _SELECT.repeatable("--include-files NAME", "Run only the files with this base name or path."),
    _SELECT.setting("--no-prescan", "With -m, also import the files whose source shows no match."),
    _SELECT.setting("--no-skip-list", "Also run the files in the config's `skip` table."),
    _SELECT.setting("--changed", "Leave out files that passed last time with the same inputs."),
    _SELECT.setting("--allow-empty", "Exit with 0, not 5, if no test is selected."),
    _SELECT.option(
        "--known apply|ignore|only",
        "Apply the config's list of known failures (the default), ignore it, or run only the tests "
        "on it, even those that it skips.",
    ),
    LANE,
    _SELECT.option("--shard I/N", "Run part I of N balanced parts, as in 1/3.", callback=_shard),
    _SELECT.setting("--durations-from FILE", "Balance --shard by an earlier run's --json results."),
    _SELECT.option(
        "--lf --last-failed", "Run only what failed or did not run last time.", name="last_failed"
    ),
]
JOBS = _RUN.setting(
    "-j --jobs N|auto",
    "Run N test processes at once; auto is one per CPU. Default: 1, or all that fit on --devices.",
)
START = _RUN.setting(
    "--start auto|fork|spawn",
    "Fork each test process from one that has imported pytest, or spawn a new Python. Default: "
    "auto, which forks where that is safe.",
)
STARTUP_TIMEOUT = _LIMITS.setting(
    "--startup-timeout T",
    "Time limit for imports and collection. Default: 600s, or the limit for a test if longer.",
)
RUNNING = [
    JOBS,
    START,
    _RUN.repeatable(
        "--preload MODULE",
        "Import a slow module once, before test processes are forked. auto picks the modules.",
    ),
    _RUN.setting(
        "--isolate file|test|slot",
        "Start a process for each file (the default) or each test. With slot, each of the --jobs "
        "processes runs file after file, as an xdist worker does.",
    ),
    _RUN.setting(
        "--split",
        "When fewer than --jobs processes are busy, move a long file's last tests to a new one.",
    ),
    _RUN.setting(
        "--lead auto|always|never",
        "Start one extra pytest process that receives every result, so that a plugin such as "
        "pytest-html writes one report. Default: auto, if a plugin needs it.",
    ),
    _RUN.setting("--no-worker-id", "Do not let tests and conftests see an xdist worker id."),
    _RUN.setting(
        "--skip-shutdown",
        "End each test process after its atexit handlers. A later crash or hang goes unseen.",
    ),
    _RUN.setting("--wrapper COMMAND", "Run each test process under COMMAND, such as valgrind."),
    _RUN.setting("--pass-argv", "Put pytest's arguments in the tests' sys.argv."),
    _LIMITS.setting(
        "--timeout T",
        "Time limit for each test. T is 90, 90s, 30m, 1h, or 0 for none. Default: the suite's "
        "setting for pytest-timeout, else 600s.",
    ),
    _LIMITS.setting("--timeout-method signal|thread", "How pytest-timeout ends a test."),
    STARTUP_TIMEOUT,
    _LIMITS.setting(
        "--exit-timeout T", "Time limit for a process to exit after its last test. Default: 600s."
    ),
    _LIMITS.setting("--file-timeout T", "Time limit for a whole file."),
    _LIMITS.setting("--run-timeout T", "Time limit for the whole run."),
    _LIMITS.setting(
        "--grace T",
        "How long to wait from a test's timeout to SIGTERM, and then to SIGKILL. Default: 5s.",
    ),
    _LIMITS.setting(
        "--memory-limit SIZE", "Memory limit for each test process with its children, as in 8G."
    ),
    _LIMITS.setting(
        "--memory-budget SIZE",
        "Memory limit for all test processes together, or 0 for none. Default: what is free.",
    ),
    _FAILURES.setting("--repeat N", "Run the selected tests N times, in fresh processes."),
    _FAILURES.setting("--retries N", "Rerun a failed test up to N times, in fresh processes."),
    _FAILURES.repeatable(
        "--retry-on KIND",
        "Retry only these kinds: startup, crash, timeout, sticky (see --restart-on), failure.",
    ),
    _FAILURES.repeatable(
        "--retry-match REGEX",
        "Retry only the failures whose text or output matches, and the kinds in --retry-on.",
    ),
    _FAILURES.setting("--retry-delay T", "Wait before each retry. Other files run meanwhile."),
    _FAILURES.repeatable(
        "--restart-on REGEX",
        "After a failure that matches, run the rest of the file in a fresh process. This is always "
        "done for sticky GPU errors, which would fail every later test.",
    ),
    _FAILURES.setting(
        "--child-stacks",
        "Show native stacks for a test's child processes that crash. They then die a little later.",
    ),
    _FAILURES.setting("--fail-on-flaky", "Exit with 1 if a test passed only on a retry."),
    _FAILURES.option("-x --exitfirst", "Stop at the first failure."),
    _FAILURES.setting("--maxfail N", "Stop after N failed tests in the whole run."),
    _DEVICES.setting(
        "--devices 0,2|4-7|auto",
        "The GPUs or other devices to hand out, so that each test process gets its own.",
    ),
    _DEVICES.setting(
        "--devices-per-process N",
        "How many devices a process gets, unless a test has a device_count(n) marker. Default: 1.",
    ),
    _DEVICES.setting("--processes-per-device N", "Let N processes share a device. Default: 1."),
    _DEVICES.setting(
        "--device-memory SIZE",
        "Each device's size, for the device_memory marker. Default: ask the vendor's tool.",
    ),
    _DEVICES.setting(
        "--device-mask MASK",
        "The devices that tests may use: a 0 or 1 for each of cpu, cuda:0, cuda:1 and so on, and "
        "a final X for all later ones, as in 110 or 00X.",
    ),
]
CLUSTER = [
    _DEVICES.setting("--cluster ADDRESS", "Run on the workers of this Dask scheduler."),
    _DEVICES.setting(
        "--cluster-source auto|shared|snapshot",
        "Whether Dask workers find the suite at the same path, or are sent a copy. Default: auto.",
    ),
    _DEVICES.setting(
        "--cluster-timeout T", "How long to wait for the scheduler or a worker. Default: 60s."
    ),
]
COLOR = _OUTPUT.setting("--color auto|always|never", "auto obeys NO_COLOR and FORCE_COLOR.")
REPORTS = [
    _OUTPUT.setting("--junit-xml FILE", "Write a JUnit report."),
    _OUTPUT.setting("--json FILE", "Save the results, for `run-tests report` or --durations-from."),
    _OUTPUT.setting("--html FILE", "Write a report as one self-contained web page."),
    _OUTPUT.option(
        "-v --verbose",
        "List every file; with -vv, every test. A run passes it to pytest too.",
        count=True,
    ),
    _OUTPUT.option("-q --quiet", "Show only failures and totals.", count=True),
    COLOR,
]
STREAM = _OUTPUT.option("-s", "Show the tests' output as it is printed.", name="stream")
PDB = _FAILURES.option("--pdb", "As in pytest. Runs one process at a time, with no time limits.")
COLLECT_ONLY = _SELECT.option(
    "--co --collect-only", "Show the selected tests' node ids, and run none.", name="collect_only"
)
RESUME = _RUN.setting("--resume", "Finish the last run, if it was interrupted or killed.")
KEEP_RUNS = _OUTPUT.setting("--keep-runs N", "Keep the logs of the last N runs. Default: 30.")
TESTS = _OUTPUT.option("--tests", "Show the selected tests' node ids. This imports the files.")
FORMAT = _OUTPUT.option("--format text|json", "Default: text.", "output_format", default="text")
WHY = _OUTPUT.option("--why", "Also show the files that would not run, and why.")
COLLECT = _RUN.option("--collect", "Also import each file, and check the tests that it really has.")
CHANGED_SINCE = _SELECT.option(
    "--changed-since REF",
    "Leave out a lane if no file that changed since this git ref matches its `watch` patterns.",
)
PARTIAL = _SELECT.option("--partial", "Merge even if a --shard or a --lane has no results.")
AS_KNOWN = _OUTPUT.option("--as-known", "Print the failures as [[known]] entries for the config.")
BASELINE = _OUTPUT.option(
    "--baseline RESULTS", "Mark what is new, fixed or slower since these results (file or folder)."
)
CONFIG = GENERAL.option(
    "--config FILE",
    "Default: the nearest run-tests.toml, or pyproject.toml with a [tool.run-tests] table.",
)

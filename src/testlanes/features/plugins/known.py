"""The plugins that run-tests knows, by their packages. Each has a row in docs/reference/plugins.md.

`in_pytest/roles.py` gives any other its role. Options go by their `dest`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from testlanes.child.protocol import RoleKind


@dataclass(frozen=True)
class Refused:
    """A use of a plugin that is refused. With no `way_out`, it works in one process."""

    # Refused if any of these options is set, or always if there are none.
    when: tuple[str, ...]
    problem: str
    # May name options in braces.
    way_out: str = ""
    unless: tuple[str, ...] = ()
    # The first option of `when` counts parts. With one part, or one file, nothing is divided.
    is_count: bool = False
    # If given, refused only where the code of a test or a conftest matches this pattern.
    used_by: str = ""


@dataclass(frozen=True)
class Clears:
    """A folder that the plugin empties in each session, and that a run empties once instead."""

    # The option that names the folder.
    folder: str
    # The option that asks for the emptying, or else the session fixture that does it.
    switch: str = ""
    fixture: str = ""


@dataclass(frozen=True)
class KnownPlugin:
    kind: RoleKind
    reason: str
    # The plugin is idle unless one of these options, or ini keys, is set.
    when: tuple[str, ...] = ()
    # An option that names a folder, and its default. Such a folder beside a test file counts too.
    when_folder: tuple[str, str] | None = None
    # The plugin needs `pytest_configure_node`, or `pytest_testnodedown`, to be called in a lead.
    takes_input: bool = False
    gives_output: bool = False
    # The plugin looks for `workerinput`, so test processes must have that with one job too.
    asks: bool = True
    # The plugin sets a variable in the lead, which the workers read.
    is_awaited: bool = False
    # A module, and a name that it has in those versions which can merge what workers have found.
    merges_with: tuple[str, str] | None = None
    # The prefix of the hooks by which a conftest adds to the plugin's report.
    hook_prefix: str = ""
    refused: tuple[Refused, ...] = ()
    clears: Clears | None = None
    # The options of a process that runs no test, and of a worker that has a lead.
    outside_tests: Mapping[str, object] = field(default_factory=dict)
    when_led: Mapping[str, object] = field(default_factory=dict)
    # In pytest's cache: files that each name a server which is to outlive its process.
    server_pid_files: str = ""


_REPORTS = "it writes one report"
_NO_SESSION = "it has nothing to do for the run as a whole"
_OWN_PROCESS = "it works in each process, and would turn itself off in a worker"
_DIVIDES = "would divide each file, not the suite"
_NO_TESTMON = "Run it under plain pytest, and here pass: -- --no-testmon"

KNOWN = {
    "_hypothesis_pytestplugin": KnownPlugin(
        "lead", "it prints statistics", when=("hypothesis_show_statistics",), asks=False
    ),
    "allure_pytest": KnownPlugin(
        "worker", _NO_SESSION, clears=Clears("allure_report_dir", switch="clean_alluredir")
    ),
    "ctrf": KnownPlugin("lead", _REPORTS, when=("ctrf",)),
    "inline_snapshot": KnownPlugin("standalone", _OWN_PROCESS),
    "pyfakefs": KnownPlugin("worker", _NO_SESSION),
    "pytest_base_url": KnownPlugin("standalone", "in a worker it would not read `base_url`"),
    "pytest_bdd": KnownPlugin(
        "standalone",
        "in a worker, version 9 leaves its steps out of the reports",
        refused=(
            Refused(("cucumber_json_path",), "pytest-bdd's --cucumber-json would hold one file"),
        ),
    ),
    # Workaround: in_pytest/workarounds/benchmark.py
    "pytest_benchmark": KnownPlugin("standalone", _OWN_PROCESS),
    "pytest_check": KnownPlugin("standalone", "in a worker it leaves out a failure's message"),
    "pytest_codspeed": KnownPlugin("standalone", "each process writes results of its own"),
    # Workaround: child/recording/coverage.py
    "pytest_cov": KnownPlugin(
        "standalone", "run-tests combines its data, over crashes and shards too"
    ),
    "pytest_csv": KnownPlugin("lead", _REPORTS, when=("csv_path",)),
    "pytest_custom_exit_code": KnownPlugin("standalone", "no exit code can turn a run green"),
    # Workaround: in_pytest/workarounds/dependency.py
    "pytest_dependency": KnownPlugin("worker", "it has no hook for a session's end"),
    "pytest_github_actions_annotate_failures": KnownPlugin(
        "standalone", "run-tests writes the annotations itself"
    ),
    "pytest_harvest": KnownPlugin(
        "standalone",
        "a worker's results would replace those of the slot's last process",
        refused=(
            Refused(
                (),
                "pytest-harvest's results of the session would hold only one file's tests",
                used_by=r"session_results_(df|dct)|get_session_synthesis_dct|fixture_store",
            ),
        ),
    ),
    "pytest_html": KnownPlugin("lead", _REPORTS, when=("htmlpath",), hook_prefix="pytest_html_"),
    "pytest_instafail": KnownPlugin("standalone", "run-tests prints each failure at once itself"),
    "pytest_jsonreport": KnownPlugin(
        "lead", _REPORTS, when=("json_report",), hook_prefix="pytest_json_"
    ),
    "pytest_md_report": KnownPlugin("lead", _REPORTS, when=("md_report",), asks=False),
    "pytest_memray": KnownPlugin("lead", "it prints one report", when=("memray",), is_awaited=True),
    "pytest_messenger": KnownPlugin(
        "lead", "it sends one message", when=("slack_hook", "ding_secret")
    ),
    "pytest_metadata": KnownPlugin("worker", "it joins a lead that a report calls for"),
    "pytest_mpl": KnownPlugin(
        "standalone",
        "a worker's results would replace those of the slot's last process",
        refused=(
            Refused(
                ("mpl_generate_hash_library", "mpl_generate_summary", "mpl-generate-summary"),
                "pytest-mpl's hash library or summary would hold only one file's images",
            ),
        ),
    ),
    "pytest_mypy": KnownPlugin(
        "standalone", "the first worker would check its files, and answer for all"
    ),
    "pytest_playwright": KnownPlugin(
        "worker", _NO_SESSION, clears=Clears("output", fixture="delete_output_dir")
    ),
    "pytest_profiling": KnownPlugin(
        "standalone",
        "it has only its own process's profiles",
        refused=(
            Refused(("profile", "profile_svg"), "pytest-profiling would combine only one file"),
        ),
    ),
    "pytest_randomly": KnownPlugin("standalone", "the listing draws its seed for the run"),
    "pytest_reportlog": KnownPlugin("lead", _REPORTS, when=("report_log",)),
    "pytest_rerunfailures": KnownPlugin(
        "standalone", "a worker would call a controller on loopback, which a cluster's cannot"
    ),
    "pytest_split": KnownPlugin(
        "lead",
        "it stores every test's duration",
        when=("store_durations",),
        asks=False,
        refused=(
            Refused(
                ("splits",),
                f"pytest-split's --splits {_DIVIDES}",
                "Use --shard I/{splits} in place of --splits and --group.",
                is_count=True,
            ),
        ),
        # Each process would read the file while another writes it.
        when_led={"store_durations": False},
    ),
    "pytest_sugar": KnownPlugin("standalone", "run-tests shows the progress itself"),
    "pytest_test_groups": KnownPlugin(
        "worker",
        _NO_SESSION,
        refused=(
            Refused(
                ("test-group-count",),
                f"pytest-test-groups {_DIVIDES}",
                "Use --shard I/{test-group-count} in place of its options.",
                is_count=True,
            ),
        ),
    ),
    "pytest_timeout": KnownPlugin("worker", _NO_SESSION),
    "random_order": KnownPlugin(
        "lead", "it draws one seed", when=("random_order_enabled",), takes_input=True
    ),
    # Workaround: in_pytest/workarounds/syrupy.py
    "syrupy": KnownPlugin(
        "lead",
        "it judges unused snapshots once",
        when=("update_snapshots",),
        when_folder=("snapshot_dirname", "__snapshots__"),
        gives_output=True,
        merges_with=("syrupy.utils", "decompress_json"),
    ),
    "testmon": KnownPlugin(
        "standalone",
        "a worker would leave its database to a controller that has collected every test",
        refused=(
            Refused(
                ("testmon", "testmon_nocollect", "tmnet", "testmon_forceselect"),
                "pytest-testmon needs one session that collects the whole suite",
                _NO_TESTMON,
                unless=("no-testmon", "testmon_noselect"),
            ),
        ),
        # testmon would hide the files that it finds unchanged, and take that for an empty run.
        outside_tests={"no-testmon": True},
    ),
    "xdist": KnownPlugin("worker", "run-tests stands in for it"),
    "xprocess": KnownPlugin("worker", _NO_SESSION, server_pid_files="d/.xprocess/*/xprocess.PID"),
}

"""The settings in force for a run, a lane or a file."""

import re
from dataclasses import dataclass, field
from typing import Literal

from testlanes.mask import Mask

DEFAULT_TIMEOUT = 600.0
AUTO_PRELOAD = "auto"
DEFAULT_CHANGED_IGNORE = (
    *("*.md", "*.rst", "docs/", "doc/", "README*", "LICENSE*", "CHANGELOG*"),
    *(".git*", ".pre-commit-config.yaml", ".editorconfig", ".idea/", ".vscode/"),
)

RetryKind = Literal["startup", "crash", "timeout", "sticky", "failure"]
UncleanExit = Literal["hang", "crash", "os-exit"]


@dataclass(frozen=True)
class RetryRule:
    """Which failures may be retried. With neither kinds nor patterns, all may."""

    kinds: tuple[RetryKind, ...] = ()
    patterns: tuple[str, ...] = ()

    def allows(self, kind: RetryKind, text: str) -> bool:
        if not (self.kinds or self.patterns):
            return True
        return kind in self.kinds or any(re.search(pattern, text) for pattern in self.patterns)


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """How many tests a lane should take."""

    min: int = 0
    max: int | None = None

    def holds(self, count: int) -> bool:
        return self.min <= count and (self.max is None or count <= self.max)

    def __str__(self) -> str:
        if self.max is None:
            return f"at least {self.min}"
        return str(self.min) if self.min == self.max else f"{self.min} to {self.max}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A field for each config key. Times are seconds, 0 is no limit, and paths are absolute."""

    paths: tuple[str, ...] = ()
    exclude_paths: tuple[str, ...] = ()
    marker: str = ""
    k: str = ""
    filter: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    include_files: tuple[str, ...] = ()
    no_prescan: bool = False
    no_skip_list: bool = False
    changed: bool = False
    resume: bool = False
    resume_ignore_env: tuple[str, ...] = ()
    inputs: tuple[str, ...] | None = None  # None: not declared
    changed_ignore: tuple[str, ...] = DEFAULT_CHANGED_IGNORE
    allow_empty: bool = False
    expect_tests: Expectation | None = None
    watch: tuple[str, ...] = ()
    durations_from: str = ""

    jobs: int | None = None
    start: Literal["auto", "fork", "spawn"] = "auto"
    preload: tuple[str, ...] = ()
    isolate: Literal["file", "test", "slot"] = "file"
    isolate_by: tuple[str, ...] = ()
    split: bool = False
    lead: Literal["auto", "always", "never"] = "auto"
    plugin_roles: dict[str, Literal["lead", "standalone"]] = field(default_factory=dict)
    no_worker_id: bool = False
    keep_alive: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    pytest_args: tuple[str, ...] = ()
    wrapper: tuple[str, ...] = ()
    group: str = ""
    exclusive: bool = False
    trust_exit_code: bool = False
    skip_shutdown: bool = False
    allow_at_exit: tuple[UncleanExit, ...] = ()
    pass_argv: bool = False

    timeout: float | None = None
    timeout_method: Literal["signal", "thread"] | None = None
    startup_timeout: float | None = None
    exit_timeout: float = DEFAULT_TIMEOUT
    file_timeout: float = 0
    run_timeout: float = 0
    grace: float = 5
    memory_limit: int = 0
    memory_budget: int | None = None  # None: what the cgroup and the machine leave
    on_hang: tuple[str, ...] = ()
    on_crash: tuple[str, ...] = ()
    child_stacks: bool = False
    restart_on: tuple[str, ...] = ()
    command_timeout: float = 60

    repeat: int = 1
    retries: int = 0
    retry_on: tuple[RetryKind, ...] = ()
    retry_match: tuple[str, ...] = ()
    retry_delay: float = 0
    fail_on_flaky: bool = False
    maxfail: int = 0
    max_restarts: int = 100

    devices: tuple[str, ...] = ()
    devices_per_process: int = 1
    processes_per_device: int = 1
    device_mask: str = ""
    device_memory: int = 0
    device_env: tuple[str, ...] | None = None  # None: the vendor's own variable
    device_check: tuple[str, ...] = ()
    device_reset: tuple[str, ...] = ()
    device_free_timeout: float = 30

    cluster: str = ""
    cluster_source: Literal["auto", "shared", "snapshot"] = "auto"
    cluster_timeout: float = 60

    junit_xml: str = ""
    json: str = ""
    html: str = ""
    color: Literal["auto", "always", "never"] = "auto"
    keep_runs: int = 30

    pdb: bool = False  # from `--pdb`, which has no config key

    @property
    def has_shard_mask(self) -> bool:
        return bool(self.device_mask) and Mask(self.device_mask).is_shard

    @property
    def retry_rule(self) -> RetryRule:
        return RetryRule(self.retry_on, self.retry_match)

    @property
    def retries_tests(self) -> bool:
        """Whether a test's failure may be retried, and so is not final when it happens."""
        return self.retries > 0 and self.retry_rule != RetryRule(kinds=("startup",))

    @property
    def keeps_failures_out_of_exit_code(self) -> bool:
        """Whether a process exits with 0 after failed tests, so that a worse code still shows."""
        return self.retries_tests and not self.trust_exit_code

    def startup_limit(self, suite_timeout: float | None = None) -> float:
        if self.startup_timeout is not None:
            return self.startup_timeout
        timeout = suite_timeout if self.timeout is None else self.timeout
        return max(DEFAULT_TIMEOUT, timeout or 0)

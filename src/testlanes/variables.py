"""The environment variables that the runner reads, or sets for tests."""

import os
import re

MASKS = ("RUN_TESTS_DEVICE_MASK", "ISAACLAB_TEST_DEVICES")
LANE = "RUN_TESTS_LANE"
DEVICES = "RUN_TESTS_DEVICES"
LOCK_FOLDER = "RUN_TESTS_LOCK_DIR"
# The private folder of a test process. Every test process has this variable.
PROCESS = "RUN_TESTS_PROCESS"
# A folder for a test process's own files, which is kept with its log unless the file is green.
ARTIFACTS = "RUN_TESTS_ARTIFACTS"
# The devices and mask that an outer run set, as NAME=value. An inner run ignores those values.
SET_BY_OUTER_RUN = "RUN_TESTS_GIVEN"
# Set under `--changed`, so that a process records its inputs from the interpreter's start.
RECORDING = "RUN_TESTS_RECORDS_INPUTS"
# What an outer run has leased for this process: devices, bytes on each, and a folder for locks.
LEASE = "RUN_TESTS_LEASE"

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
ASCEND, CUDA_ORDER = "ASCEND_RT_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
OF_VENDORS = (CUDA, HIP, ROCR, ASCEND, CUDA_ORDER)

# The variables that can set each config key. The first that is set wins.
BY_KEY: dict[str, tuple[str, ...]] = {
    "marker": ("CI_MARKER",),
    "filter": ("TEST_FILTER_PATTERN",),
    "exclude": ("TEST_EXCLUDE_PATTERN",),
    "include-files": ("TEST_INCLUDE_FILES",),
    "jobs": ("RUN_TESTS_JOBS",),
    "devices": (DEVICES,),
    "device-mask": MASKS,
}
# Every variable that steers a run.
OWN = frozenset({LANE, *(name for names in BY_KEY.values() for name in names)})

_READ_AT_START = (
    r"(LD_|DYLD_|PYTHON|PYTEST_(?!XDIST_)|MALLOC_|LC_|COVERAGE_PROCESS_|COV_CORE_).*"
    rf"|GLIBC_TUNABLES|LANG|TZ|[A-Z]+SAN_OPTIONS|{RECORDING}"
)


def is_read_at_start(name: str) -> bool:
    """Returns whether the loader, libc, Python or pytest reads the variable before plugins load."""
    return bool(re.fullmatch(_READ_AT_START, name))


def inherited() -> dict[str, str]:
    """Returns our environment, without what would steer a `run-tests` that a test starts."""
    ours = {*OWN, RECORDING}
    return {name: value for name, value in os.environ.items() if name not in ours}

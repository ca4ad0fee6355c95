"""The environment variables that the runner reads, or sets for tests."""

from testlanes.mask import MASK_VARIABLES

LANE = "RUN_TESTS_LANE"
DEVICES = "RUN_TESTS_DEVICES"
LOCK_FOLDER = "RUN_TESTS_LOCK_DIR"
# Set in every test process, to its private folder.
PROCESS = "RUN_TESTS_PROCESS"
# The devices and mask that an outer run gave this process, which an inner run must not lease.
GIVEN = "RUN_TESTS_GIVEN"

BY_KEY: dict[str, tuple[str, ...]] = {
    "marker": ("CI_MARKER",),
    "filter": ("TEST_FILTER_PATTERN",),
    "exclude": ("TEST_EXCLUDE_PATTERN",),
    "include-files": ("TEST_INCLUDE_FILES",),
    "jobs": ("RUN_TESTS_JOBS",),
    "devices": (DEVICES,),
    "device-mask": MASK_VARIABLES,
}
OWN = frozenset({LANE, *(name for names in BY_KEY.values() for name in names)})

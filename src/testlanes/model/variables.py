"""The environment variables that the runner reads, or sets for tests."""

from testlanes.mask import MASK_VARIABLES

LANE = "RUN_TESTS_LANE"
DEVICES = "RUN_TESTS_DEVICES"
LOCK_FOLDER = "RUN_TESTS_LOCK_DIR"
# Set in every test process, to its private folder.
PROCESS = "RUN_TESTS_PROCESS"
# The devices and mask that an outer run gave this process, which an inner run must not lease.
GIVEN = "RUN_TESTS_GIVEN"
# The devices that a run above this one holds for it, its bytes on each, and a folder for locks.
LEASE = "RUN_TESTS_LEASE"

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
ASCEND, CUDA_ORDER = "ASCEND_RT_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
OF_VENDORS = (CUDA, HIP, ROCR, ASCEND, CUDA_ORDER)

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

"""What the suite's plugins and conftests need of a run: their roles, and what is refused."""

# The topics under which test processes journal what they observe.
BENCHMARKED, DEPENDENCY_MISSED, REPLACED = "benchmarked", "dependency missed", "replaced"
HOOK_FAILED = "hook failed"

"""A session that sees the whole run, as xdist's controller does, and its workers."""

# The topics of a run's only process: whether a conftest has a hook for its end, and what was
# printed there.
SUMS_UP, SUMMED_UP = "sums up", "summed up"

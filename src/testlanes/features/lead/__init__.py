"""A session that sees the whole run, as xdist's controller does, and its workers."""

# The topic under which a process without a lead journals what its plugins print at its end.
PLUGIN_SUMMARY = "summed up"

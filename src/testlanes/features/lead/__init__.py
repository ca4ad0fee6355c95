"""The lead: an extra pytest process that gets every result, as xdist's controller does."""

# The topic under which a process without a lead journals what its plugins print at its end.
PLUGIN_SUMMARY = "summed up"

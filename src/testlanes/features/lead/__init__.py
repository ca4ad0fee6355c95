"""A session that sees the whole run, as xdist's controller does, and its workers."""

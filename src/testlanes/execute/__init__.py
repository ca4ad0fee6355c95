"""Runs one unit in one slot: starts its process, watches it, ends it and judges it."""

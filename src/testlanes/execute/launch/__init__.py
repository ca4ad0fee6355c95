"""Starts a process with its arguments and environment, and follows its descendants."""

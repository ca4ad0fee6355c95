"""Observes the tests and their process, for the runner."""

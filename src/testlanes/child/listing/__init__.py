"""Answers the runner's questions about a suite, and runs no test."""

"""Runs the selected tests: those of one file, or file after file."""

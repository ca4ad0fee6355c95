"""Gives each plugin its role, and runs it accordingly in every process."""

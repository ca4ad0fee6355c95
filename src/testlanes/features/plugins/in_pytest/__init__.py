"""Gives each plugin its role, and holds it to that in every process."""

"""Holds a running process to its deadlines and its memory, and ends it."""

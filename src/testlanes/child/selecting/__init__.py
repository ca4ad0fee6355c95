"""Narrows a session to the tests that its process is to run."""

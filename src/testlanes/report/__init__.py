"""Rendering: the terminal, JUnit, HTML and GitHub."""

"""Reads what a process has written, and judges that together with how it ended."""

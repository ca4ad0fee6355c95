"""What starts next, and on which devices. Decisions only: no I/O."""

"""The template that test processes are forked from, its keepers, and when a fork is safe."""

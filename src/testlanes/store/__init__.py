"""What outlives a run: its folder, the history, saved results, and their merging."""

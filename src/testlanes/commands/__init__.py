"""The commands, each a short list of stages, and the entry of the processes that they start."""

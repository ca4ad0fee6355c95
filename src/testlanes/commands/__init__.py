"""One file for each command: a short list of stages."""

"""`--changed`: leaves out the files that were green with the same inputs."""

"""The native and Python stacks of a process that crashes, and of all of a test's that hang.

`trap` and `in_pytest` run in test processes, `inspector` in the runner, and `reader` in a process
of its own.
"""

# In a process's folder: a pipe for each process that a crash would stop, and their questions.
LIVE, PIPE_SUFFIX = "live", ".pipe"
# And one by which pytest-timeout's signal stops it.
ALARM_SUFFIX = ".alarm"
# What a test's process notes of a child: its pid, its name, and the signal that killed it.
CHILD_DIED = "child died"

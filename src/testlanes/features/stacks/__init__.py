"""The native and Python stacks of a process that crashes, and of all processes of a hung test.

`trap` and `in_pytest` run in test processes, `inspector` in the runner, and `reader` in a process
of its own.
"""

# Subfolders of a process's folder: its questions, and each child's faulthandler file, by pid.
QUESTIONS, CHILD_DUMPS = "questions", "child-dumps"
# Journal topic: a child's pid, its name, and the signal that killed it.
CHILD_DIED = "child died"
# Journal topic: a child's pid, and what its faulthandler wrote.
CHILD_DUMPED = "child dumped"

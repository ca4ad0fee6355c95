"""Finds out whether a full disk may be behind a failure, which is then no verdict on the tests."""

import errno
import tempfile

from testlanes.model.errors import RunnerError

# More than is freed by a process's end, such as its captured output.
_ROOM_NEEDED = 2**18
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def full_disk(scratch: str, logs: str) -> RunnerError | None:
    """Returns an error if a test write finds no room. Free space would miss quotas and inodes."""
    hints = {
        scratch: "Free some space there, or set TMPDIR to a folder on another disk.",
        logs: "Free some space there, or make .run-tests a link to a folder on another disk.",
    }
    for folder, hint in hints.items():
        try:
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(bytes(_ROOM_NEEDED))
        except OSError as error:
            if error.errno in _NO_ROOM:
                return RunnerError(f"cannot write in {folder}: {error.strerror}", hint)
    return None

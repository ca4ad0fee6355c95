"""macOS, and any other POSIX system that is not Linux."""

import sys
from types import MappingProxyType

from testlanes.system.posix import Posix

assert sys.platform != "win32"


class MacOS(Posix):
    lacks = MappingProxyType(
        {
            "memory-limit": "on macOS, memory-limit is rough: it counts shared pages once for "
            "each process, and compressed ones not at all",
            "wrapper": "on macOS, a crash in Python's shutdown is seen only if the wrapper passes "
            "the exit status on",
            "native-stacks": "they are read only on Linux",
            "changed": "macOS does not tell which native libraries a process has loaded",
        }
    )

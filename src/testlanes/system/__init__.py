"""What differs between operating systems, behind `System`. No other file asks which one this is."""

import sys

from testlanes.system.interface import SIGPIPE, Bell, System, Tree

if sys.platform == "win32":
    from testlanes.system.windows import Windows as _ThisSystem
elif sys.platform == "linux":
    from testlanes.system.linux import Linux as _ThisSystem
else:
    from testlanes.system.macos import MacOS as _ThisSystem

system: System = _ThisSystem()

__all__ = ["SIGPIPE", "Bell", "Tree", "system"]

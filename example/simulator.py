"""Stands in for a simulator: it boots on import, and its driver can crash and hang."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

time.sleep(0.2)

_FAULTS = bool(os.environ.get("SIMULATOR_FAULTS"))


def add(left, right):
    return [int(a + b) for a, b in zip(left, right, strict=True)]


def copy(buffer, corrupt=False):
    if corrupt:
        raise OSError("DMA checksum mismatch")
    return bytes(buffer)


def render(width, height):
    return [[0] * width for _ in range(height)]


def launch_kernel(name):
    print(f"launching {name}")
    if _FAULTS and name in ("null_pointer", "deadlock"):
        getattr(_driver(), name)()
    return "done"


def _driver():
    here = Path(__file__).parent
    subprocess.run(["cc", "-g", "-shared", "-fPIC", "driver.c", "-o", "driver.so"], cwd=here)
    return ctypes.CDLL(str(here / "driver.so"))

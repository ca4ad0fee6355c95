"""Stands in for a simulator: it boots on import, and its driver can crash and hang."""

import ctypes
import os
import time

time.sleep(0.2)

_FAULTS = bool(os.environ.get("SIMULATOR_FAULTS"))


def add(left, right):
    return [a + b for a, b in zip(left, right, strict=True)]


def copy(buffer, corrupt=False):
    if corrupt:
        raise OSError("DMA checksum mismatch")
    return bytes(buffer)


def render(width, height):
    return [[0] * width for _ in range(height)]


def launch_kernel(name):
    print(f"launching {name}")
    if _FAULTS and name == "null_pointer":
        ctypes.string_at(0)
    if _FAULTS and name == "deadlock":
        time.sleep(3600)
    return "done"

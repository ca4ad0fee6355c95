"""Finds the devices of the pool, and how a process numbers them."""

import itertools
import os
import re
import shutil

from testlanes.mask import Mask
from testlanes.model.control import RunCommand
from testlanes.model.errors import UsageError
from testlanes.model.placeholders import placeholders_in
from testlanes.model.settings import Settings

_VISIBILITY_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ASCEND_RT_VISIBLE_DEVICES",
)
_VENDOR_TOOLS = {
    ("nvidia-smi", "--query-gpu=index", "--format=csv,noheader"): r"(?m)^\s*(\d+)\s*$",
    ("rocm-smi", "--showid"): r"GPU\[(\d+)\]",
    ("npu-smi", "info", "-l"): r"NPU ID\s*:\s*(\d+)",
}
_NAME_THEM = "Name the devices, as in --devices 0,1."


def usable_pool(settings: Settings, run: RunCommand) -> tuple[str, ...]:
    """The devices to lease: those named or found, and under a shard mask only its active ones."""
    pool = _discover(settings, run) if settings.devices == ("auto",) else settings.devices
    if not (pool and settings.has_shard_mask):
        return pool
    mask = Mask(settings.device_mask)
    pool = _as_visible(pool, settings)
    if not (active := tuple(it for it in pool if mask.allows(f"cuda:{ordinal(it, settings)}"))):
        raise UsageError(
            f"the device mask {mask.text} makes none of the devices {', '.join(pool)} active",
            "Position 0 of a mask is cpu, and position k is cuda:(k-1). Change one of the two.",
        )
    return active


def visible_devices(settings: Settings) -> tuple[str, tuple[str, ...]] | None:
    """The variable that limits which devices a process sees, and those devices in its order."""
    fixed = {name: value for name, value in settings.env.items() if not placeholders_in(value)}
    environment = os.environ | fixed
    for name in (*settings.device_env, *_VISIBILITY_VARIABLES):
        if name in environment:
            listed = filter(None, map(str.strip, environment[name].split(",")))
            # CUDA ignores everything from the first invalid index on.
            return name, tuple(dict.fromkeys(itertools.takewhile("-1".__ne__, listed)))
    return None


def ordinal(device: str, settings: Settings) -> int:
    """The N of `cuda:N`, for a process that inherits our view of the devices."""
    visible = visible_devices(settings)
    return visible[1].index(device) if visible else int(device)


def _as_visible(pool: tuple[str, ...], settings: Settings) -> tuple[str, ...]:
    """A mask hides no device, so each must be one that the process sees anyway."""
    are_numbers = all(device.isdecimal() for device in pool)
    if (visible := visible_devices(settings)) is None:
        if not are_numbers:
            message = (
                f"the device mask {settings.device_mask} goes by index, but the pool has UUIDs"
            )
            raise UsageError(message, _NAME_THEM)
        return pool
    name, ids = visible
    if set(pool) <= set(ids):
        return pool
    if are_numbers and max(map(int, pool)) < len(ids):
        return tuple(ids[int(position)] for position in pool)
    raise UsageError(
        f"under the device mask {settings.device_mask}, tests see only {name}={','.join(ids)}, "
        f"but the pool is {','.join(pool)}",
        f"Pass --devices auto, or unset {name}.",
    )


def _discover(settings: Settings, run: RunCommand) -> tuple[str, ...]:
    if visible := visible_devices(settings):
        name, ids = visible
        if not ids:
            message = f"--devices auto found none, because {name} hides them"
            raise UsageError(message, f"Unset {name}, or leave out --devices.")
        return ids
    for command, pattern in _VENDOR_TOOLS.items():
        if shutil.which(command[0]):
            result = run(command)
            if result.failure or not (found := re.findall(pattern, result.output)):
                raise UsageError(f"--devices auto found none:\n{result}", _NAME_THEM)
            return tuple(dict.fromkeys(found))
    tools = ", ".join(command[0] for command in _VENDOR_TOOLS)
    raise UsageError(f"--devices auto has no tool to ask: none of {tools} is on PATH", _NAME_THEM)

"""What a machine has of accelerators and their drivers, for want of which tests skip."""

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path

from testlanes.devices.vendors import VENDORS, ToolFailed
from testlanes.model.control import RunCommand

_DRIVER_VERSIONS = (
    "/proc/driver/nvidia/version",
    "/sys/module/amdgpu/version",
    "/usr/local/Ascend/driver/version.info",
)
# A container has those of its own cards alone. nvidia-uvm and its kin come with the first use.
_DEVICE_FILES = (
    *("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg", "/dev/dri/renderD*"),
    *("/dev/davinci[0-9]*", "/dev/accel/*"),
)
# Display controllers, co-processors and accelerators.
_PCI_CLASSES = ("0x03", "0x0b40", "0x12")


def describe_machine(run: RunCommand) -> list[str]:
    """Equal for two machines that have as many cards of the same models."""
    counts = [f"{len(glob.glob(pattern))} of {pattern}" for pattern in _DEVICE_FILES]
    return sorted([*_cards(run), *_pci_models(), *map(_text, _DRIVER_VERSIONS), *counts])


def _cards(run: RunCommand) -> Iterator[str]:
    for vendor in (vendor for vendor in VENDORS if vendor.is_installed):
        with contextlib.suppress(ToolFailed):
            yield from (f"{vendor.tool} {card.model} {card.memory}" for card in vendor.cards(run))


def _pci_models() -> Iterator[str]:
    for device in glob.glob("/sys/bus/pci/devices/*"):
        if _text(f"{device}/class").startswith(_PCI_CLASSES):
            yield _text(f"{device}/vendor") + _text(f"{device}/device")


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""

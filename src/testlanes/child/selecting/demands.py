"""What a file's tests need of the pool, by their markers."""

from collections.abc import Sequence

import pytest

from testlanes.sizes import parse_size

__tracebackhide__ = True

MARKERS = (
    "device_count(n): how many devices run-tests leases to this test's process",
    "device_memory(size): what this test needs on each of its devices, as in '6G'",
)


def demand_of(item: pytest.Item, default_count: int) -> tuple[int, int]:
    """Returns the number of devices, and the bytes on each. 0 bytes is the whole device."""
    count = _device_count(item, default_count)
    return count, _device_memory(item) if count else 0


def joint_demand(demands: Sequence[tuple[int, int]]) -> tuple[int, int]:
    sizes = [size for count, size in demands if count]
    return max(count for count, _ in demands), max(sizes) if sizes and all(sizes) else 0


def shortfall(demand: tuple[int, int], capacities: Sequence[int]) -> str:
    """Returns why the pool can never meet the demand, or an empty text if it can."""
    count, size = demand
    devices = "1 device" if count == 1 else f"{count} devices"
    if count > len(capacities):
        return f"it needs {devices}, more than the pool has: widen --devices"
    if count and 0 < capacities[count - 1] < size:
        return (
            f"it needs {size / 2**30:.4g}G on {devices}, but the pool offers "
            f"{capacities[count - 1] / 2**30:.4g}G: lower its device_memory, or use larger devices"
        )
    return ""


def _device_count(item: pytest.Item, default: int) -> int:
    marker = item.get_closest_marker("device_count")
    if marker is None:
        return default
    match [*marker.args, *marker.kwargs.values()]:
        case [int(count)] if count >= 0:
            return count
    message = "device_count takes one whole number, as in device_count(2)"
    raise pytest.UsageError(f"{item.nodeid}: {message}")


def _device_memory(item: pytest.Item) -> int:
    marker = item.get_closest_marker("device_memory")
    if marker is None:
        return 0
    try:
        (size,) = (*marker.args, *marker.kwargs.values())
        return parse_size(size)
    except ValueError:
        message = 'device_memory takes one size of 1M or more, as in device_memory("6G")'
        raise pytest.UsageError(f"{item.nodeid}: {message}") from None

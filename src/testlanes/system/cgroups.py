"""What Linux's cgroups, v1 or v2, say of this process's memory."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MOUNT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class _Files(NamedTuple):
    limit: str
    usage: str
    events: str
    # The prefix of the names in `memory.stat` that count the cgroups below too.
    prefix: str


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control", "total_")
_V2 = _Files("memory.max", "memory.current", "memory.events", "")


def memory_left() -> int | None:
    """Returns the bytes left under the tightest limit. Cache is free, as the kernel can drop it."""
    left = []
    for folder, files in _folders(MOUNT, MEMBERSHIP):
        # v2 writes "max" for no limit.
        with contextlib.suppress(OSError, ValueError):
            limit, usage = (int((folder / name).read_bytes()) for name in files[:2])
            stat = _counts(folder / "memory.stat")
            cache = sum(stat.get(f"{files.prefix}{it}_file", 0) for it in ("active", "inactive"))
            left.append(limit - usage + cache)
    return min(left, default=None)


def oom_kills() -> int:
    if not (folders := _folders(MOUNT, MEMBERSHIP)):
        return 0
    folder, files = folders[0]
    return _counts(folder / files.events).get("oom_kill", 0)


@functools.cache
def _folders(mount: Path, membership: Path) -> list[tuple[Path, _Files]]:
    """Returns our cgroups, innermost first. A container may see its own at the mount's top."""
    candidates = _candidates(mount, membership)
    return [(folder, files) for folder, files in candidates if (folder / files.usage).exists()]


def _candidates(mount: Path, membership: Path) -> Iterator[tuple[Path, _Files]]:
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                top, files = (mount / "memory", _V1) if controllers else (mount, _V2)
                own = Path(path.lstrip("/"))
                yield from ((top / folder, files) for folder in (own, *own.parents))


def _counts(path: Path) -> dict[str, int]:
    with contextlib.suppress(OSError, ValueError):
        return {name: int(count) for name, count in map(str.split, path.read_text().splitlines())}
    return {}

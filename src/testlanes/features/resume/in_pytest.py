"""Notes each file that a process writes below the root, since that is no change of the sources."""

import contextlib
import os

from testlanes.child.protocol import BY_PRODUCTS
from testlanes.child.watching import watch_audit_events
from testlanes.system.interface import BINARY

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# Bound now, because tests replace them.
_open, _write, _close, _abspath = os.open, os.write, os.close, os.path.abspath


def note_writes(root: str, list_of_writes: str) -> None:
    """At once, and past the journal, since a kill of the runner loses what it has yet to read."""
    prefix, seen = os.path.join(root, ""), {list_of_writes}

    def note(*names: object) -> None:
        with contextlib.suppress(Exception):
            for name in (it for it in names if isinstance(it, str | bytes | os.PathLike)):
                path = _abspath(os.fsdecode(name))
                is_new = path.startswith(prefix) and path not in seen
                if is_new and BY_PRODUCTS.isdisjoint(path[len(prefix) :].split(os.sep)):
                    seen.add(path)
                    append_names(list_of_writes, [path])

    def note_unless_relative(name: object, dir_fd: int | None = None) -> None:
        if dir_fd is None or dir_fd < 0:
            note(name)

    watch_audit_events(
        {
            "open": lambda name, mode, flags: note(name) if flags & _WRITING else None,
            "os.rename": lambda source, target, *_: note(source, target),
            "os.remove": note_unless_relative,
            "shutil.rmtree": note_unless_relative,
        }
    )


def append_names(list_of_writes: str, paths: list[str]) -> None:
    descriptor = _open(list_of_writes, os.O_WRONLY | os.O_APPEND | os.O_CREAT | BINARY, 0o666)
    try:
        _write(descriptor, b"".join(os.fsencode(path) + b"\0" for path in paths))
    finally:
        _close(descriptor)

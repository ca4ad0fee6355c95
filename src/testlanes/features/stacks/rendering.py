"""From a process's threads to text: short for a report, and whole for the log. No I/O."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence

from testlanes.features.stacks.frames import SIGNAL_MARKER, Frame, Reading, Thread, own_function
from testlanes.model.wording import counted

_FRAMES_SHOWN, _KINDS_SHOWN, _IDS_SHOWN = 30, 8, 4
_WIDEST_NAME = 160


def crashed(reading: Reading) -> tuple[Thread, ...]:
    """Returns the threads as they were before the handler ran, the signalled one first."""

    def signs_of_the_signal(thread: Thread) -> tuple[bool, bool]:
        return _is_in_the_trap(thread), SIGNAL_MARKER in thread.frames

    signalled, *others = sorted(reading.threads, key=signs_of_the_signal, reverse=True)
    others = [_before_the_signal(it) if _is_in_the_trap(it) else it for it in others]
    return _before_the_signal(signalled), *others


def _before_the_signal(thread: Thread) -> Thread:
    # The outermost signal counts, since a library's handler may have raised it again.
    signals = [at for at, frame in enumerate(thread.frames) if frame == SIGNAL_MARKER]
    frames = thread.frames[signals[-1] + 1 :] if signals else ()
    if any(frame.library not in ("", "?") for frame in frames):
        return thread._replace(frames=frames)
    lost = Frame("[an address without code, as in a call of a null pointer]", library="?")
    return thread._replace(frames=[lost, *(frame for frame in thread.frames if not frame.library)])


def hung(pid: int, reading: Reading) -> tuple[Thread, ...]:
    """Returns the threads without pytest-timeout's frames: the main one, then the GIL's holder."""
    threads = [thread._replace(frames=_before_the_timeout(thread)) for thread in reading.threads]
    threads = [thread for thread in threads if thread.frames]
    return tuple(sorted(threads, key=lambda it: (it.id != pid, not it.holds_the_gil)))


def function_of(threads: Sequence[Thread]) -> str:
    return own_function(threads[0].frames) if threads else ""


def short_text(threads: Sequence[Thread], is_python: bool, signal: str = "") -> str:
    """Returns the stacks for a report. If `signal` is given, the first thread has got it."""
    kinds: dict[object, list[Thread]] = {}
    for number, thread in enumerate(threads):
        is_special = thread.holds_the_gil or (bool(signal) and number == 0)
        kinds.setdefault((tuple(_relevant_lines(thread.frames)), is_special), []).append(thread)
    parts = [
        _heading(alike, signal if number == 0 else "")
        + "".join(f"\n  {line}" for line in _shortened(alike[0].frames))
        for number, alike in enumerate(list(kinds.values())[:_KINDS_SHOWN])
    ]
    if hidden := sum(map(len, list(kinds.values())[_KINDS_SHOWN:])):
        parts.append(f"The log has {counted(hidden, 'more thread')}.")
    if is_python and not signal and not any(thread.holds_the_gil for thread in threads):
        parts.append("No thread holds the GIL.")
    return "\n\n".join(parts)


def whole_text(threads: Sequence[Thread], signal: str = "") -> str:
    return "\n\n".join(
        _heading([thread], "" if number else signal)
        + "".join(f"\n  {_line(frame, is_whole=True)}" for frame in thread.frames)
        for number, thread in enumerate(threads)
    )


def by_process(texts: Mapping[str, str], shapes: Mapping[str, object]) -> str:
    """Joins the texts under their processes' names. Those of one shape, as in a pool, show once."""
    alike: dict[object, list[str]] = {}
    for name in texts:
        alike.setdefault(shapes.get(name, name), []).append(name)
    parts = []
    for first, *more in alike.values():
        title = f"{first}, and {len(more)} more alike" if more else first
        parts.append(f"=== {title} ===\n{texts[first]}")
    return "\n\n".join(parts)


def shape_of(threads: Sequence[Thread]) -> object:
    """Returns a value that is equal for processes whose stacks would be shown alike."""
    return tuple(tuple(_relevant_lines(thread.frames)) for thread in threads)


def _is_in_the_trap(thread: Thread) -> bool:
    """Whether the innermost frame is of no library, as the trap's code is."""
    return any(frame.library == "?" for frame in thread.frames[:1])


def _before_the_timeout(thread: Thread) -> Sequence[Frame]:
    """Returns the frames without those that handle the timeout; none for a timer's thread."""
    ends = (at + 1 for at, frame in enumerate(thread.frames) if frame == SIGNAL_MARKER)
    if _is_in_the_trap(thread) and (end := next(ends, 0)):
        return thread.frames[end:]
    python = [(at, frame) for at, frame in enumerate(thread.frames) if not frame.library]
    if not (python and python[0][1].function == "ask" and python[0][1].is_machinery):
        return thread.frames
    at = next((at for at, it in python if not it.is_machinery), len(thread.frames))
    return thread.frames[at:]


def _relevant_lines(frames: Sequence[Frame]) -> Iterator[str]:
    """Yields the lines to show. Of the runtime's frames, only the current call is among them."""
    relevant = [not (frame.is_runtime or frame.is_machinery) for frame in frames]
    first = relevant.index(True) if any(relevant) else len(frames)
    in_libc = next((at for at, it in enumerate(frames) if not it.is_c_library), len(frames))
    if in_libc:
        # If all frames are libc's, the outermost only start the thread, so the innermost is shown.
        yield _line(frames[in_libc - 1 if in_libc < len(frames) else 0])
    elif first and frames[0].library:
        yield _line(frames[0])
    yield from map(_line, itertools.compress(frames, relevant))


def _shortened(frames: Sequence[Frame]) -> list[str]:
    lines = list(_relevant_lines(frames))
    if all(it.is_runtime or it.is_machinery or it.is_stdlib for it in frames):
        # A thread such as a pool's helper shows only where it waits, and what it is for.
        return lines if len(lines) <= 3 else [lines[0], "...", lines[-1]]
    if len(lines) <= _FRAMES_SHOWN + 1:
        return lines
    inner = _FRAMES_SHOWN * 2 // 3
    gap = f"[{len(lines) - _FRAMES_SHOWN} more frames are in the log]"
    return [*lines[:inner], gap, *lines[inner - _FRAMES_SHOWN :]]


def _heading(alike: Sequence[Thread], signal: str) -> str:
    """Returns a heading in the form of faulthandler's, which other programs know."""
    first = alike[0]
    ids = ", ".join(str(thread.id) for thread in alike[:_IDS_SHOWN])
    if len(alike) > _IDS_SHOWN:
        ids += ", ..."
    if signal:
        who = f"Current thread {ids} ({first.name}), which got {signal}"
    elif len(alike) > 1:
        who = f"{len(alike)} threads alike: {ids}"
    else:
        who = f"Thread {ids} ({first.name})"
    if first.holds_the_gil:
        who += " and holds the GIL" if signal else ", which holds the GIL"
    return f"{who} (most recent call first):"


def _line(frame: Frame, is_whole: bool = False) -> str:
    if not frame.library:
        return f'File "{frame.file}", line {frame.line} in {frame.function}'
    if frame.library == "?":
        return frame.function
    name = frame.function
    if len(name) > _WIDEST_NAME and not is_whole:
        name = name[:_WIDEST_NAME] + "..."
    place = f" at {frame.file}:{frame.line}" if frame.file else ""
    library = frame.library if is_whole else os.path.basename(frame.library)
    return f"Native {name}{place} in {library}"

"""From a process's threads to text: short for a report, and whole for the log. No I/O."""

import os
from collections.abc import Iterator, Mapping, Sequence

from testlanes.features.stacks.frames import Frame, Reading, Thread, own_function
from testlanes.model.wording import counted

_FRAMES_SHOWN, _KINDS_SHOWN, _IDS_SHOWN = 30, 8, 4
_WIDEST_NAME = 160


def crashed(reading: Reading) -> tuple[Thread, ...]:
    """The threads, with the one that got the signal first, as it was before the handler ran."""

    def signs_of_the_signal(thread: Thread) -> tuple[bool, bool]:
        return _is_in_the_trap(thread), any(frame.is_signal_marker for frame in thread.frames)

    signalled, *others = sorted(reading.threads, key=signs_of_the_signal, reverse=True)
    return _before_the_signal(signalled), *(
        _before_the_signal(it) if _is_in_the_trap(it) else it for it in others
    )


def _before_the_signal(thread: Thread) -> Thread:
    # The outermost, since a library's own handler may have passed the signal on by raising it.
    signals = [at for at, frame in enumerate(thread.frames) if frame.is_signal_marker]
    frames = thread.frames[signals[-1] + 1 :] if signals else ()
    if any(frame.library not in ("", "?") for frame in frames):
        return thread._replace(frames=frames)
    lost = Frame("[an address without code, as in a call of a null pointer]", library="?")
    return thread._replace(frames=[lost, *(frame for frame in thread.frames if not frame.library)])


def hung(pid: int, reading: Reading) -> tuple[Thread, ...]:
    """The main thread first, and then the GIL's holder; less what pytest-timeout itself does."""
    threads = [thread._replace(frames=_before_the_timeout(thread)) for thread in reading.threads]
    threads = [thread for thread in threads if thread.frames]
    return tuple(sorted(threads, key=lambda it: (it.id != pid, not it.holds_the_gil)))


def function_of(threads: Sequence[Thread]) -> str:
    return own_function(threads[0].frames) if threads else ""


def short_text(threads: Sequence[Thread], is_python: bool, signal: str = "") -> str:
    """With a signal, the first thread has got it."""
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
    """Each text under its process's name. Those of one shape count once, as a pool's workers."""
    alike: dict[object, list[str]] = {}
    for name in texts:
        alike.setdefault(shapes.get(name, name), []).append(name)
    return "\n\n".join(
        f"=== {first}{f', and {len(more)} more alike' if more else ''} ===\n{texts[first]}"
        for first, *more in alike.values()
    )


def shape_of(threads: Sequence[Thread]) -> object:
    return tuple(tuple(_relevant_lines(thread.frames)) for thread in threads)


def _is_in_the_trap(thread: Thread) -> bool:
    """It waits in the trap, whose code is of no library."""
    return any(frame.library == "?" for frame in thread.frames[:1])


def _before_the_timeout(thread: Thread) -> Sequence[Frame]:
    """Nothing, for the thread of its timer."""
    ends = (at + 1 for at, frame in enumerate(thread.frames) if frame.is_signal_marker)
    if _is_in_the_trap(thread) and (end := next(ends, 0)):
        return thread.frames[end:]
    python = [(at, frame) for at, frame in enumerate(thread.frames) if not frame.library]
    if not (python and python[0][1].function == "ask" and python[0][1].is_machinery):
        return thread.frames
    at = next((at for at, it in python if not it.is_machinery), len(thread.frames))
    return thread.frames[at:]


def _relevant_lines(frames: Sequence[Frame]) -> Iterator[str]:
    """Of the runtime's frames, only the call that the thread is in."""
    relevant = [not (frame.is_runtime or frame.is_machinery) for frame in frames]
    first = relevant.index(True) if any(relevant) else len(frames)
    in_libc = next((at for at, it in enumerate(frames) if not it.is_c_library), len(frames))
    if in_libc:
        # With no other code, its outermost frames only start the thread.
        yield _line(frames[in_libc - 1 if in_libc < len(frames) else 0])
    elif first and frames[0].library:
        yield _line(frames[0])
    yield from (
        _line(frame) for frame, is_relevant in zip(frames, relevant, strict=True) if is_relevant
    )


def _shortened(frames: Sequence[Frame]) -> list[str]:
    lines = list(_relevant_lines(frames))
    if all(it.is_runtime or it.is_machinery or it.is_stdlib for it in frames):
        # Such as a pool's helper. Where it waits, and what it is for, is enough.
        return lines if len(lines) <= 3 else [lines[0], "...", lines[-1]]
    if len(lines) <= _FRAMES_SHOWN + 1:
        return lines
    inner = _FRAMES_SHOWN * 2 // 3
    gap = f"[{len(lines) - _FRAMES_SHOWN} more frames are in the log]"
    return [*lines[:inner], gap, *lines[inner - _FRAMES_SHOWN :]]


def _heading(alike: Sequence[Thread], signal: str) -> str:
    """As faulthandler's, which other programs know."""
    first = alike[0]
    ids = ", ".join(str(it.id) for it in alike[:_IDS_SHOWN]) + ", ..." * (len(alike) > _IDS_SHOWN)
    who = f"{len(alike)} threads alike: {ids}" if alike[1:] else f"Thread {ids} ({first.name})"
    if signal:
        who = f"Current thread {ids} ({first.name}), which got {signal}"
    gil = f"{' and' if signal else ', which'} holds the GIL" if first.holds_the_gil else ""
    return f"{who}{gil} (most recent call first):"


def _line(frame: Frame, is_whole: bool = False) -> str:
    if not frame.library:
        return f'File "{frame.file}", line {frame.line} in {frame.function}'
    if frame.library == "?":
        return frame.function
    name = frame.function
    if len(name) > _WIDEST_NAME and not is_whole:
        name = name[:_WIDEST_NAME] + "..."
    place = f" at {frame.file}:{frame.line}" if frame.file else ""
    return (
        f"Native {name}{place} in {frame.library if is_whole else os.path.basename(frame.library)}"
    )

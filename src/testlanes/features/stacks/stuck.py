"""Which of a hung test's processes is stuck, and in which function. No I/O."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from testlanes.features.stacks.frames import Frame, Thread, own_function
from testlanes.features.stacks.rendering import shape_of

# A process that is in one of these waits for another.
_MODULES_THAT_WAIT = re.compile(r".*/(subprocess\.py|multiprocessing/.*|concurrent/futures/.*)")
_CALLS_THAT_WAIT = re.compile(r"_*(GI_+)?wait(pid|id|4)?|system")


def find_stuck(
    threads: Mapping[int, Sequence[Thread]], pythons: Sequence[int]
) -> tuple[int, str] | None:
    """Returns the pid and the function. `threads` has the oldest first; `pythons` run pytest."""
    ranks = [pid for pid in pythons if threads.get(pid)]
    if not ranks:
        return None
    # Ranks that are alike wait for the one that differs.
    alike = Counter(shape_of(threads[pid][:1]) for pid in ranks)
    stuck = min(ranks, key=lambda pid: alike[shape_of(threads[pid][:1])])
    children = [pid for pid in threads if pid not in pythons and threads[pid]]
    if _waits_for_a_process(threads[stuck][0].frames):
        # The newest child is the test's own, and not a fixture's server. Idle workers wait too.
        busy = [pid for pid in children if not _waits_for_a_process(threads[pid][0].frames)]
        stuck = max(reversed(busy), key=lambda pid: _has_own_code(threads[pid]), default=stuck)
    function = own_function(threads[stuck][0].frames)
    return (stuck, function) if function else None


def _waits_for_a_process(frames: Sequence[Frame]) -> bool:
    for frame in frames:
        if frame.is_c_library and _CALLS_THAT_WAIT.fullmatch(frame.function):
            return True
        if not (frame.is_runtime or frame.is_stdlib):
            return False
        if _MODULES_THAT_WAIT.fullmatch(frame.file):
            return True
    return False


def _has_own_code(threads: Sequence[Thread]) -> bool:
    frames = threads[0].frames
    return any(not (it.is_installed or it.is_runtime or it.is_machinery) for it in frames)

"""Spares each child of a preloaded torch the unregistering of its operators at exit.

That takes longer than a short file's tests. Only what torch set up when it was imported is
skipped: handlers that a test caused still run, and so does everything once a library, such as
the CUDA driver, has been loaded since the fork.
"""

import atexit
import weakref
from collections.abc import Sequence

from testlanes import system


class TorchExit:
    def __init__(self) -> None:
        finalizers = getattr(weakref.finalize, "_registry", {})
        for finalizer, info in list(finalizers.items()):
            if getattr(info.func, "__module__", "") == "torch.library":
                finalizer.atexit = False

    @classmethod
    def for_template(cls, preloaded: Sequence[str]) -> "TorchExit | None":
        packages = {name.partition(".")[0] for name in preloaded}
        return cls() if system.LINUX and packages - {"numpy"} == {"torch"} else None

    def begin(self) -> None:
        """In a new child, before anything can register a handler."""
        self._libraries = system.loaded_libraries()
        self._barrier = system.ExitBarrier()
        atexit.register(self._barrier.remove)

    def end(self, code: int) -> None:
        if system.loaded_libraries() == self._libraries:
            atexit.unregister(self._barrier.remove)
            self._barrier.code = code

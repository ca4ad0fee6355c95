"""A process's threads and their frames, and whose code each frame is."""

import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple

_C_LIBRARY = re.compile(
    r"(ld|lib(c|m|dl|rt|pthread|stdc\+\+|c\+\+(abi)?|gcc_s|unwind|[alt]san|ubsan))[.-].*|\[vdso.*"
)
_INTERPRETER = re.compile(r"(lib)?python[\d.]*[dt]*(\.so.*)?|libffi[.-].*|_cffi_backend\..*")
_MACHINERY = re.compile(
    r".*/(_pytest|pluggy|testlanes)/.*|.*/pytest_timeout\.py|<string>|<frozen (importlib|runpy).*"
)
# By which each thread and each of multiprocessing's processes begins.
_LAUNCHING = re.compile(
    r".*/(threading\.py:(run|_bootstrap.*)|multiprocessing/(process\.py:(run|_bootstrap|start)"
    r"|(context|spawn|forkserver|popen_\w+)\.py:(_Popen|__init__|_launch|_serve_one|\w*main)))"
)
_SYSTEM_FOLDERS = ("/usr/lib", "/lib", "/opt/rocm", "/usr/local/cuda", "/usr/local/Ascend")
_DUMP_LINE = re.compile(r'^  File "(.*)", line (\d+) in (.*)', re.MULTILINE)
_SIGNAL = "<signal handler called>"


class Frame(NamedTuple):
    """A Python frame has no library."""

    function: str
    file: str = ""
    line: int = 0
    library: str = ""

    @classmethod
    def signal_marker(cls) -> "Frame":
        return cls(_SIGNAL, library="libc.so")

    @property
    def is_signal_marker(self) -> bool:
        return self.function == _SIGNAL

    @property
    def is_c_library(self) -> bool:
        return bool(_C_LIBRARY.fullmatch(os.path.basename(self.library)))

    @property
    def is_interpreter(self) -> bool:
        name = os.path.basename(self.library)
        return "/lib-dynload/" in self.library or bool(_INTERPRETER.fullmatch(name))

    @property
    def is_runtime(self) -> bool:
        return self.is_c_library or self.is_interpreter

    @property
    def is_machinery(self) -> bool:
        is_launching = _LAUNCHING.fullmatch(f"{self.file}:{self.function}")
        return not self.library and bool(is_launching or _MACHINERY.fullmatch(self.file))

    @property
    def is_stdlib(self) -> bool:
        return self.file.startswith(sysconfig.get_path("stdlib")) and "-packages/" not in self.file

    @property
    def is_installed(self) -> bool:
        path = self.library or self.file
        folders = sysconfig.get_path("stdlib"), f"{sys.prefix}/lib", *_SYSTEM_FOLDERS
        return path.startswith((*folders, "<frozen")) or "-packages/" in path

    @property
    def name(self) -> str:
        """Without a C++ function's parameters. One without a symbol is known by its offset."""
        if self.function.startswith("+"):
            return os.path.basename(self.library) + self.function
        return re.sub(r"(?<=[\w>])\(.*\)( const)?$", "", self.function)


class Thread(NamedTuple):
    """Its frames start with the innermost."""

    id: int
    name: str
    frames: Sequence[Frame]
    holds_the_gil: bool = False


class Reading(NamedTuple):
    """What was read of a process; or else why nothing was."""

    threads: Sequence[Thread] = ()
    is_python: bool = False
    why_not: str = ""


def merged(native: Sequence[Frame], calls: Sequence[Sequence[Frame]]) -> list[Frame]:
    """Each of `calls` has the Python frames that one call of the interpreter's loop runs."""
    waiting = list(reversed(calls))
    frames: list[Frame] = []
    for frame in native:
        if frame.function.startswith("_PyEval_EvalFrameDefault") and waiting:
            frames += waiting.pop()
        else:
            frames.append(frame)
    # Unwinding may have stopped short.
    return frames + [frame for call in reversed(waiting) for frame in call]


def frames_in_dump(dump: str) -> list[Frame]:
    """Those of the first thread in what faulthandler has written."""
    found = _DUMP_LINE.findall(dump.partition("\n\n")[0])
    return [Frame(function, file, int(line)) for file, line, function in found]


def own_function(frames: Sequence[Frame]) -> str:
    """The innermost of the user's own code; a library's native one before any of Python."""
    shown = [it for it in frames if not (it.is_runtime or it.is_machinery)]
    shown = [frame for frame in shown if frame.library != "?"]
    own = next((at for at, frame in enumerate(shown) if not frame.is_installed), len(shown))
    # The code under test may be installed too.
    native = [frame for frame in shown[: own + 1] if frame.library]
    candidates = [it for it in native if not it.is_installed] or native or shown[own:] or shown
    return candidates[0].name if candidates else ""

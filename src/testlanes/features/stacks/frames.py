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
# The files of pytest, pytest-timeout, run-tests and Python's import system.
_MACHINERY = re.compile(
    r".*/(_pytest|pluggy|testlanes)/.*|.*/pytest_timeout\.py|<string>|<frozen (importlib|runpy).*"
)
# The functions by which each thread and each of multiprocessing's processes begins.
_LAUNCHING = re.compile(
    r".*/(threading\.py:(run|_bootstrap.*)|multiprocessing/(process\.py:(run|_bootstrap|start)"
    r"|(context|spawn|forkserver|popen_\w+)\.py:(_Popen|__init__|_launch|_serve_one|\w*main)))"
)
_SYSTEM_FOLDERS = ("/usr/lib", "/lib", "/opt/rocm", "/usr/local/cuda", "/usr/local/Ascend")
_DUMP_LINE = re.compile(r'^  File "(.*)", line (\d+) in (.*)', re.MULTILINE)


class Frame(NamedTuple):
    """A stack frame. `library` is "" for Python, and "?" for an unknown address or a remark."""

    function: str
    file: str = ""
    line: int = 0
    library: str = ""

    @property
    def is_c_library(self) -> bool:
        return bool(_C_LIBRARY.fullmatch(os.path.basename(self.library)))

    @property
    def is_runtime(self) -> bool:
        """Whether the frame is in the C library or in the interpreter."""
        is_interpreter = _INTERPRETER.fullmatch(os.path.basename(self.library))
        return self.is_c_library or "/lib-dynload/" in self.library or bool(is_interpreter)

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
        """The function, without C++ parameters. With no symbol, the library and the offset."""
        if self.function.startswith("+"):
            return os.path.basename(self.library) + self.function
        return re.sub(r"(?<=[\w>])\(.*\)( const)?$", "", self.function)


SIGNAL_MARKER = Frame("<signal handler called>", library="libc.so")


class Thread(NamedTuple):
    id: int
    name: str
    # The innermost comes first.
    frames: Sequence[Frame]
    holds_the_gil: bool = False


class Reading(NamedTuple):
    """The stacks that were read from a process, or else the reason why none was."""

    threads: Sequence[Thread] = ()
    is_python: bool = False
    why_not: str = ""


def merged(native: Sequence[Frame], calls: Sequence[Sequence[Frame]]) -> list[Frame]:
    """Replaces each native frame of the interpreter's loop by the Python frames that it runs."""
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
    """Returns the frames of the first thread in what faulthandler has written."""
    found = _DUMP_LINE.findall(dump.partition("\n\n")[0])
    return [Frame(function, file, int(line)) for file, line, function in found]


def own_function(frames: Sequence[Frame]) -> str:
    """Returns the function to blame: the user's innermost, or a native one that it has called."""
    shown = [it for it in frames if not (it.is_runtime or it.is_machinery)]
    shown = [frame for frame in shown if frame.library != "?"]
    own = next((at for at, frame in enumerate(shown) if not frame.is_installed), len(shown))
    # The code under test may be installed too.
    native = [frame for frame in shown[: own + 1] if frame.library]
    own_native = [frame for frame in native if not frame.is_installed]
    candidates = own_native or native or shown[own:] or shown
    return candidates[0].name if candidates else ""

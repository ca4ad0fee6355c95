"""Native stacks by elfutils' libdw, which pystack brings along.

pystack 1.7's own native stacks are not used: it reads no process without Python, and it takes a
function that ends in a call of `abort` for the one that follows it in the library.
"""

import contextlib
import ctypes
import errno
import functools
import os
import platform
from collections.abc import Iterator
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_uint64, c_void_p
from typing import Any, NamedTuple

from pystack import _pystack

from testlanes.features.stacks import aarch64
from testlanes.features.stacks.frames import SIGNAL_MARKER, Frame

_MAX_DEPTH, _MAX_NESTED_SIGNALS = 500_000, 8
_GO_ON, _STOP = 0, 1
_TAG_INLINED = 0x1D
_Visitor = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)
# A `Dwarf_Die`.
_Entry = c_void_p * 4
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "dwfl_begin": (c_void_p, c_void_p),
    "dwfl_end": (None, c_void_p),
    "dwfl_errmsg": (c_char_p, c_int),
    "dwfl_linux_proc_report": (c_int, c_void_p, c_int),
    "dwfl_report_end": (c_int, c_void_p, c_void_p, c_void_p),
    "dwfl_linux_proc_attach": (c_int, c_void_p, c_int, c_bool),
    "dwfl_attach_state": (c_bool, c_void_p, c_void_p, c_int, c_void_p, c_void_p),
    "dwfl_thread_state_registers": (c_bool, c_void_p, c_int, c_int, c_void_p),
    "dwfl_thread_state_register_pc": (None, c_void_p, c_uint64),
    "dwfl_frame_reg": (c_int, c_void_p, c_int, POINTER(c_uint64)),
    "dwfl_getthreads": (c_int, c_void_p, _Visitor, c_void_p),
    "dwfl_thread_tid": (c_int, c_void_p),
    "dwfl_thread_getframes": (c_int, c_void_p, _Visitor, c_void_p),
    "dwfl_frame_pc": (c_bool, c_void_p, POINTER(c_uint64), POINTER(c_bool)),
    "dwfl_addrmodule": (c_void_p, c_void_p, c_uint64),
    "dwfl_module_info": (c_char_p, c_void_p, c_void_p, *[POINTER(c_uint64)] * 2, *[c_void_p] * 4),
    "dwfl_module_addrname": (c_char_p, c_void_p, c_uint64),
    "dwfl_module_getsrc": (c_void_p, c_void_p, c_uint64),
    "dwfl_lineinfo": (c_char_p, c_void_p, c_void_p, POINTER(c_int), *[c_void_p] * 3),
    "dwfl_module_addrdie": (c_void_p, c_void_p, c_uint64, POINTER(c_uint64)),
    "dwarf_getscopes": (c_int, c_void_p, c_uint64, POINTER(POINTER(_Entry))),
    "dwarf_getscopes_die": (c_int, c_void_p, POINTER(POINTER(_Entry))),
    "dwarf_tag": (c_int, c_void_p),
    "dwarf_diename": (c_char_p, c_void_p),
    "__cxa_demangle": (c_char_p, c_char_p, c_void_p, c_void_p, POINTER(c_int)),
}

# A library's handle finds the symbols of those that it links to, too.
_dw = ctypes.CDLL(_pystack.__file__)
for _name, (_result, *_arguments) in _SIGNATURES.items():
    getattr(_dw, _name).restype, getattr(_dw, _name).argtypes = _result, _arguments
# `Dwfl_Callbacks`. Debug information is sought on this machine alone.
_FINDERS = _dw.dwfl_linux_proc_find_elf, _dw.dwfl_build_id_find_debuginfo
_CALLBACKS = (c_void_p * 4)(*(ctypes.cast(it, c_void_p) for it in _FINDERS))


class _Place(NamedTuple):
    address: int
    # libdw marks the innermost frame, the kernel's trampoline, and the frame that a signal came in.
    is_marked: bool


class Unwinder:
    """Reads the native stacks of a stopped process. Raises `OSError`."""

    def __init__(self, pid: int) -> None:
        self._resources = contextlib.ExitStack()
        self._frames_at = functools.cache(self._look_up)
        self._session = self._new_session(pid)
        _check(_dw.dwfl_linux_proc_attach(self._session, pid, False))
        self._interrupted: aarch64.InterruptedThread | None = None
        if platform.machine() == "aarch64":
            try:
                self._interrupted = aarch64.InterruptedThread(_dw, pid)
            except PermissionError:
                # Reports the error as ptrace would, which needs the same rights.
                raise OSError(errno.EPERM, os.strerror(errno.EPERM)) from None
            self._resources.callback(self._interrupted.close)
            self._past_signals = self._new_session(pid)
            _dw.dwfl_attach_state(self._past_signals, None, pid, self._interrupted.callbacks, None)

    def close(self) -> None:
        self._resources.close()

    def threads(self) -> dict[int, list[Frame]]:
        """Returns each thread's frames by its id, the innermost first."""
        stacks = self._unwind(self._session)
        if not any(places for places, _ in stacks.values()):
            raise OSError(0, self._error or "it has ended")
        frames = {}
        for tid, (places, signal_frame) in stacks.items():
            frames[tid] = list(self._frames(places))
            for _ in range(_MAX_NESTED_SIGNALS):
                if not (self._interrupted and self._interrupted.take_registers(signal_frame)):
                    break
                places, signal_frame = next(iter(self._unwind(self._past_signals).values()))
                frames[tid] += [SIGNAL_MARKER, *self._frames(places)]
        return frames

    def _new_session(self, pid: int) -> int:
        session: int = _dw.dwfl_begin(_CALLBACKS)
        self._resources.callback(_dw.dwfl_end, session)
        _check(_dw.dwfl_linux_proc_report(session, pid))
        _check(_dw.dwfl_report_end(session, None, None))
        return session

    def _unwind(self, session: int) -> dict[int, tuple[list[_Place], int]]:
        """Returns each thread's places, and the address of the signal frame after them, or 0."""
        stacks: dict[int, tuple[list[_Place], int]] = {}
        address, is_marked = c_uint64(), c_bool()
        self._error = ""

        def visit_thread(thread: int, _: object) -> int:
            places: list[_Place] = []
            signal_frame = c_uint64()

            def visit_frame(frame: int, _: object) -> int:
                if not _dw.dwfl_frame_pc(frame, byref(address), byref(is_marked)):
                    return _STOP
                if self._interrupted and self._interrupted.is_trampoline(address.value):
                    _dw.dwfl_frame_reg(frame, aarch64.SP, byref(signal_frame))
                    return _STOP
                places.append(_Place(address.value, is_marked.value))
                return _STOP if len(places) >= _MAX_DEPTH else _GO_ON

            if _dw.dwfl_thread_getframes(thread, _Visitor(visit_frame), None) and not places:
                self._error = self._error or _text(_dw.dwfl_errmsg(-1))
            stacks[_dw.dwfl_thread_tid(thread)] = places, signal_frame.value
            return _GO_ON

        _dw.dwfl_getthreads(session, _Visitor(visit_thread), None)
        return stacks

    def _frames(self, places: list[_Place]) -> Iterator[Frame]:
        for depth, (address, is_marked) in enumerate(places):
            if depth and is_marked and (depth == 1 or not places[depth - 1].is_marked):
                yield SIGNAL_MARKER
                if depth + 1 < len(places) and places[depth + 1].is_marked:
                    continue
            # An unmarked address is the one after a call, and may lie in the next function.
            yield from self._frames_at(address if is_marked else address - 1)

    def _look_up(self, address: int) -> list[Frame]:
        module, start, end = _dw.dwfl_addrmodule(self._session, address), c_uint64(), c_uint64()
        name = _dw.dwfl_module_info(module, None, byref(start), byref(end), *[None] * 4)
        # libdw may give the lower module for an address between two, such as the trap's.
        if not (module and start.value <= address < end.value):
            return [Frame(f"{address:#x}", library="?")]
        library = _text(name)
        symbol = _dw.dwfl_module_addrname(module, address)
        frame = Frame(_demangled(symbol) or f"+{address - start.value:#x}", library=library)
        # The debug information of Python and libc is large, and nobody wants their lines.
        if frame.is_runtime:
            return [frame]
        line = c_int()
        source = _dw.dwfl_module_getsrc(module, address)
        file = ""
        if source:
            file = _text(_dw.dwfl_lineinfo(source, None, byref(line), None, None, None))
        innermost, *callers = [*_inlined_at(module, address), frame.function]
        placed = Frame(innermost, file, line.value, library)
        return [placed, *(Frame(name, library=library) for name in callers)]


def _check(error: int) -> None:
    if error:
        raise OSError(error, _text(_dw.dwfl_errmsg(-1)) if error < 0 else "it cannot be read")


def _inlined_at(module: int, address: int) -> list[str]:
    bias, scopes, nested = c_uint64(), POINTER(_Entry)(), POINTER(_Entry)()
    unit = _dw.dwfl_module_addrdie(module, address, byref(bias))
    if not unit or _dw.dwarf_getscopes(unit, address - bias.value, byref(scopes)) <= 0:
        return []
    count = _dw.dwarf_getscopes_die(scopes, byref(nested))
    inlined = [nested[at] for at in range(count) if _dw.dwarf_tag(nested[at]) == _TAG_INLINED]
    return [_text(_dw.dwarf_diename(entry)) for entry in inlined]


def _demangled(symbol: bytes | None) -> str:
    # The linker adds a version, and the compiler a word for a function's rarely used part.
    plain = (symbol or b"").partition(b"@")[0].removesuffix(b".cold")
    if not plain.startswith(b"_Z"):
        return _text(plain)
    return _text(_dw.__cxa_demangle(plain, None, None, byref(c_int())) or plain)


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")

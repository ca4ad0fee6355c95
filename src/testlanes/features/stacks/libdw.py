"""Native stacks by elfutils' libdw, which pystack brings along.

pystack 1.7's own are not used. It reads no process without Python, and it takes a function that
ends in a call of `abort` for the one that follows it in the library.
"""

import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

from pystack import _pystack

from testlanes.features.stacks.frames import Frame

_DEEPEST = 500_000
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
    "dwfl_getthreads": (c_int, c_void_p, _Visitor, c_void_p),
    "dwfl_thread_tid": (c_int, c_void_p),
    "dwfl_thread_getframes": (c_int, c_void_p, _Visitor, c_void_p),
    "dwfl_frame_pc": (c_bool, c_void_p, POINTER(c_uint64), POINTER(c_bool)),
    "dwfl_addrmodule": (c_void_p, c_void_p, c_uint64),
    "dwfl_module_info": (c_char_p, c_void_p, c_void_p, POINTER(c_uint64), *[c_void_p] * 5),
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


class Unwinder:
    """For a process that has stopped. Raises `OSError`."""

    def __init__(self, pid: int) -> None:
        self._session = _dw.dwfl_begin(_CALLBACKS)
        self._frames_at = functools.cache(self._look_up)
        error = _dw.dwfl_linux_proc_report(self._session, pid)
        error = error or _dw.dwfl_report_end(self._session, None, None)
        if error := error or _dw.dwfl_linux_proc_attach(self._session, pid, False):
            raise OSError(error, _text(_dw.dwfl_errmsg(-1)) if error < 0 else "it cannot be read")

    def close(self) -> None:
        _dw.dwfl_end(self._session)

    def threads(self) -> dict[int, list[Frame]]:
        """The frames of each, from the innermost."""
        places: dict[int, list[tuple[int, bool]]] = {}
        address, is_interrupted = c_uint64(), c_bool()
        errors = []

        def visit_thread(thread: int, _: object) -> int:
            own = places[_dw.dwfl_thread_tid(thread)] = []

            def visit_frame(frame: int, _: object) -> int:
                if not _dw.dwfl_frame_pc(frame, byref(address), byref(is_interrupted)):
                    return 1
                own.append((address.value, is_interrupted.value))
                return len(own) >= _DEEPEST

            if _dw.dwfl_thread_getframes(thread, _Visitor(visit_frame), None) and not own:
                errors.append(_text(_dw.dwfl_errmsg(-1)))
            return 0

        _dw.dwfl_getthreads(self._session, _Visitor(visit_thread), None)
        if not any(places.values()):
            raise OSError(0, errors[0] if errors else "it has ended")
        return {tid: list(self._frames(own)) for tid, own in places.items()}

    def _frames(self, places: list[tuple[int, bool]]) -> Iterator[Frame]:
        for depth, (address, is_interrupted) in enumerate(places):
            # libdw marks the kernel's trampoline, and the frame that the signal came in.
            if depth and is_interrupted and not places[depth - 1][1]:
                yield Frame.of_a_signal()
                if depth + 1 < len(places) and places[depth + 1][1]:
                    continue
            # Any other address is that after a call, which may be another function's.
            yield from self._frames_at(address if is_interrupted else address - 1)

    def _look_up(self, address: int) -> list[Frame]:
        if not (module := _dw.dwfl_addrmodule(self._session, address)):
            return [Frame(f"{address:#x}", library="?")]
        start = c_uint64()
        library = _text(_dw.dwfl_module_info(module, None, byref(start), *[None] * 5))
        symbol = _dw.dwfl_module_addrname(module, address)
        frame = Frame(_demangled(symbol) or f"+{address - start.value:#x}", library=library)
        # Their debug information is large, and nobody wants their lines.
        if frame.is_of_the_runtime:
            return [frame]
        line = c_int()
        source = _dw.dwfl_module_getsrc(module, address)
        file = _text(source and _dw.dwfl_lineinfo(source, None, byref(line), None, None, None))
        innermost, *callers = [*_inlined_at(module, address), frame.function]
        placed = Frame(innermost, file, line.value, library)
        return [placed, *(Frame(name, library=library) for name in callers)]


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
    is_mangled = plain.startswith(b"_Z")
    return _text((is_mangled and _dw.__cxa_demangle(plain, None, None, byref(c_int()))) or plain)


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")

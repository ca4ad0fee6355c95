"""Unwinds past a signal's frame on aarch64, whose kernel gives libdw nothing to do it by.

Linux 5.8 took the unwind information of its signal trampoline away. So, as gdb and libgcc do, this
knows the trampoline by its code, and reads the interrupted registers from the stack.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_uint64, c_void_p
from typing import Any

# DWARF's number of the stack pointer.
SP = 31
# mov x8, __NR_rt_sigreturn; svc 0
_TRAMPOLINE = bytes.fromhex("681180d2 010000d4")
# The offset in `struct rt_sigframe`: after `siginfo`, the head of `ucontext` and the fault address.
_REGISTERS_AT = 128 + 176 + 8
# x0 to x30, sp and pc.
_REGISTERS = struct.Struct("33Q")
# Pointer authentication signs a return address in the bits above these.
_ADDRESS_BITS = 2**48 - 1

_NextThread = CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_void_p))
_ReadMemory = CFUNCTYPE(c_bool, c_void_p, c_uint64, POINTER(c_uint64), c_void_p)
_SetRegisters = CFUNCTYPE(c_bool, c_void_p, c_void_p)


class InterruptedThread:
    """Poses to libdw as a process with one thread, whose registers a signal has saved."""

    def __init__(self, libdw: Any, pid: int) -> None:
        self._libdw, self._pid = libdw, pid
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self._registers: Sequence[int] = ()
        self._functions = (
            _NextThread(self._next_thread),
            None,
            _ReadMemory(self._read_word),
            _SetRegisters(self._set_registers),
        )
        # `Dwfl_Thread_Callbacks`, whose other members are optional.
        addresses = [ctypes.cast(it, c_void_p) if it else c_void_p() for it in self._functions]
        self.callbacks = (c_void_p * 6)(*addresses)

    def close(self) -> None:
        os.close(self._memory)

    def is_trampoline(self, address: int) -> bool:
        return self._read(address, len(_TRAMPOLINE)) == _TRAMPOLINE

    def take_registers(self, signal_frame: int) -> bool:
        data = self._read(signal_frame + _REGISTERS_AT, _REGISTERS.size)
        if len(data) < _REGISTERS.size:
            return False
        self._registers = [value & _ADDRESS_BITS for value in _REGISTERS.unpack(data)]
        return True

    def _read(self, address: int, size: int) -> bytes:
        with contextlib.suppress(OSError, OverflowError):
            os.lseek(self._memory, address, os.SEEK_SET)
            return os.read(self._memory, size)
        return b""

    def _next_thread(self, _: object, __: object, previous: Any) -> int:
        is_first, previous[0] = not previous[0], 1
        return self._pid if is_first else 0

    def _read_word(self, _: object, address: int, result: Any, __: object) -> bool:
        data = self._read(address, 8)
        result[0] = int.from_bytes(data, "little") & _ADDRESS_BITS
        return len(data) == 8

    def _set_registers(self, thread: int, _: object) -> bool:
        *general, pc = self._registers
        self._libdw.dwfl_thread_state_register_pc(thread, pc)
        words = (c_uint64 * len(general))(*general)
        return bool(self._libdw.dwfl_thread_state_registers(thread, 0, len(general), words))

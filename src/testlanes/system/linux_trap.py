"""Holds a process at a signal, before that signal's handler runs, until the runner lets it go.

The trap is a few instructions in front of the handler. They send the signal's number to the runner,
wait for an answer, and jump to the handler. The kernel stops the whole process as the number
arrives, because the runner's end of the socket asks for that. So a process is held only while the
runner has that end, and no file system takes part.

The trap is machine code because no Python may run in a crashed process, and faulthandler cannot do
the job: its first step gives the signal its default action back (CPython 3.10 to 3.14), so a second
thread that faults, as in an OpenMP loop, kills the process before anything is written.
"""

import contextlib
import ctypes
import fcntl
import functools
import mmap
import os
import signal
import socket
import struct
import sys
from collections.abc import Iterable

from testlanes.system.interface import Catch, Trap, TrapLine, TrapListener

assert sys.platform == "linux"

# The code is followed, at this offset, by three words: `message`, `&state` and `handler`.
# `state` is the pid that owns the trap and its socket. Any other process, such as a fork, passes.
_WORDS_AT = 128
_X86_64 = (
    "f30f1efa"  #              endbr64
    "55 4889e5"  #             push rbp; mov rbp, rsp     a frame, so that it can be unwound
    "57 56 52"  #              push rdi; push rsi; push rdx
    "ff356f000000"  #          push [message]
    "b827000000 0f05"  #       getpid()
    "4c8b0569000000"  #        mov r8, [&state]
    "493b00 752f"  #           cmp rax, [r8]; jne done
    "498b7808 4889e6"  #       mov rdi, [r8 + 8]; mov rsi, rsp
    "ba01000000"  #            mov edx, 1
    "41ba00400000"  #          mov r10d, MSG_NOSIGNAL
    "4531c0 4531c9"  #         xor r8d, r8d; xor r9d, r9d
    "b82c000000 0f05"  #       sendto(socket, &message, 1, MSG_NOSIGNAL, 0, 0)
    "4883f801 750a"  #         cmp rax, 1; jne done
    "31c0 0f05"  #       wait: read(socket, &message, 1)
    "4883f8fc 74f6"  #         cmp rax, -EINTR; je wait
    "58 5a 5e 5f 5d"  #  done: pop rax; pop rdx; pop rsi; pop rdi; pop rbp
    "ff2532000000"  #          jmp [handler]
)
_AARCH64 = (
    "5f2403d5"  #                bti c
    "fd7bbfa9 fd030091"  #       stp x29, x30, [sp, -16]!; mov x29, sp
    "e007bea9"  #                stp x0, x1, [sp, -32]!
    "89030058 e22701a9"  #       ldr x9, message; stp x2, x9, [sp, 16]
    "881580d2 010000d4"  #       getpid()
    "49030058 2a2540a9"  #       ldr x9, &state; ldp x10, x9, [x9]
    "1f000aeb 01020054"  #       cmp x0, x10; b.ne done
    "e00309aa e1630091"  #       mov x0, x9; add x1, sp, 24
    "220080d2 030088d2"  #       mov x2, 1; mov x3, MSG_NOSIGNAL
    "040080d2 050080d2"  #       mov x4, 0; mov x5, 0
    "c81980d2 010000d4"  #       sendto(socket, &message, 1, MSG_NOSIGNAL, 0, 0)
    "1f0400f1 c1000054"  #       cmp x0, 1; b.ne done
    "e00309aa"  #          wait: mov x0, x9
    "e80780d2 010000d4"  #       read(socket, &message, 1)
    "1f1000b1 80ffff54"  #       cmn x0, EINTR; b.eq wait
    "e20b40f9 e007c2a8"  # done: ldr x2, [sp, 16]; ldp x0, x1, [sp], 32
    "fd7bc1a8"  #                ldp x29, x30, [sp], 16
    "d0000058 00021fd6"  #       ldr x16, handler; br x16
)
_CODE = {"x86_64": _X86_64, "aarch64": _AARCH64}
# The bit that a message sets, beside the signal's number, if the signal is sure to kill.
_FATAL = 0x80
# `struct sigaction` of glibc and musl, with room to spare. Its first word is the handler.
_Action = ctypes.c_size_t * 32
_State = ctypes.c_long * 2
_CREDENTIALS = struct.Struct("iII")
# Seconds. The runner reads its listener ten times a second.
_CONNECT_TIMEOUT = 5
_LONGEST_LABEL = 8192


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = libc.malloc.restype = ctypes.c_ssize_t
    return libc


def signal_handlers(numbers: Iterable[int]) -> dict[int, int]:
    return {number: _action_of(number)[0] for number in numbers}


def _action_of(number: int) -> "ctypes.Array[ctypes.c_size_t]":
    action = _Action()
    _libc().sigaction(number, None, action)
    return action


class LinuxTrap(Trap):
    def __init__(self) -> None:
        is_64_bit = sys.maxsize > 2**32
        self._code = bytes.fromhex(_CODE.get(os.uname().machine, "")) if is_64_bit else b""
        # The state, like the code, is never freed, since a signal may come while Python shuts down.
        self._state = _State.from_address(_libc().malloc(ctypes.sizeof(_State)))
        self._state[0] = 0
        self._addresses: dict[tuple[int, int], int] = {}

    def connect(self, address: str, label: str) -> bool:
        if not self._code:
            return False
        own_end, runner_end = socket.socketpair()
        with own_end, runner_end, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
            own_end.setblocking(True)
            runner_end.setblocking(False)
            fcntl.fcntl(runner_end, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(runner_end, fcntl.F_SETSIG, signal.SIGSTOP)
            listener.settimeout(_CONNECT_TIMEOUT)
            listener.connect(f"\0{address}")
            socket.send_fds(listener, [os.fsencode(label)], [runner_end.fileno()])
            # This comes last: from now on, closing `own_end` after a failure would stop us.
            fcntl.fcntl(runner_end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
            self._state[:] = [os.getpid(), own_end.detach()]
        return True

    def set_before_handler(self, number: int, is_fatal: bool) -> None:
        action = _action_of(number)
        handler, message = action[0], number | (_FATAL if is_fatal else 0)
        if handler in (signal.SIG_DFL, signal.SIG_IGN) or handler in self._addresses.values():
            return
        if (message, handler) not in self._addresses:
            self._addresses[message, handler] = self._load(message, handler)
        if address := self._addresses[message, handler]:
            action[0] = address
            _libc().sigaction(number, action, None)

    def _load(self, message: int, handler: int) -> int:
        """Returns the address of a new copy of the code, or 0 if no new code may run here."""
        words = struct.pack("3Q", message, ctypes.addressof(self._state), handler)
        code = self._code.ljust(_WORDS_AT, b"\0") + words
        size, flags = ctypes.c_size_t(len(code)), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        writable, runnable = mmap.PROT_READ | mmap.PROT_WRITE, mmap.PROT_READ | mmap.PROT_EXEC
        address: int = _libc().mmap(None, size, writable, flags, -1, ctypes.c_long(0))
        if address == -1:
            return 0
        ctypes.memmove(address, code, len(code))
        # On aarch64, this also has the kernel bring the instruction cache up to date.
        return 0 if _libc().mprotect(ctypes.c_void_p(address), size, runnable) else address


class _Line(TrapLine):
    def __init__(self, descriptor: int, pid: int, label: str) -> None:
        self.descriptor, self.pid, self.label = descriptor, pid, label

    def catches(self) -> list[Catch]:
        try:
            messages = os.read(self.descriptor, 4096)
        except BlockingIOError:
            return []
        except ConnectionError:
            messages = b""
        if not messages:
            raise EOFError
        return [Catch(message & ~_FATAL, bool(message & _FATAL)) for message in messages]

    def let_pass(self, threads: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self.descriptor, b"." * threads)

    def close(self) -> None:
        os.close(self.descriptor)


class LinuxTrapListener(TrapListener):
    def __init__(self) -> None:
        # The address is in the abstract namespace: no file, and no limit on a temp folder's length.
        self.address = f"run-tests-{os.urandom(16).hex()}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.setblocking(False)
        self._socket.bind(f"\0{self.address}")

    def new_lines(self) -> list[TrapLine]:
        lines: list[TrapLine] = []
        room = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(4)
        with contextlib.suppress(BlockingIOError):
            while True:
                flags = socket.MSG_CMSG_CLOEXEC
                label, extras, *_ = self._socket.recvmsg(_LONGEST_LABEL, room, flags)
                by_kind = {kind: data for _, kind, data in extras}
                pid, *_ = _CREDENTIALS.unpack(by_kind[socket.SCM_CREDENTIALS])
                for (descriptor,) in struct.iter_unpack("i", by_kind.get(socket.SCM_RIGHTS, b"")):
                    lines.append(_Line(descriptor, pid, os.fsdecode(label)))
        return lines

    def close(self) -> None:
        self._socket.close()

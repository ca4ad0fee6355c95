"""Windows 10 or later.

A test process imports this too, and the suite may bring a pywin32 of its own. So libraries are
imported where the runner uses them, and a test process calls what it needs through ctypes.
"""

import _winapi
import contextlib
import ctypes
import faulthandler
import functools
import io
import msvcrt
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from ctypes import wintypes
from pathlib import Path
from types import MappingProxyType
from typing import Any

from testlanes.system.interface import BINARY, Bell, GrowingFile, OwnProcess, System, Tree
from testlanes.system.shells import SHELLS

assert sys.platform == "win32"

_CREATE_SUSPENDED, _FILE_APPEND_DATA, _FILE_READ_ATTRIBUTES = 0x4, 0x4, 0x80
_SHARE_ALL, _OPEN_ALWAYS, _ERROR_LOCK_VIOLATION = 0x7, 4, 33
_NO_DIALOGS = (
    msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX | msvcrt.SEM_NOOPENFILEERRORBOX
)
# Locks are mandatory, so the locked byte lies beyond the text that names the holder.
_LOCKED_BYTE = 2**30
# A scanner or an indexer holds a new file for a moment.
_REPLACE_PAUSES = (0.05, 0.1, 0.25, 0.5, 1)
_ABORTED = 3
_STATUSES = {
    0x40000015: "FATAL_APP_EXIT",
    0x80000002: "DATATYPE_MISALIGNMENT",
    0x80000003: "BREAKPOINT",
    0xC0000005: "ACCESS_VIOLATION",
    0xC0000006: "IN_PAGE_ERROR",
    0xC0000008: "INVALID_HANDLE",
    0xC0000017: "NO_MEMORY",
    0xC000001D: "ILLEGAL_INSTRUCTION",
    0xC000008E: "FLOAT_DIVIDE_BY_ZERO",
    0xC0000094: "INTEGER_DIVIDE_BY_ZERO",
    0xC0000095: "INTEGER_OVERFLOW",
    0xC0000096: "PRIVILEGED_INSTRUCTION",
    0xC00000FD: "STACK_OVERFLOW",
    0xC0000135: "DLL_NOT_FOUND",
    0xC0000139: "ENTRYPOINT_NOT_FOUND",
    0xC000013A: "CONTROL_C_EXIT",
    0xC0000142: "DLL_INIT_FAILED",
    0xC0000374: "HEAP_CORRUPTION",
    0xC0000409: "STACK_BUFFER_OVERRUN",
    0xC0000417: "INVALID_CRUNTIME_PARAMETER",
    0xC0000602: "FAIL_FAST_EXCEPTION",
    0xE06D7363: "UNHANDLED_CPP_EXCEPTION",
}
_EXPLANATIONS = {
    _ABORTED: "That is also the code of abort()",
    0xC0000409: "That is also the status of abort(), and of any other fast fail",
}

# Our own copy, so that the types given here do not reach the suite's.
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateEventW.restype = _kernel32.CreateJobObjectW.restype = wintypes.HANDLE
_Callback = ctypes.WINFUNCTYPE(None, ctypes.c_void_p, wintypes.BOOLEAN)


class _Job(Tree):
    """A Job Object, whose processes die when its handle is closed, as at the runner's death."""

    def __init__(self, popen: "subprocess.Popen[bytes]") -> None:
        import psutil
        import win32job

        super().__init__(popen)
        self._process: int = popen._handle  # type: ignore[attr-defined]
        self._job = _new_job()
        win32job.AssignProcessToJobObject(self._job, self._process)
        psutil.Process(popen.pid).resume()

    def members(self) -> list[int]:
        import win32job

        kind = win32job.JobObjectBasicProcessIdList
        return list(win32job.QueryInformationJobObject(self._job, kind)) if self._job else []

    def peak_memory(self) -> int:
        import win32process

        return int(win32process.GetProcessMemoryInfo(self._process)["PeakWorkingSetSize"])

    def kill(self) -> None:
        import win32job

        win32job.TerminateJobObject(self._job, 1)

    def close(self) -> None:
        self._job.Close()


def _new_job() -> Any:
    import win32job

    job: Any = win32job.CreateJobObject(None, "")  # type: ignore[func-returns-value]
    kind = win32job.JobObjectExtendedLimitInformation
    limits = win32job.QueryInformationJobObject(job, kind)
    limits["BasicLimitInformation"]["LimitFlags"] = (
        win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        # Without this, Windows Error Reporting would hold a crashed process until a click.
        | win32job.JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION
    )
    win32job.SetInformationJobObject(job, kind, limits)
    return job


@functools.cache
def _bind_children_to_the_runner() -> None:
    """Puts the runner in a job, which holds each child from its birth, before it has its own."""
    import win32api
    import win32job

    job = _new_job()
    win32job.AssignProcessToJobObject(job, win32api.GetCurrentProcess())
    # Python must never close the job: that would end the runner, with exit code 0.
    job.Detach()
    msvcrt.SetErrorMode(_NO_DIALOGS)


class _PolledFile(Bell):
    def __init__(self, path: str) -> None:
        super().__init__(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | BINARY))
        self._rings = GrowingFile(self._descriptor, closefd=False)
        self._sleep = time.sleep

    def wait(self) -> None:
        while not self._rings.read_new(1):
            self._sleep(0.005)


def _own_handle() -> wintypes.HANDLE:
    return wintypes.HANDLE(_winapi.GetCurrentProcess())


class _WindowsProcess(OwnProcess):
    _job: wintypes.HANDLE | None = None

    def count_children(self) -> None:
        """Enters a new job, since Wine 8 does not tell a process about the one that it is in."""
        job = wintypes.HANDLE(_kernel32.CreateJobObjectW(None, None))
        if not _kernel32.AssignProcessToJobObject(job, _own_handle()):
            raise ctypes.WinError(ctypes.get_last_error())
        self._job = job

    def has_had_children(self) -> bool:
        # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION: four times, page faults, and then TotalProcesses.
        account, kind = (wintypes.DWORD * 12)(), 1
        room = ctypes.sizeof(account)
        if not _kernel32.QueryInformationJobObject(self._job, kind, account, room, None):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(account[9]) > 1

    def mapped_files(self) -> set[str]:
        modules, size = (wintypes.HMODULE * 2**14)(), wintypes.DWORD()
        room = ctypes.sizeof(modules)
        if not _kernel32.K32EnumProcessModules(_own_handle(), modules, room, ctypes.byref(size)):
            raise ctypes.WinError(ctypes.get_last_error())
        count = size.value // ctypes.sizeof(wintypes.HMODULE)
        return {_winapi.GetModuleFileName(module) for module in modules[:count] if module}


class Windows(System):
    own = _WindowsProcess()
    shell = SHELLS["powershell"]
    stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
    lacks = MappingProxyType(
        {
            "fork": "Windows cannot fork, so each process is spawned, and nothing is preloaded",
            "native-stacks": "they are read only on Linux",
            "signal-timeouts": "Windows has no SIGALRM, which the timeout method `signal` needs",
            "wrapper": "on Windows, a crash in Python's shutdown is seen only if the wrapper "
            "passes the exit status on",
        }
    )

    def start(
        self,
        command: Sequence[str],
        cwd: str | None,
        env: Mapping[str, str] | None,
        log: str | None,
    ) -> Tree:
        _bind_children_to_the_runner()
        env = dict(os.environ if env is None else env)
        # Names have no case here, and of two spellings a process would see either.
        env = {name.upper(): value for name, value in env.items()}
        command = [_resolve_program(command[0], cwd, env), *command[1:]]
        with contextlib.ExitStack() as stack:
            output = stack.enter_context(open(self.open_log(log), "wb")) if log else None
            popen = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL if log else None,
                stdout=output,
                stderr=output,
                # The child is suspended until it is in its job. With a hidden console of its own,
                # it gets no Ctrl-C or Ctrl-Break of ours, and we get none that a test sends.
                creationflags=_CREATE_SUSPENDED | (subprocess.CREATE_NO_WINDOW if log else 0),
            )
        return _Job(popen)

    def open_log(self, path: str) -> int:
        # O_APPEND is only the C runtime's habit, which other processes do not inherit.
        access = _FILE_APPEND_DATA | _FILE_READ_ATTRIBUTES | _winapi.SYNCHRONIZE
        _kernel32.CreateFileW.restype = ctypes.c_ssize_t
        # `_winapi.CreateFile` takes only ANSI names before Python 3.12.
        handle = _kernel32.CreateFileW(path, access, _SHARE_ALL, None, _OPEN_ALWAYS, 0, None)
        if handle == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_APPEND | os.O_NOINHERIT)

    def install_request_handlers(self, stacks: int) -> None:
        """Has the system's own pool wait for each request, so that tests see no thread of ours."""
        dump, send = faulthandler.dump_traceback, signal.raise_signal
        self._answers: dict[str, Any] = {
            "stacks": _Callback(lambda *_: dump(stacks, all_threads=True)),
            "interrupt": _Callback(lambda *_: send(signal.SIGINT)),
            # The other two need the GIL. faulthandler's handler of SIGABRT does not.
            "abort": ctypes.CDLL("ucrtbase")["raise"],
        }
        for request, answer in self._answers.items():
            event = _kernel32.CreateEventW(None, False, False, _event_name(os.getpid(), request))
            _kernel32.RegisterWaitForSingleObject(
                ctypes.byref(wintypes.HANDLE()),
                wintypes.HANDLE(event),
                answer,
                ctypes.c_void_p(signal.SIGABRT),
                wintypes.ULONG(_winapi.INFINITE),
                0,
            )
        for stream in (sys.stdout, sys.stderr):
            # Uses UTF-8, as on a console. For a file, Python would take the ANSI code page.
            if isinstance(stream, io.TextIOWrapper) and not os.environ.get("PYTHONIOENCODING"):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)

    def ask_for_stacks(self, pid: int) -> None:
        _send_request(pid, "stacks")

    def insist_on_stacks(self, pid: int) -> None:
        _send_request(pid, "abort")

    def interrupt(self, pid: int) -> None:
        _send_request(pid, "interrupt")

    def cause_of_death(self, returncode: int) -> str | None:
        # Above this range lie the negative codes that a program chose, such as exit(-1).
        is_error_status = 0xC0000000 <= returncode < 0xF0000000
        return _STATUSES.get(returncode, f"status 0x{returncode:X}" if is_error_status else None)

    def explain(self, returncode: int) -> str:
        return _EXPLANATIONS.get(returncode, "")

    def bell(self, path: str, create: bool = False) -> Bell:
        return _PolledFile(path)

    def try_lock(self, descriptor: int, is_shared: bool = False) -> bool:
        import pywintypes
        import win32con
        import win32file

        flags = win32con.LOCKFILE_FAIL_IMMEDIATELY
        flags |= 0 if is_shared else win32con.LOCKFILE_EXCLUSIVE_LOCK
        place = pywintypes.OVERLAPPED()
        place.Offset = _LOCKED_BYTE
        try:
            win32file.LockFileEx(msvcrt.get_osfhandle(descriptor), flags, 1, 0, place)
        except pywintypes.error as error:
            if error.winerror != _ERROR_LOCK_VIOLATION:
                raise ctypes.WinError(error.winerror) from None
            return False
        return True

    def replace_file(self, draft: Path, path: Path) -> None:
        for pause in _REPLACE_PAUSES:
            with contextlib.suppress(PermissionError):
                draft.replace(path)
                return
            time.sleep(pause)
        try:
            draft.replace(path)
        except PermissionError as error:
            raise OSError(error.errno, "it is open in another program, or read-only") from None

    def link_folder(self, link: Path, folder: Path) -> None:
        # Unlike a symbolic link, a junction needs no privilege.
        with contextlib.suppress(FileNotFoundError):
            link.rmdir()
        try:
            _winapi.CreateJunction(str(folder), str(link))
        except OSError:
            # Where the file system has no junctions, the call leaves an empty folder.
            link.rmdir()
            raise

    def is_ours(self, path: Path) -> bool:
        """Always true, since each user has a temp folder of their own."""
        return True

    def terminal_restorer(self) -> Callable[[], None]:
        console = wintypes.HANDLE(_winapi.GetStdHandle(_winapi.STD_INPUT_HANDLE))
        mode = wintypes.DWORD()
        if not _kernel32.GetConsoleMode(console, ctypes.byref(mode)):
            return lambda: None
        return lambda: _kernel32.SetConsoleMode(console, mode)


def _resolve_program(name: str, cwd: str | None, env: dict[str, str]) -> str:
    real_python: str = sys._base_executable  # type: ignore[attr-defined]
    if name == sys.executable != real_python:
        # A virtual environment's python.exe only starts the real one, whose pid we need.
        # multiprocessing does the same (bpo-35797).
        env["__PYVENV_LAUNCHER__"] = name
        return real_python
    # CreateProcess looks on our own PATH, from our own folder, and only for an .exe.
    from_cwd = os.path.join(cwd or "", name) if os.path.dirname(name) else name
    return shutil.which(from_cwd, path=env.get("PATH")) or name


def _event_name(pid: int, request: str) -> str:
    return f"Local\\run-tests-{pid}-{request}"


def _send_request(pid: int, request: str) -> None:
    import pywintypes
    import win32event

    # The process may have ended, or not have made its events yet.
    with contextlib.suppress(pywintypes.error):
        name = _event_name(pid, request)
        win32event.SetEvent(win32event.OpenEvent(win32event.EVENT_MODIFY_STATE, False, name))

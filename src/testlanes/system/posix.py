"""What Linux and macOS have in common."""

import contextlib
import faulthandler
import fcntl
import os
import resource
import signal
import subprocess
import sys
import termios
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from testlanes.system.interface import Bell, OwnProcess, System, Tree
from testlanes.system.shells import SHELLS

assert sys.platform != "win32"


class PosixProcess(OwnProcess):
    def has_had_children(self) -> bool:
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt > 0

    def has_timer(self) -> bool:
        kinds = signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF
        return any(signal.getitimer(kind)[0] for kind in kinds)


class _Session(Tree):
    def kill(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.popen.pid, signal.SIGKILL)


class _Pipe(Bell):
    def __init__(self, path: str) -> None:
        # The pipe is opened at both ends, so that it never waits for a peer, nor sees an end.
        super().__init__(os.open(path, os.O_RDWR))
        self.descriptors = [self._descriptor]

    def wait(self) -> None:
        self._read(self._descriptor, 1)


class Posix(System):
    own = PosixProcess()
    shell = SHELLS["sh"]
    stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    _stack_signal: int = signal.SIGUSR2

    def start(
        self,
        command: Sequence[str],
        cwd: str | None,
        env: Mapping[str, str] | None,
        log: str | None,
    ) -> Tree:
        if log is None:
            return Tree(subprocess.Popen(command, cwd=cwd, env=env))
        with open(log, "ab") as output:
            popen = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # The child gets no Ctrl-C, and we can kill its group.
            )
        return _Session(popen)

    def open_log(self, path: str) -> int:
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)

    def install_request_handlers(self, stacks: int) -> None:
        faulthandler.register(self._stack_signal, stacks, all_threads=True)

    def ask_for_stacks(self, pid: int) -> None:
        os.kill(pid, self._stack_signal)

    def interrupt(self, pid: int) -> None:
        os.kill(pid, signal.SIGINT)

    def dump_stacks_when_terminated(self, descriptor: int) -> None:
        faulthandler.register(signal.SIGTERM, descriptor, all_threads=True, chain=True)

    def cause_of_death(self, returncode: int) -> str | None:
        if returncode >= 0:
            return None
        try:
            return signal.Signals(-returncode).name
        except ValueError:
            return f"signal {-returncode}"

    def explain(self, returncode: int) -> str:
        if returncode != -signal.SIGKILL:
            return ""
        return (
            "That is often the kernel, when memory runs out: see `dmesg`, lower --jobs, "
            "or set --memory-limit or --memory-budget"
        )

    def bell(self, path: str, create: bool = False) -> Bell:
        if create:
            os.mkfifo(path)
        return _Pipe(path)

    def try_lock(self, descriptor: int, is_shared: bool = False) -> bool:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def link_folder(self, link: Path, folder: Path) -> None:
        draft = link.with_name(f".{link.name}-{os.getpid()}")
        draft.symlink_to(folder.relative_to(link.parent))
        draft.replace(link)

    def is_ours(self, path: Path) -> bool:
        return path.stat().st_uid == os.getuid()

    def terminal_restorer(self) -> Callable[[], None]:
        try:
            mode = termios.tcgetattr(0)
        except termios.error:
            return lambda: None

        def restore() -> None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, mode)

        return restore

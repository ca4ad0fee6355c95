"""Sets a test process up so that the runner sees its crash, and its forks leave their stacks."""

import contextlib
import os

from testlanes.child.protocol import Request, TrapOrder
from testlanes.child.recording.fault_handler import FaultHandler
from testlanes.features.stacks import CHILD_DUMPS, QUESTIONS
from testlanes.system import forks, system
from testlanes.system.interface import Trap

# Bound now, because tests replace them.
_open, _close, _dup2, _fstat, _getpid = os.open, os.close, os.dup2, os.fstat, os.getpid


def prepare_for_crashes(request: Request, stacks: int) -> FaultHandler:
    """Switches on faulthandler, which reports to the descriptor `stacks`, and sets the trap."""
    order, folder = request.trap, request.folder
    handler = FaultHandler(stacks, _connected(order, folder) if order else None)
    handler.switch_on()
    if request.runs_tests:
        for name in (QUESTIONS, CHILD_DUMPS):
            os.mkdir(os.path.join(folder, name))
        if "fork" not in system.lacks:
            _follow_forks(handler, order, folder)
    return handler


def set_trap_in_a_worker(runner: int, address: str, folder: str, stacks: int) -> None:
    """Sets the trap in an interpreter that multiprocessing has started, under `child-stacks`."""
    order = TrapOrder(runner, address, holds_children=True)
    handler = FaultHandler(stacks, _connected(order, folder))
    handler.switch_on()
    _follow_forks(handler, order, folder)


def _connected(order: TrapOrder, folder: str) -> Trap | None:
    """Returns a trap that is connected, or None where the runner could not read this process."""
    with contextlib.suppress(OSError):
        trap = system.own.new_trap() if system.own.let_itself_be_read_by(order.runner) else None
        if trap and trap.connect(order.address, folder):
            return trap
    return None


def _follow_forks(handler: FaultHandler, order: TrapOrder | None, folder: str) -> None:
    """Gives each fork's faulthandler a file of its own, behind the same descriptor."""
    stacks = handler.descriptor
    inode = _fstat(stacks).st_ino

    def in_a_fork() -> None:
        nonlocal inode
        # A test may have closed the descriptor, or have taken sockets or the file system away.
        with contextlib.suppress(Exception):
            if _fstat(stacks).st_ino == inode:
                own = _open(f"{folder}/{CHILD_DUMPS}/{_getpid()}", os.O_WRONLY | os.O_CREAT, 0o666)
                _dup2(own, stacks, inheritable=False)
                _close(own)
                inode = _fstat(stacks).st_ino
            if order and handler.trap:
                system.own.let_itself_be_read_by(order.runner)
                if order.holds_children:
                    handler.trap.connect(order.address, folder)

    forks.in_each_fork(in_a_fork)

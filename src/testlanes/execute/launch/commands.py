"""Runs a user's or a vendor's command under a deadline."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

from testlanes.child.protocol import KEPT_CHARACTERS, head_and_tail
from testlanes.model.control import TICK, CommandResult, Control, StopLevel
from testlanes.model.wording import limit_text
from testlanes.system import Tree, system


def find_program(name: str, *folders: str, path: str | None = None) -> str | None:
    """Returns a program's path. A name with a slash is sought in `folders`, any other on PATH."""
    if not os.path.dirname(name):
        return shutil.which(name, path=path)
    return next(filter(None, (shutil.which(os.path.join(it, name)) for it in folders)), None)


def run_command(
    command: Sequence[str],
    *,
    limit: float,
    control: Control,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    killed_at: StopLevel = StopLevel.STOP,
) -> CommandResult:
    shown = system.shell.join(command)
    with tempfile.TemporaryDirectory(prefix="run-tests-", ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "output")
        try:
            tree = system.start(command, cwd, env, path)
        except OSError as error:
            return CommandResult(shown, "", f"it could not be started: {error.strerror}")
        with contextlib.closing(tree):
            failure = _wait(tree, limit, lambda: control.level >= killed_at)
        text = head_and_tail(path, KEPT_CHARACTERS // 2).decode(errors="replace")
    return CommandResult(shown, text, failure)


def _wait(tree: Tree, limit: float, is_stopped: Callable[[], bool]) -> str:
    began = time.monotonic()
    failure = f"it did not end within {limit_text(limit)}"
    while not is_stopped() and (not limit or time.monotonic() - began < limit):
        try:
            code = tree.popen.wait(TICK)
        except subprocess.TimeoutExpired:
            continue
        return f"it exited with code {code}" if code else ""
    tree.kill()
    try:
        tree.popen.wait(5)
    except subprocess.TimeoutExpired:
        failure += ", and could not be killed"
    return failure

"""Runs a user's or a vendor's command under a deadline."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence

from testlanes import system
from testlanes.child.protocol import KEPT_CHARACTERS, head_and_tail
from testlanes.model.control import TICK, CommandResult, Control, StopLevel
from testlanes.model.wording import limit_text


def find_program(name: str, *folders: str, path: str | None = None) -> str | None:
    """One with a slash is sought from each of the folders, and another on the path."""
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
) -> CommandResult:
    shown = shlex.join(command)
    with tempfile.TemporaryDirectory(prefix="run-tests-") as folder:
        path = os.path.join(folder, "output")
        try:
            with open(path, "ab") as output:
                process = subprocess.Popen(
                    command,
                    cwd=cwd,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # so that its children can be killed with it
                )
        except OSError as error:
            return CommandResult(shown, "", f"it could not be started: {error.strerror}")
        failure = _wait(process, limit, control)
        text = head_and_tail(path, KEPT_CHARACTERS // 2).decode(errors="replace")
    return CommandResult(shown, text, failure)


def _wait(process: "subprocess.Popen[bytes]", limit: float, control: Control) -> str:
    began = time.monotonic()
    failure = f"it did not end within {limit_text(limit)}"
    while control.level < StopLevel.STOP and (not limit or time.monotonic() - began < limit):
        try:
            code = process.wait(TICK)
        except subprocess.TimeoutExpired:
            continue
        return f"it exited with code {code}" if code else ""
    system.kill_group(process.pid)
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        failure += ", and could not be killed"
    return failure

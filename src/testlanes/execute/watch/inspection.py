"""The inspector of a process, which the watchdog asks what is known of a hang or a crash."""

import functools
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from testlanes.child.protocol import Request
from testlanes.execute.facts.evidence import Evidence
from testlanes.execute.launch.process import Process
from testlanes.model.control import RunCommand
from testlanes.model.placeholders import fill, placeholders_in
from testlanes.model.results import CaseResult
from testlanes.model.settings import Settings
from testlanes.system import system
from testlanes.system.interface import TrapListener


@dataclass(frozen=True, kw_only=True)
class Hang:
    """What was seen of a process that does not end, and of its descendants."""

    report: str = ""
    # If the report lacks Python's stacks, the process has to be asked to dump them.
    has_python_stacks: bool = False
    # The process that is stuck, and the innermost function of the user's own code there.
    process: str = ""
    function: str = ""

    def added_to(self, message: str) -> str:
        return f"{message}: {self.process} was in {self.function}" if self.function else message


@dataclass(frozen=True)
class InspectedProcess:
    """What an inspector is given. `values` fill the placeholders in `on-hang` and `on-crash`."""

    process: Process
    request: Request
    evidence: Evidence
    traps: TrapListener
    settings: Settings
    values: Mapping[str, str]
    run_command: RunCommand


class Inspector:
    """Runs `on-hang`, and reads no stacks. Test processes get the subclass in `features/stacks`."""

    def __init__(self, inspected: InspectedProcess) -> None:
        self._inspected, self._settings = inspected, inspected.settings
        self._process, self._evidence = inspected.process, inspected.evidence
        self._has_seen_a_crash = self.has_ended_children = False
        # The innermost function of the user's own code, in a pytest process that has crashed.
        self.crashed_in = ""
        # The name of a signal that a pytest process has got, and that is sure to kill it.
        self.fatal_signal = ""

    def poll(self, may_read: bool = True) -> None:
        """Lets each waiting process go on. With `may_read`, its stacks are read first."""

    def close(self) -> None:
        """Stops inspecting."""

    def at_a_hang(self) -> Hang:
        """Inspects a process that has hung, before it is killed."""
        pids = self._pytest_pids() or [self._process.pid]
        outputs = [self._run(self._settings.on_hang, pid) for pid in pids]
        return Hang(report="\n\n".join(filter(None, outputs)))

    def at_an_interrupt(self, limit: float) -> Hang:
        """Inspects a process that is about to be interrupted, for at most `limit` seconds."""
        return Hang()

    def after_a_crash(self) -> str:
        """Returns why a crash that no trap caught has no native stack, and `on-crash`'s output."""
        if self._has_seen_a_crash or not self._inspected.request.runs_tests:
            return ""
        why = why_no_native_stacks() or "the signal did not reach Python's fault handler"
        if self._settings.pdb:
            why = "under --pdb, a process is not held for one. Run the test without --pdb"
        if "pid" in placeholders_in(*self._settings.on_crash):
            return f"No native stack, and no on-crash: {why}."
        return f"No native stack: {why}.\n\n{self._run(self._settings.on_crash, 0)}".strip()

    def revised(self, key: str, test: CaseResult) -> CaseResult:
        """Returns the test's result, with what was seen of its hang or its children's crashes."""
        return test

    def _pytest_pids(self) -> list[int]:
        return self._evidence.pytest_pids(self._process.pid)

    def _run(self, command: Sequence[str], pid: int) -> str:
        values = {**self._inspected.values, "pid": str(pid)}
        words = [fill(word, values) for word in command]
        return str(self._inspected.run_command(words)) if words else ""


@functools.cache
def why_no_native_stacks() -> str:
    if why := system.lacks.get("native-stacks"):
        return why
    return "" if importlib.util.find_spec("pystack") else "pystack is not installed"

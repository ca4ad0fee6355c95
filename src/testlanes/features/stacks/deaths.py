"""What is known of the children that a signal has killed, and what a failed test says of them."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import psutil

from testlanes.child.protocol import clip
from testlanes.execute.facts.evidence import Evidence, shortened_dump, text_of
from testlanes.execute.watch.inspection import why_no_native_stacks
from testlanes.features.stacks import CHILD_DIED, CHILD_DUMPED, CHILD_DUMPS, rendering
from testlanes.features.stacks.frames import frames_in_dump, own_function
from testlanes.model.plan import Plan
from testlanes.model.results import CaseResult, RunResult
from testlanes.model.wording import signal_name

# faulthandler's name for each signal. Python 3.13 has put a hyphen into the last.
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}
_FIRST_LINE = re.compile(r"Fatal Python error: (.*)")
_WHY_NO_STACK = (
    "It left no stack: Python's fault handler did not get the signal. Another program has none, "
    "and a worker of torch's DataLoader replaces it: with num_workers=0 the crash has all frames."
)


@dataclass(frozen=True)
class Death:
    name: str
    signal: str
    function: str = ""
    stack: str = ""
    has_native_frames: bool = False


def deaths_in(evidence: Evidence, key: str) -> dict[int, Death]:
    """Returns the test's dead children by pid, from its journal and their faulthandler files."""
    journal, deaths = evidence.journal, {}
    for pid, name, number in journal.noted(key, CHILD_DIED):
        deaths[pid] = Death(f"{name[:100]} (pid {pid})", signal_name(number))
    dumps = dict(journal.noted(key, CHILD_DUMPED))
    if key in journal.open:
        # The test's process was cut short before it could move the dumps into the journal.
        dumps |= {pid: text_of(path) for pid, path in _dump_files(evidence)}
    for pid, dump in dumps.items():
        match = _FIRST_LINE.search(dump)
        if match and (signal := _SIGNALS.get(match[1])):
            death = deaths.get(pid, Death(f"a child process (pid {pid})", signal))
            stack = shortened_dump(dump[match.end() :])
            deaths[pid] = replace(death, function=own_function(frames_in_dump(stack)), stack=stack)
    return deaths


def with_deaths(test: CaseResult, deaths: Mapping[int, Death]) -> CaseResult:
    """Returns the result with the children's deaths added to its message and its detail."""
    texts = {f"{it.name}, killed by {it.signal}": _text_of(it) for it in deaths.values()}
    shapes = {name: re.sub(r"0x\w+", "", text) for name, text in texts.items()}
    first = max(deaths.values(), key=lambda it: (it.has_native_frames, bool(it.function)))
    where = f" in {first.function}" if first.function else ""
    headline, newline, rest = test.message.partition("\n")
    return replace(
        test,
        message=f"{headline} (a child was killed by {first.signal}{where}){newline}{rest}",
        detail=clip("\n\n".join(filter(None, [test.detail, rendering.by_process(texts, shapes)]))),
        function=test.function or first.function,
        lacks_child_stacks=bool(first.stack) and not first.has_native_frames,
    )


def child_stacks_hints(plan: Plan, run: RunResult) -> list[str]:
    """Returns the command that shows the native frames of crashed children, if it would help."""
    without = {(job.lane, job.path) for job in plan.jobs if not job.settings.child_stacks}
    files = [file for file in run.files if (file.lane, file.path) in without]
    would_help = any(
        test.lacks_child_stacks and test.outcome.is_red for file in files for test in file.tests
    )
    if not (would_help and run.rerun) or why_no_native_stacks():
        return []
    command = run.rerun.replace("run-tests", "run-tests --child-stacks", 1)
    return [f"for the native frames of a child that crashed: {command}"]


def remove_empty_dumps(evidence: Evidence) -> None:
    """Removes ended forks' empty files, which the test's process would scan after every test."""
    for pid, path in _dump_files(evidence):
        with contextlib.suppress(OSError):
            if not psutil.pid_exists(pid) and not os.path.getsize(path):
                os.remove(path)


def _text_of(death: Death) -> str:
    if death.stack:
        return death.stack
    return _WHY_NO_STACK if death.signal in _SIGNALS.values() else "It left no stack."


def _dump_files(evidence: Evidence) -> Iterator[tuple[int, str]]:
    for folder in (os.path.join(part.folder, CHILD_DUMPS) for part in evidence.parts):
        with contextlib.suppress(OSError):
            names = filter(str.isdecimal, os.listdir(folder))
            yield from ((int(name), os.path.join(folder, name)) for name in names)

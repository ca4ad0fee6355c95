"""How a process was cut short, by a kill, a crash or an early exit, and what takes the blame."""

import re
from dataclasses import replace

from testlanes.child.protocol import JOURNAL_CLOSED, JOURNAL_UNWRITABLE
from testlanes.execute.facts.journal import Journal, Trace
from testlanes.execute.facts.verdict import Ending
from testlanes.model.results import CaseResult, Fault, Outcome, Status
from testlanes.model.wording import limit_text
from testlanes.system import system

_LAST_LINES = 5
_CAPTURED_TITLE = re.compile(r"^--- Captured \w+ ---$", re.MULTILINE)
_EXPLAINED_EXITS = {
    JOURNAL_CLOSED: "the process closed file descriptors that pytest needs",
    JOURNAL_UNWRITABLE: "the process could not write its journal: is the temp folder's disk full?",
}


def abnormal_end(journal: Journal, ending: Ending) -> Fault | None:
    """Returns what cut the process short, in a test or outside any."""
    running, code = journal.running, ending.returncode
    if ending.lives_on and not running:
        return None
    if cause := ending.killed_for:
        if (function := ending.crashed_in) and cause.status is Status.CRASHED:
            cause = replace(cause, message=f"{cause.message}, in {function}", function=function)
        return replace(cause, detail=cause.detail + ending.stacks)
    if ending.lost_its_keeper:
        return _killed_with_its_keeper(journal, ending)
    if ending.cause_of_death:
        return _killed_by_a_signal(journal, ending)
    if journal.exit_code is None and not ending.lives_on:
        return _exited_early(journal, ending)
    if (explanation := _explanation(ending)) and code != journal.exit_code:
        message = f"the process exited with code {code}{place_suffix(journal)}{explanation}"
        return Fault(status=Status.CRASHED, message=message, detail=ending.stacks_or_log)
    if running:
        message = running.aborted or "pytest ended without finishing this test"
        return Fault(status=Status.ERROR, message=message, detail=ending.log_tail)
    return None


def place_suffix(journal: Journal) -> str:
    """Returns where the process is, to append to a message. In a test, that is nothing."""
    if journal.running:
        return ""
    if journal.collection is None and journal.exit_code is None:
        return " during start-up or collection"
    if journal.collection and len(journal.results) < journal.collection.to_run:
        return " outside any test"
    return " at exit"


def blame(test: Trace, cause: Fault, ending: Ending) -> tuple[dict[str, CaseResult], list[Fault]]:
    """Returns the result, by key, and the fault that come of an abnormal end in that test."""
    if cause.status is not Status.NOT_RUN:
        passed_a_wider_deadline = ending.forbids_restart and cause.status is Status.TIMEOUT
        return {test.key: _result(test, cause, ending)}, [cause] if passed_a_wider_deadline else []
    # The process was interrupted or evicted. A failure that the test has reported still counts.
    results = {test.key: test.failures[0]} if test.failures else {}
    if not ending.forbids_restart:
        return results, [cause]
    fault = replace(cause, message=f"{test.nodeid} was {cause.message}")
    return results or {test.key: _result(test, cause, ending)}, [fault]


def _result(test: Trace, cause: Fault, ending: Ending) -> CaseResult:
    failures = test.failures
    before = f" (after it had failed: {failures[0].message})" if failures else ""
    was_stopped = ending.forbids_restart and cause.status is not Status.CRASHED
    return CaseResult(
        nodeid=test.nodeid,
        outcome=Outcome(cause.status.value),
        duration=ending.time_in_test,
        message=cause.message + before,
        function=cause.function,
        detail="\n\n".join(filter(None, [*(it.detail for it in failures), cause.detail])),
        output="\n".join(filter(None, [test.output, ending.captured])),
        line=failures[0].line if failures else None,
        earlier=tuple(test.reruns),
        junit_attributes=tuple(test.junit_attributes.items()),
        is_stand_in=test.in_shared_teardown or was_stopped,
    )


def _killed_with_its_keeper(journal: Journal, ending: Ending) -> Fault:
    # A keeper that takes too long over the stacks of a test that has timed out is killed.
    if (running := journal.running) and running.timed_out_after is not None:
        message = f"timed out after {limit_text(running.timed_out_after)}, and had to be killed"
        return Fault(status=Status.TIMEOUT, message=message, detail=ending.stacks_or_log)
    message = f"killed{place_suffix(journal)}, because its parent process was"
    return Fault(status=Status.CRASHED, message=message)


def _killed_by_a_signal(journal: Journal, ending: Ending) -> Fault:
    where = place_suffix(journal)
    if function := ending.crashed_in:
        where = f"{where}, in {function}" if where else f" in {function}"
    message = f"killed by {ending.cause_of_death}{where}{_explanation(ending)}"
    detail = "\n\n".join(filter(None, [ending.stacks_or_log, ending.crash_note]))
    return Fault(status=Status.CRASHED, message=message, detail=detail, function=function)


def _exited_early(journal: Journal, ending: Ending) -> Fault:
    running, code, detail = journal.running, ending.returncode, ending.stacks_or_log
    if running and running.timed_out_after is not None:
        message = f"timed out after {limit_text(running.timed_out_after)}"
        return Fault(status=Status.TIMEOUT, message=message, detail=detail)
    if code in _EXPLAINED_EXITS:
        return Fault(status=Status.CRASHED, message=_EXPLAINED_EXITS[code], detail=detail)
    where, explanation = place_suffix(journal), _explanation(ending)
    # Outside a test, an exception that pytest does not catch ends the process in the same way.
    if running and not (explanation or ending.stacks):
        explanation = f": native code called exit({code}), or Python os._exit({code})"
        detail = _last_output(ending) + detail
    message = f"the process exited with code {code}{where}, before pytest had finished{explanation}"
    return Fault(status=Status.CRASHED, message=message, detail=detail)


def _explanation(ending: Ending) -> str:
    if ending.has_oom_kill:
        return ". The cgroup ran out of memory while it ran, and counted an OOM kill"
    text = system.explain(ending.returncode or 0)
    return f". {text}" if text else ""


def _last_output(ending: Ending) -> str:
    """Quotes the test's last lines: a library that exits on an error, as MuJoCo does, prints it."""
    streams = _CAPTURED_TITLE.split(ending.captured)
    lines = [f"  {line}\n" for text in streams for line in text.strip().splitlines()[-_LAST_LINES:]]
    return f"Its last output:\n{''.join(lines)}\n" if lines else ""

"""A run as one web page that needs no other file and no network.

The page carries the run as JSON, and the scripts in `page/` draw only the part that is in view.
"""

import base64
import hashlib
import json
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from html import escape
from importlib import resources
from string import Template

from testlanes.model.errors import SIGNAL_BASE, ExitCode
from testlanes.model.exit_code import all_problems
from testlanes.model.results import (
    SKIP_LIST,
    Attempt,
    CaseResult,
    Fault,
    FileResult,
    Outcome,
    RunResult,
    Status,
)
from testlanes.model.wording import counted, duration_text
from testlanes.report.text import one_line, printable

# In characters. A log or a text that is over its share keeps its head and its tail.
LOG_BUDGET = 8_000_000
LONGEST_LOG = 200_000
SMALLEST_LOG_SHARE = 2_000
TEXT_BUDGET = 12_000_000
LONGEST_TEXT = 50_000
SMALLEST_TEXT_SHARE = 200
LONGEST_LABEL = 2_000

_SCRIPTS = ("dom", "run", "details", "summary", "failures", "timeline", "table", "main")
_VERDICTS: dict[int, str] = {
    ExitCode.OK: "Passed",
    ExitCode.USAGE: "Nothing ran",
    ExitCode.INTERNAL: "Runner error",
    ExitCode.EMPTY: "No tests selected",
}
_STATUS_OF_TRY = {
    Outcome.TIMEOUT: Status.TIMEOUT,
    Outcome.CRASHED: Status.CRASHED,
    Outcome.ERROR: Status.ERROR,
    Outcome.FAILED: Status.FAILED,
    Outcome.NOT_RUN: Status.NOT_RUN,
    Outcome.FLAKY: Status.FLAKY,
    Outcome.SKIPPED: Status.SKIPPED,
}

_Data = dict[str, object]


def render_html(run: RunResult, read_log: Callable[[str], str]) -> str:
    """The page. `read_log` gives the text of an attempt's log, or "" if it is gone."""
    style = _asset("page.css")
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    data = json.dumps(_run_data(run, read_log), ensure_ascii=False, separators=(",", ":"))
    return Template(_asset("page.html")).substitute(
        verdict=_verdict(run.exit_code),
        tone="passed" if run.exit_code == ExitCode.OK else "failed",
        totals=escape(_totals(run)),
        style=style,
        style_hash=_policy_hash(style),
        script=script,
        script_hash=_policy_hash(script),
        # With no "<" in it, nothing in the data can end its element or open a comment.
        data=data.replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (resources.files("testlanes.report") / "page" / name).read_text(encoding="utf-8")


def _policy_hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _verdict(exit_code: int) -> str:
    return "Interrupted" if exit_code > SIGNAL_BASE else _VERDICTS.get(exit_code, "Failed")


def _totals(run: RunResult) -> str:
    counts = run.counts
    total = f"{counted(counts.total(), 'test')} in {counted(len(run.files), 'file')}"
    failures = sum(count for outcome, count in counts.items() if outcome.is_failure)
    subject = f"{failures:,} failed of {total}" if failures else total
    return f"{subject}, {duration_text(run.duration)}"


def _run_data(run: RunResult, read_log: Callable[[str], str]) -> _Data:
    files = sorted(run.files, key=lambda file: (file.status.rank, file.path, file.lane or ""))
    logs = _embedded_logs(files, read_log)
    limit = _text_limit([len(text) for file in files for text in _texts(file) if text])
    return {
        "duration": run.duration,
        "facts": _facts(run),
        "devices": [_label(device) for device in run.devices],
        "problems": [_clipped(problem.message, LONGEST_TEXT) for problem in all_problems(run)],
        "notes": [_clipped(note, LONGEST_TEXT) for note in run.notes],
        "coverage": printable(run.coverage),
        "warnings": [
            {
                "message": _clipped(warning.message, LONGEST_LABEL),
                "location": _label(warning.location),
                "nodeid": _label(warning.nodeid),
                "count": warning.count,
            }
            for warning in sorted(run.warnings, key=lambda warning: -warning.count)
        ],
        "leftOut": [
            {
                "path": _label(file.path),
                "lane": _label(file.lane or ""),
                "step": _label(file.step),
                "reason": _label(file.reason),
                "skipListed": file.step == SKIP_LIST,
            }
            for file in run.left_out
        ],
        "files": [_file_data(file, logs, limit) for file in files],
    }


def _facts(run: RunResult) -> list[tuple[str, str]]:
    facts = [
        ("Exit code", str(run.exit_code)),
        ("Started", run.started_at),
        ("Shard", f"{run.shard.index} of {run.shard.total}" if run.shard else ""),
        ("Lanes", ", ".join(lane.name for lane in run.lanes if lane.name)),
        ("Devices", ", ".join(run.devices)),
        ("Shutdown", "skipped (skip-shutdown)" if run.skip_shutdown else ""),
        ("Root", run.root),
        *(("Selection", selection) for selection in run.selections),
        *run.properties,
    ]
    return [(_label(name), _label(value)) for name, value in facts if value]


def _file_data(file: FileResult, logs: dict[str, str], limit: int) -> _Data:
    prefix = _shared_prefix(file.tests)
    return {
        "path": _label(file.path),
        "lane": _label(file.lane or ""),
        "status": file.status.value,
        "duration": round(file.duration, 3),
        "message": _clipped(file.message, limit),
        "fault": _fault_data(file.fault, limit),
        "deselected": file.deselected,
        "masked": file.masked,
        "wantsLogs": _wants_logs(file),
        "attempts": [
            _attempt_data(attempt, status, logs.get(attempt.log), limit)
            for attempt, status in zip(file.attempts, _attempt_statuses(file), strict=True)
        ],
        "prefix": _label(prefix),
        # Rows and not objects, since most of a large page is tests that passed.
        "tests": [
            (_label(test.nodeid.removeprefix(prefix)), *_try_data(test, limit))
            for test in file.tests
        ],
    }


def _shared_prefix(tests: Sequence[CaseResult]) -> str:
    """What every node id starts with. It is not the file's path if pytest has another root."""
    prefix = tests[0].nodeid.partition("::")[0] + "::" if tests else ""
    return prefix if all(test.nodeid.startswith(prefix) for test in tests) else ""


def _try_data(test: CaseResult, limit: int) -> tuple[str, float, int | None, _Data]:
    message, detail, output = (text and _clipped(text, limit) for text in _own_texts(test))
    extras: _Data = {
        "message": message,
        "detail": detail,
        "output": output,
        "phase": test.phase if test.outcome.is_failure else "",
        "line": test.line if _is_of_interest(test) else None,
        "properties": [(_label(name), _label(value)) for name, value in test.properties],
        "earlier": [_try_data(earlier, limit) for earlier in test.earlier],
    }
    present = {key: value for key, value in extras.items() if value}
    return test.outcome.value, round(test.duration, 3), test.attempt, present


def _fault_data(fault: Fault | None, limit: int) -> _Data | None:
    if fault is None:
        return None
    return {
        "status": fault.status.value,
        "message": _clipped(fault.message, limit),
        "detail": _clipped(fault.detail, limit),
    }


def _attempt_data(attempt: Attempt, status: Status, log: str | None, limit: int) -> _Data:
    return {
        "status": status.value,
        "started": round(attempt.started, 3),
        "duration": round(attempt.duration, 3),
        "startup": round(min(attempt.startup, attempt.duration), 3),
        "exitCode": attempt.exit_code,
        "signal": _label(attempt.signal or ""),
        "reason": attempt.reason,
        "launcher": attempt.launcher,
        "slot": attempt.slot,
        "worker": _label(attempt.worker or ""),
        "devices": [_label(device) for device in attempt.devices],
        "memory": attempt.peak_memory,
        "leaked": [_label(process) for process in attempt.leaked],
        "fault": _fault_data(attempt.fault, limit),
        "command": printable(attempt.command),
        "logPath": _label(attempt.log),
        "log": log,
    }


def _attempt_statuses(file: FileResult) -> list[Status]:
    """The worst that happened in each process, so that a crash and its resume look different."""
    if len(file.attempts) == 1:
        return [file.status]
    seen: dict[int | None, set[Status]] = {
        index: {attempt.fault.status} if attempt.fault else set()
        for index, attempt in enumerate(file.attempts)
    }
    for test in file.tests:
        for each in (*test.earlier, test):
            if each.attempt in seen:
                seen[each.attempt].add(_STATUS_OF_TRY.get(each.outcome, Status.PASSED))
    return [min(each, key=lambda s: s.rank, default=file.status) for each in seen.values()]


def _is_of_interest(test: CaseResult) -> bool:
    return test.outcome.is_red or test.outcome is Outcome.FLAKY


def _wants_logs(file: FileResult) -> bool:
    return file.status.rank <= Status.FLAKY.rank or any(map(_is_of_interest, file.tests))


def _embedded_logs(files: Sequence[FileResult], read_log: Callable[[str], str]) -> dict[str, str]:
    """Equal shares of the budget. If there are too many logs, those that went worst get them."""
    ranked = [
        (status.rank, attempt.log)
        for file in filter(_wants_logs, files)
        for attempt, status in zip(file.attempts, _attempt_statuses(file), strict=True)
        if attempt.log
    ]
    ranked.sort(key=lambda entry: entry[0])
    paths = [path for _, path in ranked[: LOG_BUDGET // SMALLEST_LOG_SHARE]]
    share = min(LONGEST_LOG, LOG_BUDGET // max(1, len(paths)))
    return {path: _clipped(read_log(path), share) for path in paths}


def _own_texts(test: CaseResult) -> tuple[str, str, str]:
    return test.message, test.detail, test.output if _is_of_interest(test) else ""


def _texts(file: FileResult) -> Iterator[str]:
    yield file.message
    for fault in (file.fault, *(attempt.fault for attempt in file.attempts)):
        if fault:
            yield from (fault.message, fault.detail)
    for test in file.tests:
        for each in (test, *test.earlier):
            yield from _own_texts(each)


def _text_limit(lengths: Sequence[int]) -> int:
    """The highest limit at which all texts fit the budget, so that only the longest are cut."""
    limits = range(SMALLEST_TEXT_SHARE, LONGEST_TEXT + 1)
    fitting = bisect_right(limits, TEXT_BUDGET, key=lambda at: sum(min(n, at) for n in lengths))
    return limits[max(0, fitting - 1)]


def _label(text: str) -> str:
    line = one_line(text[: LONGEST_LABEL + 1])
    return line if len(text) <= LONGEST_LABEL else line + "…"


def _clipped(text: str, limit: int) -> str:
    """Printable text of at most `limit` characters. The tail gets more: it holds the error."""
    if len(text) <= limit and len(whole := printable(text)) <= limit:
        return whole
    gap = f"\n[… cut from the middle of {len(text):,} characters …]\n"
    head = (limit - len(gap)) // 3
    tail = limit - len(gap) - head
    # Cut twice, since spelling out control characters makes a text longer.
    return printable(text[:head])[:head] + gap + printable(text[-tail:])[-tail:]

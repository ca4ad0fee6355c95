"""What the journal keeps of one of pytest's reports."""

import os
import traceback
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.protocol import clip

MESSAGE_CHARACTERS = 1000


def outcome_of(report: pytest.TestReport) -> str:
    if report.failed:
        return "error" if report.when in ("setup", "teardown") else "failed"
    if not (report.passed or report.skipped):
        return "rerun"
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    return report.outcome


def message_of(report: Any) -> str:
    if hasattr(report, "wasxfail") and not report.failed:
        text = str(report.wasxfail).removeprefix("reason: ")
    elif isinstance(report.longrepr, tuple):
        text = str(report.longrepr[2]).removeprefix("Skipped: ")
    elif (crash := internals.crash_message(report)) is not None:
        text = crash
    else:
        text = report.longreprtext.strip().rpartition("\n")[2]
    return clip(text, MESSAGE_CHARACTERS)


def text_of_error(call: pytest.CallInfo[object], report: pytest.TestReport) -> str:
    """Returns the texts of the exception and its causes, without any of the test's code."""
    # unittest's and plugins' failures may come without an exception.
    texts = [] if call.excinfo else [internals.crash_message(report) or report.longreprtext]
    waiting, seen = [call.excinfo.value if call.excinfo else None], set()
    while waiting:
        if (error := waiting.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            texts += traceback.format_exception_only(error)
            waiting += [error.__cause__, error.__context__]
            if isinstance(members := getattr(error, "exceptions", None), tuple):
                waiting += members
    return "".join(texts)


def line_of(report: pytest.TestReport) -> int | None:
    """Returns the last line of the test's own file in the traceback, or else the test's first."""
    name = os.path.basename(report.nodeid.partition("::")[0])
    places = internals.traceback_places(report)
    if lines := [line for path, line in places if os.path.basename(path) == name]:
        return lines[-1]
    first = report.location[1]
    return None if first is None else first + 1


def output_of(report: pytest.TestReport) -> str:
    return clip("\n".join(f"--- {title} ---\n{clip(text)}" for title, text in report.sections))

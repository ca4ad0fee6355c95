"""JUnit XML, in the suite's `junit_family`, and with pytest's class and test names."""

import re
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from testlanes.model.errors import ExitCode
from testlanes.model.exit_code import all_problems
from testlanes.model.results import (
    SKIP_LIST,
    UNCHANGED,
    Attempt,
    CaseResult,
    Fault,
    FileResult,
    Outcome,
    RunResult,
    Status,
)
from testlanes.report.text import printable

_TAGS = {
    Outcome.FAILED: "failure",
    Outcome.TIMEOUT: "failure",
    Outcome.ERROR: "error",
    Outcome.CRASHED: "error",
    Outcome.NOT_RUN: "error",
    Outcome.SKIPPED: "skipped",
    Outcome.XFAILED: "skipped",
}
_TYPES = {Outcome.SKIPPED: "pytest.skip", Outcome.XFAILED: "pytest.xfail"}
_RUN_CLASSNAME = "run-tests"
_XML_NAME = re.compile(r"[A-Za-z_][\w.-]*")
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


def junit_chunks(run: RunResult) -> Iterator[str]:
    counts = Counter(_TAGS.get(case.outcome, "") for case, _ in _cases(run))
    suite = ET.Element(
        "testsuite",
        name=printable(run.junit_suite),
        errors=str(counts["error"]),
        failures=str(counts["failure"]),
        skipped=str(counts["skipped"]),
        tests=str(counts.total()),
        time=f"{run.duration:.3f}",
        timestamp=run.started_at,
    )
    properties = list(run.properties)
    if known := run.known_counts.total():
        properties.append(("known failures", str(known)))
    _add_properties(suite, properties)
    yield '<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="pytest tests">'
    yield ET.tostring(suite, "unicode", short_empty_elements=False).removesuffix("</testsuite>")
    for case, suffix in _cases(run):
        yield "\n" + ET.tostring(_testcase(case, run, suffix), "unicode")
    yield "\n</testsuite></testsuites>\n"


def _cases(run: RunResult) -> Iterator[tuple[CaseResult, str]]:
    """Yields each testcase with a suffix for its name: "@lane", if several lanes have run it.

    Problems of the whole run become cases too, so that a red run never reads as green.
    """
    lanes_of_path = Counter(file.path for file in run.files)
    in_several = [file for file in run.files if lanes_of_path[file.path] > 1]
    lanes = Counter(it for file in in_several for it in {test.nodeid for test in _cases_of(file)})
    for file in run.files:
        for case in _cases_of(file):
            yield case, f"@{file.lane}" if lanes[case.nodeid] > 1 else ""
    for left in run.ran_nowhere:
        if left.step in (SKIP_LIST, UNCHANGED):
            message = f"{left.step}: {left.reason}"
            yield CaseResult(nodeid=left.path, outcome=Outcome.SKIPPED, message=message), ""
    for number, gap in enumerate(run.accepted_gaps, 1):
        nodeid = f"{_RUN_CLASSNAME}::incomplete {number}"
        yield CaseResult(nodeid=nodeid, outcome=Outcome.SKIPPED, message=gap), ""
    for number, problem in enumerate(all_problems(run), 1):
        if problem.exit_code != ExitCode.EMPTY:
            nodeid = f"{_RUN_CLASSNAME}::problem {number}"
            yield CaseResult(nodeid=nodeid, outcome=Outcome.ERROR, message=problem.message), ""


def _cases_of(file: FileResult) -> Iterator[CaseResult]:
    """Yields a file's tests, and one more case for whatever happened outside them."""
    for test in file.tests:
        if test.attempt is not None and (test.outcome.is_failure or test.earlier):
            indexes = {it.attempt for it in (test, *test.earlier) if it.attempt is not None}
            if attachments := _attachments(file.attempts[at] for at in sorted(indexes)):
                test = replace(test, output=f"{test.output}\n{attachments}".lstrip())
        yield test
    interrupted = [blamed for _, blamed in file.interruptions if isinstance(blamed, Fault)]
    faults = [it.fault for it in file.attempts if it.fault and it.fault != file.fault]
    faults = [fault for fault in faults if fault.status is not Status.NOT_RUN]
    earlier = tuple(
        CaseResult(nodeid="", outcome=Outcome.ERROR, message=fault.message, detail=fault.detail)
        for fault in faults
    )
    if file.fault:
        outcome = Outcome.CRASHED if file.status is Status.CRASHED else Outcome.ERROR
        message, detail = f"{file.fault.status.value}: {file.fault.message}", file.fault.detail
    elif interrupted:
        outcome, message = Outcome.NOT_RUN, "\n".join(fault.message for fault in interrupted)
        detail = "\n\n".join(fault.detail for fault in interrupted)
    elif file.status is Status.FLAKY and earlier:
        outcome, message, detail = Outcome.FLAKY, "", ""
    elif not file.tests and file.status is not Status.EMPTY:
        outcome, message, detail = Outcome(file.status.value), file.message, ""
    else:
        return
    yield CaseResult(
        nodeid=file.path,
        outcome=outcome,
        message=message,
        detail=detail,
        earlier=earlier,
        output=_attachments(attempt for attempt in file.attempts if attempt.fault),
    )


def _attachments(attempts: Iterable[Attempt]) -> str:
    """Lists the artifacts in the form that Jenkins and GitLab look for in a test's output."""
    return "\n".join(
        f"[[ATTACHMENT|{attempt.artifacts}/{file.name}]]"
        for attempt in attempts
        for file in attempt.artifact_files
        if not file.was_too_large
    )


def _attributes(test: CaseResult, run: RunResult, suffix: str) -> dict[str, str]:
    address, bracket, parameters = test.nodeid, "", ""
    if "::" in test.nodeid:
        address, bracket, parameters = test.nodeid.partition("[")
    path, *names = address.split("::")
    *classes, name = [re.sub(r"\.py$", "", path.replace("/", ".")), *names]
    attributes = {
        "classname": ".".join([run.junit_prefix, *classes] if run.junit_prefix else classes),
        "name": name + bracket + parameters,
    }
    # As in pytest, xunit2 takes no other attributes.
    is_legacy = run.junit_family != "xunit2"
    if is_legacy and path != _RUN_CLASSNAME:
        attributes["file"] = path
    for key, value in test.junit_attributes:
        if key in attributes or (is_legacy and _XML_NAME.fullmatch(key)):
            attributes[key] = value
    attributes["name"] += suffix
    seconds = test.duration if test.call_duration is None else test.call_duration
    attributes["time"] = f"{seconds:.3f}"
    return {key: _escaped_name(value) for key, value in attributes.items()}


def _testcase(test: CaseResult, run: RunResult, suffix: str) -> ET.Element:
    element = ET.Element("testcase", _attributes(test, run, suffix))
    known = [("known", test.known.reason)] if test.known else []
    _add_properties(element, [*test.properties, *known])
    if tag := _TAGS.get(test.outcome):
        message = test.message or test.outcome.value
        result = ET.SubElement(element, tag, message=printable(message), type=_type(test))
        result.text = _failure_text(test)
    for earlier in test.earlier:
        # Jenkins ignores flakyError and rerunError. `type` tells a crash from a failure.
        tag = "flakyFailure" if test.outcome is Outcome.FLAKY else "rerunFailure"
        retry = ET.SubElement(element, tag, message=printable(earlier.message), type=_type(earlier))
        ET.SubElement(retry, "stackTrace").text = _failure_text(earlier)
        _add_output(retry, earlier.output)
    _add_output(element, test.output)
    return element


def _failure_text(test: CaseResult) -> str:
    """Returns the traceback with the message, since GitLab ignores the `message` attribute."""
    is_in_detail = all(line.strip() in test.detail for line in test.message.splitlines())
    return printable(test.detail if is_in_detail else f"{test.message}\n\n{test.detail}".strip())


def _type(test: CaseResult) -> str:
    return _TYPES.get(test.outcome, test.outcome.value)


def _escaped_name(text: str) -> str:
    """Escapes a name as pytest does, so that a test keeps its history in a CI server."""
    return _NOT_XML.sub(lambda it: f"#x{ord(it[0]):0{2 if ord(it[0]) <= 0xFF else 4}X}", text)


def _add_properties(parent: ET.Element, properties: list[tuple[str, str]]) -> None:
    if properties:
        element = ET.SubElement(parent, "properties")
        for name, value in properties:
            ET.SubElement(element, "property", name=printable(name), value=printable(value))


def _add_output(parent: ET.Element, output: str) -> None:
    if output:
        ET.SubElement(parent, "system-out").text = printable(output)

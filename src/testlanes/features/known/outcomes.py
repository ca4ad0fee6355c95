"""Applies the `[[known]]` entries to a test's finished result. No I/O."""

import json
import re
from dataclasses import replace

from testlanes.child.protocol import KnownTest
from testlanes.execute.facts.journal import Journal
from testlanes.features.known import EXCUSED, LISTED, known_failure
from testlanes.model.results import CaseResult, Known, Outcome

_PASSES = (Outcome.PASSED, Outcome.XPASSED, Outcome.FLAKY)


def revised(journal: Journal, key: str, test: CaseResult) -> CaseResult:
    if not (listed := journal.noted(key, LISTED)):
        return test
    entries = [KnownTest(*fields) for fields in listed[-1]]
    if test.outcome.is_failure:
        has_failed_otherwise = key in journal.open and bool(journal.open[key].failures)
        return test if has_failed_otherwise else _revised_failure(test, entries)
    if excused := journal.noted(key, EXCUSED):
        fields, outcome, message, detail = excused[0]
        failure = replace(test, outcome=Outcome(outcome), message=message, detail=detail)
        # The failure gets a phase, since its process lived on.
        return _excused(replace(failure, phase=test.phase or "call"), KnownTest(*fields))
    if test.outcome is Outcome.SKIPPED:
        skips = [entry for entry in entries if entry.expect == "skip"]
        return _marked(test, skips[0], message=known_failure(skips[0].reason)) if skips else test
    if test.outcome not in _PASSES:
        return test
    if flaky := [entry for entry in entries if entry.expect != "fail"]:
        return _marked(test, flaky[0])
    message = (
        f"it passed, but {entries[0].pattern} is listed as a known failure ({entries[0].reason}). "
        'Remove the entry, or if it fails only at times, set expect = "flaky"'
    )
    return _marked(test, entries[0], outcome=Outcome.FAILED, message=message)


def _revised_failure(test: CaseResult, entries: list[KnownTest]) -> CaseResult:
    """Excuses a test whose process died. Any other failure has already failed to match in pytest.

    If an entry would fit but for its `outcomes`, the message says so.
    """
    has_died = test.outcome in (Outcome.CRASHED, Outcome.TIMEOUT) and not test.phase
    text = "\n".join([test.message, test.detail, test.output])
    matching = [entry for entry in entries if re.search(entry.match, text)]
    fitting = [entry for entry in matching if test.outcome.value in entry.outcomes]
    if test.is_stand_in or not matching or not (has_died or test.phase):
        return test
    if fitting:
        return _excused(test, fitting[0]) if has_died else test
    entry, outcome = matching[0], test.outcome.value
    is_default = tuple(entry.outcomes) == ("failed", "error")
    line = f"outcomes = {json.dumps([outcome] if is_default else [*entry.outcomes, outcome])}"
    note = (
        f"The known failure {entry.pattern} is listed as {' or '.join(entry.outcomes)}. "
        f"If this is the failure that it means, give its entry the line: {line}"
    )
    return replace(test, message=f"{test.message}\n{note}")


def _excused(test: CaseResult, entry: KnownTest) -> CaseResult:
    message = known_failure(entry.reason, f"{test.outcome.value}: {test.message}")
    return _marked(test, entry, outcome=Outcome.XFAILED, message=message)


def _marked(
    test: CaseResult, entry: KnownTest, outcome: Outcome | None = None, message: str = ""
) -> CaseResult:
    known = Known(reason=entry.reason, expect=entry.expect, happened=test.outcome)
    return replace(
        test, known=known, outcome=outcome or test.outcome, message=message or test.message
    )

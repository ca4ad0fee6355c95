"""`report --as-known`: a run's failures as entries for the config. No I/O."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator

from testlanes.config.tables import Config
from testlanes.model.culprits import Causes, headline_of
from testlanes.model.exit_code import all_problems
from testlanes.model.results import CaseResult, Outcome, RunResult
from testlanes.model.wording import counted
from testlanes.node_patterns import escaped

_LONGEST_REASON = 120


def as_entries(run: RunResult, config: Config) -> str:
    """One for each cause. It starts with an empty line, for a file that lacks its last break."""
    heading = f"[{config.heading('known')}]" if config.path else "[[known]]"
    groups: dict[tuple[str, str, str | None], dict[str, None]] = defaultdict(dict)
    causes = Causes()
    for lane, test, is_steady in _failures(run):
        cause = causes.add(test.nodeid, test)
        reason = textwrap.shorten(f"{cause.word}: {cause.headline}", _LONGEST_REASON).rstrip(": ")
        groups[reason, "fail" if is_steady else "flaky", lane][test.nodeid] = None
    lines = []
    for (reason, expect, lane), nodeids in groups.items():
        tests = [f"    {_string(_pattern(nodeid))}," for nodeid in nodeids]
        lines += ["", heading, "tests = [", *tests, "]", f"reason = {_string(reason)}"]
        lines += [f'expect = "{expect}"'] * (expect != "fail")
        lines += [f"lanes = [{_string(lane)}]"] if lane else []
    return "".join(f"{line}\n" for line in lines)


def beyond_entries(run: RunResult) -> Iterator[str]:
    """What will keep the run red."""
    for file in run.files:
        if file.fault:
            yield f"no entry can excuse {file.path}: {headline_of(file.fault)}"
        elif count := file.counts[Outcome.NOT_RUN]:
            yield f"{counted(count, 'test')} of {file.path} did not run, and may fail too"
        elif file.status.is_red and not file.tests:
            yield f"no entry can excuse {file.path}: {file.message}"
        for test in file.tests:
            if test.fails_by_passing:
                yield f"{test.nodeid} has passed: remove its entry"
            elif test.outcome is Outcome.ERROR and not test.phase:
                yield f"no entry can excuse {test.nodeid}: {headline_of(test)}"
            elif test.is_stand_in:
                yield f"{test.nodeid} stays red if a wider fixture or deadline is the cause"
    yield from (problem.message for problem in all_problems(run))


def _failures(run: RunResult) -> Iterator[tuple[str | None, CaseResult, bool]]:
    """With its lane, and whether it has failed each time that it ran."""
    strict = {lane.name for lane in run.lanes if lane.fail_on_flaky}
    for file in run.files:
        # Two tests may have one node id.
        passes = Counter(test.nodeid for test in file.tests if test.outcome is Outcome.PASSED)
        for test in file.tests:
            if test.outcome is Outcome.FLAKY and file.lane in strict and test.earlier:
                yield file.lane, test.earlier[0], False
            elif test.outcome.is_failure and not test.fails_by_passing:
                is_unsteady = test.repeats and test.repeats.failures < test.repeats.runs
                yield file.lane, test, not (is_unsteady or passes[test.nodeid])


def _pattern(nodeid: str) -> str:
    # TOML cannot hold the bytes of a name that is not UTF-8.
    return re.sub("[\ud800-\udfff]+", "*", escaped(nodeid))


def _string(text: str) -> str:
    """In ASCII, which any shell's redirection keeps."""

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        if match[0] in '"\\':
            return "\\" + match[0]
        return (
            "?"
            if 0xD800 <= code <= 0xDFFF
            else f"\\u{code:04x}"
            if code < 2**16
            else f"\\U{code:08x}"
        )

    return '"' + re.sub(r'["\\]|[^ -~]', escape, text) + '"'

"""`report --as-known`: a run's failures as entries for the config. No I/O."""

import json
import os
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from testlanes.config.tables import Config
from testlanes.model.culprits import Causes, headline_of
from testlanes.model.exit_code import all_problems
from testlanes.model.results import CaseResult, FileResult, Outcome, RunResult
from testlanes.model.wording import counted
from testlanes.node_patterns import escaped

_LONGEST_REASON = 120


def as_entries(run: RunResult, config: Config) -> str:
    """Returns TOML with an entry for each cause of failure."""
    heading = f"[{config.heading('known')}]" if config.path else "[[known]]"
    groups: dict[tuple[str, str, str, str | None], dict[str, None]] = defaultdict(dict)
    causes, paths = Causes(), {file.path for file in run.files}
    for file, test, is_steady in _failures(run):
        cause = causes.add(test.nodeid, test)
        reason = textwrap.shorten(f"{cause.word}: {cause.headline}", _LONGEST_REASON).rstrip(": ")
        tries = (it.outcome for it in (test, *test.earlier))
        outcomes = json.dumps(sorted({it.value for it in tries if it.is_failure}))
        group = groups[reason, outcomes, "fail" if is_steady else "flaky", file.lane]
        group[_pattern(file, test, paths)] = None
    lines = []
    for (reason, outcomes, expect, lane), group in groups.items():
        tests = [f"    {_toml_string(pattern)}," for pattern in group]
        # The empty line comes first, for a config file that lacks its last line break.
        lines += ["", heading, "tests = [", *tests, "]", f"reason = {_toml_string(reason)}"]
        lines.append(f"outcomes = {outcomes}")
        if expect != "fail":
            lines.append(f'expect = "{expect}"')
        if lane:
            lines.append(f"lanes = [{_toml_string(lane)}]")
    return "".join(f"{line}\n" for line in lines)


def still_red(run: RunResult) -> Iterator[str]:
    """Yields what will keep the run red even with those entries."""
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


def _failures(run: RunResult) -> Iterator[tuple[FileResult, CaseResult, bool]]:
    """Yields each failed test with its file, and whether it has failed each time that it ran."""
    strict_lanes = {lane.name for lane in run.lanes if lane.fail_on_flaky}
    for file in run.files:
        # Two tests may have one node id.
        passes = Counter(test.nodeid for test in file.tests if test.outcome is Outcome.PASSED)
        for test in file.tests:
            if test.outcome is Outcome.FLAKY and file.lane in strict_lanes and test.earlier:
                yield file, replace(test.earlier[0], earlier=test.earlier[1:]), False
            elif test.outcome.is_failure and not test.fails_by_passing:
                is_unsteady = test.repeats and test.repeats.failures < test.repeats.runs
                yield file, test, not (is_unsteady or passes[test.nodeid])


def _pattern(file: FileResult, test: CaseResult, paths: set[str]) -> str:
    pattern = escaped(test.nodeid)
    # Outside its rootdir, pytest gives the tests of different files the same node ids.
    is_outside = file.path.startswith("../") or os.path.isabs(file.path)
    if "::" in pattern and (is_outside or pattern.startswith("::")):
        pattern = f"*/{escaped(_unique_suffix(file.path, paths))}::{pattern.partition('::')[2]}"
    # TOML cannot hold the bytes of a name that is not UTF-8.
    return re.sub("[\ud800-\udfff]+", "*", pattern)


def _unique_suffix(path: str, paths: set[str]) -> str:
    """Returns an end of the path that names its package anywhere, and fits no other path."""
    _, is_installed, in_package = path.rpartition("-packages/")
    if is_installed:
        return in_package
    parts = [part for part in path.split("/") if part not in ("", "..")]
    for count in range(2, len(parts)):
        end = "/".join(parts[-count:])
        is_shared = any(other.endswith(f"/{end}") for other in paths - {path})
        if not (is_shared or parts[-count] in ("test", "tests")):
            return end
    return "/".join(parts)


def _toml_string(text: str) -> str:
    """Returns a TOML string in ASCII, which survives any shell's redirection."""

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        if match[0] in '"\\':
            return "\\" + match[0]
        if 0xD800 <= code <= 0xDFFF:
            return "?"
        return f"\\u{code:04x}" if code < 2**16 else f"\\U{code:08x}"

    return '"' + re.sub(r'["\\]|[^ -~]', escape, text) + '"'

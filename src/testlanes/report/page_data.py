"""The run as the page's scripts read it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from testlanes.model.culprits import Cause, Culprit, causes_of
from testlanes.model.results import (
    SKIP_LIST,
    Artifact,
    Attempt,
    CaseResult,
    Change,
    Fault,
    FileResult,
    Outcome,
    RunResult,
    Status,
    partial_hint,
)
from testlanes.report.blocks import command_for_test, on_devices
from testlanes.report.page_limits import LONGEST_LABEL, clipped, clipped_logs, label, text_limit
from testlanes.report.page_totals import totals_text
from testlanes.report.text import printable
from testlanes.system.shells import SHELLS

# Some shells refuse a command line of more characters than this.
_LONGEST_COMMAND = 8000
# As in the terminal, what `[[known]]` excuses counts apart from the suite's own xfails and skips.
_KNOWN_STATUSES = {Outcome.XFAILED: "known-failure", Outcome.SKIPPED: "known-skip"}

_Data = dict[str, object]


def run_data(run: RunResult, read_log: Callable[[str], str]) -> _Data:
    files = sorted(run.files, key=lambda file: (file.status.rank, file.path, file.lane or ""))
    logs = _embedded_logs(files, read_log)
    limit = text_limit([len(text) for file in files for text in _texts_of_file(file) if text])
    positions = _positions(files)
    return {
        **_data_by_lane(run, positions),
        "lanes": [
            {"lane": label(name), **_data_by_lane(_only_lane(run, name), positions)}
            for name in _lanes_to_choose(run)
        ],
        "duration": run.duration,
        "facts": _facts(run),
        "devices": [label(device) for device in run.devices],
        "pluginSummary": clipped(run.plugin_summary),
        "coverage": printable(run.coverage),
        "warnings": [
            {
                "message": clipped(warning.message, LONGEST_LABEL),
                "location": label(warning.location),
                "nodeid": label(warning.nodeid),
                "count": warning.count,
            }
            for warning in sorted(run.warnings, key=lambda warning: -warning.count)
        ],
        "files": [_file_data(file, logs, limit) for file in files],
    }


def _data_by_lane(run: RunResult, positions: dict[int, int]) -> _Data:
    """Returns what the page has once for the whole run, and once more for each lane."""
    causes = causes_of(run)
    new = set(run.comparison.new) if run.comparison else None
    return {
        "totals": totals_text(run),
        "notes": [clipped(note) for note in _notes(run)],
        "causes": [_cause_data(cause, positions, new) for cause in causes],
        "rerun": printable(_rerun_line(run, causes)),
        "bisect": printable(run.bisect),
        "comparison": _comparison_data(run),
        "leftOut": [
            {
                "path": label(file.path),
                "step": label(file.step),
                "reason": label(file.reason),
                "skipListed": file.step == SKIP_LIST,
            }
            for file in run.ran_nowhere
        ],
    }


def _lanes_to_choose(run: RunResult) -> list[str]:
    """Returns the lanes of the page's menu. A run of a single lane needs no menu."""
    names = {lane.name for lane in run.lanes} | {file.lane for file in run.files}
    return sorted(filter(None, names)) if len(names) > 1 else []


def _only_lane(run: RunResult, lane: str) -> RunResult:
    def in_lane(changes: Sequence[Change]) -> tuple[Change, ...]:
        return tuple(change for change in changes if change.lane == lane)

    if comparison := run.comparison:
        new, fixed, slower = map(in_lane, (comparison.new, comparison.fixed, comparison.slower))
        comparison = replace(comparison, new=new, fixed=fixed, slower=slower)
    return replace(
        run,
        files=tuple(file for file in run.files if file.lane == lane),
        left_out=tuple(left for left in run.left_out if left.lane in (lane, None)),
        comparison=comparison,
        bisect=run.bisect if f" --lane {lane} " in f"{run.bisect} " else "",
    )


def _notes(run: RunResult) -> list[str]:
    """Returns the notes and hints, less those about gaps, which the page's top shows already."""
    gaps = set(map(partial_hint, run.accepted_gaps))
    allowed = [
        f"allowed at exit, {len(files):,}x: {message} (first: {files[0].path})"
        for message, files in run.allowed_exits.items()
    ]
    return [note for note in (*allowed, *run.hints, *run.notes) if note not in gaps]


def _positions(files: Sequence[FileResult]) -> dict[int, int]:
    """Maps the `id()` of each file, and of each failed test, to its index in the page's data."""
    positions = {id(file): at for at, file in enumerate(files)}
    for file in files:
        positions |= {id(test): at for at, test in enumerate(file.tests) if test.outcome.is_failure}
    return positions


def _cause_data(cause: Cause, positions: dict[int, int], new: set[Change] | None) -> _Data:
    def culprit_data(culprit: Culprit) -> _Data:
        test = positions[id(culprit.blamed)] if isinstance(culprit.blamed, CaseResult) else None
        data: _Data = {"file": positions[id(culprit.file)], "test": test, "since": None}
        if new is not None:
            data["since"] = "new" if culprit.as_change in new else "known"
        return data

    culprits = list(map(culprit_data, cause.culprits))
    return {"status": cause.word, "headline": label(cause.headline), "culprits": culprits}


def _rerun_line(run: RunResult, causes: Sequence[Cause]) -> str:
    """Returns a command that names the failed tests, or only their files if that is too long.

    `run.rerun` is the last resort, since it needs the run's history, which a reader may lack.
    """
    culprits = [culprit for cause in causes for culprit in cause.culprits]
    if not (culprits and run.options):
        return run.rerun
    # A fault of a shared process may come from any file that it had served.
    suspects = [path for file in run.files if file.status.is_red for path in file.suspects]
    whole = [*suspects, *(culprit.file.path for culprit in culprits if not culprit.nodeid)]
    tests = [culprit.argument for culprit in culprits if culprit.file.path not in whole]
    files = [culprit.file.path for culprit in culprits]
    options = list(run.options.words)
    if lanes := dict.fromkeys(it.file.lane for it in culprits if it.file.lane):
        options = ["--lane", ",".join(lanes), *options]
    if run.options.pytest_args:
        options += ["--", *run.options.pytest_args]
    for targets in ([*whole, *tests], [*whole, *files]):
        line = SHELLS[run.options.shell].join(["run-tests", *dict.fromkeys(targets), *options])
        if len(line) <= _LONGEST_COMMAND:
            return line
    return run.rerun


def _comparison_data(run: RunResult) -> _Data | None:
    def change_data(change: Change) -> _Data:
        return {
            "lane": label(change.lane or ""),
            "path": label(change.path),
            "nodeid": label(change.nodeid),
            "before": change.seconds_before,
            "now": change.seconds,
        }

    if run.comparison is None:
        return None
    return {
        "baseline": label(run.comparison.baseline),
        "fixed": list(map(change_data, run.comparison.fixed)),
        "slower": list(map(change_data, run.comparison.slower)),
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
    return [(label(name), label(value)) for name, value in facts if value]


def _file_data(file: FileResult, logs: dict[str, str], limit: int) -> _Data:
    prefix = _shared_prefix(file.tests)
    return {
        "path": label(file.path),
        "lane": label(file.lane or ""),
        "status": file.status.value,
        "duration": round(file.duration, 3),
        "message": clipped(file.message, limit),
        "fault": _fault_data(file.fault, limit),
        "deselected": file.deselected,
        "masked": file.masked,
        "isDivided": file.part is not None,
        "wantsLogs": _wants_logs(file),
        "attempts": [
            _attempt_data(attempt, status, logs, limit) | {"inTests": seconds}
            for attempt, status, seconds in zip(
                file.attempts, _attempt_statuses(file), _seconds_in_tests(file), strict=True
            )
        ],
        "prefix": label(prefix),
        # Rows and not objects, since most of a large page is tests that passed.
        "tests": [
            (label(test.nodeid.removeprefix(prefix)), *_try_data(test, limit, _command(file, test)))
            for test in file.tests
        ],
    }


def _shared_prefix(tests: Sequence[CaseResult]) -> str:
    """Returns the "path::" that all node ids share. Under another rootdir, it is not the file's."""
    prefix = tests[0].nodeid.partition("::")[0] + "::" if tests else ""
    return prefix if all(test.nodeid.startswith(prefix) for test in tests) else ""


def _command(file: FileResult, test: CaseResult) -> str:
    if test.attempt is None or not _is_red_or_flaky(test):
        return ""
    attempt = file.attempts[test.attempt]
    return printable(command_for_test(test, attempt.command, attempt.shell))


def _try_data(
    test: CaseResult, limit: int, command: str = ""
) -> tuple[str, float, int | None, _Data]:
    """Returns a row: the status, the duration, the attempt, and the extras that are not empty."""
    message, detail, output = (clipped(text, limit) if text else "" for text in _texts_of_try(test))
    extras: _Data = {
        "message": message,
        "detail": detail,
        "output": output,
        "command": command,
        "known": label(test.known.reason) if test.known and test.is_known_failure else "",
        "repeats": _repeats_text(test),
        "phase": test.phase if test.outcome.is_failure else "",
        "line": test.line if _is_red_or_flaky(test) else None,
        "properties": [(label(name), label(value)) for name, value in test.properties],
        "earlier": [_try_data(earlier, limit) for earlier in test.earlier],
    }
    present = {key: value for key, value in extras.items() if value}
    status = _KNOWN_STATUSES[test.outcome] if test.is_known_failure else test.outcome.value
    return status, round(test.duration, 3), test.attempt, present


def _repeats_text(test: CaseResult) -> str:
    if not (test.repeats and test.repeats.failures):
        return ""
    devices = on_devices(test.repeats.failures_by_device)
    return label(f"failed {test.repeats.failures:,} of {test.repeats.runs:,} times{devices}")


def _seconds_in_tests(file: FileResult) -> list[float]:
    """Returns the time that each attempt spent in tests and their fixtures."""
    seconds = [0.0] * len(file.attempts)
    for each in _tries(file):
        if each.attempt is not None:
            seconds[each.attempt] += each.duration
    after_startup = [max(attempt.duration - attempt.startup, 0) for attempt in file.attempts]
    return [round(min(pair), 3) for pair in zip(seconds, after_startup, strict=True)]


def _fault_data(fault: Fault | None, limit: int) -> _Data | None:
    if fault is None:
        return None
    message, detail = clipped(fault.message, limit), clipped(fault.detail, limit)
    return {"status": fault.status.value, "message": message, "detail": detail}


def _attempt_data(attempt: Attempt, status: Status, logs: dict[str, str], limit: int) -> _Data:
    return {
        "status": status.value,
        "started": round(attempt.started, 3),
        "duration": round(attempt.duration, 3),
        "startup": round(min(attempt.startup, attempt.duration), 3),
        "exitCode": attempt.exit_code,
        "signal": label(attempt.signal or ""),
        "reason": attempt.reason,
        "launcher": attempt.launcher,
        "slot": attempt.slot,
        "worker": label(attempt.worker or ""),
        "devices": [label(device) for device in attempt.devices],
        "memory": attempt.peak_memory,
        "leaked": [label(process) for process in attempt.leaked],
        "fault": _fault_data(attempt.fault, limit),
        "allowedExit": _fault_data(attempt.allowed_exit, limit),
        "command": printable(attempt.command),
        "served": list(map(label, attempt.served)),
        "declared": attempt.device_memory,
        "taken": attempt.peak_device_memory,
        "notGivenBack": attempt.device_memory_left,
        "artifacts": [_artifact_data(attempt.artifacts, file) for file in attempt.artifact_files],
        "logPath": label(attempt.log),
        "log": logs.get(attempt.log),
        "ranks": [{"logPath": label(path), "log": logs.get(path)} for path in attempt.rank_logs],
    }


def _artifact_data(folder: str, file: Artifact) -> _Data:
    path = label(f"{folder}/{file.name}")
    return {"title": label(str(file)), "path": path, "wasDeleted": file.was_too_large}


def _attempt_statuses(file: FileResult) -> list[Status]:
    """Returns the worst status in each attempt, so that a crash and its resume look different."""
    if len(file.attempts) == 1:
        return [file.status]
    seen = [{attempt.fault.status} if attempt.fault else set() for attempt in file.attempts]
    for each in _tries(file):
        if each.attempt is not None:
            is_xfail = each.outcome in (Outcome.XFAILED, Outcome.XPASSED)
            seen[each.attempt].add(Status.PASSED if is_xfail else Status(each.outcome.value))
    return [min(statuses, key=lambda it: it.rank, default=file.status) for statuses in seen]


def _tries(file: FileResult) -> Iterator[CaseResult]:
    return (each for test in file.tests for each in (test, *test.earlier))


def _is_red_or_flaky(test: CaseResult) -> bool:
    return test.outcome.is_red or test.outcome is Outcome.FLAKY


def _wants_logs(file: FileResult) -> bool:
    return file.status.rank <= Status.FLAKY.rank or any(map(_is_red_or_flaky, file.tests))


def _embedded_logs(files: Sequence[FileResult], read_log: Callable[[str], str]) -> dict[str, str]:
    ranked = [
        (status.rank, path)
        for file in filter(_wants_logs, files)
        for attempt, status in zip(file.attempts, _attempt_statuses(file), strict=True)
        for path in filter(None, (attempt.log, *attempt.rank_logs))
    ]
    # The worst come first, since there may not be room for all.
    ranked.sort(key=lambda entry: entry[0])
    return clipped_logs([path for _, path in ranked], read_log)


def _texts_of_try(test: CaseResult) -> tuple[str, str, str]:
    return test.message, test.detail, test.output if _is_red_or_flaky(test) else ""


def _texts_of_file(file: FileResult) -> Iterator[str]:
    yield file.message
    of_attempts = [it for attempt in file.attempts for it in (attempt.fault, attempt.allowed_exit)]
    for fault in (file.fault, *of_attempts):
        if fault:
            yield from (fault.message, fault.detail)
    for each in _tries(file):
        yield from _texts_of_try(each)

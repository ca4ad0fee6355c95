"""Merges, once, what each process kept private: coverage, the log file and pytest's cache."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from testlanes.child import protocol
from testlanes.child.protocol import COVERAGE_SUFFIX, LOG_FILE_SUFFIX, LOG_TARGET_SUFFIX
from testlanes.execute.host import Host
from testlanes.execute.listing import ask_pytest, pytest_error_in
from testlanes.model.errors import ExitCode
from testlanes.model.plan import Job
from testlanes.model.results import CoverageGate, FileResult, Outcome, Problem
from testlanes.store.files import load_state, save_state, write_atomically

# Other parts match the glob for coverage data if a test file's own name has ".coverage" in it.
_NO_COVERAGE_DATA = (
    *(LOG_FILE_SUFFIX, LOG_TARGET_SUFFIX, "-journal"),
    *(protocol.REPORTS_SUFFIX, protocol.OUTPUT_SUFFIX, protocol.INPUTS_SUFFIX),
)
_CACHE_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"


@dataclass(frozen=True)
class Coverage:
    report: str = ""
    problem: Problem | None = None
    unreadable_parts: int = 0
    is_empty: bool = False
    gate: CoverageGate | None = None


def merge_coverage(host: Host, job: Job, run_failed: bool, is_shard: bool) -> Coverage:
    parts = [
        str(path)
        for folder in dict.fromkeys([host.early_parts, host.parts])
        for path in sorted(Path(folder).glob(f"*{COVERAGE_SUFFIX}*"))
        if not path.name.endswith(_NO_COVERAGE_DATA)
    ]
    task = protocol.CoverageTask(
        data_files=parts, path_aliases=host.path_aliases, run_failed=run_failed, is_shard=is_shard
    )
    node = protocol.Node(roles=job.suite.roles)
    journal, ending = ask_pytest(host, job.arguments, job.settings, task, node)
    if (answer := journal.answer) is None:
        message = (
            f"pytest-cov could not write the coverage report: {pytest_error_in(ending.log_tail)}\n"
            "Check --cov-report and coverage's config."
        )
        return Coverage(problem=Problem(exit_code=ExitCode.INTERNAL, message=message))
    problem = None
    if (required := answer["required"]) is not None:
        message = f"coverage is {answer['total']:.2f}%, below the fail-under of {required:g}%"
        problem = Problem(exit_code=ExitCode.FAILED, message=message)
    gate = msgspec.convert(answer["gate"], CoverageGate) if answer["gate"] else None
    return Coverage(answer["report"].strip(), problem, answer["lost"], answer["is_empty"], gate)


def merge_log_files(host: Host) -> None:
    """Joins the processes' parts of pytest's `log_file`, each in the file that it had named."""
    folders = dict.fromkeys([host.early_parts, host.parts])
    notes = [it for folder in folders for it in sorted(Path(folder).glob(f"*{LOG_TARGET_SUFFIX}"))]
    begun: set[Path] = set()
    for note in notes:
        named, part = load_state(note, tuple[str, str]), note.with_suffix(LOG_FILE_SUFFIX)
        if not (named and part.exists()):
            continue
        target = Path(host.cwd, named[0])
        target.parent.mkdir(parents=True, exist_ok=True)
        mode = "ab" if target in begun or named[1] == "a" else "wb"
        begun.add(target)
        with part.open("rb") as lines, target.open(mode) as merged:
            shutil.copyfileobj(lines, merged)


def merge_pytest_cache(cache_dir: str, files: Sequence[tuple[str, FileResult]]) -> None:
    """Updates pytest's cache for its `--lf` and `--nf`. Each file comes with its node id."""
    folder = Path(cache_dir, "v", "cache")
    failed = load_state(folder / "lastfailed", dict[str, bool]) or {}
    known = load_state(folder / "nodeids", set[str]) or set()
    # A pass in one lane does not undo a failure in another.
    failed_now: dict[str, bool] = {}
    for file_id, file in files:
        if file.tests or not file.status.is_red:
            failed.pop(file_id, None)
        elif file.attempts:
            failed_now[file_id] = True
        for test in file.tests:
            known.add(test.nodeid)
            if test.outcome.is_failure:
                failed_now[test.nodeid] = True
            elif test.outcome is not Outcome.NOT_RUN:
                failed.pop(test.nodeid, None)
    # As for pytest, a cache that cannot be written is no failure.
    with contextlib.suppress(OSError):
        if not Path(cache_dir).exists():
            write_atomically(Path(cache_dir, ".gitignore"), ["*\n"])
            write_atomically(Path(cache_dir, "CACHEDIR.TAG"), [_CACHE_TAG])
        save_state(folder / "lastfailed", failed | failed_now)
        save_state(folder / "nodeids", sorted(known))

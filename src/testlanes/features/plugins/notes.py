"""A run's notes on plugins: their roles, files that they overwrite, and killed services."""

import contextlib
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from testlanes.execute.reaper import A_FORK
from testlanes.features.plugins import REPLACED
from testlanes.model.errors import suggest
from testlanes.model.plan import Plan
from testlanes.model.results import FileResult
from testlanes.model.wording import counted
from testlanes.runner.state import Tally
from testlanes.system import paths

_CONFIRM = "Confirm or change that in `plugin-roles`."
_NAMED, _WORDS_OF_A_PATTERN = 3, 4


def role_notes(plan: Plan, is_verbose: bool, is_one_session: bool) -> Iterator[str]:
    for role in dict.fromkeys(role for suite in plan.suites for role in suite.roles):
        is_a_guess = role.is_own and not (role.is_chosen or is_one_session)
        if is_a_guess and role.judges and plan.found > 1:
            place = "each process's tests" if role.kind == "standalone" else "the tests' reports"
            yield (
                f"{role.name} may fail a session, and sees only {place}: its role is "
                f"{role.kind}, since {role.reason}. {_CONFIRM}"
            )
        elif is_a_guess and role.sums_up and role.kind == "standalone":
            yield (
                f"{role.name} sums up each process by itself, and prints to that one's log: its "
                f"role is standalone, since {role.reason}. {_CONFIRM}"
            )
        elif is_verbose:
            yield f"role of {role.name}: {role.kind}, since {role.reason}"


def role_cautions(plan: Plan) -> Iterator[str]:
    """A run of a part of the suite loads only some conftests."""
    names = {role.name for suite in plan.suites for role in suite.roles}
    for key in sorted(set.intersection(*({*suite.idle_role_keys} for suite in plan.suites))):
        if not os.path.isfile(key):
            shown = paths.relative(key, plan.root) if os.path.isabs(key) else key
            problem = f"plugin-roles names {shown}, which is no plugin or conftest of this run."
            yield f"{problem} {suggest(shown, names)}".strip()


def lost_files(plan: Plan, tally: Tally, tests_ended_at: float) -> Iterator[str]:
    by_path: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for fact in (it for found in tally.findings.values() for it in found.observed(REPLACED)):
        by_path[fact["path"]].append(fact)
    by_code: dict[tuple[str, int, str, str], list[str]] = defaultdict(list)
    for path, facts in by_path.items():
        losers = [it for it in facts if it["lost"] not in (None, it["left"])]
        # Two that ran at the same time may both have found nothing there.
        losers += facts[:1] if len({it["left"] for it in facts} - {None}) > 1 else []
        if losers and not _is_written_since(path, tests_ended_at):
            file, line, function = losers[0]["code"]
            by_code[file, line, function, losers[0]["verb"]].append(_shown(path, plan))
    for (file, line, function, verb), lost in list(by_code.items())[:_NAMED]:
        more = f" and {counted(len(lost) - 1, 'other file')}" if lost[1:] else ""
        yield (
            f"{function} ({_shown(file, plan)}:{line}) {verb} {lost[0]}{more}, which another "
            "process of this run had written. It runs in every process. Have it append, or put "
            'os.getpid() in the name; or give it the role "lead" in `plugin-roles`, if it needs '
            "only the tests' reports; or run with -j 1 --isolate slot."
        )


def killed_services(files: Sequence[FileResult]) -> Iterator[str]:
    """A service that one file starts for all is, to its keeper, a process left behind."""
    failures = [
        (attempt.started + attempt.duration, file.path, attempt)
        for file in files
        for attempt in file.attempts
        if file.status.is_red
    ]
    by_command: dict[str, str] = {}
    leaks = [(file, attempt) for file in files for attempt in file.attempts if attempt.leaked]
    for file, attempt in leaks:
        killed_at = attempt.started + attempt.duration
        later = [path for end, path, other in failures if other is not attempt and end >= killed_at]
        for command in (it.partition(" (pid ")[0] for it in attempt.leaked if later):
            by_command.setdefault(
                command,
                f"{later[0]} failed after `{command}`, which {file.path} had left behind, was "
                f"killed. If later tests need it, set: keep-alive = ['{_pattern_for(command)}']",
            )
    by_command.pop(A_FORK, None)
    yield from list(by_command.values())[:_NAMED]


def _pattern_for(command: str) -> str:
    """Ports and temp folders differ in the next run. It goes into a TOML literal string."""

    def of_word(word: str) -> str:
        if tempfile.gettempdir() in word or not word.isprintable() or "'" in word:
            return r"\S+"
        return re.sub(r"\d+", r"\\d+", re.escape(word).replace(r"\-", "-"))

    return " ".join(map(of_word, command.split(" ")[:_WORDS_OF_A_PATTERN]))


def _is_written_since(path: str, moment: float) -> bool:
    """As by a lead, whose report then has all that the workers' had."""
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime >= moment
    return False


def _shown(path: str, plan: Plan) -> str:
    is_inside = path.startswith(plan.root + os.sep)
    return paths.relative(path, plan.root) if is_inside else path

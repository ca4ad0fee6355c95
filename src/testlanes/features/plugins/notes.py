"""A run's notes on plugins: their roles, hooks that fail a session, and killed services."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence

from testlanes.child.protocol import RoleKind
from testlanes.execute.watch.reaper import A_FORK
from testlanes.features.plugins import HOOK_FAILED
from testlanes.model.errors import suggest
from testlanes.model.plan import Plan
from testlanes.model.results import FileResult
from testlanes.runner.state import Tally
from testlanes.system import paths

_MAX_NOTES, _WORDS_OF_A_PATTERN = 3, 4


def role_notes(plan: Plan) -> Iterator[str]:
    for role in dict.fromkeys(role for suite in plan.suites for role in suite.roles):
        again = ". It also runs in the lead" if role.is_repeated else ""
        yield f"role of {role.name}: {role.kind}, since {role.reason}{again}"


def role_cautions(plan: Plan) -> Iterator[str]:
    """Yields a caution for each key of `plugin-roles` that names nothing."""
    names = {role.name for suite in plan.suites for role in suite.roles}
    for key in sorted(set.intersection(*({*suite.unmatched_role_keys} for suite in plan.suites))):
        # A conftest that exists may lie outside the part of the suite that this run loads.
        if not os.path.isfile(key):
            shown = paths.relative(key, plan.root) if os.path.isabs(key) else key
            problem = f"plugin-roles names {shown}, which is no plugin or conftest of this run."
            yield f"{problem} {suggest(shown, names)}".strip()


def failed_hooks(plan: Plan, tally: Tally, in_leads: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yields a hint for each hook that may have failed only for the process that it ran in."""
    roles = {role.name: role for suite in plan.suites for role in suite.roles}
    for name, hook in dict.fromkeys(map(tuple, in_leads)):
        if name in roles and roles[name].is_repeated:
            yield (
                f"{hook} of {name} failed in the lead, which has the tests' reports but has run no "
                f"test. To keep it out of the lead, set: {_config_line(plan, name, 'standalone')}"
            )
    attempts = [attempt for file in tally.files.values() for attempt in file.attempts]
    # In a shared process, only the last attempt has an exit.
    if sum(attempt.exit_code is not None or bool(attempt.signal) for attempt in attempts) < 2:
        return
    facts = [fact for found in tally.findings.values() for fact in found.observed(HOOK_FAILED)]
    for name, hook in list(dict.fromkeys(map(tuple, facts)))[:_MAX_NOTES]:
        note = (
            f"{hook} of {name} failed in a process that has only a part of the tests. If it checks "
            "the suite as a whole, run with -j 1 --isolate slot"
        )
        if hook.startswith("pytest_collection") or name not in roles:
            yield f"{note}, or have it check only the files that were collected."
        elif roles[name].kind == "lead":
            yield f'{note}, or have it return early if hasattr(config, "workerinput").'
        else:
            line = _config_line(plan, name, "lead")
            yield f"{note}; or, if it skips xdist's workers, set: {line}"


def _config_line(plan: Plan, name: str, kind: RoleKind) -> str:
    """Returns the line of config that gives a plugin this role."""
    if name.endswith(".py"):
        name = paths.relative(os.path.join(plan.suites[0].rootdir, name), plan.root)
    chosen = {**plan.settings.plugin_roles, name: kind}
    entries = (f'{json.dumps(key, ensure_ascii=False)} = "{it}"' for key, it in chosen.items())
    return f"plugin-roles = {{ {', '.join(entries)} }}"


def killed_services(files: Sequence[FileResult]) -> Iterator[str]:
    """Yields hints for services that a file started for all, and that were killed as leaks."""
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
        if not later:
            continue
        for command in (it.partition(" (pid ")[0] for it in attempt.leaked):
            by_command.setdefault(
                command,
                f"{later[0]} failed after `{command}`, which {file.path} had left behind, was "
                f"killed. If later tests need it, set: keep-alive = ['{_pattern_for(command)}']",
            )
    by_command.pop(A_FORK, None)
    yield from list(by_command.values())[:_MAX_NOTES]


def _pattern_for(command: str) -> str:
    """Returns a pattern for a TOML literal string, which fits other ports and temp folders too."""

    def of_word(word: str) -> str:
        if tempfile.gettempdir() in word or not word.isprintable() or "'" in word:
            return r"\S+"
        return re.sub(r"\d+", r"\\d+", re.escape(word).replace(r"\-", "-"))

    return " ".join(map(of_word, command.split(" ")[:_WORDS_OF_A_PATTERN]))

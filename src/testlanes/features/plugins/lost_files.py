"""Saves, in the run's folder, what hooks have replaced or deleted, and says where."""

import contextlib
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from testlanes.features.plugins import REPLACED
from testlanes.features.plugins.copies import LIMIT, Copies, size_of, version_of
from testlanes.model.plan import Plan
from testlanes.model.wording import counted, size_text
from testlanes.runner.state import Tally
from testlanes.system import paths

_MAX_NOTES = 3

# What one process has journaled of one file: its `path`, the `verb`, the hook's `code`, the version
# that it has `lost`, and at the process's end the version that it has `left`.
_Fact = dict[str, Any]


def save_lost_files(
    plan: Plan, tally: Tally, copies: Copies, folder: Path, tests_ended_at: float
) -> Iterator[str]:
    """Copies the earlier versions into `folder`, and yields a note for each hook that lost one."""
    by_path: dict[str, list[_Fact]] = defaultdict(list)
    for found in tally.findings.values():
        for fact in found.observed(REPLACED):
            by_path[fact["path"]].append(fact)
    by_hook: dict[tuple[str, int, str, str], list[str]] = defaultdict(list)
    unsaved = 0
    for path, facts in by_path.items():
        if versions := _lost_versions(path, facts, tests_ended_at):
            unsaved += _save(versions, copies, folder / _name_in_the_folder(path, plan))
            blamed = next((fact for fact in facts if fact["lost"]), facts[0])
            file, line, function = blamed["code"]
            by_hook[file, line, function, blamed["verb"]].append(_shown(path, plan))
    where = f"The earlier contents are in {_shown(str(folder), plan)}"
    if unsaved:
        where += f", but for {counted(unsaved, 'version')} past the limit of {size_text(LIMIT)}"
    for (file, line, function, verb), lost in list(by_hook.items())[:_MAX_NOTES]:
        more = f" and {counted(len(lost) - 1, 'other file')}" if len(lost) > 1 else ""
        yield (
            f"{function} ({_shown(file, plan)}:{line}) {verb} {lost[0]}{more}, which another "
            f"process of this run had written. {where}. It runs in every process. Have it append, "
            'or put os.getpid() in the name; or give it the role "lead" in `plugin-roles`, if it '
            "is written for xdist; or run with -j 1 --isolate slot."
        )


def _lost_versions(path: str, facts: list[_Fact], tests_ended_at: float) -> list[str]:
    now = version_of(path)
    left = dict.fromkeys(filter(None, (fact.get("left") for fact in facts)))
    replaced = dict.fromkeys(filter(None, (fact["lost"] for fact in facts)))
    if _is_written_since(path, tests_ended_at):
        # The lead has written the file. Nothing is lost, unless some process had more in it.
        if size_of(now) >= max(map(size_of, replaced | left), default=0):
            return []
    elif not replaced and len(left) < 2:
        # Only one process wrote the file. Its content is there, perhaps with more appended.
        return []
    return [version for version in replaced | left if version != now]


def _save(versions: list[str], copies: Copies, path: Path) -> int:
    """Saves the versions as `NAME.1`, `NAME.2` and on. Returns how many it could not."""
    saved = 0
    for version in versions:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(copies.path_of(version), f"{path}.{saved + 1}")
            saved += 1
    return len(versions) - saved


def _name_in_the_folder(path: str, plan: Plan) -> Path:
    shown = Path(_shown(path, plan))
    return shown.relative_to(shown.anchor)


def _is_written_since(path: str, moment: float) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime >= moment
    return False


def _shown(path: str, plan: Plan) -> str:
    is_inside = path.startswith(plan.root + os.sep)
    return paths.relative(path, plan.root) if is_inside else path

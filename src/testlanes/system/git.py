"""Every call of git."""

import contextlib
import os
import subprocess
from pathlib import Path

_TIMEOUT = 60


class GitFailed(Exception):
    pass


def changed_files(folder: str, reference: str) -> list[str]:
    """Returns what differs from the merge base, committed or not, as paths from `folder`."""
    base = _git(folder, "merge-base", "--end-of-options", reference, "HEAD").strip()
    top = _git(folder, "rev-parse", "--show-toplevel").rstrip("\n")
    listed = _git(top, "diff", "--name-only", "--no-renames", "-z", base, "--")
    listed += _git(top, "ls-files", "--others", "--exclude-standard", "-z")
    paths = [os.path.relpath(os.path.join(top, name), folder) for name in _names(listed)]
    return [path.replace(os.sep, "/") for path in paths]


def working_tree(folder: str) -> list[str]:
    """Returns what git tracks or would, as paths from `folder`. A submodule is only named."""
    return _names(_git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard"))


def ignored(folder: str) -> list[str]:
    """Returns the files and the whole folders that git ignores, as paths from `folder`."""
    # Unlike `ls-files --directory`, this names no folder that merely holds nothing else.
    listed = _git(folder, "--no-optional-locks", "status", "-z", "--ignored=matching", "-unormal")
    return [entry.removeprefix("!! ") for entry in _names(listed) if entry.startswith("!! ")]


def is_ignored(folder: str) -> bool:
    try:
        return bool(_git(folder, "check-ignore", folder))
    except GitFailed:
        return False


def _names(listed: str) -> list[str]:
    return [name for name in listed.split("\0") if name]


def _git(folder: str, *arguments: str) -> str:
    command = ["git", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise GitFailed(error) from None
    if done.returncode:
        complaint = os.fsdecode(done.stderr).strip().partition("\n")[0]
        raise GitFailed(complaint or "git found no answer, such as a common ancestor")
    return os.fsdecode(done.stdout)


def path_in_checkout(folder: str) -> str | None:
    """Returns the folder's path from the top of its checkout, or None outside of one."""
    top = _top_of(folder)
    return Path(folder).relative_to(top).as_posix() if top else None


def _top_of(folder: str) -> Path | None:
    """Finds the top without git, which in a container often distrusts the checkout's owner."""
    upwards = Path(folder), *Path(folder).parents
    return next((top for top in upwards if os.path.exists(top / ".git")), None)


def commit_of(folder: str) -> str:
    """Returns the commit that is checked out, or "". Like `_top_of`, this does not call git."""
    if (top := _top_of(folder)) is None:
        return ""
    with contextlib.suppress(OSError, StopIteration, UnicodeError):
        git_folder = top / ".git"
        # In a worktree or a submodule, a file names the folder.
        if git_folder.is_file():
            git_folder = git_folder.parent / git_folder.read_text().removeprefix("gitdir:").strip()
        head = (git_folder / "HEAD").read_text().strip()
        if not head.startswith("ref: "):
            return head
        branch, common = head.removeprefix("ref: "), git_folder
        if (git_folder / "commondir").exists():
            common = git_folder / (git_folder / "commondir").read_text().strip()
        if (common / branch).exists():
            return (common / branch).read_text().strip()
        packed = (line.split() for line in (common / "packed-refs").read_text().splitlines())
        return next(words[0] for words in packed if words[1:] == [branch])
    return ""

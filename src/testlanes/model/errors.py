"""Exit codes, and the errors that end a command with one."""

import difflib
import errno
import traceback
from collections.abc import Iterable
from enum import IntEnum


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    INTERNAL = 3
    EMPTY = 5


SIGNAL_BASE = 128
_NAMES_OFFERED = 5


class CommandError(Exception):
    """What is wrong and where, with a hint that says what to do."""

    exit_code = ExitCode.FAILED

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return self.message


class UsageError(CommandError):
    exit_code = ExitCode.USAGE


class UnknownOptions(UsageError):
    """Arguments that pytest's parser has refused. `known` lists the flags that it accepts."""

    def __init__(self, words: list[str], known: list[str]) -> None:
        super().__init__(f"unrecognized arguments: {' '.join(words)}")
        self.words, self.known = words, known


class RunnerError(CommandError):
    exit_code = ExitCode.INTERNAL


class OutputError(RunnerError):
    """The output cannot be written. The run stops as at a signal, but reports an error."""


class EmptySelection(CommandError):
    exit_code = ExitCode.EMPTY


class Interrupted(BaseException):
    """A signal that came while no test was running."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def explained(error: BaseException) -> CommandError:
    """Returns any error as a `CommandError`. Only a bug of ours shows a traceback."""
    if isinstance(error, CommandError):
        return error
    is_shortage = isinstance(error, OSError) and error.errno in (errno.EAGAIN, errno.ENOMEM)
    # Python has no error number for a thread that it cannot start.
    if is_shortage or (isinstance(error, RuntimeError) and "start new thread" in str(error)):
        hint = "Lower --jobs, or check the free memory, `ulimit -u` and the container's pids limit."
        return RunnerError(f"the system has no room for another process or thread: {error}", hint)
    if isinstance(error, OSError):
        hint = "Check the free space and the permissions there, and in the temp folder."
        if error.errno == errno.EFBIG:
            hint = "Raise the limit on a file's size: see `ulimit -f`."
        return RunnerError(str(error), hint)
    return bug("".join(traceback.format_exception(error)))


def bug(detail: str, where: str = "") -> RunnerError:
    """Returns the error for a bug in run-tests, whose traceback is `detail`."""
    place = f", in {where}" if where else ""
    return RunnerError(f"a bug in run-tests{place}:\n{detail}")


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the name probably meant, or else the nearest few."""
    known = sorted(set(known))
    if meant := lookalike(name, known):
        return f"Did you mean {meant!r}?"
    nearest = difflib.get_close_matches(name, known, n=_NAMES_OFFERED, cutoff=0)
    label = "Known" if len(nearest) == len(known) else "The nearest"
    return f"{label}: {', '.join(map(repr, nearest))}." if nearest else ""


def lookalike(name: str, known: Iterable[str]) -> str:
    return next(iter(difflib.get_close_matches(name, sorted(known), n=1)), "")

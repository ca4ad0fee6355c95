"""Divides a command line between run-tests and pytest, so that any pytest command line works.

An option that run-tests does not have goes to pytest. Only pytest knows whether the word after such
an option is its value or a path, so that word is marked for `commands/arguments.py`.
"""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click

# Maps each flag of a command to whether it takes a value.
Options = Mapping[str, bool]

# pytest's options that run-tests has under other names.
_TRANSLATED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["--sw", "--stepwise"], ("--exitfirst", "--last-failed")),
    **dict.fromkeys(["--sw-skip", "--stepwise-skip"], ("--maxfail=2", "--last-failed")),
    **dict.fromkeys(["--sw-reset", "--stepwise-reset"], ("--exitfirst",)),
    "--collectonly": ("--collect-only",),
}
_COUNTS_OF_WORKERS = ("-n", "--numprocesses", "--maxprocesses")
_COLORS = {"yes": "always", "no": "never"}
# Options that run-tests takes even after `--`, since they cannot be left to each test process.
_OURS_ANYWHERE = ("-m", "-k", "-s", "--lf", "--last-failed", "--pdb", "--co", "--collect-only")
# pytest's short options that take no value, and so can be combined, as in `-xvs`.
_PYTESTS_SWITCHES = "xvqsld"
# The options with which pytest runs no test, so that there is nothing to isolate.
_RUNNING_NO_TEST = {
    *("-h", "--help", "-V", "--version", "--markers", "--cache-show"),
    *("--fixtures", "--funcargs", "--fixtures-per-test"),
    *("--setup-only", "--setuponly", "--setup-plan", "--setupplan"),
}
_MAX_ARGUMENT_FILES = 100


@dataclass
class Division:
    """A command line, sorted into the options of run-tests, the paths, and pytest's arguments."""

    ours: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    pytest_args: list[str] = field(default_factory=list)
    # Maps the index of each of `pytest_args` that may be a path to the number of paths before it.
    doubtful: dict[int, int] = field(default_factory=dict)
    runs_no_test: bool = False


def divide(words: Sequence[str], own: Options) -> Division:
    return _Divider(words, own).division()


class _Divider:
    def __init__(self, words: Sequence[str], own: Options) -> None:
        self._words, self._all_own = deque(words), own
        self._own = own  # after `--`, only those in _OURS_ANYWHERE
        self._division = Division()
        # Translated options go before the typed ones, so that the typed ones win.
        self._translated: list[str] = []
        self._workers: dict[str, str] = {}
        self._is_past_dashes = False
        # As in `--backends cpu gpu -- tests`, where pytest takes what follows for paths.
        self._dashes_ended_values = False
        self._may_be_a_value = False
        self._files_read = 0

    def division(self) -> Division:
        while self._words:
            self._take(self._words.popleft())
        division = self._division
        division.ours[:0] = [*self._translated, *self._jobs()]
        is_pyargs = "--pyargs" in division.pytest_args
        for index in list(division.doubtful):
            # A word that names no file is left to pytest, which takes it as a value or complains.
            word = division.pytest_args[index]
            if not (is_pyargs or "::" in word or os.path.lexists(word)):
                del division.doubtful[index]
        return division

    def _take(self, word: str) -> None:
        if word == "--":
            self._is_past_dashes = True
            self._dashes_ended_values = bool(self._division.pytest_args)
            self._own = {flag: it for flag, it in self._all_own.items() if flag in _OURS_ANYWHERE}
        elif word.startswith("@") and not os.path.lexists(word):
            self._words.extendleft(reversed(self._lines_of(word[1:])))
        elif word.startswith("--"):
            flag, equals, value = word.partition("=")
            self._take_option(flag, value if equals else None, word)
        elif word.startswith("-") and word != "-":
            self._take_letters(word)
        else:
            self._take_bare(word)

    def _take_bare(self, word: str) -> None:
        division = self._division
        if self._dashes_ended_values:
            division.paths.append(word)
        elif self._is_past_dashes:
            division.pytest_args.append(word)
        elif self._may_be_a_value:
            division.doubtful[len(division.pytest_args)] = len(division.paths)
            division.pytest_args.append(word)
        else:
            division.paths.append(word)

    def _take_letters(self, word: str) -> None:
        flag, rest = word[:2], word[2:]
        takes_value = self._own.get(flag, flag[1] not in _PYTESTS_SWITCHES)
        if rest and not takes_value:
            self._take_option(flag, None, flag)
            self._take_letters(f"-{rest}")
        else:
            self._take_option(flag, rest.removeprefix("=") if rest else None, word)

    def _take_option(self, flag: str, value: str | None, word: str) -> None:
        """Sorts one option. `value` is given if `word` itself holds one, as in `--jobs=4`."""
        division = self._division
        self._may_be_a_value = self._dashes_ended_values = False
        if flag in self._own:
            if self._own[flag] and value is None and self._words:
                value = self._words.popleft()
            if value is None:
                division.ours.append(flag)
            elif self._own[flag]:
                division.ours += [flag, _COLORS.get(value, value) if flag == "--color" else value]
            else:
                division.ours.append(word)  # a switch with a value, which click will refuse
        elif flag in _COUNTS_OF_WORKERS and "--jobs" in self._all_own:
            if value is None and not self._words:
                raise click.UsageError(f"{flag} needs a number, or auto")
            self._workers[flag] = self._words.popleft() if value is None else value
        elif flag in _TRANSLATED and "--collect-only" in self._all_own:
            self._translated += _TRANSLATED[flag]
        else:
            if flag == "--trace" and "--pdb" in self._all_own:
                self._translated.append("--pdb")
            division.runs_no_test |= flag in _RUNNING_NO_TEST
            division.pytest_args.append(word)
            is_switch = len(word) == 2 and word[1] in _PYTESTS_SWITCHES
            self._may_be_a_value = not (is_switch or (word.startswith("--") and "=" in word))

    def _jobs(self) -> list[str]:
        """Returns the `--jobs` that stands for xdist's `-n` and `--maxprocesses`."""
        count = self._workers.get("-n") or self._workers.get("--numprocesses")
        if count is None:
            return []
        if count in ("auto", "logical"):
            from testlanes.system import system

            count = str(system.usable_cpus())
        limit = self._workers.get("--maxprocesses", count)
        if not (count.isdecimal() and limit.isdecimal()):
            raise click.UsageError("-n and --maxprocesses take a number, and -n also auto")
        return ["--jobs", str(max(min(int(count), int(limit)), 1))]

    def _lines_of(self, path: str) -> list[str]:
        """Returns the arguments in a file, which has one on each line, as for pytest."""
        self._files_read += 1
        if self._files_read > _MAX_ARGUMENT_FILES:
            raise click.UsageError(f"@{path} names itself, or over {_MAX_ARGUMENT_FILES} files")
        try:
            text = Path(path).read_text(encoding="utf-8-sig")
        except OSError as error:
            message = f"cannot read the arguments in {path}: {error.strerror}"
            raise click.UsageError(message) from None
        except UnicodeDecodeError:
            raise click.UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from None
        return [line for line in text.splitlines() if line.strip()]

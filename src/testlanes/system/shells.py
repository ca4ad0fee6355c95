"""Command lines that a user can paste."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

ShellName = Literal["sh", "powershell"]
# In a word or a value, this character stands for a fresh temp folder.
FRESH_FOLDER = "\0"

_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s'"])+""")


class Shell(ABC):
    name: ShellName

    @abstractmethod
    def quote(self, word: str) -> str: ...

    @abstractmethod
    def unquote(self, word: str) -> str: ...

    @abstractmethod
    def split(self, line: str) -> list[str]:
        """Splits a command that a user has given as one text. Nothing in it is expanded."""

    @abstractmethod
    def line(self, env: Mapping[str, str], words: Sequence[str]) -> str:
        """Returns a command line that sets the variables, and that ends in the last word."""

    def join(self, words: Iterable[str]) -> str:
        return " ".join(map(self.quote, words))

    def narrowed(self, line: str, name: str) -> str:
        """Narrows a line that ends in a file, or in some of its node ids, to one of its tests."""
        *earlier, last = _WORD.finditer(line)
        file, separator, _ = self.unquote(last[0]).partition("::")
        while separator and earlier and self.unquote(earlier[-1][0]).startswith(f"{file}::"):
            last = earlier.pop()
        return line[: last.start()] + self.quote(f"{file}::{name}")


class _Sh(Shell):
    name = "sh"

    def quote(self, word: str) -> str:
        parts = [shlex.quote(part) if part else "" for part in word.split(FRESH_FOLDER)]
        # The folder is made where it is first named, so that the line is one command.
        return '"${RUN_TESTS_TMP:=$(mktemp -d)}"'.join(parts) or "''"

    def unquote(self, word: str) -> str:
        return "".join(shlex.split(word))

    def split(self, line: str) -> list[str]:
        return shlex.split(line)

    def line(self, env: Mapping[str, str], words: Sequence[str]) -> str:
        assignments = [f"{name}={self.quote(value)}" for name, value in env.items()]
        # gdb takes `env`, and no bare assignment.
        return " ".join(["env", *assignments, self.join(words)]) if env else self.join(words)


class _PowerShell(Shell):
    name = "powershell"
    # Words that need no quotes. PowerShell would split -a.b at the dot, and read 1e3 or 1kb as
    # a number.
    _PLAIN = re.compile(r"[A-Za-z_][\w/\\.:-]*|--?[A-Za-z][\w-]*|--|0|[1-9][0-9]{0,8}", re.ASCII)
    # PowerShell takes curly quotes for straight ones.
    _SINGLE = "'\u2018\u2019\u201a\u201b"
    _SPECIAL_IN_DOUBLE = re.compile('[`$"\u201c\u201d\u201e]')

    def quote(self, word: str) -> str:
        return word if self._PLAIN.fullmatch(word) else self._literal(word)

    def unquote(self, word: str) -> str:
        is_quoted = word.startswith("'")
        return re.sub(f"([{self._SINGLE}])\\1", r"\1", word[1:-1]) if is_quoted else word

    def split(self, line: str) -> list[str]:
        words = shlex.shlex(line, posix=True)
        # A back slash belongs to a path.
        words.whitespace_split, words.commenters, words.escape = True, "", ""
        return list(words)

    def line(self, env: Mapping[str, str], words: Sequence[str]) -> str:
        steps = []
        if any(FRESH_FOLDER in text for text in (*env.values(), *words)):
            fresh = "Join-Path ([IO.Path]::GetTempPath()) (New-Guid)"
            steps.append(f"$tmp = (New-Item -Type Directory ({fresh})).FullName")
        steps += [f"${{env:{name}}} = {self._literal(value)}" for name, value in env.items()]
        call = "" if self._PLAIN.fullmatch(words[0]) else "& "
        return "; ".join([*steps, call + self.join(words)])

    def _literal(self, text: str) -> str:
        if FRESH_FOLDER in text:
            escaped = self._SPECIAL_IN_DOUBLE.sub(r"`\g<0>", text)
            return '"' + escaped.replace(FRESH_FOLDER, "${tmp}") + '"'
        return "'" + re.sub(f"[{self._SINGLE}]", r"\g<0>\g<0>", text) + "'"


SHELLS: dict[ShellName, Shell] = {"sh": _Sh(), "powershell": _PowerShell()}

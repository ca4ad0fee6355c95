"""A rich console that interprets no markup, and survives a closed or stalled pipe."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Callable
from typing import IO, TextIO, cast

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from testlanes.model.errors import OutputError
from testlanes.report.relay import Relay
from testlanes.report.text import printable

# Wide enough that nothing in a CI log is ever wrapped or cut.
_LOG_WIDTH = 10_000

STYLES = {
    "passed": "green",
    "xpassed": "green",
    "failed": "bold red",
    "error": "bold red",
    "crashed": "bold magenta",
    "timeout": "bold magenta",
    "not-run": "red",
    "interrupted": "bold red",
    "flaky": "yellow",
    "skipped": "yellow",
    "xfailed": "yellow",
    "empty": "dim",
}


def note(text: str) -> Text:
    return Text.assemble(("note: ", "yellow"), printable(text))


def warning(text: str) -> Text:
    return Text.assemble(("warning: ", "yellow"), printable(text))


def error(text: str) -> Text:
    return Text.assemble(("error: ", "bold red"), printable(text))


def plain_table(is_tight: bool = False) -> Table:
    padding = (0, 0 if is_tight else 1)
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=padding)


def fail_unless_reader_left(cause: OSError) -> None:
    """Raises for a failed write, unless the pipe or terminal was closed, as under `| head`."""
    # Windows gives EINVAL for a closed pipe (bpo-19612).
    if cause.errno not in (errno.EPIPE, errno.EIO, errno.EINVAL):
        message = f"cannot write the output: {cause.strerror}"
        raise OutputError(message, "Free some space where it is redirected to.")


class Stream:
    """An output that calls `on_failure` when a write fails, and then discards what follows."""

    def __init__(
        self, stream: TextIO, on_failure: Callable[[OSError], None] = fail_unless_reader_left
    ) -> None:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        # A Node.js parent gives us non-blocking pipes. Python drops text when such a pipe is full.
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.set_blocking(stream.fileno(), True)
        self._stream = stream
        self._on_failure = on_failure
        self.encoding = stream.encoding
        self.isatty, self.fileno = stream.isatty, stream.fileno
        self._relay: Relay | None = None

    @property
    def backlog(self) -> int:
        return self._relay.backlog if self._relay else 0

    def write_in_background(self) -> None:
        self._relay = Relay(self._write_now)

    def drain(self, gives_up: Callable[[], bool]) -> bool:
        """Waits until all is written, or `gives_up()` is true. Returns whether all was written."""
        if self._relay is None or self._relay.close(gives_up):
            return True
        # The relay's thread holds the stream's lock, which Python's exit would wait for.
        nowhere = open(os.devnull, "w")  # noqa: SIM115
        vars(sys).update(stdout=nowhere, __stdout__=nowhere)
        return False

    def write(self, text: str) -> None:
        if self._relay:
            self._relay.write(text)
        else:
            self._write_now(text)

    def _write_now(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as cause:
            with contextlib.suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            self._on_failure(cause)

    def flush(self) -> None:
        """Does nothing, since every write is flushed."""


def make_console(stream: Stream, color: str = "auto") -> Console:
    is_screen = stream.isatty() and os.environ.get("TERM") != "dumb"
    is_forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
    is_color_wanted = not os.environ.get("NO_COLOR") and (is_screen or is_forced)
    has_color = color == "always" or (color == "auto" and is_color_wanted)
    return Console(
        file=cast(IO[str], stream),
        force_terminal=is_screen or has_color,
        force_interactive=is_screen,
        color_system="standard" if has_color else None,
        no_color=not has_color,
        width=None if is_screen else _LOG_WIDTH,
        height=None if is_screen else 50,
        soft_wrap=True,
        markup=False,
        emoji=False,
        highlight=False,
    )

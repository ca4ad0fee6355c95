"""The program's entry. An exception during an import can end anywhere, so Ctrl-C waits."""

import gc
import signal
import sys

_deferred_signals: list[int] = []
# With one of these words, no template would serve that starts as the runner has.
_WITHOUT_AN_EARLY_TEMPLATE = {
    *("report", "history", "lanes", "-h", "--help", "--version"),
    *("--changed", "--pdb", "--start=spawn", "spawn"),
}


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _defer)

    # Imports make many objects and little garbage.
    gc.disable()
    is_plain_python = len(sys.orig_argv) == len(sys.argv) + 1
    if sys.platform == "linux" and is_plain_python:
        _start_the_template()
    from testlanes.cli.main import main as commands

    commands(prog_name="run-tests")


def imports_are_done() -> None:
    """Ctrl-C raises again from here on, and at once if it has been pressed."""
    gc.freeze()
    gc.enable()
    if signal.getsignal(signal.SIGINT) is _defer:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if _deferred_signals:
        raise KeyboardInterrupt


def _start_the_template() -> None:
    if _WITHOUT_AN_EARLY_TEMPLATE.isdisjoint(sys.argv):
        from testlanes.execute.fork.starting import start_early

        start_early()


def _defer(number: int, _: object) -> None:
    _deferred_signals.append(number)

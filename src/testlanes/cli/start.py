"""The program's entry. Ctrl-C is deferred during imports, where no handler could report it."""

import gc
import signal
import sys

_deferred_signals: list[int] = []
# With any of these arguments, no template is needed, or it must be started differently.
_WITHOUT_AN_EARLY_TEMPLATE = {
    *("report", "history", "lanes", "-h", "--help", "--version"),
    *("--changed", "--pdb", "--start=spawn", "spawn"),
}


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _defer)

    # Imports make many objects and little garbage.
    gc.disable()
    has_no_python_flags = len(sys.orig_argv) == len(sys.argv) + 1
    wants_template = has_no_python_flags and _WITHOUT_AN_EARLY_TEMPLATE.isdisjoint(sys.argv)
    if sys.platform == "linux" and wants_template:
        from testlanes.execute.fork.starting import start_early

        start_early()
    from testlanes.cli.main import main as commands

    commands(prog_name="run-tests")


def imports_are_done() -> None:
    """Turns garbage collection and Ctrl-C back on. Raises if Ctrl-C was pressed meanwhile."""
    gc.freeze()
    gc.enable()
    if signal.getsignal(signal.SIGINT) is _defer:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if _deferred_signals:
        raise KeyboardInterrupt


def _defer(number: int, _: object) -> None:
    _deferred_signals.append(number)

"""The program's entry. An exception during an import can end anywhere, so Ctrl-C waits."""

import gc
import signal

_held: list[int] = []


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _hold)

    # Imports make many objects and little garbage.
    gc.disable()
    from testlanes.cli.main import main as commands

    commands(prog_name="run-tests")


def imports_are_done() -> None:
    """Ctrl-C raises again from here on, and at once if it has been pressed."""
    gc.freeze()
    gc.enable()
    if signal.getsignal(signal.SIGINT) is _hold:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if _held:
        raise KeyboardInterrupt


def _hold(number: int, _: object) -> None:
    _held.append(number)

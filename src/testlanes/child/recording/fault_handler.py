"""Python's faulthandler in a pytest process: where it reports, and when it is on.

pytest has it on from its configuration to its end. We have it on before and after that too, for a
crash in a conftest or at exit, but never against the suite: a JVM, for one, needs SIGSEGV itself.
"""

import contextlib
import faulthandler
import signal
from collections.abc import Iterator

from testlanes.system import system
from testlanes.system.interface import Trap

FATAL_SIGNALS = tuple(
    number
    for number in signal.Signals
    if number.name in ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL")
)
# Bound now, because a test may patch them.
_enable, _disable, _is_enabled = faulthandler.enable, faulthandler.disable, faulthandler.is_enabled


class FaultHandler:
    """Has faulthandler write to `descriptor`. With a trap, the runner sees each signal first."""

    def __init__(self, descriptor: int, trap: Trap | None) -> None:
        self.descriptor, self.trap = descriptor, trap
        # PYTHONFAULTHANDLER may have switched it on.
        self._was_on_at_start = _is_enabled()
        self._installed_handlers: dict[int, int] = {}

    def switch_on(self) -> None:
        # Only faulthandler uses one handler for all five. Disabling it restores the earlier ones.
        if len(set(_handlers().values())) == 1:
            _disable()
        with self._taking_over():
            pass

    def leave_to_the_suite(self) -> None:
        """Switches faulthandler off again, for a suite that runs with `-p no:faulthandler`."""
        if not self._was_on_at_start:
            _disable()

    @property
    def is_below_another_handler(self) -> bool:
        """Whether a handler may lie over faulthandler's, so that disabling would remove it too."""
        is_on_top = bool(self._installed_handlers) and _handlers() == self._installed_handlers
        return _is_enabled() and not is_on_top

    @contextlib.contextmanager
    def while_pytest_switches_it_on(self) -> Iterator[None]:
        # If pytest found faulthandler on, it would enable it at its end, whatever the suite did.
        if not self.is_below_another_handler:
            _disable()
        with self._taking_over():
            yield

    @contextlib.contextmanager
    def while_pytest_switches_it_off(self) -> Iterator[None]:
        was_on = _is_enabled()
        yield
        if was_on and not any(_handlers().values()):
            self.switch_on()

    @contextlib.contextmanager
    def _taking_over(self) -> Iterator[None]:
        before = _handlers()
        yield
        _enable(self.descriptor)
        for number, handler in _handlers().items():
            if self.trap and handler != before[number]:
                # Another handler, such as a sanitizer's or a JVM's, may yet recover.
                self.trap.set_before_handler(number, is_fatal=not before[number])
        self._installed_handlers = _handlers()


def _handlers() -> dict[int, int]:
    return system.own.signal_handlers(FATAL_SIGNALS)

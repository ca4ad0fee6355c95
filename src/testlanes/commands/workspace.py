"""What every command that looks at the suite starts from: a host, a lister, leads and signals."""

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from testlanes.commands.arguments import resolve_arguments
from testlanes.config.sources import Sources
from testlanes.execute.host import Host
from testlanes.execute.launch.environment import Interpreter
from testlanes.features.joined import EXTENSIONS
from testlanes.features.lead.leads import Leads
from testlanes.features.lead.listing import list_as_worker
from testlanes.model.control import Stopped
from testlanes.model.errors import CommandError, Interrupted, OutputError
from testlanes.model.invocation import Invocation
from testlanes.plan.lister import Lister
from testlanes.system import system


@dataclass(frozen=True)
class Workspace:
    """The long-lived objects of a command. Lower layers are given only the parts that they need."""

    host: Host
    lister: Lister
    leads: Leads


@contextlib.contextmanager
def opened(invocation: Invocation, *, runs_tests: bool = False) -> Iterator[Workspace]:
    """Yields a workspace. An error that a signal or a full disk caused is raised as just that."""
    sources = Sources(invocation, os.environ, os.getcwd())
    host = Host(sources.cwd, lambda event: None, Interpreter.of_this_process(), EXTENSIONS)
    leads, signals = Leads(host), host.control.signals
    with (
        contextlib.closing(host),
        _catching_signals(host.control.interrupt),
        contextlib.closing(leads),
    ):
        try:
            if (resolved := resolve_arguments(sources, host)) != invocation:
                sources = Sources(resolved, os.environ, sources.cwd)
            list_files = functools.partial(list_as_worker, host, leads)
            yield Workspace(host, Lister(sources, host, list_files, runs_tests), leads)
        except OutputError:
            raise
        except (Stopped, CommandError, OSError) as error:
            if signals:
                raise Interrupted(signals[0]) from None
            # A listing that cannot write fails in many ways, none of which says so.
            if full_disk := host.full_disk():
                raise full_disk from error
            raise
        if signals and not runs_tests:
            raise Interrupted(signals[0])


@contextlib.contextmanager
def _catching_signals(handle: Callable[[int], None]) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in system.stop_signals}
    for number, handler in before.items():
        # Under nohup, a hang-up is to be ignored.
        if handler != signal.SIG_IGN or signal.Signals(number).name != "SIGHUP":
            signal.signal(number, lambda number, _: handle(number))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

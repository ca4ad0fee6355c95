"""Runs pytest with the suite's own arguments, and gives it our plugins at the last safe moment."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.listing.conftests import ConftestGuard
from testlanes.child.options import OptionSetter
from testlanes.child.protocol import CAPTURES, OPTIONS_REFUSED, Rank, Request, Step
from testlanes.child.recording.bugs import BugReporter, report_if_ours
from testlanes.child.recording.fault_handler import FaultHandler
from testlanes.child.recording.session_status import journal_exception

__tracebackhide__ = True


@dataclass(frozen=True)
class ProcessContext:
    request: Request
    journal: JournalWriter
    fault_handler: FaultHandler
    preloaded: Sequence[str] = ()
    rank: Rank | None = None


GetContext = Callable[[pytest.Config], ProcessContext]
PluginsFor = Callable[[ProcessContext, pytest.Config], Iterable[object]]


def run_pytest(args: Sequence[str], get_context: GetContext, plugins_for: PluginsFor) -> int:
    bootstrap = _Bootstrap(get_context, plugins_for)
    try:
        return int(pytest.main(list(args), plugins=[bootstrap]))
    except BaseException as error:
        if bootstrap.journal:
            journal_exception(error, bootstrap.journal)
            report_if_ours(error, bootstrap.journal)
        raise


class _Bootstrap:
    def __init__(self, get_context: GetContext, plugins_for: PluginsFor) -> None:
        self._get_context, self._plugins_for = get_context, plugins_for
        self.journal: JournalWriter | None = None
        # The config and the arguments, once the first conftests have added their options.
        self._parsed: tuple[pytest.Config, list[str]] | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_parse(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except pytest.UsageError:
            if self.journal and self._parsed:
                flags = _refusal(*self._parsed)
                self.journal.write(Step.OBSERVED, topic=OPTIONS_REFUSED, fact=flags)
            raise

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, parser: pytest.Parser, args: list[str]
    ) -> Generator[None, object, object]:
        # A template forks here: the config is read and the plugins are imported, but nothing is
        # captured or measured yet, and no conftest has run.
        context = self._get_context(early_config)
        request, journal = context.request, context.journal
        self.journal = journal
        if request.args != request.opening_args:
            internals.replace_arguments(early_config, args, request)
        _share_faulthandler(early_config, context.fault_handler)
        plugins: list[object] = [BugReporter(journal), OptionSetter(request, journal, early_config)]
        plugins += self._plugins_for(context, early_config)
        for plugin in plugins:
            early_config.pluginmanager.register(plugin, f"run-tests-{type(plugin).__name__}")
        captures = [os.path.join(request.folder, name) for name in CAPTURES]
        with internals.capturing_to(captures):
            result = yield
        for plugin in plugins:
            if isinstance(plugin, ConftestGuard):
                plugin.drop_unknown_arguments(parser, args, request.args[: request.path_count])
        self._parsed = early_config, args
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None, object, object]:
        with internals.remembering_builtin_fixtures():
            return (yield)


def _refusal(config: pytest.Config, args: list[str]) -> dict[str, list[str]]:
    unknown: list[str] = []
    # The parser raises again if a known option has a wrong value.
    with contextlib.suppress(pytest.UsageError):
        _, unknown = internals.paths_and_unknown_options(config, args)
    return {"unknown": unknown, "known": internals.flags_of(config)}


def _share_faulthandler(config: pytest.Config, handler: FaultHandler) -> None:
    """Keeps faulthandler on our file. pytest would have it write among the other output."""
    if not (hooks := internals.faulthandler_hooks(config)):
        handler.leave_to_the_suite()
        return
    configure, unconfigure = hooks

    @contextlib.contextmanager
    def configuring() -> Iterator[None]:
        if handler.is_below_another_handler:
            # A conftest has installed the other handler, which plain pytest would leave in place.
            internals.mute([unconfigure])
        with handler.while_pytest_switches_it_on():
            yield

    internals.run_within(configure, configuring)
    internals.run_within(unconfigure, handler.while_pytest_switches_it_off)

"""`run-tests report`: show, merge or convert saved results."""

from collections.abc import Sequence
from pathlib import Path

from testlanes.config.sources import flag_settings
from testlanes.model.invocation import Invocation
from testlanes.report.terminal import Terminal
from testlanes.store.merge import merge
from testlanes.store.publishing import Destinations, publish
from testlanes.store.runs import last_results
from testlanes.store.saved import read_results


def report(invocation: Invocation, paths: Sequence[str], partial: bool) -> int:
    # The config is not read: a job that only merges needs no checkout.
    settings = flag_settings(invocation)
    if paths:
        result = merge([(path, read_results(path)) for path in paths], partial)
    else:
        start = Path(invocation.config).resolve().parent if invocation.config else Path.cwd()
        result = read_results(str(last_results(start)))
    result = publish(result, Destinations.of(settings))
    with Terminal(settings.color, invocation.verbosity) as terminal:
        terminal.show_failures(result)
        terminal.summarize(result)
    return result.exit_code

"""The commands. Each imports late, so that `--help` is quick and the template starts sooner."""

import functools
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import click

from testlanes import __version__
from testlanes.cli import options as opt
from testlanes.cli.framework import DefaultGroup, discard_stale_reports, invocation_of
from testlanes.cli.start import imports_are_done
from testlanes.model.errors import (
    SIGNAL_BASE,
    ExitCode,
    Interrupted,
    OutputError,
    UsageError,
    explained,
)
from testlanes.model.invocation import Invocation

_ANY_PATH = click.Path(readable=False)
_PATHS = click.argument("paths", nargs=-1, metavar="[PATH | NODE_ID]...", type=_ANY_PATH)


@click.group(
    cls=DefaultGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
def main() -> None:
    """Run a pytest suite with one process for each test file."""


def _exits(body: Callable[[Invocation, dict[str, Any]], int]) -> Callable[..., NoReturn]:
    """Makes a command of a function that returns an exit code or raises."""

    @functools.wraps(body)
    def command(**given: Any) -> NoReturn:
        context = click.get_current_context()
        try:
            _require_current_folder()
            code = body(invocation_of(context), given)
        except Exception as error:
            known = explained(error)
            # An OutputError comes after this run's reports are written, so they are not stale.
            if not isinstance(error, OutputError):
                discard_stale_reports(context)
            code = _complain(known.message, known.hint, known.exit_code)
        except (Interrupted, KeyboardInterrupt) as error:
            discard_stale_reports(context)
            number = getattr(error, "signal", signal.SIGINT)
            code = _complain("interrupted before any test ran", "", SIGNAL_BASE + number)
        # Python's exit would otherwise scan every object, which is a tenth of a short run.
        gc.freeze()
        sys.exit(int(code))

    return command


def _require_current_folder() -> None:
    try:
        os.getcwd()
    except FileNotFoundError:
        hint = "Change to the suite's folder."
        raise UsageError("the current folder has been deleted", hint) from None


def _complain(message: str, hint: str, code: int) -> int:
    from testlanes.report.overviews import show_error

    show_error(message, hint)
    return code


@main.command(takes_pytest_args=True)
@_PATHS
@opt.with_options(*opt.SELECTION, *opt.RUNNING, opt.RESUME, opt.COLLECT_ONLY, opt.PDB)
@opt.with_options(*opt.CLUSTER, *opt.REPORTS, opt.KEEP_RUNS, opt.STREAM, opt.CONFIG)
@click.version_option(__version__, prog_name="run-tests", message="%(prog)s %(version)s")
@_exits
def run(invocation: Invocation, given: dict[str, Any]) -> int:
    """Run a pytest suite with one process for each test file, so that no crash, hang or leak
    reaches another file. The word `run` may be left out.

    Exit codes: 0 if everything selected ran and passed, 1 for a failure, 2 for wrong usage, 3 for
    an error of run-tests itself, and 5 if no test was selected.
    """
    from testlanes.commands.workspace import opened
    from testlanes.plan.scope import scopes_of_run

    imports_are_done()
    if invocation.runs_no_test:
        from testlanes.commands.arguments import hand_over_to_pytest

        return hand_over_to_pytest(invocation)
    with opened(invocation, runs_tests=not given["collect_only"]) as workspace:
        scopes = scopes_of_run(workspace.lister)
        if given["collect_only"]:
            from testlanes.commands.list import show_selection

            return show_selection(workspace, scopes, why=False, with_tests=True, as_json=False)
        from testlanes.commands.run import run

        return run(workspace, scopes)


@main.command("list", takes_pytest_args=True)
@_PATHS
@opt.with_options(*opt.SELECTION, *opt.RUNNING, opt.TESTS, opt.WHY)
@opt.with_options(opt.FORMAT, opt.COLOR, opt.CONFIG)
@_exits
def list_(invocation: Invocation, given: dict[str, Any]) -> int:
    """Show the test files that would run, without importing them."""
    from testlanes.commands.workspace import opened
    from testlanes.plan.scope import scopes_of_run

    imports_are_done()
    with opened(invocation) as workspace:
        scopes = scopes_of_run(workspace.lister)
        from testlanes.commands.list import show_selection

        as_json = given["output_format"] == "json"
        return show_selection(workspace, scopes, given["why"], given["tests"], as_json)


@main.command(takes_pytest_args=True)
@click.argument("node_id")
@opt.with_options(*opt.SELECTION, *opt.RUNNING, opt.FORMAT, opt.COLOR, opt.CONFIG)
@_exits
def bisect(invocation: Invocation, given: dict[str, Any]) -> int:
    """Find the earlier test or import that changes a test's outcome.

    Use it on a test that passes alone but fails in the suite, or the reverse.
    """
    from testlanes.commands.bisect import bisect

    imports_are_done()
    return bisect(invocation, given["node_id"], given["output_format"] == "json")


@main.command()
@opt.with_options(opt.LANE, opt.CHANGED_SINCE, opt.FORMAT, opt.COLOR, opt.CONFIG)
@_exits
def lanes(invocation: Invocation, given: dict[str, Any]) -> int:
    """Show the lanes: the named selections of tests in the config."""
    from testlanes.commands.lanes import lanes
    from testlanes.report.overviews import show_lanes

    imports_are_done()
    entries, notes = lanes(invocation, given["changed_since"])
    show_lanes(entries, notes, given["output_format"] == "json", given["color"] or "auto")
    return ExitCode.OK


@main.command(takes_pytest_args=True)
@opt.with_options(opt.COLLECT, opt.JOBS, opt.START, opt.STARTUP_TIMEOUT)
@opt.with_options(opt.FORMAT, opt.COLOR, opt.CONFIG)
@_exits
def check(invocation: Invocation, given: dict[str, Any]) -> int:
    """Check the config against the suite, without running a test.

    Finds paths, patterns and markers that match nothing. For each partition, a list of lanes
    (named selections of tests) in the config, proves that its lanes run every test exactly once.
    """
    from testlanes.commands.check import check
    from testlanes.report.overviews import show_check

    imports_are_done()
    found = check(invocation, given["collect"])
    show_check(found, given["output_format"] == "json", given["color"] or "auto")
    return ExitCode.OK if found.ok else ExitCode.FAILED


@main.command()
@click.argument("results", nargs=-1, type=_ANY_PATH)
@opt.with_options(opt.PARTIAL, opt.BASELINE, opt.AS_KNOWN, *opt.REPORTS, opt.CONFIG)
@_exits
def report(invocation: Invocation, given: dict[str, Any]) -> int:
    """Show, merge or convert saved results.

    RESULTS are files that --json has written, or folders of them. Default: the last run.
    """
    from testlanes.commands.report import report

    imports_are_done()
    baseline = given["baseline"] or ""
    return report(invocation, given["results"], given["partial"], baseline, given["as_known"])


@main.command()
@click.argument("results", nargs=-1, type=_ANY_PATH)
@opt.with_options(opt.FORMAT, opt.COLOR, opt.CONFIG)
@_exits
def history(invocation: Invocation, given: dict[str, Any]) -> int:
    """Show the tests that have failed in earlier runs.

    RESULTS are files that --json has written, or folders of them. Default: the runs in .run-tests/.
    """
    from testlanes.commands.history import history
    from testlanes.report.overviews import show_history

    imports_are_done()
    found = history(invocation, given["results"])
    show_history(found, given["output_format"] == "json", given["color"] or "auto")
    return ExitCode.OK

"""How the commands parse and explain themselves: a default command, `--`, and grouped help."""

import contextlib
import os
import sys
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import click

from testlanes.cli.options import GENERAL, GroupedOption
from testlanes.cli.pytest_line import Division, divide
from testlanes.model.errors import ExitCode
from testlanes.model.invocation import Invocation

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_DIVISION, _WORDS = "testlanes.division", "testlanes.words"
_ON_PYTEST_OPTIONS = (
    "pytest's own options, and those of its plugins, are accepted as they are. Any option that is "
    "not listed below goes to pytest, and so does whatever follows --."
)


class Command(click.Command):
    def __init__(self, *args: Any, takes_pytest_args: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._takes_pytest_args = takes_pytest_args

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_WORDS] = tuple(args)
        try:
            return self._parse_own_args(ctx, args)
        except click.UsageError:
            discard_stale_reports(ctx)
            raise

    def _parse_own_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not self._takes_pytest_args or ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        try:
            division = ctx.meta[_DIVISION] = divide(args, _options_of(ctx))
        except click.UsageError as error:
            raise click.UsageError(error.message, ctx) from None
        # The paths come first, so that an option which lacks its value does not take one.
        return super().parse_args(ctx, [*division.paths, *division.ours])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        pieces = super().collect_usage_pieces(ctx)
        return [*pieces, "[PYTEST_OPTIONS]"] if self._takes_pytest_args else pieces

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_help_text(ctx, formatter)
        if self._takes_pytest_args:
            formatter.write_paragraph()
            with formatter.indentation():
                formatter.write_text(_ON_PYTEST_OPTIONS)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                groups[getattr(parameter, "group", GENERAL.title)].append(record)
        if self.name == "run" and ctx.parent and isinstance(ctx.parent.command, click.Group):
            for name, command in ctx.parent.command.commands.items():
                if command is not self:
                    groups["Other commands"].append((name, command.get_short_help_str(90)))
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)


class DefaultGroup(click.Group):
    """The group of all commands. A command line that names none of them is given to `run`."""

    command_class = Command

    def main(self, *args: Any, **kwargs: Any) -> Any:
        # If a stream is closed, as by >&-, the next file that we open would get its descriptor.
        sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
        sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
        # On Windows, click would expand the *, ~ and %NAME% in a node id or in -k.
        kwargs["windows_expand_args"] = False
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            # click could not write its own output, such as the help. Commands catch their errors.
            click.echo(f"error: cannot write the output: {error.strerror}", err=True)
            os._exit(ExitCode.INTERNAL)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_completing_first_word = ctx.resilient_parsing and not args
        if not is_completing_first_word and not (args and args[0] in self.commands):
            args = ["run", *args]
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        if incomplete.startswith("-"):
            return self.commands["run"].shell_complete(ctx, incomplete)
        from click.shell_completion import CompletionItem

        return super().shell_complete(ctx, incomplete) or [CompletionItem(incomplete, type="file")]


def discard_stale_reports(ctx: click.Context) -> None:
    """Removes an earlier run's reports, when `run` or `report` ends without writing its own."""
    if ctx.command.name in ("run", "report") and not ctx.resilient_parsing:
        from testlanes.store import stale

        # The current folder may be gone.
        with contextlib.suppress(OSError):
            stale.discard(ctx.meta[_WORDS], is_run=ctx.command.name == "run")


def _options_of(ctx: click.Context) -> dict[str, bool]:
    """Returns whether each of the command's options takes a value, by its flag."""
    options = [it for it in ctx.command.get_params(ctx) if isinstance(it, click.Option)]
    return {flag: not (it.is_flag or it.count) for it in options for flag in it.opts}


def invocation_of(ctx: click.Context) -> Invocation:
    given = ctx.params
    flags = {
        str(option.name).replace("_", "-"): given[str(option.name)]
        for option in ctx.command.params
        if isinstance(option, GroupedOption) and option.is_setting
        if ctx.get_parameter_source(str(option.name)) is click.core.ParameterSource.COMMANDLINE
    }
    if given.get("exitfirst"):
        flags["maxfail"] = "1"
    division: Division = ctx.meta.get(_DIVISION, Division())
    return Invocation(
        flags=flags,
        words=ctx.meta[_WORDS],
        paths=given.get("paths", ()),
        pytest_args=tuple(division.pytest_args),
        possible_paths=division.doubtful if "paths" in given else {},
        runs_no_test=division.runs_no_test,
        own_options=tuple(_options_of(ctx)),
        lanes=given.get("lanes", ()),
        config=given.get("config"),
        shard=given.get("shard"),
        last_failed=bool(given.get("last_failed")),
        known=given.get("known") or "apply",
        verbosity=given.get("verbose", 0) - given.get("quiet", 0),
        pdb=bool(given.get("pdb")),
        stream=bool(given.get("stream")),
    )

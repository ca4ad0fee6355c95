"""What every command that looks at the suite starts from: settings, a host, and signals."""

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from testlanes.child.protocol import ListTask, Node, NodeDown
from testlanes.config.keys import KEYS
from testlanes.config.sources import Sources
from testlanes.execute.environment import Interpreter, TemplateKey
from testlanes.execute.host import Host
from testlanes.execute.listing import LeadFirst, list_files
from testlanes.features.lead.leads import Leads
from testlanes.model.control import Stopped
from testlanes.model.errors import CommandError, Interrupted, OutputError, UsageError, lookalike
from testlanes.model.invocation import Invocation
from testlanes.model.plan import Listing, SuiteOptions
from testlanes.model.settings import Settings
from testlanes.system import paths, system

# The template's dry run takes as long as it saves this many processes.
_WORTH_A_WARM_UP = 5
_COMMANDS = ("run", "list", "lanes", "check", "report", "bisect")


class Workspace:
    def __init__(self, sources: Sources, host: Host, runs_tests: bool) -> None:
        self.sources = sources
        self.config = sources.config
        self.host = host
        self.leads = Leads(host)
        self.signals = host.control.signals
        self.listings: dict[TemplateKey, Listing] = {}
        self._options: dict[TemplateKey, SuiteOptions] = {}
        self._runs_tests = runs_tests
        self._root = sources.root

    @property
    def root(self) -> str:
        """The config file's folder, or else pytest's rootdir once that is known."""
        return self._root or self.sources.cwd

    def relative(self, path: str) -> str:
        """An absolute path or node id as reports write it: from the root, with slashes."""
        file, separator, rest = path.partition("::")
        prefix = self.root.rstrip(os.sep) + os.sep
        inside = file[len(prefix) :] if file.startswith(prefix) else paths.relative(file, self.root)
        return paths.slashed(inside) + separator + rest

    def absolute(self, argument: str) -> str:
        """A path or node id from the command line. A link that leads into the root is followed."""
        file, separator, rest = argument.partition("::")
        path = paths.as_on_disk(file, self.sources.cwd)
        real = os.path.realpath(path)
        root = self.root + os.sep
        leads_inside = not (path + os.sep).startswith(root) and (real + os.sep).startswith(root)
        return (real if leads_inside else path) + separator + rest

    def from_cwd(self, path: str) -> str:
        """An absolute path or node id as pytest is given it."""
        file, separator, rest = path.partition("::")
        file = paths.relative(paths.as_on_disk(file, self.sources.cwd), self.sources.cwd)
        looks_like_an_option = file.startswith(("-", "@"))
        return (f"./{file}" if looks_like_an_option else file) + separator + rest

    def start_early(self, arguments: Sequence[str], settings: Settings) -> None:
        self.host.launcher.start_early(self.host.template_key(arguments, settings), settings)

    def listing(self, arguments: Sequence[str], settings: Settings) -> Listing:
        key = TemplateKey.of(arguments, settings)
        if key not in self.listings:
            self.listings[key] = self._ask_pytest(arguments, settings, options_only=False)
        return self.listings[key]

    def options(self, arguments: Sequence[str], settings: Settings) -> SuiteOptions:
        """As a listing would give them, without the walk."""
        key = TemplateKey.of(arguments, settings)
        if key not in self._options:
            listing = self._ask_pytest(arguments, settings, options_only=True)
            self._options[key] = listing.options
        return self._options[key]

    def _ask_pytest(
        self, arguments: Sequence[str], settings: Settings, options_only: bool
    ) -> Listing:
        if settings.run_timeout:
            limit = min(settings.startup_limit() or settings.run_timeout, settings.run_timeout)
            settings = replace(settings, startup_timeout=limit)
        try:
            listing = self._list(arguments, settings, options_only)
        except UsageError as error:
            if 0 < settings.run_timeout < time.monotonic() - self.host.began:
                message = "the run-timeout passed while the files were being listed"
                raise CommandError(message, "Raise it.") from None
            raise self._explained(error, arguments) from None
        self._root = self.host.root = self._root or listing.options.rootdir
        processes = len(listing.files) * settings.repeat * (settings.isolate == "file")
        if self._runs_tests and (processes >= _WORTH_A_WARM_UP or settings.isolate == "test"):
            self.host.launcher.warm_up(self.host.template_key(arguments, settings))
        return listing

    def _list(self, arguments: Sequence[str], settings: Settings, options_only: bool) -> Listing:
        """As a worker, so that plugins write no report, and conftests do no one-time work."""
        host, node = self.host, Node(run_id=self.host.run_id)
        task = ListTask(
            prepare_run=self._runs_tests,
            options_only=options_only,
            may_want_lead=options_only or (self._runs_tests and settings.lead != "never"),
            variables=TemplateKey.of(arguments, settings).env,
        )
        try:
            return list_files(host, arguments, settings, task, node)
        except LeadFirst as wanted:
            suite = wanted.suite
        lead = self.leads.serving(arguments, settings, suite)
        workers = settings.jobs or len(host.find_pool(settings).ids) * settings.processes_per_device
        lead.start(max(workers, 1))
        node = lead.node_up(replace(node, count=max(workers, 1), apart=suite.plugins_apart))
        task = replace(task, may_want_lead=False, prepare_run=False)
        listing = list_files(host, arguments, settings, task, node)
        lead.node_down(NodeDown(Node(run_id=host.run_id), output="", has_started=False))
        return replace(listing, options=replace(listing.options, lead=suite.lead))

    def _explained(self, error: UsageError, arguments: Sequence[str]) -> UsageError:
        for argument in arguments:
            path = argument.partition("::")[0]
            if "file or directory not found" in error.message and not os.path.exists(path):
                siblings = [*_COMMANDS] if path in self.sources.invocation.paths else []
                with contextlib.suppress(OSError):
                    folder = os.path.dirname(path)
                    siblings += [os.path.join(folder, it) for it in os.listdir(folder or ".")]
                hint = f"Did you mean {meant!r}?" if (meant := lookalike(path, siblings)) else ""
                if not self.sources.invocation.paths:
                    hint = f"`paths` in {self.config.path} names it. {hint or 'Correct it there.'}"
                hint = hint or "Check the PATH arguments: they start from the current folder."
                if path in _COMMANDS and self.sources.invocation.paths:
                    hint = f"A command comes before its options: run-tests {path} [OPTIONS]."
                if os.path.islink(path):
                    hint = "It is a broken link: repair or remove it."
                return UsageError(f"no such file or folder: {path}", hint)
        unknown = error.message.partition("unrecognized arguments:")[2].partition("\n")[0].split()
        for option in (it for it in unknown if it[2:].partition("=")[0] in KEYS):
            return UsageError(error.message, f"{option} is ours: put it before the --.")
        return UsageError(error.message, other_environment(self.root) or error.hint)


@contextlib.contextmanager
def opened(invocation: Invocation, *, runs_tests: bool = False) -> Iterator[Workspace]:
    sources = Sources(invocation, os.environ, os.getcwd())
    host = Host(sources.cwd, lambda event: None, Interpreter.of_this_process())
    with contextlib.closing(host):
        workspace = Workspace(sources, host, runs_tests)
        with _catching_signals(host.control.interrupt), contextlib.closing(workspace.leads):
            try:
                yield workspace
            except OutputError:
                raise
            except (Stopped, CommandError):
                if workspace.signals:
                    raise Interrupted(workspace.signals[0]) from None
                raise
            if workspace.signals and not runs_tests:
                raise Interrupted(workspace.signals[0])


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


def other_environment(root: str) -> str:
    """What to say when an import fails and the suite seems to have an environment of its own."""
    pytest = shutil.which("pytest")
    candidates = [
        os.environ.get("VIRTUAL_ENV"),
        *(os.path.join(root, it) for it in (".venv", "venv")),
    ]
    candidates += [str(Path(pytest).parent.parent)] if pytest else []
    environments = [it for it in candidates if it and Path(it, "pyvenv.cfg").is_file()]
    environments += filter(None, [os.environ.get("CONDA_PREFIX")])
    if environments and os.path.realpath(environments[0]) == os.path.realpath(sys.prefix):
        return ""
    is_tool = any(Path(sys.prefix, it).exists() for it in ("pipx_metadata.json", "uv-receipt.toml"))
    if not environments and not is_tool:
        return ""
    theirs = f" ({environments[0]})" if environments else ""
    return (
        f"run-tests is installed in {sys.prefix}, apart from the suite's own environment{theirs}, "
        "and runs tests with its own Python. Install testlanes beside the suite's packages."
    )

"""Asks pytest for the files and options of each set of arguments, once."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from testlanes.child.protocol import ListTask, RoleKind
from testlanes.config.keys import KEYS
from testlanes.config.sources import Sources
from testlanes.execute.host import Host
from testlanes.execute.launch.environment import TemplateKey
from testlanes.model.errors import CommandError, UnknownOptions, UsageError, lookalike
from testlanes.model.plan import Listing, MarkerInUse, SuiteOptions
from testlanes.model.settings import Settings
from testlanes.plan.project import Project, wrong_environment_hint

ListFiles = Callable[[Sequence[str], Settings, ListTask], Listing]

# The template's dry run takes as long as it saves this many processes.
_MIN_PROCESSES_FOR_WARM_UP = 5
_COMMANDS = ("run", "list", "lanes", "check", "report", "history", "bisect")
# What to suggest for an option of a popular plugin that is not installed.
_OUR_NAME_FOR = {"--reruns": "--retries", "--count": "--repeat", "--dist": "--isolate"}


class Lister:
    def __init__(
        self, sources: Sources, host: Host, list_files: ListFiles, runs_tests: bool
    ) -> None:
        self._sources, self._host, self._list_files = sources, host, list_files
        self._runs_tests = runs_tests
        self._root = sources.root
        self.skips_conftests = False
        self._listings: dict[Hashable, Listing] = {}
        self._options: dict[Hashable, SuiteOptions] = {}

    @property
    def project(self) -> Project:
        """The project. With no config file, its root is the current folder until a listing ends."""
        return Project(self._sources, self._root or self._sources.cwd)

    @property
    def listings(self) -> list[Listing]:
        return list(self._listings.values())

    def locate(self, arguments: Sequence[str], settings: Settings) -> Project:
        """Returns the project with its final root. With no config file, that takes a listing."""
        if self._root is None:
            self.listing(arguments, settings)
        return self.project

    def load_conftests(self) -> None:
        """Has later listings load the conftests, and forgets the listings made without them."""
        self.skips_conftests = False
        self._listings.clear()
        self._options.clear()

    def start_early(self, arguments: Sequence[str], settings: Settings) -> None:
        self._host.launcher.start_early(self._host.template_key(arguments, settings), settings)

    def listing(self, arguments: Sequence[str], settings: Settings) -> Listing:
        key = _key(arguments, settings)
        if key not in self._listings:
            listing = self._ask_pytest(arguments, settings)

            @functools.cache
            def marker_in_use(marker: str, lane: str | None) -> MarkerInUse:
                """Returns what hooks make of a `-m`. If they may change it, pytest is asked."""
                if not listing.own_marker.may_be_set:
                    return MarkerInUse(expression=marker)
                if marker == listing.options.marker:
                    return listing.own_marker
                return self._ask_pytest(arguments, settings, marker=marker).own_marker

            self._listings[key] = replace(listing, marker_in_use=marker_in_use)
        return self._listings[key]

    def options(self, arguments: Sequence[str], settings: Settings) -> SuiteOptions:
        """Returns the options that a listing would have, without searching for files."""
        key = _key(arguments, settings)
        if key not in self._options:
            self._options[key] = self._ask_pytest(arguments, settings, options_only=True).options
        return self._options[key]

    def _ask_pytest(
        self,
        arguments: Sequence[str],
        settings: Settings,
        options_only: bool = False,
        marker: str | None = None,
    ) -> Listing:
        host = self._host
        if settings.run_timeout:
            limit = min(settings.startup_limit() or settings.run_timeout, settings.run_timeout)
            settings = replace(settings, startup_timeout=limit)
        may_start_lead = self._runs_tests and settings.lead != "never" and not self.skips_conftests
        task = ListTask(
            skips_conftests=self.skips_conftests,
            prepare_run=self._runs_tests and marker is None,
            marker=marker,
            options_only=options_only,
            may_want_lead=may_start_lead,
            variables=TemplateKey.of(arguments, settings).env,
            chosen_roles=self._chosen_roles(settings),
            no_worker_id=settings.no_worker_id,
            repeats_every_conftest=settings.lead == "always",
        )
        try:
            listing = self._list_files(arguments, settings, task)
        except UsageError as error:
            if 0 < settings.run_timeout < time.monotonic() - host.began:
                message = "the run-timeout passed while the files were being listed"
                raise CommandError(message, "Raise it.") from None
            raise self._explained(error, arguments) from None
        self._root = host.root = self._root or listing.options.rootdir
        processes = len(listing.files) * settings.repeat if settings.isolate == "file" else 0
        has_many = processes >= _MIN_PROCESSES_FOR_WARM_UP or settings.isolate == "test"
        if self._runs_tests and has_many:
            host.launcher.warm_up(host.template_key(arguments, settings))
        return listing

    def _chosen_roles(self, settings: Settings) -> list[tuple[str, RoleKind]]:
        return [
            (os.path.join(self.project.root, name) if name.endswith(".py") else name, kind)
            for name, kind in settings.plugin_roles.items()
        ]

    def _explained(self, error: UsageError, arguments: Sequence[str]) -> UsageError:
        """Returns pytest's usage error with a hint on what to do."""
        for path in (argument.partition("::")[0] for argument in arguments):
            if "file or directory not found" in error.message and not os.path.exists(path):
                return UsageError(f"no such file or folder: {path}", self._hint_for_path(path))
        if isinstance(error, UnknownOptions):
            return UsageError(error.message, self._hint_for_option(error))
        return UsageError(error.message, wrong_environment_hint(self.project.root) or error.hint)

    def _hint_for_path(self, path: str) -> str:
        typed = self._sources.invocation.paths
        if os.path.islink(path):
            return "It is a broken link: repair or remove it."
        if typed and path in _COMMANDS:
            return f"A command comes before its options: run-tests {path} [OPTIONS]."
        candidates = [*_COMMANDS] if path in typed else []
        with contextlib.suppress(OSError):
            folder = os.path.dirname(path)
            candidates += [os.path.join(folder, name) for name in os.listdir(folder or ".")]
        hint = f"Did you mean {meant!r}?" if (meant := lookalike(path, candidates)) else ""
        if typed:
            return hint or "Check the PATH arguments: they start from the current folder."
        return f"`paths` in {self._sources.config.path} names it. {hint or 'Correct it there.'}"

    def _hint_for_option(self, error: UnknownOptions) -> str:
        flag, own = error.words[0].partition("=")[0], self._sources.invocation.own_options
        if flag in own:
            return f"{flag} is an option of run-tests: put it before the --."
        if (key := flag.removeprefix("--")) in KEYS:
            return f"{key} is a key of the config, and no option. Set it there."
        by_name = {it.lstrip("-"): it for it in (*error.known, *own)}
        meant = _OUR_NAME_FOR.get(flag) or by_name.get(lookalike(flag.lstrip("-"), by_name))
        hints = [
            f"Neither run-tests nor pytest has {flag}.",
            f"Did you mean {meant}?" if meant else "",
            "If a plugin adds it, install that beside run-tests.",
            wrong_environment_hint(self.project.root),
        ]
        return " ".join(filter(None, hints))


def _key(arguments: Sequence[str], settings: Settings) -> Hashable:
    roles = settings.no_worker_id, *settings.plugin_roles.items()
    return TemplateKey.of(arguments, settings), roles

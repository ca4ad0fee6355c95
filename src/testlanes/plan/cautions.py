"""Finds settings and arguments that are accepted, but do not do what they seem to."""

import contextlib
import os
import re
from collections.abc import Iterator

from testlanes.config.keys import KEYS
from testlanes.config.patterns import idle_lines
from testlanes.execute.commands import find_program
from testlanes.model.errors import UsageError
from testlanes.model.placeholders import placeholders_in
from testlanes.model.plan import Job
from testlanes.plan.choice import Choice
from testlanes.plan.project import Workspace
from testlanes.plan.scope import paths_outside
from testlanes.selection.argv import looks_in_argv
from testlanes.selection.imports import ModuleFinder
from testlanes.system import system
from testlanes.system.interface import Feature

_NAMED = 5
_CHECKERS = {"valgrind", "compute-sanitizer", "cuda-memcheck"}


def cautions(workspace: Workspace, choices: list[Choice], jobs: list[Job]) -> Iterator[str]:
    yield from workspace.config.cautions
    for path in paths_outside(workspace, [choice.scope for choice in choices])[:_NAMED]:
        yield f"{path} lies outside the lanes' paths, and does not run"
    yield from _unsupported(jobs)
    yield from _idle_rules(workspace, choices)
    yield from _idle_patterns(workspace, choices)
    yield from _missing_commands(workspace, jobs)
    yield from _wrappers(jobs)
    yield from list(_unseen_arguments(workspace, choices, jobs))[:_NAMED]


def _unsupported(jobs: list[Job]) -> Iterator[str]:
    local = [job.settings for job in jobs if not job.settings.cluster]
    wanted: dict[Feature, bool] = {
        "fork": any(settings.start == "fork" or settings.preload for settings in local),
        "memory-limit": any(settings.memory_limit for settings in local),
        "wrapper": any(settings.wrapper for settings in local),
    }
    yield from (why for feature, why in system.lacks.items() if wanted.get(feature))


def _missing_commands(workspace: Workspace, jobs: list[Job]) -> Iterator[str]:
    for settings in {id(job.settings): job.settings for job in jobs}.values():
        commands = {
            "device-check": settings.device_check,
            "device-reset": settings.device_reset,
            "on-hang": settings.on_hang,
        }
        # A cluster's workers run them, and have a PATH of their own.
        for key, command in commands.items() if not settings.cluster else ():
            if (
                command
                and not placeholders_in(command[0])
                and not find_program(command[0], workspace.root)
            ):
                yield f"the {key} command {command[0]} cannot be found, or is not executable"


def _wrappers(jobs: list[Job]) -> Iterator[str]:
    for settings in {id(job.settings): job.settings for job in jobs}.values():
        # One may stand behind a launcher, or in a shell's line.
        words = " ".join(settings.wrapper).split()
        programs = {os.path.basename(word).removesuffix(".exe") for word in words}
        from_variable = {**os.environ, **settings.env}.get("VALGRIND_OPTS", "")
        for checker in sorted(programs & _CHECKERS):
            options = " ".join([from_variable * (checker == "valgrind"), *words])
            if not any(map(int, re.findall(r"--error-exitcode[= ](\d+)", options)[-1:])):
                yield (
                    f"{checker} exits with 0 whatever it finds, so its errors will not fail the "
                    "run. Add --error-exitcode=9 to the wrapper."
                )
        if "srun" in programs and settings.devices:
            yield (
                "srun sets the device variables anew, so its ranks may not be on the devices that "
                "were leased. Let Slurm assign them, and leave out --devices."
            )


def _idle_rules(workspace: Workspace, choices: list[Choice]) -> Iterator[str]:
    for rule in dict.fromkeys(rule for choice in choices for rule in choice.scope.rules):
        for value in rule.values:
            subject = f"{rule.kind} {value!r} (from {rule.origin})"
            if rule.kind == "exclude-paths":
                if not os.path.lexists(os.path.join(workspace.root, value)):
                    yield f"{subject} excludes nothing: no path from the config's folder matches it"
            elif rule.kind in ("filter", "exclude") and "*" in value:
                yield f"{subject} is plain text, so its * matches only a *"


def _idle_patterns(workspace: Workspace, choices: list[Choice]) -> Iterator[str]:
    listings = {id(choice.listing): choice.listing for choice in choices}.values()
    listed = [path for listing in listings for path in (*listing.files, *listing.unreadable)]
    for owner, lines in workspace.config.pattern_lines.items():
        # One that is named like a setting has its own caution.
        lines = [line for line in lines if line not in KEYS]
        idle = idle_lines(lines, map(workspace.relative, listed))
        idle = [line for line in idle if not os.path.lexists(os.path.join(workspace.root, line))]
        if idle:
            # This run may walk only a part of the suite.
            everything = ModuleFinder(workspace.root, ()).project_files
            idle = idle_lines(idle, map(workspace.relative, everything))
        if idle:
            names = ", ".join(map(repr, idle[:_NAMED])) + (", ..." if idle[_NAMED:] else "")
            yield f"no file matches the {owner} pattern {names}. Correct or remove it."


def _unseen_arguments(
    workspace: Workspace, choices: list[Choice], jobs: list[Job]
) -> Iterator[str]:
    hidden: dict[str, set[str]] = {}
    conftests = {choice.scope.lane: choice.listing.conftests for choice in choices}
    for job in jobs:
        if job.settings.pytest_args and not job.settings.pass_argv:
            path = os.path.join(workspace.root, job.path)
            above = [it for it in conftests[job.lane] if path.startswith(os.path.dirname(it))]
            for source in (*above, path):
                hidden.setdefault(source, set()).update(job.settings.pytest_args)
    for source, arguments in hidden.items():
        with contextlib.suppress(UsageError):
            for line, option in looks_in_argv(source, arguments):
                yield (
                    f"{workspace.relative(source)}:{line} looks for {option} in sys.argv, where "
                    "run-tests does not put it. Pass --pass-argv, or use config.getoption."
                )

"""Warnings, shown as a run starts, about settings that do not do what they seem to."""

import contextlib
import os
import re
from collections.abc import Iterator

from testlanes.config.keys import KEYS
from testlanes.config.patterns import unmatched_lines
from testlanes.execute.launch.commands import find_program
from testlanes.model.errors import UsageError
from testlanes.model.placeholders import placeholders_in
from testlanes.model.plan import Job
from testlanes.model.settings import Settings
from testlanes.plan.choice import Choice
from testlanes.plan.project import Project
from testlanes.plan.scope import paths_outside
from testlanes.selection.argv import looks_in_argv
from testlanes.selection.imports import ModuleFinder
from testlanes.system import system
from testlanes.system.interface import Feature

_MAX_SHOWN = 5
_SAME_IN_PYTEST = {"timeout", "timeout-method", "maxfail", "color", "junit-xml"}
_MEMORY_CHECKERS = {"valgrind", "compute-sanitizer", "cuda-memcheck"}


def cautions(project: Project, choices: list[Choice], jobs: list[Job]) -> Iterator[str]:
    yield from project.config.cautions
    yield from filter(None, (choice.listing.options.untested_pytest for choice in choices))
    yield from _shadowed_options(project, choices)
    for path in paths_outside(project, [choice.scope for choice in choices])[:_MAX_SHOWN]:
        yield f"{path} lies outside the lanes' paths, and does not run"
    all_settings = list({id(job.settings): job.settings for job in jobs}.values())
    yield from _unsupported_features(all_settings)
    yield from _rules_without_effect(project, choices)
    yield from _unmatched_patterns(project, choices)
    yield from _missing_commands(project, all_settings)
    yield from _settings_without_effect(all_settings)
    yield from _wrapper_pitfalls(all_settings)
    yield from list(_options_missing_from_argv(project, choices, jobs))[:_MAX_SHOWN]


def _shadowed_options(project: Project, choices: list[Choice]) -> Iterator[str]:
    of_pytest = {flag for choice in choices for flag in choice.listing.flags}
    typed = {word.partition("=")[0] for word in project.sources.invocation.words}
    for key in project.sources.invocation.flags.keys() - _SAME_IN_PYTEST:
        if f"--{key}" in of_pytest & typed:
            yield (
                f"--{key} is taken as an option of run-tests, but a plugin or a conftest has it "
                "too. To pass it to them, put it after --."
            )


def _unsupported_features(all_settings: list[Settings]) -> Iterator[str]:
    local = [settings for settings in all_settings if not settings.cluster]
    wanted: dict[Feature, bool] = {
        "fork": any(settings.start == "fork" or settings.preload for settings in local),
        "memory-limit": any(settings.memory_limit for settings in local),
        "wrapper": any(settings.wrapper for settings in local),
    }
    yield from (why for feature, why in system.lacks.items() if wanted.get(feature))


def _missing_commands(project: Project, all_settings: list[Settings]) -> Iterator[str]:
    for settings in all_settings:
        if settings.cluster:
            continue  # the workers run the commands, and have a PATH of their own
        commands = {
            "device-check": settings.device_check,
            "device-reset": settings.device_reset,
            "on-hang": settings.on_hang,
            "on-crash": settings.on_crash,
        }
        for key, command in commands.items():
            has_fixed_program = command and not placeholders_in(command[0])
            if has_fixed_program and not find_program(command[0], project.root):
                yield f"the {key} command {command[0]} cannot be found, or is not executable"


def _settings_without_effect(settings: list[Settings]) -> Iterator[str]:
    has_retry_options = any(it.retry_on or it.retry_match or it.retry_delay for it in settings)
    if has_retry_options and not any(it.retries or it.pdb for it in settings):
        yield "retry-on, retry-match and retry-delay do nothing while retries is 0. Set retries."
    if any(it.wrapper and it.allow_at_exit for it in settings):
        yield "allow-at-exit does not apply under a wrapper, whose exit code may be a finding."


def _wrapper_pitfalls(all_settings: list[Settings]) -> Iterator[str]:
    for settings in all_settings:
        # Every word is searched, since a checker may follow mpirun, or be inside `sh -c "..."`.
        words = " ".join(settings.wrapper).split()
        programs = {os.path.basename(word).removesuffix(".exe") for word in words}
        from_variable = {**os.environ, **settings.env}.get("VALGRIND_OPTS", "")
        for checker in sorted(programs & _MEMORY_CHECKERS):
            options = " ".join([from_variable, *words] if checker == "valgrind" else words)
            codes = re.findall(r"--error-exitcode[= ](\d+)", options)
            if not codes or int(codes[-1]) == 0:
                yield (
                    f"{checker} exits with 0 whatever it finds, so its errors will not fail the "
                    "run. Add --error-exitcode=9 to the wrapper."
                )
        if "srun" in programs and settings.devices:
            yield (
                "srun sets the device variables anew, so its ranks may not be on the devices that "
                "were leased. Let Slurm assign them, and leave out --devices."
            )


def _rules_without_effect(project: Project, choices: list[Choice]) -> Iterator[str]:
    for rule in dict.fromkeys(rule for choice in choices for rule in choice.scope.rules):
        for value in rule.values:
            subject = f"{rule.kind} {value!r} (from {rule.origin})"
            if rule.kind == "exclude-paths":
                if not os.path.lexists(os.path.join(project.root, value)):
                    yield f"{subject} excludes nothing: no path from the config's folder matches it"
            elif rule.kind in ("filter", "exclude") and "*" in value:
                yield f"{subject} is plain text, so its * matches only a *"


def _unmatched_patterns(project: Project, choices: list[Choice]) -> Iterator[str]:
    listings = {id(choice.listing): choice.listing for choice in choices}.values()
    listed = [path for listing in listings for path in (*listing.files, *listing.unreadable)]
    for owner, lines in project.config.pattern_lines.items():
        # A pattern with a setting's name is a misplaced key, of which the config has warned.
        lines = [line for line in lines if line not in KEYS]
        unused = unmatched_lines(lines, map(project.relative, listed))
        unused = [line for line in unused if not os.path.lexists(os.path.join(project.root, line))]
        if unused:
            # The run may list only a part of the suite, so the whole project is searched too.
            everything = ModuleFinder(project.root, ()).project_files
            unused = unmatched_lines(unused, map(project.relative, everything))
        if unused:
            names = ", ".join(map(repr, unused[:_MAX_SHOWN]))
            more = ", ..." if len(unused) > _MAX_SHOWN else ""
            yield f"no file matches the {owner} pattern {names}{more}. Correct or remove it."


def _options_missing_from_argv(
    project: Project, choices: list[Choice], jobs: list[Job]
) -> Iterator[str]:
    hidden: dict[str, set[str]] = {}
    conftests = {choice.scope.lane: choice.listing.conftests for choice in choices}
    for job in jobs:
        if job.settings.pytest_args and not job.settings.pass_argv:
            path = os.path.join(project.root, job.path)
            above = [it for it in conftests[job.lane] if path.startswith(os.path.dirname(it))]
            for source in (*above, path):
                hidden.setdefault(source, set()).update(job.settings.pytest_args)
    for source, arguments in hidden.items():
        with contextlib.suppress(UsageError):
            for line, option in looks_in_argv(source, arguments):
                yield (
                    f"{project.relative(source)}:{line} looks for {option} in sys.argv, where "
                    "run-tests does not put it. Pass --pass-argv, or use config.getoption."
                )

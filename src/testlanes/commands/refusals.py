"""Refuses a run whose options cannot work, before any test starts."""

import os

from testlanes.execute.launch.commands import find_program
from testlanes.model.errors import UsageError
from testlanes.model.placeholders import placeholders_in
from testlanes.model.plan import Plan
from testlanes.plan.project import Project
from testlanes.system import system


def require_a_terminal(wants_pdb: bool) -> None:
    if wants_pdb and not (os.isatty(0) and os.isatty(1)):
        raise UsageError(
            "--pdb needs a terminal, for both input and output",
            "Run it in one, with no pipe or redirection; over ssh or docker, pass -t.",
        )


def require_supported_options(plan: Plan) -> None:
    for flag in (flag for suite in plan.suites for flag in suite.unsupported):
        if not (plan.settings.pdb and flag in ("--pdb", "--trace")):
            raise UsageError(
                f"pytest's addopts, PYTEST_ADDOPTS or pytest-args has {flag}, which run-tests "
                "cannot honour there",
                "Move it to the command line. For one run, unset the variable, or pass -o addopts=",
            )
    why = system.lacks.get("signal-timeouts")
    if why and any(job.settings.timeout_method == "signal" for job in plan.jobs):
        raise UsageError(why, "Set timeout-method to thread, or leave it out.")


def require_usable_wrappers(project: Project, plan: Plan) -> None:
    for settings in {id(job.settings): job.settings for job in plan.jobs}.values():
        if not settings.wrapper or settings.cluster:
            continue
        program, path = settings.wrapper[0], settings.env.get("PATH")
        folders = project.sources.cwd, project.root
        if not placeholders_in(program) and not find_program(program, *folders, path=path):
            raise UsageError(
                f"the wrapper {program} cannot be found, or is not executable",
                "Install it, or correct its name or PATH.",
            )
        if "device_count" in placeholders_in(*settings.wrapper) and not settings.devices:
            raise UsageError(
                "the wrapper has {device_count}, but there is no pool to count devices in",
                "Pass --devices. Without real ones, any ids will do, as in --devices 0-3.",
            )

"""Builds the plain pytest command that reproduces what a process has shown."""

import math
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace

from testlanes import variables
from testlanes.execute.host import Host, StartedProcess
from testlanes.execute.launch.environment import Interpreter, Lease
from testlanes.model.plan import Job
from testlanes.model.results import CaseResult, Fault, Outcome, Status
from testlanes.model.settings import DEFAULT_TIMEOUT
from testlanes.system import system
from testlanes.system.shells import FRESH_FOLDER


def command_of_process(
    host: Host,
    started: StartedProcess,
    job: Job,
    before: Sequence[Job],
    shown: Iterable[CaseResult | Fault | None],
    seconds: float,
) -> str:
    """Returns the command for the results `shown`. A hang's is killed after about `seconds`."""
    hangs = [it for it in shown if it and _is_timeout(it)]
    was_killed = any(isinstance(it, Fault) or not it.phase for it in hangs)
    # pytest-timeout stops neither native code, nor a child that Python waits for at its exit.
    needs_a_kill = hangs and (was_killed or started.inspector.has_ended_children)
    return plain_command(
        job,
        replace(started.lease, settings=job.settings, pool=host.pool),
        host.interpreter,
        before,
        has_timeout=bool(hangs),
        kill_after=math.ceil(seconds) + 1 if needs_a_kill else 0,
        has_artifacts=started.artifacts.is_used,
    )


def plain_command(
    job: Job,
    lease: Lease,
    interpreter: Interpreter,
    before: Sequence[Job] = (),
    arguments: Sequence[str] = (),
    *,
    has_timeout: bool = False,
    kill_after: int = 0,
    has_artifacts: bool = False,
) -> str:
    """Returns the shell line that runs the file under plain pytest, after those `before` it.

    The line ends in the file or its ids, or else in `arguments`, and can follow `gdb --args`.
    """
    values = lease.values(FRESH_FOLDER, FRESH_FOLDER)
    words = [*lease.wrapper(values), *interpreter.pytest_command()]
    if kill_after and system.shell.name == "sh" and shutil.which("timeout"):
        # At SIGABRT, pytest prints the stacks.
        words = ["timeout", "-s", "ABRT", "-k", "5", str(kill_after), *words]
    words += _without_paths(lease.args(values), job.suite.positionals)
    words += _options(job)
    if has_timeout:
        words += _timeout(job)
    if words[-1] == "--cov":
        words[-1] = "--cov="
    words += arguments or [word for each in (*before, job) for word in _selection(each)]
    env = lease.env(values) | ({variables.ARTIFACTS: FRESH_FOLDER} if has_artifacts else {})
    return system.shell.line(env, words)


def _selection(job: Job) -> Sequence[str]:
    return job.node_ids if job.node_ids and job.target not in job.arguments else [job.target]


def _is_timeout(blamed: CaseResult | Fault) -> bool:
    if isinstance(blamed, Fault):
        return blamed.status is Status.TIMEOUT
    return blamed.outcome is Outcome.TIMEOUT


def _without_paths(arguments: list[str], positionals: Sequence[str]) -> list[str]:
    """Removes the paths in `pytest-args`, which the command would otherwise select too."""
    kept = [argument for argument in arguments if argument != "--pyargs"]
    for word in positionals:
        if places := [at for at, argument in enumerate(kept) if argument == word]:
            # An option's value may be the same word, so one that follows no option goes first.
            values = {at + 1 for at, it in enumerate(kept) if it.startswith("-") and "=" not in it}
            del kept[max(set(places) - values or places)]
    return kept


def _options(job: Job) -> list[str]:
    suite, words = job.suite, []
    if not os.path.abspath(job.target).startswith(suite.rootdir) and suite.ini_file:
        # The file is outside the rootdir, as under --pyargs, where pytest would not find its
        # config.
        words += ["-c", os.path.relpath(suite.ini_file)]
    if job.marker != suite.marker:
        words += ["-m", job.marker]
    if job.keyword != suite.keyword:
        words += ["-k", job.keyword]
    if suite.xdist:
        words.append("-n0")
    if suite.random_seed is not None:
        words.append(f"--randomly-seed={suite.random_seed}")
    return words


def _timeout(job: Job) -> list[str]:
    settings = job.settings
    if not any(role.name == "pytest_timeout" for role in job.suite.roles):
        return []
    limits = settings.timeout, job.suite.timeout, DEFAULT_TIMEOUT
    words = [f"--timeout={next(it for it in limits if it is not None):g}"]
    if settings.timeout_method:
        words.append(f"--timeout-method={settings.timeout_method}")
    return words

"""The plain pytest command that gives what a process has shown."""

import math
import os
import shutil
from collections.abc import Iterable, Sequence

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
    """`shown` are its results, and `seconds` its time so far. A hang's command comes to an end."""
    hangs = [it for it in shown if it and _is_timeout(it)]
    was_killed = any(isinstance(it, Fault) or not it.phase for it in hangs)
    # pytest-timeout stops neither native code, nor a child that Python waits for at its exit.
    needs_a_kill = hangs and (was_killed or started.inspector.has_ended_children)
    return plain_command(
        job,
        Lease(
            job.settings, started.lease.slot, started.lease.devices, started.lease.memory, host.pool
        ),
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
    """The shell line that runs the file under plain pytest, after those `before` it.

    It ends in the file or its ids, or else in `arguments`. It can follow `gdb --args`.
    """
    values = lease.values(FRESH_FOLDER, FRESH_FOLDER)
    words = [*lease.wrapper(values), *interpreter.pytest_command()]
    if kill_after and system.shell.name == "sh" and shutil.which("timeout"):
        # At SIGABRT, pytest prints the stacks.
        words = ["timeout", "-s", "ABRT", "-k", "5", str(kill_after), *words]
    words += _without_paths(lease.args(values), job.suite.positionals)
    words += _options(job) + _timeout(job) * has_timeout
    if words[-1] == "--cov":
        words[-1] = "--cov="
    words += arguments
    for each in () if arguments else (*before, job):
        ids = each.node_ids
        words += ids if ids and each.target not in each.arguments else [each.target]
    env = lease.env(values) | ({variables.ARTIFACTS: FRESH_FOLDER} if has_artifacts else {})
    return system.shell.line(env, words)


def _is_timeout(blamed: CaseResult | Fault) -> bool:
    if isinstance(blamed, Fault):
        return blamed.status is Status.TIMEOUT
    return blamed.outcome is Outcome.TIMEOUT


def _without_paths(arguments: list[str], positionals: Sequence[str]) -> list[str]:
    """Or the command would select them too. An option's value may be the same word."""
    kept = [argument for argument in arguments if argument != "--pyargs"]
    for word in positionals:
        places = [at for at, argument in enumerate(kept) if argument == word]
        alone = [
            at for at in places if not (at and kept[at - 1][:1] == "-" and "=" not in kept[at - 1])
        ]
        for at in (alone or places)[-1:]:
            del kept[at]
    return kept


def _options(job: Job) -> list[str]:
    suite, words = job.suite, []
    if not os.path.abspath(job.target).startswith(suite.rootdir) and suite.ini_file:
        # As under --pyargs. pytest would look for its config from the file.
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
    limit = next(
        it for it in (settings.timeout, job.suite.timeout, DEFAULT_TIMEOUT) if it is not None
    )
    method = [f"--timeout-method={settings.timeout_method}"] * bool(settings.timeout_method)
    return [f"--timeout={limit:g}", *method]

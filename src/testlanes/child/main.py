"""The entry point of every process that the runner starts."""

import contextlib
import faulthandler
import gc
import io
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import NoReturn

from testlanes import system
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import STACKS, Request, Step
from testlanes.child.rebirth import leave_forked_child, reseed
from testlanes.child.template import Template


def main() -> NoReturn:
    """Arguments: `run FOLDER`, or `template DESCRIPTOR SCRATCH [PYTEST_ARGS_AS_JSON]`."""
    role, *arguments = sys.argv[1:]
    # Simulators parse the command line when they are imported.
    sys.argv[:] = ["pytest"]
    if role == "run":
        _run_spawned(arguments[0])
    template = Template(int(arguments[0]), arguments[1])
    if arguments[2:]:
        _serve_forks(template, json.loads(arguments[2]))
    _spawn(template.serve())


def _spawn(folder: str) -> NoReturn:
    request = Request.load(folder)
    _redirect_output(request.log)
    own_command = sys.orig_argv[: sys.orig_argv.index("template")]
    os.execve(sys.executable, [*own_command, "run", folder], os.environ | request.env)


def _run_spawned(folder: str) -> NoReturn:
    request = Request.load(folder)
    journal, stacks = _begin(request)
    # Only now, so that a hang or a crash in these imports has a stack.
    with _without_collections():
        from testlanes.child.session import Work, run_pytest

    code = run_pytest(request.opening_args, lambda: Work(request, journal, stacks))
    _end(journal, stacks, code)
    sys.exit(code)


def _serve_forks(template: Template, args: list[str]) -> NoReturn:
    with template.importing(), _without_collections():
        from testlanes.child.session import Work, run_pytest
    forked: list[Work] = []
    loading_plugins = template.importing()

    def fork_for_work() -> Work:
        loading_plugins.__exit__(None, None, None)
        request = Request.load(template.serve())
        os.environ.update(request.env)
        _redirect_output(request.log)
        tempfile.tempdir = None
        reseed()
        if template.torch_exit:
            template.torch_exit.begin()
        work = Work(request, *_begin(request), preloaded=template.preloaded)
        forked.append(work)
        return work

    loading_plugins.__enter__()
    code = run_pytest(args, fork_for_work)
    if not forked:
        sys.exit(code)
    _end(forked[0].journal, forked[0].stacks, code)
    leave_forked_child(code, template.torch_exit)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Importing pytest makes many objects and little garbage."""
    gc.disable()
    yield
    gc.enable()


def _redirect_output(log: str) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def _begin(request: Request) -> tuple[JournalWriter, int]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on a terminal: a crash loses no whole line, and standard error stays in order.
        sys.stdout.reconfigure(line_buffering=True)
    journal = JournalWriter(request.folder)
    stacks = os.open(os.path.join(request.folder, STACKS), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    faulthandler.enable(stacks)
    system.dump_stacks_on_signal(stacks)
    return journal, stacks


def _end(journal: JournalWriter, stacks: int, code: int) -> None:
    journal.write(Step.ENDED, exit_code=code)
    # pytest has pointed it back at standard error.
    faulthandler.enable(stacks)

"""The entry point of every process that the runner starts."""

import atexit
import contextlib
import gc
import importlib
import io
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import STACKS, Inheritance, Request, Step
from testlanes.child.recording.fault_handler import FaultHandler
from testlanes.features.changed.in_pytest import save_at_exit, start_if_asked
from testlanes.features.ranks.identity import become_a_rank
from testlanes.features.stacks.trap import prepare_for_crashes
from testlanes.system import forks, system

_TESTS_FAILED = 1


def main() -> NoReturn:
    """Runs as `run FOLDER`, `template DESCRIPTOR`, `spawner DESCRIPTOR` or `call MODULE ...`."""
    role, argument, *more = sys.argv[1:]
    if role == "call":
        importlib.import_module(argument).read_into(*more)
        sys.exit()
    own_command = sys.orig_argv[: -len(sys.argv) + 1]
    start_if_asked()
    if role == "run":
        _run_spawned(argument)
    if role == "template":
        _serve_forks(int(argument))
    _serve_spawns(int(argument), own_command)


def _serve_spawns(descriptor: int, own_command: list[str]) -> NoReturn:
    from testlanes.execute.fork.server import TemplateServer

    template = TemplateServer(descriptor)
    _redirect_output(template.briefing()["output"])
    request = Request.load(template.serve(Inheritance()))
    _redirect_output(request.log)
    command = [*request.wrapper, *own_command, "run", request.folder]
    # Python ignores some signals, and a program that it starts would inherit that.
    forks.restore_signals()
    try:
        os.execvpe(command[0], command, os.environ | request.env)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", flush=True)
        os._exit(127)


def _run_spawned(folder: str) -> NoReturn:
    request, rank = Request.load(folder), None
    if request.wrapper:
        request, rank = become_a_rank(request)
        if not request.on_terminal:
            _redirect_output(request.log)
    journal, fault_handler = _begin(request)
    # pytest is imported only now, so that a hang or a crash in these imports has a stack.
    with _without_garbage_collection():
        from testlanes.child.session import ProcessContext, run_pytest
        from testlanes.commands.in_pytest import plugins_for

    context = ProcessContext(request, journal, fault_handler, rank=rank)
    code = run_pytest(request.opening_args, lambda config: context, plugins_for)
    _end(request, journal, code)


def _serve_forks(descriptor: int) -> NoReturn:
    with _without_garbage_collection():
        from testlanes.child import internals
        from testlanes.child.session import ProcessContext, run_pytest
        from testlanes.commands.in_pytest import plugins_for
        from testlanes.execute.fork import import_watch
        from testlanes.execute.fork.import_watch import ImportWatch
        from testlanes.execute.fork.server import TemplateServer

    template = TemplateServer(descriptor)
    briefing = template.briefing()
    _redirect_output(briefing["output"])
    sys.argv[:], args = briefing["argv"], briefing["args"]
    plugin_watch = ImportWatch(is_preload=False)
    loading = contextlib.ExitStack()
    forked: list[ProcessContext] = []

    def fork_for_work(config: Any) -> ProcessContext:
        plugins = plugin_watch.finish()
        internals.remember_plugin_versions(config)
        loading.close()
        folder = template.serve(plugins, lambda: internals.warnings_of_collection(config))
        request = Request.load(folder)
        os.environ.update(request.env)
        _redirect_output(request.log)
        tempfile.tempdir = None
        import_watch.reseed()
        forked.append(ProcessContext(request, *_begin(request), preloaded=template.preloaded))
        return forked[0]

    with loading:
        loading.enter_context(template.busy())
        code = run_pytest(args, fork_for_work, plugins_for)
    if not forked:
        sys.exit(code)
    _end(forked[0].request, forked[0].journal, code)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Saves time while pytest is imported, which makes many objects and little garbage."""
    gc.disable()
    yield
    # Freezing keeps the next collection from going through all those objects. `_end` undoes it.
    gc.freeze()
    gc.enable()


def _redirect_output(log: str) -> None:
    descriptor = system.open_log(log)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def _begin(request: Request) -> tuple[JournalWriter, FaultHandler]:
    sys.argv[:] = request.argv
    save_at_exit(request.part)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on a terminal: a crash loses no whole line, and standard error stays in order.
        sys.stdout.reconfigure(line_buffering=True)
    if request.runs_tests:
        system.own.be_killed_first()
    journal = JournalWriter(request.folder)
    stacks = system.open_log(os.path.join(request.folder, STACKS))
    system.install_request_handlers(stacks)
    return journal, prepare_for_crashes(request, stacks)


def _end(request: Request, journal: JournalWriter, code: int) -> NoReturn:
    journal.write(Step.ENDED, exit_code=code)
    if request.wrapper or (request.may_retry and code == _TESTS_FAILED):
        # The journal has pytest's code, so any exit code but 0 now comes from a wrapper or an exit
        # handler. And a launcher sees no reason to kill the ranks that are still ending.
        code = 0
    if request.skip_shutdown:
        # The first two steps of Python's own shutdown, which has no public way to stop there.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(code)
    # Finalization would pass over frozen objects, such as the template's, and all that they hold.
    gc.unfreeze()
    sys.exit(code)

"""A machine's part in a run: starts and supervises pytest processes, and holds its devices."""

import contextlib
import functools
import itertools
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from testlanes import variables
from testlanes.child.protocol import (
    ASSIGNMENT,
    CHILDS_BELL,
    RUNNERS_BELL,
    SCRATCH_PREFIX,
    TMP,
    Node,
    Request,
    Task,
    TestTask,
    TrapOrder,
)
from testlanes.devices.discovery import find_pool
from testlanes.devices.health import DeviceHealth
from testlanes.devices.locks import DeviceLocks
from testlanes.devices.meter import Meter
from testlanes.devices.pool import Pool
from testlanes.execute.facts.evidence import Evidence
from testlanes.execute.facts.journal import DetailBudget, Journal
from testlanes.execute.facts.verdict import Ending
from testlanes.execute.folders.artifacts import Artifacts
from testlanes.execute.folders.disks import full_disk
from testlanes.execute.folders.tmp_paths import TmpPaths
from testlanes.execute.launch import environment
from testlanes.execute.launch.commands import find_program, run_command
from testlanes.execute.launch.environment import Interpreter, Lease, TemplateKey
from testlanes.execute.launch.launcher import Launcher
from testlanes.execute.launch.process import Process
from testlanes.execute.watch.inspection import InspectedProcess, Inspector, why_no_native_stacks
from testlanes.execute.watch.memory import MemoryGuard
from testlanes.execute.watch.reaper import Reaper
from testlanes.execute.watch.watchdog import Watch, Watchdog
from testlanes.model.control import CommandResult, Control, RunCommand
from testlanes.model.errors import RunnerError
from testlanes.model.events import Event, Notice
from testlanes.model.placeholders import fill, placeholders_in
from testlanes.model.plan import Job, SuiteOptions
from testlanes.model.results import CaseResult
from testlanes.model.settings import Settings
from testlanes.system import system
from testlanes.system.interface import TrapListener

_MAY_CONFIGURE_PYTEST = (".ini", ".toml", ".cfg", "setup.py")


@dataclass(frozen=True)
class Extensions:
    """What the features add to running a process. `features/joined.py` fills it in."""

    # The extra variables of a process with a wrapper, and the reader of its ranks' files.
    wrappers_environment: Callable[[Mapping[str, str]], dict[str, str]]
    wrappers_evidence: Callable[[Request, Journal], Evidence]
    inspector: Callable[["Host", InspectedProcess], Inspector]
    # Takes a test's key and result, and returns the result to report, as for a known failure.
    revised: Callable[[Journal, str, CaseResult], CaseResult]


@dataclass(frozen=True, kw_only=True)
class RunPlaces:
    """Where test processes write once the run has a folder, in place of the scratch folder."""

    logs: str
    parts: str
    debug_log: Path
    # The earlier run of a --resume: where its checkout was, if not here, and how long it took.
    earlier_roots: Sequence[str] = ()
    earlier_seconds: float = 0


@dataclass(frozen=True)
class StartedProcess:
    """A pytest process that has been launched, with all that is needed to supervise it."""

    process: Process
    request: Request
    lease: Lease
    evidence: Evidence
    artifacts: Artifacts
    inspector: Inspector


class Host:
    def __init__(
        self,
        cwd: str,
        emit: Callable[[Event], None],
        interpreter: Interpreter,
        extensions: Extensions,
        worker: str | None = None,
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory(
            prefix=SCRATCH_PREFIX, ignore_cleanup_errors=True
        )
        self._folder_numbers = itertools.count()
        self._notices_shown: set[str] = set()
        self._detail_budget = DetailBudget()
        self.extensions = extensions
        self._keeps_rootdir: dict[tuple[str, ...], bool] = {}
        self.cwd = self.root = cwd
        self.interpreter = interpreter
        self.worker = worker
        self.emit = emit
        self.began, self.began_at = time.monotonic(), time.time()
        self._earlier_seconds = 0.0
        self.control = Control()
        self.scratch = os.path.realpath(self._scratch.name)
        # The folder of parts: the files that each process leaves for the runner to merge.
        self.parts = self.early_parts = os.path.join(self.scratch, "parts")
        self.logs = os.path.join(self.scratch, "logs")
        # Where workers have their copies of the suite, and where that is here.
        self.path_aliases: dict[str, str] = {}
        os.mkdir(self.parts)
        os.mkdir(self.logs)
        command = interpreter.child_command(cwd)
        self.launcher = Launcher(cwd, command, self.scratch, self.control, self.say_once)
        self.pool = Pool()
        self.meter = Meter(self.pool, self.ask_tool)
        self.memory = MemoryGuard(worker or "", lambda event: self.emit(event))
        self.locks = DeviceLocks()
        self.health = DeviceHealth(self.control)
        self.tmp_paths = TmpPaths(self.scratch)
        # A debugger that is killed leaves the terminal in the debugger's mode.
        self.restore_terminal = system.terminal_restorer()
        self.run_id = uuid.uuid4().hex
        # The processes that have ended, and left a server to the rest of the run.
        self._with_servers: list[tuple[Process, Reaper]] = []

    def move_to(self, places: RunPlaces) -> None:
        self.logs, self.parts = places.logs, places.parts
        self.control.log.keep_in(places.debug_log)
        self.path_aliases |= dict.fromkeys(places.earlier_roots, self.root)
        self._earlier_seconds = places.earlier_seconds

    def time_in_run(self, moment: float) -> float:
        """Converts a monotonic time to seconds into the run. A resumed run counts on."""
        return moment - self.began + self._earlier_seconds

    def close(self) -> None:
        for process, reaper in self._with_servers:
            process.spare(lambda pid, command: False)
            reaper.terminate()
            reaper.kill()
            process.release()
        self.launcher.close()
        self.meter.close()
        self.memory.close()
        self.tmp_paths.close()
        self.locks.close()
        self._scratch.cleanup()

    @functools.cached_property
    def tests_began_at(self) -> float:
        """When the first test process started, since that one is the first to ask."""
        return time.time()

    def template_key(self, paths: Sequence[str], settings: Settings) -> TemplateKey:
        """Returns the template's key. Paths with the rootdir of `.` count as `.`, and share it."""
        asked = tuple(paths)
        if asked not in self._keeps_rootdir:
            self._keeps_rootdir[asked] = all(_keeps_the_rootdir(self.cwd, path) for path in paths)
        is_like_cwd = bool(paths) and self._keeps_rootdir[asked] and not settings.pass_argv
        return TemplateKey.of([os.curdir] if is_like_cwd else paths, settings)

    def say_once(self, text: str) -> None:
        if text not in self._notices_shown:
            self._notices_shown.add(text)
            self.control.log.write(text)
            self.emit(Notice(text))

    @contextlib.contextmanager
    def started(
        self,
        name: str,
        paths: Sequence[str],
        lease: Lease,
        task: Task,
        node: Node | None = None,
        job: Job | None = None,
        locks: Sequence[int] = (),
    ) -> Iterator[StartedProcess]:
        """Starts a pytest process for the `with` block. Its files' names start with `name`."""
        settings, extensions = lease.settings, self.extensions
        folder = self._new_folder(task, settings)
        is_test = isinstance(task, TestTask)
        artifacts = Artifacts(f"{self.logs if is_test else folder}/{name}.artifacts")
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.callback(artifacts.close)
            wants_traps = is_test and _is_worth_a_trap(settings)
            traps = system.listen_for_traps() if wants_traps else TrapListener()
            stack.callback(traps.close)
            places = os.path.join(folder, TMP), artifacts.folder
            values = lease.values(*places) if is_test else environment.sample_values(*places)
            request = self._request(name, folder, paths, lease, values, task, node)
            if traps.address:
                order = TrapOrder(os.getpid(), traps.address, settings.child_stacks)
                request = replace(request, trap=order)
            key, suite = self.template_key(paths, settings), SuiteOptions()
            if job:
                key, suite = key.preloading(job), job.suite
            make_evidence = extensions.wrappers_evidence if request.wrapper else Evidence
            evidence = make_evidence(request, Journal(self._detail_budget))
            stack.callback(evidence.close)
            process = self.launcher.launch(request, key, settings, suite, locks)
            run = self._command_runner(settings, {variables.ARTIFACTS: artifacts.folder})
            inspected = InspectedProcess(process, request, evidence, traps, settings, values, run)
            inspector = extensions.inspector(self, inspected) if is_test else Inspector(inspected)
            stack.callback(inspector.close)
            yield StartedProcess(process, request, lease, evidence, artifacts, inspector)

    def supervise(self, started: StartedProcess, watch: Watch) -> Ending:
        """Holds the process to its deadlines, until it has ended or waits for more work."""
        process, evidence = started.process, started.evidence
        with self._lending_terminal() if started.request.on_terminal else contextlib.nullcontext():
            ending = Watchdog(process, evidence, started.inspector, watch, self.control).run()
        if process.spared:
            reaper = Reaper(process, evidence, started.lease.settings.grace, self.control)
            self._with_servers.append((process, reaper))
        # The disk is probed now, since removing the process's files makes room on it.
        if evidence.journal.has_failures or ending.returncode or ending.killed_for:
            return replace(ending, full_disk=self.full_disk())
        return ending

    def full_disk(self) -> RunnerError | None:
        return full_disk(self.scratch, self.logs)

    def ask_tool(self, command: Sequence[str]) -> CommandResult:
        return self._command_runner(Settings(), {})(command)

    def find_pool(self, settings: Settings) -> Pool:
        """Returns the run's pool of devices. Once there is one, later calls do not look again."""
        if not self.pool.devices:
            run = self._command_runner(settings, {})
            self.pool = find_pool(settings, run)
            self.meter = Meter(self.pool, run)
        return self.pool

    def check_device(self, device: str, lease: Lease, when: str, only_once: bool = False) -> None:
        """Runs `device-check`, if there is one. `when` ends the sentence "it failed its check"."""
        alone = replace(lease, devices=(device,))

        def run(command: Sequence[str]) -> CommandResult:
            with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as tmp:
                values = alone.values(tmp, tmp)
                filled = [fill(word, values) for word in command]
                return self._command_runner(lease.settings, alone.env(values))(filled)

        settings = lease.settings
        if settings.device_check and self.health.check(device, settings, when, run, only_once):
            self.emit(Notice(f"device {device} failed its check {when}, and was reset"))

    def _new_folder(self, task: Task, settings: Settings) -> str:
        folder = os.path.join(self.scratch, str(next(self._folder_numbers)))
        commands = *settings.wrapper, *settings.on_hang, *settings.on_crash
        in_use = placeholders_in(*settings.pytest_args, *settings.env.values(), *commands)
        os.makedirs(os.path.join(folder, TMP) if "tmp" in in_use else folder)
        if task.is_long_lived:
            Path(folder, ASSIGNMENT).touch()
            for bell in (CHILDS_BELL, RUNNERS_BELL):
                system.bell(os.path.join(folder, bell), create=True).close()
        return folder

    def _request(
        self,
        name: str,
        folder: str,
        paths: Sequence[str],
        lease: Lease,
        values: dict[str, str],
        task: Task,
        node: Node | None,
    ) -> Request:
        settings, is_test = lease.settings, isinstance(task, TestTask)
        env = lease.env(values)
        if node:
            shows_worker_id = node.is_worker and node.suite_sees_worker and is_test
            env = node.env | (node.variables() if shows_worker_id else {}) | env
        wrapper = self._wrapper(lease, values) if is_test and not task.only_inspects else []
        if wrapper:
            env |= self.extensions.wrappers_environment(variables.inherited() | env)
        key, args = self.template_key(paths, settings), [*paths, *lease.args(values)]
        return Request(
            folder=folder,
            log=f"{self.logs if is_test and not task.is_long_lived else folder}/{name}.log",
            part=os.path.join(self.parts if is_test or task.is_long_lived else folder, name),
            opening_args=list(key.args),
            args=args,
            argv=key.argv(args),
            skip_shutdown=settings.skip_shutdown,
            path_count=len(paths),
            env=env
            | environment.bookkeeping(env, values, folder)
            | environment.recording(settings),
            task=task,
            node=node,
            wrapper=wrapper,
            on_terminal=settings.pdb and is_test,
            may_retry=settings.keeps_failures_out_of_exit_code and is_test,
        )

    @contextlib.contextmanager
    def _lending_terminal(self) -> Iterator[None]:
        self.control.is_terminal_lent = True
        try:
            yield
        finally:
            self.control.is_terminal_lent = False
            self.restore_terminal()

    def _wrapper(self, lease: Lease, values: dict[str, str]) -> list[str]:
        words = lease.wrapper(values)
        if words and os.path.dirname(words[0]):
            words[0] = find_program(words[0], self.cwd, self.root) or words[0]
        return words

    def _command_runner(self, settings: Settings, env: dict[str, str]) -> RunCommand:
        """Returns a function that runs a user's or a vendor's command in the project's root."""
        return lambda command: run_command(
            command,
            limit=settings.command_timeout,
            control=self.control,
            cwd=self.root,
            env=variables.inherited() | env,
        )


def _is_worth_a_trap(settings: Settings) -> bool:
    # On a terminal, a process that stops would look to its user like one that hangs.
    return not settings.pdb and (bool(settings.on_crash) or not why_no_native_stacks())


def _keeps_the_rootdir(cwd: str, argument: str) -> bool:
    """Returns whether the path is below `cwd`, with no possible pytest config on the way."""
    path = Path(argument.partition("::")[0])
    if path.is_absolute() or os.pardir in path.parts or not os.path.exists(Path(cwd, path)):
        return False
    if cwd == os.path.dirname(cwd):
        # pytest does not take the top of a file system for its rootdir.
        return False
    for folder in (Path(cwd, step) for step in (path, *path.parents) if step.parts):
        with contextlib.suppress(OSError):
            if any(name.endswith(_MAY_CONFIGURE_PYTEST) for name in os.listdir(folder)):
                return False
    return True

"""The run as it happens: on a screen with a progress bar, and in a CI log as plain lines."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable

from rich.live import Live
from rich.text import Text

from testlanes.model import events
from testlanes.model.plan import Plan
from testlanes.model.results import CaseResult, FileResult, RunResult, Status
from testlanes.model.settings import DEFAULT_TIMEOUT
from testlanes.model.wording import counted, limit_text
from testlanes.report.blocks import command_for_test, file_line, file_name
from testlanes.report.console import Stream, fail_unless_reader_left, make_console, note, warning
from testlanes.report.failures import FailurePrinter
from testlanes.report.github import GitHub
from testlanes.report.progress import LiveProgress
from testlanes.report.summary import summary
from testlanes.report.text import one_line, printable
from testlanes.system import SIGPIPE, paths, system

HEARTBEAT = 30
# Past this many characters that wait for the reader, the tests' streamed output is cut.
_LARGEST_BACKLOG = 2**23


class Terminal:
    def __init__(
        self,
        color: str,
        verbosity: int,
        interrupt: Callable[[int], None] = lambda signal: None,
        gives_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """`gives_up` is asked again and again while, at the end, it waits for its reader."""
        self._gives_up = gives_up
        self._stream = Stream(sys.stdout, self._on_write_failure)
        self._console = make_console(self._stream, color)
        self._characters_cut = 0
        self.has_lost_its_reader = False
        self._interrupt = interrupt
        self._verbosity = verbosity
        self._github = GitHub.detect(self._console.out)
        self._failures = FailurePrinter(self._console, self._github, shows_all=verbosity > 0)
        self._exit_stack = contextlib.ExitStack()
        self._live: Live | None = None
        self._write_failure: OSError | None = None
        self._last_heartbeat = 0.0
        # By file, so that a failure is shown once however often it is repeated.
        self._shown: dict[object, set[str]] = defaultdict(set)
        self._file_of_job: dict[int, object] = {}
        self._logs = ""
        self._is_debugging = False
        self._prefixes: dict[int, str] = {}

    def __enter__(self) -> "Terminal":
        if self._github:
            self._exit_stack.enter_context(self._github)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_live()
        self._exit_stack.close()
        self.has_lost_its_reader = not self._stream.drain(self._gives_up)
        if self._write_failure:
            fail_unless_reader_left(self._write_failure)

    def handle(self, event: events.Event) -> None:
        match event:
            case events.RunStarted(plan, slots, logs):
                self._start_run(plan, slots, logs)
            case events.Notice(text):
                self._console.print(note(text))
            case events.FileStarted(job):
                self._progress.start(job)
            case events.FilePaused(job):
                self._progress.pause(job)
            case events.ExitAwaited(job):
                self._progress.await_exit(job)
            case events.CaseStarted(job, nodeid):
                self._progress.enter_test(job, nodeid)
            # Under --pdb, the process has the terminal until it ends.
            case events.CaseFailed(job, _, test, command, log) if not self._is_debugging:
                command = command_for_test(test, command, system.shell.name)
                self._show_test(test, command, f"{self._logs}/{log}", self._shown_of(job))
            case events.Output(job, text):
                self._show_output(text, self._prefixes.get(job, ""))
            case events.FileFinished(job, file):
                self._progress.finish(job, file.duration)
                self._show_file(file, self._shown_of(job))
            case events.Tick(elapsed):
                self._tick(elapsed)

    def show_failures(self, files: Iterable[FileResult]) -> None:
        for file in files:
            self._show_failures(file, set())

    def summarize(self, run: RunResult) -> None:
        self._stop_live()
        self._note_cut_output()
        for part in summary(run, self._console.width, self._verbosity):
            # A table needs its cells folded; a line is never wrapped.
            self._console.print(part, soft_wrap=isinstance(part, Text))
        if self._github:
            self._github.conclude(run)

    def _on_write_failure(self, cause: OSError) -> None:
        # The run stops in good order and writes its reports. Only then is this an error.
        self._interrupt(SIGPIPE)
        self._write_failure = cause

    def _show_output(self, text: str, prefix: str) -> None:
        if self._stream.backlog > _LARGEST_BACKLOG:
            self._characters_cut += len(text)
            return
        self._note_cut_output()
        lines = printable(text).removesuffix("\n").split("\n")
        self._console.out("\n".join(prefix + line for line in lines))

    def _note_cut_output(self) -> None:
        if count := self._characters_cut:
            self._characters_cut = 0
            self._console.print(note(f"{count:,} characters were cut, since nobody read them"))

    def _start_run(self, plan: Plan, slots: int, logs: str) -> None:
        # A debugger writes to the same terminal, and an old Windows console takes its colours
        # by calls. Neither would keep its place among text that comes later.
        if not (plan.settings.pdb or (self._console.legacy_windows and self._stream.isatty())):
            self._stream.write_in_background()
        self._progress = LiveProgress(plan)
        self._file_of_job = {job.id: (job.lane, job.path) for job in plan.jobs}
        self._logs, self._is_debugging = logs, plan.settings.pdb
        if slots != 1:
            self._prefixes = {job.id: f"{one_line(job.path)} | " for job in plan.jobs if job.stream}
        settings = plan.settings
        timeouts = settings.timeout, plan.suites[0].timeout, DEFAULT_TIMEOUT
        timeout = next(it for it in timeouts if it is not None)
        facts = [
            f"{len({job.path for job in plan.jobs}):,} of {counted(plan.found, 'file')}",
            f"on {settings.cluster}" if settings.cluster else counted(slots, "job"),
            f"timeout {limit_text(timeout)}" if timeout and not settings.pdb else "no timeout",
        ]
        facts += [f"{settings.repeat:,} times"] * (settings.repeat > 1)
        if skipping := sum(job.settings.skip_shutdown for job in plan.jobs):
            some = "" if skipping == len(plan.jobs) else f" for {counted(skipping, 'file')}"
            facts.append(f"skip-shutdown{some}")
        facts.append(f"logs in {logs}")
        self._console.print(Text.assemble(("run-tests: ", "bold"), one_line(", ".join(facts))))
        for selection in plan.selections:
            self._console.print(Text(f"  {one_line(selection)}"))
        for text in plan.notes:
            self._console.print(note(text))
        for text in plan.cautions:
            self._console.print(warning(text))
        if self._console.is_interactive and self._verbosity >= 0 and not settings.pdb:
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()

    def _tick(self, elapsed: float) -> None:
        self._progress.now = elapsed
        if self._live:
            bar = self._progress.render(self._console.width)
            self._live.update(bar, refresh=not self._stream.backlog)
        elif elapsed - self._last_heartbeat >= HEARTBEAT and not self._is_debugging:
            self._last_heartbeat = elapsed
            self._console.print(Text(self._progress.heartbeat(), "dim"))

    def _stop_live(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    def _show_file(self, file: FileResult, shown: set[str]) -> None:
        self._show_failures(file, shown)
        is_quiet = self._verbosity < 0 and not file.status.is_red
        is_quiet = is_quiet or (file.status is Status.EMPTY and self._verbosity <= 0)
        # The summary counts the files that never started, and says why.
        if not is_quiet and (file.attempts or file.status is not Status.NOT_RUN):
            self._console.print(file_line(file, self._progress.done, self._progress.total))
        for test in file.tests if self._verbosity > 1 else ():
            reason = f"  ({test.message})" if test.message and not test.outcome.is_failure else ""
            self._console.print(
                Text(one_line(f"    {test.outcome.value:<7} {test.nodeid}{reason}"))
            )
        for process in (it for attempt in file.attempts for it in attempt.leaked):
            text = f"{file_name(file)} left a process behind, which was killed: {one_line(process)}"
            self._console.print(warning(text))

    def _show_failures(self, file: FileResult, shown: set[str]) -> None:
        for test in file.tests:
            if test.outcome.is_failure:
                attempt = None if test.attempt is None else file.attempts[test.attempt]
                command, log = (attempt.command, attempt.log) if attempt else ("", "")
                command = command_for_test(test, command, attempt.shell if attempt else "sh")
                self._show_test(test, command, _relative_to_cwd(log), shown)
        if file.fault and file.fault.message not in shown:
            shown.add(file.fault.message)
            faulty = [attempt.log for attempt in file.attempts if attempt.fault]
            command = file.attempts[-1].command if file.attempts else ""
            log = _relative_to_cwd(faulty[0]) if faulty else ""
            self._failures.show(file_name(file), file.fault, command, log)
        for attempt, blamed in file.interruptions:
            name = blamed.nodeid if isinstance(blamed, CaseResult) else file_name(file)
            self._failures.show(name, blamed, "", _relative_to_cwd(attempt.log))

    def _shown_of(self, job: int) -> set[str]:
        return self._shown[self._file_of_job[job]]

    def _show_test(self, test: CaseResult, command: str, log: str, shown: set[str]) -> None:
        if test.nodeid not in shown:
            shown.add(test.nodeid)
            self._failures.show(test.nodeid, test, command, log)


def _relative_to_cwd(path: str) -> str:
    return path.removeprefix(paths.slashed(os.getcwd()) + "/")

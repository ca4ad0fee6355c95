"""The run as it happens: on a screen with a progress bar, and in a CI log as plain lines."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable

from rich.live import Live
from rich.text import Text

from testlanes.model import events
from testlanes.model.plan import Plan
from testlanes.model.results import FileResult, RunResult, Status
from testlanes.model.settings import DEFAULT_TIMEOUT
from testlanes.model.wording import counted, limit_text
from testlanes.report.blocks import command_for_test, file_line, file_name
from testlanes.report.console import Stream, fail_unless_reader_left, make_console, note, warning
from testlanes.report.failures import FailurePrinter
from testlanes.report.github import GitHub
from testlanes.report.progress import LiveProgress
from testlanes.report.summary import summary
from testlanes.report.text import one_line, printable
from testlanes.system import SIGPIPE, system

HEARTBEAT = 30
# The tests' streamed output is dropped while more than this many characters wait to be written.
_LARGEST_BACKLOG = 2**23


class Terminal:
    """Prints a run's events. Its exit waits for a slow reader, until `gives_up()` is true."""

    def __init__(
        self,
        color: str,
        verbosity: int,
        interrupt: Callable[[int], None] = lambda signal: None,
        gives_up: Callable[[], bool] = lambda: False,
    ) -> None:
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
        # The failures printed so far, for each job. Under --repeat, a file's jobs share one set,
        # so that a failure is printed once.
        self._shown: dict[int, set[str]] = {}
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
                self._failures.show_test(test, command, f"{self._logs}/{log}", self._shown[job])
            case events.Output(job, text):
                self._show_output(text, self._prefixes.get(job, ""))
            case events.FileFinished(job, file):
                self._progress.finish(job, file.duration)
                self._failures.show_file(file, self._shown[job])
                self._show_result(file)
            case events.Tick(elapsed):
                self._tick(elapsed)

    def show_failures(self, files: Iterable[FileResult]) -> None:
        for file in files:
            self._failures.show_file(file, set())

    def summarize(self, run: RunResult) -> None:
        self._stop_live()
        self._note_cut_output()
        for part in summary(run, self._console.width, self._verbosity):
            # A table needs its cells folded; a line is never wrapped.
            self._console.print(part, soft_wrap=isinstance(part, Text))
        if self._github:
            self._github.conclude(run)

    def _on_write_failure(self, cause: OSError) -> None:
        # The error is raised in `__exit__`, once the run has stopped and written its reports.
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
            text = f"{count:,} characters of test output were cut, since stdout was read too slowly"
            self._console.print(note(text))

    def _start_run(self, plan: Plan, slots: int, logs: str) -> None:
        self._logs, self._is_debugging = logs, plan.settings.pdb
        # A debugger writes to the same terminal, and an old Windows console is coloured by API
        # calls. Both would get out of order with text that is written in the background.
        if not (self._is_debugging or (self._console.legacy_windows and self._stream.isatty())):
            self._stream.write_in_background()
        self._progress = LiveProgress(plan)
        shown_by_file: dict[object, set[str]] = defaultdict(set)
        self._shown = {job.id: shown_by_file[job.lane, job.path] for job in plan.jobs}
        if slots != 1:
            self._prefixes = {job.id: f"{one_line(job.path)} | " for job in plan.jobs if job.stream}
        self._console.print(_opening_line(plan, slots, logs))
        for selection in plan.selections:
            self._console.print(Text(f"  {one_line(selection)}"))
        for text in plan.notes:
            self._console.print(note(text))
        for text in plan.cautions:
            self._console.print(warning(text))
        if self._console.is_interactive and self._verbosity >= 0 and not self._is_debugging:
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

    def _show_result(self, file: FileResult) -> None:
        if self._deserves_a_line(file):
            self._console.print(file_line(file, self._progress.done, self._progress.total))
        if self._verbosity > 1:
            for test in file.tests:
                line = f"    {test.outcome.value:<7} {test.nodeid}"
                if test.message and not test.outcome.is_failure:
                    line += f"  ({test.message})"
                self._console.print(Text(one_line(line)))
        for process in (it for attempt in file.attempts for it in attempt.leaked):
            text = f"{file_name(file)} left a process behind, which was killed: {one_line(process)}"
            self._console.print(warning(text))

    def _deserves_a_line(self, file: FileResult) -> bool:
        if file.status is Status.NOT_RUN:
            # The summary counts the files that never started, and says why.
            return bool(file.attempts)
        if file.status is Status.EMPTY:
            return self._verbosity > 0
        return self._verbosity >= 0 or file.status.is_red


def _opening_line(plan: Plan, slots: int, logs: str) -> Text:
    settings = plan.settings
    timeouts = settings.timeout, plan.suites[0].timeout, DEFAULT_TIMEOUT
    timeout = next(it for it in timeouts if it is not None)
    parts = [
        f"{len({job.path for job in plan.jobs}):,} of {counted(plan.found, 'file')}",
        f"on {settings.cluster}" if settings.cluster else counted(slots, "job"),
        f"timeout {limit_text(timeout)}" if timeout and not settings.pdb else "no timeout",
    ]
    if settings.repeat > 1:
        parts.append(f"{settings.repeat:,} times")
    if skipping := sum(job.settings.skip_shutdown for job in plan.jobs):
        scope = "" if skipping == len(plan.jobs) else f" for {counted(skipping, 'file')}"
        parts.append(f"skip-shutdown{scope}")
    parts.append(f"logs in {logs}")
    return Text.assemble(("run-tests: ", "bold"), one_line(", ".join(parts)))

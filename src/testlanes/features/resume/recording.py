"""Keeps a run's progress on disk as it goes. The run's own results report a disk that is full."""

import contextlib
import datetime
import os
import shutil
import signal
import threading
import time
from dataclasses import replace

from testlanes.execute.host import Host
from testlanes.features.resume.carrying import Carried, own_outputs
from testlanes.features.resume.fingerprint import command_of, plan_digests, take_fingerprint
from testlanes.features.resume.in_pytest import append_names
from testlanes.features.resume.progress import (
    FORMAT,
    Header,
    Places,
    PlannedFile,
    line_of,
    names_in,
)
from testlanes.model import events
from testlanes.model.control import StopLevel
from testlanes.model.plan import Plan
from testlanes.model.results import RunResult
from testlanes.plan.project import Project
from testlanes.runner.assembly import outline
from testlanes.store.files import save_state
from testlanes.store.runs import RunFolder

_SYNCED_EVERY = 5.0
# The dispatcher ticks more often than this, so the run has not lived longer past its last tick.
_ALIVE_FOR = 0.3
# A run of one file has nothing to carry over but a failure, and is most often short.
_ONE_FILE_IS_NOTED_AFTER = 1.0


class Recording:
    def __init__(
        self, project: Project, host: Host, folder: RunFolder, all_rounds: Plan, carried: Carried
    ) -> None:
        self._host, self._plan, self._carried = host, all_rounds, carried
        self._places, self._tally = Places(folder), carried.tally
        self._early_writes = host.list_of_writes
        self._tests_began_at = time.time()
        self._noting: threading.Thread | None = None
        self._problems_kept = 0
        self._is_stopped = self._is_broken = False
        self._synced_at = time.monotonic()
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        self._started_at = carried.earlier.header.outline.started_at if carried.earlier else now

        self._places.parts.mkdir(parents=True)
        host.parts, host.list_of_writes = str(self._places.parts), str(self._places.written)
        carried.move_in(self._places, host)
        self._records = self._places.records.open("ab", buffering=0)
        self._alive = self._places.alive.open("wb", buffering=0)
        self._begin(project)

    def handle(self, event: events.Event) -> None:
        match event:
            # A stop's own deadline is no failure of the test that it has interrupted.
            case events.CaseFailed(job, _, test) if not (self._is_stopped and test.is_stand_in):
                self._write(line_of("failed", job, test))
                self._note_sources()
            case events.Tick(elapsed):
                self._tick(elapsed)
            case _ if self._is_stopped:
                pass
            case events.FileStarted(job):
                self._write(line_of("started", job.id))
            case events.FilePaused(job):
                self._write(line_of("paused", job))
            case events.FileFinished(job, file):
                self._write(line_of("finished", job, file))
            case events.FileFinal(job):
                self._write(self._new_problems() + line_of("final", job, self._tally.findings[job]))
            case events.Stopping(level) if level > StopLevel.DRAIN:
                self._is_stopped = True
                is_by_hand = signal.SIGINT in self._host.control.signals
                self._write(line_of("stopped", value=is_by_hand))
                self._note_sources()

    def whole(self, result: RunResult) -> RunResult:
        started_at = self._started_at if self._carried.earlier else result.started_at
        return replace(result, started_at=started_at, hints=(*self._carried.notes, *result.hints))

    def close(self, is_refused: bool) -> None:
        """After the reports are written."""
        is_cut_short = (self._is_stopped or self._host.control.signals) and not is_refused
        if is_cut_short:
            self._note_writes(names_in(self._early_writes))
            self._tick(0)
        if is_cut_short and self._noting:
            self._noting.join(self._plan.settings.grace)
        self._records.close()
        self._alive.close()
        if not is_cut_short:
            shutil.rmtree(self._places.folder, ignore_errors=True)

    def _begin(self, project: Project) -> None:
        plan, carried = self._plan, self._carried
        header = Header(
            format=FORMAT,
            began_at=self._host.began_at,
            outline=replace(outline(plan), started_at=self._started_at),
            files=carried.files
            or {
                job.id: PlannedFile(lane=job.lane, path=job.path, last_failed=job.last_failed)
                for job in plan.jobs
            },
            plan=plan_digests(project, plan),
        )
        lines = [line_of("header", value=header), self._new_problems()]
        for job, failures in carried.earlier.failures.items() if carried.earlier else ():
            lines += [line_of("failed", job, test) for test in failures.values()]
        for job, file in self._tally.files.items():
            lines += [
                line_of("finished", job, file),
                line_of("final", job, self._tally.findings[job]),
            ]
        self._write("".join(lines))
        of_suites = [path for suite in plan.suites for path in (suite.junit_path, suite.log_file)]
        outputs = [*own_outputs(project), *filter(None, of_suites)]
        self._note_writes([*carried.written, *names_in(self._early_writes), *outputs])
        if carried.fingerprint:
            save_state(self._places.fingerprint, carried.fingerprint)
        elif plan.jobs[1:]:
            self._note_sources()
        # Last, since from now on it hides the run that it resumes.
        if not self._is_broken:
            save_state(self._places.command, command_of(project, project.sources.invocation))

    def _note_sources(self) -> None:
        """Beside the tests. A run that ends first does not wait for it."""
        if not (self._noting or self._carried.fingerprint):
            self._noting = threading.Thread(target=self._save_fingerprint, daemon=True)
            self._noting.start()

    def _save_fingerprint(self) -> None:
        with contextlib.suppress(OSError):
            fingerprint = take_fingerprint(self._plan, self._tests_began_at)
            if not self._records.closed:
                save_state(self._places.fingerprint, fingerprint)

    def _tick(self, elapsed: float) -> None:
        if elapsed > _ONE_FILE_IS_NOTED_AFTER:
            self._note_sources()
        now = time.monotonic()
        with contextlib.suppress(OSError):
            self._alive.seek(0)
            self._alive.write(
                b"[%20.3f, %20.3f]" % (time.time() + _ALIVE_FOR, now - self._host.began)
            )
            if now - self._synced_at > _SYNCED_EVERY:
                self._synced_at = now
                os.fsync(self._records.fileno())

    def _new_problems(self) -> str:
        new, self._problems_kept = (
            self._tally.problems[self._problems_kept :],
            len(self._tally.problems),
        )
        return "".join(line_of("problem", value=problem) for problem in new)

    def _note_writes(self, paths: list[str]) -> None:
        with contextlib.suppress(OSError):
            append_names(str(self._places.written), paths)

    def _write(self, lines: str) -> None:
        """Nothing follows a record that is missing, since it may have been a failure."""
        data = lines.encode()
        try:
            self._is_broken = self._is_broken or self._records.write(data) != len(data)
        except OSError:
            self._is_broken = True

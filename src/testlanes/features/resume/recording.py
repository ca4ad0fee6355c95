"""Keeps a run's progress on disk as it goes. A full disk is reported with the run's results."""

import contextlib
import datetime
import os
import shutil
import signal
import threading
import time
from dataclasses import replace

from testlanes.child.protocol import LOADED
from testlanes.execute.facts.verdict import Verdict
from testlanes.execute.host import Host
from testlanes.features.resume.carrying import Carried
from testlanes.features.resume.fingerprint import command_digest, plan_digests
from testlanes.features.resume.outputs import note_outputs
from testlanes.features.resume.progress import FORMAT, Header, PlannedFile, ProgressPaths, line_of
from testlanes.features.resume.source_watcher import SourceWatcher
from testlanes.features.resume.sources import SourceFiles
from testlanes.model import events
from testlanes.model.control import StopLevel
from testlanes.model.plan import Plan
from testlanes.model.results import RunResult, Status
from testlanes.plan.project import Project
from testlanes.runner.assembly import outline
from testlanes.runner.attempts import Entry
from testlanes.store.files import load_state, save_state
from testlanes.store.runs import runs_in
from testlanes.system import system

_SYNC_INTERVAL = 5.0
# The dispatcher ticks more often than this, so the run has not lived longer past its last tick.
_ALIVE_MARGIN = 0.3
# A run of one file has nothing to carry over but a failure, and is most often short.
_ONE_FILE_WATCH_DELAY = 1.0
_KERNEL_FOLDERS = ("/dev/", "/proc/", "/sys/", "/run/")


class Recording:
    def __init__(
        self,
        project: Project,
        host: Host,
        places: ProgressPaths,
        all_rounds: Plan,
        carried: Carried,
    ) -> None:
        self._host, self._plan, self._carried = host, all_rounds, carried
        self._places, self._tally = places, carried.tally
        self._words = project.sources.invocation.words
        self._problems_kept = 0
        self._is_stopped = self._is_broken = False
        self._synced_at = time.monotonic()
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        started_at = carried.earlier.header.outline.started_at if carried.earlier else now
        self._outline = replace(outline(all_rounds), started_at=started_at)
        self._sources = carried.sources or SourceFiles(all_rounds)
        self._watcher = SourceWatcher(
            all_rounds, self._sources, self._places, self._write, carried.fingerprint
        )
        # The paths of the modules and libraries that processes have loaded.
        self._loaded: set[str] = set()
        self._writing = threading.Lock()

        self._records = self._places.records.open("ab", buffering=0)
        self._alive = self._places.alive.open("wb", buffering=0)
        self._begin(project)

    def keep(self, job: int, entry: Entry) -> None:
        if self._is_stopped:
            self._note_red_facts(job, entry.facts.red_facts())
        else:
            self._write(line_of("entry", job, entry))

    def handle(self, event: events.Event) -> None:
        match event:
            case events.RedFactsSeen(job, _, tests, faults):
                self._note_red_facts(job, Verdict(selected=None, tests=tests, faults=faults))
            case events.Tick(elapsed):
                self._tick(elapsed)
            case _ if self._is_stopped:
                pass
            case events.FileStarted(job):
                self._write(line_of("started", job.id))
            case events.FilePaused(job):
                self._write(line_of("paused", job))
            case events.FileFinished(job, file):
                self._write(line_of("finished", job, file.message))
            case events.FileFinal(job):
                self._note_final(job, self._first_loaded_by(job))
            case events.Stopping(level) if level > StopLevel.DRAIN:
                self._is_stopped = True
                is_by_hand = signal.SIGINT in self._host.control.signals
                self._write(line_of("stopped", value=is_by_hand))
                self._watcher.start()

    def completed(self, result: RunResult) -> RunResult:
        """Returns the result, with what belongs to the run as a whole across its resumes."""
        if self._carried.earlier:
            result = replace(result, started_at=self._outline.started_at)
        if self._host.control.signals and result.rerun:
            result = replace(result, rerun=self._command_to_resume())
        hints = *self._carried.notes, *result.hints
        return replace(result, commit=self._outline.commit, hints=hints)

    def close(self, is_refused: bool) -> None:
        """Removes the progress, unless the run may be resumed. The reports must be written."""
        may_be_resumed = (self._is_stopped or self._host.control.signals) and not is_refused
        if may_be_resumed:
            self._tick(0)
        self._watcher.end(patience=max(self._plan.settings.grace, 1) if may_be_resumed else 0)
        with self._writing:
            self._is_broken = True
            self._records.close()
        self._alive.close()
        if not may_be_resumed:
            shutil.rmtree(self._places.folder, ignore_errors=True)

    def _command_to_resume(self) -> str:
        words = list(self._words)
        if not self._plan.settings.resume:
            words.insert(words.index("--") if "--" in words else len(words), "--resume")
        return system.shell.join(["run-tests", *words])

    def _begin(self, project: Project) -> None:
        plan, carried = self._plan, self._carried
        planned = {
            job.id: PlannedFile(
                lane=job.lane,
                path=job.path,
                part=job.part,
                last_failed=job.last_failed,
                retry_rule=job.settings.retry_rule,
            )
            for job in plan.jobs
        }
        header = Header(
            format=FORMAT,
            began_at=self._host.began_at,
            tests_began_at=time.time(),
            outline=self._outline,
            files=carried.files or planned,
            plan=plan_digests(project, plan),
        )
        self._write(line_of("header", value=header))
        for job, entries in self._tally.carried.items():
            self._write("".join(line_of("entry", job, entry) for entry in entries))
        loaded = list(map(self._sources.path_of, carried.loaded))
        self._loaded = set(loaded)
        for job, file in self._tally.files.items():
            self._write(line_of("finished", job, file.message))
            self._note_final(job, loaded)
            loaded = []
        note_outputs(plan)
        if carried.fingerprint:
            save_state(self._places.fingerprint, carried.fingerprint)
        if len(plan.jobs) > 1:
            self._watcher.start()
        # This step comes last, since from now on this run stands for the earlier ones.
        if not self._is_broken:
            self._take_over(command_digest(project, plan))

    def _take_over(self, command: str) -> None:
        """Replaces, for `--resume`, the resumed run and any other of this command."""
        earlier = [it for it in runs_in(self._plan.root) if load_state(it.command, str) == command]
        if self._carried.earlier:
            earlier.append(self._carried.earlier.places.run)
        save_state(self._places.run.command, command)
        for run in earlier:
            with contextlib.suppress(OSError):
                run.command.unlink()

    def _note_red_facts(self, job: int, facts: Verdict) -> None:
        if self._is_stopped:
            # A stop's own deadline is no failure of what it has interrupted.
            tests = {key: test for key, test in facts.tests.items() if not test.is_stand_in}
            faults = tuple(it for it in facts.faults if it.status is not Status.TIMEOUT)
            facts = replace(facts, tests=tests, faults=faults)
        if facts.tests or facts.faults:
            self._write(line_of("seen", job, facts))
            self._watcher.start()

    def _note_final(self, job: int, loaded: list[str]) -> None:
        lines = self._new_problems()
        if loaded:
            lines += line_of("loaded", value=loaded)
        self._write(lines + line_of("final", job, self._tally.findings[job]))
        self._watcher.note_final(job, loaded)

    def _first_loaded_by(self, job: int) -> list[str]:
        """Returns the paths that no earlier job had loaded."""
        findings, host = self._tally.findings[job], self._host
        new = {path for paths in findings.observed(LOADED) for path in paths} - self._loaded
        # The lists are not saved with each job, since all jobs have much the same.
        findings.observations = [it for it in findings.observations if it[0] != LOADED]
        self._loaded |= new
        own = host.scratch, *host.tmp_paths.made, *host.path_aliases
        temporary = *_KERNEL_FOLDERS, *(os.path.join(folder, "") for folder in own)
        lasting = [path for path in new if os.path.isabs(path) and not path.startswith(temporary)]
        return list(map(os.path.normpath, lasting))

    def _tick(self, elapsed: float) -> None:
        if elapsed > _ONE_FILE_WATCH_DELAY:
            self._watcher.start()
        now = time.monotonic()
        with contextlib.suppress(OSError):
            self._alive.seek(0)
            times = time.time() + _ALIVE_MARGIN, self._host.time_in_run(now)
            self._alive.write(b"[%20.3f, %20.3f]" % times)
            if now - self._synced_at > _SYNC_INTERVAL:
                self._synced_at = now
                os.fsync(self._records.fileno())

    def _new_problems(self) -> str:
        new = self._tally.problems[self._problems_kept :]
        self._problems_kept = len(self._tally.problems)
        return "".join(line_of("problem", value=problem) for problem in new)

    def _write(self, lines: str) -> None:
        """Appends records, unless a write has ever failed: the lost one may have been a failure."""
        data = lines.encode()
        with self._writing:
            try:
                if not self._is_broken:
                    self._is_broken = self._records.write(data) != len(data)
            except OSError:
                self._is_broken = True

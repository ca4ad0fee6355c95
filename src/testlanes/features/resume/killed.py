"""The results of a run that was killed, as far as it got."""

from collections import defaultdict
from dataclasses import replace

from testlanes.features.resume.progress import SavedProgress, read_progress
from testlanes.model.errors import CommandError, ExitCode
from testlanes.model.exit_code import with_exit_code
from testlanes.model.results import FileResult, Problem, RunResult
from testlanes.runner.repeats import folded_file
from testlanes.store.runs import RunFolder


def results_of_killed(run: RunFolder) -> RunResult:
    progress = None if run.is_live else read_progress(run)
    if progress is None:
        reason = "It is still going" if run.is_live else "It was killed before it had noted any"
        message = f"the run is unfinished: {run.path} has no results"
        raise CommandError(message, f"{reason}. Its logs are there.")
    rounds = defaultdict(list)
    for job, planned in sorted(progress.header.files.items()):
        rounds[planned.lane, planned.path].append(_file(progress, job))
    files = [folded_file(it, True) if len(it) > 1 else it[0] for it in rounds.values()]
    message = "the run was killed before its end. To finish it, repeat its command with --resume."
    problems = *progress.problems, Problem(exit_code=ExitCode.FAILED, message=message)
    result = replace(progress.header.outline, files=tuple(files), problems=problems)
    return with_exit_code(replace(result, duration=progress.duration))


def _file(progress: SavedProgress, job: int) -> FileResult:
    file, logs = progress.result(job), progress.places.run.logs.as_posix()
    return replace(file, attempts=tuple(it.with_logs_in(logs) for it in file.attempts))

"""GitHub Actions: folded groups, annotations and a job summary.

Workflow commands are switched off by a secret token for all output but our own commands, so
nothing that a test prints can act as one.
"""

import contextlib
import html
import os
import posixpath
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from testlanes.model.culprits import INTERRUPTED, Culprit, causes_of
from testlanes.model.exit_code import all_problems
from testlanes.model.results import CaseResult, RunResult
from testlanes.model.wording import counted, duration_text
from testlanes.report.blocks import counts_text
from testlanes.report.text import one_line, printable
from testlanes.system import paths

# GitHub shows 10 errors of a step, and refuses a step's summary of more than 1 MiB.
ANNOTATIONS = 10
SUMMARY_BYTES = 1_000_000
_DETAIL_CHARACTERS = 4000
_OTHERS_NAMED = 10


@dataclass(frozen=True)
class _Failure:
    title: str
    message: str
    detail: str = ""
    path: str = ""
    line: int | None = None


class GitHub:
    def __init__(self, write_line: Callable[[str], None]) -> None:
        self._write = write_line
        self._token = secrets.token_hex(16)

    @classmethod
    def detect(cls, write_line: Callable[[str], None]) -> "GitHub | None":
        return cls(write_line) if os.environ.get("GITHUB_ACTIONS") == "true" else None

    def __enter__(self) -> None:
        self._write(f"::stop-commands::{self._token}")

    def __exit__(self, *_: object) -> None:
        self._write(f"::{self._token}::")

    @contextlib.contextmanager
    def group(self, title: str) -> Iterator[None]:
        self._send_commands(f"::group::{_escaped(title)}")
        yield
        self._send_commands("::endgroup::")

    def conclude(self, run: RunResult) -> None:
        """Annotates the first failures, and appends the job summary."""
        failures = list(_failures(run))
        if failures:
            self._send_commands(*(_annotation(run, failure) for failure in failures[:ANNOTATIONS]))
        if path := os.environ.get("GITHUB_STEP_SUMMARY"):
            try:
                with open(path, "ab") as file:
                    file.write(_job_summary(run, failures, SUMMARY_BYTES - file.tell()))
            except OSError as error:
                self._write(f"note: cannot write the job summary: {error.strerror}")

    def _send_commands(self, *commands: str) -> None:
        """Switches workflow commands on, writes these, and switches them off again."""
        self._write("\n".join([f"::{self._token}::", *commands, f"::stop-commands::{self._token}"]))


def _failures(run: RunResult) -> Iterator[_Failure]:
    for problem in all_problems(run):
        yield _Failure("run-tests", problem.message)
    for cause in causes_of(run):
        first, *others = cause.culprits
        blamed = first.blamed
        title, detail = f"{cause.word}: {first.name}", blamed.detail
        if others:
            title += f", and {len(others):,} more"
            detail += "\n\nThe same cause:\n" + "\n".join(it.name for it in others[:_OTHERS_NAMED])
        line = blamed.line if isinstance(blamed, CaseResult) else None
        yield _Failure(title, blamed.message, detail, first.file.path, line)
    for file in run.files:
        for _, blamed in file.interruptions:
            title = f"{INTERRUPTED}: {Culprit(file, blamed).name}"
            yield _Failure(title, blamed.message, blamed.detail, file.path)


def _escaped(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")


def _path_in_checkout(run: RunResult, path: str) -> str:
    if run.root_in_checkout is not None:
        return posixpath.normpath(posixpath.join(run.root_in_checkout, path))
    # Without git, actions/checkout unpacks an archive into the workspace.
    workspace = os.environ.get("GITHUB_WORKSPACE") or run.root or os.curdir
    inside = paths.relative(os.path.join(run.root, path), workspace)
    # Results from another machine have another root.
    return path if inside.startswith("../") else inside


def _annotation(run: RunResult, failure: _Failure) -> str:
    properties = {}
    if failure.path:
        properties = {"file": _path_in_checkout(run, failure.path), "line": str(failure.line or 1)}
    properties["title"] = failure.title[:250]
    fields = [
        f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in properties.items()
    ]
    return f"::error {','.join(fields)}::{_escaped(failure.message[:_DETAIL_CHARACTERS])}"


def _job_summary(run: RunResult, failures: list[_Failure], room: int) -> bytes:
    totals = counts_text(run.counts, run.known_counts).plain or "no tests"
    verdict = "failed" if run.exit_code else "passed"
    if run.accepted_gaps:
        verdict += ", but is incomplete"
    text = (
        f"## run-tests {verdict}\n\n{totals}, in "
        f"{counted(len(run.files), 'file')} and {duration_text(run.duration)}. "
        f"Exit code {run.exit_code}.\n\n"
    ).encode()
    if reasons := [f"{len(tests):,}x {reason}" for reason, tests in run.known_failures.items()]:
        text += _folded("Known failures", printable("\n".join(reasons))[:_DETAIL_CHARACTERS])
    for shown, failure in enumerate(failures):
        body = printable(f"{failure.message}\n\n{failure.detail[-_DETAIL_CHARACTERS:]}".strip())
        entry = _folded(f"<code>{html.escape(one_line(failure.title))}</code>", body)
        # 200 bytes are kept for the last line.
        if len(text) + len(entry) > room - 200:
            text += f"And {len(failures) - shown:,} more failures, which the log has.\n".encode()
            break
        text += entry
    return text if len(text) <= room else b""


def _folded(title_html: str, body: str) -> bytes:
    # The body is kept on one line, since a blank line would end the HTML and start Markdown.
    escaped = html.escape(body).replace("\n", "&#10;")
    return f"<details><summary>{title_html}</summary><pre>{escaped}</pre></details>\n\n".encode()

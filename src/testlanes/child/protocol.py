"""What the runner and its children say to each other."""

import json
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Literal

from testlanes import system

# Each run has a folder of this name in the temp folder, and each process one inside that.
SCRATCH_PREFIX = "run-tests-"
# Files in a process's private folder.
REQUEST, JOURNAL, STACKS, STOP, TMP = "request", "journal", "stacks", "stop", "tmp"
CAPTURES = ("stdout", "stderr")
COVERAGE_SUFFIX, LOG_FILE_SUFFIX = ".coverage", ".log-file"

# The exit codes of a child that cannot go on writing its journal.
JOURNAL_CLOSED, JOURNAL_UNWRITABLE = 213, 214

# A log or a test's captured output keeps this many bytes of its head, and as many of its tail.
KEPT_BYTES = 2**20
# A traceback or an output in the results keeps this many characters.
KEPT_CHARACTERS = 32_000
# Tells apart the tests of a file that share a node id: `nodeid`, `nodeid\0 2`, ...
REPEAT_SEPARATOR = "\0"
EVERY_CONFTEST = "*"


class Step(str, Enum):
    """A journal line is `[step, fields]`. `execute.journal` has a method for each step."""

    REACHED = "reached"
    COLLECT_FAILED = "collect_failed"
    COLLECT_SKIPPED = "collect_skipped"
    NOT_FOUND = "not_found"
    COLLECTED = "collected"
    STARTED = "started"
    LIMIT = "limit"
    PRINTED = "printed"
    REPORTED = "reported"
    TIMED_OUT = "timed_out"
    SHARED_TEARDOWN = "shared_teardown"
    ABORTED = "aborted"
    FINISHED = "finished"
    STOP_ASKED = "stop_asked"
    WARNED = "warned"
    SUITE_PROPERTY = "suite_property"
    COSTS = "costs"
    CONFTEST = "conftest"
    ANSWERED = "answered"
    ENDED = "ended"


@dataclass(frozen=True, kw_only=True)
class Request:
    """The work of one pytest process."""

    role: Literal["test", "list", "coverage"]
    folder: str
    log: str
    # pytest starts with `opening_args`, which a template's children share. They become `args`,
    # in which the placeholders have this process's values, before any conftest is loaded.
    opening_args: Sequence[str]
    args: Sequence[str]
    path_count: int
    argv: Sequence[str]
    skip_shutdown: bool
    env: dict[str, str]
    # The start of the names of the files that the runner merges.
    part: str

    target: str = ""
    marker: str = ""
    keyword: str = ""
    only: Sequence[str] | None = None
    last_failed: Sequence[str] = ()
    borrowed_imports: Sequence[str] = ()
    other_conftests: Sequence[str] = ()
    first_only: bool = False
    survey: Sequence[Sequence[str]] | None = None
    timeout: float | None = None
    default_timeout: float = 0
    timeout_method: str | None = None
    startup_limit: float = 0
    maxfail: int = 0
    stream: bool = False
    keep_passing_output: bool = False
    basetemp: str = ""
    random_seed: int | None = None
    # The process's own, and the one that was spread over the pool to give it.
    mask: str = ""
    run_mask: str = ""
    pool_size: int | None = None
    devices_per_process: int = 1
    devices_granted: int | None = None

    skipped_conftests: Sequence[str] = ()
    prepare_run: bool = False
    options_only: bool = False

    coverage_files: Sequence[str] = ()
    path_aliases: dict[str, str] = field(default_factory=dict)
    run_failed: bool = False
    is_shard: bool = False

    def save(self) -> None:
        Path(self.folder, REQUEST).write_bytes(json.dumps(vars(self)).encode())

    @classmethod
    def load(cls, folder: str) -> "Request":
        return cls(**json.loads(Path(folder, REQUEST).read_bytes()))


@dataclass(frozen=True, kw_only=True)
class Inheritance:
    """What a template's plugins, or its preloads, did when they were imported."""

    # Each ends the sentence "a plugin or a preloaded module ...".
    doubts: Sequence[str] = ()
    variables_used: Sequence[str] = ()
    # They went through the whole environment, as a copy does.
    walked_variables: bool = False
    has_native_code: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    error: str = ""


class Channel:
    """JSON lines over a socket, with open descriptors beside them."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._buffer = b""
        self._descriptors: list[int] = []

    def has_mail(self, within: float) -> bool:
        return bool(system.readable([self.socket.fileno()], within))

    def send(self, descriptors: Sequence[int] = (), /, **message: object) -> None:
        system.send_with_descriptors(self.socket, json.dumps(message).encode() + b"\n", descriptors)

    def receive(self) -> list[dict[str, Any]]:
        """The messages that one read completes. Raises `EOFError` once the peer is gone."""
        try:
            data, descriptors = system.receive_with_descriptors(self.socket)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        self._descriptors += descriptors
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def take_descriptors(self) -> list[int]:
        taken, self._descriptors = self._descriptors, []
        return taken

    def close(self) -> None:
        self.socket.close()


def clip(text: str, limit: int = KEPT_CHARACTERS) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters cut]\n{text[-limit // 2 :]}"


def head_and_tail(path: str, kept: int = KEPT_BYTES) -> bytes:
    with open(path, "rb") as file:
        cut = os.fstat(file.fileno()).st_size - 2 * kept
        if cut <= 0:
            return file.read(2 * kept)
        head = file.read(kept)
        file.seek(cut, os.SEEK_CUR)
        return b"%b\n[%b bytes cut]\n%b" % (head, f"{cut:,}".encode(), file.read(kept))

"""What is to blame in a run, and which failures have one cause."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from testlanes.model.results import CaseResult, Change, Fault, FileResult, RunResult, Status

# The status shown for a test or a process that was running when the run was stopped.
INTERRUPTED = "interrupted"
# A traceback's frame in pytest's format, and in Python's.
_PYTESTS_FRAME = re.compile(r"^(?!E  )(\S.{0,500}?:\d+):(?: |$)", re.MULTILINE)
_PYTHONS_FRAME = re.compile(r'^ +File (".*", line \d+)', re.MULTILINE)
# --tb=native also shows the frames of the test frameworks.
_FRAMEWORK_PATH = re.compile(r"[/\\](?:unittest|_pytest|pluggy)[/\\]")
_RANKS = r"(?:ranks? [\d, ]+: )?"
# An exception whose text starts with a line break, as numpy's do.
_TYPE_ALONE = re.compile(rf"^({_RANKS}[\w.]+:) *\n\s*")
_NUMBER = re.compile(r"0x[0-9a-fA-F]+|\b\d+")
# An error code says what went wrong, unlike a size or an address.
_ERROR_CODE = re.compile(
    r"(?:\b(?:err(?:or|no)?|code|status|signal|result|ret(?:urn(?:ed)?)?|rc|xid)|[a-z]_error"
    r"|(?:err(?:or)?|ret|exit|return)_?code|cudaError_t|CUresult)\b"
    r"(?: is| was)?[ :=#(\[]{0,3}(-?(?:0x[0-9a-f]+|\d+))\b",
    re.IGNORECASE,
)
# Headlines that do not say why a check failed. Only their places tell two of them apart.
_FAILED_CHECK = re.compile(rf"{_RANKS}(?:assert\b|AssertionError|Failed\b|[\w.]+:?$)")


@dataclass(frozen=True, slots=True)
class Culprit:
    """A test that failed, or a file with a fault outside any test."""

    file: FileResult
    blamed: CaseResult | Fault

    @property
    def word(self) -> str:
        return word_of(self.blamed)

    @property
    def nodeid(self) -> str:
        return self.blamed.nodeid if isinstance(self.blamed, CaseResult) else ""

    @property
    def name(self) -> str:
        lane = f" [{self.file.lane}]" if self.file.lane else ""
        return (self.nodeid or self.file.path) + lane

    @property
    def argument(self) -> str:
        """The culprit as a command-line argument, relative to the root."""
        name = self.nodeid.partition("::")[2]
        return f"{self.file.path}::{name}" if name else self.file.path

    @property
    def as_change(self) -> Change:
        return Change(lane=self.file.lane, path=self.file.path, nodeid=self.nodeid)


@dataclass(eq=False)
class Cause:
    """Failures that seem to have one cause. `word` is their status; `first` names the first."""

    word: str
    headline: str
    first: str
    count: int = 0
    culprits: list[Culprit] = field(default_factory=list)


class Causes:
    """Groups failures by cause, as they come."""

    def __init__(self) -> None:
        self._by_signature: dict[object, Cause] = {}
        self.all: list[Cause] = []

    def add(self, name: str, blamed: CaseResult | Fault) -> Cause:
        signatures = _signatures(name, blamed)
        cause = next(filter(None, map(self._by_signature.get, signatures)), None)
        if cause is None:
            cause = Cause(word_of(blamed), headline_of(blamed), name)
            self.all.append(cause)
        for signature in signatures:
            self._by_signature.setdefault(signature, cause)
        cause.count += 1
        return cause


def culprits_of(run: RunResult) -> Iterator[Culprit]:
    for file in run.files:
        yield from (Culprit(file, test) for test in file.tests if test.outcome.is_failure)
        if file.fault and file.fault.status is not Status.NOT_RUN:
            yield Culprit(file, file.fault)


def causes_of(run: RunResult) -> list[Cause]:
    """Returns the causes: those with a new failure first, then the worst, then the commonest."""
    causes = Causes()
    for culprit in culprits_of(run):
        causes.add(culprit.name, culprit.blamed).culprits.append(culprit)
    new = set(run.comparison.new if run.comparison else ())

    def rank(cause: Cause) -> tuple[bool, int, int]:
        is_old = new.isdisjoint(culprit.as_change for culprit in cause.culprits)
        return is_old, Status(cause.word).rank, -cause.count

    return sorted(causes.all, key=rank)


def word_of(blamed: CaseResult | Fault) -> str:
    word = blamed.status.value if isinstance(blamed, Fault) else blamed.outcome.value
    return INTERRUPTED if word == Status.NOT_RUN.value else word


def headline_of(blamed: CaseResult | Fault) -> str:
    message = _TYPE_ALONE.sub(r"\1 ", blamed.message.lstrip()[:300])
    return message.partition("\n")[0].rstrip()


def _signatures(name: str, blamed: CaseResult | Fault) -> list[object]:
    """Returns a failure's signatures. Two failures with one in common have the same cause."""
    word, headline, bare_name = word_of(blamed), headline_of(blamed), name.partition("[")[0]
    if blamed.function:
        # Tests of different files may have one name, and each file has its own top level.
        is_own = blamed.function in (*bare_name.split("::"), "<module>")
        return [(word, blamed.function, bare_name if is_own else "")]
    codes = tuple(_ERROR_CODE.findall(headline))
    frames = _frames(blamed.detail)
    signatures: list[object] = []
    if word in ("crashed", "timeout", INTERRUPTED) or not headline or _FAILED_CHECK.match(headline):
        # Under --tb=no there are no frames, so only the cases of one test are grouped.
        signatures.append((word, headline, frames[-1] if frames else bare_name))
    else:
        signatures.append((word, _NUMBER.sub("N", headline), codes))
    if frames and word in ("failed", "error"):
        kind = re.split(r"[: ]", headline.replace("assert", "AssertionError", 1))[0]
        signatures.append((word, kind, frames, codes))
    return signatures


def _frames(detail: str) -> tuple[str, ...]:
    """Returns the places of a traceback's frames, from the outermost to the innermost."""
    # A dump of all threads has the one that crashed under this heading.
    dump = detail[max(detail.find("Current thread"), 0) :]
    if "most recent call first" in dump:
        return tuple(_PYTHONS_FRAME.findall(dump)[:1])
    frames = _PYTESTS_FRAME.findall(detail) or _PYTHONS_FRAME.findall(detail)
    return tuple(frame for frame in frames if not _FRAMEWORK_PATH.search(frame))

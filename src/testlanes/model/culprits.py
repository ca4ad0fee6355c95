"""What is to blame in a run, and which failures have one cause."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from testlanes.model.results import CaseResult, Change, Fault, FileResult, RunResult, Status

# What is said of a test or a process that was running when the run was stopped.
INTERRUPTED = "interrupted"
# A frame as pytest prints it, from the outermost on; and as Python does.
_PYTESTS_FRAME = re.compile(r"^(?!E  )(\S.{0,500}?:\d+):(?: |$)", re.MULTILINE)
_PYTHONS_FRAME = re.compile(r'^ +File (".*", line \d+)', re.MULTILINE)
# --tb=native shows these too.
_FRAMEWORK_PATH = re.compile(r"[/\\](?:unittest|_pytest|pluggy)[/\\]")
_RANKS = r"(?:ranks? [\d, ]+: )?"
# An exception whose text starts with a line break, as numpy's do.
_TYPE_ALONE = re.compile(rf"^({_RANKS}[\w.]+:) *\n\s*")
_NUMBER = re.compile(r"0x[0-9a-fA-F]+|\b\d+")
# Unlike a size or an address, such a number says what went wrong.
_ERROR_CODE = re.compile(
    r"(?:\b(?:err(?:or|no)?|code|status|signal|result|ret(?:urn(?:ed)?)?|rc|xid)|[a-z]_error"
    r"|(?:err(?:or)?|ret|exit|return)_?code|cudaError_t|CUresult)\b"
    r"(?: is| was)?[ :=#(\[]{0,3}(-?(?:0x[0-9a-f]+|\d+))\b",
    re.IGNORECASE,
)
# These say that a check failed, and not why, so only their place tells two of them apart.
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
        """As a command line names it, from the root."""
        name = self.nodeid.partition("::")[2]
        return f"{self.file.path}::{name}" if name else self.file.path

    @property
    def as_change(self) -> Change:
        return Change(lane=self.file.lane, path=self.file.path, nodeid=self.nodeid)


@dataclass(eq=False)
class Cause:
    """`first` names the failure that showed it first."""

    word: str
    headline: str
    first: str
    count: int = 0
    culprits: list[Culprit] = field(default_factory=list)


class Causes:
    """Sorts failures as they come."""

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
    """Those with a new failure come first, then the worst kind, and then the most failures."""
    causes = Causes()
    for culprit in culprits_of(run):
        causes.add(culprit.name, culprit.blamed).culprits.append(culprit)
    new = set(run.comparison.new if run.comparison else ())

    def place(cause: Cause) -> tuple[bool, int, int]:
        is_known = new.isdisjoint(culprit.as_change for culprit in cause.culprits)
        return is_known, Status(cause.word).rank, -cause.count

    return sorted(causes.all, key=place)


def word_of(blamed: CaseResult | Fault) -> str:
    word = blamed.status.value if isinstance(blamed, Fault) else blamed.outcome.value
    return INTERRUPTED if word == Status.NOT_RUN.value else word


def headline_of(blamed: CaseResult | Fault) -> str:
    message = _TYPE_ALONE.sub(r"\1 ", blamed.message.lstrip()[:300])
    return message.partition("\n")[0].rstrip()


def _signatures(name: str, blamed: CaseResult | Fault) -> list[object]:
    """Two failures that share any of these have one cause."""
    word, headline = word_of(blamed), headline_of(blamed)
    if blamed.function:
        # Tests of different files may have one name, and each has its own top level.
        is_own = blamed.function in (*name.partition("[")[0].split("::"), "<module>")
        return [(word, blamed.function, name.partition("[")[0] if is_own else "")]
    codes = tuple(_ERROR_CODE.findall(headline))
    frames = _frames(blamed.detail)
    # With --tb=no there are none, and only a test's own parameters are known to be alike.
    innermost = frames[-1] if frames else name.partition("[")[0]
    is_vague = (
        word in ("crashed", "timeout", INTERRUPTED) or not headline or _FAILED_CHECK.match(headline)
    )
    signatures: list[object] = [
        (word, headline, innermost) if is_vague else (word, _NUMBER.sub("N", headline), codes)
    ]
    if frames and word in ("failed", "error"):
        kind = re.split(r"[: ]", headline.replace("assert", "AssertionError", 1))[0]
        signatures.append((word, kind, frames, codes))
    return signatures


def _frames(detail: str) -> tuple[str, ...]:
    """From the outermost to the innermost."""
    # A dump of all threads has the one that crashed under this heading.
    dump = detail[max(detail.find("Current thread"), 0) :]
    if "most recent call first" in dump:
        return tuple(_PYTHONS_FRAME.findall(dump)[:1])
    frames = _PYTESTS_FRAME.findall(detail) or _PYTHONS_FRAME.findall(detail)
    return tuple(frame for frame in frames if not _FRAMEWORK_PATH.search(frame))

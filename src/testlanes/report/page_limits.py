"""Cuts logs and texts, so that the HTML page of any run stays small enough to open."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from testlanes.report.text import one_line, printable

# All in characters. A text is a message, a stack or captured output. A label is a name or a path.
LOG_BUDGET = 8_000_000
LONGEST_LOG = 200_000
LOWEST_LOG_LIMIT = 2_000
TEXT_BUDGET = 12_000_000
LONGEST_TEXT = 50_000
LOWEST_TEXT_LIMIT = 200
LONGEST_LABEL = 2_000


def clipped_logs(paths: Sequence[str], read_log: Callable[[str], str]) -> dict[str, str]:
    """Reads the logs, each cut to an equal part of the budget. If too many, reads the first."""
    paths = paths[: LOG_BUDGET // LOWEST_LOG_LIMIT]
    share = min(LONGEST_LOG, LOG_BUDGET // max(1, len(paths)))
    return {path: clipped(read_log(path), share) for path in paths}


def text_limit(lengths: Sequence[int]) -> int:
    """Returns the highest limit at which all texts fit the budget, so only the longest are cut."""
    limits = range(LOWEST_TEXT_LIMIT, LONGEST_TEXT + 1)
    fitting = bisect_right(limits, TEXT_BUDGET, key=lambda at: sum(min(n, at) for n in lengths))
    return limits[max(0, fitting - 1)]


def label(text: str) -> str:
    line = one_line(text[: LONGEST_LABEL + 1])
    return line if len(text) <= LONGEST_LABEL else line + "…"


def clipped(text: str, limit: int = LONGEST_TEXT) -> str:
    """Makes a text printable, and cuts its middle to fit. More of the end stays, for the error."""
    if len(text) <= limit and len(whole := printable(text)) <= limit:
        return whole
    gap = f"\n[… cut from the middle of {len(text):,} characters …]\n"
    head = (limit - len(gap)) // 3
    tail = limit - len(gap) - head
    # Cut twice, since spelling out control characters makes a text longer.
    return printable(text[:head])[:head] + gap + printable(text[-tail:])[-tail:]

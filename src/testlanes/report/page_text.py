"""Holds the texts and logs of the HTML page to its budgets."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from testlanes.report.text import one_line, printable

# In characters. A log or a text that is over its share keeps its head and its tail.
LOG_BUDGET = 8_000_000
LONGEST_LOG = 200_000
SMALLEST_LOG_SHARE = 2_000
TEXT_BUDGET = 12_000_000
LONGEST_TEXT = 50_000
SMALLEST_TEXT_SHARE = 200
LONGEST_LABEL = 2_000


def shares_of_logs(paths: Sequence[str], read_log: Callable[[str], str]) -> dict[str, str]:
    """Equal shares of the budget. If there are too many logs, the first get them."""
    paths = paths[: LOG_BUDGET // SMALLEST_LOG_SHARE]
    share = min(LONGEST_LOG, LOG_BUDGET // max(1, len(paths)))
    return {path: clipped(read_log(path), share) for path in paths}


def text_limit(lengths: Sequence[int]) -> int:
    """The highest limit at which all texts fit the budget, so that only the longest are cut."""
    limits = range(SMALLEST_TEXT_SHARE, LONGEST_TEXT + 1)
    fitting = bisect_right(limits, TEXT_BUDGET, key=lambda at: sum(min(n, at) for n in lengths))
    return limits[max(0, fitting - 1)]


def label(text: str) -> str:
    line = one_line(text[: LONGEST_LABEL + 1])
    return line if len(text) <= LONGEST_LABEL else line + "…"


def clipped(text: str, limit: int) -> str:
    """Printable text of at most `limit` characters. The tail gets more: it holds the error."""
    if len(text) <= limit and len(whole := printable(text)) <= limit:
        return whole
    gap = f"\n[… cut from the middle of {len(text):,} characters …]\n"
    head = (limit - len(gap)) // 3
    tail = limit - len(gap) - head
    # Cut twice, since spelling out control characters makes a text longer.
    return printable(text[:head])[:head] + gap + printable(text[-tail:])[-tail:]

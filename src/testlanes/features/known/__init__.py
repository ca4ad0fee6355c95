"""`[[known]]`: tests that are known to fail, and what keeps that list honest."""

# Noted of a test: the entries that apply to it, and each failure that one of them has excused.
LISTED, EXCUSED = "known", "excused"
# Observed of a process: the patterns that have matched a test, and each `when` that does not hold.
MATCHED = "known matched"


def known_failure(reason: str, what_happened: str = "") -> str:
    """As every report words it."""
    first_line = what_happened.strip().partition("\n")[0]
    return f"known failure: {reason}{first_line and f' ({first_line})'}"

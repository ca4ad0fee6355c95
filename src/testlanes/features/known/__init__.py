"""`[[known]]`: tests that are known to fail, and the checks that keep that list current."""

# Journal topics of a test: the entries that apply to it, and each failure that one has excused.
LISTED, EXCUSED = "known", "excused"
# Journal topic of a process: the patterns that have matched a test, and each `when` that is false.
MATCHED = "known matched"


def known_failure(reason: str, what_happened: str = "") -> str:
    first_line = what_happened.strip().partition("\n")[0]
    return f"known failure: {reason} ({first_line})" if first_line else f"known failure: {reason}"

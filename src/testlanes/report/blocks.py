"""The lines that tell of one file, and the block that tells of one failure."""

import contextlib
from collections import Counter

from rich.text import Text

from testlanes.model.results import CaseResult, Fault, FileResult, Outcome
from testlanes.model.wording import counted, duration_text
from testlanes.report.console import STYLES
from testlanes.report.text import one_line, printable
from testlanes.system.shells import SHELLS, ShellName

_LINES_SHOWN = 200


def counts_text(counts: Counter[Outcome], known: Counter[Outcome]) -> Text:
    """Those that are `known` count apart from the suite's own skips and xfails."""
    own = counts - known
    parts = [Text(f"{own[it]:,} {it.value}", STYLES[it.value]) for it in Outcome if own[it]]
    words = {Outcome.XFAILED: "known failure", Outcome.SKIPPED: "known skip"}
    parts += [Text(counted(known[it], words[it]), STYLES[it.value]) for it in words if known[it]]
    return Text(", ").join(parts)


def file_name(file: FileResult) -> str:
    return one_line(f"{file.path} [{file.lane}]" if file.lane else file.path)


def file_line(file: FileResult, done: int, total: int) -> Text:
    status = file.status.value
    line = Text.assemble(
        (f"{status:<7}", STYLES[status]),
        f" {duration_text(file.duration):>7} ",
        (f"[{done:>{len(str(total))}}/{total}] ", "dim"),
        file_name(file),
    )
    remarks = (
        [f"{file.deselected + file.masked:,} deselected"] if file.deselected + file.masked else []
    )
    remarks += [one_line(file.message)] if file.message and not file.tests else []
    workers = dict.fromkeys(it.worker for it in file.attempts if it.worker)
    remarks += [f"on {one_line(', '.join(workers))}"] if workers else []
    parts = [
        *filter(None, [counts_text(file.counts, file.known_counts)]),
        *(Text(it, "dim") for it in remarks),
    ]
    return line + Text("  ") + Text(", ").join(parts) if parts else line


def command_for_test(test: CaseResult, command: str, shell: ShellName) -> str:
    """`command` is that of its process."""
    # A victim needs the tests before it.
    name = "" if test.passes_alone else test.nodeid.partition("::")[2]
    # In saved results it may be any text.
    with contextlib.suppress(ValueError):
        return SHELLS[shell].narrowed(command, name) if name else command
    return command


def failure_title(word: str, name: str) -> Text:
    return Text.assemble((f"--- {word} ", STYLES[word]), (one_line(name), "bold"))


def failure_block(blamed: CaseResult | Fault, command: str, log: str) -> Text:
    """The lines below the title."""
    body = [blamed.message, blamed.detail] if isinstance(blamed, Fault) else _body_of_test(blamed)
    block = Text()
    for line in (line for part in body if part for line in _shortened(printable(part).rstrip())):
        block.append(f"\n    {line}".rstrip(" "), "red" if line.startswith("E  ") else "")
    if log:
        block.append(f"\n    log: {one_line(log)}", "dim")
    if command:
        block.append("\n    to debug, with --pdb or under gdb: ", "dim")
        block.append(one_line(command))
    return block


def _body_of_test(test: CaseResult) -> list[str]:
    retries = [f"earlier try: {it.outcome.value}: {it.message}" for it in test.earlier]
    # pytest's own traceback already ends in its message.
    is_from_pytest = test.outcome in (Outcome.FAILED, Outcome.ERROR) and test.phase and test.detail
    is_message_in_detail = is_from_pytest and not (test.function or test.passes_alone)
    return ["" if is_message_in_detail else test.message, test.detail, test.output, *retries]


def _shortened(text: str) -> list[str]:
    lines, half = text.split("\n"), _LINES_SHOWN // 2
    if len(lines) <= _LINES_SHOWN:
        return lines
    return [*lines[:half], f"[{len(lines) - 2 * half:,} lines cut: see the log]", *lines[-half:]]

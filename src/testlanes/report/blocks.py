"""Text that several reports use: counts, the line for a file, and the block for a failure."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping

from rich.text import Text

from testlanes.model.results import CaseResult, Fault, FileResult, Outcome
from testlanes.model.wording import counted, duration_text
from testlanes.report.console import STYLES
from testlanes.report.text import one_line, printable
from testlanes.system.shells import SHELLS, ShellName

_LINES_SHOWN = 200


def comma_separated(parts: Iterable[Text], remarks: Iterable[str] = ()) -> Text:
    """Joins the parts that are not empty, and after them the remarks, which are dimmed."""
    return Text(", ").join([*filter(None, parts), *(Text(remark, "dim") for remark in remarks)])


def counts_text(counts: Counter[Outcome], known: Counter[Outcome]) -> Text:
    """Returns "3 passed, 1 known failure". Tests in `known` do not count as skipped or xfailed."""
    own = counts - known
    parts = [Text(f"{own[it]:,} {it.value}", STYLES[it.value]) for it in Outcome if own[it]]
    words = {Outcome.XFAILED: "known failure", Outcome.SKIPPED: "known skip"}
    parts += [Text(counted(known[it], words[it]), STYLES[it.value]) for it in words if known[it]]
    return comma_separated(parts)


def with_lane(name: str, lane: str | None) -> str:
    return f"{name} [{lane}]" if lane else name


def on_devices(failures: Mapping[str, int]) -> str:
    """Returns ", on device 0 (2x), 1 (1x)", to end a sentence about a test's failures."""
    devices = ", ".join(f"{name} ({count:,}x)" for name, count in failures.items())
    return f", on device {devices}" if devices else ""


def file_name(file: FileResult) -> str:
    return one_line(with_lane(file.path, file.lane))


def file_line(file: FileResult, done: int, total: int) -> Text:
    status = file.status.value
    line = Text.assemble(
        (f"{status:<7}", STYLES[status]),
        f" {duration_text(file.duration):>7} ",
        (f"[{done:>{len(str(total))}}/{total}] ", "dim"),
        file_name(file),
    )
    remarks = []
    if deselected := file.deselected + file.masked:
        remarks.append(f"{deselected:,} deselected")
    if file.message and not file.tests:
        remarks.append(one_line(file.message))
    if workers := dict.fromkeys(it.worker for it in file.attempts if it.worker):
        remarks.append(f"on {one_line(', '.join(workers))}")
    details = comma_separated([counts_text(file.counts, file.known_counts)], remarks)
    return line + Text("  ") + details if details else line


def command_for_test(test: CaseResult, command: str, shell: ShellName) -> str:
    """Narrows the pytest command of a test's process to that test."""
    name = test.nodeid.partition("::")[2]
    # A test that passes alone fails only after the tests before it, so it keeps the whole command.
    if name and not test.passes_alone:
        # A command from saved results may be any text, which the shell's rules cannot parse.
        with contextlib.suppress(ValueError):
            return SHELLS[shell].narrowed(command, name)
    return command


def failure_block(blamed: CaseResult | Fault, command: str, log: str) -> Text:
    """Returns the lines below a failure's title: its texts, its log, and how to debug it."""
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

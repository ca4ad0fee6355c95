"""Finds the markers that one file applies, by searching its text before parsing it."""

import functools
import keyword
import re
from collections.abc import Collection

from testlanes.selection.imports import is_installed
from testlanes.selection.marks import COMPUTED, MarkReader, Marks
from testlanes.selection.source import code_only, parse_file

# A larger file is assumed to apply any marker that it names. A syntax tree is 200 times the size.
LARGEST_PARSED = 500_000
# In code, only a keyword can follow a name and a space. "mark the node" is prose.
_NOT_PROSE = rf"(?! (?!(?:{'|'.join(keyword.kwlist)})\b)[a-zA-Z])"
# A `mark` that is not the start of a plain `mark.NAME`.
_BARE_MARK = re.compile(rf"mark(?<!\wmark)(?!\w|\.[a-zA-Z]){_NOT_PROSE}")
EVALUATES = re.compile(r"\b(?:exec|eval)\(")
_MARK_CLASS = re.compile(r"Mark(?:Decorator|Generator)?\(|MARK_GEN")
_TAKES_A_NAME_AS_TEXT = re.compile(r"getattr|add_marker|Mark|exec|eval|addinivalue_line|attrgetter")
_NEEDS_THE_TREE = re.compile(r"pytestmark|addinivalue_line")
_MENTIONS_MARKS = re.compile(rf"mark(?<!\wmark)(?:ers)?\b{_NOT_PROSE}|add_marker")


def marks_in(path: str, text: str, names: Collection[str], is_test_file: bool) -> Marks:
    """Returns the markers that one file applies. It is parsed only if its text leaves doubt."""
    named = [name for name in names if name in text and _word(name).search(text)]
    if named and is_installed(path) and not is_test_file and not _MENTIONS_MARKS.search(text):
        named = []
    # A search of the text may miss a name, if the file is in another encoding.
    may_hide = "\0" in text or not all(map(str.isascii, names))
    if not (named or may_hide or _may_compute(text)):
        return Marks()
    # Parsing is most of the scan's time, and a word like "slow" is in many comments.
    code = code_only(text)
    spelled = _names_in_code(named, text, code)
    may_compute = _may_compute(code)
    if not (spelled or may_compute or may_hide):
        return Marks()
    is_plain = not (may_compute or may_hide or _NEEDS_THE_TREE.search(code))
    decorators = (rf"@pytest\.mark\.{re.escape(name)}\b" for name in spelled)
    if is_plain and all(re.search(decorator, code) for decorator in decorators):
        return Marks({name: _first_line(f"@pytest.mark.{name}", text) for name in spelled})
    if len(text) > LARGEST_PARSED or (tree := parse_file(path)) is None:
        if may_hide or (may_compute and (is_test_file or len(text) > LARGEST_PARSED)):
            spelled.append(COMPUTED)
        return Marks(dict.fromkeys(spelled, 1))
    marks = MarkReader(tree).marks()
    evaluated = [name for name in spelled if EVALUATES.search(text) and f"mark.{name}" in text]
    applied = dict.fromkeys(evaluated, 1) | marks.applied
    if not is_installed(path):
        applied = marks.suspected | applied
    wanted = {name: line for name, line in applied.items() if name in (*names, COMPUTED)}
    return Marks(wanted, {}, marks.on_every_test, marks.registered)


def _names_in_code(named: list[str], text: str, code: str) -> list[str]:
    """Returns those of `named` that the file may apply or register, and not just mention."""
    takes_texts = _TAKES_A_NAME_AS_TEXT.search(code)
    return [
        name
        for name in named
        # Any attribute of that name counts, since `pytest.mark` may have an alias.
        if (name in code and _attribute(name).search(code))
        or (takes_texts and _in_text(name).search(text))
    ]


def _may_compute(text: str) -> bool:
    if "add_marker" in text:
        return True
    has_pytest = "pytest" in text or "getattr" in text
    return has_pytest and bool(_BARE_MARK.search(text) or _MARK_CLASS.search(text))


def _first_line(fragment: str, text: str) -> int:
    return text.count("\n", 0, text.find(fragment)) + 1


@functools.cache
def _attribute(name: str) -> re.Pattern[str]:
    return re.compile(rf"\.[\s\\]*{re.escape(name)}(?!\w)")


@functools.cache
def _in_text(name: str) -> re.Pattern[str]:
    return re.compile(rf"[.'\"\n][ \t\f]*{re.escape(name)}(?!\w)")


@functools.cache
def _word(name: str) -> re.Pattern[str]:
    return re.compile(rf"{re.escape(name)}(?<!\w{re.escape(name)})(?!\w)")

"""Imports are read as Python's own parser reads them, and our source keeps its own rules."""

import ast
import random
import re
import sysconfig
from pathlib import Path

import pytest

from harness import REPOSITORY
from testlanes.selection.source import import_statements, imported_names, parse_file, read_source


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('# import a\n"import b"\n"""\nimport c\n"""\nreimport = 1', []),
        ("x = '#'; import a as b, c.d", ["a", "c.d"]),
        ("if x: from .a import(b, # c)\n d)", [".a", ".a.b", ".a.d"]),
        ("from .. \\\n import *", ["..", "..*"]),
        ("s = '\\\\'\nimport a\nt = \"'''\"\nimport b", ["a", "b"]),
    ],
)
def test_imported_names(text, names):
    assert list(imported_names(text)) == names


def test_functions_can_be_skipped():
    text = (
        "import a\ndef f():\n  import b\ntry:\n  import c\nfinally:\n  pass\nclass C:\n  import d"
    )
    assert list(imported_names(text, skip_functions=True)) == ["a", "c"]


def test_it_agrees_with_parsing_whole_modules_of_the_standard_library():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for path in map(str, random.Random(0).sample(paths, 60)):
        nodes = ast.walk(parse_file(path))
        expected = [ast.dump(it) for it in nodes if isinstance(it, ast.Import | ast.ImportFrom)]
        assert sorted(map(ast.dump, import_statements(read_source(path)))) == sorted(expected), path


def test_pytests_private_names_stay_in_one_module():
    # import-linter sees the imports; these are reached through pytest's public objects.
    private = re.compile(
        r"(config|pluginmanager|session|item|report)\._[a-z]|known_args_namespace"
        r"|reprcrash|reprtraceback|callspec|isinitpath|gethookproxy|get_hookimpls|__name__ == "
    )
    sources = (REPOSITORY / "src/testlanes/child").rglob("*.py")
    assert [it.name for it in sources if private.search(it.read_text())] == ["internals.py"]

"""Saved results come from other machines, and through other hands."""

import json

from harness import REPOSITORY
from testlanes.commands.report import report
from testlanes.model.errors import UsageError
from testlanes.model.invocation import Invocation

SAMPLE = REPOSITORY / "tests/data/results-format-1.json"
ODD = {
    float: [float("nan"), float("inf"), -1.0, 0.0, 1e308, 10**400],
    int: [-7, 0, 7, 10**12, 10**400],
    str: ["", " ", "it's", "\ud800\0"],
    list: [[]],
}


def places(value):
    """Each container with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_one_odd_value_gives_a_report_or_a_clear_refusal_and_never_green(tmp_path):
    document = json.loads(SAMPLE.read_text()) | {"shard": {"index": 1, "total": 1, "files": 1}}
    flags = {"html": str(tmp_path / "page.html"), "junit-xml": str(tmp_path / "junit.xml")}
    changes = [(it, key, odd) for it, key in places(document) for odd in ODD.get(type(it[key]), ())]
    refused = 0
    for holder, key, odd in changes:
        original, holder[key] = holder[key], odd
        (tmp_path / "odd.json").write_text(json.dumps(document))
        holder[key] = original
        try:
            assert (
                report(Invocation(flags=flags), [str(tmp_path / "odd.json")], False, "", False) != 0
            )
        except UsageError as error:
            assert "odd.json" in error.message and error.hint
            refused += 1
    assert 0 < refused < len(changes)

"""Patterns, config errors and histories, without processes."""

import random
import re
from pathlib import Path

import pytest

from testlanes.config.known import known_entry
from testlanes.config.tables import Config
from testlanes.features.known.history import history_of
from testlanes.model.results import Attempt, CaseResult, FileResult, Outcome, RunResult, Status
from testlanes.node_patterns import NodePatterns, escaped


def test_the_index_finds_what_trying_each_pattern_finds():
    rng = random.Random(0)

    def text(*more):
        return "".join(
            rng.choices(["a", "b", "_", "::", "[", "]", ".", "?", *more], k=rng.randint(1, 5))
        )

    patterns = {text("*", "*") for _ in range(300)}
    expressions = {it: re.compile(".*".join(map(re.escape, it.split("*")))) for it in patterns}
    index = NodePatterns(patterns)
    for nodeid in (text() for _ in range(500)):
        assert sorted(index.matching(nodeid)) == sorted(
            it for it in patterns if expressions[it].fullmatch(nodeid)
        )
    for nodeid in (text("*", "\\") for _ in range(500)):
        index = NodePatterns([escaped(nodeid)])
        assert index.matching(nodeid) and not index.matching(nodeid + "a")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"reason": " "}, "has no reason"),
        ({"tests": []}, "names no test"),
        *(
            ({"tests": [it]}, "could match every test")
            for it in ("*", "*::*", "tests/*", "*.py::test_*")
        ),
        ({"tests": ["test_a.py"]}, "write 'test_a.py::\\*'"),
        ({"match": "("}, "not a regular expression"),
        ({"match": "x", "expect": "skip"}, "no failure to match"),
        ({"when": "arm"}, "not a PEP 508 marker"),
        ({"until": "soon"}, "like 2027-03-01"),
        ({"expect": "xfail"}, "flaky"),
        ({"reasons": ""}, "Did you mean 'reason'"),
    ],
)
def test_a_wrong_entry_says_what_to_do(fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        known_entry({"tests": ["tests/gpu/*"], "reason": "r"} | fields)


def runs_of(letters):
    outcomes = {".": Outcome.PASSED, "F": Outcome.FAILED, "~": Outcome.FLAKY, "s": Outcome.SKIPPED}
    attempt = Attempt(started=0, duration=1, exit_code=0, signal=None, devices=("3",), log="")
    for day, letter in enumerate(letters, 1):
        test = CaseResult(nodeid="a.py::test_it", outcome=outcomes[letter], attempt=0)
        file = FileResult(
            path="a.py",
            lane=None,
            status=Status.PASSED,
            duration=day,
            attempts=(attempt,),
            tests=(test,),
        )
        yield RunResult(
            format=1, exit_code=0, shard=None, files=(file,), started_at=f"2027-01-0{day}"
        )


@pytest.mark.parametrize(
    ("letters", "trend", "day"),
    [
        ("..FF", "broken", 3),
        ("F.FFF", "broken", 3),
        (".FsF", "broken", 2),
        (".F.F", "flaky", 2),
        (".F.", "flaky", 2),
        (".~", "flaky", 2),
        (".FF.", "fixed", 2),
    ],
)
def test_history_tells_flaky_from_broken_in_any_order_and_counts_a_run_once(letters, trend, day):
    runs = list(runs_of(letters))
    (test,) = history_of([*reversed(runs), *runs], Config()).tests
    assert (test.trend, test.since) == (trend, f"2027-01-0{day}")
    assert (test.runs, test.failures) == (
        len(letters.replace("s", "")),
        len(re.findall("[F~]", letters)),
    )
    assert test.devices == ({"3": letters.count("F")} if "F" in letters else {})


@pytest.mark.parametrize(("letters", "passes"), [("...", [3]), (".F.", []), ("ss", [])])
def test_history_names_an_entry_only_if_it_has_passed_every_time(letters, passes):
    config = Config(
        path=Path("run-tests.toml"), known=(known_entry({"tests": ["a.py::*"], "reason": "r"}),)
    )
    assert [it.passes for it in history_of(runs_of(letters), config).known_passing] == passes

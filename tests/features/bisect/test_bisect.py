"""`run-tests bisect`."""

import json
import math
import random

import pytest

from harness import FAILING, PASSING
from testlanes.features.bisect.search import search

VICTIM = "import os\ndef test_victim(): assert 'DIRTY' not in os.environ\n"
DIRTIES = "import os\ndef test_dirties(): os.environ['DIRTY'] = '1'\n"


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_it_finds_the_culprits_in_few_runs(count):
    for seed in range(50):
        rng, runs = random.Random(seed), []
        causes = list(range(rng.randint(3, 5000)))
        culprits = sorted(rng.sample(causes, count))

        def outcome_after(company, culprits=culprits, runs=runs):
            runs.append(company)
            return "failed" if culprits and set(culprits) <= set(company) else "passed"

        found = search(outcome_after, [list, causes.copy])
        assert found.verdict == ["same", "one", "two", "many"][count]
        assert list(found.culprits) == (culprits if count < 3 else [])
        assert len(runs) <= 16 + (1 if count < 2 else 3) * math.ceil(math.log2(len(causes)))


def test_chance_is_seldom_taken_for_a_culprit():
    rng = random.Random(0)
    found = [search(lambda _: rng.choice("pf"), [lambda: list(range(100))]) for _ in range(1000)]
    assert sum(bool(it.culprits) for it in found) <= 5


def bisect(suite, node_id, *options):
    return json.loads(suite.run("bisect", node_id, "--format=json", *options).out)


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("files", "culprits", "change"),
    [
        (
            {"test_z.py": DIRTIES + PASSING + VICTIM},
            ["test_z.py::test_dirties"],
            ("passed", "failed"),
        ),
        (
            {
                "test_a.py": "import os\nos.abort()",
                "test_b.py": "import os\ndef test(): os.abort()\n" + DIRTIES,
                "test_z.py": VICTIM,
            },
            ["test_b.py::test_dirties"],
            ("passed", "failed"),
        ),
        (
            {
                "test_zz.py": "import os\nos.environ['DIRTY'] = ''\n" + FAILING,
                "test_z.py": VICTIM.replace("not in", "in"),
            },
            ["test_zz.py"],
            ("failed", "passed"),
        ),
        (
            {
                "test_a.py": DIRTIES,
                "test_z.py": "import os\ndef test_victim(): 'DIRTY' in os.environ and os.abort()",
            },
            ["test_a.py::test_dirties"],
            ("passed", "crashed"),
        ),
        (
            {
                "test_a.py": "import os\nos.environ['X'] = ''",
                "test_b.py": DIRTIES,
                "test_z.py": VICTIM.replace("environ\n", "environ or 'X' not in os.environ"),
            },
            ["test_a.py", "test_b.py::test_dirties"],
            ("passed", "failed"),
        ),
    ],
    ids=["in its file", "past crashes", "an import that it needs", "a crash", "two"],
)
def test_it_names_the_culprit_and_a_command_that_shows_it(suite, files, culprits, change):
    found = bisect(suite.write(files | {"test_m.py": PASSING}), "test_z.py::test_victim")
    assert (found["culprits"], found["alone"], found["in_company"]) == (culprits, *change)
    assert found["culprit"] == (None if culprits[1:] else culprits[0])
    assert (suite.shell(found["command"]).code == 0) == (change[1] == "passed")


@pytest.mark.e2e
def test_a_hang_is_an_outcome(suite):
    hangs = "import os, time\ndef test_victim(): time.sleep(1000 * ('DIRTY' in os.environ))"
    run = suite.write({"test_a.py": DIRTIES + hangs}).run(
        "bisect", "test_a.py::test_victim", "--timeout=1"
    )
    assert run.code == 0 and "but timeout after test_a.py::test_dirties" in run.out


@pytest.mark.e2e
def test_it_says_if_there_is_no_culprit(suite):
    flaky = "import events\ndef test_flaky(): assert events.first_time('x')\n"
    suite.write({"test_a.py": PASSING, "test_b.py": flaky + FAILING})
    assert bisect(suite, "test_b.py::test_flaky")["verdict"] == "flaky"
    run = suite.run("bisect", "test_b.py::test_bad")
    assert run.code == 1 and "the same everywhere: failed" in run.out
    unknown = suite.run("bisect", "test_b.py::test_bda")
    assert unknown.code == 2 and "test_b.py::test_bad" in unknown.err

"""`--split`: idle slots, and shards, share the tests of a long file."""

import json
from collections import defaultdict

import pytest

from harness import PASSING

pytestmark = pytest.mark.e2e

# The first test lasts until another process has started on the file.
HEAD = """
import os, time, pytest, events
@pytest.fixture(autouse=True)
def tell(request): events.note("ran", f"{os.getpid()} {request.node.name}")
def test_first():
    while len({line.split()[0] for line in open(events.HERE / "ran")}) < 2:
        time.sleep(0.01)
"""
MANY = "@pytest.mark.parametrize('n', range(12))\ndef test_n(n): pass\n"


def by_process(suite):
    ran = defaultdict(list)
    for pid, name in map(str.split, suite.lines("ran")):
        ran[pid].append(name)
    return list(ran.values())


@pytest.mark.parametrize("isolate", ["file", "slot"])
def test_an_idle_slot_takes_the_tail_on_a_first_run(suite, start, isolate):
    suite.write({"test_a.py": HEAD + MANY, "test_b.py": PASSING})
    run = suite.run("--split", "-j2", start, f"--isolate={isolate}")
    names = ["test_first", *(f"test_n[{n}]" for n in range(12))]
    assert sorted(name for ran in by_process(suite) for name in ran) == sorted(names)
    assert run.code == 0 and list(run.outcomes)[:13] == names and len(run.results["files"]) == 2
    assert "split" in {attempt["reason"] for attempt in run.files["test_a.py"]["attempts"]}


def test_tests_that_each_have_a_process_are_shared_out_too(suite):
    meets = "@pytest.mark.parametrize('me', 'ab')\ndef test_meet(me):\n  events.signal(me), events.wait_for('a'), events.wait_for('b')"
    suite.write({"test_a.py": f"import pytest, events\n{PASSING}{meets}"})
    assert suite.run("--split", "-j2", "--isolate=test").code == 0


def test_a_class_and_an_xdist_group_stay_in_one_process_and_in_order(suite):
    methods = "".join(f"  def test_c{n}(self): pass\n" for n in range(9))
    grouped = "@pytest.mark.xdist_group('g')\ndef test_g{}(): pass\n"
    source = HEAD + grouped.format(0) + MANY + grouped.format(1) + f"class TestIt:\n{methods}"
    assert suite.write({"test_a.py": source}).run("--split", "-j4").code == 0
    first, second = by_process(suite)
    assert first[1] == "test_g0" and first[-1] == "test_g1"
    assert second == [f"test_c{n}" for n in range(9)]


def test_a_crash_in_a_share_is_resumed_and_each_share_has_its_own_device(suite):
    last = "def test_crash(): os.abort()\ndef test_last(): pass"
    run = suite.write({"test_a.py": HEAD + MANY + last}).run("--split", "--devices=0,1")
    assert len(suite.lines("ran")) == len(run.outcomes) == 15
    assert (run.outcomes["test_crash"], run.outcomes["test_last"]) == ("crashed", "passed")
    assert {tuple(it["devices"]) for it in run.files["test_a.py"]["attempts"]} == {("0",), ("1",)}


def test_a_file_is_not_split_where_that_costs_more_than_it_saves(suite):
    source = """
        import time, pytest
        @pytest.fixture(scope="module", autouse=True)
        def simulator(): time.sleep(4)
        @pytest.mark.parametrize("n", range(10))
        def test_n(n): time.sleep(0.1)
    """
    run = suite.write({"test_a.py": source}).run("--split", "-j2")
    assert run.code == 0 and len(run.files["test_a.py"]["attempts"]) == 1


def test_shards_divide_a_file_that_is_longer_than_a_shard(suite):
    methods = "".join(f"  def test_c{n}(self): pass\n" for n in range(3))
    suite.write(
        {"test_a.py": f"import pytest\n{MANY}class TestIt:\n{methods}", "test_b.py": PASSING}
    )
    durations = suite.run().results
    durations["files"][0]["duration"] = 100
    suite.write({"durations.json": json.dumps(durations)})
    options = ["--split", "--durations-from=durations.json"]
    shards = [suite.run(*options, f"--shard={n}/3", f"--json={n}.json").outcomes for n in "123"]
    assert all(shards) and sum(map(len, shards)) == 16
    assert sorted(sum("TestIt" in name for name in shard) for shard in shards) == [0, 0, 3]
    assert suite.run("report", "1.json", "2.json", "3.json", "--json=all.json").code == 0
    merged = json.loads(suite.read("all.json"))["files"]
    assert [(file["path"], len(file["tests"])) for file in merged] == [
        ("test_a.py", 15),
        ("test_b.py", 1),
    ]
    assert suite.run("report", "1.json", "2.json").code == 1


def test_a_process_for_one_test_makes_no_items_of_the_other_functions(suite):
    conftest = "import events\ndef pytest_collection_finish(): events.note('ends', 1)\n"
    conftest += "def pytest_itemcollected(item): events.note('made', item.name)"
    source = "def test_a(): pass\ndef test_b(): pass\nclass TestIt:\n  def test_c(self): pass\n  def test_d(self): pass"
    assert (
        suite.write({"conftest.py": conftest, "test_a.py": source}).run("--isolate=test").code == 0
    )
    assert "".join(name[-1] for name in suite.lines("made")) == "abcd" + "bcd"


def test_a_hook_that_needs_all_items_gets_them(suite):
    conftest = """
        def pytest_collection_modifyitems(items):
            if len(items) < 3:
                items.clear()
    """
    source = "def test_a(): pass\ndef test_b(): pass\ndef test_c(): pass"
    run = suite.write({"conftest.py": conftest, "test_a.py": source}).run("--isolate=test")
    assert run.outcomes == dict.fromkeys(["test_a", "test_b", "test_c"], "passed")


def test_collecting_a_large_function_again_and_again_gets_an_early_warning(suite):
    source = "import pytest\n@pytest.mark.parametrize('n', range(500))\ndef test_n(n): assert n < 1"
    run = suite.write({"test_a.py": source}).run("--isolate=test", "-x")
    assert "must collect 500 tests again" in run.out


def test_the_claims_of_one_file_do_not_cut_the_next(suite):
    suite.write({f"test_{name}.py": f"import pytest\n{MANY}" for name in "abcdef"})
    run = suite.run("--split", "--isolate=slot", "-j2")
    reasons = {attempt["reason"] for file in run.files.values() for attempt in file["attempts"]}
    assert run.code == 0 and "resume" not in reasons

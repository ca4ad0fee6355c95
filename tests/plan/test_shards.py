"""Shards, and the merge that proves them complete."""

import json
import random
import shutil

import pytest

from harness import FAILING, PASSING, Suite
from testlanes.selection.shards import estimates, split


def test_a_split_is_complete_balanced_and_blind_to_order():
    rng = random.Random(0)
    for _ in range(100):
        durations = {("", str(n)): rng.lognormvariate(0, 1.5) for n in range(rng.randint(60, 120))}
        total = rng.randint(1, 8)
        shards = split(durations, total)
        assert shards == split(dict(rng.sample(sorted(durations.items()), len(durations))), total)
        assert shards.keys() == durations.keys() and set(shards.values()) == {*range(1, total + 1)}
        slowest = max(
            sum(durations[it] for it in shards if shards[it] == n) for n in shards.values()
        )
        assert slowest <= 1.1 * max(sum(durations.values()) / total, *durations.values())


def test_a_file_without_a_duration_gets_an_estimate():
    known = {("", "a"): 1, ("", "b"): 3, ("", "c"): 50, ("", "gone"): 900}
    files = [("", "a"), ("", "b"), ("lane", "c"), ("", "new")]
    assert list(estimates(files, known).values()) == [1, 3, 50, 3]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Three shards' results, each from its own copy of the suite."""
    results = tmp_path_factory.mktemp("results")
    for index in (1, 2, 3):
        suite = Suite(tmp_path_factory.mktemp("copy"))
        suite.write({f"test_{n}.py": f"def test_{n}(): pass" for n in range(7)})
        # A machine's own history must not move a file.
        suite.write(
            {
                ".run-tests/history.json": json.dumps(
                    {"files": {f"test_{index}.py": {"": {"duration": 99}}}}
                )
            }
        )
        assert suite.run("--shard", f"{index}/3", "--json", results / f"{index}.json").code == 0
        suite.close()
    return results


@pytest.fixture
def merging(suite, shards):
    shutil.copytree(shards, suite.root, dirs_exist_ok=True)
    return suite


@pytest.mark.e2e
class TestMerge:
    def test_all_shards_give_every_test_once(self, merging):
        run = merging.run(
            "report",
            "1.json",
            "2.json",
            "3.json",
            "--junit-xml",
            "junit.xml",
            "--json",
            "all.json",
            "--html",
            "a/b.html",
        )
        assert run.code == 0 and "tests: 7 passed" in run.out
        assert sorted(merging.junit()) == [f"test_{n}" for n in range(7)]
        assert "test_6" in merging.read("a/b.html")
        assert merging.run("report", "all.json").code == 0

    @pytest.mark.parametrize(
        ("given", "said"),
        [
            ("12", "shard 3/3 is missing"),
            ("2", "shard 1/3, 3/3 is missing"),
            ("1223", "shard 2/3 is doubled"),
        ],
    )
    def test_a_missing_or_doubled_shard(self, merging, given, said):
        run = merging.run(
            "report",
            *(f"{it}.json" for it in given),
            "--json",
            "all.json",
            "--junit-xml",
            "junit.xml",
        )
        assert run.code == 1 and said in run.out
        assert merging.junit()["problem 1"] == ["error"]
        assert merging.run("report", "all.json").code == 1

    def test_partial_accepts_a_missing_shard_but_cannot_launder_it(self, merging):
        assert (
            merging.run("report", "--partial", "1.json", "2.json", "--json", "part.json").code == 0
        )
        assert merging.run("report", "part.json").code == 1

    def test_a_shard_from_another_checkout(self, merging):
        merging.write({f"test_{n}.py": f"def test_other_{n}(): pass" for n in range(7)})
        merging.run("--shard", "3/3", "--json", "3.json")
        run = merging.run("report", "1.json", "2.json", "3.json")
        assert run.code == 1 and "3.json is from another plan" in run.out

    def test_an_unfinished_shard(self, suite):
        suite.write({"test_a.py": FAILING, "test_b.py": PASSING}).run(
            "--shard=1/1", "-x", "--json=1.json"
        )
        run = suite.run("report", "1.json")
        assert run.code == 1 and "shard 1/1 (1.json) is unfinished" in run.out

    @pytest.mark.parametrize(
        ("damage", "said"),
        [
            (lambda text: text[: len(text) // 2], "cut short"),
            (lambda text: "", "cut short"),
            (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade run-tests"),
            (lambda text: "[]", "not a run's results"),
        ],
    )
    def test_results_that_cannot_be_used_are_refused(self, merging, damage, said):
        run = merging.write({"1.json": damage(merging.read("1.json"))}).run("report", "1.json")
        assert run.code == 2 and said in run.err and "1.json" in run.err

    def test_a_partition_that_lacks_a_lane(self, suite):
        suite.configure(
            '[lanes.a]\nmarker = "slow"\n[lanes.b]\nmarker = "not slow"\nexpect-tests = 3\n[partitions]\np = ["a", "b"]'
        )
        suite.write(
            {
                "test_a.py": "import pytest\n@pytest.mark.slow\ndef test_s(): pass\n" + PASSING,
                "test_b.py": PASSING,
            }
        )
        suite.run("--lane=a", "--json=a.json")
        assert "partition p lacks lane b" in suite.run("report", "a.json").out
        for index in "12":
            assert suite.run("--lane=b", f"--shard={index}/2", f"--json=b{index}.json").code == 0
        run = suite.run("report", "a.json", "b1.json", "b2.json")
        assert run.code == 1 and "lacks" not in run.out and "took 2 tests" in run.out

    def test_a_narrowed_lane_is_a_gap_and_a_filled_gap_is_forgotten(self, suite):
        suite.configure(
            '[lanes.a]\npaths = ["a"]\n[lanes.b]\npaths = ["b"]\n[partitions]\np = ["a", "b"]'
        )
        suite.write({"a/test_a.py": PASSING, "b/test_b.py": PASSING})
        suite.run("--lane=a", "--json=a.json"), suite.run("--lane=b", "--json=b.json")
        assert suite.run("report", "a.json", "--json=a.json").code == 1
        assert suite.run("report", "a.json", "b.json").code == 0
        suite.run("--lane=b", "-k", "ok", "--json=b.json")
        run = suite.run("report", "a.json", "b.json")
        assert run.code == 1 and "only a part of lane b" in run.out

    def test_saved_durations_balance_the_split(self, merging):
        merging.run("report", "1.json", "2.json", "3.json", "--json", "all.json")
        results = json.loads(merging.read("all.json"))
        for file in results["files"]:
            file["duration"] = 60 if file["path"] == "test_4.py" else 10
        merging.write(
            {"all.json": json.dumps(results)} | {f"test_{n}.py": PASSING for n in range(7)}
        )
        assert merging.run("list", "--shard=1/2", "--durations-from=all.json").listed == [
            "test_4.py"
        ]

    def test_a_shard_may_be_empty_only_if_the_whole_is_not(self, suite):
        suite.write({"test_a.py": PASSING, "test_b.py": "def test_other(): pass"})
        assert suite.run("--shard=3/3").code == 0
        assert suite.run("--shard=2/2", "-k", "ok").code == 0
        assert suite.run("--shard=2/2", "-k", "typo").code == 5


HOOKS = """
    import os
    QUICK = os.environ.get("QUICK")
    def pytest_addoption(parser): parser.addoption("--runslow", action="store_true")
    def pytest_collection_modifyitems(items): items[:] = items[: 1 if QUICK else None]
    def pytest_configure(): os.environ.get("NODE")
"""
# What the merge names, and the second shard's arguments, variables and files.
OTHER_SELECTIONS = [
    ("--deselect", ["--", "--deselect", "test_b.py::test_more"], {}, {}),
    ("--deselect", [], {"PYTEST_ADDOPTS": "--deselect=test_b.py::test_more"}, {}),
    ("-k", [], {"PYTEST_ADDOPTS": "-k ok"}, {}),
    ("--override-ini", ["--", "-o", "python_functions=test_ok"], {}, {}),
    ("--runslow", ["--", "--runslow"], {}, {}),
    ("--device-mask", ["--device-mask=100"], {}, {}),
    ("$QUICK", [], {"QUICK": "1"}, {}),
    ("conftest.py", [], {}, {"conftest.py": HOOKS + "    QUICK = 1"}),
    ("pytest.ini", [], {}, {"pytest.ini": "[pytest]\npython_functions = test_ok"}),
]


@pytest.mark.e2e
class TestProof:
    @pytest.fixture
    def first(self, suite):
        source = PASSING + "def test_more(): pass"
        suite.write(
            {"conftest.py": HOOKS.rstrip() + "\n", "test_a.py": source, "test_b.py": source}
        )
        assert suite.run("--shard=1/2", "--json=1.json").code == 0
        return suite

    @pytest.mark.parametrize(("name", "arguments", "env", "files"), OTHER_SELECTIONS)
    def test_whatever_selects_tests_is_in_it(self, first, name, arguments, env, files):
        assert first.write(files).run("--shard=2/2", "--json=2.json", *arguments, env=env).code == 0
        run = first.run("report", "1.json", "2.json")
        assert run.code == 1 and f"they differ in {name}." in run.out

    def test_what_only_reports_may_differ(self, first):
        reports = ["--junitxml=2.xml", "-v", "--tb=short", "--basetemp=base", "--log-level=INFO"]
        reports += ["-o", "junit_suite_name=2", "--timeout=99", "-x", "-s"]
        first.run("--shard=2/2", "--json=2.json", "-j2", "--", *reports, env={"NODE": "2"})
        assert first.run("report", "1.json", "2.json").code == 0

    @pytest.mark.parametrize(
        ("one", "other", "env", "code"),
        [
            ([], [], {"PYTEST_ADDOPTS": "--deselect b/test_b.py::test_more"}, 1),
            (["-k", "ok"], ["-k", "more"], {}, 1),
            (["-k", "ok"], ["-k", "ok"], {}, 0),
        ],
    )
    def test_a_partitions_lanes_must_be_narrowed_alike(self, suite, one, other, env, code):
        suite.configure(
            '[lanes.a]\npaths = ["a"]\n[lanes.b]\npaths = ["b"]\n[partitions]\np = ["a", "b"]'
        )
        suite.write({"a/test_a.py": PASSING, "b/test_b.py": PASSING + "def test_more(): pass"})
        suite.run("--lane=a", "--json=a.json", *one)
        suite.run("--lane=b", "--json=b.json", *other, env=env)
        assert suite.run("report", "a.json", "b.json").code == code

    @pytest.mark.parametrize(("required", "code"), [(84, 0), (86, 1)])
    def test_fail_under_is_judged_once_on_all_shards(self, suite, tmp_path, required, code):
        library = "def a(x):\n  if x:\n    return 1\n  return 2\ndef b():\n  return 3\n"
        library += "def c(x):\n  if x:\n    return 4\n"
        calls = {"a": "lib.a(0)", "b": "lib.a(1), lib.c(0)", "c": "lib.b()"}
        suite.write({f"test_{n}.py": f"import lib\ndef test(): {it}" for n, it in calls.items()})
        suite.configure(pytest=f"addopts = --cov=lib --cov-branch --cov-fail-under={required}")
        plain = suite.use_installed_plugins().write({"lib.py": library}).pytest()
        assert plain.code == code and "84.62%" in plain.out
        results = [tmp_path / f"{index}.json" for index in (1, 2, 3)]
        for index, path in enumerate(results, 1):
            assert suite.run(f"--shard={index}/3", "--json", path).code == 0
        run = suite.run("report", *results, "--json=all.json", cwd="..")
        assert run.code == code and "84.62% over all shards" in run.out
        assert suite.run("report", "all.json", cwd="..").code == code
        assert suite.run("report", "--partial", results[0]).code == 0

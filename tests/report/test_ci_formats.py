"""JUnit, annotations and saved results, by the rules of those who read them."""

import json
import shutil
import xml.etree.ElementTree as ET

import jsonschema
import pytest

from harness import FAILING, PASSING, REPOSITORY

pytestmark = pytest.mark.e2e

SCHEMA = json.loads((REPOSITORY / "docs/results.schema.json").read_text())
RELEASED = [
    *REPOSITORY.glob("tests/data/*.json"),
    *REPOSITORY.glob("tests/data/released/[!h]*.json"),
]


def test_junit_tells_lanes_apart_and_renames_nothing_else(suite):
    suite.configure(
        "[lanes.a]\n[lanes.b]\nk = 'ok'\n[skip]\n'test_old.py' = 'Needs the old driver'"
    )
    suite.write(
        {"test_a.py": PASSING + FAILING, "test_b.py": "import absent", "test_old.py": PASSING}
    )
    suite.run("--lane=a,b", "--junit-xml=junit.xml")
    cases = list(ET.parse(suite.root / "junit.xml").iter("testcase"))
    names = ["test_bad", "test_b@a", "test_b@b", "test_ok@a", "test_ok@b", "test_old"]
    assert sorted(case.get("name") for case in cases) == sorted(names)
    assert cases[-1].find("skipped").get("message") == "skip list: Needs the old driver"


def test_junit_has_each_cause_and_each_try_where_gitlab_and_jenkins_look(suite):
    source = """
        import ctypes, os, signal, pytest, events
        @pytest.mark.timeout(0.2)
        def test_hangs():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            ctypes.CDLL(None).sleep(99)
        def test_crashes(): os.abort()
        def test_flaky(): events.first_time("flaky") and os.abort()
    """
    suite.write({"test_a.py": source}).run("--retries=1", "--grace=0.2", "--junit-xml=junit.xml")
    tags = suite.junit()
    assert tags["test_crashes"] == ["error", "rerunFailure"] and tags["test_flaky"] == [
        "flakyFailure"
    ]
    tree = ET.parse(suite.root / "junit.xml")
    assert "timed out after 0.2s" in tree.findtext(".//failure") and "SIGABRT" in tree.findtext(
        ".//error"
    )
    assert tree.find(".//flakyFailure").get("type") == "crashed"


def test_an_annotation_has_its_path_from_the_top_of_the_checkout(suite):
    suite.write(
        {"checkout/.git/HEAD": "", "checkout/lib/pytest.ini": "", "checkout/lib/test_a.py": FAILING}
    )
    env = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(suite.root)}
    here = suite.run("--json=../../r.json", cwd="checkout/lib", env=env)
    shutil.rmtree(suite.root / "checkout")
    elsewhere = suite.run("report", "r.json", env=env | {"GITHUB_WORKSPACE": "/elsewhere"})
    assert all("::error file=lib/test_a.py,line=1," in run.out for run in (here, elsewhere))


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_released_results_fit_the_schema(path):
    jsonschema.validate(json.loads(path.read_text()), SCHEMA)


def test_results_with_every_part_filled_in_fit_the_schema(suite):
    source = "import os, subprocess, warnings\ndef test_crash(): os.abort()\ndef test_leak(): warnings.warn('old'); subprocess.Popen(['sleep', '99'])"
    suite.configure("[lanes.a]\nexpect-tests = 2\n[skip]\n'test_b.py' = 'no'")
    suite.write({"test_a.py": source, "test_b.py": PASSING, "test_c.py": "import absent"})
    suite.run(
        "--lane=a", "--retries=1", "--devices=0", "--shard=1/2", "--repeat=2", "--json=1.json"
    )
    suite.run("report", "1.json", "--partial", "--baseline", RELEASED[0], "--json=2.json")
    for name in ("1.json", "2.json"):
        results = json.loads(suite.read(name))
        jsonschema.validate(results, SCHEMA)
    results["files"][0]["attempts"][0]["exit_code"] = "1"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(results, SCHEMA)


def test_a_doubled_file_entry_is_refused(suite):
    results = suite.write({"test_a.py": PASSING}).run().results
    suite.write({"r.json": json.dumps(results | {"files": results["files"] * 2})})
    run = suite.run("report", "r.json")
    assert run.code == 2 and "test_a.py is doubled" in run.err


def test_a_project_with_this_one_as_a_submodule_collects_none_of_ours(suite):
    ours = suite.root / "tools/run-tests"
    for name in ("tests", "example"):
        shutil.copytree(REPOSITORY / name, ours / name)
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(REPOSITORY / name, ours)
    suite.write(
        {
            "test_a.py": "import sys\ndef test(): assert not any('run-tests' in it[-9:] for it in sys.path)"
        }
    )
    assert "1 passed in" in suite.pytest().out
    assert suite.run().statuses == {"test_a.py": "passed"}


def test_junit_says_what_a_partial_merge_lacks(suite):
    suite.write({"test_a.py": PASSING, "test_b.py": PASSING}).run("--shard=1/2", "--json=1.json")
    assert suite.run("report", "1.json", "--partial", "--junit-xml=junit.xml").code == 0
    (skipped,) = ET.parse(suite.root / "junit.xml").iter("skipped")
    assert "2/2" in skipped.get("message")

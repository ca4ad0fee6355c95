"""Lanes, `check` and `lanes`, through the real command."""

import json
import subprocess

import pytest

from harness import PASSING, needs

pytestmark = pytest.mark.e2e

CONFIG = """
paths = ["examples", "tests/st"]
default-lanes = ["a2a3"]
[lanes.sweep]
marker = "not sdma and not sdma_fault"
[lanes.sdma]
marker = "sdma and not sdma_fault"
[lanes.fault]
marker = "sdma_fault"
expect-tests = 1
[partitions]
a2a3 = ["sweep", "sdma", "fault"]
"""
OVERLAP = CONFIG.replace('"not sdma and not sdma_fault"', '"not sdma"')
HOLE = CONFIG.replace("expect-tests = 1", 'paths = ["tests/st"]')


def marked(name, *markers):
    return (
        "import pytest\n"
        + "".join(f"@pytest.mark.{it}\n" for it in markers)
        + f"def test_{name}(): pass\n"
    )


@pytest.fixture
def lanes(suite):
    suite.write(
        {
            "pytest.ini": "[pytest]\nmarkers =\n  sdma\n  sdma_fault\n  slow",
            "run-tests.toml": CONFIG,
        }
    )
    return suite.write(
        {
            "examples/test_a.py": PASSING + marked("slow", "slow") + marked("copy", "sdma"),
            "tests/st/test_b.py": marked("fault", "sdma", "sdma_fault"),
        }
    )


def findings(run):
    report = json.loads(run.out)
    return report["findings"] + [
        it for partition in report["partitions"] for it in partition["findings"]
    ]


def taken(run):
    files = run.results["files"]
    return sorted(
        (it["lane"], test["nodeid"].split("::")[1]) for it in files for test in it["tests"]
    )


def test_a_bare_run_takes_every_test_once_and_shows_each_lane(lanes):
    run = lanes.run()
    assert run.code == 0
    assert taken(run) == [
        ("fault", "test_fault"),
        ("sdma", "test_copy"),
        ("sweep", "test_ok"),
        ("sweep", "test_slow"),
    ]
    assert "lane sweep: 2 tests in 2 files, 2 passed" in run.out


def test_a_lanes_missing_path_is_traced_to_the_config(suite):
    run = suite.configure('[lanes.a]\npaths = ["nope"]').run("--lane", "a")
    assert run.code == 2 and "run-tests.toml names it. Correct it there." in run.err


def test_a_marker_and_a_path_narrow_a_lane(lanes):
    assert taken(lanes.run("-m", "slow or sdma", env={"RUN_TESTS_LANE": "sweep"})) == [
        ("sweep", "test_slow")
    ]
    lanes.write({"run-tests.toml": CONFIG + '[lanes.st]\npaths = ["tests/st"]'})
    assert lanes.run("list", "--lane", "st", "tests", "examples").listed == ["tests/st/test_b.py"]
    assert lanes.run("--lane", "st", "examples").code == 5


def test_an_empty_lane_is_exit_5_and_a_missed_expectation_exit_1(lanes):
    run = lanes.write({"examples/test_a.py": PASSING}).run()
    assert run.code == 5 and "lane sdma selected no test" in run.out
    run = lanes.write({"examples/test_c.py": marked("new", "sdma_fault")}).run("--lane", "fault")
    assert run.code == 1 and "took 2 tests, but its expect-tests is 1" in run.out
    assert lanes.run("--lane", "fault", "-k", "test_").code == 0


def test_an_unknown_lane(lanes):
    run = lanes.run("--lane", "swep")
    assert run.code == 2 and "Did you mean 'sweep'?" in run.err


def test_check_proves_a_partition_without_an_importable_conftest(lanes):
    run = lanes.write({"conftest.py": "import native_build"}).run("check", "--format", "json")
    (partition,) = json.loads(run.out)["partitions"]
    assert run.code == 0 and partition["holds"]
    assert [row["lanes"] for row in partition["rows"]] == [
        ["sweep"],
        ["sdma"],
        ["fault"],
        ["fault"],
    ]


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (
            OVERLAP,
            "marked sdma_fault without sdma under examples, tests/st would run twice, in sweep and fault",
        ),
        (
            HOLE,
            "marked sdma_fault under examples would run nowhere: it is outside the paths of fault",
        ),
    ],
)
def test_check_finds_what_no_test_shows_yet_and_no_lane_runs(lanes, config, said):
    lanes.write({"run-tests.toml": config, "conftest.py": "import native_build"})
    run = lanes.run("check")
    assert run.code == 1 and said in run.out and "no such test exists yet" in run.out
    lanes.write({"examples/test_c.py": marked("new", "sdma_fault")})
    assert "  examples/test_c.py::test_new" in lanes.run("check").listed
    run = lanes.run("--lane", "sdma")
    assert run.code == 1 and said in run.err and not lanes.has(".run-tests")


@pytest.mark.parametrize(
    "change",
    [
        'k = "x"',
        'pytest-args = ["--deselect=x"]',
        'device-mask = "001"',
        'env = { PYTEST_ADDOPTS = "-k x" }',
    ],
)
def test_check_does_not_pass_on_a_guess(lanes, change):
    run = lanes.write({"run-tests.toml": CONFIG.replace("expect-tests = 1", change)}).run("check")
    assert run.code == 1 and "cannot be proved" in run.out
    assert lanes.run("check", "--collect").code == 1


def test_the_proof_takes_the_marker_in_addopts_into_account(suite):
    config = '[lanes.a]\npaths = ["a"]\n[lanes.b]\npaths = ["b"]\n[partitions]\np = ["a", "b"]'
    suite.write({"a/test_a.py": PASSING, "b/test_b.py": PASSING})
    assert suite.configure(config).run("check").code == 0
    run = suite.configure(config, "addopts = -m 'not slow'").run("check")
    assert run.code == 1 and "marked slow under a would run nowhere" in run.out


def test_check_audits_the_config(lanes):
    extras = """
[skip]
"tests/st/test_b.py" = "broken"
"tests/st/test_gone.py" = "old"
[[override]]
files = ["examples/", "**/test_camera*.py"]
timeout = 9
[lanes.arm]
marker = "arm"
"""
    lanes.write({"run-tests.toml": CONFIG + extras, "scripts/test_c.py": PASSING})
    run = lanes.run("check", "--format", "json")
    found = [(it["kind"], it["message"] + str(it["examples"])) for it in findings(run)]
    expected = [
        ("marked-but-skipped", "tests/st/test_b.py"),
        ("idle-pattern", "test_gone.py"),
        ("idle-pattern", "test_camera"),
        ("unregistered-marker", "'arm'"),
        ("outside-partitions", "scripts/test_c.py"),
    ]
    assert run.code == 1
    for (kind, text), (expected_kind, name) in zip(found, expected, strict=True):
        assert kind == expected_kind and name in text


def test_check_collect(lanes):
    assert "collected 4 tests" in lanes.run("check", "--collect").out
    hidden = "import sys\n@vars(sys.modules['py' + 'test'])['ma' + 'rk'].__getattr__('sd' + 'ma')\n"
    lanes.write({"run-tests.toml": OVERLAP, "examples/test_c.py": marked("new", "sdma_fault")})
    lanes.write(
        {"examples/test_d.py": hidden + PASSING, "examples/test_e.py": "import os; os.abort()"}
    )
    run = lanes.run("check", "--collect", "-j2", "--format", "json")
    found = {it["kind"]: it for it in json.loads(run.out)["findings"]}
    assert run.code == 1
    assert found["overlap"]["examples"] == ["examples/test_c.py::test_new"]
    assert "test_d.py" in found["prescan-miss"]["message"]
    assert "test_e.py" in found["uncollectable"]["message"]


def test_exclusive_files_and_groups(suite):
    source = """
        import glob, os, subprocess, events
        def test_it():
            subprocess.Popen(["sh", "-c", "echo $$ > $0.pid; exec sleep 1000", __name__])
            events.wait_for(f"{__name__}.pid")
            pids = {name: open(name).read().strip() for name in glob.glob("*.pid")}
            alive = [name for name, pid in pids.items() if pid and os.path.exists(f"/proc/{pid}")]
            others = set(alive) - {f"{__name__}.pid"}
            if "alone" in __name__: assert not others
            if "group" in __name__: assert not any("group" in it for it in others)
            assert not any("alone" in it for it in others)
    """
    suite.configure("""
        [groups]
        renderer = 1
        [[override]]
        files = ["*alone*"]
        exclusive = true
        [[override]]
        files = ["*group*"]
        group = "renderer"
    """)
    names = ["a", "b_alone", "c_group", "d_group", "e", "f_alone", "g_group"]
    assert suite.write({f"test_{name}.py": source for name in names}).run("-j4").code == 0


@needs("git")
def test_lanes_as_a_matrix_and_changed_since(suite):
    def git(*arguments):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
        subprocess.run(["git", *identity, *arguments], cwd=suite.root, check=True)

    def matrix(*options):
        run = suite.run("lanes", "--format", "json", *options)
        return [it["lane"] for it in json.loads(run.out)["include"]], run.err

    config = '[lanes.arm]\nwatch = ["src/**"]\n[lanes.doc]\nwatch = ["*.md"]\n[lanes.always]\n'
    suite.configure(config).write({"src/a.c": "", "README.md": ""})
    git("init", "-q"), git("add", "."), git("commit", "-qm", "one")
    assert matrix()[0] == ["arm", "doc", "always"] and "always" in suite.run("lanes").out
    assert matrix("--changed-since", "HEAD")[0] == ["always"]
    git("mv", "src/a.c", "a.c"), git("commit", "-qm", "two")
    kept, notes = matrix("--changed-since", "HEAD~")
    assert kept == ["arm", "always"] and "src/** matches src/a.c" in notes
    kept, notes = matrix("--changed-since", "origin/absent")
    assert len(kept) == 3 and "git cannot tell" in notes
    suite.configure(config + "jobs = 2")
    assert len(matrix("--changed-since", "HEAD")[0]) == 3

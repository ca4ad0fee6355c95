"""docs/examples/isaaclab runs what Isaac Lab's own runner would, for each of its CI jobs.

The stand-in suite has that repository's shape, and a simulator that boots slowly, sometimes hangs
as it starts, and may not exit. `by_the_old_rules` says which tests the old runner would run.
"""

import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

from harness import REPOSITORY

pytestmark = [
    pytest.mark.e2e,
    pytest.mark.skipif(sys.version_info < (3, 11), reason="as Isaac Lab, the script needs 3.11"),
]

EXAMPLE = REPOSITORY / "docs/examples/isaaclab"
SIMULATOR = """
    import os, threading, time, events

    def launch(name, exits=True):
        events.note("boots", name)
        time.sleep(0.05)
        if os.environ.get("HANGS") == name and events.first_time("has hung"):
            threading.Event().wait()
        if not exits:
            threading.Thread(target=threading.Event().wait).start()

    locked = []
    def lock_device(device):
        import pytest
        locked.append(device)
        if locked[0] != device:
            pytest.skip("the process-global device lock is held")
"""
SPLIT_TESTS = [
    "test_plain",
    "test_on[cuda:0]",
    "test_on[cpu]",
    "test_also[cuda:0]",
    "test_also[cpu]",
]
SPLIT = """
pytestmark = [pytest.mark.device_split, pytest.mark.arm_ci]
def test_plain(): pass
@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_on(device): simulator.lock_device(device)
@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_also(device): simulator.lock_device(device)
"""
BACKENDS = ["test_it[legacy]", "test_it[ovstage]"]
# The tests of each file, by its folder below `source` and its name. `test_it` is the default.
FILES = {
    "isaaclab/test/test_articulation.py": ["test_it", "test_short"],
    "isaaclab/test/test_utils.py": None,
    "isaaclab/test/test_kit_startup_performance.py": None,
    "isaaclab/test/test_robot_load_performance.py": None,
    "isaaclab/test/test_standalone_scripts.py": ["test_runs[arms]", "test_runs[raycaster_sensor]"],
    "isaaclab/test/test_pink_ik.py": None,
    "isaaclab_tasks/test/test_utils.py": None,
    "isaaclab_tasks/test/test_environments_newton.py": ["test_it[Ant]", "test_it[Cloth]"],
    "isaaclab_tasks/test/test_environments_training.py": None,
    "isaaclab_tasks/test/test_record_video.py": None,
    "isaaclab_tasks/test/test_video_recording.py": None,
    "isaaclab_tasks/test/test_rendering_kit.py": ["test_it[cartpole]", "test_it[dexsuite]"],
    "isaaclab_tasks/test/test_rendering_kitless_newton_ovrtx.py": BACKENDS,
    "isaaclab_tasks/test/test_contrib_environments_kit.py": None,
    "isaaclab_tasks/test/test_contrib_environments_kitless.py": None,
    "isaaclab_tasks/test/test_contrib_environments_kit_cameras.py": None,
    "isaaclab_rl/test/test_leapp_export_flow.py": None,
    "isaaclab_isaacsim/test/test_app.py": ["test_short", "test_arm[ovstage]", "test_arm[legacy]"],
    "isaaclab_ov/test/test_rigid_object.py": SPLIT_TESTS,
    "isaaclab_visualizers/test/test_visualizer_integration_physx.py": None,
    "isaaclab_newton/test/test_newton_manager.py": None,
    "isaaclab_mimic/test/test_datagen.py": None,
    "isaaclab_mimic/test/test_curobo_planner_franka.py": None,
    "isaaclab_mimic/test/test_curobo_planner_cube_stack.py": None,
    "isaaclab_mimic/test/test_generate_dataset_skillgen.py": None,
    "isaaclab_mimic/test/test_generate_dataset_franka_state.py": None,
    "isaaclab_mimic/test/test_generate_dataset_gr1t2_nutpour.py": None,
    "../scripts/neural/test_policy.py": None,
}
NEVER_EXIT = ("test_articulation.py", "test_rigid_object.py", "test_pink_ik.py")
CUROBO = ("curobo_planner", "pink_ik", "skillgen", "contrib_environments")
QUARANTINED = ("franka_state", "nutpour")
SKIPPED = (*CUROBO, *QUARANTINED, "record_video", "environments_training")
NODE_ID = "source/isaaclab_tasks/test/test_rendering_kit.py::test_it[cartpole]"
SUBSET = {"NODE_IDS_FILE": ".github/subsets.toml", "NODE_IDS_KEY": "rendering"}
KITLESS = "test_rendering_kitless_newton_ovrtx.py"
# The variables of each job, less their TEST_.
JOBS = {
    "tasks": {
        "FILTER_PATTERN": "isaaclab_tasks",
        "EXCLUDE_PATTERN": "test_rendering_,test_video_recording.py",
        "SHARD_COUNT": "3",
        "JOBS": "4",
    },
    "core": {"EXCLUDE_PATTERN": "isaaclab_", "SHARD_COUNT": "3", "JOBS": "4"},
    "demos": {"INCLUDE_FILES": "test_standalone_scripts.py", "K_EXPR": "not raycaster_sensor"},
    "rl": {"FILTER_PATTERN": "isaaclab_rl", "JOBS": "4"},
    "isaacsim": {"FILTER_PATTERN": "isaaclab_isaacsim", "JOBS": "4"},
    "ov": {"FILTER_PATTERN": "isaaclab_ov", "JOBS": "4"},
    "visualizers": {"FILTER_PATTERN": "isaaclab_visualizers,test_visualizers_kit.py", "JOBS": "4"},
    "assets": {"FILTER_PATTERN": "isaaclab_assets,isaaclab_mimic", "JOBS": "4"},
    "newton": {"FILTER_PATTERN": "isaaclab_newton,scripts/neural", "JOBS": "4"},
    "curobo": {"INCLUDE_FILES": "test_curobo_planner_franka.py,test_pink_ik.py", "JOBS": "3"},
    "contrib": {
        "INCLUDE_FILES": "test_contrib_environments_kitless.py,test_contrib_environments_kit.py",
        "JOBS": "2",
    },
    "record video": {
        "FILTER_PATTERN": "isaaclab_tasks",
        "INCLUDE_FILES": "test_video_recording.py",
    },
    "rendering": {"FILTER_PATTERN": "isaaclab", "INCLUDE_FILES": "test_rendering_kit.py"},
    "rendering on push": {"FILTER_PATTERN": "isaaclab", "INCLUDE_FILES": KITLESS, **SUBSET},
    "kitless legacy": {"FILTER_PATTERN": "isaaclab", "INCLUDE_FILES": KITLESS, "K_EXPR": "legacy"},
    "kitless ovstage": {
        "FILTER_PATTERN": "isaaclab",
        "INCLUDE_FILES": KITLESS,
        "K_EXPR": "ovstage",
    },
    "warm warp cache": {
        "FILTER_PATTERN": "isaaclab_tasks,isaaclab_newton",
        "INCLUDE_FILES": "test_environments_newton.py,test_contrib_environments_kitless.py,test_newton_manager.py",
        "K_EXPR": "not Cloth",
    },
    "arm": {"CI_MARKER": "arm_ci", "K_EXPR": "not ovstage", "JOBS": "4"},
    "short": {"ISAACSIM_CI_SHORT": "true", "JOBS": "2"},
    "curobo only": {"CUROBO_ONLY": "true", "EXCLUDE_PATTERN": "contrib", "JOBS": "2"},
    "quarantined only": {"QUARANTINED_ONLY": "true", "CUROBO_ONLY": "true", "JOBS": "x"},
    "node ids": {
        "NODE_IDS": f"{NODE_ID}\n source/isaaclab_tasks/test/test_record_video.py::test_it\n",
        "SHARD_COUNT": "2",
    },
    "absolute paths": {"FILTER_PATTERN": "/isaaclab/scripts/"},
    "an include with a folder": {"INCLUDE_FILES": "any/test_utils.py", "SHARD_COUNT": "2"},
}


def source_of(path, tests):
    name = Path(path).name
    head = f"import pytest, simulator\nsimulator.launch({name!r}, exits={name not in NEVER_EXIT})\n"
    if tests is SPLIT_TESTS:
        return head + SPLIT
    markers = {"test_short": "isaacsim_ci", "test_arm": "arm_ci"}
    for function in dict.fromkeys(test.partition("[")[0] for test in tests):
        cases = [test[len(function) + 1 : -1] for test in tests if test.startswith(f"{function}[")]
        if function in markers:
            head += f"@pytest.mark.{markers[function]}\n"
        if cases:
            head += f"@pytest.mark.parametrize('case', {cases})\n"
        head += f"def {function}({'case' * bool(cases)}): pass\n"
    return head


@pytest.fixture
def lab(suite):
    """Its folder's name is in every absolute path, as in Isaac Lab's container."""
    suite.root = suite.root.rename(suite.root.with_name("isaaclab"))
    suite.env["SUITE_ROOT"] = suite.tag = str(suite.root)
    (suite.root / "pytest.ini").unlink()
    markers = "['isaacsim_ci', 'arm_ci', 'device_split']"
    suite.write(
        {f"source/{it}": source_of(it, tests or ["test_it"]) for it, tests in FILES.items()}
    )
    return suite.write(
        {
            "run-tests.toml": (EXAMPLE / "run-tests.toml").read_bytes(),
            "tools/run_tests.py": (EXAMPLE / "run_tests.py").read_bytes(),
            "pyproject.toml": f"[tool.pytest.ini_options]\nmarkers = {markers}",
            "simulator.py": SIMULATOR,
            ".github/subsets.toml": f"rendering = [{NODE_ID!r}]",
            "source/isaaclab/pyproject.toml": "[tool.pytest.ini_options]\naddopts = '--absent'",
            "source/isaaclab/test/install_ci/test_install.py": "1 / 0",
            "source/isaaclab/test/helper_test.py": "1 / 0",
        }
    )


def run_job(lab, job, *options, **more):
    env = {name if "CI_" in name else f"TEST_{name}": value for name, value in job.items()}
    env |= {"TEST_RESULT_FILE": "job.xml", **more}
    command = [sys.executable, "tools/run_tests.py", "--exit-timeout=1"]
    return lab.finish(lab.start(*options, command=command, env=env))


def by_the_old_rules(root, job):
    def listed(name, separator=","):
        return job.get(name, "").replace(separator, " ").split()

    node_ids = listed("NODE_IDS") + [NODE_ID] * ("NODE_IDS_KEY" in job)
    named = [Path(it.partition("::")[0]).name for it in listed("INCLUDE_FILES") + node_ids]
    only = QUARANTINED if "QUARANTINED_ONLY" in job else CUROBO if "CUROBO_ONLY" in job else ()
    keyword = job.get("K_EXPR", "")
    for relative, tests in FILES.items():
        path = (root / "source" / relative).resolve()
        if only:
            is_kept = any(word in path.name for word in only)
        else:
            is_kept = path.name in named or not any(word in path.name for word in SKIPPED)
        is_kept &= any(text in str(path) for text in listed("FILTER_PATTERN") or [""])
        is_kept &= not any(text in str(path) for text in listed("EXCLUDE_PATTERN"))
        is_kept &= not named or path.name in named
        for test in (tests or ["test_it"]) if is_kept else ():
            nodeid = f"{path.relative_to(root.resolve())}::{test}"
            is_wanted = (keyword.removeprefix("not ") in test) != keyword.startswith("not ")
            is_wanted &= "CI_MARKER" not in job or tests is SPLIT_TESTS or "test_arm" in test
            is_wanted &= "ISAACSIM_CI_SHORT" not in job or test == "test_short"
            if is_wanted and (not node_ids or nodeid in node_ids):
                yield nodeid


@pytest.mark.parametrize("job", JOBS.values(), ids=range(len(JOBS)))
def test_a_job_passes_the_tests_that_the_old_runner_would_run(lab, job):
    is_sharded = "SHARD_COUNT" in job and not job.keys() & {"INCLUDE_FILES", "NODE_IDS"}
    passed = []
    for index in range(int(job["SHARD_COUNT"]) if is_sharded else 1):
        run = run_job(lab, job, TEST_SHARD_INDEX=str(index))
        tests = [test for file in run.files.values() for test in file["tests"]]
        assert run.code == 0
        assert len(list(ET.parse(lab.root / "tests/job.xml").iter("testcase"))) >= len(tests)
        passed += [test["nodeid"] for test in tests if test["outcome"] == "passed"]
    assert passed
    assert sorted(passed) == sorted(by_the_old_rules(lab.root, job))


def test_a_hang_at_the_start_is_retried_and_each_device_has_one_process(lab):
    run = run_job(lab, JOBS["ov"], "--startup-timeout=8", HANGS="test_rigid_object.py")
    assert run.code == 0 and set(run.outcomes.values()) == {"passed"}
    assert lab.lines("boots") == ["test_rigid_object.py"] * 3
    assert "allowed at exit:\n  2x did not exit within the exit-timeout of 1s" in run.out


def test_a_failure_is_not_retried_and_fails_the_report(lab):
    source = "import simulator\nsimulator.launch('a', exits=False)\ndef test_it(): assert False"
    run = run_job(
        lab.write({"source/isaaclab_rl/test/test_leapp_export_flow.py": source}), JOBS["rl"]
    )
    assert (run.code, lab.lines("boots")) == (1, ["a"])
    assert lab.junit("tests/job.xml")["test_it"] == ["failure"]


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"NODE_IDS": NODE_ID, "EXCLUDE_PATTERN": "rendering"}, "the exclusion drops it"),
        ({"NODE_IDS_KEY": "rendering"}, "go together"),
        (SUBSET | {"NODE_IDS_KEY": "absent"}, "no list of node ids"),
        ({"INCLUDE_FILES": "test_absent.py"}, "not a test file of the suite"),
        ({"FILTER_PATTERN": "absent"}, "selected no test"),
        ({"EXCLUDE_PATTERN": "isaaclab"}, "selected no test"),
        ({"SHARD_INDEX": "3", "SHARD_COUNT": "3"}, "I <= N"),
    ],
)
def test_a_job_that_would_run_the_wrong_tests_is_refused(lab, job, message):
    run = run_job(lab, job)
    assert run.code and message in run.text and not lab.has("boots")


def test_an_empty_quarantine_runs_nothing(lab):
    config = lab.read("run-tests.toml").replace(
        '    "test_generate_dataset_franka_state.py",\n', ""
    )
    lab.write(
        {"run-tests.toml": config.replace('    "test_generate_dataset_gr1t2_nutpour.py",\n', "")}
    )
    assert run_job(lab, {"QUARANTINED_ONLY": "true"}).code == 0 and not lab.has("boots")

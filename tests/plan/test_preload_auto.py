"""`--preload auto`, and the template that lanes share."""

import pytest

from harness import PASSING

pytestmark = pytest.mark.e2e

COUNTS = "import events\nevents.note('imports', __name__)\n"


def test_it_preloads_what_every_file_imports_and_leaves_out_what_would_force_a_spawn(suite):
    suite.write(
        dict.fromkeys(["common.py", "some.py", "late.py", "pkg/__init__.py", "pkg/sub.py"], COUNTS)
    )
    suite.write({"seeds.py": COUNTS + "import random\nrandom.seed(0)"})
    suite.write({"testing_helpers.py": "from pkg.sub import events"})
    head = '"""Doc."""\nimport seeds, common\n{}\nimport os\nos.getcwd()\nimport late\n' + PASSING
    suite.write({"test_a.py": head.format("import some, pkg.sub")})
    run = suite.write({"test_b.py": head.format("import testing_helpers")}).run("--preload=auto")
    assert run.code == 0 and run.launchers == {"fork"}
    counts = {
        name: suite.lines("imports").count(name) for name in ("common", "pkg.sub", "some", "late")
    }
    assert counts == {"common": 1, "pkg.sub": 1, "some": 1, "late": 2}
    assert "--preload auto chose common (" in run.out and "leaves out seeds, because" in run.out


@pytest.mark.parametrize(
    "files",
    [
        {
            "engine.py": "raise ImportError",
            "conftest.py": "import sys\nsys.modules['engine'] = sys",
        },
        {
            "engine.py": "import os\nassert os.environ['MODE']",
            "conftest.py": "import os\nos.environ['MODE'] = 'x'",
        },
        {
            "engine.py": "import builtins, os\nhasattr(builtins, 'X') or os.abort()",
            "conftest.py": "import builtins\nbuiltins.X = 1",
        },
    ],
    ids=["mocked", "fails", "crashes"],
)
def test_it_never_turns_a_green_suite_red(suite, files):
    source = "import engine\n" + PASSING
    run = suite.write(files | {"test_a.py": source, "test_b.py": source}).run(
        "--preload=auto", "-j2"
    )
    assert run.code == 0 and run.launchers == {"fork"} and "chose nothing" in run.out


def test_lanes_share_a_template_unless_their_paths_have_their_own_pytest_config(suite):
    suite.configure("".join(f'[lanes.{name}]\npaths = ["{name}"]\n' for name in "abc"))
    source = "def test_{0}(pytestconfig): assert (pytestconfig.rootpath.name, pytestconfig.option.{0}) == ('{1}', 1)"
    for name, root in zip("abc", ["suite", "suite", "c"], strict=True):
        conftest = f"def pytest_addoption(parser): parser.addoption('--{name}', default=1)"
        suite.write(
            {f"{name}/conftest.py": conftest, f"{name}/test_{name}.py": source.format(name, root)}
        )
    run = suite.write({"c/pytest.ini": "[pytest]"}).run("--lane=a,b,c")
    assert run.code == 0 and len(run.outcomes) == 3 and run.debug_log.count("to fork pytest") == 2


def test_an_options_value_that_is_a_path_elsewhere_does_not_move_the_rootdir(suite, tmp_path):
    conftest = "def pytest_addoption(parser): parser.addoption('--data')"
    source = "def test_it(pytestconfig): assert pytestconfig.inipath.parent.name == 'suite'"
    suite.write({"t/conftest.py": conftest, "t/test_a.py": source, "../data/input": ""})
    assert suite.pytest("t", "--data", tmp_path / "data").code == 0
    assert suite.run("t", "--", "--data", tmp_path / "data").code == 0


@pytest.mark.parametrize(
    "files",
    [
        {"conftest.py": "def pytest_configure():\n  import settings\n  settings.FLAG = True"},
        {"conftest.py": "from settings import turn_on\nturn_on()"},
        {"first.py": "import settings\nsettings.FLAG = True"},
    ],
    ids=["hook", "call", "another import"],
)
def test_it_preloads_nothing_past_code_that_may_change_an_import(suite, files):
    suite.write({"settings.py": "FLAG = False\ndef turn_on():\n  global FLAG; FLAG = True"})
    suite.write({"app.py": "from settings import FLAG", "first.py": ""} | files)
    suite.write({"test_a.py": "import first, app\ndef test_a(): assert not app.FLAG"})
    run = suite.write({"test_b.py": "import app\n" + PASSING}).run("--preload=auto")
    assert run.outcomes["test_a"] == "failed" and suite.pytest().code == 1

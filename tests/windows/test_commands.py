"""The main job, and each feature that leans on the operating system."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
import yaml

from harness import COMMAND, FAILING, PASSING, REPOSITORY
from windows import wine


@pytest.fixture
def example(suite):
    ignored = shutil.ignore_patterns(".*", "__pycache__")
    shutil.copytree(REPOSITORY / "example", suite.root, dirs_exist_ok=True, ignore=ignored)
    (suite.root / "pytest.ini").unlink()
    return suite


def on_linux(suite, *arguments):
    return suite.finish(suite.start(*arguments, command=[COMMAND]))


def test_the_main_job_selects_and_passes_what_plain_pytest_does(example):
    run = example.run("--marker", "arm_ci", "-j2", "--junit-xml=ours.xml", "--html=r.html")
    plain = example.python("-m", "pytest", "-m", "arm_ci", "--junit-xml=theirs.xml")
    assert run.code == 0 and example.has("r.html")
    assert "1 failed" in plain.out and "1 known failure" in run.out
    skip_listed = {"tests.st.test_inverse_kinematics"}
    assert example.junit("ours.xml").keys() == example.junit("theirs.xml").keys() | skip_listed
    attempts = [attempt for file in run.results["files"] for attempt in file["attempts"]]
    paths = [run.results["root"], *run.files, *(attempt["log"] for attempt in attempts)]
    assert not any("\\" in path for path in paths) and all(it["peak_memory"] for it in attempts)


def test_every_other_command(example):
    assert example.run("check", "--collect").code == 0
    assert "a2a3" in example.run("lanes").out
    for options in (["-m", "arm_ci"], ["--tests", "-m", "arm_ci"]):
        assert example.run("list", *options).listed == on_linux(example, "list", *options).listed
    assert example.run("--lane", "a2a3", "--devices", "0-3").code == 0
    assert example.run("report").code == example.run("report", r".run-tests\runs").code == 0


def test_bisect(suite):
    suite.write({"test_a.py": "import os\ndef test_spoils(): os.environ['X'] = '1'"})
    suite.write({"z/test_b.py": "import os\ndef test_it(): assert 'X' not in os.environ"})
    run = suite.run("bisect", r"Z\test_b.py::test_it")
    assert run.code == 0 and "after test_a.py::test_spoils" in run.out


def test_shards_of_linux_and_windows_merge(suite):
    suite.write({f"d/e/test_{name}.py": PASSING for name in "abcd"} | {"d/conftest.py": ""})
    assert (
        on_linux(suite, "d", "--shard=1/2", "--json=r/1.json", "--", "--ignore=d/e/test_d.py").code
        == 0
    )
    (suite.root / "d/e/test_a.py").write_bytes(PASSING.replace("\n", "\r\n").encode())
    assert (
        suite.run("D", "--shard=2/2", r"--json=r\2.json", "--", r"--ignore=d\e\test_d.py").code == 0
    )
    for run in (on_linux(suite, "report", "r"), suite.run("report", r"r\*.json")):
        assert run.code == 0 and "tests: 3 passed" in run.out


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ("", [r"Unit Tests\Test_A.py"]),
        ("", [r"UNIT TESTS\test_a.PY::test_ok"]),
        ("", [r"{lower}\unit tests"]),
        ("", [r"--filter=unit tests\test_a"]),
        ("", ["--exclude=OTHER\\"]),
        ("", [r"--include-files=.\unit tests\TEST_A.py"]),
        ("", ["--include-files=test_a.py"]),
        (r"paths = ['unit tests\']", []),
        (r"paths = ['{lower}\UNIT TESTS']", []),
        (r"exclude-paths = ['Other\deep']", []),
        ("[skip]\n'OTHER\\deep\\*.py' = 'broken'", []),
        (r"lanes.a.paths = ['unit tests']", ["--lane=a", r"Unit Tests\Test_A.py"]),
    ],
)
def test_any_spelling_of_a_path(suite, config, arguments):
    lower = wine.on_windows(suite.root).lower()
    suite.configure(config.format(lower=lower), "python_files = Test_*.py test_*.py")
    suite.write({"Unit Tests/Test_A.py": PASSING, "other/deep/test_b.py": FAILING})
    run = suite.run(*(argument.format(lower=lower) for argument in arguments))
    assert (run.code, run.statuses) == (0, {"Unit Tests/Test_A.py": "passed"})
    assert run.tests["test_ok"]["nodeid"] == "Unit Tests/Test_A.py::test_ok"


def test_a_suite_on_another_drive(suite):
    suite.write({"test_a.py": PASSING}).configure("timeout = 60")
    change = "import os, sys; os.chdir('C:/'); from testlanes.cli.main import main; main()"
    root = wine.on_windows(suite.root)
    run = suite.python("-c", change, root, "--config", root + r"\run-tests.toml")
    assert (run.code, run.statuses) == (0, {"test_a.py": "passed"})


def test_arguments_are_not_expanded(suite):
    source = "import pytest\n@pytest.mark.parametrize('x', ['%OS%', 'b'])\ndef test(x): pass"
    assert suite.write({"test_a.py": source}).run("test_a.py::test[%OS%]").outcomes == {
        "test[%OS%]": "passed"
    }


def test_split_and_shared_processes_with_a_lead(suite):
    source = """
        import os, pytest, events
        @pytest.mark.parametrize("n", range(40))
        def test(n): print(f"said {n} \u65e5")
    """
    suite.write({"test_a.py": source, "test_b.py": FAILING, "test_c.py": PASSING})
    run = suite.run("-j2", "--isolate=slot", "--split", "--", "-rf", "-s")
    assert run.code == 1 and "tests: 41 passed, 1 failed" in run.out
    assert "FAILED test_b.py::test_bad" in run.results["plugin_summary"]
    logs = b"".join(log.read_bytes() for log in suite.root.glob(".run-tests/runs/*/logs/0*"))
    assert logs.count("\u65e5".encode()) == 40 and b"\0" not in logs


def test_an_idle_slot_takes_over_a_long_file(suite):
    source = """
        import os, time, pytest, events
        @pytest.mark.parametrize("n", range(600))
        def test(n):
            events.signal(f"pid-{os.getpid()}")
            if len(list(events.HERE.glob("pid-*"))) < 2: time.sleep(0.2)
    """
    run = suite.write({"test_a.py": source}).run("-j2", "--split")
    assert run.code == 0 and len(run.tests) == 600
    assert "split" in {attempt["reason"] for attempt in run.files["test_a.py"]["attempts"]}


def test_a_lease_keeps_another_run_off_the_device(suite):
    source = """
        import os, events
        def test():
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"
            os.mkdir("device")
            events.signal("holding")
            events.wait_for("go")
            os.rmdir("device")
    """
    first = suite.write({"test_a.py": source}).start("--devices=3")
    suite.wait_for("holding")
    second = suite.start("--devices=3")
    waiting = next(line for line in second.stdout if "device 3" in line)
    suite.write({"go": ""})
    assert "held by run-tests (pid" in waiting
    assert suite.finish(first).code == suite.finish(second).code == 0


def test_commands_and_wrappers_may_be_batch_files(suite):
    suite.configure("on-hang = ['tools\\hang.bat', '{pid}']")
    suite.write(
        {"tools/hang.bat": "@echo hung: %1", "tools/wrap.bat": "@echo wrapped> wrapped\n@%*"}
    )
    hangs = "import ctypes, os, pytest, events\n@pytest.mark.timeout(1)\ndef test():\n events.signal('pid', os.getpid())\n ctypes.PyDLL('kernel32').Sleep(10**9)"
    run = suite.write({"test_a.py": hangs, "test_b.py": PASSING}).run("--grace=1")
    assert f"hung: {suite.read('pid')}" in run.out
    run = suite.run("test_b.py", r"--wrapper=tools\wrap.bat")
    assert run.code == 0 and suite.has("wrapped") and "only if the wrapper passes" in run.out


def test_changed_sees_a_file_a_variable_and_a_native_library(suite):
    system_folder = wine.HOME / "python"
    shutil.copy(system_folder / "zlib.dll", suite.root / "engine.dll")
    suite.write(
        {
            "test_data.py": "def test(): open('data.txt').read()",
            "test_variable.py": "import os\ndef test(): os.environ.get('mode')",
            "test_native.py": "import ctypes, os\ndef test(): ctypes.windll.kernel32.LoadLibraryW(os.path.abspath('engine.dll'))",
            "test_other.py": PASSING,
            "test_starter.py": "import ctypes\ndef test(): ctypes.cdll.ucrtbase.system(b'exit')",
            "data.txt": "1",
        }
    )
    assert suite.run("--changed", "-j2").code == 0 and suite.run("list", "--changed").listed == [
        "test_starter.py"
    ]
    suite.write({"data.txt": "2", "engine.dll": (system_folder / "zlib.dll").read_bytes() + b"\0"})
    listed = suite.run("list", "--changed", env={"MODE": "1"}).listed
    assert listed == ["test_data.py", "test_native.py", "test_starter.py", "test_variable.py"]


def test_what_windows_cannot_do_is_said(suite):
    run = suite.write({"test_a.py": PASSING}).run("--start=fork", "--preload=json")
    assert run.code == 0 and "Windows cannot fork" in run.out
    run = suite.run("--timeout-method=signal")
    assert run.code == 2 and "no SIGALRM" in run.err


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "cp932"])
def test_an_output_that_is_not_utf_8(suite, encoding):
    suite.write({"test_a.py": "def test_\u0436(): assert '\U0001f600' == ''"})
    run = suite.run("--junit-xml=junit.xml", env={"PYTHONIOENCODING": encoding})
    assert run.code == 1 and r"\U0001f600" in run.out and "test_\u0436" in suite.junit()


def test_a_report_that_is_open_elsewhere_is_named(suite):
    holder = "import subprocess, sys; held = open('r.xml', 'w'); sys.exit(subprocess.call([sys.executable, '-m', 'testlanes', '--junit-xml=r.xml']))"
    run = suite.write({"test_a.py": PASSING}).python("-c", holder)
    assert run.code == 3 and "open in another program" in run.out


def test_old_runs_are_pruned(suite):
    suite.write({"test_a.py": PASSING})
    assert [suite.run("--keep-runs=1").code for _ in range(2)] == [0, 0]
    assert len(list(suite.root.glob(".run-tests/runs/*"))) == 1


def test_the_command_of_a_failure_pastes_into_powershell(suite):
    suite.configure(
        """env = { HOME = "{tmp}/$x", ODD = "it's $HOME `n" }\npytest-args = ["-pno:a.b"]"""
    )
    source = """
        import os, pytest, events
        @pytest.mark.parametrize("x", ["a, $b 'c' @(d); e", "other"])
        def test(x):
            events.note("ran", [x, os.environ["ODD"], os.environ["HOME"][-3:]])
            assert x == "other"
    """
    out = suite.write({"a b/test_a.py": source}).run().out
    command = out.partition("under gdb: ")[2].partition("\n")[0]
    # It is PowerShell's Linux build, which reads a line as the one for Windows does.
    command = re.sub(r"\S+\\python\.exe", "python", command)
    env = {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "SUITE_ROOT": str(suite.root),
    }
    env |= {
        "DOTNET_ROOT": str(wine.HOME / "powershell/lib/dotnet"),
        "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
    }
    pasted = suite.finish(suite.start(command, command=[wine.POWERSHELL, "-c"], env=env))
    first, _, again = suite.lines("ran")
    assert pasted.code == 1 and again == first


@pytest.mark.timeout(1200)
def test_clicks_suite_matches_plain_pytest(suite):
    release = f"click-{version('click')}"
    download = ["download", "-q", "--no-deps", "--no-binary=click", release.replace("-", "==")]
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=suite.root, check=True)
    shutil.unpack_archive(suite.root / f"{release}.tar.gz", suite.root)
    compare = wine.on_windows(REPOSITORY / "tools/compare.py")
    run = suite.python(compare, release, "-j2", patience=1200)
    assert run.code == 0 and "\n0 differences" in run.out


def test_the_action_keeps_back_slashes(suite):
    """With Linux's bash in the place of Git Bash, and the Windows programs behind it."""
    (step,) = yaml.safe_load((REPOSITORY / "action.yml").read_text())["runs"]["steps"]
    suite.write({"a b/test_a.py": PASSING, "test_b.py": FAILING})
    for name in ("python", "run-tests"):
        suite.write(
            {
                f"bin/{name}": f'#!/bin/bash\nset -o pipefail\ncat | wine {wine.SCRIPTS}/{name}.exe "$@" | cat'
            }
        )
        (suite.root / "bin" / name).chmod(0o755)
    env = dict.fromkeys(step["env"], "") | {"RUNNER_OS": "Windows"}
    env["RUN_TESTS_INPUT_ARGS"] = r'"a b\test_a.py" --json out\r.json'
    env["PATH"] = f"{suite.root / 'bin'}:{os.environ['PATH']}"
    run = suite.finish(suite.start(step["run"], command=["bash", "-eo", "pipefail", "-c"], env=env))
    assert run.code == 0 and [it["path"] for it in suite.json("out/r.json")["files"]] == [
        "a b/test_a.py"
    ]

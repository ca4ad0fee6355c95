"""`--changed`, for inputs that no plain `open` shows."""

import contextlib
import ssl
import subprocess
from pathlib import Path

import pytest

from harness import PASSING, needs
from oracle.ingredients import INPUTS
from oracle.stage import Stage
from oracle.stories import Story

pytestmark = [pytest.mark.e2e, needs("cc")]

# A change to these concerns every file, or every file that has loaded native code.
WIDE = ["file that only the lead reads", "editable install", "another model", "file that C reads"]
WIDE += [
    "attached database",
    "library that C closes",
    "driver that ctypes seeks",
    "driver that C seeks",
]
NARROW = [name for name in INPUTS if name not in WIDE and name != "subprocess"]
NATIVE = "import ctypes\ndef test(): ctypes.CDLL('libm.so.6')"


@pytest.mark.parametrize("parts", [NARROW, *([name] for name in WIDE)], ids=lambda it: it[0])
def test_an_edit_reruns_the_file_that_it_breaks(parts):
    story = Story(tuple(parts), (), is_in_shared_memory=True, is_in_git=True)
    with contextlib.closing(Stage(story)) as stage:
        # So that the recorded run has cached bytecode.
        assert stage.truth("", ()).code == 0
        assert stage.suite.run("--changed", "-j2").code == 0
        assert stage.suite.run("list", "--changed", "--why").listed == []
        for number in range(len(parts)):
            stage.edit(number)
        run = stage.suite.run("--changed", "-j2")
        assert run.code == 1 and len(run.files) == len(parts)
        assert "lead" in parts[0] or set(run.statuses.values()) == {"failed"}


def test_a_file_that_no_record_names_reruns_native_code(suite):
    suite.configure("[[override]]\nfiles = ['test_declared.py']\ninputs = []")
    writes = "def test(): open('known').read(); open('log', 'a').write('x')"
    suite.write({"test_native.py": NATIVE, "test_declared.py": NATIVE, "test_python.py": writes})
    suite.write({".gitignore": "build/\n", "known": "", "kernels/a.cu": ""})
    subprocess.run(["git", "init", "--quiet"], cwd=suite.root, check=True)
    suite.run("--changed", "--json=first.json")

    suite.write(dict.fromkeys(["known", "README.md", "docs/a.png", "build/a.o", "new.py"], "#"))
    assert list(suite.run("--changed", "--json=second.json").files) == ["test_python.py"]
    assert suite.run("list", "--changed").listed == []
    (suite.root / "kernels/a.cu").unlink()
    why = suite.run("list", "--changed", "--why")
    assert (
        why.listed == ["test_native.py"] and "native code, which may read kernels/a.cu" in why.err
    )
    suite.run("--changed")
    suite.write({"run-tests.toml": "changed-ignore = ['*.cu']\n" + suite.read("run-tests.toml")})
    suite.run("--changed")
    assert suite.write({"kernels/b.cu": ""}).run("list", "--changed").listed == []


def test_the_checkout_reaches_above_the_root(suite):
    suite.write({"test_a.py": NATIVE, "../kernels/a.cu": ""})
    subprocess.run(["git", "init", "--quiet"], cwd=suite.root.parent, check=True)
    suite.run("--changed")
    assert suite.write({"../docs/a.png": ""}).run("list", "--changed").listed == []
    assert suite.write({"../kernels/a.cu": "x"}).run("list", "--changed").listed == ["test_a.py"]


def test_a_certificate_is_an_input(suite):
    bundle = Path(ssl.get_default_verify_paths().cafile).read_bytes()
    source = "import ssl\ndef test(): ssl.create_default_context(cafile='ca.pem')"
    assert suite.write({"test_a.py": source, "ca.pem": bundle}).run("--changed").code == 0
    assert suite.write({"ca.pem": "no"}).run("--changed").code == 1


def test_the_process_that_a_file_starts_is_named(suite):
    suite.write({"test_a.py": "import subprocess\nsubprocess.run(['uname', '-m'])\n" + PASSING})
    suite.run("--changed")
    assert "another process (uname -m)" in suite.run("list", "--changed", "--why").err


def test_a_lead_that_only_reports_ties_no_files(suite):
    suite.use_installed_plugins("pytest_reportlog").write(
        {"test_a.py": PASSING, "test_b.py": PASSING}
    )
    options = ["--changed", "--", "--report-log=r.jsonl", "-ra"]
    suite.run(*options)
    assert list(suite.write({"test_b.py": PASSING + "#"}).run(*options).files) == ["test_b.py"]

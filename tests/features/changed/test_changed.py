"""`--changed` leaves a file out only if nothing that it used has changed."""

import json
import shutil
import subprocess

import pytest

from harness import FAILING, PASSING, Suite, needs

pytestmark = pytest.mark.e2e


def ran(suite, *options, **more):
    run = suite.run("--changed", *options, **more)
    return sorted(run.files) if run.code == 0 else run.code


# Each file uses one kind of input, which the edit beside it changes.
USERS = {
    "module": ("import lib.a", {"lib/a.py": "x = 2"}),
    "late": ("def test(): import lib.late, sys; del sys.modules['lib.late']", {"lib/late.py": "#"}),
    "data": ("def test(): open('data/a.yaml').read()", {"data/a.yaml": "b: 2"}),
    "sought": ("def test(): pathlib.Path('data/absent').exists()", {"data/absent": ""}),
    "missing": ("try: open('data/gone')\nexcept OSError: pass", {"data/gone": ""}),
    "size": ("def test(): os.path.getsize('data/sized')", {"data/sized": "longer"}),
    "listed": ("CASES = list(pathlib.Path('cases').glob('*'))", {"cases/new": ""}),
    "optional": ("try: import extra\nexcept ImportError: pass", {"extra.py": ""}),
    "sqlite": ("import sqlite3\nsqlite3.connect('data/db').close()", {"data/db": b"\0"}),
    "itself": ("", {"test_itself.py": PASSING + "#"}),
    "pattern": ("", {"kernels/new.cu": ""}),
}


@pytest.mark.parametrize(
    "options",
    [[], ["--start=spawn"]],
    ids=["fork", "spawn"],
)
def test_each_kind_of_input_reruns_just_its_users(suite, options):
    # SQLite may attach any file, unless its user says what else it reads.
    suite.configure(
        '[[override]]\nfiles = ["test_pattern.py"]\ninputs = ["kernels/**"]\n'
        '[[override]]\nfiles = ["test_sqlite.py"]\ninputs = []'
    )
    suite.write(dict.fromkeys(["lib/__init__.py", "lib/a.py", "lib/late.py", "data/a.yaml"], ""))
    suite.write(dict.fromkeys(["data/sized", "data/db", "cases/old", "kernels/old.cu"], ""))
    for name, (source, _) in USERS.items():
        suite.write({f"test_{name}.py": f"import os, pathlib\n{source}\n{PASSING}"})
    suite.write(
        {
            "sub/test_below.py": PASSING,
            "test_variable.py": "import os\nos.getenv('MODE')\n" + PASSING,
        }
    )
    assert len(ran(suite, "-j2", *options)) == len(USERS) + 2

    def would_run(**more):
        return suite.run("list", "--changed", *options, **more).listed

    assert would_run(env={"MODE": "1", "UNREAD": "1"}) == ["test_variable.py"]
    edited = []
    for name, (_, edit) in [
        *USERS.items(),
        ("", ("", {"sub/conftest.py": "", "test_new.py": PASSING})),
    ]:
        edited += [f"test_{name}.py"] if name else ["sub/test_below.py", "test_new.py"]
        suite.write(edit)
        assert sorted(would_run()) == sorted(edited)
    why = suite.run("list", "--changed", "--why", *options).err
    assert "test_data.py: data/a.yaml changed" in why and "kernels/new.cu changed" in why


@needs("cc")
def test_a_rebuilt_library_reruns_its_users(suite):
    def build(name, source, *options):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", name, *options]
        subprocess.run(command, input=source, text=True, cwd=suite.root, check=True)

    build("libinner.so", "int inner() { return 1; }")
    build(
        "outer.so",
        "int inner(); int outer() { return inner(); }",
        "-L.",
        "-linner",
        "-Wl,-rpath,$ORIGIN",
    )
    source = "import ctypes\ndef test(): assert ctypes.CDLL('./outer.so').outer() == 1"
    assert len(ran(suite.write({"test_a.py": source, "test_b.py": PASSING}))) == 2
    build("libinner.so", "int inner() { return 2; }")
    assert suite.run("--changed").statuses == {"test_a.py": "failed"}


def test_nothing_to_run_is_green_and_says_so(suite):
    suite.configure("[lanes.a]\nexpect-tests = 2").write(
        {"test_a.py": PASSING, "test_b.py": PASSING}
    )
    assert len(ran(suite, "--lane=a")) == 2
    run = suite.run("--changed", "--lane=a", "--junit-xml=junit.xml", "--html=r.html")
    assert run.code == 0 and "nothing to run" in run.out and "2 unchanged" in run.out
    assert [left["step"] for left in run.results["left_out"]] == ["unchanged"] * 2
    assert (
        suite.run("--changed", "-k", "nothing").code
        == suite.run("--changed", "-k", "nothing").code
        == 5
    )


DOUBTS = {
    "subprocess": "import subprocess\ndef test(): subprocess.run(['true'])",
    "native": "import ctypes\ndef test(): ctypes.CDLL(None).system(b'true')",
    "early_exit": "import atexit, os\natexit.register(os._exit, 0)\n" + PASSING,
    "rewrites": "import pathlib\ndef test(): p = pathlib.Path('a'); p.write_text(p.read_text() + '.')",
    "removes": "import os\ndef test(): os.path.exists('b') and os.remove('b')",
}


@pytest.fixture(scope="module")
def run_again_in_doubt(new_suite):
    suite = new_suite().write({f"test_{name}.py": source for name, source in DOUBTS.items()})
    ran(suite.write({"a": "", "b": "", "test_sure.py": PASSING}))
    return ran(suite)


@pytest.mark.parametrize("doubt", DOUBTS)
def test_in_doubt_it_runs(run_again_in_doubt, doubt):
    assert f"test_{doubt}.py" in run_again_in_doubt
    assert "test_sure.py" not in run_again_in_doubt


def test_what_a_test_makes_for_itself_is_no_input(suite):
    source = """
        import pathlib, tempfile
        def test(tmp_path):
            for folder in (tmp_path, pathlib.Path(tempfile.mkdtemp()), pathlib.Path()):
                (folder / "out").write_text(str(tmp_path))
                assert (folder / "out").read_text()
    """
    assert ran(suite.write({"test_a.py": source})) == ["test_a.py"] and ran(suite) == []


READS = "; assert not open('data/a').read()"
FILLS = "echo >data/a"
# What a test does in a folder of its own, and a command there that then makes it fail.
NEEDS = {
    "temp file beside an input": ("tempfile.TemporaryFile(dir='data').close()" + READS, FILLS),
    "append to an input": ("open('data/a', 'a').close()" + READS, FILLS),
    "a namesake is removed": (
        "(own / 'data').mkdir(parents=True); shutil.rmtree(own)" + READS,
        FILLS,
    ),
    "rename and back": ("os.rename('data', 'moved'); os.rename('moved', 'data')" + READS, FILLS),
    "folder to write in": ("open('out/x', 'w').close()", "rm -r out"),
    "folder to enter": ("os.chdir('out')", "rmdir out"),
    "chmod": ("os.chmod('data/a', 0o644)", "rm data/a"),
    "mkdir": ("os.mkdir('new')", "true"),
    "exclusive open": ("open('new', 'x').close()", "true"),
    "new link": ("os.symlink('data/a', 'new')", "true"),
    "dangling link": ("assert os.readlink('dangling') == 'p'", "ln -sfn q dangling"),
    "target of a link": ("assert os.readlink('link') == 'data/a'", "ln -sfn data/b link"),
    "own link": ("os.symlink(os.path.abspath('data/a'), own); assert not own.read_text()", FILLS),
    "hard link": (
        "os.link('data/a', 'l'); x = open('l').read(); os.remove('l'); assert not x",
        FILLS,
    ),
    "own link to a folder": (
        "own.symlink_to(os.path.abspath('data')); assert not (own / 'a').read_text()",
        FILLS,
    ),
}


@pytest.fixture(scope="module")
def statuses_after_the_changes(new_suite):
    suite = new_suite()
    for at, (step, _) in enumerate(NEEDS.values()):
        head = "import os, shutil, tempfile\ndef test(tmp_path):\n own = tmp_path / 'own'"
        source = f"{head}\n os.chdir('case{at}')\n {step}"
        suite.write({f"test_{at}.py": source, f"case{at}/data/a": "", f"case{at}/data/b": ""})
        links = "mkdir out; ln -s p dangling; ln -s data/a link"
        subprocess.run(links, shell=True, cwd=suite.root / f"case{at}", check=True)
    assert len(ran(suite.write({"test_sure.py": PASSING}))) == len(NEEDS) + 1
    for at, (_, change) in enumerate(NEEDS.values()):
        subprocess.run(change, shell=True, cwd=suite.root / f"case{at}", check=True)
    statuses = suite.run("--changed").statuses
    assert "test_sure.py" not in statuses
    return {name: statuses.get(f"test_{at}.py") for at, name in enumerate(NEEDS)}


@pytest.mark.parametrize("need", NEEDS)
def test_what_a_call_needs_of_the_file_system_is_an_input(statuses_after_the_changes, need):
    assert statuses_after_the_changes[need] == "failed"


def test_files_that_share_a_process_run_together_or_not_at_all(suite):
    suite.write({"lib.py": "x = 1", "test_b.py": "import lib\ndef test(): assert lib.x == 1"})
    assert ran(suite, "--isolate=slot") == ["test_b.py"] and ran(suite, "--isolate=slot") == []
    suite.write({"test_a.py": "import lib\ndef test(): lib.x = 2"})
    assert ran(suite, "--isolate=slot") == ran(suite, "--isolate=slot") == 1
    for alone in ("test_a.py", "test_b.py"):
        assert ran(suite, "--isolate=slot", alone) == [alone]
    assert ran(suite, "--isolate=slot") == 1


@pytest.mark.parametrize("mode", ["--isolate=slot", "--split"])
def test_jobs_are_an_input_where_they_decide_which_tests_meet(suite, mode):
    assert ran(suite.write({"test_a.py": PASSING}), mode, "-j2") == ["test_a.py"]
    assert ran(suite, mode, "-j2") == [] and ran(suite, mode, "-j1") == ["test_a.py"]


def test_a_file_that_was_read_through_a_link_and_removed(suite):
    source = "import os\ndef test(): open('link').read(); os.remove('../data')"
    suite.write({"test_a.py": source, "../data": ""})
    (suite.root / "link").symlink_to("../data")
    assert ran(suite) == ["test_a.py"] and ran(suite) == 1


def test_a_suite_in_the_temp_folder(suite):
    suite.env["TMPDIR"] = str(suite.root.parent)
    suite.write({"test_a.py": "import lib\ndef test(): assert lib.x", "lib.py": "x = True"})
    assert ran(suite) == ["test_a.py"] and ran(suite) == []
    assert ran(suite.write({"lib.py": "x = False"})) == 1


def test_what_was_not_green_runs_again(suite):
    flaky = "import os\ndef test(request): assert os.getpid() and request.config.cache.get('seen', 0) or request.config.cache.set('seen', 1)"
    suite.write({"test_a.py": FAILING, "test_b.py": flaky, "test_c.py": PASSING})
    assert suite.run("--changed", "--retries=1").statuses["test_b.py"] == "flaky"
    assert sorted(suite.run("--changed").files) == ["test_a.py", "test_b.py"]


def test_a_problem_of_the_whole_run_does_not_go_away(suite):
    conftest = "def pytest_sessionfinish(session):\n  if not hasattr(session.config, 'workerinput'): session.exitstatus = 1"
    suite.write({"conftest.py": conftest, "test_a.py": PASSING})
    assert ran(suite) == ran(suite) == 1


@pytest.mark.parametrize("kind", ["record", "set"])
def test_a_damaged_record_is_no_record(suite, kind):
    ran(suite.write({"test_a.py": PASSING}))
    for path in suite.root.glob(f".run-tests/changed/*.{kind}"):
        path.write_text(path.read_text().replace("test", "tset").replace("file", "elif"))
    assert ran(suite) == ["test_a.py"] and ran(suite) == []


def test_settings_and_selection_are_inputs(suite):
    ran(suite.write({"test_a.py": PASSING}))
    for options in (["-k", "ok"], ["--timeout=5"], ["--split"], ["--", "-Werror"]):
        assert suite.run("list", "--changed", *options).listed == ["test_a.py"]
    assert suite.run("list", "--changed", "-j2", "test_a.py").listed == []
    assert suite.configure(pytest="xfail_strict = true").run("list", "--changed").listed


@pytest.mark.parametrize("options", [["--preload=engine"], ["--isolate=slot"]], ids=" ".join)
@pytest.mark.parametrize(
    "edit", [{"table": "2"}, {"engine.py": "VALUE = '2'"}], ids=["data", "source"]
)
def test_what_a_process_had_before_the_file_is_an_input(suite, options, edit):
    source = "import engine\ndef test(): assert engine.VALUE == '1'"
    suite.write(
        {"engine.py": "import pathlib\nVALUE = pathlib.Path('table').read_text()", "table": "1"}
    )
    suite.write({"test_a.py": source, "test_b.py": source})
    assert suite.run("--changed", *options).launchers == {"fork"} and ran(suite, *options) == []
    assert list(suite.write(edit).run("--changed", *options).statuses.values()) == ["failed"] * 2


def test_a_variable_that_a_preload_reads_is_an_input(suite):
    suite.write({"engine.py": "import os\nos.getenv('MODE')", "test_a.py": PASSING})
    ran(suite, "--preload=engine", env={"MODE": "1", "UNREAD": "1"})
    assert ran(suite, "--preload=engine", env={"MODE": "1", "UNREAD": "2"}) == []
    assert ran(suite, "--preload=engine", env={"MODE": "2"}) == ["test_a.py"]


def test_what_a_leads_one_time_work_reads_is_an_input(suite):
    conftest = """
        import os, pathlib
        def pytest_configure(config):
            if not hasattr(config, "workerinput"): os.environ["BUILT"] = pathlib.Path("source").read_text()
    """
    source = "import os\ndef test(): assert os.environ['BUILT'] == '1'"
    assert ran(suite.write({"conftest.py": conftest, "source": "1", "test_a.py": source}))
    assert ran(suite) == [] and ran(suite.write({"source": "2"})) == 1


def test_records_survive_a_clone_at_another_path(suite, tmp_path_factory):
    source = "import lib\ndef test(): assert open('data').read() == '1'"
    ran(suite.write({"lib.py": "", "data": "1", "test_a.py": source, "sub/test_b.py": PASSING}))
    clone = Suite(tmp_path_factory.mktemp("elsewhere") / "deeper")
    try:
        ignored = shutil.ignore_patterns("__pycache__", ".pytest_cache", "runs", "latest", "*.json")
        shutil.copytree(
            suite.root, clone.root, ignore=ignored, copy_function=shutil.copy, dirs_exist_ok=True
        )
        assert "runs: " not in clone.run("list", "--changed", "--why").err
        assert ran(clone) == [] and ran(clone.write({"data": "2"})) == 1
    finally:
        clone.close()


def test_shards_with_unchanged_files_merge(suite):
    suite.write({f"test_{name}.py": PASSING for name in "abcd"}).run("--changed")
    suite.write({"test_a.py": PASSING + "#"})
    for index in (1, 2):
        assert suite.run("--changed", f"--shard={index}/2", f"--json=shards/{index}.json").code == 0
    merged = suite.run("report", "shards", "--json=all.json")
    assert merged.code == 0 and "1 passed, 3 unchanged" in merged.out
    assert len(json.loads(suite.read("all.json"))["left_out"]) == 3
    assert (
        suite.run("report", "all.json").code == 0 and suite.run("report", "shards/1.json").code == 1
    )


@pytest.mark.parametrize(
    ("program", "runs_again"), [("['true']", False), ("[sys.executable, 'tool.py']", True)]
)
def test_a_file_that_declares_its_inputs_may_start_programs(suite, program, runs_again):
    source = f"import subprocess, sys\nsubprocess.check_call({program})\ndef test_it(): pass"
    suite.write({"test_a.py": source, "test_b.py": source, "tool.py": ""}).run("--changed")
    run = suite.run("--changed")
    assert "--changed runs 2 files for this reason: it starts another process" in run.out
    suite.configure("inputs = []").run("--changed")
    assert not suite.run("--changed").files
    assert bool(suite.write({"tool.py": "x = 1"}).run("--changed").files) == runs_again

"""Forking must never be seen to differ from a new interpreter. In doubt, the runner spawns."""

import sys

import pytest

from harness import PASSING

pytestmark = pytest.mark.e2e

COUNTS_IMPORTS = "import os, events\nevents.note('imports', os.getpid())\n"


def launchers(run):
    return {it["launcher"] for file in run.files.values() for it in file["attempts"]}


def test_a_preload_is_imported_once_and_the_template_runs_no_conftest(suite):
    suite.configure('preload = ["heavy"]\nenv = { HOME = "{tmp}", SLOT = "{slot}" }')
    source = "import heavy\ndef test_it():\n  assert not heavy.state\n  heavy.state.append(1)"
    conftest = "import os, events\nevents.note('conftests', os.getpid())"
    suite.write({"heavy.py": COUNTS_IMPORTS + "state = []", "conftest.py": conftest})
    run = suite.write({f"test_{n}.py": source for n in "abc"}).run()
    assert run.code == 0 and launchers(run) == {"fork"}
    (template,) = suite.lines("imports")
    assert template not in suite.lines("conftests") and len(suite.lines("conftests")) == 4


def test_a_preload_comes_from_the_suites_own_path(suite):
    suite.write({"pytest.ini": "[pytest]", "pkg/__init__.py": "copy = 'own'"})
    suite.write({"../installed/pkg/__init__.py": "copy = 'installed'", "pkg/tests/__init__.py": ""})
    suite.write({"pkg/tests/test_a.py": "import pkg\ndef test_a(): assert pkg.copy == 'own'"})
    suite.write({"requirements/test.txt": "pytest"})
    assert suite.run("--preload", "pkg", env={"PYTHONPATH": "../installed"}).code == 0
    suite.write({"t/other.py": "", "t/test_b.py": PASSING, "../installed/other.py": ""})
    run = suite.run("--preload", "other", "t", env={"PYTHONPATH": "../installed"})
    assert run.code == 1 and "other was preloaded from" in run.out


@pytest.mark.parametrize("source", ["raise RuntimeError('no driver')", "import os; os.abort()"])
def test_a_preload_that_fails_is_a_usage_error(suite, source):
    run = suite.write({"heavy.py": source, "test_a.py": PASSING}).run("--preload", "heavy")
    assert run.code == 2 and "cannot preload heavy" in run.text


@pytest.mark.parametrize(
    ("preload", "env", "why"),
    [
        (
            "import threading, time\n"
            "threading.Thread(target=time.sleep, args=(999,), daemon=True, name='pump').start()",
            "",
            "started the thread pump",
        ),
        ("device = open('/dev/full')", "", "opened /dev/full"),
        ("import os\nos.environ.get('SLOT')", 'SLOT = "{slot}"', "SLOT differs"),
        ("import psutil", 'OMP_NUM_THREADS = "1{slot}"', "OMP_NUM_THREADS differs"),
        ("", 'LD_LIBRARY_PATH = "{tmp}"', "LD_LIBRARY_PATH differs"),
    ],
)
def test_auto_spawns_in_doubt_and_says_why(suite, preload, env, why):
    suite.configure(f'preload = ["heavy"]\nenv = {{ {env} }}')
    run = suite.write({"heavy.py": preload, "test_a.py": PASSING, "test_b.py": PASSING}).run()
    assert run.code == 0 and launchers(run) == {"spawn"}
    assert run.out.count(why) == 1


def test_an_overrides_environment_is_in_place_before_the_interpreter_starts(suite):
    suite.configure('[[override]]\nfiles = ["test_a.py"]\nenv = { PYTHONHASHSEED = "0" }')
    source = "import sys\ndef test_it(): assert sys.flags.hash_randomization == {}"
    suite.write({"test_a.py": source.format(0), "test_b.py": source.format(1)})
    assert suite.run(env={"PYTHONHASHSEED": "random"}).code == 0


def test_exit_joins_threads_runs_handlers_and_flushes_files(suite, start):
    source = """
        import atexit, threading, events
        unclosed = open("buffered", "w")
        def test_it():
            unclosed.write("flushed")
            atexit.register(events.note, "exit", "handler")
    """
    threaded = """
        import threading, events
        def after_main():
            threading.main_thread().join()
            events.note("exit", "thread")
        def test_it(): threading.Thread(target=after_main).start()
    """
    assert suite.write({"test_a.py": source, "test_b.py": threaded}).run(start).code == 0
    assert (suite.lines("exit"), suite.read("buffered")) == (["handler", "thread"], "flushed")


def test_multiprocessing_works_in_a_test(suite, start):
    source = """
        import multiprocessing, pytest
        @pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
        def test_pool(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert pool.map(abs, [-1]) == [1]
    """
    assert suite.write({"test_a.py": source}).run(start).code == 0


def test_plugins_keep_assertion_rewriting_under_warnings_as_errors(suite, start):
    suite.configure(pytest="addopts = -p checks\nfilterwarnings = error").use_installed_plugins()
    plugin = "import pytest\n@pytest.fixture\ndef checked(): assert [1] == [2]"
    run = suite.write({"checks.py": plugin, "test_a.py": "def test_a(checked): pass"}).run(
        start, env={"PYTHONPATH": "."}
    )
    assert "assert [1] == [2]" in run.tests["test_a"]["message"]


def test_the_current_folder_is_on_the_path_only_with_python_m(suite, start):
    suite.write(
        {"pytest.ini": "[pytest]", "local.py": "", "t/test_a.py": "import local\n" + PASSING}
    )
    assert suite.run(start).code == 1
    assert suite.run(start, command=[sys.executable, "-m", "testlanes"]).code == 0


def test_the_portable_launcher_survives_faults_too(suite):
    runner = "from testlanes import system\nfrom testlanes.cli.main import main\n"
    source = """
        import os, subprocess, time, signal, pytest
        def test_crash(): os.abort()
        @pytest.mark.timeout(0.5)
        def test_hang(): signal.setitimer(0, 0); time.sleep(1000)
        def test_leak(): subprocess.Popen(["sleep", "1000"], start_new_session=True)
    """
    suite.write({"runner.py": runner + "system.POSIX = False\nmain()", "test_a.py": source})
    run = suite.run("--grace=0.5", command=[sys.executable, "runner.py"])
    assert list(run.outcomes.values()) == ["crashed", "timeout", "passed"]
    assert "sleep 1000" in run.out


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"heavy.py": "import time; time.sleep(2)"}, "--preload heavy"),
        ({"heavy.py": "import time", "slow": ""}, "most of all simulator"),
    ],
)
def test_the_summary_names_what_took_most_of_the_run(suite, files, advice):
    source = """
        import os, time, pytest, heavy
        @pytest.fixture(scope="session")
        def simulator(): time.sleep(2 * os.path.exists("slow"))
        def test_it(simulator): pass
    """
    run = suite.write(files | {"test_a.py": source, "test_b.py": source}).run("-j2")
    assert advice in run.out


def test_an_import_inside_a_test_is_named_too(suite):
    source = "import pytest\ndef test_it(): pytest.importorskip('heavy')"
    suite.write({"heavy.py": "import time; time.sleep(2)"})
    run = suite.write({"test_a.py": source, "test_b.py": source}).run("-j2")
    assert "--preload heavy" in run.out


@pytest.mark.parametrize(
    ("preload", "body", "status"),
    [
        ("torch", "pass", "passed"),
        ("torch", "libc.on_exit(libc.abort, None)", "crashed"),
        ("torch", "ctypes.CDLL('libresolv.so.2')", "crashed"),
        ("torch,json", "pass", "crashed"),
    ],
)
def test_only_what_a_preloaded_torch_registered_at_import_is_skipped_at_exit(
    suite, preload, body, status
):
    stand_in = "import ctypes\nlibc = ctypes.CDLL(None)\nlibc.on_exit(libc.abort, None)"
    source = f"from torch import ctypes, libc\ndef test_it(): {body}"
    run = suite.write({"torch.py": stand_in, "test_a.py": source}).run("--preload", preload)
    assert run.statuses == {"test_a.py": status}

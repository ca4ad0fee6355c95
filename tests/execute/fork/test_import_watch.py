"""Forking must never be seen to differ from a new interpreter. In doubt, the runner spawns."""

import importlib.util
import subprocess
from dataclasses import dataclass

import pytest

from harness import needs

pytestmark = pytest.mark.e2e

IMPORTS = "import atexit, ctypes, mmap, os, random, signal, subprocess, sys, tempfile\n"


@dataclass
class Case:
    """`engine` is preloaded. Each of two files runs `test`, which a new interpreter passes."""

    why: str
    engine: str
    test: str = "pass"
    config: str = ""
    conftest: str = ""


CASES = {
    "helper with pipes": Case(
        "started a process",
        "helper = subprocess.Popen(['cat'], stdin=-1, stdout=-1)\natexit.register(helper.kill)",
        "assert engine.helper.communicate(b'hi')[0] == b'hi'",
    ),
    "daemon": Case("started a process", "os.system('setsid sleep 999 >/dev/null 2>&1 &')"),
    "temporary directory": Case(
        "made or rewrote",
        "folder = tempfile.TemporaryDirectory(prefix='run-tests-engine')",
        "assert os.listdir(engine.folder.name) == []",
    ),
    "folder removed at exit": Case(
        "made or rewrote", "os.mkdir('work')\natexit.register(os.rmdir, 'work')", "os.stat('work')"
    ),
    "file reset at import": Case(
        "made or rewrote",
        "open('state', 'w').close()",
        "assert not os.path.getsize('state'); os.truncate('state', 1)",
    ),
    "file offset": Case(
        "opened", "data = os.open('pytest.ini', 0)", "assert os.read(engine.data, 1) == b'['"
    ),
    "pipe": Case("opened pipe", "ends = os.pipe()"),
    "socket": Case("opened socket", "import socket\nends = socket.socketpair()"),
    "device": Case("opened /dev/full", "device = open('/dev/full')"),
    "shared memory": Case(
        "mapped shared memory",
        "memory = mmap.mmap(-1, 1)",
        "assert engine.memory[0] == 0; engine.memory[0] = 1",
    ),
    "semaphore": Case(
        "mapped shared memory",
        "import multiprocessing\nlock = multiprocessing.get_context('fork').Lock()",
        "assert engine.lock.acquire(False)",
    ),
    "thread": Case(
        "started the thread pump",
        "import threading\n"
        "threading.Thread(target=threading.Event().wait, daemon=True, name='pump').start()",
    ),
    "native thread": Case(
        "started a native thread",
        "libc = ctypes.CDLL(None)\n"
        "libc.pthread_create(ctypes.byref(ctypes.c_long()), None, libc.pause, None)",
    ),
    "timer": Case("set a timer", "signal.setitimer(1, 999)", "assert signal.getitimer(1)[0]"),
    "native signal handler": Case(
        "installed a handler for SIGCHLD",
        "libc = ctypes.CDLL(None)\nlibc.signal(signal.SIGCHLD, libc.getpid)",
    ),
    "seed": Case(
        "generator of random",
        "random.seed(0)",
        "assert random.random() == random.Random(0).random()",
    ),
    "pid": Case("kept its process id", "pid = os.getpid()", "assert engine.pid == os.getpid()"),
    "uuid": Case(
        "drew random bytes", "import uuid\nname = uuid.uuid4().hex", "os.mkdir(engine.name)"
    ),
    "folder": Case("changed the current folder", "os.chdir('/')"),
    "stream": Case("replaced sys.stdout", "import io\nsys.stdout = io.StringIO()"),
    **{
        f"environment by {name}": Case(
            "RUN_TESTS_DEVICES differs",
            f"seen = {copy}",
            "assert engine.seen['CUDA_VISIBLE_DEVICES'] == '3'",
            config="devices = 3",
        )
        for name, copy in {
            "copy": "os.environ.copy()",
            "dict": "dict(os.environ)",
            "filter": "{k: v for k, v in os.environ.items() if k.startswith('CUDA')}",
        }.items()
    },
    "variable read": Case(
        "SLOT differs",
        "slot = os.environb.get(b'SLOT')",
        "assert engine.slot == b'0'",
        config='env = { SLOT = "{slot}" }',
    ),
    "temp folder": Case(
        "TMPDIR differs",
        "folder = tempfile.gettempdir()",
        "assert engine.folder == os.environ['TMPDIR']",
        config='env = { TMPDIR = "{tmp}" }',
    ),
    "variable written": Case(
        "CUDA_VISIBLE_DEVICES differs",
        "os.environ['CUDA_VISIBLE_DEVICES'] = ''",
        "assert os.environ['CUDA_VISIBLE_DEVICES'] == ''",
        config="devices = 3",
    ),
    "variable of a conftest": Case(
        "sets MODE",
        "mode = os.environ.get('MODE')",
        "assert engine.mode == 'test'",
        conftest="import os\nos.environ['MODE'] = 'test'",
    ),
    "variable for native code": Case(
        "OMP_NUM_THREADS differs", "import psutil", config='env = { OMP_NUM_THREADS = "1{slot}" }'
    ),
    "variable for the loader": Case(
        "LD_LIBRARY_PATH differs", "", config='env = { LD_LIBRARY_PATH = "{tmp}" }'
    ),
}


def write(suite, case):
    suite.configure(f'preload = ["engine"]\n{case.config}')
    source = f"{IMPORTS}import engine\ndef test_it(): {case.test}"
    suite.write({"engine.py": IMPORTS + case.engine, "conftest.py": case.conftest})
    return suite.write({f"test_{name}.py": source for name in "ab"})


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_auto_spawns_in_doubt_and_says_why(suite, case):
    run = write(suite, case).run()
    assert run.code == 0 and run.launchers == {"spawn"}
    assert run.out.count(case.why) == 1


def test_what_a_fork_cannot_tell_from_a_new_interpreter_still_forks(suite):
    engine = (
        "import logging, multiprocessing\n"
        "subprocess.run(['true'])\n"
        "tempfile.TemporaryDirectory().cleanup()\n"
        "os.makedirs('.', exist_ok=True)\n"
        "logging.getLogger().warning('loaded')\n"
        "os.get_exec_path(os.environ)\n"
        "signal.signal(signal.SIGUSR1, print)\n"
        "os.environ.setdefault('MODE', 'test')\n"
    )
    case = Case("", engine, "os.mkdir(str(random.random()))", "devices = 3", "import engine")
    run = write(suite, case).run()
    assert run.code == 0 and run.launchers == {"fork"}


def test_a_plugin_is_held_to_the_same(suite):
    write(suite, CASES["temporary directory"]).configure("jobs = 1")
    run = suite.run("--", "-p", "engine", env={"PYTHONPATH": "."})
    assert run.code == 0 and "because a plugin made or rewrote" in run.out


def test_fork_forks_in_doubt_and_says_so(suite):
    run = write(suite, CASES["pipe"]).run("--start=fork")
    assert run.launchers == {"fork"} and "forking as asked, although" in run.out


@pytest.mark.parametrize(("ini", "code"), [("filterwarnings = error", 1), ("", 0)])
def test_a_preloads_warning_counts_as_it_does_in_pytest(suite, ini, code):
    write(suite, Case("", "import warnings\nwarnings.warn('old engine')"))
    run = suite.configure(pytest=ini).run()
    assert (run.code, bool(suite.pytest().code)) == (code, bool(code))
    assert "UserWarning: old engine" in run.out


@pytest.mark.parametrize(
    ("module", "seed", "draw"),
    [
        ("numpy", "numpy.random.seed(0)", "numpy.random.random()"),
        pytest.param(
            "torch", "torch.manual_seed(0)", "torch.rand(1).item()", marks=pytest.mark.heavy
        ),
    ],
)
def test_a_librarys_generator_is_fresh_unless_the_preload_seeded_it(suite, module, seed, draw):
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    test = f"import events, {module}; events.note('draws', {draw})"
    plain = write(suite, Case("", f"import {module}, {module}.random", test)).run()
    assert plain.launchers == {"fork"} and len(set(suite.lines("draws"))) == 2
    seeded = write(suite, Case("", f"import {module}\n{seed}", test)).run()
    assert seeded.launchers == {"spawn"} and len(set(suite.lines("draws")[2:])) == 1


@needs("gcc")
@pytest.mark.parametrize(("at_import", "launcher"), [("", "fork"), ("work()", "spawn")])
def test_openmps_pool_does_not_outlive_a_fork(suite, at_import, launcher):
    source = """
        int work(void) {
            int threads = 0;
            #pragma omp parallel num_threads(2) reduction(+:threads)
            threads += 1;
            return threads;
        }
    """
    command = ["gcc", "-fopenmp", "-shared", "-fPIC", "work.c", "-o", "work.so"]
    subprocess.run(command, cwd=suite.write({"work.c": source}).root, check=True)
    engine = f"work = ctypes.CDLL('./work.so').work\n{at_import}"
    run = write(suite, Case("", engine, "assert engine.work() == 2")).run("--timeout=20")
    assert run.code == 0 and run.launchers == {launcher}

"""Crashes and hangs in a small C library, by the real command."""

import importlib.util
import os
import subprocess
import sys

import pytest

from harness import COMMAND, needs

pytestmark = [
    pytest.mark.e2e,
    needs("cc"),
    pytest.mark.skipif(not importlib.util.find_spec("pystack"), reason="needs pystack"),
]

SOURCE = r"""
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
void write_to_null(void) { *(volatile int *)0 = 1; }
void launch_kernel(void) { write_to_null(); }
void give_up(void) { abort(); }
void *stream_callback(void *unused) { *(volatile int *)0 = 1; return 0; }
void crash_in_a_thread(void) { pthread_t t; pthread_create(&t, 0, stream_callback, 0); pause(); }
int descend(int n) { volatile char page[4096]; page[0] = n; return descend(n + 1) + page[0]; }
void wait_for_device(void) { for (;;) pause(); }
void wait_until_a_signal(void) { pause(); }
void *poll_queue(void *unused) { wait_for_device(); return 0; }
void start_pollers(void) { pthread_t t; for (int i = 3; i--;) pthread_create(&t, 0, poll_queue, 0); }
static sigjmp_buf back;
static void recover(int number) { siglongjmp(back, 1); }
int probe_memory(void) {
    void (*before)(int) = signal(SIGSEGV, recover);
    int has_faulted = sigsetjmp(back, 1);
    if (!has_faulted) write_to_null();
    signal(SIGSEGV, before);
    return has_faulted;
}
"""
BINDING = """
import ctypes, os
path = os.path.join(os.path.dirname(__file__), "libdevice.so")
lib, lib_with_the_gil = ctypes.CDLL(path), ctypes.PyDLL(path)
def abort(): lib.give_up()
def hang(): lib.wait_for_device()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "libdevice.so"
    command = ["cc", "-g", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", path]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return path.read_bytes()


@pytest.fixture
def suite(suite, library):
    return suite.write({"libdevice.so": library, "device.py": BINDING})


def test_a_fatal_signal_names_the_users_own_function(suite):
    crashes = """
        from device import lib
        def test_segv(): lib.launch_kernel()
        def test_abort(): lib.give_up()
        def test_unknown_thread(): lib.crash_in_a_thread()
        def test_overflow(): lib.descend(0)
        def test_handled_by_itself(): assert lib.probe_memory()
    """
    run = suite.write({"test_a.py": crashes}).run()
    assert {name: test["message"] for name, test in run.tests.items()} == {
        "test_segv": "killed by SIGSEGV in write_to_null",
        "test_abort": "killed by SIGABRT in give_up",
        "test_unknown_thread": "killed by SIGSEGV in stream_callback",
        "test_overflow": "killed by SIGSEGV in descend",
        "test_handled_by_itself": "",
    }
    lines = [line.split()[:2] for line in run.tests["test_segv"]["detail"].splitlines()[3:]]
    assert [line[0] for line in lines] == ["Native", "Native", "File"]
    assert lines[1][1] == "launch_kernel"
    assert len(run.tests["test_overflow"]["detail"].splitlines()) < 10
    assert run.out.count("1x crashed: killed by SIGSEGV in") == 3


def test_a_child_that_a_signal_killed_is_named_in_a_failure_alone(suite):
    children = """
        import multiprocessing, subprocess, pytest, device
        from concurrent.futures import ProcessPoolExecutor
        @pytest.mark.parametrize("method", ["fork", "spawn"])
        def test_executor(method):
            with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                pool.submit(device.abort).result()
        def test_program(): assert not subprocess.call(["sh", "-c", "kill -SEGV $$"])
        def test_expected():
            child = multiprocessing.get_context("fork").Process(target=device.abort)
            child.start(), child.join()
            assert child.exitcode == -6
    """
    tests = suite.write({"test_a.py": children}).run().tests
    for method in ("fork", "spawn"):
        assert (
            "a child was killed by SIGABRT in give_up"
            in tests[f"test_executor[{method}]"]["message"]
        )
    assert "sh -c kill -SEGV $$ (pid" in tests["test_program"]["detail"]
    assert (tests["test_expected"]["outcome"], tests["test_expected"]["detail"]) == ("passed", "")


def test_a_timeout_shows_every_thread_and_ends_only_the_tests_own_children(suite):
    hangs = """
        import multiprocessing, subprocess, pytest, device
        @pytest.fixture(scope="module")
        def server():
            with subprocess.Popen(["sleep", "1000"]) as process:
                yield process
                process.kill()
        @pytest.mark.timeout(1, func_only=True)
        def test_join(server):
            child = multiprocessing.get_context("fork").Process(target=device.hang)
            child.start(), child.join()
        def test_the_server_lives(server): assert server.poll() is None
    """
    native = """
        import pytest, device
        @pytest.mark.timeout(0.5, func_only=True)
        def test_interrupted(): device.lib.wait_until_a_signal()
        @pytest.mark.timeout(0.5, func_only=True)
        def test_stuck(): device.lib.start_pollers(), device.lib_with_the_gil.wait_for_device()
    """
    suite.configure('on-hang = ["echo", "on-hang saw", "{pid}"]')
    run = suite.write({"test_a.py": hangs, "test_b.py": native}).run("--grace", 2, "-j2")
    join, interrupted, stuck = (
        run.tests[f"test_{name}"]["detail"] for name in ("join", "interrupted", "stuck")
    )
    assert "Native wait_for_device" in join and "=== sleep 1000 (pid" in join
    assert run.outcomes["test_the_server_lives"] == "passed"
    assert run.files["test_a.py"]["fault"] is None
    assert "Native wait_until_a_signal" in interrupted
    assert "holds the GIL" in stuck and "3 threads alike" in stuck
    assert all("on-hang saw" in detail for detail in (join, interrupted, stuck))


def test_on_crash_finds_the_process_and_its_artifacts_are_kept_unless_it_was_green(suite):
    writes = (
        "import os, device\ndef test_{}():\n open(os.environ['RUN_TESTS_ARTIFACTS'] + '/dump', 'w')"
    )
    suite.write(
        {"test_a.py": writes.format("a") + "; device.abort()", "test_b.py": writes.format("b")}
    )
    suite.configure('on-crash = ["cp", "/proc/{pid}/status", "{artifacts}"]')
    run = suite.run("--junit-xml", "junit.xml")
    crashed, green = (run.files[f"test_{name}.py"]["attempts"][0] for name in "ab")
    assert [file["name"] for file in crashed["artifact_files"]] == ["dump", "status"]
    assert "stopped" in suite.read(crashed["artifacts"] + "/status")
    assert not green["artifacts"] and len(list(suite.root.glob("**/*.artifacts"))) == 1
    assert "status" in run.out and "[[ATTACHMENT|" in suite.read("junit.xml")


def test_a_reader_that_fails_leaves_the_python_stack_and_says_why(suite):
    suite.write({"broken/pystack/__init__.py": "raise ImportError('no libdw')"})
    suite.write({"test_a.py": "import device\ndef test_a(): device.abort()"})
    test = suite.run(env={"PYTHONPATH": str(suite.root / "broken")}).tests["test_a"]
    assert test["message"] == "killed by SIGABRT"
    assert "in test_a" in test["detail"]
    assert "No native stack: the reader failed" in test["detail"]


@needs("setpriv")
def test_a_user_without_the_right_to_trace_others_gets_stacks(suite):
    suite.write({"test_a.py": "import device\ndef test_a(): device.abort()"})
    drop = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-all"]
    command = drop * (os.geteuid() == 0)
    assert suite.run(command=[*command, COMMAND]).tests["test_a"]["function"] == "give_up"


def test_a_sanitizers_report_is_whole(suite):
    runtime = subprocess.getoutput("cc -print-file-name=libasan.so")
    if not runtime.startswith("/"):
        pytest.skip("needs AddressSanitizer")
    suite.configure(f'env = {{ LD_PRELOAD = "{runtime}", ASAN_OPTIONS = "detect_leaks=0" }}')
    run = suite.write(
        {"test_a.py": "import device\ndef test_a(): device.lib.launch_kernel()"}
    ).run()
    assert run.outcomes == {"test_a": "crashed"}
    assert "AddressSanitizer: SEGV" in run.out and "write_to_null" in run.out


@needs("mpirun")
def test_a_timeout_shows_each_rank(suite):
    body = "import pytest, device\n@pytest.mark.timeout(1, func_only=True)\ndef test_a(): device.hang()"
    wrapper = "mpirun --allow-run-as-root --oversubscribe -n 2"
    run = suite.write({"test_a.py": body}).run("--wrapper", wrapper, "--grace", 0.5)
    detail = run.tests["test_a"]["detail"]
    assert "=== rank 0 (pid" in detail and "1 more alike" in detail
    assert "Native wait_for_device" in detail


@needs("gdb")
def test_the_printed_command_runs_under_gdb(suite):
    suite.configure('env = { DEVICE = "0" }')
    run = suite.write(
        {"test_a.py": "import device\ndef test_a(): device.lib.launch_kernel()"}
    ).run()
    line = run.out.partition("under gdb: ")[2].splitlines()[0]
    assert sys.executable in line or " python" in line
    assert "write_to_null () at" in suite.shell(f"gdb -batch -ex run -ex bt --args {line}").text

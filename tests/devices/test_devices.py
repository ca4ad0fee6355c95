"""Leases, masks and health checks, with real processes and made-up devices."""

import pytest

from harness import PASSING, wait_until

pytestmark = pytest.mark.e2e

LOCKS_ITS_IDS = """
    import fcntl, os, time, pytest, events
    {marker}
    def test_{name}():
        ids = [*filter(None, os.environ["RUN_TESTS_DEVICES"].split(","))]
        assert len(ids) == {count} and os.environ["CUDA_VISIBLE_DEVICES"] == ",".join(ids)
        for name in ids:
            # Held until this process ends, so a second lease of the id fails here.
            fcntl.flock(os.open(f"device-{{name}}", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
"""
OVER_DEVICES = """
    import os, pytest, events, testlanes
    @pytest.mark.parametrize("device", {})
    def test_on(device): events.note("ran", [device, os.environ.get("CUDA_VISIBLE_DEVICES")])
    def test_plain(): pass
"""
CRASHES = "import os\ndef test_crash(): os.abort()\n"


def devices_of(run):
    return {path: [it["devices"] for it in file["attempts"]] for path, file in run.files.items()}


def test_no_device_is_leased_twice_even_between_two_runs(suite, start):
    for n, count in enumerate([1, 2, 1, 3, 0, 1, 2, 1]):
        marker = f"@pytest.mark.device_count({count})" if count != 1 else ""
        suite.write({f"test_{n}.py": LOCKS_ITS_IDS.format(marker=marker, name=n, count=count)})
    processes = [suite.start(start, "--devices", pool, "-j4") for pool in ("4-6", "6,5,4")]
    runs = [suite.finish(process) for process in processes]
    assert [run.code for run in runs] == [0, 0]
    assert "pool utilisation" in runs[0].out and "4,5,6" in runs[0].out


def test_a_marker_counts_however_it_got_there_and_only_on_selected_tests(suite):
    hook = """
        import pytest
        def pytest_itemcollected(item):
            if "wide" in item.name: item.add_marker(pytest.mark.device_count(n=3))
    """
    big = "\n    @pytest.mark.device_count(4)\n    def test_big(): pass"
    suite.write(
        {"conftest.py": hook, "test_a.py": LOCKS_ITS_IDS.format(marker="", name="wide", count=3)}
    )
    suite.write({"test_b.py": LOCKS_ITS_IDS.format(marker="", name="small", count=1) + big})
    run = suite.run("--devices", "0-3", "-k", "not big", "--", "--strict-markers")
    assert (run.code, run.outcomes) == (0, {"test_wide": "passed", "test_small": "passed"})


def test_a_need_larger_than_the_pool_names_the_test(suite):
    source = "import pytest\n@pytest.mark.device_count(3)\ndef test_big(): pass\n" + PASSING
    run = suite.write({"test_a.py": source}).run("--devices", "0,1")
    assert (run.code, run.outcomes) == (1, {"test_big": "error", "test_ok": "passed"})
    assert "needs 3 devices" in run.out
    assert suite.run("--devices", "0,1", "--devices-per-process", "3").code == 2


def test_placeholders_and_device_env(suite, start):
    suite.configure("""
        devices = "GPU-ab12,7"
        devices-per-process = 2
        device-env = ["NPU_IDS"]
        pytest-args = ["--device", "{devices}", "--out", "{tmp}"]
        env = { FACTS = "{{{device_count}}} {slot}", HOME = "{tmp}" }
    """)
    conftest = (
        "def pytest_addoption(parser): parser.addoption('--device'); parser.addoption('--out')"
    )
    source = """
        import os
        def test_it(pytestconfig):
            assert pytestconfig.option.device == os.environ["NPU_IDS"] == "GPU-ab12,7"
            assert os.environ["FACTS"] == "{2} 0" and "CUDA_VISIBLE_DEVICES" not in os.environ
            assert os.listdir(os.environ["HOME"]) == [] and pytestconfig.option.out == os.environ["HOME"]
    """
    run = suite.write({"conftest.py": conftest, "test_a.py": source}).run(start)
    assert run.code == 0 and "spawning" not in run.out


def test_processes_can_share_a_device(suite):
    source = "import events\ndef test_it(): events.signal('{}'); events.wait_for('{}')"
    suite.write({"test_a.py": source.format("a", "b"), "test_b.py": source.format("b", "a")})
    run = suite.run("--devices", "5", "--processes-per-device", "2")
    assert devices_of(run) == {"test_a.py": [["5"]], "test_b.py": [["5"]]}


def test_a_waiting_run_says_for_whom_and_a_killed_runners_lease_frees_itself(suite):
    holds = "import time, events\ndef test_a(): events.signal('holding'); time.sleep(1000)"
    suite.write({"test_a.py": holds, "test_b.py": PASSING})
    holder = suite.start("--devices", "0", "test_a.py")
    suite.wait_for("holding")
    waiter = suite.start("--devices", "0", "test_b.py")
    line = next(line for line in waiter.stdout if "waiting" in line)
    assert f"device 0 is held by run-tests (pid {holder.pid})" in line
    holder.kill()
    assert suite.finish(waiter).code == 0
    wait_until(lambda: not suite.processes())


@pytest.mark.parametrize(
    ("env", "tool", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "3,1"}, "seq 0 3", ["3", "1"]),
        ({}, "echo 0; echo 1", ["0", "1"]),
        ({"CUDA_VISIBLE_DEVICES": ""}, "echo 0", "hides them"),
        ({}, "echo no driver; exit 9", "no driver"),
        ({}, "sleep 1000", "did not end within"),
    ],
)
def test_auto(suite, env, tool, expected):
    suite.configure(f"command-timeout = {1 if 'sleep' in tool else 60}")
    suite.write({"test_a.py": PASSING, "bin/nvidia-smi": f"#!/bin/sh\n{tool}"})
    (suite.root / "bin/nvidia-smi").chmod(0o755)
    run = suite.run(
        "--devices", "auto", env=env | {"PATH": f"{suite.root}/bin:{suite.env['PATH']}"}
    )
    if isinstance(expected, list):
        assert run.results["devices"] == expected and "2 jobs" in run.out
    else:
        assert run.code == 2 and expected in run.err


def test_the_usual_mask_selects_nothing_away(suite):
    source = OVER_DEVICES.format('["cpu", "cuda:0", "cuda:1"]')
    check = "\n    def test_env(): assert os.environ['RUN_TESTS_DEVICE_MASK'] == '110'"
    run = suite.write({"test_a.py": source + check}).run(env={"ISAACLAB_TEST_DEVICES": "110"})
    assert [*run.outcomes.values()] == ["passed"] * 5


def test_a_shard_mask_deselects_and_counts(suite):
    suite.write({"test_a.py": OVER_DEVICES.format('["cpu", "cuda", "cuda:1", "cuda:2", "cuda:5"]')})
    run = suite.write({"test_b.py": PASSING}).run("--device-mask", "0010X")
    assert (run.code, [*run.outcomes]) == (0, ["test_on[cuda:1]", "test_on[cuda:5]"])
    assert "5 deselected by the device mask" in run.out and run.statuses["test_b.py"] == "empty"
    assert suite.run("--device-mask", "00001").code == 5
    assert suite.run("--device-mask", "1X1").code == 2


def test_a_shard_mask_spreads_files_over_the_pools_active_devices(suite):
    source = OVER_DEVICES.format("testlanes.active_devices()")
    suite.write({"test_a.py": source, "test_b.py": source})
    run = suite.run("--device-mask", "00X", "--devices", "0-2")
    assert devices_of(run) == {"test_a.py": [["1"]], "test_b.py": [["2"]]}
    assert sorted(suite.lines("ran")) == ["['cuda:1', None]", "['cuda:2', None]"]


def test_a_bad_device_is_reset_before_it_is_used_again(suite):
    suite.configure("""
        device-check = ["sh", "-c", "echo check {devices} >> story; test -e healthy"]
        device-reset = ["sh", "-c", "echo reset {devices} >> story; touch healthy"]
    """)
    after = "import events\ndef test_after(): events.note('story', 'test')"
    spoils = "import os\ndef test_crash(): os.remove('healthy'); os.abort()\n"
    suite.write({"healthy": "", "test_a.py": spoils + after, "test_b.py": after}).run("--devices=2")
    assert suite.lines("story") == ["check 2", "check 2", "reset 2", "check 2", "test", "test"]


ON_A_BAD_CARD = "import os\ndef test_it(): assert os.environ['RUN_TESTS_DEVICES'] != '1'"


@pytest.mark.parametrize("options", [[], ["--isolate=slot"], ["--processes-per-device=2"]])
def test_a_card_that_is_bad_from_the_start_gets_no_test(suite, options):
    suite.configure('device-check = ["sh", "-c", "echo {devices} >> checks; test {devices} != 1"]')
    run = suite.write({f"test_{n}.py": ON_A_BAD_CARD for n in range(4)}).run(
        "--devices=0,1", *options
    )
    assert (run.code, sorted(suite.lines("checks"))) == (0, ["0", "1"])
    assert "device 1 was retired: it failed its check before its first use" in run.out


def test_a_pool_of_bad_cards_is_red(suite):
    run = (
        suite.configure('device-check = ["false"]')
        .write({"test_a.py": PASSING})
        .run("--devices=0,1")
    )
    assert (run.code, run.statuses) == (1, {"test_a.py": "not-run"})


@pytest.mark.parametrize(("source", "is_said"), [(ON_A_BAD_CARD, True), (CRASHES, False)])
def test_failures_on_only_one_device_of_several_are_pointed_out(suite, source, is_said):
    run = suite.write({"test_a.py": source, "test_b.py": source}).run("--devices=0,1")
    assert ("every failure of this run was on device 1" in run.out) == is_said


@pytest.mark.parametrize("check", ["false", "sleep 1000"])
def test_a_device_that_stays_bad_is_retired_and_the_file_moves_on(suite, check):
    suite.configure(
        f'device-check = ["sh", "-c", "test ! -e spoilt -o {{devices}} = 1 || {check}"]\ncommand-timeout = 1'
    )
    wide = "import pytest\n@pytest.mark.device_count(2)\ndef test_wide(): pass"
    spoils = "import os\ndef test_crash(): open('spoilt', 'w'); os.abort()\n"
    suite.write({"test_a.py": spoils + PASSING, "test_b.py": wide})
    run = suite.run("--devices", "0,1", "-j1")
    assert devices_of(run) == {"test_a.py": [["0"], ["1"]], "test_b.py": []}
    assert (run.code, run.outcomes["test_ok"], run.statuses["test_b.py"]) == (
        1,
        "passed",
        "not-run",
    )
    assert "device 0 was retired: it failed its check after test_a.py held it" in run.out


@pytest.mark.parametrize("pool", ["auto", "3-5", "1-3"])
def test_a_mask_counts_the_devices_as_the_process_sees_them(suite, pool):
    source = OVER_DEVICES.format("testlanes.active_devices(4)")
    suite.write({f"test_{name}.py": source for name in "abc"})
    run = suite.run("--device-mask=00X", "--devices", pool, env={"CUDA_VISIBLE_DEVICES": "2,3,4,5"})
    assert run.code == 0 and list(devices_of(run).values()) == [[["3"]], [["4"]], [["5"]]]
    assert sorted(suite.lines("ran")) == [f"['cuda:{n}', '2,3,4,5']" for n in (1, 2, 3)]


def test_a_mask_refuses_a_pool_that_the_process_cannot_see(suite):
    suite.write({"test_a.py": PASSING})
    run = suite.run("--device-mask=00X", "--devices=6,7", env={"CUDA_VISIBLE_DEVICES": "2,3"})
    assert run.code == 2 and "--devices auto" in run.err


def test_a_spread_file_cannot_lose_a_test_that_the_mask_selects(suite):
    source = OVER_DEVICES.format('["cuda:1"]')
    suite.write({"test_a.py": source, "test_b.py": source})
    run = suite.run("--device-mask=00X", "--devices=1,2")
    assert run.code == 1 and sorted(run.statuses.values()) == ["error", "passed"]

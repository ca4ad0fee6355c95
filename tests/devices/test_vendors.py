"""Pools, against stand-ins for the vendors' tools that print the documented formats."""

import fcntl
import json
import os
import sys

import pytest

from harness import COMMAND, PASSING, wait_until

pytestmark = pytest.mark.e2e

NVIDIA = """
    cards = [card.split(":") for card in os.environ.get("CARDS", "GPU-aaaa:A100 GPU-bbbb:A100").split()]
    taken = [[it.name, *it.read_text().split()] for it in pathlib.Path(ROOT).glob("memory/[0-9]*")]
    if ARGS == "-L":
        for index, (uuid, model) in enumerate(cards):
            print(f"GPU {index}: NVIDIA {model} (UUID: {uuid})")
            for number in range(2 if index == 0 and "MIG" in os.environ else 0):
                print(f"  MIG 3g.20gb     Device  {number}: (UUID: MIG-c{number})")
    elif "compute-apps" in ARGS:
        for pid, index, size in taken if "IN_CONTAINER" not in os.environ else ():
            print(f"{pid}, {cards[int(index)][0]}, {size}")
    else:
        for index, (uuid, model) in enumerate(cards):
            used = 300 + sum(int(size) for _, card, size in taken if card == str(index))
            known = {"index": index, "uuid": uuid, "name": model, "memory.total": 16384, "memory.used": used}
            print(", ".join(str(known[name]) for name in ARGS.split()[0].partition("=")[2].split(",")))
        pathlib.Path(ROOT, "readings").open("a").write(f"{len(taken)}\\n")
"""
AMD_LIST = [
    {
        "gpu": 0,
        "bdf": "0000:83:00.0",
        "uuid": "9fff74b9-0000-1000-8044-4a2f",
        "hip_id": 1,
        "hip_uuid": "GPU-9f44",
    },
    {
        "gpu": 1,
        "bdf": "0000:8b:00.0",
        "uuid": "b7ff74b9-0000-1000-80d1-8167",
        "hip_id": 0,
        "hip_uuid": "GPU-b7d1",
    },
]
AMD_METRIC = [
    {
        "gpu": gpu,
        "mem_usage": {kind: {"value": size, "unit": "MB"} for kind in ("total_vram", "used_vram")},
    }
    for gpu, size in [(0, 1024), (1, 2048)]
]
TOOLS = {
    "nvidia-smi": NVIDIA,
    "amd-smi": f"""
    print("WARNING: User is missing the following required groups: render")
    print({json.dumps(AMD_LIST, indent=4)!r} if "list" in ARGS else {json.dumps({"gpu_data": AMD_METRIC})!r})
    """,
    "rocm-smi": """
    for n in range(2):
        lines = {"--showid": ["Device ID: 0x740f"], "--showuniqueid": [f"Unique ID: 0xab{n}"]}
        for line in lines.get(ARGS, ["VRAM Total Memory (B): 1073741824", "VRAM Total Used Memory (B): 0"]):
            print(f"GPU[{n}]\\t\\t: {line}")
    """,
    "npu-smi": """
    if ARGS == "info -m":
        print("\\tNPU ID    Chip ID    Chip Logic ID    Chip Name")
        for row in ["4 0 0 Ascend 310P3", "4 1 1 Ascend 310P3", "4 2 - Mcu"]:
            print("\\t" + row.replace(" ", "          ", 3))
    else:
        print("\\tDDR Capacity(MB)   : 0\\n\\tHBM Capacity(MB)   : 1024\\n\\tHBM Usage Rate(%)  : 5")
    """,
}
SHOWS = """
    import json, os, events
    def test_it():
        names = [name for name in os.environ if "VISIBLE" in name or name in ("CUDA_DEVICE_ORDER", "SIZE")]
        events.note("seen", json.dumps({name.removesuffix("_VISIBLE_DEVICES"): os.environ[name] for name in names}))
"""
HOLDS = "import events\ndef test_it(): events.signal('holding'); events.wait_for('go')"
GIB = 2**30


def install(suite, tool):
    head = f"#!{sys.executable} -S\nimport os, pathlib, sys\nARGS = ' '.join(sys.argv[1:])\nROOT = {str(suite.root)!r}\nif True:"
    suite.write({f"bin/{tool}": (head + TOOLS[tool]).encode()})
    (suite.root / "bin" / tool).chmod(0o755)
    suite.env["PATH"] = f"{suite.root}/bin{os.pathsep}{suite.env['PATH']}"
    return suite


def seen(suite):
    return sorted(map(json.loads, suite.lines("seen")), key=str)


@pytest.mark.parametrize(
    ("tool", "env", "leases"),
    [
        (
            "nvidia-smi",
            {},
            [{"CUDA": n, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "SIZE": str(16 * GIB)} for n in "01"],
        ),
        ("amd-smi", {}, [{"ROCR": str(n), "HIP": "0", "SIZE": str((2 - n) * GIB)} for n in (0, 1)]),
        ("rocm-smi", {}, [{"ROCR": n, "HIP": "0", "SIZE": str(GIB)} for n in "01"]),
        ("npu-smi", {}, [{"ASCEND_RT": n, "SIZE": str(GIB)} for n in "01"]),
        (None, {"HIP": "2,3,-1,4"}, [{"HIP": n, "SIZE": "0"} for n in "23"]),
        (
            None,
            {"ROCR": "2,GPU-dead"},
            [{"ROCR": n, "HIP": "0", "SIZE": "0"} for n in ("2", "GPU-dead")],
        ),
        (
            None,
            {"ROCR": "6,7", "HIP": "0,1"},
            [{"HIP": n, "ROCR": "6,7", "SIZE": "0"} for n in "01"],
        ),
        (None, {"CUDA": "2,3", "HIP": "2,3"}, [{"CUDA": n, "HIP": n, "SIZE": "0"} for n in "23"]),
        (
            None,
            {"CUDA": "", "ASCEND_RT": "2,3"},
            [{"ASCEND_RT": n, "CUDA": "", "SIZE": "0"} for n in "23"],
        ),
    ],
)
def test_a_lease_goes_through_the_vendors_own_variable(suite, tool, env, leases):
    suite.configure('env = { SIZE = "{device_memory}" }').write(
        {"test_a.py": SHOWS, "test_b.py": SHOWS}
    )
    if tool:
        install(suite, tool)
    run = suite.run(
        "--devices=auto", env={f"{name}_VISIBLE_DEVICES": ids for name, ids in env.items()}
    )
    assert run.code == 0 and all(lease in seen(suite) for lease in leases)


def test_ascend_gets_its_ids_in_ascending_order(suite):
    options = ["--devices=auto", "--devices-per-process=3"]
    suite.write({"test_a.py": SHOWS}).run(*options, env={"ASCEND_RT_VISIBLE_DEVICES": "10,2,9"})
    assert seen(suite) == [{"ASCEND_RT": "2,9,10"}]


def test_mig_instances_stand_in_for_their_card(suite):
    run = (
        install(suite, "nvidia-smi")
        .write({"test_a.py": PASSING})
        .run("--devices=auto", env={"MIG": "1"})
    )
    assert sorted(run.results["devices"]) == ["1", "MIG-c0", "MIG-c1"]
    for pool in ("0,MIG-c1", "1,GPU-bb"):
        assert "are one card" in suite.run("--devices", pool, env={"MIG": "1"}).err


@pytest.mark.parametrize(
    ("first", "second", "env", "waits"),
    [
        ("1", "GPU-bbbb", {}, True),
        ("0", "1", {"CARDS": "GPU-cccc:A100 GPU-aaaa:A100"}, True),
        ("0", "0", {"CARDS": "GPU-cccc:A100"}, False),
        ("0", "MIG-c0", {"MIG": "1"}, True),
        ("1", "auto", {"CARDS": "GPU-aaaa:T4 GPU-bbbb:A100", "CUDA_VISIBLE_DEVICES": "0"}, True),
    ],
    ids=["index and UUID", "two indexes", "two containers", "MIG", "CUDA's own order"],
)
def test_a_card_is_locked_by_what_it_is(suite, first, second, env, waits):
    install(suite, "nvidia-smi").write({"test_a.py": HOLDS, "test_b.py": PASSING})
    holder = suite.start("--devices", first, "test_a.py")
    suite.wait_for("holding")
    other = suite.start("--devices", second, "test_b.py", env=env)
    line = next(line for line in other.stdout if "waiting" in line or line.startswith("passed"))
    suite.write({"go": ""})
    assert ("waiting" in line) == waits
    assert (suite.finish(holder).code, suite.finish(other).code) == (0, 0)


@pytest.mark.parametrize("name", ["1", "GPU-bbbb"])
def test_a_run_without_the_vendors_tool_is_kept_out_under_either_name(suite, name):
    holder = install(suite, "nvidia-smi").write({"test_a.py": HOLDS}).start("--devices=GPU-bb")
    suite.wait_for("holding")
    path = os.path.join(suite.env["RUN_TESTS_LOCK_DIR"], f"{name}.lock")
    with open(path, "r+") as lock:
        with pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        suite.write({"go": ""}).finish(holder)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        waiter = suite.start("--devices=1")
        assert next(line for line in waiter.stdout if "waiting" in line)
    assert suite.finish(waiter).code == 0


@pytest.mark.parametrize(
    ("visible", "is_said"), [("4,5", True), ("", True), ("0,-1,1", True), ("1,0", False)]
)
def test_a_pool_outside_the_callers_allocation_is_named(suite, visible, is_said):
    run = suite.write({"test_a.py": PASSING}).run(
        "--devices=0,1", env={"CUDA_VISIBLE_DEVICES": visible}
    )
    assert run.code == 0 and ("--devices auto keeps to that list" in run.out) == is_said


@pytest.mark.parametrize("has_tool", [True, False])
def test_a_mask_works_with_uuids(suite, has_tool):
    source = """
        import os, pytest, testlanes
        @pytest.mark.parametrize("device", testlanes.active_devices(2))
        def test_on(device): assert os.environ.get("CUDA_VISIBLE_DEVICES", "-bbbb").endswith("-bbbb")
    """
    if has_tool:
        install(suite, "nvidia-smi")
    run = suite.write({"test_a.py": source}).run("--devices=GPU-aaaa,GPU-bbbb", "--device-mask=00X")
    assert (run.outcomes, run.results["devices"]) == ({"test_on[cuda:1]": "passed"}, ["GPU-bbbb"])


@pytest.mark.parametrize("config", ["", "device-env = []"])
def test_a_run_inside_a_test_uses_its_lease(suite, config):
    outer = f"import subprocess\ndef test_it(): subprocess.run([{COMMAND!r}, '--devices=auto', 'inner.py'], check=True)"
    inner = "import os\ndef test_it(): assert os.environ['RUN_TESTS_DEVICES'] == '1'"
    install(suite, "nvidia-smi").configure(config).write({"test_a.py": outer, "inner.py": inner})
    assert suite.run("--devices=1", "--timeout=60").code == 0


def test_a_command_that_is_not_there_is_named_at_the_start(suite):
    suite.configure('device-check = ["./absent"]\ndevice-reset = ["true"]\non-hang = ["no-spy"]')
    out = suite.write({"test_a.py": PASSING}).run("--devices=0").out.partition("passed")[0]
    assert "device-check command ./absent" in out and "no-spy" in out and "device-reset" not in out


def test_a_file_system_without_locks_is_named(suite):
    patch = "import errno, fcntl\ndef refuse(*_): raise OSError(errno.ENOLCK, 'No locks available')\nfcntl.flock = refuse"
    suite.write({"test_a.py": PASSING, "patch/sitecustomize.py": patch})
    env = {"PYTHONPATH": str(suite.root / "patch")}
    run = suite.run("--devices=0", env=env)
    assert run.code == 2 and "cannot lock files" in run.text and "RUN_TESTS_LOCK_DIR" in run.text
    assert suite.run("--split", env=env).code == 0


TAKES = """
    import os, pathlib, pytest, events
    def readings(): return (events.HERE / "readings").read_text().count("1")
    @pytest.mark.device_memory("2G")
    def test_it():
        before = readings()
        events.signal("taken", "0 {}")
        taken = (events.HERE / "taken").rename(f"memory/{{os.getpid()}}")
        while readings() < before + 2: events.time.sleep(0.01)
        {}
"""


@pytest.mark.parametrize("env", [{}, {"IN_CONTAINER": "1"}], ids=["by pid", "by card"])
def test_memory_that_was_not_declared_or_given_back_is_named(suite, env):
    install(suite, "nvidia-smi").write(
        {"memory/keep": "", "test_a.py": TAKES.format(3072, "taken.unlink()")}
    )
    suite.write({"test_b.py": TAKES.format(1024, "pass")})
    run = suite.run("--devices=0", "-j1", env=env)
    peaks = [file["attempts"][0]["peak_device_memory"] for file in run.files.values()]
    assert (run.code, peaks) == (0, [3 * GIB, GIB])
    assert "test_a.py took 3.0G, more than the 2.0G" in run.out and "test_b.py took" not in run.out
    assert run.out.count("not given back") == 1 and "on device 0, after test_b.py" in run.out


# The stand-in for the tool takes each file in `memory` for a process that holds a card's memory.
LEAVES = "import os, events\ndef test_it(): events.signal('left', f\"{{os.environ['RUN_TESTS_DEVICES']}} 4096\"); os.rename('left', f'memory/{}')"
AFTER = "import events\ndef test_it(): assert not list(events.HERE.glob('memory/[0-9]*'))"


def test_the_next_process_waits_until_the_memory_is_back(suite):
    install(suite, "nvidia-smi").configure("device-free-timeout = '10m'")
    suite.write({"memory/keep": "", "test_a.py": LEAVES.format(7), "test_b.py": AFTER})
    process = suite.start("--devices=0")
    assert any("has not got its memory back since test_a.py" in line for line in process.stdout)
    (suite.root / "memory/7").unlink()
    assert suite.finish(process).code == 0


def test_other_cards_go_on_meanwhile(suite):
    install(suite, "nvidia-smi").configure("device-free-timeout = '10m'")
    suite.write({"memory/keep": "", "test_a.py": LEAVES.format(7)})
    run = suite.write({f"test_{name}.py": PASSING for name in "bcd"}).run("--devices=0,1", "-j1")
    assert [file["attempts"][0]["devices"] for file in run.files.values()] == [["0"], *[["1"]] * 3]


def test_after_the_wait_the_holder_is_named_and_the_card_is_checked(suite):
    suite.configure("device-free-timeout = 1.5\ndevice-check = ['sh', '-c', 'echo >> checks']")
    grows = f"def test_it(): open('memory/{os.getpid()}', 'w').write('0 8000')"
    suite.write({"memory/keep": "", "test_a.py": LEAVES.format(os.getpid()), "test_b.py": grows})
    run = install(suite, "nvidia-smi").write({"test_c.py": PASSING}).run("--devices=0")
    assert (
        f"still lacks 4.0G, 1.5s after test_a.py ended: it is held by pid {os.getpid()} ("
        in run.out
    )
    # That process is someone else's, so its growth costs no more waits.
    assert (run.code, run.out.count("still lacks"), len(suite.lines("checks"))) == (0, 1, 2)


def test_a_holder_that_the_tool_cannot_name_costs_two_waits_at_most(suite):
    install(suite, "nvidia-smi").configure("device-free-timeout = 0.1")
    suite.write({"memory/keep": ""} | {f"test_{n}.py": LEAVES.format(n) for n in range(1, 5)})
    run = suite.run("--devices=0", env={"IN_CONTAINER": "1"})
    assert run.out.count("names no process that holds it") == 2 and "No later file waits" in run.out


@pytest.mark.parametrize("tool", ["amd-smi", "rocm-smi"])
@pytest.mark.parametrize(("vram", "size"), [(512, 64 * GIB), (8192, 8 * GIB)], ids=["APU", "card"])
def test_an_apus_size_is_not_its_carve_out(suite, monkeypatch, tool, vram, size):
    pools = {"vram": vram, "gtt": 65536}
    usage = {f"total_{name}": {"value": it, "unit": "MB"} for name, it in pools.items()}
    lines = [f"GPU[0]\t: {name.upper()} Total Memory (B): {it << 20}" for name, it in pools.items()]
    text = json.dumps([{"gpu": 0, "mem_usage": usage}]) if tool == "amd-smi" else "\n".join(lines)
    monkeypatch.setitem(TOOLS, tool, f" print({text!r})")
    install(suite, tool).configure('env = { SIZE = "{device_memory}" }').write({"test_a.py": SHOWS})
    assert suite.run("--devices=auto").code == 0 and seen(suite)[0]["SIZE"] == str(size)


NEEDS = """
    import os, pytest, events
    {}
    def test_it():
        events.note("log", f"+ {{os.environ['SIZE']}}")
        events.signal(__name__)
        {}
        events.note("log", f"- {{os.environ['SIZE']}}")
"""


@pytest.mark.parametrize("isolate", ["file", "slot"])
def test_files_share_a_card_while_their_needs_fit(suite, isolate):
    meet = "[events.wait_for(f'test_{name}') for name in 'abc']"
    for name, size in zip("abcde", ["3G", "3G", "3G", "9G", ""], strict=True):
        marker = size and f"@pytest.mark.device_memory({size!r})"
        suite.write({f"test_{name}.py": NEEDS.format(marker, meet if size == "3G" else "pass")})
    suite.configure('env = { SIZE = "{device_memory}" }')
    run = suite.run("--devices=0", "--device-memory=10G", f"--isolate={isolate}", "--timeout=60")
    load, loads = 0, []
    for line in suite.lines("log"):
        loads.append(load := load + int(line.replace(" ", "")) // GIB)
    assert run.code == 0 and max(loads) == 10 and "3 jobs" in run.out


def test_a_need_counts_however_it_got_there_and_one_too_large_is_an_error(suite):
    conftest = """
        import pytest
        def pytest_itemcollected(item):
            item.add_marker(pytest.mark.device_memory({"test_ok": "1G"}.get(item.name, "11G")))
    """
    suite.write({"conftest.py": conftest, "test_a.py": PASSING + "def test_big(): pass"})
    run = suite.run("--devices=0", "--device-memory=10G", "--", "--strict-markers")
    assert run.outcomes == {"test_ok": "passed", "test_big": "error"} and "needs 11G" in run.out
    assert run.files["test_a.py"]["attempts"][0]["device_memory"] == GIB


def test_a_size_that_is_none_is_named(suite):
    suite.write({"test_a.py": "import pytest\n@pytest.mark.device_memory('six')\n" + PASSING})
    run = suite.run("--devices=0")
    assert run.code == 1 and "device_memory takes one size" in run.out


@pytest.mark.parametrize("isolate", ["file", "slot"])
def test_a_reset_waits_for_the_cards_other_processes(suite, isolate):
    suite.configure("""
        device-check = ["sh", "-c", "test ! -e running || (touch checked; test -e healthy)"]
        device-reset = ["sh", "-c", "echo reset >> story; touch healthy"]
    """)
    crashes = "import os, events\ndef test_it(): events.wait_for('running'); os.abort()"
    lasts = "import events\ndef test_it():\n events.signal('running'); events.wait_for('go'); events.note('story', 'ended')"
    suite.write({"test_a.py": crashes, "test_b.py": lasts})
    process = suite.start("--devices=0", "--processes-per-device=2", f"--isolate={isolate}")
    suite.wait_for("checked")
    wait_until(lambda: not [it for it in suite.processes() if it.name() == "sh"])
    suite.write({"go": ""}).finish(process)
    assert suite.lines("story") == ["ended", "reset"]


def test_a_run_inside_a_test_has_only_that_tests_memory(suite):
    marked = "import pytest, subprocess\n@pytest.mark.device_memory('{}')\ndef test_it(): {}"
    inner = f"assert subprocess.run([{COMMAND!r}, '--devices=auto', 'inner.py']).returncode == 1"
    suite.write({"test_a.py": marked.format("2G", inner), "inner.py": marked.format("8G", "pass")})
    assert install(suite, "nvidia-smi").run("--devices=0").code == 0


def test_what_the_tool_does_not_know(suite):
    install(suite, "nvidia-smi").write({"test_a.py": PASSING, "test_b.py": PASSING})
    run = suite.run("--devices=0,1,7", env={"CARDS": "[N/A]:A100 [N/A]:A100"})
    assert "is held by" not in run.out and "nvidia-smi knows no device 7" in run.out
    hidden = {"ROCR_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "0"}
    assert "ROCR_VISIBLE_DEVICES hides them" in suite.run("--devices=auto", env=hidden).err

"""The memory budget: with small budgets, and stand-ins for the cgroup's files."""

import random

import pytest

from testlanes.model.plan import Worker
from testlanes.runner.scheduler import Need, Scheduler
from testlanes.system import cgroups

M = 2**20
# The first time, each holds its memory until the other has had to go, or has finished.
HOG = """
    from events import first_time, note, signal, wait_for
    def test_once(): assert not first_time("{name} failed") or "{name}" == "a"
    def test_it():
        note("ran", "{name}")
        is_first = first_time("{name} began")
        if is_first: wait_for("a began"), wait_for("b began")
        held = b"x" * 150 * 2**20
        if is_first and "{name}" == "b": wait_for("never")
        if is_first: wait_for("evicted")
"""


def stand_in(folder, version, limit, usage, kills=0):
    own, names = (
        folder / "memory" if version == 1 else folder,
        (cgroups._V1, cgroups._V2)[version - 1],
    )
    for place, its_limit in (
        (own / "job", limit),
        (own / "job/step", 2**62 if version == 1 else "max"),
    ):
        place.mkdir(parents=True, exist_ok=True)
        (place / names.limit).write_text(f"{its_limit}\n")
        (place / names.usage).write_text(f"{usage}\n")
        (place / "memory.stat").write_text(f"anon 1\n{names.prefix}inactive_file {M}\n")
        (place / names.events).write_text(f"oom 7\noom_kill {kills}\n")
    (folder / "own").write_text(
        "4:cpu,memory:/job/step\n0::/" if version == 1 else "0::/job/step\n"
    )


@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_cgroup_counts_and_its_cache_is_free(tmp_path, monkeypatch, version):
    stand_in(tmp_path, version, limit=500 * M, usage=100 * M, kills=3)
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "own")
    assert (cgroups.memory_left(), cgroups.oom_kills()) == (401 * M, 3)


@pytest.mark.parametrize("seed", range(20))
def test_known_peaks_stay_within_the_budget_and_all_run(seed):
    rng, scheduler = random.Random(seed), Scheduler({})
    scheduler.add_worker(Worker(slots=6, memory_budget=1000))
    peaks = {number: rng.choice([50, 300, 700, 1500]) for number in range(30)}
    for number, peak in peaks.items():
        scheduler.submit(Need(reservation=number, host_memory=peak))
    running, most = [], 0
    for _ in peaks:
        while placement := scheduler.place_next():
            running.append(placement.reservation)
        assert len(running) == 1 or sum(map(peaks.get, running)) <= 1000
        most = max(most, len(running))
        scheduler.finish(running.pop(rng.randrange(len(running))))
    assert most > 1


def test_what_is_in_use_now_counts_too():
    scheduler = Scheduler({})
    scheduler.add_worker(Worker(slots=2, memory_budget=1000))
    for number in range(2):
        scheduler.submit(Need(reservation=number, host_memory=100))
    assert scheduler.place_next()
    scheduler.note_memory("", 1000, {0: 950})
    assert not scheduler.place_next()


@pytest.mark.e2e
def test_the_youngest_makes_room_and_the_next_run_needs_no_such_stop(suite):
    suite.write({f"test_{name}.py": HOG.format(name=name) for name in "ab"})
    # Both start at once, so the plan's order does not say which is the younger.
    suite.configure("[[override]]\nfiles = ['test_b.py']\nstart = 'spawn'")
    process = suite.start("-j2", "--memory-budget=300M")
    assert any("test_b.py was stopped at" in line for line in process.stdout)
    suite.write({"evicted": ""})
    run = suite.finish(process)
    assert sorted(suite.lines("ran")) == ["a", "b", "b"]
    assert [[test["outcome"] for test in it["tests"]] for it in run.files.values()] == [
        ["passed", "passed"],
        ["failed", "passed"],
    ]
    again = suite.run("-j2", "--memory-budget=300M")
    first, second = sorted(
        (it["attempts"][0] for it in again.files.values()), key=lambda it: it["started"]
    )
    assert again.code == 0 and first["started"] + first["duration"] <= second["started"]


@pytest.mark.e2e
def test_a_process_that_is_evicted_as_it_crashes_has_crashed(suite):
    grows = """
        import psutil
        from events import HERE, wait_for
        def test_grows():
            wait_for("is held")
            other = psutil.Process(int((HERE / "pid").read_text()))
            held = b"x" * 200 * 2**20
            other.wait()
    """
    crashes = """
        import ctypes, os
        from events import first_time, signal
        def test_crashes():
            if first_time("has crashed"):
                signal("pid", os.getpid())
                held = b"x" * 100 * 2**20
                ctypes.string_at(0)
    """
    # It holds the dying process until that is gone.
    holds = 'touch "is held"; while kill -0 $(cat pid); do sleep 0.02; done'
    suite.configure(
        f"[[override]]\nfiles = ['test_b.py']\nstart = 'spawn'\non-crash = ['sh', '-c', '{holds}']"
    )
    run = suite.write({"test_a.py": grows, "test_b.py": crashes}).run("-j2", "--memory-budget=300M")
    assert run.outcomes == {"test_grows": "passed", "test_crashes": "crashed"}
    assert "SIGSEGV" in run.tests["test_crashes"]["message"]


@pytest.mark.e2e
def test_a_file_that_is_alone_is_stopped_only_by_a_budget_that_was_given(suite):
    stand_in(suite.temp, 2, limit=100 * M, usage=99 * M)
    patch = f"import pathlib\nfrom testlanes.system import cgroups as c\nc.MOUNT = pathlib.Path('{suite.temp}')\nc.MEMBERSHIP = c.MOUNT / 'own'"
    tests = """
        import os, pathlib, time
        def test_big():
            held = b"x" * 150 * 2**20
            time.sleep(1000 if os.getenv("WAITS") else 0)
        def test_is_preferred(): assert open("/proc/self/oom_score_adj").read() == "1000\\n"
        def test_killed():
            pathlib.Path(os.environ["TMPDIR"], "job/step/memory.events").write_text("oom_kill 1")
            os.kill(os.getpid(), 9)
    """
    suite.write({"test_a.py": tests, "site/sitecustomize.py": patch})
    run = suite.run(env={"PYTHONPATH": str(suite.root / "site")})
    assert list(run.outcomes.values()) == ["passed", "passed", "crashed"]
    assert "counted an OOM kill" in run.tests["test_killed"]["message"]
    run = suite.run("--memory-budget=100M", "-k", "big", env={"WAITS": "1"})
    assert run.outcomes == {"test_big": "crashed"}
    assert "over the memory-budget of 100M" in run.tests["test_big"]["message"]


# The machine has 8G free, less 5G for each test process that has made a file in `on the card`.
UNIFIED_MEMORY = """
    import os, pathlib, psutil, types
    from testlanes.system import cgroups

    def virtual_memory():
        holders = pathlib.Path(os.environ["SUITE_ROOT"], "on the card").glob("[0-9]*")
        count = sum(psutil.pid_exists(int(holder.name)) for holder in holders)
        return types.SimpleNamespace(available=max(8 - 5 * count, 0) * 2**30)

    psutil.virtual_memory, cgroups.memory_left = virtual_memory, lambda: None
"""
TAKES_THE_CARD = """
    import os, events
    def test_it():
        events.signal(f"on the card/{os.getpid()}")
        events.wait_for("evicted")
"""


@pytest.mark.e2e
def test_memory_that_no_process_shows_is_learned_from_the_machine(suite):
    suite.write({"site/sitecustomize.py": UNIFIED_MEMORY, "on the card/keep": ""})
    suite.write({"test_a.py": TAKES_THE_CARD, "test_b.py": TAKES_THE_CARD})
    env = {"PYTHONPATH": str(suite.root / "site")}
    process = suite.start("-j2", env=env)
    stop = next(line for line in process.stdout if "was stopped at" in line)
    assert "G, and runs again" in stop and "budget of 0M" not in stop
    assert suite.write({"evicted": ""}).finish(process).code == 0
    again = suite.run("-j2", env=env)
    attempts = [file["attempts"][0] for file in again.files.values()]
    first, second = sorted(attempts, key=lambda attempt: attempt["started"])
    assert again.code == 0 and first["started"] + first["duration"] <= second["started"]


@pytest.mark.e2e
@pytest.mark.parametrize("option", ["--memory-budget=200M", "--memory-limit=200M"])
def test_a_mapped_file_is_not_memory_in_use(suite, option):
    source = """
        import mmap, time
        def test_it():
            with open("weights", "rb") as file:
                weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                # Long enough to be sampled several times.
                for _ in range(10):
                    assert not any(weights[::4096])
                    time.sleep(0.05)
    """
    with open(suite.root / "weights", "wb") as file:
        file.truncate(400 * M)
    run = suite.write({"test_a.py": source}).run(option)
    (attempt,) = run.files["test_a.py"]["attempts"]
    assert run.code == 0 and attempt["memory_needed"] < 200 * M < attempt["peak_memory"]

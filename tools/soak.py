"""A seeded soak: random faults in many files, then a very large suite.

It fails unless every test is accounted for exactly once, nothing is left behind, and the runner's
own memory and descriptors stay bounded.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

JOBS = 8
MEMORY_LIMIT = 150 * 2**20
# The runner's own, plus for each slot a keeper's socket, a journal, two bells and a few in passing.
DESCRIPTOR_LIMIT = 20 + 8 * JOBS
MODES = {
    "file": [],
    "spawn": ["--start=spawn"],
    "split": ["--split"],
    "slot": ["--isolate=slot", "--split"],
    "test": ["--isolate=test"],
}

HEAD = """import atexit, ctypes, os, signal, subprocess, threading, time, pytest
def ran(name):
    with open(os.environ["SOAK_LEDGER"], "a") as file:
        file.write(f"{os.path.basename(__file__)}::{name}\\n")
"""
BLOCK = "signal.pthread_sigmask(0, signal.valid_signals()); ctypes.PyDLL(None).sleep(999)"
# Each is the body of a test, the test's outcome, and its file's status.
FAULTS = [
    ("assert False", "failed", "failed"),
    ("ctypes.string_at(0)", "crashed", "crashed"),
    ("os._exit(0)", "crashed", "crashed"),
    ("os.kill(os.getpid(), 9)", "crashed", "crashed"),
    ("os.closerange(3, 999)", "crashed", "crashed"),
    ("time.sleep(999)", "timeout", "timeout"),
    (BLOCK, "timeout", "timeout"),
    ("raise KeyboardInterrupt", "error", "error"),
    ("subprocess.Popen(['sleep', '999'], start_new_session=True)", "passed", "passed"),
    ("os.write(1, os.urandom(8 << 20)); assert False", "failed", "failed"),
    ("os.chdir('/')", "passed", "passed"),
]
AT_EXIT = [
    ("atexit.register(os.abort)", "passed", "crashed"),
    ("threading.Thread(target=time.sleep, args=(999,)).start()", "passed", "timeout"),
]
WORST_FIRST = ["timeout", "crashed", "error", "failed", "passed"]


@dataclass
class Watched:
    results: dict
    memory: int
    descriptors: int
    leftovers: list[str]


def write_faulty(root: Path, files: int, rng: random.Random, at_exit: bool) -> tuple[dict, dict]:
    outcomes, statuses = {}, {}
    for index in range(files):
        name, source, worst = f"test_{index:04}.py", HEAD, ["passed"]
        if rng.random() < 0.02:
            (root / name).write_text(source + "ctypes.string_at(0)\ndef test_never(): pass\n")
            statuses[name] = "crashed"
            continue
        for number in range(count := rng.randint(1, 6)):
            choices = FAULTS + AT_EXIT * (at_exit and number == count - 1)
            body, outcome, status = (
                rng.choice(choices) if rng.random() < 0.1 else ("pass", "passed", "passed")
            )
            source += "@pytest.mark.timeout(1)\n" * (outcome == "timeout")
            source += f"def test_{number}():\n    ran('test_{number}')\n    {body}\n"
            outcomes[f"{name}::test_{number}"] = outcome
            worst.append(status)
        (root / name).write_text(source)
        statuses[name] = min(worst, key=WORST_FIRST.index)
    return outcomes, statuses


def run(root: Path, *options: str) -> Watched:
    (root / "pytest.ini").write_text("[pytest]\n")
    (temp := root / ".temp").mkdir()
    env = os.environ | {"TMPDIR": str(temp), "SOAK_LEDGER": str(root / "ledger")}
    command = [
        sys.executable,
        "-m",
        "testlanes",
        f"-j{JOBS}",
        "--json=out.json",
        "--junit-xml=out.xml",
    ]
    runner = psutil.Popen([*command, *options], cwd=root, env=env, stdout=subprocess.DEVNULL)
    memory = descriptors = 0
    while runner.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            peak = Path(f"/proc/{runner.pid}/status").read_text().split("VmHWM:")[1].split()[0]
            memory, descriptors = int(peak) * 1024, max(descriptors, runner.num_fds())
            runner.wait(0.02)
    processes = psutil.process_iter(["environ", "cmdline"])
    ours = [it for it in processes if (it.info["environ"] or {}).get("TMPDIR") == str(temp)]
    leftovers = [*os.listdir(temp), *(" ".join(it.info["cmdline"]) for it in ours)]
    return Watched(json.loads((root / "out.json").read_text()), memory, descriptors, leftovers)


def faults(root: Path, files: int, seed: int, mode: str) -> tuple[Watched, list[str]]:
    # In a shared process, a fault at exit falls to whichever file was served last.
    outcomes, statuses = write_faulty(root, files, random.Random(seed), at_exit=mode != "slot")
    watched = run(root, "--grace=1", "--exit-timeout=10", *MODES[mode])
    reported = [
        (it["nodeid"], it["outcome"]) for file in watched.results["files"] for it in file["tests"]
    ]
    found = Counter(
        reported + [(file["path"], file["status"]) for file in watched.results["files"]]
    )
    expected = Counter([*outcomes.items(), *statuses.items()])
    wrong = [f"expected {it}" for it in expected - found] + [f"got {it}" for it in found - expected]
    runs = Counter((root / "ledger").read_text().split())
    wrong += [f"{it} ran {runs[it]} times" for it in outcomes if runs[it] != 1]
    print(f"{files} files: {dict(Counter(outcomes.values()))}")
    return watched, wrong


def size(root: Path, tests: int, mode: str) -> tuple[Watched, list[str]]:
    source = (
        "import pytest\n@pytest.mark.parametrize('n', range(500))\ndef test_it(n): assert n % 100\n"
    )
    for index in range(tests // 500):
        (root / f"test_{index:04}.py").write_text(source)
    watched = run(root, "--html=out.html", *MODES[mode])
    count = len({it["nodeid"] for file in watched.results["files"] for it in file["tests"]})
    print(f"{count} tests, 1 in 100 failing")
    return watched, [f"{count} of {tests} tests were reported"] * (count != tests // 500 * 500)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--tests", type=int, default=100_000)
    parser.add_argument("--mode", action="append", choices=MODES, help="default: each in turn")
    given = parser.parse_args()
    problems, phases = [], []
    for mode in given.mode or MODES:
        phases.append((faults, given.files, given.seed, mode))
        # A process for each of 100,000 tests would take hours.
        phases.append((size, min(given.tests, 1000) if mode == "test" else given.tests, mode))
    for phase, *arguments in phases:
        print(f"{arguments[-1]}: ", end="")
        with tempfile.TemporaryDirectory() as root:
            watched, wrong = phase(Path(root), *arguments)
        print(
            f"  {watched.results['duration']:.0f} s; the runner's peak: "
            f"{watched.memory / 2**20:.0f} MiB, {watched.descriptors} descriptors"
        )
        problems += wrong + [f"left behind: {it}" for it in watched.leftovers]
        problems += ["too much memory"] * (watched.memory > MEMORY_LIMIT)
        problems += ["too many descriptors"] * (watched.descriptors > DESCRIPTOR_LIMIT)
    print("\n".join(problems) or "every test is accounted for, and nothing is left")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())

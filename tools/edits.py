"""Holds `--changed` against full runs, over seeded edits to a suite.

    python tools/edits.py SUITE PATTERN... [--edits N] [--jobs N]

Each edit changes one line of a file that a pattern matches, and is undone. The files that
`--changed` leaves out are then run too: if one of them is red, the edit was missed.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("run-tests"))
SWAPS = {" == ": " != ", " and ": " or ", "True": "False", " + ": " - ", "not ": "", "1": "2"}


def run(suite: Path, *options: str) -> tuple[dict, float]:
    began = time.monotonic()
    subprocess.run([COMMAND, "--timeout=20", *options], cwd=suite, stdout=subprocess.DEVNULL)
    results = json.loads((suite / ".run-tests/latest/results.json").read_text())
    return results, time.monotonic() - began


def edited(text: str, rng: random.Random) -> str:
    lines = text.splitlines(keepends=True)
    spots = [(at, old) for at, line in enumerate(lines) for old in SWAPS if old in line]
    if not spots:
        return re.sub(r"\w", "x", text, count=1)
    at, old = rng.choice(spots)
    lines[at] = lines[at].replace(old, SWAPS[old], 1)
    return "".join(lines)


def is_red(results: dict) -> bool:
    return any(it["status"] not in ("passed", "skipped", "empty") for it in results["files"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("patterns", nargs="+")
    parser.add_argument("--edits", type=int, default=100)
    parser.add_argument("--jobs", default="2")
    given = parser.parse_args()
    suite, jobs = given.suite, f"--jobs={given.jobs}"
    by_pattern = [sorted(suite.glob(pattern)) for pattern in given.patterns]
    shutil.rmtree(suite / ".run-tests", ignore_errors=True)
    if is_red(run(suite, jobs, "--changed")[0]):
        sys.exit("the suite must be green before any edit")
    _, full = run(suite, jobs)
    caught = missed = 0
    spent = 0.0
    with tempfile.TemporaryDirectory() as folder:
        clean = shutil.copytree(suite / ".run-tests", Path(folder, "clean"), symlinks=True)
        for seed in range(given.edits):
            rng = random.Random(seed)
            path = rng.choice(rng.choice(by_pattern))
            original = path.read_bytes()
            path.write_bytes(edited(original.decode(), rng).encode())
            try:
                results, seconds = run(suite, jobs, "--changed")
                left = [it["path"] for it in results["left_out"] if it["step"] == "unchanged"]
                is_missed = bool(left) and is_red(run(suite, jobs, *left)[0])
            finally:
                path.write_bytes(original)
                # Python takes bytecode for current if its source has the same size and second.
                shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
            caught, missed, spent = caught + is_red(results), missed + is_missed, spent + seconds
            print(seed, path.relative_to(suite), f"{len(left)} left out", "MISSED" * is_missed)
            shutil.rmtree(suite / ".run-tests")
            shutil.copytree(clean, suite / ".run-tests", symlinks=True)
    saved = 1 - spent / (full * given.edits)
    print(f"{given.edits} edits: {caught} caught, {missed} missed, {saved:.0%} of the time saved")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())

"""Times run-tests against other ways to run a suite, interleaved in one run, and prints ratios.

    bench.py [--rounds N] [--quick] [CASE]...

Corpora and downloaded suites are kept in the temp folder. The machine should be otherwise idle.
"""

import argparse
import contextlib
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import corpora
from testlanes.selection.shards import split

# Outside the repository, whose own config would otherwise be found from there.
WORK = Path(tempfile.gettempdir(), "run-tests-bench")
ENV = {
    k: v for k, v in os.environ.items() if k not in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")
}
ENV["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{ENV['PATH']}"
# Fills the bytecode caches of a suite that is too long to run once more.
COMPILE = "pytest -q --collect-only"
# What a home-made runner does. A file with no selected test exits 5, and click has one that fails
# alone.
LOOP = "xargs -P{} -n1 pytest -q < .files || true"
XDIST_MODES = ["loadfile", "load", "worksteal"]
TORCH, SHAPELY = "torch==2.13.0", "shapely==2.1.2"
MUJOCO = "mujoco==4.2.0 absl-py etils importlib_resources"
PYARROW = "pyarrow==27.0.0 hypothesis pytz"


def seconds(command: str, folder: Path) -> float:
    began = time.perf_counter()
    done = subprocess.run(command, shell=True, cwd=folder, env=ENV, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed in {folder}:\n{(done.stdout + done.stderr)[-2000:]}")
    return time.perf_counter() - began


def cpu_seconds(command: str, folder: Path) -> float:
    before = os.times()
    seconds(command, folder)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def race(
    runs: dict[str, tuple[str, Path]],
    rounds: int,
    warm_up: str = "",
    measure: Callable[[str, Path], float] = seconds,
) -> dict[str, float]:
    """Returns the medians, after one untimed run in each folder."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for folder in {folder for _, folder in runs.values()}:
        seconds(warm_up or next(command for command, it in runs.values() if it == folder), folder)
    for _ in range(rounds):
        for name, run in runs.items():
            times[name].append(measure(*run))
    return {name: statistics.median(values) for name, values in times.items()}


def show(case: str, times: dict[str, float], base: str, target: float) -> None:
    ratio = next(iter(times.values())) / times[base]
    each = ", ".join(f"{name} {it:.2f} s ({it / times[base]:.2f}x)" for name, it in times.items())
    verdict = f", target {target:.3g}x, {'met' if ratio <= target else 'MISSED'}"
    print(f"{case}: {ratio:.2f}x {base}{verdict if math.isfinite(target) else ''}")
    print(f"    {each}", flush=True)


def corpus(shape: str, size: int | None = None) -> Path:
    folder = WORK / f"{shape}-{size or corpora.SIZES[shape]}"
    return folder if folder.exists() else corpora.write(shape, folder, size)


def release(name: str) -> Path:
    """The source release of an installed package."""
    folder = WORK / f"{name}-{version(name)}"
    if not folder.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        seconds(f"pip download --no-deps --no-binary {name} {name}=={version(name)}", WORK)
        shutil.unpack_archive(f"{folder}.tar.gz", WORK)
    return folder


def against_others(
    case: str,
    folder: Path,
    targets: dict[str, float],
    rounds: int,
    jobs: int = 2,
    base: str = "xdist",
) -> None:
    """`targets` has each set of our options, with its ratio to `base`, the loop or xdist.

    xdist gets its best mode for the case.
    """
    runs = {options: (f"run-tests -j{jobs} {options}", folder) for options in targets}
    # With eight workers, loadfile leaves the long file to one, and takes as long as plain pytest.
    modes = [mode for mode in XDIST_MODES if case != "lumpy" or mode != "loadfile"] or ["load"]
    runs |= {mode: (f"pytest -q -n{jobs} --dist {mode}", folder) for mode in modes}
    seconds("run-tests list > .files", folder)
    runs["loop"] = LOOP.format(jobs), folder
    times = race(runs, rounds, COMPILE if case in ("networkx", "lumpy", "pyarrow") else "")
    others = {"loop": times["loop"], "xdist": min(times[mode] for mode in modes)}
    for options, target in targets.items():
        show(f"{case} {options}".strip(), {"run-tests": times[options], **others}, base, target)


def tiny(rounds: int) -> None:
    targets = {"": math.inf, "--skip-shutdown": math.inf, "--isolate slot": 0.5}
    against_others("tiny", corpus("tiny"), targets, rounds, base="loop")


def native_suite(name: str, requirements: str, ini: str, preload: str, rounds: int) -> None:
    """The tests that an installed package brings."""
    folder = installed_apart(requirements)
    (folder / "pytest.ini").write_text(f"[pytest]\n{ini}\n")
    targets = {"": math.inf, "--isolate slot": 0.5}
    if preload:
        targets[f"--preload {preload}"] = 0.5
    with mock.patch.dict(ENV, PYTHONPATH=str(folder)):
        against_others(name, folder, targets, min(rounds, 3), base="loop")


def mujoco(rounds: int) -> None:
    # Those need a display, or more packages.
    ini = "testpaths = mujoco\naddopts = --ignore-glob=*render*_test.py --ignore=mujoco/sysid"
    native_suite("mujoco", MUJOCO, ini, "mujoco,absl.testing.absltest", rounds)


def pyarrow(rounds: int) -> None:
    # Those reach for the network, or need data that the wheel lacks.
    left_out = ["test_fs", "test_flight", "parquet/test_basic", "parquet/test_data_types"]
    left_out += ["parquet/test_metadata", "parquet/test_parquet_file"]
    # pyarrow's own `pytest_ignore_collect` overrules --ignore.
    ignored = " ".join(f"--deselect=pyarrow/tests/{name}.py" for name in left_out)
    # This one races with the reader's own threads.
    ignored += " -k 'not test_batch_lifetime'"
    offline = "--disable-s3 --disable-gcs --disable-azure"
    ini = f"testpaths = pyarrow/tests\naddopts = {offline} {ignored}"
    # No preload, since pyarrow starts a native thread at import, and so cannot be forked.
    native_suite("pyarrow", PYARROW, ini, "", rounds)


def one(rounds: int) -> None:
    file = "tests/d0000/test_00000.py"
    for case, shape, asked, target, runs in (
        ("one node id", "tiny", f"{file}::test_0", 1.6, rounds * 4),
        ("one node id, slow conftest", "booting", f"{file}::test_0", 1.2, rounds),
        ("one file, slow conftest", "booting", file, 1.2, rounds),
    ):
        commands = {"run-tests": f"run-tests -j2 {asked}", "plain pytest": f"pytest -q {asked}"}
        times = race({name: (it, corpus(shape)) for name, it in commands.items()}, runs)
        show(case, times, "plain pytest", target)


def known(rounds: int) -> None:
    """Each listed test passes, so that both runs do the same but for the list."""
    folder = corpus("wide")
    paths = [path.relative_to(folder).as_posix() for path in sorted(folder.glob("tests/*/*.py"))]
    entry = '[[known]]\ntests = ["{}::test_{}"]\nreason = "why"\nexpect = "flaky"\n'
    listed = "".join(entry.format(path, n) for path in paths for n in range(0, 1000, 10))
    (folder / "known.toml").write_text(listed)
    runs = {
        "listed": ("run-tests -j2 --config known.toml", folder),
        "none": ("run-tests -j2", folder),
    }
    times = race(runs, min(rounds, 3))
    show("10,000 known entries, 100,000 tests", times, "none", 1 + 1 / times["none"])


def budget(rounds: int) -> None:
    commands = {"default": "run-tests -j2", "none": "run-tests -j2 --memory-budget 0"}
    runs = {name: (command, corpus("tiny")) for name, command in commands.items()}
    show("a memory budget", race(runs, rounds), "none", 1.02)


def installed_apart(requirement: str) -> Path:
    packages = WORK / requirement.split()[0].replace("==", "-")
    if not packages.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        seconds(f"pip install --target {packages} {requirement}", WORK)
    return packages


def heavy(rounds: int) -> None:
    targets = {
        "--preload torch": math.inf,
        "--preload torch --skip-shutdown": 0.9,
        "--preload torch --isolate slot": 0.8,
    }
    # Apart from the other cases: torch brings sympy, which networkx's conftest would import.
    with mock.patch.dict(ENV, PYTHONPATH=str(installed_apart(TORCH))):
        against_others("heavy", corpus("heavy"), targets, rounds)


def rig(rounds: int) -> None:
    against_others("rig", corpus("rig"), {"--isolate slot": 0.95}, rounds)


def lumpy(rounds: int) -> None:
    # No history: each round is a first run.
    against_others("lumpy", corpus("lumpy"), {"--split && rm -r .run-tests": 0.95}, rounds, jobs=8)


def click(rounds: int) -> None:
    against_others("click", release("click"), {"": 0.75}, rounds)


def networkx(rounds: int) -> None:
    targets = {
        "--split --isolate slot": 1.0,
        "--split --preload networkx,numpy,scipy": math.inf,
    }
    against_others("networkx", release("networkx"), targets, min(rounds, 3))


def shapely(rounds: int) -> None:
    """CPU time, since one pytest process uses one core."""
    folder = installed_apart(SHAPELY)
    (folder / "pytest.ini").write_text("[pytest]\ntestpaths = shapely/tests\n")
    commands = ["run-tests --preload auto", "run-tests --preload auto --skip-shutdown", "run-tests"]
    runs = {command: (command, folder) for command in [*commands, "pytest -q"]}
    with mock.patch.dict(ENV, PYTHONPATH=str(folder)):
        show("shapely, CPU", race(runs, rounds, measure=cpu_seconds), "pytest -q", 1.4)


def isolated(_: int) -> None:
    runs = {f"{n} tests": ("run-tests --isolate test", corpus("single", n)) for n in (2000, 200)}
    show("--isolate test", race(runs, 1, COMPILE), "200 tests", 12)


def lanes(rounds: int) -> None:
    folder = corpus("flat", 20)
    for number, path in enumerate(sorted(folder.glob("tests/*.py"))):
        with contextlib.suppress(FileExistsError):
            (folder / f"lane{number}").mkdir()
            shutil.copy(path, folder / f"lane{number}")
    config = "".join(f'[lanes.l{n}]\npaths = ["lane{n}"]\n' for n in range(20))
    (folder / "lanes.toml").write_text(f"default-lanes = {[f'l{n}' for n in range(20)]}\n{config}")
    runs = {"20 lanes": ("run-tests --config lanes.toml", folder), "none": ("run-tests", folder)}
    show("lanes", race(runs, rounds), "none", math.inf)


def entries(rounds: int) -> None:
    runs = {}
    for size in (2000, 200):
        folder = corpus("flat", size)
        names = [path.name for path in sorted(folder.glob("tests/*.py"))]
        skip = "".join(f'"**/old_{name}" = "why"\n' for name in names)
        overrides = "".join(f'[[override]]\nfiles = ["**/{name}"]\ntimeout = 5\n' for name in names)
        (folder / "entries.toml").write_text(f"[skip]\n{skip}{overrides}")
        runs[f"{size} of each"] = "run-tests list --config entries.toml", folder
    show("overrides and skips", race(runs, rounds), "200 of each", 12)


def prescan(rounds: int) -> None:
    folder = corpus("single", 130_000)
    (generated,) = folder.glob("tests/*/*.py")
    if "# slow" not in generated.read_text():
        generated.write_text("# slow\n" + generated.read_text())
    runs = {
        "-m": ("run-tests list --allow-empty -m slow", folder),
        "plain": ("run-tests list", folder),
    }
    show("list, a generated file of 6 MB", race(runs, rounds), "plain", math.inf)
    folder = release("networkx")
    runs = {"-m": ("run-tests list -m slow", folder), "plain": ("run-tests list", folder)}
    show("list, networkx", race(runs, rounds), "plain", math.inf)


def lead(rounds: int) -> None:
    runs = {it: (f"run-tests -j2 --lead {it}", corpus("tiny")) for it in ("always", "never")}
    show("a lead", race(runs, rounds), "never", 1.15)


def changed(rounds: int) -> None:
    folder, forget = release("click"), "rm -rf .run-tests/changed"
    runs = {"recording": f"{forget}; run-tests -j2 --changed", "plain": f"{forget}; run-tests -j2"}
    show("--changed", race({k: (v, folder) for k, v in runs.items()}, rounds), "plain", 1.1)
    runs = {"unchanged": "run-tests -j2 --changed", "full": "run-tests -j2"}
    times = race({name: (command, corpus("flat")) for name, command in runs.items()}, 1)
    show("--changed, 2,000 files", times, "full", 0.15)


def flat(rounds: int) -> None:
    runs = {f"{size} files": ("run-tests -j2", corpus("flat", size)) for size in (2000, 200)}
    show("flat", race(runs, min(rounds, 3), COMPILE), "200 files", 12)


def sparse(rounds: int) -> None:
    runs = {
        f"among {it}": ("run-tests -j2 -m arm_ci", corpus("sparse", it)) for it in (10_000, 400)
    }
    show("sparse", race(runs, rounds), "among 400", 2.5)


def skewed(rounds: int) -> None:
    folder = corpus("skewed")
    # Alone, the longest file takes its own time and one start-up.
    runs = {
        "second run": ("run-tests -j2", folder),
        "longest alone": ("run-tests --filter 00039", folder),
    }
    show("skewed", race(runs, rounds), "longest alone", 1.1)


def help_(rounds: int) -> None:
    runs = {it: (it, Path.cwd()) for it in ("run-tests --help", "pytest --version")}
    show("help", race(runs, rounds * 5), "pytest --version", 1.0)


def shards(_: int) -> None:
    rng, ratios = random.Random(0), {"longest first": [], "round-robin": []}
    for _ in range(200):
        durations = {("", f"{n:03}"): rng.lognormvariate(0, 1.5) for n in range(200)}
        bound = max(sum(durations.values()) / 8, *durations.values())
        in_turn = {file: index % 8 + 1 for index, file in enumerate(durations)}
        for name, parts in (("longest first", split(durations, 8)), ("round-robin", in_turn)):
            loads = [sum(durations[it] for it in parts if parts[it] == n) for n in range(1, 9)]
            ratios[name].append(max(loads) / bound)
    print("shards: the slowest of 8 over the lower bound, in 200 log-normal suites; target 1.1x")
    for name, values in ratios.items():
        print(f"    {name}: median {statistics.median(values):.3f}x, worst {max(values):.3f}x")


@contextlib.contextmanager
def dask_cluster(workers: int, threads: int) -> Iterator[tuple[str, int]]:
    from distributed import Client

    where = WORK / "scheduler.json"
    where.unlink(missing_ok=True)
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", str(where)]
    roles = [
        ["scheduler", "--port", "0"],
        *[["worker", "--no-nanny", f"--nthreads={threads}"]] * workers,
    ]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *role, *common], env=ENV, stderr=subprocess.DEVNULL
        )
        for role in roles
    ]
    try:
        with Client(scheduler_file=str(where)) as client:
            client.wait_for_workers(workers, timeout=60)
            address = client.scheduler.address
        yield address, processes[0].pid
    finally:
        for process in processes:
            process.kill()
            process.wait()


def cluster(_: int) -> None:
    import psutil

    WORK.mkdir(parents=True, exist_ok=True)
    with dask_cluster(2, 8) as (address, scheduler_pid):
        command = f"run-tests --cluster {address} --json out.json"
        wall = seconds(command, folder := corpus("asleep"))
        files = json.loads((folder / "out.json").read_text())["files"]
        spans = [(it["started"], it["duration"]) for file in files for it in file["attempts"]]
        work = sum(duration for _, duration in spans) / 16
        span = max(map(sum, spans)) - min(spans)[0]
        print(f"cluster: 16 slots were {work / span:.1%} busy, first file to last; target 90%")
        print(f"    {work / wall:.1%} of the whole command's {wall:.1f} s")
        costs = []
        for size in (200, 2000):
            before = sum(psutil.Process(scheduler_pid).cpu_times()[:2])
            runner = psutil.Popen(
                command.split(), cwd=corpus("flat", size), env=ENV, stdout=subprocess.DEVNULL
            )
            os.waitid(os.P_PID, runner.pid, os.WEXITED | os.WNOWAIT)
            after = sum(psutil.Process(scheduler_pid).cpu_times()[:2])
            costs.append((sum(runner.cpu_times()[:2]), after - before))
            if runner.wait():
                sys.exit(f"{command} failed")
        coordinator, scheduler = (
            1000 * (large - small) / 1800 for small, large in zip(*costs, strict=True)
        )
        print(f"    CPU a file: coordinator {coordinator:.1f} ms, scheduler {scheduler:.1f} ms")


CASES = {
    it.__name__.rstrip("_"): it
    for it in (
        *(help_, one, tiny, heavy, rig, lumpy, click, mujoco, pyarrow, shapely),
        *(flat, sparse, skewed, isolated),
        *(lanes, entries, known, budget, prescan, shards, lead, changed, cluster, networkx),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=" ".join(CASES))
    parser.add_argument("--quick", action="store_true", help="try only xdist's mode loadfile")
    given = parser.parse_args()
    if given.quick:
        XDIST_MODES[:] = ["loadfile"]
    for name in set(given.cases) - set(CASES):
        parser.error(f"{name} is none of: {' '.join(CASES)}")
    for name in given.cases or CASES:
        CASES[name](given.rounds)

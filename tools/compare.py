"""Compares run-tests with plain pytest, node id by node id.

    compare.py SUITE_DIR [RUN_TESTS_OPTIONS] [-- PYTEST_ARGS]

Both run in SUITE_DIR with this Python, and both get the PYTEST_ARGS. Exits 1 if they differ.
A file that errs or skips outside any test counts as a node, and so does the run's own verdict.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

# Deliberately independent of the runner's own plugin, so that it cannot share a mistake with it.
WITNESS = """
import json, os
outcomes = {}

def pytest_runtest_logreport(report):
    old = outcomes.get(report.nodeid)
    if report.failed:
        new = "failed" if report.when == "call" or old == "failed" else "error"
    elif old in ("failed", "error") or "subtest" in type(report).__name__.lower():
        return
    elif hasattr(report, "wasxfail"):
        new = "xfailed" if report.skipped else "xpassed"
    elif report.skipped or (report.passed and report.when == "call"):
        new = report.outcome
    else:
        return
    outcomes[report.nodeid] = new

def pytest_collectreport(report):
    if report.failed or (report.skipped and "::" not in report.nodeid):
        outcomes[report.nodeid.partition("::")[0]] = "error" if report.failed else "skipped"

def pytest_unconfigure(config):
    if not hasattr(config, "workerinput"):
        with open(os.path.join(os.path.dirname(__file__), "pytest.json"), "w") as file:
            json.dump(outcomes, file)
"""
# pytest has no words for these.
_AS_PYTEST_SAYS = {"flaky": "passed", "timeout": "failed"}
_THE_RUN = "(the run)"


def outcomes_of_pytest(suite: Path, scratch: Path, pytest_args: list[str]) -> dict[str, str]:
    (scratch / "compare_witness.py").write_text(WITNESS)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(scratch)]))
    command = [sys.executable, "-m", "pytest", "-p", "compare_witness", *pytest_args]
    command.append("--continue-on-collection-errors")
    verdict = _run(command, suite, scratch / "pytest.json", os.environ | {"PYTHONPATH": path})
    return json.loads((scratch / "pytest.json").read_text()) | verdict


def outcomes_of_runner(suite: Path, scratch: Path, arguments: list[str]) -> dict[str, str]:
    results = scratch / "runner.json"
    command = [sys.executable, "-m", "testlanes", "--json", str(results), *arguments]
    outcomes = _run(command, suite, results)
    for file in json.loads(results.read_text())["files"]:
        for test in file["tests"]:
            outcomes[test["nodeid"]] = _AS_PYTEST_SAYS.get(test["outcome"], test["outcome"])
        if file["fault"]:
            outcomes[file["path"]] = file["fault"]["status"]
        elif not file["tests"] and file["status"] != "empty":
            outcomes[file["path"]] = file["status"]
    return outcomes


def _run(
    command: list[str], suite: Path, product: Path, env: dict[str, str] | None = None
) -> dict[str, str]:
    done = subprocess.run(
        command, cwd=suite, env=env, stdin=subprocess.DEVNULL, capture_output=True
    )
    if not product.exists():
        output = (done.stdout + done.stderr).decode(errors="replace")
        sys.exit(f"{' '.join(command)} gave no results:\n{output[-3000:]}")
    return {_THE_RUN: "red" if done.returncode else "green"}


def main(suite: Path, arguments: list[str]) -> int:
    pytest_args = arguments[arguments.index("--") + 1 :] if "--" in arguments else []
    with tempfile.TemporaryDirectory() as scratch:
        theirs = outcomes_of_pytest(suite, Path(scratch), pytest_args)
        ours = outcomes_of_runner(suite, Path(scratch), arguments)
    differences = sorted(it for it in theirs | ours if theirs.get(it) != ours.get(it))
    for nodeid in differences:
        print(f"{nodeid}: pytest {theirs.get(nodeid, '-')}, run-tests {ours.get(nodeid, '-')}")
    for name, outcomes in (("pytest", theirs), ("run-tests", ours)):
        verdict = outcomes.pop(_THE_RUN)
        counts = [f"{count} {word}" for word, count in Counter(outcomes.values()).most_common()]
        print(f"{name}: {verdict}, {', '.join(counts) or 'no tests'}")
    print(f"{len(differences)} differences")
    return int(bool(differences) or not theirs)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))

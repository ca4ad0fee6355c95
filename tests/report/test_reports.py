"""What a person and a CI server get to read."""

import json
import os
import pty
import re
import sys
from pathlib import Path

import jsonschema
import pytest

from harness import FAILING, PASSING, REPOSITORY
from testlanes import __version__

pytestmark = pytest.mark.e2e

MIXED = {
    "test_a.py": "import os\ndef test_quiet(): print('passing' + ' output')\n"
    + FAILING
    + "def test_crash(): os.abort()",
    "test_b.py": "import absent",
    "a/rather/long/path/to/the/tests/of/the/simulator/test_[bold]camera_sensor.py": PASSING,
}


def test_a_ci_log_has_plain_whole_lines(suite):
    run = suite.write(MIXED).run(env={"COLUMNS": "30"})
    path = re.escape([*MIXED][2])
    assert re.search(rf"(?m)^passed +\d\.\d\ds \[1/3\] {path}  1 passed$", run.out)
    assert re.search(rf"(?m)^passed +{path} +1 +0 +0 +0 +\d\.\d\ds +\d+M$", run.out)
    assert re.search(r"(?m)^crashed +test_a.py +1 +2 +0 +SIGABRT ", run.out)
    assert "tests: 2 passed, 1 failed, 1 crashed" in run.listed
    assert "passing output" not in run.out and "\x1b" not in run.out
    log = Path(run.files["test_a.py"]["attempts"][0]["log"]).read_text()
    assert "assert False" in log and "Fatal Python error: Aborted" in log


@pytest.mark.parametrize("columns", [40, 80, 160])
def test_on_a_terminal_the_table_fits_and_progress_names_the_running_test(suite, columns):
    suite.write(MIXED | {"test_c.py": "import events\ndef test_waits(): events.wait_for('go')"})
    screen, tty = pty.openpty()
    process = suite.start(stdout=tty, stdin=tty, env={"TERM": "xterm", "COLUMNS": str(columns)})
    os.close(tty)
    seen = b""
    while b"test_c.py::test_waits" not in seen:
        seen += os.read(screen, 4096)
    suite.write({"go": ""})
    while b"exit code 1" not in seen:
        seen += os.read(screen, 4096)
    os.close(screen)
    assert process.wait() == 1 and b"3/4 files" in seen and b"\x1b[32m" in seen
    text = re.sub(r"\x1b\[[0-9;?]*\w", "", seen.decode())
    table = text[text.rindex("status ") : text.rindex("causes:")].splitlines()
    assert max(map(len, table)) <= columns and "…" not in "".join(table)
    assert "SIGABRT" in table[2]


@pytest.mark.parametrize(
    ("options", "env", "has_color"),
    [
        ([], {"FORCE_COLOR": "1"}, True),
        ([], {"FORCE_COLOR": "1", "NO_COLOR": "1"}, False),
        (["--color=always"], {"NO_COLOR": "1"}, True),
        (["--color=never"], {"FORCE_COLOR": "1"}, False),
    ],
)
def test_color(suite, options, env, has_color):
    assert ("\x1b[" in suite.write({"test_a.py": FAILING}).run(*options, env=env).out) == has_color


def test_a_large_run_ends_in_one_screen(suite):
    suite.write({f"test_{n}.py": FAILING if n == 7 else PASSING for n in range(30)})
    out = suite.run("-j2").out
    assert out[out.rindex("status ") :].count("\n") < 18 and "and 24 more files" in out
    assert len(re.findall(r"(?m)^passed +test_", suite.run("report", "-v").out)) == 29
    assert "passed " not in suite.run("report", "-q").out.replace(" passed ", "")


def test_a_failure_and_streamed_output_come_while_the_file_still_runs(suite):
    source = (
        FAILING
        + "def test_waits():\n  print('live' + 'output'); __import__('events').wait_for('go')"
    )
    process = suite.write({"test_a.py": source}).start("-s")
    awaited = {"--- failed test_a.py::test_bad", "liveoutput"}
    while awaited:
        line = next(process.stdout)
        awaited = {text for text in awaited if text not in line}
    suite.write({"go": ""})
    assert process.wait() == 1


def test_a_log_gets_a_heartbeat(suite):
    runner = (
        "import testlanes.report.terminal as t, testlanes.cli.main as m\nt.HEARTBEAT = 0\nm.main()"
    )
    suite.write(
        {"runner.py": runner, "test_a.py": "import events\ndef test_a(): events.wait_for('go')"}
    )
    process = suite.start(command=[sys.executable, "runner.py"])
    assert any(
        "0 of 1 files are done; running test_a.py::test_a" in line for line in process.stdout
    )
    suite.write({"go": ""})
    assert suite.finish(process).code == 0


def test_json_fits_the_documented_schema_and_report_shows_the_same_summary(suite):
    run = suite.write(MIXED).run("--json", "new/out.json", "--retries=1", "--shard=1/1")
    results = json.loads(suite.read("new/out.json"))
    jsonschema.validate(results, json.loads((REPOSITORY / "docs/results.schema.json").read_text()))
    assert results == run.results
    again = suite.run("report", cwd="a")
    assert again.code == 1
    assert again.out[again.out.rindex("status ") :] == run.out[run.out.rindex("status ") :]


def test_results_of_format_1_still_open(suite):
    run = suite.run(
        "report", REPOSITORY / "tests/data/results-format-1.json", "--junit-xml", "junit.xml"
    )
    assert run.code == 1 and suite.junit()["test_segfault"] == ["error", "system-out"]


def test_the_store_ignores_itself_and_keeps_the_last_few_runs(suite):
    suite.write(
        {"test_a.py": PASSING} | {f".run-tests/runs/2001010{n}/logs/0000.log": "" for n in range(9)}
    )
    suite.run("--keep-runs=5")
    assert len(list(suite.root.glob(".run-tests/runs/*"))) == 5
    assert suite.read(".run-tests/.gitignore") == "*\n"


def commands_that_github_obeys(log):
    obeyed, token = [], None
    for line in log.splitlines():
        if token:
            token = None if line == f"::{token}::" else token
        elif line.startswith("::stop-commands::"):
            token = line.split("::")[2]
        elif line.lstrip().startswith("::") or "##[" in line:
            obeyed.append(line)
    assert token is None
    return obeyed


def test_github_actions(suite):
    source = r"""
        import pytest
        @pytest.mark.parametrize("n", [f"</pre>,{n}" for n in range(12)])
        def test_it(n):
            print("\n::set-output name=x::y\n##[add-mask]z")
            raise type("Bad" + "x" * int(n[7:]), (Exception,), {"__module__": "builtins"})("100%\n::notice::sneaked")
    """
    env = {
        "GITHUB_ACTIONS": "true",
        "GITHUB_STEP_SUMMARY": str(suite.root / "summary.md"),
        "GITHUB_WORKSPACE": str(suite.root.parent),
    }
    obeyed = commands_that_github_obeys(suite.write({"test_a.py": source}).run("-s", env=env).out)
    assert [line.split("::")[1].split()[0] for line in obeyed] == ["group", "endgroup"] * 12 + [
        "error"
    ] * 10
    assert obeyed[-1] == (
        "::error file=suite/test_a.py,line=6,title=failed%3A test_a.py%3A%3Atest_it[</pre>%2C9]"
        "::Badxxxxxxxxx: 100%25%0A::notice::sneaked"
    )
    summary = suite.read("summary.md")
    assert "12 failed" in summary and summary.count("</pre>") == summary.count("<pre>") == 12


def test_the_job_summary_stays_within_githubs_limit(suite):
    suite.write({"test_a.py": "".join(f"def test_{n}(): assert 0, 'x' * 900\n" for n in range(5))})
    suite.write({"summary.md": "." * 996_000})
    suite.run(env={"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "summary.md"})
    assert len(suite.read("summary.md")) <= 1_000_000 and "more failures" in suite.read(
        "summary.md"
    )


def test_help_and_version(suite):
    shown = suite.run("--help").out
    assert all(
        it in shown for it in ("Selection:", "--marker", "CI_MARKER", "Other commands:", "check")
    )
    assert suite.run("--version").out == f"run-tests {__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--cov=x"], "If a plugin adds it"),
        (["--makrer", "x"], "Did you mean --marker?"),
        (["--pdb"], "needs a terminal"),
        (["--shard", "0/2"], "1 <= I <= N"),
        (["--config", "absent.toml"], "cannot read"),
        (["report"], "no saved run"),
    ],
)
def test_wrong_usage_names_the_way(suite, arguments, said):
    run = suite.run(*arguments)
    assert run.code == 2 and said in run.err


@pytest.mark.parametrize(
    ("words", "offered"), [("--mar", "--marker"), ("la", "lanes"), ("list --wh", "--why")]
)
def test_shell_completion(suite, words, offered):
    env = {
        "_RUN_TESTS_COMPLETE": "bash_complete",
        "COMP_WORDS": f"run-tests {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    assert suite.run(env=env).listed == [f"plain,{offered}"]


def test_an_install_apart_from_the_suites_environment_is_named(suite):
    suite.write({"test_a.py": "import only_in_the_suites_venv", ".venv/pyvenv.cfg": ""})
    assert "apart from the suite's own environment" in suite.run(env={"VIRTUAL_ENV": ""}).out
    assert "apart from" not in suite.run(env={"VIRTUAL_ENV": sys.prefix}).out

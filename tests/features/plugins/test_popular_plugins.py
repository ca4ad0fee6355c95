"""The most used plugins, each at work on one suite under plain pytest and under run-tests.

`test_plugins.py` has those that need more than one comparison.
"""

import http.server
import json
import os
import re
import shutil
import subprocess
import threading
import xml.etree.ElementTree as ET
from dataclasses import dataclass, field

import pytest

from harness import COMMAND, FAILING, PASSING, needs

pytestmark = pytest.mark.plugins

BIN = os.path.dirname(COMMAND)
BOTH = PASSING + FAILING
SECOND_TIME = "def test_it(request): assert not events.first_time(__name__ + '.once')\n"
ONE_PROCESS = ["-j1", "--isolate=slot"]
FETCHES = """
import http.server, threading, urllib.request
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self): self.send_response(200), self.end_headers()
@pytest.mark.vcr
def test_it():
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.handle_request).start()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{server.server_port}")
    server.server_close()
"""
CHROMIUM = """
import shutil, pytest
@pytest.fixture(scope="session")
def browser_type_launch_args(): return {"executable_path": shutil.which("chromium")}
"""
HARVESTS = """
from pytest_harvest import get_session_results_dct, is_main_process
def pytest_sessionfinish(session, exitstatus):
    if is_main_process(session):
        open("r.txt", "w").write(" ".join(f"{it['pytest_obj'].__module__}:{it['status']}" for it in get_session_results_dct(session).values()))
"""
DRAWS = "import matplotlib.figure\n@pytest.mark.mpl_image_compare\ndef test_it(): return matplotlib.figure.Figure((1, 1))"


@dataclass
class Case:
    """Two files have the source, and `NAME` is each one's own letter.

    The pattern must find the same in the files that `report` matches, or else in the output.
    """

    source: str
    options: list[str] = field(default_factory=list)
    ini: str = ""
    pattern: str = ""
    report: str = ""
    files: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    plugins: tuple[str, ...] = ()
    # Refused, unless one process has all the tests.
    needs_one_process: bool = False
    # pytest's JUnit report has a failure outside the three phases as an error, with another text.
    has_same_messages: bool = True


def fails(call, head="", fixtures=""):
    return Case(f"{head}\ndef test_it({fixtures}): {call}\n{PASSING}")


CASES = {
    "aiohttp": Case(
        "from aiohttp import web\nasync def test_it(aiohttp_client):\n"
        "  assert (await (await aiohttp_client(web.Application())).get('/')).status == 200",
        ["--asyncio-mode=auto"],
        plugins=("asyncio",),
    ),
    "anyio": Case("@pytest.mark.anyio\nasync def test_it(anyio_backend): assert not anyio_backend"),
    "asyncio": Case("async def test_it(): assert 1 == 2", ["--asyncio-mode=auto"]),
    "base_url": Case(
        "def test_it(base_url): assert not base_url", ini="base_url = http://a.invalid"
    ),
    "check": fails("check.equal(1, 2), check.equal(3, 4)", fixtures="check"),
    "codspeed": Case(
        "def test_NAME(benchmark): benchmark(abs, 1)\n" + PASSING,
        ["--codspeed", "--codspeed-max-time=0.01", "--codspeed-warmup-time=0"],
        pattern=r'"name": "test_\w"',
        report=".codspeed/*.json",
    ),
    "ctrf": Case(BOTH, ["--ctrf=r.json"], pattern=r'"(?:name|status|tests)": .*', report="r.json"),
    "custom_exit_code": Case(BOTH, ["--suppress-no-test-exit-code"]),
    "dotenv": Case(
        "def test_it(): assert not os.getenv('WHERE')",
        ini="env_files = a.env",
        files={"a.env": "WHERE=x"},
    ),
    "env": Case("def test_it(): assert not os.getenv('WHERE')", ini="env = WHERE=here"),
    "fakefs": Case(
        "def test_it(fs): fs.create_file('/a'); assert not os.path.exists(__file__)\n"
        "def test_module(fs_module): pass\ndef test_bad(fs_module): 1 / 0",
        ["-rA"],
        pattern=r"(?m)^(?:PASSED|FAILED) test_\S+",
    ),
    "faker": fails("assert int(faker.random_int()) == 0", fixtures="faker"),
    "flaky": Case("@pytest.mark.flaky\n" + SECOND_TIME, pattern=r"test_it passed 1 out of"),
    "freezer": fails("freezer.move_to('2001-01-01'); pytest.fail(str(time.time()))", "", "freezer"),
    "harvest": Case(
        BOTH,
        pattern=r"\S+",
        report="r.txt",
        files={"conftest.py": HARVESTS},
        needs_one_process=True,
    ),
    "hypothesispytest": Case(
        "from hypothesis import given, strategies\n@given(strategies.booleans())\ndef test_it(n): assert not n",
        ["--hypothesis-show-statistics"],
        pattern=r"(?m)^test_\w\.py::test_it:$",
    ),
    "icdiff": Case("def test_it(): assert [1, 2] == [1, 3]"),
    "inline_snapshot": Case(
        "from inline_snapshot import snapshot\ndef test_it(): assert 1 == snapshot()",
        ["--inline-snapshot=create"],
        pattern=r"snapshot\(1\)",
        report="test_?.py",
    ),
    "instafail": Case(BOTH, ["--instafail"]),
    "jaxtyping": Case(
        "import shapes, numpy\ndef test_it(): shapes.f(numpy.zeros(2))",
        ["--jaxtyping-packages=shapes,typeguard.typechecked"],
        files={
            "shapes.py": "import numpy, jaxtyping\ndef f(a: jaxtyping.Float[numpy.ndarray, '3']) -> int: return ''"
        },
    ),
    "memray": Case(
        "@pytest.mark.limit_memory('1 MB')\ndef test_it(): bytearray(2**22)\ndef test_ok(): bytearray(2**22)",
        ["--memray"],
        pattern=r"Allocation results for \S+",
    ),
    "playwright": Case(
        "def test_it(page): page.set_content('a'); 1 / 0",
        ["--screenshot=only-on-failure"],
        pattern=r"test-results/\S+png",
        report="test-results/*/*",
        files={"conftest.py": CHROMIUM, "test-results/old/old.png": "old"},
        plugins=("base_url",),
    ),
    "profiling": Case(
        "def test_NAME(): pass",
        ["--profile"],
        pattern=r"test_\w\.py",
        report="prof/combined.prof",
        needs_one_process=True,
    ),
    "pytest-bdd": Case(
        "from pytest_bdd import scenarios, given\nscenarios('a.feature')\n@given('a card')\ndef _(): 1 / 0",
        ["--cucumber-json=r.json"],
        pattern=r'"status": "\w+"',
        report="r.json",
        files={"a.feature": "Feature: f\n  Scenario: s\n    Given a card\n"},
        needs_one_process=True,
    ),
    "pytest-durations": Case(
        PASSING, ["--pytest-durations-min=0"], pattern=r"test_\w\.py::test_ok|call duration top"
    ),
    "pytest-factoryboy": fails(
        "assert int(card.size) == 2",
        "import factory, pytest_factoryboy\nclass Card:\n  def __init__(self, size): self.size = size\n"
        "@pytest_factoryboy.register\nclass CardFactory(factory.Factory):\n  size = 1\n  class Meta: model = Card",
        "card",
    ),
    "pytest-md-report": Case(
        BOTH, ["--md-report", "--md-report-output=r.md"], pattern=r"(?m)^\| .*", report="r.md"
    ),
    "pytest-retry": Case(
        SECOND_TIME + FAILING, ["--retries=1"], pattern=r"test_it passed on attempt"
    ),
    "pytest_csv": Case(
        BOTH, ["--csv=r.csv", "--csv-columns=id,status"], pattern=r".+", report="r.csv"
    ),
    "pytest_forked": Case(
        "def test_it(): os.abort()\n" + PASSING, ["--forked"], has_same_messages=False
    ),
    "pytest_github_actions_annotate_failures": Case(
        FAILING, pattern=r"::error file=\S*?(test_\w\.py,line=\d+)", env={"GITHUB_ACTIONS": "true"}
    ),
    "pytest_httpserver": fails(
        "httpserver.expect_request('/').respond_with_data('x')"
        "; opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))"
        "; pytest.fail(opener.open(httpserver.url_for('/')).read().decode())",
        "import urllib.request",
        "httpserver",
    ),
    "pytest_httpx": fails(
        "httpx_mock.add_response(500); httpx.get('http://a.invalid').raise_for_status()",
        "import httpx",
        "httpx_mock",
    ),
    "pytest_lazyfixture": Case(
        "from pytest_lazy_fixtures import lf\n@pytest.fixture\ndef one(): return 1\n"
        "@pytest.mark.parametrize('n', [lf('one'), 2])\ndef test_it(n): assert n == 1"
    ),
    "pytest_mock": fails("mocker.patch('os.write').assert_called()", fixtures="mocker"),
    "pytest_mpl": Case(
        DRAWS,
        ["--mpl-generate-hash-library=r.json"],
        pattern=r'"test_.*"',
        report="r.json",
        needs_one_process=True,
    ),
    "pytest_mpl, comparing": Case(
        DRAWS, ["--mpl", "--mpl-hash-library=h.json"], files={"h.json": '{"test_a.test_it": "0"}'}
    ),
    "pytest_ordering": Case(
        "@pytest.mark.run(order=-ord('NAME'))\ndef test_it(): events.note('r.txt', __name__)",
        pattern=r"(?s).+",
        report="r.txt",
        needs_one_process=True,
    ),
    "random_order": Case(
        "@pytest.mark.parametrize('n', range(9))\ndef test_it(n): events.note('NAME.txt', n)",
        ["--random-order", "--random-order-seed=1"],
        pattern=r"\d",
        report="?.txt",
    ),
    "recording": Case(FETCHES, ["--record-mode=once"], pattern="code: 200", report="cassettes/*/*"),
    "repeat": Case(SECOND_TIME, ["--count=3"]),
    "requests_mock": fails("requests.get('http://a.invalid')", "import requests", "requests_mock"),
    "respx": fails("httpx.get('http://a.invalid')", "import httpx", "respx_mock"),
    "snapshot": Case(
        "def test_it(snapshot): snapshot.assert_match('NAME', 'a.txt')",
        ["--snapshot-update"],
        pattern=r"snapshots/\S+ \w",
        report="snapshots/*/*/*",
    ),
    "socket": Case(
        "import socket\ndef test_it(): socket.socket()\n" + PASSING, ["--disable-socket"]
    ),
    "subtests": Case("def test_it(subtests):\n  with subtests.test(): 1 / 0"),
    "sugar": Case(BOTH, ["--force-sugar"]),
    "time_machine": fails(
        "time_machine.move_to(0, tick=False); pytest.fail(str(time.time()))", "", "time_machine"
    ),
    "timeouts": Case("def test_it(): time.sleep(2)\n" + PASSING, ["--execution-timeout=0.5"]),
    "typeguard": Case(
        "import typed\ndef test_it(): typed.f('')",
        ["--typeguard-packages=typed"],
        files={"typed.py": "def f(a: int): pass"},
    ),
    "unordered": Case(
        "from pytest_unordered import unordered\ndef test_it(): assert [1] == unordered([1, 2])",
        pattern=r"(?m)^ *E +Extra items in the (\w+)",
    ),
    "vcr": Case(
        FETCHES.replace("test_it", "test_NAME"),
        ["--vcr-record=once"],
        pattern="code: 200",
        report="cassettes/*",
    ),
}


def outcome(suite, case, command, *options):
    """The exit code, each test's result with the start of its message, and what the pattern finds."""
    for stale in (*suite.root.glob("*.once"), *suite.root.glob(case.report or "r.txt")):
        stale.unlink()
    source = f"import os, time, pytest, events\n{case.source}\n"
    suite.write({f"test_{name}.py": source.replace("NAME", name) for name in "ab"} | case.files)
    run = command(*options, "--junitxml=junit.xml", *case.options, env=case.env)
    if not suite.has("junit.xml"):
        return run.code, run.err
    results = {
        (
            test.get("classname"),
            test.get("name"),
            summary_of(tag) if case.has_same_messages else tag is test,
        )
        for test in ET.parse(suite.root / "junit.xml").iter("testcase")
        for tag in [it for it in test if it.tag in ("failure", "error", "skipped")][:1] or [test]
    }
    (suite.root / "junit.xml").unlink()
    reports = sorted(suite.root.glob(case.report)) if case.report else []
    texts = [f"{it.relative_to(suite.root)} {it.read_text('latin-1')}" for it in reports]
    text = "\n".join(texts) if case.report else run.text
    return run.code, results, sorted(re.findall(case.pattern, text)) if case.pattern else [None]


def summary_of(tag):
    return tag.get("message").partition("\n")[0][:60] if tag.tag == "failure" else tag.tag


@pytest.mark.parametrize(("name", "case"), CASES.items(), ids=CASES)
def test_the_same_as_plain_pytest(suite, name, case):
    plugin = name.partition(",")[0]
    suite.configure(pytest=case.ini).use_installed_plugins(plugin, *case.plugins)
    ours = outcome(suite, case, suite.run, "-j2", "--")
    if case.needs_one_process:
        assert ours[0] == 2 and " ".join(ONE_PROCESS[1].split("=")) in ours[1]
        ours = outcome(suite, case, suite.run, *ONE_PROCESS, "--")
    theirs = outcome(suite, case, suite.pytest)
    assert ours == theirs and theirs[1] and theirs[2]
    assert outcome(suite, case, suite.pytest, "-p", f"no:{plugin}") != theirs, "the plugin is idle"


def test_test_groups_is_refused(suite):
    suite.use_installed_plugins("test-groups").write({"test_a.py": BOTH, "test_b.py": BOTH})
    run = suite.run("--", "--test-group-count=2", "--test-group=1")
    assert run.code == 2 and "--shard I/2" in run.err


def test_messenger_sends_one_message_of_the_whole_run(suite):
    messages = []

    class Slack(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Slack) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hook = f"--slack_hook=http://127.0.0.1:{server.server_port}"
        suite.env["no_proxy"] = "127.0.0.1"
        suite.use_installed_plugins("pytest-messenger").write(
            {"test_a.py": BOTH, "test_b.py": BOTH}
        )
        assert suite.pytest(hook).code == suite.run("-j2", "--", hook).code == 1
        server.shutdown()
    assert len(messages) == 2 and messages[0] == messages[1] and "Failed=2" in str(messages[0])


@needs("pg_config")
def test_postgresql_has_a_server_for_each_process(suite):
    source = """
        import events
        def test_it(postgresql):
            postgresql.execute("create table a (n int)")
            postgresql.commit()
            events.signal(__name__), events.wait_for("test_a"), events.wait_for("test_b")
        def test_bad(postgresql): postgresql.execute("select n from a")
    """
    programs = subprocess.check_output(["pg_config", "--bindir"], text=True).strip()
    # PostgreSQL refuses to run as root.
    as_a_user = ["unshare", "--user", "--map-user=1", "--map-group=1"] * (os.geteuid() == 0)
    suite.use_installed_plugins("pytest_postgresql").write(
        {"test_a.py": source, "test_b.py": source}
    )
    option = f"--postgresql-exec={programs}/pg_ctl"
    ours, theirs = (
        suite.finish(
            suite.start(*arguments, option, command=[*as_a_user, shutil.which(name, path=BIN)])
        )
        for name, *arguments in (["run-tests", "-j2", "--"], ["pytest"])
    )
    assert ours.code == theirs.code == 1
    assert all(
        "2 passed" in run.out and "2 failed" in run.out and "UndefinedTable" in run.out
        for run in (ours, theirs)
    )

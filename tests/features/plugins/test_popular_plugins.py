"""Widely used plugins, each on one suite under plain pytest and under run-tests."""

import re
import xml.etree.ElementTree as ET
from dataclasses import dataclass, field

import pytest

from harness import FAILING, PASSING

pytestmark = pytest.mark.e2e

SECOND_TIME = "def test_it(request): assert not events.first_time(__name__ + '.once')"


@dataclass
class Case:
    """Two files have the source. The pattern must find the same in the report, or the output."""

    source: str
    options: list[str] = field(default_factory=list)
    ini: str = ""
    pattern: str = ""
    report: str = ""
    files: dict[str, str] = field(default_factory=dict)


CASES = {
    "anyio": Case("@pytest.mark.anyio\nasync def test_it(): pass"),
    "check": Case("def test_it(check): check.equal(1, 2), check.equal(3, 4)"),
    "custom_exit_code": Case(PASSING, ["--suppress-no-test-exit-code"]),
    "env": Case("def test_it(): assert os.environ['WHERE'] == 'here'", ini="env = WHERE=here"),
    "fakefs": Case(
        "def test_it(fs): fs.create_file('/a'); assert not os.path.exists(__file__)\n"
        "def test_module(fs_module): pass\ndef test_bad(fs_module): 1 / 0",
        ["-rA"],
        pattern=r"(?m)^(?:PASSED|FAILED) test_\S+",
    ),
    "faker": Case("def test_it(faker): assert faker.random_int() == 6311"),
    "flaky": Case("@pytest.mark.flaky\n" + SECOND_TIME, pattern=r"test_it passed 1 out of"),
    "freezer": Case(
        "def test_it(freezer): freezer.move_to('2001-01-01'); assert time.time() < 1e9",
        ["-rp"],
        pattern=r"PASSED test_\S+",
    ),
    "inline_snapshot": Case(
        "from inline_snapshot import snapshot\ndef test_it(): assert 1 == snapshot()",
        ["--inline-snapshot=create"],
        pattern=r"snapshot\(1\)",
        report="test_a.py",
    ),
    "instafail": Case(FAILING, ["--instafail"]),
    "pytest-bdd": Case(
        "from pytest_bdd import scenarios, given\nscenarios('a.feature')\n@given('a card')\ndef _(): pass",
        files={"a.feature": "Feature: f\n  Scenario: s\n    Given a card\n"},
    ),
    "pytest-durations": Case(
        PASSING, ["--pytest-durations-min=0"], pattern=r"test_\w\.py::test_ok|call duration top"
    ),
    "pytest-md-report": Case(
        PASSING + FAILING,
        ["--md-report", "--md-report-output=r.md"],
        pattern=r"(?m)^\| .*",
        report="r.md",
    ),
    "pytest-retry": Case(
        "@pytest.mark.flaky(retries=1)\n" + SECOND_TIME, pattern=r"test_it passed on attempt"
    ),
    "pytest_csv": Case(
        PASSING + FAILING, ["--csv=r.csv", "--csv-columns=id,status"], pattern=r".+", report="r.csv"
    ),
    "pytest_forked": Case("def test_it(): os.abort()\n" + PASSING, ["--forked"]),
    "pytest_httpserver": Case(
        "import urllib.request\ndef test_it(httpserver):\n"
        "  httpserver.expect_request('/').respond_with_data('x')\n"
        "  opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))\n"
        "  assert opener.open(httpserver.url_for('/')).read() == b'x'"
    ),
    "pytest_mock": Case(
        "def test_it(mocker): mocker.patch('os.write'), mocker.patch('builtins.open')",
        ["-rp"],
        pattern=r"PASSED test_\S+",
    ),
    "random_order": Case(
        "@pytest.mark.parametrize('n', range(5))\ndef test_it(n): pass", ["--random-order"]
    ),
    "repeat": Case(PASSING, ["--count=3"]),
    "socket": Case(
        "import socket\ndef test_it(): socket.socket()\n" + PASSING, ["--disable-socket"]
    ),
    "sugar": Case(PASSING + FAILING, ["--force-sugar"]),
}


@pytest.mark.parametrize(("plugin", "case"), CASES.items(), ids=CASES)
def test_the_same_as_plain_pytest(suite, plugin, case):
    def outcome(command, *options):
        source = f"import os, time, pytest, events\n{case.source}\n"
        suite.write({"test_a.py": source, "test_b.py": source} | case.files)
        for stale in suite.root.glob("*.once"):
            stale.unlink()
        run = command(*options, "--junitxml=junit.xml", *case.options)
        cases = ET.parse(suite.root / "junit.xml").iter("testcase")
        bad = ("failure", "error", "skipped")
        results = {
            (it.get("classname"), it.get("name"), any(tag.tag in bad for tag in it)) for it in cases
        }
        text = suite.read(case.report) if case.report else run.out
        found = sorted(re.findall(case.pattern, text)) if case.pattern else [None]
        if case.report:
            (suite.root / case.report).unlink()
        return run.code, results, found

    suite.configure(pytest=case.ini).use_installed_plugins(plugin)
    theirs = outcome(suite.pytest)
    assert theirs[1] and theirs[2]
    assert outcome(suite.run, "-j2", "--") == theirs

"""Patterns of public conftests, rebuilt from their descriptions, and held against plain pytest.

Each notes in the file `seen` what its project cares about. Those that are written for xdist are
held against xdist too.
"""

import re
from dataclasses import dataclass

import pytest

pytestmark = pytest.mark.e2e

HEAD = """
import glob, json, os, pathlib, shutil, tempfile, pytest, events
def saw(what): events.note("seen", what)
def is_worker(config): return hasattr(config, "workerinput")
"""


@dataclass(frozen=True)
class Pattern:
    conftest: str
    # The body of each file's test, which takes `request`.
    test: str = "pass"
    role: str = "standalone"
    # Its verdict is pytest's, but its files are so only if one process has all the tests.
    is_per_process: bool = False


PATTERNS = {
    "scipy: threads by the count of workers": Pattern(
        "def pytest_runtest_setup(): int(os.getenv('PYTEST_XDIST_WORKER_COUNT', 1)); saw('limited')",
        role="worker",
    ),
    "astropy: variables restored, and a warning on failures": Pattern(
        """
def pytest_configure(config):
    config.before = os.environ.get("XDG_CACHE_HOME", "")
    os.environ["XDG_CACHE_HOME"] = "cache"
def pytest_unconfigure(config): os.environ["XDG_CACHE_HOME"] = config.before
def pytest_terminal_summary(terminalreporter):
    if terminalreporter.stats.get("failed"): saw("warned")
""",
        "assert os.environ['XDG_CACHE_HOME'] == 'cache'",
    ),
    "pytorch: a report's writer outside workers": Pattern(
        """
class Writer:
    ids = []
    def pytest_runtest_logreport(self, report): self.ids.append(report.nodeid)
    def pytest_sessionfinish(self): saw(sorted(self.ids))
def pytest_configure(config):
    if not is_worker(config): config.pluginmanager.register(Writer())
""",
        role="lead",
    ),
    "cupy: a device by the worker's id": Pattern(
        """
@pytest.fixture(scope="session", autouse=True)
def rotate(worker_id): assert worker_id == "master" or int(worker_id[2:]) < 2
""",
        "events.note('seen', 'ran')",
        role="worker",
    ),
    "transformers: report files from the summary": Pattern(
        """
def pytest_terminal_summary(terminalreporter):
    pathlib.Path("result").write_text(str(len(terminalreporter.stats.get("passed", []))))
def pytest_sessionfinish(session, exitstatus):
    if exitstatus == 5: session.exitstatus = 0
"""
    ),
    "numpy: the summary fails on the interpreter's state": Pattern(
        """
def pytest_terminal_summary():
    if os.getenv("GIL"): pytest.exit("the GIL is back", returncode=1)
""",
        "os.environ['GIL'] = '1'",
    ),
    "cudf: variables for the session": Pattern(
        """
def pytest_sessionstart(): os.environ["NO_INIT"] = "1"
def pytest_sessionfinish(): os.environ.pop("NO_INIT", None)
""",
        "events.note('seen', os.environ['NO_INIT'])",
    ),
    "cudf: a file for each worker, which the controller joins": Pattern(
        """
def pytest_configure(config):
    name = config.workerinput["workerid"] if is_worker(config) else "main"
    config.results = open(f"results-{name}", "w")
def pytest_runtest_call(item): item.config.results.write(item.nodeid + "\\n")
def pytest_unconfigure(config):
    config.results.close()
    if not is_worker(config):
        saw(sorted(it for name in glob.glob("results-*") for it in open(name).read().split()))
""",
        role="lead",
        is_per_process=True,
    ),
    "jax: a chip by the worker's id, before collection": Pattern(
        "def pytest_collection(): os.environ['CHIP'] = os.getenv('PYTEST_XDIST_WORKER', 'gw0')[2:]",
        "events.note('seen', int(os.environ['CHIP']) < 2)",
        role="worker",
    ),
    "pyodide: outcomes kept in the cache": Pattern(
        """
def pytest_terminal_summary(terminalreporter, config):
    config.cache.set("own/passed", sorted(it.nodeid for it in terminalreporter.stats.get("passed", [])))
    pathlib.Path("result").write_text(str(config.cache.get("own/passed", None)))
"""
    ),
    "coveragepy: a file named by a constant from the import": Pattern(
        """
WORKER = os.getenv("PYTEST_XDIST_WORKER", "none")
@pytest.fixture(scope="session", autouse=True)
def pth():
    path = pathlib.Path(f"{WORKER}.pth")
    path.write_text("x")
    yield
    path.unlink()
""",
        "events.note('seen', 'ran')",
        role="lead",
    ),
    "psycopg: the finish leaves a message for the summary": Pattern(
        """
messages = []
def pytest_sessionfinish(session): messages.append(f"{session.testscollected} tests")
def pytest_terminal_summary(): pathlib.Path("result").write_text(messages[0])
"""
    ),
    "qutebrowser: a folder emptied at the start, and joined at the end": Pattern(
        """
def pytest_configure(): shutil.rmtree("prof", ignore_errors=True)
def pytest_unconfigure(): saw(len(glob.glob("prof/*")))
""",
        "os.makedirs('prof', exist_ok=True); open(f'prof/{__name__}', 'w').write(__name__)",
        is_per_process=True,
    ),
    "K3D: mismatches through workeroutput": Pattern(
        """
found = []
def pytest_configure_node(node): events.first_time("built") and saw("built")
def pytest_runtest_call(item):
    if not is_worker(item.config): events.first_time("built") and saw("built")
    found.append(item.nodeid)
def pytest_testnodedown(node): found.extend(getattr(node, "workeroutput", {}).get("found", []))
def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"): session.config.workeroutput["found"] = found
    elif found: saw(sorted(found)); session.exitstatus = 1
""",
        role="lead",
    ),
    "nf-core: folders named by the worker": Pattern(
        """
def pytest_configure(config):
    name = getattr(config, "workerinput", {}).get("workerid", "main")
    config.folder = os.environ["XDG_CONFIG_HOME"] = tempfile.mkdtemp(prefix=name)
def pytest_unconfigure(config): shutil.rmtree(config.folder)
""",
        "events.note('seen', os.path.isdir(os.environ['XDG_CONFIG_HOME']))",
        role="lead",
    ),
    "mace: figures that travel on the report": Pattern(
        """
def pytest_configure(): os.getenv("PYTEST_XDIST_WORKER")
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report):
    if report.when != "call": return
    if os.getenv("PYTEST_XDIST_WORKER"): report.rss = 7
    else: saw((report.nodeid, getattr(report, "rss", 7)))
""",
        role="lead",
    ),
    "MLOS: a shared folder through workerinput": Pattern(
        """
def pytest_configure(config):
    if not is_worker(config): config.shared = tempfile.mkdtemp()
def pytest_configure_node(node): node.workerinput["shared"] = node.config.shared
def pytest_unconfigure(config):
    if not is_worker(config): saw(len(os.listdir(config.shared))); shutil.rmtree(config.shared)
@pytest.fixture(autouse=True)
def shared(request):
    config = request.config
    folder = config.workerinput["shared"] if is_worker(config) else config.shared
    pathlib.Path(folder, request.path.name).touch()
""",
        role="lead",
    ),
    "myplugins: settings parsed once": Pattern(
        """
def pytest_configure(config):
    if not is_worker(config): config.settings = {"a": [1]}; saw("parsed")
def pytest_configure_node(node): node.workerinput["settings"] = node.config.settings
@pytest.fixture(autouse=True)
def settings(pytestconfig):
    saw(pytestconfig.workerinput["settings"] if is_worker(pytestconfig) else pytestconfig.settings)
""",
        role="lead",
    ),
    "mne-qt-browser: figures from a fixture, printed at the finish": Pattern(
        """
figures = {}
@pytest.fixture(autouse=True)
def store(request): figures[request.node.nodeid] = 1
def pytest_sessionfinish():
    for name in figures: saw(name)
"""
    ),
    "KiroCrew: the checkout compared before and after": Pattern(
        """
def pytest_sessionstart(session):
    if not is_worker(session.config): session.config.before = set(glob.glob("*.tmp"))
def pytest_sessionfinish(session):
    if not is_worker(session.config) and (left := set(glob.glob("*.tmp")) - session.config.before):
        saw(sorted(left)); session.exitstatus = 1
""",
        "open(f'{__name__}.tmp', 'w').close()",
        role="lead",
    ),
    "lib_src: a last line for a report": Pattern(
        "def pytest_sessionfinish(session): is_worker(session.config); saw('end')",
        is_per_process=True,
    ),
}
TESTS = [f"test_{name}.py" for name in "abcd"]


def outcome(suite, run):
    """Returns the verdict and all that the conftest has noted, and clears that away."""
    seen = sorted(suite.lines("seen")) if suite.has("seen") else []
    result = suite.read("result") if suite.has("result") else ""
    for name in ("seen", "result", "built", "*.tmp", "results-*"):
        for path in suite.root.glob(name):
            path.unlink()
    return run.code, seen, result


@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)
def test_a_public_pattern_gives_what_it_gives_under_pytest(suite, pattern):
    source = f"import os, events\ndef test_it(request): {pattern.test}"
    suite.use_installed_plugins().write({"conftest.py": HEAD + pattern.conftest})
    suite.write(dict.fromkeys(TESTS, source))
    plain = outcome(suite, suite.pytest())
    run = suite.run("-j1" if pattern.is_per_process else "-j2", "-v")
    assert re.search(r"role of conftest.py: (\w+)", run.out)[1] == pattern.role
    if pattern.is_per_process:
        assert outcome(suite, run)[0] == plain[0]
        assert plain[1] == ["end"] or "The earlier contents are in" in run.out
        run = suite.run("-j1", "--isolate=slot")
    ours = outcome(suite, run)
    if pattern.is_per_process:
        ours = ours[0], ours[1][-1:], ours[2]
    assert ours == plain
    if pattern.role == "lead":
        assert outcome(suite, suite.pytest("-n2")) == plain

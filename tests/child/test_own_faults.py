"""Our code in a test process survives what tests leave, and owns up when it does not."""

import resource
import textwrap

import pytest

from harness import PASSING
from oracle.ingredients import LEFTOVERS

pytestmark = pytest.mark.e2e

BREAKS_US = "import testlanes.{0}\ntestlanes.{0}.{1} = None\n"


@pytest.mark.parametrize(
    "options", [[], ["--changed", "--retries=1", "--lead=always"]], ids=" ".join
)
def test_what_tests_leave_does_no_harm(suite, options):
    head = "import os, pathlib, sys\nHERE = pathlib.Path(__file__).parent / 'sub'\n"
    for number, ingredient in enumerate(LEFTOVERS.values()):
        suite.write({f"test_{number}.py": head + textwrap.dedent(ingredient.source)})
    suite.write(
        {"conftest.py": "def pytest_sessionfinish(session): hasattr(session.config, 'workerinput')"}
    )
    assert suite.run("-j2", *options).code == 0


@pytest.mark.parametrize(
    "files",
    [
        {"test_a.py": BREAKS_US.format("child.recording.reports", "outcome_of") + PASSING},
        {"test_a.py": BREAKS_US.format("child.recording.costs", "system") + PASSING},
        {"conftest.py": BREAKS_US.format("child.listing.lister", "suite"), "test_a.py": PASSING},
        {
            "conftest.py": BREAKS_US.format("features.lead.in_pytest.session", "Replay")
            + "def pytest_terminal_summary(): pass",
            "test_a.py": PASSING,
            "test_b.py": PASSING,
        },
    ],
    ids=["in a test", "at the end", "in the listing", "in the lead"],
)
def test_an_exception_of_ours_is_exit_3(suite, files):
    process = suite.write(files).start("--retries=1")
    text = "".join(process.communicate())
    assert process.returncode == 3 and "a bug in run-tests" in text and "crashed" not in text


@pytest.mark.parametrize("mistake", ["session.config.absent", "__import__('os').stat('absent')"])
def test_an_exception_of_the_suites_is_not(suite, mistake):
    conftest = f"def pytest_collection_finish(session): {mistake}"
    assert (
        suite.write({"conftest.py": conftest, "test_a.py": PASSING}).run("-j2", "--changed").code
        == 1
    )


@pytest.mark.parametrize("size", [512, 1024])
def test_a_write_that_fails_in_the_listing_is_no_wrong_usage(suite, size):
    run = suite.write({"test_a.py": PASSING}).run(
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
    )
    assert run.code == 3 and "File too large" in run.text


@pytest.mark.parametrize("module", ["click", "testlanes.config.sources", "rich"])
def test_ctrl_c_during_our_imports(suite, module):
    patch = f"""
        import os, sys
        def interrupt(event, arguments):
            if event == "import" and arguments[0] == {module!r}: os.kill(os.getpid(), 2)
        sys.addaudithook(interrupt)
    """
    suite.write({"test_a.py": PASSING, "patch/sitecustomize.py": patch, "old.xml": "<testsuites/>"})
    run = suite.run("--junit-xml=old.xml", env={"PYTHONPATH": str(suite.root / "patch")})
    assert (run.code, suite.has("old.xml")) == (130, False) and "interrupted" in run.err


@pytest.mark.parametrize(("version", "is_said"), [((99, 0, 0), True), ((8, 0, 0), False)])
def test_a_pytest_that_is_newer_than_those_tested_gets_a_warning(suite, version, is_said):
    conftest = f"import pytest\npytest.version_tuple = {version}"
    run = suite.write({"conftest.py": conftest, "test_a.py": PASSING}).run()
    assert run.code == 0
    assert ("the newest that run-tests was tested with" in run.out) == is_said

"""A command line of pytest's, with the first word replaced, runs the same tests."""

import re
import shlex
import xml.etree.ElementTree as ET

import pytest

from harness import FAILING, PASSING
from testlanes.cli.pytest_line import divide

e2e = pytest.mark.e2e

OWN = {"-x": False, "-v": False, "-s": False, "-q": False, "-k": True, "-m": True, "--jobs": True}
OWN |= {"--color": True, "--collect-only": False}


@pytest.mark.parametrize(
    ("line", "ours", "paths", "theirs"),
    [
        ("a -xvs b", "-x -v -s", "a b", ""),
        ("-xrs -kfoo", "-x -k foo", "", "-rs"),
        ("-lx a -Werror", "-x", "a", "-l -Werror"),
        ("--cov -x a", "-x", "a", "--cov"),
        ("--tb=short a -W error", "", "a", "--tb=short -W error"),
        ("-k -x", "-k -x", "", ""),
        ("-n4 --maxprocesses 3", "--jobs 3", "", ""),
        ("--jobs 4 -- -n0 -xs -m gpu a", "--jobs 1 --jobs 4 -s -m gpu", "", "-x a"),
        ("--color yes --sw", "--exitfirst --last-failed --color always", "", ""),
    ],
)
def test_each_word_goes_to_whoever_has_it(line, ours, paths, theirs):
    division = divide(line.split(), OWN)
    found = division.ours, division.paths, division.pytest_args
    assert found == (ours.split(), paths.split(), theirs.split())


CONFTEST = """
    import events, pytest
    def pytest_addoption(parser):
        parser.addoption("--platform")
        parser.addoption("--boards", nargs="+")
        parser.addoption("--with-sim", action="store_true")
    @pytest.fixture(autouse=True)
    def note(request):
        option = request.config.option
        events.note("ran", (request.node.nodeid, option.platform, option.boards, option.with_sim))
"""
SOURCE = """
    import pytest, warnings
    def test_plain(): pass
    @pytest.mark.slow
    def test_slow(): pass
    def test_warns(): warnings.warn("old")
"""


@pytest.fixture
def project(suite):
    files = {f"{folder}/test_{folder}.py": SOURCE for folder in ("examples", "st", "other")}
    arguments = "\ufeffst\r\n--platform\r\nexamples\r\n\r\n-m\r\nnot slow\r\n".encode()
    return suite.write(files | {"conftest.py": CONFTEST, "saved.txt": arguments})


def ran(suite, run):
    lines = sorted(suite.lines("ran")) if suite.has("ran") else []
    (suite.root / "ran").unlink(missing_ok=True)
    return run.code, lines


@e2e
@pytest.mark.parametrize(
    "line",
    [
        'examples st -m "not slow" --platform a2a3',
        "--platform st examples",
        "--platform st",
        "--platform st st",
        "--with-sim st",
        "--with-sim st/test_st.py::test_slow",
        "st/test_st.py --platform other",
        "--platform st/test_st.py",
        "--boards st other -ra examples --with-sim other",
        "-W error st -p no:cacheprovider --tb short",
        "--ignore st --deselect other/test_other.py::test_slow -ra",
        "-svk plain -o xfail_strict=true st",
        "-k nothing --tb=short",
    ],
)
def test_a_line_runs_the_tests_that_it_runs_under_pytest(project, line):
    words = shlex.split(line)
    assert ran(project, project.run(*words)) == ran(project, project.pytest(*words))


@e2e
def test_typed_paths_replace_those_of_the_config_wherever_they_stand(project):
    project.configure("paths = ['other']")
    assert list(project.run("--with-sim", "st").files) == ["st/test_st.py"]
    assert list(project.run("--platform", "st").files) == ["other/test_other.py"]


@e2e
def test_a_file_of_arguments_is_read_as_people_save_it(project):
    expected = ran(project, project.pytest("st", "--platform", "examples", "-m", "not slow"))
    assert ran(project, project.run("@saved.txt")) == expected
    assert "names itself" in project.write({"loop": "@loop"}).run("@loop").err


@e2e
@pytest.mark.parametrize("rest", [["--with-sim", "st/tset.py"], ["--platform"]])
def test_what_only_the_conftest_can_refuse_is_exit_2(project, rest):
    assert ran(project, project.run("st/test_st.py", *rest)) == (2, [])


@e2e
@pytest.mark.parametrize("dashes", [[], ["--"]], ids=["before", "after"])
def test_what_has_another_name_here_is_translated(project, dashes):
    run = project.run(*dashes, "-n", "2", "--junitxml", "r.xml", "-m", "slow", "-k", "st", "--ff")
    assert run.code == 0 and "2 jobs" in run.out and list(project.junit("r.xml")) == ["test_slow"]
    listed = project.run("st", *dashes, "--co", "-q").listed
    assert listed == [it for it in project.pytest("st", "--co", "-q").listed if "::" in it]
    assert "note" in project.run(*dashes, "--fixtures", "-v").out


@e2e
def test_stepwise_goes_on_from_the_failure(suite):
    suite.write({"test_a.py": PASSING + FAILING + "def test_last(): pass"})
    assert list(suite.run("--sw").outcomes.values()) == ["passed", "failed", "not-run"]
    suite.write({"test_a.py": PASSING + "def test_bad(): pass\ndef test_last(): pass"})
    assert suite.run("--sw").outcomes == {"test_bad": "passed", "test_last": "passed"}


@e2e
def test_an_option_that_both_have_gets_a_warning(suite):
    conftest = "def pytest_addoption(parser): parser.addoption('--filter')"
    suite.write({"conftest.py": conftest, "test_a.py": PASSING})
    assert "a plugin or a conftest has it too" in suite.run("--filter", "test").out
    assert "has it too" not in suite.run("--timeout=9", "--", "--filter", "x").out


@e2e
def test_verbosity_reaches_pytests_diffs(suite):
    suite.write({"test_a.py": "def test_it(): assert 'a\\n' * 30 + 'the end' == ''"})
    # With one of these set, pytest cuts no diff.
    suite.env = {name: it for name, it in suite.env.items() if name not in ("CI", "BUILD_NUMBER")}
    assert "use '-vv' to show" in suite.run().out
    assert "use '-vv' to show" not in suite.run("-vv").out


@e2e
@pytest.mark.parametrize("place", ["line", "after", "addopts"])
@pytest.mark.parametrize(("option", "shown"), [("-s", "hello"), ("--setup-show", "SETUP    F rig")])
def test_output_that_an_option_asks_for_is_shown(suite, place, option, shown):
    source = "import pytest\n@pytest.fixture\ndef rig(): pass\ndef test_it(rig): print('hello')"
    suite.configure(pytest=f"addopts = {option}" if place == "addopts" else "")
    words = {"line": [option], "after": ["--", option], "addopts": []}[place]
    out = suite.write({"test_a.py": source}).run(*words).out
    assert shown in out and ("hello" in out) == (option == "-s")


JUNIT = """
    import time, pytest
    @pytest.fixture
    def slow(): time.sleep(0.01)
    class TestIt:
        def test_attribute(self, record_xml_attribute, slow):
            record_xml_attribute("assertions", "<3>"), record_xml_attribute("classname", "own")
        @pytest.mark.parametrize("n", [1])
        def test_fails(self, n): assert not n
    @pytest.mark.skip
    def test_skipped(): pass
"""


@e2e
@pytest.mark.parametrize("family", ["xunit1", "legacy", "xunit2"])
def test_junit_has_the_attributes_of_pytests_own_file(suite, family):
    def cases(name):
        found = ET.parse(suite.root / name).iter("testcase")
        return sorted(sorted((case.attrib | {"time": ""}).items()) for case in found)

    suite.configure(pytest=f"junit_family = {family}").write({"sub/test_a.py": JUNIT})
    suite.pytest("--junitxml=theirs.xml"), suite.run("--junitxml=ours.xml")
    suite.run("report", "--junit-xml=again.xml")
    assert cases("ours.xml") == cases("again.xml") == cases("theirs.xml")


@e2e
def test_junit_times_only_the_call_if_asked_and_places_a_crash(suite):
    conftest = """
        import pytest
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport():
            report = yield
            report.duration = {"call": 7}.get(report.when, 100)
            return report
    """
    suite.configure(pytest="junit_family = xunit1\njunit_duration_report = call")
    source = PASSING + "def test_dies(): __import__('os').abort()"
    suite.write({"conftest.py": conftest, "test_a.py": source}).run("--junitxml=r.xml")
    passed, crashed = ET.parse(suite.root / "r.xml").iter("testcase")
    assert passed.get("time") == "7.000"
    assert (crashed.get("file"), crashed.get("line")) == ("test_a.py", "1")


@e2e
def test_a_printed_id_can_be_pasted_in_a_folder_below_the_root(suite):
    suite.write({"sub/test_a.py": PASSING + FAILING})
    printed = re.search(r"--- failed (\S+)", suite.run(cwd="sub").out)[1]
    assert suite.run(printed, cwd="sub").outcomes == {"test_bad": "failed"}
    listed = suite.run("--co", "-k", "ok", cwd="sub").listed
    assert suite.run(*listed, cwd="sub").outcomes == {"test_ok": "passed"}


@e2e
@pytest.mark.parametrize("module", ["pkg", "pkg.tests.test_a"])
def test_a_printed_id_can_be_pasted_under_pyargs(suite, module):
    package = {"__init__.py": "", "tests/__init__.py": "", "tests/test_a.py": PASSING + FAILING}
    suite.write({f"../site/pkg/{name}": text for name, text in package.items()})
    suite.env["PYTHONPATH"] = str(suite.root.parent / "site")
    (listed,) = suite.run("--pyargs", module, "--co", "-k", "ok").listed
    assert suite.run("--pyargs", listed).outcomes == {"test_ok": "passed"}
    run = suite.run("--pyargs", module)
    printed = re.search(r"--- failed (\S+)", run.out)[1]
    assert suite.shell(run.results["rerun"]).outcomes == {"test_bad": "failed"}
    assert suite.run(printed).outcomes == {"test_bad": "failed"}


@e2e
def test_the_rerun_line_names_a_file_once(suite):
    run = suite.write({"test_a.py": FAILING, "test_b.py": PASSING}).run("test_a.py", "test_b.py")
    assert run.results["rerun"] == "run-tests --last-failed test_a.py"


@e2e
def test_files_without_a_match_count_only_in_the_totals_and_start_last(suite):
    suite.write({f"test_{name}.py": PASSING for name in "abc"})
    run = suite.write({"test_z.py": "def test_camera(): pass"}).run("-k", "Camera")
    assert "[1/4] test_z.py" in run.out and "test_a.py" not in run.out and "3 empty" in run.out
    assert "test_a.py" in suite.run("-k", "Camera", "-v").out


@e2e
def test_a_config_above_the_repository_is_named(suite):
    suite.configure("jobs = 1").write({"clone/.git/HEAD": "", "clone/test_a.py": PASSING})
    assert "run-tests.toml, which lies above this repository" in suite.run(cwd="clone").out
    assert "lies above" not in suite.run().out


@e2e
@pytest.mark.parametrize("blocks_signals", [False, True])
def test_a_timeout_in_a_session_fixture_says_that_each_file_pays(suite, blocks_signals):
    source = f"""
        import signal, time, pytest
        @pytest.fixture(scope="session")
        def simulator():
            if {blocks_signals}: signal.signal(signal.SIGALRM, signal.SIG_IGN)
            time.sleep(1000)
        def test_it(simulator): pass
    """
    run = suite.write({"test_a.py": source}).run("--timeout=0.5", "--grace=0.5")
    assert "while it set up the session fixture simulator" in run.out


@e2e
def test_the_table_counts_a_known_crash_as_known(suite):
    entry = "[[known]]\ntests = ['test_a.py::test_dies']\nreason = 'why'\noutcomes = ['crashed']"
    suite.configure(entry).write({"test_a.py": "def test_dies(): __import__('os').abort()"})
    header, _, row = [it.split() for it in suite.run().out.split("\n\n")[1].splitlines()]
    cells = dict(zip(header, row, strict=True))
    assert (cells["skipped"], cells["known"], cells["exit"]) == ("0", "1", "excused")


def test_two_dashes_end_an_options_values(suite):
    conftest = "def pytest_addoption(parser): parser.addoption('--backends', nargs='+')"
    suite.configure(pytest="testpaths = tests").write({"conftest.py": conftest})
    suite.write({"tests/test_a.py": PASSING, "extra/test_b.py": "def test_bad(): assert False"})
    line = "--backends", "cpu", "--", "extra"
    assert (suite.run(*line).outcomes, suite.pytest(*line).code) == ({"test_bad": "failed"}, 1)


@pytest.mark.parametrize("line", [["-p", "no:terminal"], ["--lf", "--lfnf", "none"]])
def test_a_rare_line_has_pytests_exit_code(suite, line):
    suite.write({"test_a.py": PASSING, "test_b.py": PASSING}).run()
    assert suite.run(*line).code == suite.pytest(*line).code


def test_a_config_key_that_is_typed_as_an_option_is_named(suite):
    run = suite.write({"test_a.py": PASSING}).run("--isolate-by", "device")
    assert run.code == 2 and "isolate-by is a key of the config" in run.err

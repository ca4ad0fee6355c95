"""Files and services that a suite means to have one of, although it now has many sessions."""

import re

import pytest

from harness import PASSING

pytestmark = pytest.mark.e2e

FILES = {f"test_{name}.py": PASSING for name in "abcd"}
HEAD = "import json, logging, os, pathlib, shutil, pytest\n"
SESSION = "@pytest.fixture(scope='session', autouse=True)\n"
LOSSES = {
    "worker's log": (
        "def pytest_configure():\n"
        "  worker = os.getenv('PYTEST_XDIST_WORKER', 'main')\n"
        "  logging.basicConfig(filename=f'{worker}.log', filemode='w', force=True)\n"
        "def pytest_runtest_setup(item): logging.root.handlers[0].handle(logging.makeLogRecord({'msg': item.nodeid}))",
        r"pytest_configure \(conftest.py:4\) replaced gw\d.log",
    ),
    "renamed at teardown": (
        SESSION + "def report(request):\n  yield\n  draft = pathlib.Path(f'{os.getpid()}.tmp')\n"
        "  draft.write_text(request.session.items[0].nodeid)\n  draft.replace('r.txt')",
        r"report \(conftest.py:7\) replaced r.txt",
    ),
    "emptied folder": (
        SESSION
        + "def empty(): shutil.rmtree('out', ignore_errors=True); os.makedirs('out', exist_ok=True)\n"
        "@pytest.fixture(autouse=True)\n"
        "def shot(request): os.system(f'mkdir -p out; echo x > out/{request.path.stem}')",
        r"empty \(conftest.py:3\) deleted out/test_",
    ),
}
HARMLESS = {
    "append": "def pytest_runtest_setup(item): open('log', 'a').write(item.nodeid)",
    "same text": "def pytest_sessionstart(): pathlib.Path('env.txt').write_text('x')",
    "read first": "def pytest_runtest_setup(item):\n  path = pathlib.Path('all')\n"
    "  path.write_text((path.read_text() if path.exists() else '') + item.nodeid)",
    "own file": SESSION
    + "def db():\n  open('db', 'w').write(str(os.getpid()))\n  yield\n  os.remove('db')",
    "cache": "def pytest_runtest_setup(item): item.config.cache.set('a/b', item.nodeid)",
    "narrow fixture": "@pytest.fixture(autouse=True)\ndef f(request):\n"
    "  open('before', 'w').write(request.node.nodeid)\n  yield\n  open('after', 'w').write(request.node.nodeid)",
}


@pytest.mark.parametrize("jobs", ["-j1", "-j2"])
@pytest.mark.parametrize(("conftest", "said"), LOSSES.values(), ids=LOSSES)
def test_a_file_that_a_later_process_undoes_is_named(suite, conftest, said, jobs):
    run = suite.write(FILES | {"conftest.py": HEAD + conftest}).run(jobs)
    assert run.code == 0 and re.search(said, run.out) and "--isolate slot" in run.out


@pytest.mark.parametrize("jobs", ["-j1", "-j2"])
def test_each_version_of_a_replaced_file_is_kept(suite, jobs):
    conftest = "def pytest_sessionfinish(session): pathlib.Path('out/r.txt').write_text(session.items[0].nodeid)"
    run = suite.write(
        FILES | {"conftest.py": HEAD + conftest, "out/r.txt": "of an earlier run"}
    ).run(jobs)
    folder = suite.root / re.search(r"earlier contents are in (\S+)\. ", run.out)[1]
    versions = [path.read_text() for path in folder.glob("out/r.txt.*")] + [suite.read("out/r.txt")]
    if jobs == "-j1":
        assert sorted(versions) == [f"{name}::test_ok" for name in FILES]
    assert len(set(versions)) == len(versions) > 1 and "of an earlier run" not in versions


def test_what_is_past_the_limit_of_copies_is_counted(suite):
    conftest = """
def pytest_sessionfinish():
    with open("big", "w") as file: file.write(str(os.getpid())), file.truncate(60 * 2**20)
"""
    run = suite.write(FILES | {"conftest.py": HEAD + conftest}).run()
    assert "but for 2 versions past the limit of 100M" in run.out


@pytest.mark.parametrize(("hook", "is_whole"), [("logreport(report)", True), ("call(item)", False)])
def test_a_file_that_the_lead_writes_last_gets_a_note_only_if_that_has_less(suite, hook, is_whole):
    conftest = f"""
seen = set()
def pytest_runtest_{hook}: seen.add({hook[:-1].partition("(")[2]}.nodeid)
def pytest_terminal_summary(): pathlib.Path("seen").write_text(json.dumps(sorted(seen)))
"""
    run = suite.write(FILES | {"conftest.py": HEAD + conftest}).run("-j2")
    kept = list(suite.root.glob(".run-tests/latest/replaced/seen.*"))
    assert run.code == 0 and ("another process" not in run.out) == is_whole
    assert suite.read("seen").count("test_ok") == 4 if is_whole else kept


def test_one_process_is_a_way_out(suite):
    suite.write(FILES | {"conftest.py": HEAD + LOSSES["worker's log"][0]})
    assert "another process" not in suite.run("-j1", "--isolate=slot").out
    assert len(suite.lines("gw0.log")) == 4


def test_what_loses_nothing_is_no_news(suite):
    rewrites = (
        "open('at import', 'w').write(__name__)\ndef test_it(): open('out', 'w').write(__name__)"
    )
    for number, conftest in enumerate(HARMLESS.values()):
        suite.write({f"d{number}/conftest.py": HEAD + conftest})
        suite.write({f"d{number}/test_{number}{name}.py": rewrites for name in "ab"})
    run = suite.run()
    assert run.code == 0 and "another process" not in run.out


SERVICE = """
    import pathlib, subprocess, pytest
    @pytest.fixture(scope="session")
    def service(tmp_path_factory):
        note = tmp_path_factory.getbasetemp().parent / "service"
        if not note.exists():
            note.write_text(str(subprocess.Popen(["sleep", "1000.5"]).pid))
            subprocess.Popen(["sleep", "999"])
        return int(note.read_text())
"""
USES_IT = "import psutil\ndef test_it(service): assert psutil.Process(service).status() != 'zombie'"


@pytest.mark.parametrize("mode", ["--start=fork", "--start=spawn", "--isolate=test"])
def test_a_failure_names_a_killed_service_and_following_that_keeps_it(suite, mode):
    suite.write({"conftest.py": SERVICE} | dict.fromkeys(FILES, USES_IT))
    run = suite.run(mode)
    assert run.code == 1 and "test_b.py failed after `sleep 1000.5`, which test_a.py" in run.out
    run = suite.configure(re.search(r"keep-alive = .*", run.out)[0]).run(mode)
    assert run.code == 0 and "sleep 999" in run.out and "sleep 1000" not in run.out

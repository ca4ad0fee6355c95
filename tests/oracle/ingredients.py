"""The oracle's vocabulary: parts of a suite, each sound until an edit breaks it.

In a file's name and text, `@` is the part's own name, and `BROKEN` is True or False. A part has a
folder to itself. Its tests use `kit`, which is `KIT` below.
"""

from dataclasses import dataclass, field

KIT = """
import os, time

IS_PLAIN = "ORACLE_IS_PLAIN" in os.environ
OUTSIDE = os.environ["ORACLE_OUTSIDE"]

def is_armed(name):
    try:
        os.rmdir(f"{OUTSIDE}/armed/{name}")
    except OSError:
        return False
    return True

def die(how):
    assert not IS_PLAIN, "plain pytest would not live to give the other outcomes"
    how()

def take_time():
    # So that idle slots find tests worth taking over.
    time.sleep(0 if IS_PLAIN else 0.2)
"""

ROOT_CONFTEST = """
import os, threading, zlib, pytest, kit

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    with open(f"{kit.OUTSIDE}/ran", "a") as ran:
        ran.write(item.nodeid + "\\n")
    if kit.is_armed(f"pause-{zlib.crc32(item.nodeid.encode())}"):
        os.mkdir(f"{kit.OUTSIDE}/paused")
        threading.Event().wait()
"""

_HEAD = (
    "import atexit, ctypes, os, pathlib, sys, pytest, kit\nHERE = pathlib.Path(__file__).parent\n"
)


@dataclass(frozen=True)
class Ingredient:
    """`source` is its test file. In `files`, a pair is the sound text and the broken one.

    There, None is no file, and a name that ends in `.so` is compiled from its text.
    """

    source: str = ""
    files: dict = field(default_factory=dict)
    # The options under which it has gone wrong, or may. Half of a story's runs take one set.
    provokes: tuple = ()
    # And the selection under which it has.
    selection: tuple = ()
    # What every run needs: options, and settings for its own files.
    options: tuple = ()
    override: str = ""
    own_files: str = "test_{name}.py"
    # The keys of a [[known]] entry for its `test_listed`. Plain pytest gets a marker instead.
    known: str = ""
    # Its tests may run once more, to show how a process of theirs ends.
    owes_exits: bool = False
    # Its conftest's, in `plugin-roles`.
    role: str = ""
    env: dict = field(default_factory=dict)
    pytest_args: tuple = ()
    plugin: str = ""
    # Two parts that have the same cannot be in one suite.
    takes: str = ""
    # pytest loads its conftest at the start.
    is_initial: bool = False
    # It has a test that fails once, in a run that arms it.
    hiccups: bool = False
    # Each test has pytest's outcome. Otherwise only the verdict is the same.
    is_exact: bool = True
    # Broken, it is red under plain pytest: in this lane alone, or in any.
    fails: bool | str = True
    # Broken, it may be red although pytest is green, as the docs say.
    errs_towards_red: bool = False
    # A run has this in its output.
    says: str = ""

    @property
    def all_files(self):
        return ({"test_@.py": self.source} if self.source else {}) | self.files

    @property
    def is_of_the_machine(self):
        return any(name.startswith("{outside}/bin/") for name in self.files)

    @staticmethod
    def head_for(name):
        return _HEAD if name.endswith(".py") and name.startswith(("test_", "conftest")) else ""


SPLIT, ISOLATED, SHARED = ("-j2", "--split"), ("--isolate=test",), ("--isolate=slot",)
RETRY, CHANGED = ("--retries=1",), ("--changed",)

_SOME_TESTS = """
    def test_first(): pass
    @pytest.mark.slow
    def test_slow_one(): {}
    @pytest.mark.parametrize("n", [1, 2])
    def test_last(n): pass
"""


def _test_that(statement, **more):
    return Ingredient(_SOME_TESTS.format(f"BROKEN and {statement}"), **more)


OUTCOMES = {
    "failure": _test_that("1 / 0"),
    "abort": _test_that("kit.die(os.abort)"),
    "exit 0": _test_that("kit.die(lambda: os._exit(0))"),
    "native exit": _test_that("kit.die(lambda: ctypes.CDLL(None).exit(1))"),
    "crashed child": Ingredient(
        """
        import multiprocessing, subprocess
        from unittest import mock
        def test_first(): assert not hasattr(mock.create_autospec(subprocess.Popen), "returncode")
        def test_child():
            child = multiprocessing.get_context("fork").Process(target=os.abort if BROKEN else int)
            child.start(), child.join()
            assert not child.exitcode
        """,
        provokes=(("--child-stacks",),),
    ),
    "hang": Ingredient(
        """
        def test_first(): pass
        @pytest.mark.timeout(0.5 if BROKEN else 60)
        def test_hangs(): BROKEN and kit.die(lambda: kit.time.sleep(1000))
        """
    ),
    "markers": Ingredient(
        """
        @pytest.mark.skip
        def test_skips(): 1 / 0
        @pytest.mark.xfail
        def test_xfails(): 1 / 0
        @pytest.mark.xfail
        def test_xpasses(): pass
        class TestStrict:
            @pytest.mark.slow
            @pytest.mark.xfail(strict=True)
            def test_it(self): assert BROKEN
        """
    ),
    "fixture errors": Ingredient(
        """
        @pytest.fixture
        def before(): assert not BROKEN
        @pytest.fixture
        def after():
            yield
            assert not BROKEN
        def test_setup(before): pass
        @pytest.mark.slow
        def test_teardown(after): pass
        """
    ),
    "subtests": Ingredient(
        """
        import unittest
        class TestCase(unittest.TestCase):
            def test_it(self):
                for n in range(2):
                    with self.subTest(n): self.assertFalse(BROKEN and n)
        """
    ),
    "import error": Ingredient("assert not BROKEN\ndef test_it(): pass", errs_towards_red=True),
    "sticky error": Ingredient(
        """
        context = []
        def test_first(): pass
        def test_guilty():
            context.append(BROKEN and not kit.IS_PLAIN)
            assert not BROKEN, "an illegal memory access was encountered"
        def test_last(): assert not any(context)
        """,
        provokes=(RETRY, SHARED),
    ),
    "crash of an earlier test's work": Ingredient(
        """
        class TestQueue:
            queue = []
            def test_guilty(self): BROKEN and self.queue.append(os.abort)
            def test_victim(self): [kit.die(work) for work in self.queue]
        """,
        options=("--isolate=file",),
        override="retries = 1",
        is_exact=False,
    ),
    "leaked process": Ingredient(
        """
        import subprocess
        def test_it():
            if BROKEN and not kit.IS_PLAIN: subprocess.Popen(["sleep", "1000"], start_new_session=True)
        """,
        fails=False,
    ),
    "fails in one lane": Ingredient(
        _SOME_TESTS.format("assert not (BROKEN and os.environ.get('LANE') == 'a')"), fails="a"
    ),
    "flaky": Ingredient(
        _SOME_TESTS.format("assert not kit.is_armed('@')"),
        provokes=(RETRY,),
        hiccups=True,
        fails=False,
    ),
    "flaky crash": Ingredient(
        _SOME_TESTS.format("kit.is_armed('@') and os.abort()"),
        provokes=(RETRY,),
        hiccups=True,
        fails=False,
    ),
}

_XFAIL = "@pytest.mark.xfail(kit.IS_PLAIN, reason='known', strict=True{})"
_PROVOKES_KNOWN = (RETRY, SHARED, ("--maxfail=1",), ("--lead=always",), CHANGED)


def _known(source, keys="expect = 'fail'", **more):
    return Ingredient(source, known=keys, provokes=_PROVOKES_KNOWN, **more)


KNOWN = {
    "known failure that passes": _known(f"{_XFAIL.format('')}\ndef test_listed(): assert BROKEN"),
    "known failure that fails otherwise": _known(
        f"{_XFAIL.format(', raises=KeyError')}\ndef test_listed(): BROKEN and 1 / 0, {{}}[0]",
        "match = 'KeyError'",
    ),
    "known crash before a crash at exit": _known(
        "def test_first(): BROKEN and atexit.register(os.abort)\n"
        f"{_XFAIL.format('')}\ndef test_listed(): kit.die(os.abort)\ndef test_last(): pass",
        "outcomes = ['crashed']",
        owes_exits=True,
    ),
    "known failure that crashes": _known(
        f"{_XFAIL.format(', raises=KeyError')}\ndef test_listed(): BROKEN and kit.die(os.abort), {{}}[0]"
    ),
    "known failure before a wider teardown": _known(
        """
        @pytest.fixture(scope="module")
        def rig():
            yield
            assert not BROKEN
        def test_listed(rig): pytest.xfail() if kit.IS_PLAIN else 1 / 0
        """,
        "expect = 'flaky'",
        is_exact=False,
    ),
    "known skip beside a longer name": _known(
        "@pytest.mark.skipif(kit.IS_PLAIN, reason='known')\ndef test_listed(): os.abort()\n"
        "def test_listed_too(): assert not BROKEN",
        "expect = 'skip'",
    ),
}

# What only the end of a process, or its collection, shows. Each is paired with each cut below.
_FACTS = {
    "exit code at exit": {"source": "def test_first(): BROKEN and atexit.register(os._exit, 23)"},
    "crash at exit": {"source": "def test_first(): BROKEN and atexit.register(os.abort)"},
    "session hook": {
        "source": "def test_first(pytestconfig): pytestconfig.leaks_@ = BROKEN",
        "files": {
            "conftest.py": """
            def pytest_sessionfinish(session):
                if getattr(session.config, "leaks_@", False): session.exitstatus = 1
            """
        },
    },
    "collection error": {
        "source": "class TestIt:\n    @pytest.mark.parametrize('m' if BROKEN else 'n', [1])\n"
        "    def test_it(self, n): pass",
        "pytest_args": ("--continue-on-collection-errors",),
        "is_exact": False,
        "errs_towards_red": True,
    },
}
_STICKY = "raise RuntimeError('an illegal memory access was encountered')"
_CUTS = {
    "a sticky xfail": {"source": f"@pytest.mark.xfail\ndef test_cut(): {_STICKY}"},
    "a known sticky error": {
        "source": f"{_XFAIL.format('')}\ndef test_listed(): {_STICKY}",
        "known": "expect = 'fail'",
    },
    "a known crash": {
        "source": f"{_XFAIL.format('')}\ndef test_listed(): kit.die(os.abort)",
        "known": "match = 'SIGABRT'",
    },
    "a flaky crash": {
        "source": "def test_cut(): kit.is_armed('@') and os.abort()",
        "hiccups": True,
    },
}
PAIRS = {
    f"{fact_name} behind {cut_name}": Ingredient(
        **fact | cut | {"source": f"{fact['source']}\n{cut['source']}\ndef test_last(): pass"},
        provokes=(RETRY, (*RETRY, *SHARED)),
        owes_exits=True,
    )
    for fact_name, fact in _FACTS.items()
    for cut_name, cut in _CUTS.items()
}

_LEFT_BEHIND = {
    "a proxy that removes itself": """
        import weakref
        class Module: pass
        def leave(count):
            garbage = Module()
            garbage.cycle = garbage
            def remove(_):
                sys.modules.pop(f"left{count}", None)
                if count % 2: sys.modules[f"stays{count}"] = None
                if count < 500: leave(count + 1)
            sys.modules[f"left{count}"] = weakref.proxy(garbage, remove)
        def test_it(): leave(0)
    """,
    "odd modules": """
        import weakref
        class Lazy:
            def __getattr__(self, name): raise RuntimeError("woken")
        def test_it():
            sys.modules.update({"_pytest.none": None, "_pytest.dead": weakref.proxy(Lazy())})
    """,
    "a deleted folder": """
        def test_it(tmp_path):
            (tmp_path / "gone").mkdir()
            os.chdir(tmp_path / "gone")
            os.rmdir(tmp_path / "gone")
            os.chdir(HERE.parent)
    """,
    "values without a text": """
        class Mute:
            def __str__(self): raise RuntimeError
        def test_it(record_property): record_property("value", Mute())
    """,
    "functions that are pickled": """
        import copy, pickle
        def test_it():
            for function in (os.stat, os.lstat, os.open, os.access, os.path.exists):
                assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
    """,
}
LEFTOVERS = {
    name: Ingredient(source, provokes=(("-j2",), ("-j2", "--changed")), fails=False)
    for name, source in _LEFT_BEHIND.items()
}

_TEARDOWN = """
    @pytest.fixture(scope={!r})
    def rig():
        yield
        assert not BROKEN
    @pytest.mark.parametrize("n", range(8))
    @pytest.mark.xfail
    def test_uses(rig, n): kit.take_time(); 1 / 0
"""
_LEAKS = "def test_leaks(): BROKEN and {}\ndef test_flaky(): kit.is_armed('@') and {}\n"
_CELLS = """
    class Cell(pytest.Item):
        def runtest(self):
            kit.take_time()
            exec(self.text, self.parent.variables)
    class Notebook(pytest.File):
        def collect(self):
            self.variables = {}
            for number, text in enumerate(self.path.read_text().splitlines()):
                cell = Cell.from_parent(self, name=f"cell{number}")
                cell.text = text
                yield cell
    def pytest_collect_file(file_path, parent):
        if file_path.suffix == ".cells": return Notebook.from_parent(parent, path=file_path)
"""
_JUDGED = {"provokes": (RETRY, (*RETRY, *SHARED), (*RETRY, "-j2")), "hiccups": True}

SMALLER_RUNS = {
    "module teardown": Ingredient(
        _TEARDOWN.format("module") + "    def test_last(): pass\n",
        provokes=(SPLIT, ISOLATED),
        is_exact=False,
        errs_towards_red=True,
    ),
    "session teardown": Ingredient(
        _TEARDOWN.format("session").replace("range(8)", "[0]"),
        {"test_@_later.py": "def test_later(): pass"},
        is_exact=False,
        errs_towards_red=True,
        # Another part may come last, and end in an xfail.
        fails=False,
    ),
    "teardown of another test's fixture": Ingredient(
        """
        @pytest.fixture(scope="module")
        def rig():
            yield
            assert not BROKEN
        def test_uses(rig): pass
        def test_last(): pass
        """,
        provokes=(RETRY, ("--lf",)),
        is_exact=False,
    ),
    "crash at exit": _test_that("atexit.register(os.abort)"),
    "crash at exit, after a flaky crash": Ingredient(
        _LEAKS.format("atexit.register(os.abort)", "os.abort()"), **_JUDGED
    ),
    "exit code 1 at exit, after a flaky test": Ingredient(
        _LEAKS.format("atexit.register(os._exit, 1)", "1 / 0"), **_JUDGED
    ),
    "session hook, after a flaky test": Ingredient(
        _LEAKS.format("sys.modules['leaks_@'].append(1)", "1 / 0")
        .replace("sys.modules['leaks_@']", "pytestconfig.leaks_@")
        .replace("test_leaks()", "test_leaks(pytestconfig)"),
        {
            "conftest.py": """
            def pytest_configure(config): config.leaks_@ = []
            def pytest_sessionfinish(session, exitstatus):
                if exitstatus == 0 and session.config.leaks_@: session.exitstatus = 1
            """
        },
        **_JUDGED,
    ),
    "leak check for a controller": Ingredient(
        "def test_it(leak_@): pass",
        {
            "conftest.py": (
                """
                STATE = {"leaks": 0}
                @pytest.fixture
                def leak_@(): STATE["leaks"] += BROKEN
                def pytest_sessionfinish(session):
                    if hasattr(session.config, "workerinput"): return
                    if STATE["leaks"]: session.exitstatus = 1
                """,
            )
            * 2,
        },
        provokes=(("-j2",), ("--lead=always",)),
    ),
    "leak check with a chosen role": Ingredient(
        "def test_it(): os.environ['LEAK_@'] = 'BROKEN'",
        {
            "conftest.py": """
            def pytest_sessionfinish(session):
                if not hasattr(session.config, "workerinput") and os.getenv("LEAK_@") == "True":
                    session.exitstatus = 1
            """,
            "test_@_more.py": "def test_more(): pass",
        },
        provokes=(("-j2",), ("--lead=always",)),
        role="standalone",
    ),
    "leak check by a program": Ingredient(
        "def test_it(): os.environ['LEAK_@'] = 'BROKEN'",
        {
            "conftest.py": """
            def pytest_sessionfinish(session):
                # Not through workeroutput.
                if hasattr(session.config, "workerinput") or not session.testscollected: return
                session.exitstatus |= bool(os.system('test "$LEAK_@" != True'))
            """,
            "test_@_more.py": "def test_more(): pass",
        },
        provokes=(("-j2",), ("--lead=always",)),
    ),
    "hook that renames reports": _test_that(
        "1 / 0",
        files={
            "conftest.py": """
            @pytest.hookimpl(wrapper=True)
            def pytest_runtest_makereport():
                report = yield
                report.nodeid += " " * (report.when == "teardown")
                return report
            """
        },
    ),
    "leak check by workeroutput": Ingredient(
        "def test_it(pytestconfig): pytestconfig.leaks_@ = BROKEN",
        {
            "conftest.py": """
            heard = []
            def pytest_sessionfinish(session):
                has_leaks = getattr(session.config, "leaks_@", False)
                if hasattr(session.config, "workeroutput"): session.config.workeroutput["@"] = has_leaks
                elif has_leaks or any(heard): session.exitstatus = 1
            @pytest.hookimpl(optionalhook=True)
            def pytest_testnodedown(node): heard.append(getattr(node, "workeroutput", {}).get("@"))
            """
        },
        is_initial=True,
        takes="the whole run",
    ),
    "marker that a hook widens": Ingredient(
        "@pytest.mark.smoke\ndef test_it(): assert not BROKEN",
        {
            "conftest.py": """
            def pytest_configure(config):
                config.addinivalue_line("markers", "smoke")
                if config.option.markexpr: config.option.markexpr = f"({config.option.markexpr}) or smoke"
            """
        },
        selection=("-m", "slow"),
    ),
    "service for the whole run": Ingredient(
        "def test_it(service_@): assert not BROKEN",
        {
            "conftest.py": """
            import fcntl, subprocess
            @pytest.fixture(scope="session")
            def service_@(tmp_path_factory, request):
                home = tmp_path_factory.getbasetemp()
                with open((home if kit.IS_PLAIN else home.parent) / "@.pid", "a+") as note:
                    fcntl.flock(note, fcntl.LOCK_EX)
                    if not note.tell() and not os.path.getsize(note.name):
                        service = subprocess.Popen(["sleep", "1234"])
                        note.write(str(service.pid))
                        if kit.IS_PLAIN: request.addfinalizer(service.kill)
                    note.seek(0)
                    os.kill(int(note.read()), 0)
            """,
            "test_@_more.py": "def test_more(service_@): pass",
        },
        override="keep-alive = ['sleep 1234']",
        own_files="test_{name}*.py",
        provokes=(("-j2",), ISOLATED),
    ),
    "one-time work": Ingredient(
        "def test_it(pytestconfig): assert pytestconfig.option.built_@ == os.getenv('BUILT_@') == 'False'",
        {
            "conftest.py": (
                """
                def pytest_addoption(parser): parser.addoption("--built-@")
                def pytest_configure(config):
                    if not hasattr(config, "workerinput"):
                        config.option.built_@ = os.environ["BUILT_@"] = "BROKEN"
                """,
            )
            * 2,
        },
        provokes=(("-j2",), ("--no-worker-id",)),
        is_initial=True,
    ),
    "notebook": Ingredient(
        files={
            "conftest.py": _CELLS,
            "@.cells": "x = BROKEN\nassert not globals().get('x')\n" + "pass\n" * 5 + "x",
        },
        provokes=(RETRY, SPLIT, ISOLATED, ("--lf",)),
    ),
    "pytest-mypy": Ingredient(
        "def test_it(): pass",
        {"z_@.py": ("x: int = 1", "x: int = ''"), "z_@_more.py": ("", "")},
        provokes=(("-j2",),),
        plugin="mypy",
        pytest_args=("--mypy", "--mypy-config-file=mypy.ini"),
        takes="the collection",
        is_exact=False,
    ),
    "collected once": Ingredient(
        """
        def test_always(): pass
        if kit.is_armed("@"):
            def test_once(): pass
        """,
        provokes=(("--repeat=3",),),
        fails=False,
        takes="once",
    ),
    "not skipped once": Ingredient(
        """
        def test_once():
            if not kit.is_armed("@"): pytest.skip()
        """,
        provokes=(("--repeat=3",),),
        fails=False,
        takes="once",
    ),
    "hook that raises in the listing": Ingredient(
        "def test_it(): pass",
        {
            "conftest.py": """
            def pytest_ignore_collect(collection_path):
                assert not (BROKEN and collection_path.name == "data_@")
            """,
            "data_@": "",
            "test_@_more.py": "def test_more(): pass",
        },
        override="trust-exit-code = true",
        takes="the collection",
        is_exact=False,
        errs_towards_red=True,
    ),
    "lead that judges all files": Ingredient(
        "def test_a(): BROKEN and pytest.skip('@')",
        {
            "test_@_more.py": ("def test_b(): pytest.skip('@')",) * 2,
            "conftest.py": (
                """
                skips = []
                def pytest_runtest_logreport(report):
                    if report.skipped and "@" in report.nodeid: skips.append(report)
                def pytest_sessionfinish(session):
                    if not hasattr(session.config, "workerinput") and skips[1:]: session.exitstatus = 1
                """,
            )
            * 2,
        },
        provokes=(CHANGED,),
        is_initial=True,
        # No one file fails, and no one shard.
        takes="the whole run",
    ),
}

_C_READER = """
    #include <stdio.h>
    #include <dlfcn.h>
    int first(char *path) { FILE *f = fopen(path, "r"); int c = fgetc(f); fclose(f); return c; }
    int ask(char *name) {
        void *library = dlopen(name, RTLD_NOW);
        if (!library) return -1;
        int answer = ((int (*)(void)) dlsym(library, "answer"))();
        dlclose(library);
        return answer;
    }
"""
_ANSWERS = ("int answer(void) { return 1; }", "int answer(void) { return 2; }")
_DATA = {"data.txt": ("1", "22")}


def _input(statement, files=_DATA, **more):
    source = statement if "def test" in statement else f"def test_it():\n    {statement}"
    return Ingredient(source, files, provokes=(CHANGED, (*CHANGED, "-j2")), **more)


_NATIVE = "ctypes.CDLL(str(HERE / 'reader.so'))"
_DRIVER = {"LD_LIBRARY_PATH": "{outside}/lib"}

INPUTS = {
    "data file": _input("assert (HERE / 'data.txt').read_text() == '1'"),
    "build product": _input(
        "assert (HERE / 'build/add.cubin').read_text() == '1'", {"build/add.cubin": ("1", "2")}
    ),
    "golden output": _input("assert (HERE / 'a.out').read_text() == '1'", {"a.out": ("1", "2")}),
    "file that is opened to update": _input("assert open(HERE / 'data.txt', 'r+b').read() == b'1'"),
    "file beside a temporary one": _input(
        "import tempfile; tempfile.NamedTemporaryFile(dir=HERE).close(); "
        "assert (HERE / 'data.txt').read_text() == '1'"
    ),
    "namespace package": _input(
        "import space_@.part; assert not space_@.part.x",
        {"{outside}/space_@/part.py": "x = BROKEN"},
    ),
    "library that is loaded": _input(
        "assert ctypes.CDLL('lib@.so').answer() == 1",
        {"{outside}/lib/lib@.so": _ANSWERS},
        env=_DRIVER,
    ),
    "helper module": _input("import lib_@; assert not lib_@.x", {"lib_@.py": "x = BROKEN"}),
    "generator of cases": _input(
        "@pytest.mark.parametrize('case', (HERE / 'cases').glob('*.txt'), ids=lambda it: it.name)\n"
        "def test_it(case): assert case.name == 'old.txt'",
        {"cases/old.txt": "", "cases/new.txt": (None, "")},
    ),
    "call that pytest makes": _input(
        "pytest.raises(FileNotFoundError, os.listdir, HERE / 'cases')", {"cases/a": (None, "")}
    ),
    "pattern with a plain end": _input(
        "assert not list(HERE.glob('*/x.json'))", {"a/other": "", "a/x.json": (None, "")}
    ),
    "DirEntry.stat": _input(
        "assert [it.stat().st_size for it in os.scandir(HERE / 'd')] == [1]", {"d/a": ("1", "22")}
    ),
    "through a descriptor": _input(
        "folder = os.open(HERE, os.O_RDONLY); assert os.stat('data.txt', dir_fd=folder).st_size == 1"
    ),
    "database by URI": _input(
        "import sqlite3; sqlite3.connect(f'file:{HERE}/d.db?mode=ro', uri=True).execute('select * from sqlite_master')",
        {"d.db": ("", "not a database")},
    ),
    "attached database": _input(
        "import sqlite3; sqlite3.connect(':memory:').execute(f\"attach '{HERE}/d.db' as d\").execute('select * from d.sqlite_master')",
        {"d.db": ("", "not a database")},
    ),
    "module by path": _input(
        "import importlib.util as u; spec = u.spec_from_file_location('conf', HERE / 'app.conf.py'); "
        "conf = u.module_from_spec(spec); spec.loader.exec_module(conf); assert not conf.x",
        {"app.conf.py": "x = BROKEN"},
    ),
    "file that only the lead reads": _input(
        "def test_it(): pass",
        _DATA
        | {
            "conftest.py": (
                """
                def pytest_sessionfinish(session):
                    if not hasattr(session.config, "workerinput"):
                        session.exitstatus |= (HERE / "data.txt").read_text() != "1"
                """,
            )
            * 2
        },
        is_initial=True,
    ),
    "editable install": _input(
        "import installed_@; assert not installed_@.x",
        {
            "{outside}/one/installed_@.py": "x = False",
            "{outside}/other/installed_@.py": "x = True",
            "{outside}/site-packages/@.pth": ("../one", "../other"),
        },
    ),
    "file that C reads": _input(
        f"assert {_NATIVE}.first(bytes(HERE / 'data.txt')) == ord('1')",
        _DATA | {"reader.so": _C_READER},
    ),
    "library that C closes": _input(
        f"assert {_NATIVE}.ask(bytes(HERE / 'kernel.so')) == 1",
        {"reader.so": _C_READER, "kernel.so": _ANSWERS},
    ),
    "driver that ctypes seeks": _input(
        "try: ctypes.CDLL('lib@.so')\n    except OSError: pytest.skip()\n    1 / 0",
        {"{outside}/lib/lib@.so": (None, _ANSWERS[0]), "{outside}/lib/other": ""},
        env=_DRIVER,
    ),
    "driver that C seeks": _input(
        f"assert {_NATIVE}.ask(b'lib@.so') < 0; pytest.skip()",
        {
            "reader.so": _C_READER,
            "{outside}/lib/lib@.so": (None, _ANSWERS[0]),
            "{outside}/lib/other": "",
        },
        env=_DRIVER,
    ),
    "another model": _input(
        f"assert {_NATIVE}.first(f'{{kit.OUTSIDE}}/model'.encode()) == ord('T'); pytest.skip()",
        {
            "reader.so": _C_READER,
            "{outside}/model": ("T4", "H100"),
            "{outside}/bin/nvidia-smi": '#!/bin/sh\necho "0, GPU-a, 16384, $(cat $ORACLE_OUTSIDE/model)"',
        },
        takes="the vendor",
    ),
    "subprocess": _input(
        "import subprocess; assert subprocess.check_output(['cat', HERE / 'data.txt']) == b'1'"
    ),
}

# What a runtime makes of its variables, on a machine that has this many cards.
_ON_A_CARD = """
    def seen(cards, *names):
        cards = list(range(cards))
        for ids in (os.environ.get(f"{name}_VISIBLE_DEVICES") for name in names):
            if ids is not None:
                wanted = [int(it) for it in ids.split(",") if it]
                known = __import__("itertools").takewhile(lambda it: it < len(cards), wanted)
                cards = [cards[it] for it in known]
        return cards
"""


def _machine(tool, script, body, marker="", **more):
    source = f"{_ON_A_CARD}    {marker}\n    def test_it():\n        {body}\n"
    files = {f"test_@_{n}.py": (source,) * 2 for n in range(3)}
    files[f"{{outside}}/bin/{tool}"] = f"#!/bin/sh\n{script}"
    return Ingredient(
        files=files, options=("--devices=auto",), takes="the vendor", fails=False, **more
    )


_AMD = "echo '" + '[{"gpu": 0, "hip_id": %d}, {"gpu": 1, "hip_id": %d}]' + "'"
_NPUS = "NPU ID  Slot ID  Chip ID  Chip Phy-ID  Chip Name" + "".join(
    f"\n{n}  {40 + n}  0  {n}  Ascend950PR" for n in range(8)
)

DEVICES = {
    "variable with more cards than there are": _machine(
        "nvidia-smi",
        "printf '0, GPU-a, 16384, T4\\n1, GPU-b, 16384, T4\\n'",
        "seen(2, 'CUDA') or pytest.skip()",
        env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"},
    ),
    "AMD ids with gaps": _machine(
        "amd-smi", _AMD % (2, 5), "seen(2, 'ROCR', 'HIP') or pytest.skip()"
    ),
    "AMD under Ray": _machine(
        "amd-smi",
        _AMD % (0, 1),
        "assert 'HIP_VISIBLE_DEVICES' in os.environ or 'ROCR_VISIBLE_DEVICES' not in os.environ",
    ),
    "Ascend 950": _machine(
        "npu-smi",
        f"echo '{_NPUS}'",
        "assert len(seen(8, 'ASCEND_RT')) >= 2",
        "@pytest.mark.device_count(2)",
    ),
    "MIG": _machine(
        "nvidia-smi",
        "[ $1 = -L ] && printf 'GPU 0: H200 (UUID: GPU-a)\\n  MIG 1g.18gb Device 0: (UUID: MIG-b)\\n' "
        "|| echo '0, GPU-a, 143771, H200'",
        "assert int(os.environ.get('RUN_TESTS_LEASE', '0 0').split()[1]) <= 16 * 2**30",
    ),
    "checker without an exit code": Ingredient(
        "def test_it(): pass",
        {"{outside}/bin/valgrind": '#!/bin/sh\nexec "$@"'},
        override="wrapper = 'valgrind'",
        says="--error-exitcode",
        fails=False,
    ),
}

_UNCLEAN = "allow-at-exit = ['hang', 'crash', 'os-exit']\nexit-timeout = 2"

SIMULATORS = {
    "simulator that does not exit": Ingredient(
        """
        import threading
        def test_first():
            kit.IS_PLAIN or threading.Thread(target=threading.Event().wait).start()
        def test_it(): assert not BROKEN
        """,
        override=_UNCLEAN,
        provokes=(RETRY, SHARED),
    ),
    "exit code that is not allowed": Ingredient(
        "def test_it(): BROKEN and atexit.register(os._exit, 23)",
        override=_UNCLEAN,
        is_exact=False,
    ),
    "a device for each process": Ingredient(
        """
        seen = set()
        @pytest.mark.parametrize("device", ["cpu", "cuda"])
        @pytest.mark.parametrize("n", [1, 2])
        def test_it(device, n):
            seen.add(device)
            kit.IS_PLAIN or len(seen) == 1 or pytest.skip()
            assert not (BROKEN and device == "cuda")
        """,
        override="isolate-by = ['device']",
        provokes=(SPLIT, SHARED, RETRY),
    ),
}

INGREDIENTS = OUTCOMES | KNOWN | PAIRS | LEFTOVERS | SMALLER_RUNS | INPUTS | DEVICES | SIMULATORS

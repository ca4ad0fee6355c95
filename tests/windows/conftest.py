import json

import pytest

from harness import Run, Suite, wait_until
from windows import wine


class WindowsSuite(Suite):
    """The commands are those of a virtual environment under Wine."""

    def __init__(self, folder):
        super().__init__(folder)
        self.env |= wine.ENV
        self.env["SUITE_ROOT"] = self.tag = wine.on_windows(self.root)
        self.env["RUN_TESTS_LOCK_DIR"] = wine.on_windows(folder / "locks")
        # Wine reads file names by the first. Python then has the ANSI code page, as on Windows.
        self.env |= {"LC_ALL": "C.UTF-8", "PYTHONUTF8": "0"}

    def start(self, *arguments, program="run-tests", **options):
        options.setdefault("command", ["wine", str(wine.SCRIPTS / f"{program}.exe")])
        return super().start(*arguments, errors="replace", **options)

    def run(self, *arguments, **options) -> Run:
        run = self.finish(self.start(*arguments, **options))
        # A Unix process outlives its Windows one by a moment.
        wait_until(lambda: not self.processes())
        return run

    def python(self, *arguments, patience=90, **options):
        return self.finish(self.start(*arguments, program="python", **options), patience)

    def json(self, name):
        return json.loads(self.read(name))


@pytest.fixture(scope="session")
def wine_server():
    assert (wine.SCRIPTS / "run-tests.exe").exists(), "`make test-windows` sets Wine up"
    wine.start_server()


@pytest.fixture
def suite(tmp_path, wine_server):
    built = WindowsSuite(tmp_path / "a földer")
    yield built
    built.close()

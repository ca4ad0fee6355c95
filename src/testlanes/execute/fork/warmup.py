"""A dry pytest run in the template, so that no child pays for lazy imports and cold caches."""

import contextlib
import gc
import io
import os
import sys
import tempfile
from pathlib import Path

import pytest

from testlanes.child import internals

_MODULE = "test_run_tests_warm_up"
_SOURCE = """\
import pytest

@pytest.fixture
def value():
    yield 1

@pytest.mark.parametrize("number", [1, 2])
def test_passes(value, number):
    assert value <= number

class TestClass:
    @pytest.mark.skipif(True, reason="warm-up")
    def test_skips(self):
        pass
"""


def warm_up(scratch: str) -> None:
    """Runs pytest on a made-up file. No plugin, config or conftest of the suite takes part."""
    environment, path = os.environ.copy(), sys.path[:]
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    try:
        with (
            tempfile.TemporaryDirectory(dir=scratch) as folder,
            contextlib.redirect_stdout(io.StringIO()),
            internals.remembering_builtin_fixtures(),
        ):
            Path(folder, "pytest.ini").write_text("[pytest]\n")
            Path(folder, "tests").mkdir()
            Path(folder, "tests", f"{_MODULE}.py").write_text(_SOURCE)
            pytest.main([folder, "--noconftest", "-m", "not absent"])
    finally:
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = path
        sys.modules.pop(_MODULE, None)
        # Otherwise each child would collect this garbage, and the imports', at its shutdown.
        gc.unfreeze()
        gc.collect()

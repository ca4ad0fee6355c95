"""Keeps a project that has this one as a submodule from collecting its tests and examples."""

import sys
from pathlib import Path

HERE = Path(__file__).parent

# pytest has put it there to import this file, and our folders would shadow the project's own.
if sys.path[0] == str(HERE) != str(Path.cwd()):
    del sys.path[0]


def pytest_ignore_collect(config):
    return None if config.rootpath.resolve() == HERE.resolve() else True

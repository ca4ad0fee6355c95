"""Code for single plugins, a module each. The plugin's row in `known.py` names its module."""

import sys

import pytest

from testlanes.child.journal import JournalWriter


class Workarounds:
    """Registers the recorders for plugins that are loaded, even if only a conftest loads them."""

    def __init__(self, journal: JournalWriter) -> None:
        self._journal = journal

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        register = session.config.pluginmanager.register
        # Each is imported late, since most processes would only pay for it at their shutdown.
        if "pytest_benchmark" in sys.modules:
            from testlanes.features.plugins.in_pytest.workarounds import benchmark

            register(benchmark.BenchmarkRecorder(self._journal))
        if "pytest_dependency" in sys.modules:
            from testlanes.features.plugins.in_pytest.workarounds import dependency

            register(dependency.DependencyRecorder(self._journal))

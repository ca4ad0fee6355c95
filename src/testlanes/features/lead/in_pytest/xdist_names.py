"""The hooks, fixtures and marker that suites know from pytest-xdist, for when it is absent."""

import uuid
from typing import Any

import pytest

from testlanes.child import internals


class _Hooks:
    def pytest_xdist_setupnodes(self, config: pytest.Config, specs: Any) -> None: ...

    def pytest_configure_node(self, node: Any) -> None: ...

    def pytest_testnodeready(self, node: Any) -> None: ...

    def pytest_testnodedown(self, node: Any, error: object) -> None: ...


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    # A conftest's `pytest_plugins` may have brought xdist since.
    if not internals.has_hook_spec(config, "pytest_configure_node"):
        config.pluginmanager.add_hookspecs(_Hooks)
    config.addinivalue_line("markers", "xdist_group(name): tests that never run at the same time")


@pytest.fixture(scope="session")
def worker_id(request: pytest.FixtureRequest) -> str:
    """`gw0`, `gw1` and so on, or `master` in a process that is not a worker."""
    return str(getattr(request.config, "workerinput", {}).get("workerid", "master"))


@pytest.fixture(scope="session")
def testrun_uid(request: pytest.FixtureRequest) -> str:
    """The same in every worker of one run."""
    return str(getattr(request.config, "workerinput", {}).get("testrunuid", uuid.uuid4().hex))

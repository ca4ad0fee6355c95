"""Keeps a session that runs no test from writing or deleting the suite's reports."""

from collections.abc import Generator

import pytest

from testlanes.child import internals
from testlanes.features.plugins.in_pytest.inventory import END_HOOKS, plugins_of

__tracebackhide__ = True


class ReportSuppressor:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, object, object]:
        for plugin in plugins_of(session.config):
            muted = ["pytest_terminal_summary"]
            if not plugin.is_own:
                muted = list(END_HOOKS) if plugin.sums_up else ["pytest_sessionfinish"]
            elif plugin.sums_up and "pytest_sessionstart" not in plugin.hooks:
                # With a start, its finish may have to give a lock or a device back.
                muted.append("pytest_sessionfinish")
            if "pytest_sessionstart" not in plugin.hooks:
                internals.mute(plugin.of_one_process)
            for name in muted:
                internals.mute(plugin.hooks.get(name, ()))
        return (yield)

"""Hands every process's coverage data to the suite's own pytest-cov, to report and judge once."""

from collections.abc import Generator
from typing import Any

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import Request, Step


def require_valid_config(config: pytest.Config) -> None:
    """Or every test process would crash on it."""
    from coverage import Coverage
    from coverage.exceptions import CoverageException

    try:
        Coverage(config_file=config.option.cov_config)
    except CoverageException as error:
        raise pytest.UsageError(f"coverage's config is wrong: {error}") from None


class CoverageMerger:
    def __init__(self, request: Request, journal: JournalWriter) -> None:
        self._request = request
        self._journal = journal

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        plugin = internals.coverage_plugin(session.config)
        lost = sum(not self._add(plugin, path) for path in self._request.coverage_files)
        # --no-cov-on-fail reads this count, and a missed fail_under raises it.
        failures = session.testsfailed = int(self._request.run_failed)
        session.config.option.continue_on_collection_errors = True
        result = yield
        self._journal.write(
            Step.ANSWERED,
            report=plugin.cov_report.getvalue(),
            total=plugin.cov_total,
            required=plugin.options.cov_fail_under if session.testsfailed > failures else None,
            lost=lost,
            is_empty=not plugin.cov_controller.cov.get_data().measured_files(),
        )
        return result

    def _add(self, plugin: Any, path: str) -> bool:
        from coverage import CoverageData
        from coverage.exceptions import CoverageException

        part = CoverageData(path)
        # pytest-cov combines whatever lies beside its data file under a longer name.
        copy = CoverageData(plugin.cov_controller.cov.config.data_file, suffix=True)
        try:
            part.read()
            copy.update(part, map_path=self._local_path)
        except CoverageException:
            copy.erase()
            return False
        return True

    def _local_path(self, path: str) -> str:
        for remote, local in self._request.path_aliases.items():
            if path.startswith(remote):
                return local + path.removeprefix(remote)
        return path

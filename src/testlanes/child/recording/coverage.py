"""Hands every process's coverage data to the suite's own pytest-cov, to report and judge once.

pytest-cov has no API for data that it did not measure itself. So this uses the attributes of its
plugin object, `_cov`, as versions 5.0 to 7.1 have them.
"""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import CoverageTask, Step
from testlanes.system import paths


def has_gate(config: pytest.Config) -> bool:
    """Returns whether `fail_under` is set. Raises for a config that would crash every process."""
    from coverage import Coverage
    from coverage.exceptions import CoverageException

    try:
        own = Coverage(config_file=config.option.cov_config).config.fail_under
    except CoverageException as error:
        raise pytest.UsageError(f"coverage's config is wrong: {error}") from None
    return bool(own if config.option.cov_fail_under is None else config.option.cov_fail_under)


class CoverageMerger:
    def __init__(self, task: CoverageTask, folder: str, journal: JournalWriter) -> None:
        self._task = task
        self._folder = folder
        self._journal = journal

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        plugin: Any = session.config.pluginmanager.get_plugin("_cov")
        lost = sum(not self._add(plugin.cov_controller.cov, path) for path in self._task.data_files)
        fail_under = plugin.options.cov_fail_under
        if self._task.is_shard:
            plugin.options.cov_fail_under = None
        # --no-cov-on-fail reads this count, and a missed fail_under raises it.
        failures = session.testsfailed = int(self._task.run_failed)
        session.config.option.continue_on_collection_errors = True
        result = yield
        # Only now is this the `coverage.Coverage` that holds the combined data.
        combined = plugin.cov_controller.cov
        gate = None
        if self._task.is_shard and fail_under:
            files = self._missed_by_file(combined, session.config.rootpath)
            precision = getattr(plugin.options, "cov_precision", None)
            precision = combined.config.precision if precision is None else precision
            gate = {"fail_under": fail_under, "precision": precision, "files": files}
        self._journal.write(
            Step.ANSWERED,
            report=str(plugin.cov_report.getvalue()),
            total=plugin.cov_total,
            required=fail_under if session.testsfailed > failures else None,
            gate=gate,
            lost=lost,
            is_empty=not combined.get_data().measured_files(),
        )
        return result

    def _missed_by_file(self, combined: Any, rootdir: Path) -> dict[str, object]:
        from coverage.exceptions import NoDataError

        report = Path(self._folder, "coverage.json")
        try:
            combined.json_report(outfile=str(report), ignore_errors=True)
        except NoDataError:
            return {}
        files = {}
        for path, found in json.loads(report.read_bytes())["files"].items():
            counts = found["summary"]
            missed = [str(line) for line in found["missing_lines"]]
            missed += [f"{start}>{end}" for start, end in found.get("missing_branches", ())]
            # An installed package's file must have the same name on every machine.
            name = paths.relative(path, rootdir).rpartition("-packages/")[2]
            files[name] = {
                "size": counts["num_statements"] + counts.get("num_branches", 0),
                "missed": missed,
            }
        return dict(files)

    def _add(self, coverage: Any, path: str) -> bool:
        from coverage import CoverageData
        from coverage.exceptions import CoverageException

        part = CoverageData(path)
        # pytest-cov combines whatever lies beside its data file under a longer name.
        copy = CoverageData(coverage.config.data_file, suffix=True)
        try:
            part.read()
            copy.update(part, map_path=self._local_path)
        except CoverageException:
            copy.erase()
            return False
        return True

    def _local_path(self, path: str) -> str:
        for remote, local in self._task.path_aliases.items():
            if path.startswith(remote):
                return local + path.removeprefix(remote)
        return path

"""Has syrupy judge unused snapshots once, in the lead, over the whole run.

syrupy takes the first worker's collection for every worker's, as under xdist. Here each process
collects other files. This uses private names of the versions that have `utils.decompress_json`
(tested with 6.1 to 8.0). Older ones cannot merge workers, and run standalone.
"""

import sys

import pytest


def prepare_snapshot_report(
    config: pytest.Config, sessions: int, arguments: list[str], keyword: str, has_deselected: bool
) -> None:
    """Gives syrupy every process's tests, the run's selection, and how many reports to expect."""
    reports = getattr(getattr(config, "_syrupy", None), "_worker_reports", None)
    if not reports or not hasattr(sys.modules.get("syrupy.utils"), "decompress_json"):
        return
    utils = sys.modules["syrupy.utils"]
    items = [item for report in reports for item in utils.decompress_json(report["collected"])]
    collected = list({item["nodeid"]: item for item in items}.values())
    if has_deselected and collected:
        # If some test is collected and not selected, syrupy judges only the tests that ran.
        collected.append(collected[0] | {"nodeid": "deselected"})
    reports[0]["collected"] = utils.compress_json(collected)
    # With fewer reports than `numprocesses`, syrupy judges and deletes nothing, and warns.
    config.option.numprocesses, config.option.maxprocesses = sessions, None
    config.option.pythonwarnings = [*(config.option.pythonwarnings or ()), "ignore:syrupy"]
    config.option.file_or_dir, config.option.keyword = arguments, keyword

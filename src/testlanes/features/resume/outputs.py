"""The files that runs in this checkout write their reports and their output to."""

import contextlib
import os
from pathlib import Path

from testlanes.model.plan import Plan
from testlanes.store.files import load_state, save_state
from testlanes.store.runs import STORE
from testlanes.system import paths, system


def outputs_of_runs(root: str) -> set[str]:
    """Returns the paths from the root. No run takes these for sources, whichever wrote them."""
    return load_state(_list_file(root), set[str]) or set()


def note_outputs(plan: Plan) -> None:
    settings = plan.settings
    written = [settings.json, settings.junit_xml, settings.html]
    written += [path for suite in plan.suites for path in (suite.junit_path, suite.log_file)]
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            written += filter(os.path.isfile, [system.own.path_of(descriptor)])
    names = {paths.relative(path, plan.root) for path in written if path}
    if not names <= outputs_of_runs(plan.root):
        # The lock is for shards, which start together.
        with contextlib.suppress(OSError), system.holding_lock(f"{_list_file(plan.root)}.lock"):
            save_state(_list_file(plan.root), sorted(names | outputs_of_runs(plan.root)))


def _list_file(root: str) -> Path:
    return Path(root, STORE, "outputs")

"""`--changed`: makes a record for each green file, of what its processes have used."""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from testlanes import variables
from testlanes.child.protocol import BY_PRODUCTS, INPUTS_SUFFIX
from testlanes.execute.host import Host
from testlanes.features.changed.records import Inputs, Record, Records
from testlanes.model.digests import digest
from testlanes.model.errors import SIGNAL_BASE
from testlanes.model.plan import Job, Plan
from testlanes.model.results import FileResult, RunResult, Status
from testlanes.runner.state import Tally
from testlanes.store import states
from testlanes.store.states import ABSENT, Checkout, States, files_of_checkout
from testlanes.system import paths, system

_GREEN = (Status.PASSED, Status.SKIPPED, Status.EMPTY)
# Python, pytest, the loader and drivers read these variables unnoticed.
_VARIABLES_ALWAYS_READ = (
    *("PYTHON*", "PYTEST_ADDOPTS", "PYTEST_PLUGINS"),
    *("LD_*", "DYLD_*", "LANG", "LC_*", "TZ"),
)
_TEMP_VARIABLES = {"TMPDIR", "TEMP", "TMP"}
_PROCESS_PATH = re.compile(r"/proc/(self|thread-self|\d+)\b|/dev/(fd|pts|tty|std(in|out|err))\b")
# Files in /proc change by the second, so only their presence counts.
_VOLATILE_PATH = re.compile(r"/proc/(?!driver/)")


class _NotCacheable(Exception):
    """Raised with the reason why a file's inputs are not all known."""


def record_inputs(
    host: Host, plan: Plan, tally: Tally, run: RunResult, parts_of_leads: dict[int, str]
) -> None:
    if not plan.settings.changed or plan.settings.cluster or not plan.jobs:
        return
    # A run's problem, other than a signal, would vanish next time if its files were left out.
    has_no_problem = all(problem.exit_code > SIGNAL_BASE for problem in run.problems)
    suspects = {path for file in run.files for path in file.suspects}
    recorder = _Recorder(host, plan.root)
    # A full disk is reported when the run's results are written.
    with contextlib.suppress(OSError):
        for job in plan.jobs:
            file, parts = tally.files[job.id], tally.findings[job.id].parts
            if job.id in parts_of_leads:
                parts = [*parts, parts_of_leads[job.id]]
            if has_no_problem and file.status in _GREEN and job.path not in suspects:
                recorder.keep(job, file, parts)
            else:
                recorder.records.keep(job, None)
        recorder.close()


def note_reports(plan: Plan, reports: Iterable[Path]) -> None:
    """Notes the run's reports, so that no later run takes one for an input of native code."""
    written = [*map(str, reports), *(suite.log_file for suite in plan.suites if suite.log_file)]
    with contextlib.suppress(OSError):
        Records(plan.root).note_reports(paths.relative(path, plan.root) for path in written)


class _Recorder:
    def __init__(self, host: Host, root: str) -> None:
        self._root, self.records = root, Records(root)
        self._states = States(root, variables.inherited())
        self._checkout = Checkout(root, self._states)
        self._began = host.began_at
        self._temp_folders = tuple(place + os.sep for place in (host.scratch, *host.tmp_paths.made))
        self._is_input = functools.cache(self._may_be_an_input)
        self._has_changed = functools.cache(self._has_changed_in_the_run)
        # A part stands for a process. The files of one shared process have the same sets.
        self._sets_of = functools.cache(self._keep_sets_of)
        self._checkout_set = functools.cache(self._keep_checkout)
        self._with_native_code: set[str] = set()
        # The first command that each test process has started, by part.
        self._processes_started: dict[str, str] = {}

    def keep(self, job: Job, file: FileResult, parts: list[str]) -> None:
        sets: dict[str, None] = {}
        reason_not_to_cache = ""
        try:
            for part in dict.fromkeys(parts):
                sets |= dict.fromkeys(self._sets_of(part, bool(job.settings.devices)))
                if part in self._processes_started and job.settings.inputs is None:
                    raise _NotCacheable(
                        f"it starts another process ({self._processes_started[part]}), whose "
                        "inputs are not followed. Declare what that reads in `inputs`, or [] if "
                        "it reads nothing that matters"
                    )
        except _NotCacheable as why:
            sets, reason_not_to_cache = {}, str(why)
        # A file that is judged by its exit code has no test results, but counts as one test.
        tests = len(file.tests) or int(file.status is Status.PASSED)
        checkout = ""
        if not reason_not_to_cache and not self._with_native_code.isdisjoint(parts):
            sets[self.records.keep_set(dict(self._library_inputs(job)))] = None
            if job.settings.inputs is None:
                checkout = self._checkout_set(job.settings.changed_ignore)
        record = Record(
            tests=tests,
            cache_key=job.cache_key,
            sets=tuple(sets),
            checkout=checkout,
            reason_not_to_cache=reason_not_to_cache,
        )
        self.records.keep(job, record)

    def close(self) -> None:
        self.records.drop_unused_sets()
        self._states.save()

    def _keep_sets_of(self, part: str, has_lease: bool) -> list[str]:
        try:
            usage = json.loads(Path(part + INPUTS_SUFFIX).read_bytes())
        except (OSError, ValueError):
            raise _NotCacheable("its process ended without saying what it had used") from None
        if usage["reason_not_to_cache"]:
            raise _NotCacheable(usage["reason_not_to_cache"])
        if usage["process_started"]:
            self._processes_started[part] = usage["process_started"]
        # A program that the test has started loads libraries too.
        if usage["has_native_code"] or usage["process_started"]:
            self._with_native_code.add(part)
        inputs = dict(self._path_inputs(usage)) | dict(self._variable_inputs(usage, has_lease))
        if usage["may_have_started_python"]:
            # The imports of another Python are not tracked, so any module of the project counts.
            inputs |= self._python_sources
        in_root: Inputs = {key: state for key, state in inputs.items() if " <root>" in key}
        outside = {key: state for key, state in inputs.items() if key not in in_root}
        return [self.records.keep_set(in_root), self.records.keep_set(outside)]

    @functools.cached_property
    def _python_sources(self) -> Inputs:
        names = [name for name in files_of_checkout(self._root) if name.endswith(".py")]
        for name in names:
            if self._has_changed(os.path.join(self._root, name)):
                raise _NotCacheable(f"{name} changed while it ran")
        keys = [f"{states.FILE} <root>/{name}" for name in names]
        return {key: self._states.of(key) for key in keys}

    def _keep_checkout(self, ignored: tuple[str, ...]) -> str:
        def is_unchanged(key: str) -> bool:
            return not self._has_changed(self._states.local(key.partition(" ")[2]))

        snapshot = self._checkout.snapshot(ignored)
        return self.records.keep_set({key: it for key, it in snapshot.items() if is_unchanged(key)})

    def _library_inputs(self, job: Job) -> Iterator[tuple[str, str]]:
        """Yields the loader's folders: native code may have missed a library, or closed one."""
        for folder in system.library_folders(variables.inherited() | job.settings.env):
            key = f"{states.LIBRARIES} {self._states.portable(folder)}"
            yield key, self._states.of(key)

    def _path_inputs(self, usage: dict[str, Any]) -> Iterator[tuple[str, str]]:
        portable, state_of = self._states.portable, self._states.of
        presence: dict[str, bool] = usage["presence"]
        contents = set(usage["contents"])
        for path in filter(self._is_input, contents):
            key = f"{states.FILE} {portable(path)}"
            if _VOLATILE_PATH.match(path):
                key = f"{states.PRESENCE} {path}"
                yield key, state_of(key)
            elif not presence.get(path, True):
                # A file that the process found missing counts as missing, even if it then made it.
                yield key, ABSENT
            elif self._has_changed(path) or (path in presence and not os.path.exists(path)):
                name = portable(path).removeprefix("<root>/")
                raise _NotCacheable(f"{name} changed while it ran")
            else:
                yield key, state_of(key)
        for path in filter(self._is_input, presence.keys() - contents):
            # Above the root, another clone has other folders.
            if portable(path).startswith("<root>"):
                yield f"{states.PRESENCE} {portable(path)}", "there" if presence[path] else ABSENT
        for path, names in usage["listings"].items():
            if self._is_input(path) and not _VOLATILE_PATH.match(path + "/"):
                yield f"{states.LISTING} {portable(path)}", digest(names)
        for path in filter(self._is_input, usage["outputs"]):
            if portable(path).startswith("<root>"):
                yield f"{states.OUTPUT} {portable(path)}", ""
        for folder, stem in usage["modules_sought"]:
            is_in_python = folder.startswith((sys.prefix, sys.base_prefix))
            is_installed = is_in_python and "<root>" not in portable(folder)
            if not is_installed and self._is_input(folder):
                key = f"{states.MODULE} {portable(folder)}/{stem}"
                yield key, state_of(key)

    def _variable_inputs(self, usage: dict[str, Any], has_lease: bool) -> Iterator[tuple[str, str]]:
        names = {*usage["variables"], *_VARIABLES_ALWAYS_READ, *variables.OF_VENDORS}
        if usage["has_walked_variables"]:
            names.add(states.EVERY_VARIABLE)
        if has_lease:
            # With a pool, any of its devices will do.
            names.difference_update(variables.OF_VENDORS)
        for name in names - _TEMP_VARIABLES:
            yield f"{states.VARIABLE} {name}", self._states.of(f"{states.VARIABLE} {name}")

    def _may_be_an_input(self, path: str) -> bool:
        if (path + os.sep).startswith(self._temp_folders) or _PROCESS_PATH.match(path):
            return False
        is_by_product = not BY_PRODUCTS.isdisjoint(re.split(r"[/\\]", self._states.portable(path)))
        return bool(path) and not is_by_product

    def _has_changed_in_the_run(self, path: str) -> bool:
        """Whether the file's content now may differ from what the tests saw."""
        # The kernel's files get their time stamp at the first look at them.
        if path.startswith(("/proc/", "/sys/")):
            return False
        return os.path.isfile(path) and os.stat(path).st_ctime >= self._began

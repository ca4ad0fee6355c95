"""Prunes collection to some files, which pytest still reaches by walking its own arguments."""

import contextlib
import importlib.machinery
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from pathlib import Path

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import OPTIONS_REFUSED, Step, TestTask, clip
from testlanes.child.recording.reports import MESSAGE_CHARACTERS, message_of

__tracebackhide__ = True


def file_of(node: pytest.Item | pytest.Collector) -> Path:
    """Returns the file that pytest collected the node from, which its `path` need not be."""
    files = [above for above in node.listchain() if isinstance(above, pytest.File)]
    return files[0].path if files else node.path


def empty_report(collector: pytest.Collector) -> pytest.CollectReport:
    return pytest.CollectReport(collector.nodeid, "passed", None, [])


class Focus:
    """Collects only the targets. `note` gets a journal step for what befalls a file or folder."""

    def __init__(
        self,
        task: TestTask,
        journal: JournalWriter,
        note: Callable[[Path, Step, dict[str, object]], None],
        preloaded: Sequence[str],
    ) -> None:
        self._targets = {Path(os.path.abspath(target)) for target in task.targets}
        self._implicit_imports = task.implicit_imports
        # pytest loads a folder's conftest as it passes through.
        folders = [Path(os.path.abspath(conftest)).parent for conftest in task.other_conftests]
        self._paths_to_visit = {
            step for end in (*self._targets, *folders) for step in (end, *end.parents)
        }
        self._has_unchecked_arguments = task.has_unchecked_arguments
        self._journal = journal
        self._note = note
        self._preloaded = {name.partition(".")[0] for name in preloaded}
        self._paths: dict[str, Path] = {}
        self._test_names: dict[Path, list[str]] = defaultdict(list)
        self._unimported: set[Path] = set()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        config = session.config
        arguments = config.args[:]
        paths = {argument: internals.argument_path(config, argument) for argument in arguments}
        config.args[:] = [it for it in arguments if paths[it] in self._paths_to_visit]
        if self._has_unchecked_arguments:
            self._require_existing(paths)
        try:
            with internals.scanning_only(self._paths_to_visit):
                result = yield
        except pytest.UsageError:
            self._report_unknown_node_ids(session)
            raise
        finally:
            config.args[:] = arguments
        self._check_preloads()
        self._import_what_other_files_would()
        return result

    def _require_existing(self, paths: dict[str, Path]) -> None:
        if missing := [argument for argument, path in paths.items() if not path.exists()]:
            self._journal.write(Step.OBSERVED, topic=OPTIONS_REFUSED, fact={})
            raise pytest.UsageError(f"file or directory not found: {missing[0]}")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._test_names[file_of(item)].append(item.nodeid.partition("::")[2])

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._paths[collector.nodeid] = file_of(collector)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            return
        path = self._paths.get(report.nodeid) or Path(os.path.abspath(os.sep))
        self._unimported.add(path)
        if report.skipped:
            self._note(path, Step.COLLECT_SKIPPED, {"message": message_of(report)})
            return
        detail = report.longreprtext
        errors = [line[1:].strip() for line in detail.splitlines() if line.startswith("E ")]
        message = clip(errors[-1], MESSAGE_CHARACTERS) if errors else message_of(report)
        self._note(path, Step.COLLECT_FAILED, {"message": message, "detail": clip(detail)})

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if not isinstance(collector, pytest.File | pytest.Directory):
            return None
        if collector.path in self._targets:
            self._note(collector.path, Step.REACHED, {})
        # A custom directory collector does not use pytest's scan, and may yield anything.
        in_a_file = any(isinstance(it, pytest.File) for it in collector.listchain()[:-1])
        is_wanted = in_a_file or collector.path in self._paths_to_visit
        return None if is_wanted else empty_report(collector)

    def _report_unknown_node_ids(self, session: pytest.Session) -> None:
        config = session.config
        asked = [argument for argument in config.args if "::" in argument]
        if not asked or self._test_names:
            return
        with internals.scanning_only(self._paths_to_visit):
            session.perform_collect([*dict.fromkeys(it.partition("::")[0] for it in asked)])
        for argument in asked:
            file, _, name = argument.partition("::")
            path = internals.argument_path(config, argument)
            # A file that fails or skips at import has no test to find.
            if not self._unimported.isdisjoint([path, *path.parents]):
                continue
            names, parts = self._test_names[path], (f"{name}::", f"{name}[")
            if not any(known == name or known.startswith(parts) for known in names):
                known_ids = [f"{file}::{known}" for known in names]
                self._journal.write(Step.NOT_FOUND, node_id=argument, known=known_ids)
                return

    def _import_what_other_files_would(self) -> None:
        for name in self._implicit_imports:
            # A failed import shows in the file that has it, and in any test here that needs it.
            with contextlib.suppress(Exception, pytest.skip.Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if name.rpartition(".")[0] in sys.modules:
                    importlib.import_module(name)

    def _check_preloads(self) -> None:
        for name in self._preloaded:
            spec = importlib.machinery.PathFinder.find_spec(name)
            loaded = getattr(sys.modules.get(name), "__file__", None)
            if not (spec and spec.origin and loaded) or os.path.samefile(spec.origin, loaded):
                continue
            # The preload is the wrong copy only if its folder is on this file's path, and shadowed.
            # If the folder is not there, other test files add it, as they would in plain pytest.
            module = Path(loaded)
            home = module.parent.parent if module.stem == "__init__" else module.parent
            if str(home) in sys.path:
                raise pytest.UsageError(
                    f"{name} was preloaded from {loaded}, but this file would import "
                    f"{spec.origin}. Take it out of `preload` for this file."
                )

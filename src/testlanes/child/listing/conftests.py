"""Lets a listing go on without a conftest that fails."""

import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType

import pytest

from testlanes.child import internals
from testlanes.child.journal import JournalWriter
from testlanes.child.protocol import EVERY_CONFTEST, Step, clip


class ConftestGuard:
    """Journals each conftest's import, and goes on without one that fails or is known to."""

    def __init__(self, config: pytest.Config, skip: Sequence[str], journal: JournalWriter) -> None:
        self._journal = journal
        self._skip_all = EVERY_CONFTEST in skip
        self._broken = [Path(path) for path in skip]
        self._modules: dict[Path, ModuleType] = {}
        self.skipped: list[str] = []
        self.dropped_options: list[str] = []
        internals.around_conftest_imports(config, self._load)

    @property
    def seen(self) -> list[str]:
        return [str(path) for path in self._modules]

    def drop_unknown_arguments(
        self, parser: pytest.Parser, args: list[str], paths: Sequence[str]
    ) -> None:
        """Removes from `args` the options of skipped conftests, and what seem their values."""
        if self.skipped:
            known, unknown = parser.parse_known_and_unknown_args(args)
            values = [it for it in known.file_or_dir if not os.path.exists(it.partition("::")[0])]
            dropped = {*unknown, *([] if known.pyargs else values)} - set(paths)
            args[:] = [it for it in args if it not in dropped]
            self.dropped_options = [it for it in unknown if it.startswith("-")]

    def _load(self, path: Path, load: Callable[[], ModuleType]) -> ModuleType:
        if path not in self._modules:
            module = None
            if not (self._skip_all or any(it.parent in path.parents for it in self._broken)):
                module = self._try_load(path, load)
            if module is None:
                self.skipped.append(str(path))
            self._modules[path] = module or ModuleType("conftest")
        return self._modules[path]

    def _try_load(self, path: Path, load: Callable[[], ModuleType]) -> ModuleType | None:
        self._journal.write(Step.CONFTEST, path=str(path), state="loading")
        try:
            module = load()
        except BaseException as error:
            cause = "".join(traceback.format_exception_only(error.__cause__ or error)).strip()
            self._broken.append(path)
            self._journal.write(Step.CONFTEST, path=str(path), state="failed", why=clip(cause, 500))
            return None
        self._journal.write(Step.CONFTEST, path=str(path), state="loaded")
        return module

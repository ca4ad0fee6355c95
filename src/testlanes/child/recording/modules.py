"""The modules that a process has loaded, whatever tests have left in `sys.modules`."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Collection
from typing import Any


def files_of_modules() -> dict[str, str]:
    """Returns each module's file, by name, and wakes no lazy module, as any attribute would."""
    files = {}
    # A garbage collection can remove an entry while `items()` runs, but not during a copy.
    for name, module in sys.modules.copy().items():
        # An entry may be None, or a dead proxy.
        with contextlib.suppress(Exception):
            file = object.__getattribute__(module, "__file__")
            if type(name) is str and type(file) is str:
                files[name] = file
    return files


def is_native(name: str, file: str) -> bool:
    """Returns whether the module is an extension module from outside the standard library."""
    is_extension = file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    return is_extension and name.partition(".")[0] not in sys.stdlib_module_names


class AfterImport:
    """A finder for `sys.meta_path`, which calls `notify` once each of these modules has run."""

    def __init__(self, names: Collection[str], notify: Callable[[str], None]) -> None:
        self._names, self._notify = set(names), notify

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._names:
            return None
        # While the name is removed, this finder passes, and the search goes to the others.
        self._names.remove(name)
        spec = importlib.util.find_spec(name)
        self._names.add(name)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            self._notify_after(name, spec.loader)
        return spec

    def _notify_after(self, name: str, loader: Any) -> None:
        def exec_module(module: object) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self._names.discard(name)
            self._notify(name)

        loader.exec_module = exec_module

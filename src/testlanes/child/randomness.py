"""The global random generators, which a new interpreter seeds afresh and a fork would repeat."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Generator:
    """Each function takes the module."""

    state: Callable[[Any], object]
    reseed: Callable[[Any], object]


_GENERATORS = {
    "random": _Generator(lambda module: module.getstate(), lambda module: module.seed()),
    "numpy.random": _Generator(
        lambda module: (module.get_state()[1].tobytes(), module.get_state()[2:]),
        lambda module: module.seed(),
    ),
    "torch": _Generator(
        lambda module: module.default_generator.get_state().tolist(),
        lambda module: module.default_generator.seed(),
    ),
}


def reseed() -> None:
    for name, generator in _GENERATORS.items():
        if _state(name) is not None:
            generator.reseed(sys.modules[name])


def _state(name: str) -> object:
    try:
        return _GENERATORS[name].state(sys.modules[name])
    except (KeyError, AttributeError):
        # It is not imported, or is another module of that name.
        return None


class SeedWatch:
    """Tells which generators were seeded or drawn from, once their own modules had made them."""

    def __init__(self) -> None:
        self._first_states = {name: _state(name) for name in _GENERATORS if name in sys.modules}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def used(self) -> list[str]:
        return [name for name, first in self._first_states.items() if _state(name) != first]

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _GENERATORS or name in self._first_states:
            return None
        # From here on this finder passes, so the search below goes to the others.
        self._first_states[name] = None
        spec = importlib.util.find_spec(name)
        del self._first_states[name]
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            self._note_state_after_import(name, spec.loader)
        return spec

    def _note_state_after_import(self, name: str, loader: Any) -> None:
        def exec_module(module: object) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self._first_states[name] = _state(name)

        loader.exec_module = exec_module

"""The global random generators, which a new interpreter seeds afresh and a fork would repeat."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from testlanes.child.modules import AfterImport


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
        finder = AfterImport(_GENERATORS.keys() - self._first_states.keys(), self._note_state)
        sys.meta_path.insert(0, finder)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)

    def used(self) -> list[str]:
        return [name for name, first in self._first_states.items() if _state(name) != first]

    def _note_state(self, name: str) -> None:
        self._first_states[name] = _state(name)

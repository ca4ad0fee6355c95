"""Makes a forked child begin and end like a new interpreter."""

import atexit
import contextlib
import gc
import importlib.machinery
import itertools
import sys
import threading
import types
from typing import NoReturn

from testlanes import system
from testlanes.child.torch_exit import TorchExit

_BOOKMARK = f"{__name__}_bookmark"
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_DEFINITIONS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)


def reseed() -> None:
    """`random` does this itself after a fork; preloaded numpy and torch do not."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def mark_imports() -> None:
    """Put a bookmark in `sys.modules`. Reading all of it would copy many of a child's pages."""
    sys.modules.pop(_BOOKMARK, None)
    sys.modules[_BOOKMARK] = sys.modules[__name__]


def namespaces_since_mark() -> list[dict[str, object]]:
    """The globals of the modules imported since, latest first, the standard library's apart."""
    names = list(itertools.takewhile(_BOOKMARK.__ne__, reversed(sys.modules)))
    return [
        # Not `vars`, which would wake a lazy module.
        object.__getattribute__(module, "__dict__")
        for name in names
        if name.partition(".")[0] not in sys.stdlib_module_names
        and issubclass(type(module := sys.modules.get(name)), types.ModuleType)
    ]


def has_native_code(namespaces: list[dict[str, object]]) -> bool:
    return any(str(it.get("__file__")).endswith(_EXTENSIONS) for it in namespaces)


def leave_forked_child(code: int, torch_exit: TorchExit | None) -> NoReturn:
    """Exit as Python would, but leave the template's modules standing: that is the slow part."""
    own_globals = namespaces_since_mark()
    if has_native_code(own_globals) or threading.active_count() > 1:
        sys.exit(code)
    if torch_exit:
        torch_exit.end(code)
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for namespace in own_globals:
        for name in reversed(list(namespace)):
            if name[:2] != "__" and not issubclass(type(namespace.get(name)), _DEFINITIONS):
                namespace[name] = None
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    system.exit_natively(code)

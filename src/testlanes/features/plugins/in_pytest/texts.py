"""The source of a plugin's hooks and fixtures, with that of the helpers which they name."""

import contextlib
import functools
import inspect
import re
import site
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

_COMMENTS = re.compile(r'(?s:""".*?""")|(?<!\S)#.*')
_SIGNATURE = re.compile(r"\A.*?\bdef \w+\(.*?\)[^:()]*:", re.DOTALL)
_FUNCTION = re.compile(r"^([ \t]*)(?:async )?def (\w+).*\n(?:(?:\1[ \t)].*)?\n)*", re.MULTILINE)
_CLEANUP = re.compile(r"(?:\badd_cleanup|\batexit\.register)\((.*\n)")
_CHANGED = re.compile(
    r"\bglobal ([\w, ]+)"
    r"|\.(\w+)(?:\[.*?\])*(?: *[-+|]?=[^=]|\.(?:add|append|extend|insert|setdefault|update)\()"
)
_NOT_STATE = (str, bytes, int, float, tuple, PurePath, re.Pattern, types.ModuleType, type(None))


@dataclass
class Code:
    text: str = ""
    # The objects that it names in a module or a class, and that others can change.
    objects: set[str] = field(default_factory=set)

    @property
    def words(self) -> set[str]:
        return _words(self.text)

    def reads_what_is_kept_by(self, other: "Code") -> set[str]:
        changed = _words(" ".join(map(" ".join, _CHANGED.findall(other.text))))
        return self.words & (changed | other.objects) - {"exitstatus"}


def code_of(functions: Iterable[Any], cleanups_of: Iterable[Any] = ()) -> Code:
    """Of the second functions, only what they leave to run at the end counts."""
    code = Code()
    waiting: list[tuple[Any, Callable[[str], str]]]
    waiting = [*((it, _cleanups_in) for it in cleanups_of), *((it, str) for it in functions)]
    seen: set[object] = set()
    while waiting:
        method, part_of = waiting.pop()
        function = inspect.unwrap(getattr(method, "__func__", method))
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        text = part_of(_body_of(function))
        code.text += text
        holder = getattr(method, "__self__", None)
        for name, value in _named_in(text, function, type(holder)):
            # Not `isinstance`, which wakes a lazy object such as Django's settings.
            if issubclass(type(value), types.FunctionType | staticmethod | classmethod):
                is_helper = _is_nearby(str(value.__module__), function)
                waiting += [(value, str)] * is_helper
            elif not (callable(value) or issubclass(type(value), _NOT_STATE) or _is_logger(value)):
                code.objects.add(name)
    return code


def _cleanups_in(text: str) -> str:
    calls = "\n".join(_CLEANUP.findall(text))
    return calls + "".join(it[0] for it in _FUNCTION.finditer(text) if it[2] in _words(calls))


def run_at_import(file: str) -> str:
    """Its text outside functions, and that of the functions which are named there."""
    text = _COMMENTS.sub("", source_of(file)) + "\n"
    outside = _FUNCTION.sub("", text)
    named = _words(outside)
    return outside + "".join(it[0] for it in _FUNCTION.finditer(text) if it[2] in named)


@functools.cache
def source_of(file: str) -> str:
    try:
        return Path(file).read_text("utf-8", errors="replace")
    except OSError:
        return ""


@functools.cache
def _body_of(function: types.FunctionType) -> str:
    with contextlib.suppress(OSError, SyntaxError):
        return _SIGNATURE.sub("", _COMMENTS.sub("", inspect.getsource(function))) + "\n"
    return ""


def _named_in(
    text: str, function: types.FunctionType, own_class: type
) -> Iterator[tuple[str, Any]]:
    """What its words name in its module, in its class, and in the modules and classes nearby."""
    words = _words(text)
    scopes: list[Any] = [function.__globals__, vars(own_class)]
    for word in words & function.__globals__.keys():
        value = function.__globals__[word]
        if type(value) is types.ModuleType:
            scopes += [vars(value)] * _is_nearby(value.__name__, function)
            continue
        kind = value if issubclass(type(value), type) else type(value)
        if _is_nearby(str(kind.__module__), function):
            scopes.append(vars(kind))
            yield "__init__", vars(kind).get("__init__")
    yield from ((word, scope[word]) for scope in scopes for word in words if word in scope)


def _is_nearby(module: str, function: types.FunctionType) -> bool:
    """Whether it is of the function's own package, or of the suite, and so no library's."""
    package = module.partition(".")[0]
    if package == str(function.__module__).partition(".")[0]:
        return True
    file = str(getattr(sys.modules.get(module), "__file__", ""))
    is_installed = file.startswith((*site.getsitepackages(), site.getusersitepackages()))
    return not is_installed and package not in sys.stdlib_module_names


def _is_logger(value: object) -> bool:
    return type(value).__module__ == "logging"


def _words(text: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", text))

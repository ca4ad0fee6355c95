"""Finds the files that a module imports, by reading text: nothing is imported or parsed."""

import bisect
import contextlib
import functools
import importlib.util
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence

from testlanes.model.errors import UsageError

_IMPORT = re.compile(r"import\b[ \t]*(\((?:#.*|[^)#])*\)|[^#;\n]*)")
_BEFORE_IMPORT = re.compile(r"(?:^|[;:])\s*(?:from\s*([.\w]+)\s*)?$")
_BLOCK = re.compile(r"\n(?:(def|class|async)|try|if|elif|else|except|with|for)\b")
_NAMED_IN_CALL = re.compile(r"""(?:import_module|importorskip|__import__)\(\s*["']([.\w]+)["']""")
_PLUGIN_LIST = re.compile(r"pytest_plugins\b[^=\n]*=\s*(\[[^\]]*\]|\([^)]*\)|.*)")
_LOADS_ANYTHING = re.compile(
    r"""(?:import_module|__import__)\((?!\s*["'][.\w]+["']\s*[,)])"""
    r"|spec_from_file_location|SourceFileLoader|run_path|\bexec\("
)
_NOT_THE_PROJECT = ("__pycache__", "node_modules", "site-packages", "dist-packages")


def unreadable(path: str, why: str) -> UsageError:
    return UsageError(
        f"cannot read {path}: {why}",
        "Its tests would be missed. Repair or remove it, or put it on the skip list.",
    )


def read_source(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            text = file.read().decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise unreadable(path, error.strerror or "") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def loads_by_computed_name(text: str) -> bool:
    hints = ("importlib", "__import__", "runpy", "exec(")
    return any(hint in text for hint in hints) and bool(_LOADS_ANYTHING.search(text))


def imported_names(text: str, skip_functions: bool = False) -> Iterator[str]:
    """Dotted names, relative ones with their dots. `from a import b` gives `a` and `a.b`."""
    text = text.replace("\\\n", " ")
    blocks = list(_BLOCK.finditer("\n" + text)) if skip_functions else []
    starts = [block.start() for block in blocks]
    for match in _IMPORT.finditer(text):
        prefix = text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
        if not (before := _BEFORE_IMPORT.search(prefix[-500:])):
            continue
        enclosing = bisect.bisect(starts, match.start())
        if prefix[:1].isspace() and enclosing and blocks[enclosing - 1][1]:
            continue
        listed = re.sub(r"#.*|[()]", "", match[1]).split(",")
        names = [words[0] for item in listed if (words := item.split())]
        if package := before[1]:
            yield package
            names = [package + "." * (not package.endswith(".")) + name for name in names]
        yield from names
    if not skip_functions:
        if "import_" in text or "importorskip" in text:
            yield from _NAMED_IN_CALL.findall(text)
        for plugins in _PLUGIN_LIST.findall(text):
            yield from re.findall(r"[\w.]+", plugins)


class ModuleFinder:
    def __init__(self, root: str, sys_path: Sequence[str]) -> None:
        self._root = root
        self._sys_path = [entry for entry in dict.fromkeys(sys_path) if os.path.isdir(entry)]
        self._findable: dict[str, bool] = {}
        self._submodules: dict[str, bool] = {}
        self._found: dict[str, frozenset[str]] = {}

    @functools.cached_property
    def project_files(self) -> list[str]:
        files, visited = [], set()
        for folder, folders, names in os.walk(self._root, followlinks=True):
            real = os.path.realpath(folder)
            if real in visited or "pyvenv.cfg" in names or "conda-meta" in folders:
                folders.clear()
                continue
            visited.add(real)
            folders[:] = [it for it in folders if it[0] != "." and it not in _NOT_THE_PROJECT]
            files += [os.path.join(folder, name) for name in names if name.endswith(".py")]
        return files

    def files_for(self, name: str, importer: str) -> frozenset[str]:
        """Every file that importing `name` may run, its packages' included."""
        if name.startswith("."):
            folder = importer
            for _ in range(len(name) - len(name.lstrip("."))):
                folder = os.path.dirname(folder)
            parts = [part for part in name.split(".") if part]
            return frozenset([*_existing(folder, "__init__.py"), *_along(folder, parts)])
        if name not in self._found:
            self._found[name] = frozenset(self._absolute(name.split(".")))
        return self._found[name]

    def is_findable(self, package: str) -> bool:
        if package not in self._findable:
            is_known = package in sys.stdlib_module_names or package in self._folders_holding
            self._findable[package] = is_known or bool(self._search_path(package))
        return self._findable[package]

    def is_submodule(self, name: str) -> bool:
        if name not in self._submodules:
            top, *rest = name.split(".")
            places = [os.path.join(folder, top, *rest) for folder in self._search_path(top)]
            self._submodules[name] = any(
                os.path.isdir(it) or os.path.isfile(it + ".py") for it in places
            )
        return self._submodules[name]

    def _absolute(self, parts: list[str]) -> Iterator[str]:
        top = parts[0]
        if not top.isidentifier() or top in ("pytest", "_pytest"):
            return
        # Any folder of the project may be on the path, through a conftest's own doing.
        folders = set(self._folders_holding.get(top, ()))
        if top in sys.stdlib_module_names:
            folders = {it for it in folders if not _existing(it, "__init__.py")}
        else:
            folders.update(self._search_path(top))
        for folder in folders:
            yield from _along(folder, parts)

    def _search_path(self, top: str) -> list[str]:
        found = [
            entry
            for entry in self._sys_path
            if os.path.isdir(os.path.join(entry, top)) or _existing(entry, f"{top}.py")
        ]
        # An editable install may have a finder instead. A top-level name imports nothing.
        with contextlib.suppress(ImportError, ValueError):
            if not found and (spec := importlib.util.find_spec(top)):
                places = spec.submodule_search_locations or [spec.origin or ""]
                found = [os.path.dirname(place) for place in places]
        return found

    @functools.cached_property
    def _folders_holding(self) -> dict[str, set[str]]:
        holders: dict[str, set[str]] = defaultdict(set)
        for path in self.project_files:
            folder, name = os.path.split(path.removesuffix(".py"))
            while name and folder not in holders[name] and len(folder) >= len(self._root) - 1:
                holders[name].add(folder)
                folder, name = os.path.split(folder)
        return holders


def _along(folder: str, parts: list[str]) -> Iterator[str]:
    for part in parts:
        if part == "*":
            # `__all__` may name sub-modules.
            with contextlib.suppress(OSError):
                yield from (it.path for it in os.scandir(folder) if _is_helper(it.name))
            return
        yield from _existing(folder, f"{part}.py")
        folder = os.path.join(folder, part)
        yield from _existing(folder, "__init__.py")


def _is_helper(name: str) -> bool:
    return name.endswith(".py") and not name.startswith(("test_", "conftest"))


def _existing(folder: str, name: str) -> list[str]:
    path = os.path.join(folder, name)
    return [path] if os.path.isfile(path) else []

"""The present state of a test's inputs, as digests that are the same in any clone."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from testlanes.child.protocol import BY_PRODUCTS, names_in_folder
from testlanes.config.patterns import Patterns
from testlanes.model.digests import digest
from testlanes.store.files import load_state, save_state
from testlanes.store.runs import STORE
from testlanes.system import git, paths
from testlanes.system.paths import folded

FILE, PRESENCE, LISTING, MODULE, VARIABLE = "file", "presence", "listing", "module", "variable"
# Two more kinds: the native libraries in a folder, and a file that a test wrote (no input).
LIBRARIES, OUTPUT = "libraries", "output"
EVERY_VARIABLE = "*"
ABSENT = "absent"
LIBRARY = re.compile(r".*\.(so(\.\d+)*|dll|dylib)")

# A larger file is not searched for paths, and its digest is cached for the next run.
_SMALL_FILE = 2**18
# Variables that differ from one command or CI job to the next.
_VOLATILE_VARIABLES = re.compile(r"_|PWD|OLDPWD|SHLVL|TMPDIR|TEMP|TMP")

_PYTHON_SOURCE = (".py", ".pyi")


class States:
    """Computes and caches the state of each key, which is a kind, a space and a name."""

    def __init__(self, root: str, environment: Mapping[str, str], cache: str = "digests") -> None:
        self._environment = environment
        places = {"<env>": sys.prefix, "<python>": sys.base_prefix, "<root>": root}
        # The longest path first, as a virtual environment may lie in the root, or the reverse.
        self._places = sorted(places.items(), key=lambda place: -len(place[1]))
        self._cache_path = Path(root, STORE, f"{cache}.json")
        self._large = load_state(self._cache_path, dict[str, str]) or {}
        self._large_in_use: dict[str, str] = {}
        self.of = functools.cache(self._state)
        self.portable = functools.cache(self._portable)
        self._stems = functools.cache(_by_stem)

    def without_places(self, text: str) -> str:
        for token, place in self._places:
            if place in text:
                text = re.sub(re.escape(place) + r"(?![\w.-])", token, text)
        return text

    def local(self, name: str) -> str:
        for token, place in self._places:
            if name.startswith(token):
                return os.path.normpath(place + name.removeprefix(token))
        return name

    def save(self) -> None:
        if self._large_in_use.keys() - self._large.keys():
            save_state(self._cache_path, self._large_in_use)

    def _portable(self, path: str) -> str:
        for token, place in self._places:
            if (path + os.sep).startswith(place.rstrip(os.sep) + os.sep):
                return token + path.removeprefix(place.rstrip(os.sep)).replace(os.sep, "/")
        return path

    def _state(self, key: str) -> str:
        kind, _, name = key.partition(" ")
        if kind == VARIABLE:
            return self._variable(name)
        if kind == OUTPUT:
            return ""
        path = self.local(name)
        is_link = kind == FILE and os.path.islink(path)
        target = digest(self.without_places(os.readlink(path))) if is_link else ""
        return target + self._of_path(kind, path)

    def _of_path(self, kind: str, path: str) -> str:
        try:
            if kind == MODULE:
                return digest(self._stems(os.path.dirname(path)).get(os.path.basename(path), []))
            if kind == LIBRARIES:
                return digest(sorted(_libraries_in(path)))
            if kind == LISTING:
                return digest(names_in_folder(path))
            if kind == FILE:
                return self._content(path)
            os.stat(path)
            return "there"
        except (FileNotFoundError, NotADirectoryError):
            return ABSENT
        except OSError as error:
            return f"error {error.errno}"

    def _variable(self, name: str) -> str:
        """Returns a digest of the variables that match `name`, a pattern for native reads."""
        # Where paths have no letter case, variables have none either.
        pattern = re.compile(re.escape(folded(name)).replace(r"\*", ".*"))
        names = [it for it in self._environment if pattern.fullmatch(folded(it))]
        if name == EVERY_VARIABLE:
            names = [it for it in names if not _VOLATILE_VARIABLES.fullmatch(it)]
        return digest([(it, self.without_places(self._environment[it])) for it in sorted(names)])

    def _content(self, path: str) -> str:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return f"kind {stat.S_IFMT(status.st_mode)}"
        mode = "x" if status.st_mode & stat.S_IXUSR else ""
        if status.st_size <= _SMALL_FILE:
            # An editable install's files contain the path of the checkout.
            text = self.without_places(Path(path).read_bytes().decode(errors="surrogateescape"))
            return digest(text.encode(errors="surrogateescape")) + mode
        times = status.st_mtime_ns, status.st_ctime_ns
        stamp = digest([path, status.st_ino, status.st_size, *times])
        self._large_in_use[stamp] = self._large.get(stamp) or _digest_of_large(path)
        return self._large_in_use[stamp] + mode


def _digest_of_large(path: str) -> str:
    hashed = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            hashed.update(block)
    return digest(hashed.digest())


def _libraries_in(folder: str) -> Iterator[tuple[str, int, int]]:
    """Yields each library's name, size and time. A toolkit's gigabytes are too much to hash."""
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if LIBRARY.fullmatch(entry.name):
                    yield entry.name, entry.stat().st_size, int(entry.stat().st_mtime)


def _by_stem(folder: str) -> dict[str, list[str]]:
    """Returns the packages, sources and native modules in a folder, by the name to import."""
    found: dict[str, list[str]] = {}
    with contextlib.suppress(OSError):
        for name in names_in_folder(folder):
            if "." not in name or name.endswith((".py", ".pyc", ".so", ".pyd")):
                found.setdefault(name.partition(".")[0].rstrip("/"), []).append(name)
    return found


def files_below(folder: str) -> Iterator[str]:
    """Yields the files, with those that git ignores, since a build's output may be an input."""
    for parent, _, names in paths.walk(folder, {".git", *BY_PRODUCTS}.__contains__):
        yield from (os.path.join(parent, name) for name in names if name != ".git")


class Checkout:
    def __init__(self, root: str, states: States) -> None:
        self._root, self._states = root, states
        self.snapshot = functools.cache(self._snapshot)

    def _snapshot(self, ignored: tuple[str, ...]) -> dict[str, str]:
        """Returns the state of each file by key, less Python sources and `ignored` patterns."""
        patterns = Patterns(ignored)
        # Unanchored patterns also apply above the root, so `../` gets an ordinary name.
        kept = [it for it in self._files if not patterns.match(it.replace("../", "above/"))]
        keys = [f"{FILE} <root>/{path}" for path in kept]
        return {key: self._states.of(key) for key in keys}

    @functools.cached_property
    def _files(self) -> list[str]:
        return [it for it in files_of_checkout(self._root) if not it.endswith(_PYTHON_SOURCE)]


def is_code(path: str) -> bool:
    return path.endswith(_PYTHON_SOURCE) or bool(LIBRARY.fullmatch(path))


def top_of_checkout(root: str) -> str:
    above = git.path_in_checkout(root)
    return os.path.normpath(os.path.join(root, os.path.relpath(os.curdir, above or os.curdir)))


def files_of_checkout(root: str) -> list[str]:
    """Returns paths from the root. Of what git ignores, only code counts, as builds make it."""
    top = top_of_checkout(root)
    try:
        ignored = {os.path.normpath(os.path.join(top, name)) for name in git.ignored(top)}
    except git.GitFailed:
        ignored = set()
    # If the repository ignores the whole project, none of its files would count.
    if is_within(root, ignored):
        top, ignored = root, set()
    return [
        paths.relative(path, root)
        for path in files_below(top)
        if is_code(path) or not is_within(path, ignored)
    ]


def is_within(path: str, places: set[str]) -> bool:
    while path not in places:
        path, name = os.path.split(path)
        if not name:
            return False
    return True

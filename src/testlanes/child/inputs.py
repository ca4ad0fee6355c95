"""Keeps track, for `--changed`, of all that a process reads or looks for.

It starts with the interpreter, so a fork inherits what its template's plugins and preloads used.
"""

import atexit
import contextlib
import functools
import json
import os
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from testlanes.child.protocol import INPUTS_SUFFIX, RECORDING_VARIABLE, names_in_folder
from testlanes.system import system

_STARTS = (
    "subprocess.Popen",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "os.spawn",
    "os.fork",
    "os.forkpty",
    "os.startfile",
    "_winapi.CreateProcess",
)
# They fail if their path is not there.
_NEED_THEIR_PATH = ("os.remove", "os.rmdir", "os.chdir", "os.chmod", "os.chown", "os.utime")
_WRITING = os.O_WRONLY | os.O_RDWR
# Their own looking around says nothing of the suite, apart from which files exist.
_MACHINERY = ("_pytest", "pluggy", "testlanes", "importlib")
# Bound now, because tests replace them.
_getcwd, _stat, _dumps, _open = os.getcwd, os.stat, json.dumps, open


class _Tracker:
    def __init__(self) -> None:
        self._contents: set[str] = set()
        # Whether each was there, and the names in each folder, at first sight.
        self._presence: dict[str, bool] = {}
        self._listings: dict[str, list[str]] = {}
        self._modules_sought: set[tuple[str, str]] = set()
        self._variables: set[str] = set()
        self._has_walked_variables = False
        # What it made itself, without a look before.
        self._outputs: set[str] = set()
        self._doubt = ""
        self._busy = threading.local()
        self.destination = ""
        self.owner = 0
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "os.mkdir": self._on_mkdir,
            "os.rename": self._on_rename,
            "os.symlink": self._on_symlink,
            "os.link": self._on_link,
            "os.truncate": self._read,
            "sqlite3.connect": self._read,
            "ctypes.dlopen": self._on_library,
            **dict.fromkeys(_NEED_THEIR_PATH, self._note_presence),
            **dict.fromkeys(_STARTS, self._on_start),
        }

    def install(self) -> None:
        handlers, guarded = self._handlers, self._guarded

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                guarded(handlers[event], *arguments)

        sys.addaudithook(audit)
        sys.meta_path.insert(0, self)
        for name in ("stat", "lstat", "access", "readlink"):
            self._watch_calls_of(os, name)
        for name in ("exists", "lexists", "isfile", "isdir", "islink"):
            # On Windows, these do not go through `os.stat`.
            if isinstance(getattr(os.path, name), types.BuiltinFunctionType):
                self._watch_calls_of(os.path, name)
        self._watch_variables()
        self._guarded(system.own.count_children)
        # The first to be registered, so the last to run.
        atexit.register(self._guarded, self._save)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> None:
        """It finds nothing. A module that appears in one of these folders would be found."""
        self._guarded(self._on_search, name, path)

    def _guarded(self, handler: Callable[..., None], *arguments: Any) -> None:
        if getattr(self._busy, "is_set", False):
            return
        self._busy.is_set = True
        try:
            handler(*arguments)
        except Exception as error:
            self._doubt = self._doubt or f"its inputs could not be followed ({error!r})"
        finally:
            self._busy.is_set = False

    def _watch_calls_of(self, module: types.ModuleType, name: str) -> None:
        """They raise no audit event."""
        function = getattr(module, name)
        watched = _Watched(function, functools.partial(self._guarded, self._on_look))
        setattr(module, name, watched)
        for capable in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if function in capable:
                capable.add(watched)
        # Python 3.10's pathlib has bound it.
        if accessor := getattr(sys.modules.get("pathlib"), "_NormalAccessor", None):
            setattr(accessor, name, watched)

    def _watch_variables(self) -> None:
        tracker, plain = self, type(os.environ)

        class Tracked(plain):  # type: ignore[valid-type,misc]
            def __getitem__(self, name: Any) -> Any:
                is_new = (
                    isinstance(name, str | bytes) and os.fsdecode(name) not in tracker._variables
                )
                # We copy the whole environment, to see what an import changes in it.
                if is_new and _caller() != "testlanes":
                    tracker._variables.add(os.fsdecode(name))
                return super().__getitem__(name)

            def __iter__(self) -> Any:
                tracker._has_walked_variables |= not _is_machinery()
                return super().__iter__()

        for view in (os.environ, getattr(os, "environb", os.environ)):
            view.__class__ = Tracked

    def _on_open(self, path: Any, mode: str | None, flags: int) -> None:
        if flags & _WRITING != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL):
            self._read(path)
        if flags & os.O_EXCL:
            self._note_presence(path)
        # Appending keeps what was there. `tempfile` opens the folder, as far as this event tells.
        is_emptied = flags & os.O_TRUNC and not os.path.isdir(_absolute(path))
        if flags & _WRITING and (is_emptied or not _exists(_absolute(path))):
            self._write(path)

    def _note_presence(self, path: Any, *_: object) -> None:
        if (name := _absolute(path)) and name not in self._presence and not self._is_output(name):
            self._presence[name] = _exists(name)

    def _on_look(self, path: Any) -> None:
        if (name := _absolute(path)) and name not in self._contents and not self._is_output(name):
            if _is_machinery():
                self._note_presence(name)
            else:
                # It may be the size that matters.
                self._read(name)

    def _on_listing(self, path: Any) -> None:
        name = _absolute(os.curdir if path is None else path)
        if name and name not in self._listings and not (self._is_output(name) or _is_machinery()):
            try:
                self._listings[name] = names_in_folder(name)
            except OSError:
                self._presence.setdefault(name, _exists(name))

    def _on_mkdir(self, path: Any, *_: object) -> None:
        if not _is_machinery():
            self._note_presence(path)
        if (name := _absolute(path)) and not _exists(name):
            self._write(name)

    def _on_symlink(self, source: Any, link: Any, *_: object) -> None:
        self._on_link(os.path.join(os.path.dirname(_absolute(link)), os.fsdecode(source)), link)

    def _on_link(self, source: Any, link: Any, *_: object) -> None:
        """What is read through a link in `tmp_path` would pass for the test's own output."""
        if _is_machinery():
            return
        self._read(source)
        self._note_presence(link)
        if os.path.isdir(source) and not self._is_output(_absolute(source)):
            self._doubt = self._doubt or "it links to a folder that it did not make"

    def _on_rename(self, source: Any, target: Any, *_: object) -> None:
        self._read(source)
        # What is read in a folder that has moved was not read under its old name.
        if os.path.isdir(source) and not self._is_output(_absolute(source)):
            self._doubt = self._doubt or "it renames a folder that it did not make"
        self._write(target)

    def _on_library(self, name: Any) -> None:
        # One that is sought on the loader's path shows among the mapped files.
        if name and os.sep in os.fsdecode(name):
            self._read(name)

    def _on_start(self, *_: object) -> None:
        if not _is_machinery():
            self._doubt = self._doubt or _STARTS_A_PROCESS

    def _on_search(self, name: str, path: Sequence[str] | None) -> None:
        stem = name.rpartition(".")[2]
        folders = [
            folder for folder in (sys.path if path is None else path) if isinstance(folder, str)
        ]
        self._modules_sought.update((_absolute(folder or os.curdir), stem) for folder in folders)

    def _read(self, path: Any, *_: object) -> None:
        if (name := _absolute(path)) and name not in self._contents and not self._is_output(name):
            self._contents.add(name)
            self._presence.setdefault(name, _exists(name))

    def _write(self, path: Any, *_: object) -> None:
        if name := _absolute(path):
            if not _is_machinery():
                self._note_presence(os.path.dirname(name))
            self._outputs.add(name)

    def _is_output(self, name: str) -> bool:
        while name not in self._outputs:
            name, last = os.path.split(name)
            if not last:
                return False
        return True

    def _save(self) -> None:
        if not self.destination or os.getpid() != self.owner:
            return
        if system.own.has_had_children() or system.own.has_children():
            self._doubt = self._doubt or _STARTS_A_PROCESS
        for file in (*_files_of_modules(), *system.own.mapped_files()):
            if not self._is_output(file):
                self._contents.add(file)
        found = {
            "contents": sorted(self._contents),
            "presence": self._presence,
            "listings": self._listings,
            "modules_sought": sorted(self._modules_sought),
            "variables": sorted(self._variables),
            "has_walked_variables": self._has_walked_variables,
            "doubt": self._doubt,
        }
        with contextlib.suppress(OSError), _open(self.destination, "w") as output:
            output.write(_dumps(found))


_STARTS_A_PROCESS = "it starts another process, whose inputs are not followed"


class _Watched:
    """Like the built-in function, and unlike a plain one, it does not bind to a class."""

    def __init__(self, function: Callable[..., Any], note: Callable[[Any], None]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._note = function, note

    def __call__(self, path: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None:
            self._note(path)
        return self._function(path, *arguments, **options)


_tracker: _Tracker | None = None


def start_if_asked() -> None:
    global _tracker
    if os.environ.get(RECORDING_VARIABLE):
        _tracker = _Tracker()
        _tracker.install()


def save_at_exit(part: str) -> None:
    if _tracker:
        _tracker.destination, _tracker.owner = part + INPUTS_SUFFIX, os.getpid()


def _absolute(path: Any) -> str:
    """Nothing, for a descriptor or for what is no path."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (name := os.fsdecode(path)):
        return ""
    try:
        return os.path.normpath(name if os.path.isabs(name) else os.path.join(_getcwd(), name))
    except FileNotFoundError:
        return ""


def _exists(name: str) -> bool:
    try:
        _stat(name)
    except (OSError, ValueError):
        return False
    return True


def _is_machinery() -> bool:
    return _caller() in _MACHINERY


def _caller() -> str:
    """The package of the nearest caller outside the standard library, or else the importer."""
    frame: Any = sys._getframe(1)
    while frame:
        name = str(frame.f_globals.get("__name__"))
        package = name.partition(".")[0]
        if name.startswith(("importlib._bootstrap", "_frozen_importlib")):
            return "importlib"
        # Our own watches stand between a caller and what it asks for.
        is_watch = name == __name__ or (
            package == "testlanes" and frame.f_code.co_name in ("__getitem__", "__iter__")
        )
        if not (is_watch or package in sys.stdlib_module_names):
            return package
        frame = frame.f_back
    return ""


def _files_of_modules() -> list[str]:
    files = []
    for module in list(sys.modules.values()):
        # Not `getattr`, which would wake a lazy module.
        with contextlib.suppress(AttributeError):
            files.append(_absolute(object.__getattribute__(module, "__file__")))
    return list(filter(None, files))

"""Keeps track, for `--changed`, of all that a process reads or looks for.

Tracking starts with the interpreter, so a fork inherits what its template's imports have used.
"""

import atexit
import contextlib
import functools
import itertools
import json
import os
import sys
import threading
import types
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from testlanes import variables
from testlanes.child.protocol import INPUTS_SUFFIX, names_in_folder
from testlanes.child.recording import watching
from testlanes.child.recording.modules import AfterImport, files_of_modules, is_native
from testlanes.system import system

# The events that start a process, each with the position of the argument that names it.
_START_EVENTS = {
    "subprocess.Popen": 1,
    "os.system": 0,
    "os.exec": 0,
    "os.posix_spawn": 0,
    "os.spawn": 1,
    "os.startfile": 0,
    "_winapi.CreateProcess": 1,
}
# Calls that fail if their path is missing, and so depend on its presence.
_PATH_EVENTS = ("os.remove", "os.rmdir", "os.chdir", "os.chmod", "os.chown", "os.utime")
_WRITING = os.O_WRONLY | os.O_RDWR
# Modules whose own lookups say nothing of the suite, apart from which files exist. The rest of
# pytest counts as the suite, since it calls the suite's functions and consumes its generators.
_MACHINERY = (
    *("importlib", "pluggy", "testlanes", "_pytest.config", "_pytest.main", "_pytest.pathlib"),
    *("_pytest.cacheprovider", "_pytest.capture", "_pytest.nodes", "_pytest.tmpdir"),
    # On Windows, pytest imports colorama, which opens kernel32.
    "colorama",
)
# Modules that call `os.scandir`, but hand their callers only the names.
_NAME_LISTERS = ("glob", "os", "pathlib")
# Modules of the standard library whose native code opens files.
_FILE_OPENERS = ("_dbm", "_gdbm", "_tkinter")
# Bound now, because tests replace them.
_getcwd, _stat, _dumps, _open = os.getcwd, os.stat, json.dumps, open


class _Tracker:
    def __init__(self) -> None:
        self._contents: set[str] = set()
        # Whether each path existed, and the names in each folder, when the process first looked.
        self._presence: dict[str, bool] = {}
        self._listings: dict[str, list[str]] = {}
        self._modules_sought: set[tuple[str, str]] = set()
        self._variables: set[str] = set()
        self._has_walked_variables = False
        # The paths that the process has made or emptied. Reading one afterwards is no input.
        self._outputs: set[str] = set()
        self._appended: set[str] = set()
        self._reason_not_to_cache = self._process_started = ""
        self._may_have_started_python = False
        # Native code may read a file without Python noticing.
        self._has_native_code = False
        self._busy = threading.local()
        self.destination = ""
        self.owner = 0
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_scan,
            "exec": self._on_code,
            "import": self._on_import,
            "os.mkdir": self._on_mkdir,
            "os.rename": self._on_rename,
            "os.symlink": self._on_symlink,
            "os.link": self._on_link,
            "os.truncate": self._note_read,
            "sqlite3.connect": self._on_database,
            "ctypes.dlopen": self._on_library,
            **dict.fromkeys(_PATH_EVENTS, self._on_path_event),
            **{event: functools.partial(self._on_start, at) for event, at in _START_EVENTS.items()},
            **dict.fromkeys(("os.fork", "os.forkpty"), self._on_fork),
        }

    def install(self) -> None:
        watching.watch_audit_events(
            {event: functools.partial(self._guarded, it) for event, it in self._handlers.items()}
        )
        sys.meta_path.insert(0, self)
        self._watch_calls()
        sys.meta_path.insert(0, AfterImport(["ssl"], self._watch_certificates))
        if "ssl" in sys.modules:
            self._watch_certificates("ssl")
        watching.watch_environment(self._on_variable)
        self._guarded(system.own.count_children)
        # The first to be registered, so the last to run.
        atexit.register(self._guarded, self._save)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> None:
        """Notes where a module is sought, since a new file there would be found. Finds none."""
        self._guarded(self._on_module_search, name, path)

    def _guarded(self, handler: Callable[..., None], *arguments: Any) -> None:
        """Calls a handler, unless this thread is in one already. No error reaches the suite."""
        if getattr(self._busy, "is_set", False):
            return
        self._busy.is_set = True
        try:
            handler(*arguments)
        except Exception as error:
            self._refuse_caching(f"its inputs could not be followed ({error!r})")
        finally:
            self._busy.is_set = False

    def _watch_calls(self) -> None:
        """Wraps the functions that raise no audit event, or one without their `dir_fd`."""
        look = functools.partial(self._guarded, self._on_stat)
        opening = functools.partial(self._guarded, self._note_dir_fd)
        watches = [_Watched(os, name, look) for name in ("stat", "lstat", "access", "readlink")]
        watches.append(_Watched(os, "open", opening))
        for name in ("exists", "lexists", "isfile", "isdir", "islink"):
            # On Windows, these do not go through `os.stat`.
            if isinstance(getattr(os.path, name), types.BuiltinFunctionType):
                watches.append(_Watched(os.path, name, look))
        _replace_everywhere(watches)

    def _watch_certificates(self, module: str) -> None:
        """Wraps the methods that load certificates, whose files OpenSSL opens without an event."""
        context = sys.modules[module].SSLContext

        def watch(load: Callable[..., object]) -> Callable[..., object]:
            @functools.wraps(load)
            def watched(*arguments: object, **options: object) -> object:
                named = [it for name, it in options.items() if name.endswith(("file", "path"))]
                for path in (*arguments[1:3], *named):
                    self._guarded(self._note_read, path)
                return load(*arguments, **options)

            return watched

        for name in ("load_cert_chain", "load_verify_locations", "load_dh_params"):
            setattr(context, name, watch(getattr(context, name)))

    def _on_variable(self, name: str | None) -> None:
        if name is None:
            self._has_walked_variables |= not _is_machinery()
        # Our own reads do not count: we copy the environment to see what an import changes in it.
        elif name not in self._variables and not _caller().startswith("testlanes."):
            self._variables.add(name)

    def _on_open(self, path: Any, mode: str | None, flags: int) -> None:
        path = _with_dir_fd(vars(self._busy).pop("dir_fd", None), path)
        if flags & _WRITING != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL):
            self._note_read(path)
        if flags & os.O_EXCL:
            self._note_presence(path)
        # Appending keeps what was there. `tempfile` opens the folder, as far as this event tells.
        is_emptied = flags & os.O_TRUNC and not os.path.isdir(_absolute(path))
        if flags & _WRITING and (is_emptied or not _exists(_absolute(path))):
            self._note_write(path)
        elif flags & os.O_APPEND:
            self._appended.add(_absolute(path))

    def _note_presence(self, path: Any) -> None:
        if (name := _absolute(path)) and name not in self._presence and not self._is_output(name):
            self._presence[name] = _exists(name)

    def _note_dir_fd(self, path: Any, dir_fd: int | None) -> None:
        """Keeps the `dir_fd` of `os.open` for the audit event that follows in this thread."""
        self._busy.dir_fd = dir_fd

    def _on_path_event(self, path: Any, *others: Any) -> None:
        self._note_presence(_with_dir_fd(others[-1] if others else None, path))

    def _on_stat(self, path: Any, dir_fd: int | None = None) -> None:
        name = _absolute(_with_dir_fd(dir_fd, path))
        if name and name not in self._contents and not self._is_output(name):
            if _is_machinery():
                self._note_presence(name)
            else:
                # The suite may depend on the file's size.
                self._note_read(name)

    def _on_listing(self, path: Any) -> None:
        name = _listed_folder(path)
        if name and name not in self._listings and not (self._is_output(name) or _is_machinery()):
            try:
                self._listings[name] = names_in_folder(name)
            except OSError:
                self._presence.setdefault(name, _exists(name))

    def _on_scan(self, path: Any) -> None:
        self._on_listing(path)
        # `DirEntry.stat` cannot be watched, so whoever is given the entries may have called it.
        is_given_entries = next(_callers(), "").partition(".")[0] not in _NAME_LISTERS
        if (
            is_given_entries
            and (folder := _listed_folder(path)) in self._listings
            and not _is_machinery()
        ):
            for name in self._listings[folder]:
                self._note_read(os.path.join(folder, name))

    def _on_code(self, code: types.CodeType) -> None:
        """Notes a module's source, which Python does not open if there is bytecode."""
        if code.co_name == "<module>" and not code.co_filename.startswith("<"):
            self._note_read(code.co_filename)

    def _on_import(self, name: str, file: str | None, *_: object) -> None:
        if file and (is_native(name, file) or name in _FILE_OPENERS):
            self._has_native_code = True

    def _on_database(self, database: Any) -> None:
        name = os.fsdecode(database)
        if name.startswith("file:"):
            # Not `urllib.request.url2pathname`, whose import takes 30 ms.
            name = urllib.parse.unquote(urllib.parse.urlsplit(name).path)
            name = name[1:] if os.path.splitdrive(name[1:])[0] else name
        if name not in ("", ":memory:"):
            self._note_read(name)
            self._note_read(f"{name}-wal")
        # SQLite counts as native code, since ATTACH opens other files.
        self._has_native_code |= not _is_machinery()

    def _on_mkdir(self, path: Any, *_: object) -> None:
        if not _is_machinery():
            self._note_presence(path)
        if (name := _absolute(path)) and not _exists(name):
            self._note_write(name)

    def _on_symlink(self, source: Any, link: Any, *_: object) -> None:
        self._on_link(os.path.join(os.path.dirname(_absolute(link)), os.fsdecode(source)), link)

    def _on_link(self, source: Any, link: Any, *_: object) -> None:
        """Notes a link's source, since a read through the link would look like one of output."""
        if _is_machinery():
            return
        self._note_read(source)
        self._note_presence(link)
        if os.path.isdir(source) and not self._is_output(_absolute(source)):
            self._refuse_caching("it links to a folder that it did not make")

    def _on_rename(self, source: Any, target: Any, *_: object) -> None:
        self._note_read(source)
        # Later reads in the folder would be noted under its new name only.
        if os.path.isdir(source) and not self._is_output(_absolute(source)):
            self._refuse_caching("it renames a folder that it did not make")
        self._note_write(target)

    def _on_library(self, name: Any) -> None:
        self._has_native_code |= not _is_machinery()
        # A library that is named without a folder shows up among the mapped files.
        if name and os.sep in os.fsdecode(name):
            self._note_read(name)

    def _on_start(self, position: int, *arguments: Any) -> None:
        if not _is_machinery():
            command = arguments[position] or arguments[0]
            words = command if isinstance(command, list | tuple) else [command]
            line = " ".join(map(os.fsdecode, words))
            self._note_process(line, may_be_python="python" in line.lower() or ".py" in line)

    def _on_fork(self) -> None:
        if not _is_machinery():
            self._note_process("a fork of itself")

    def _refuse_caching(self, reason: str) -> None:
        self._reason_not_to_cache = self._reason_not_to_cache or reason

    def _note_process(self, name: str, may_be_python: bool = True) -> None:
        self._may_have_started_python |= may_be_python
        self._process_started = self._process_started or " ".join(name.split())[:80]

    def _on_module_search(self, name: str, path: Sequence[str] | None) -> None:
        stem = name.rpartition(".")[2]
        for folder in sys.path if path is None else path:
            if isinstance(folder, str):
                self._modules_sought.add((_absolute(folder or os.curdir), stem))

    def _note_read(self, path: Any, *_: object) -> None:
        if (name := _absolute(path)) and name not in self._contents and not self._is_output(name):
            self._contents.add(name)
            self._presence.setdefault(name, _exists(name))

    def _note_write(self, path: Any) -> None:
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
        if not self._process_started and (
            system.own.has_had_children() or system.own.has_children()
        ):
            self._note_process("through native code or multiprocessing, which do not say which")
        modules = files_of_modules()
        self._has_native_code |= any(itertools.starmap(is_native, modules.items()))
        self._has_native_code |= not modules.keys().isdisjoint(_FILE_OPENERS)
        for file in (*map(_absolute, modules.values()), *system.own.mapped_files()):
            if not self._is_output(file):
                self._contents.add(file)
        found = {
            "contents": sorted(self._contents),
            "presence": self._presence,
            "listings": self._listings,
            "modules_sought": sorted(self._modules_sought),
            "variables": sorted(self._variables),
            "has_walked_variables": self._has_walked_variables,
            "outputs": sorted(self._outputs | self._appended),
            "has_native_code": self._has_native_code,
            "process_started": self._process_started,
            "may_have_started_python": self._may_have_started_python
            or "multiprocessing.popen_spawn_posix" in modules,
            "reason_not_to_cache": self._reason_not_to_cache,
        }
        with contextlib.suppress(OSError), _open(self.destination, "w") as output:
            output.write(_dumps(found))


class _Watched:
    """Wraps a function of `os`. Like a built-in, it does not bind when it is a class attribute."""

    def __init__(self, module: types.ModuleType, name: str, note: Callable[..., None]) -> None:
        self.function, self._note = getattr(module, name), note
        functools.update_wrapper(self, self.function)
        self.__module__, self._name = module.__name__, name

    def __call__(self, path: Any, *arguments: Any, **options: Any) -> Any:
        self._note(path, options.get("dir_fd"))
        return self.function(path, *arguments, **options)

    def __reduce__(self) -> str:
        """Pickles and copies by name, as a function does."""
        return self._name

    def __repr__(self) -> str:
        return repr(self.function)


def _replace_everywhere(watches: Sequence[_Watched]) -> None:
    """Replaces each function wherever it is bound, as in pathlib's classes in 3.10 and 3.13."""
    by_function = {id(watch.function): watch for watch in watches}
    modules = [
        module
        for name, module in sys.modules.copy().items()
        if type(module) is types.ModuleType and name.partition(".")[0] not in (os.name, "testlanes")
    ]
    classes = [it for module in modules for it in vars(module).values() if type(it) is type]
    for holder in (*modules, *dict.fromkeys(classes)):
        for name, value in list(vars(holder).items()):
            function = value.__func__ if type(value) is staticmethod else value
            if id(function) in by_function:
                setattr(holder, name, by_function[id(function)])
    support_sets = os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks
    for supported in (*support_sets, os.supports_effective_ids):
        supported.update([watch for watch in watches if watch.function in supported])


_tracker: _Tracker | None = None


def start_if_asked() -> None:
    global _tracker
    if os.environ.get(variables.RECORDING):
        _tracker = _Tracker()
        _tracker.install()


def save_at_exit(part: str) -> None:
    if _tracker:
        _tracker.destination, _tracker.owner = part + INPUTS_SUFFIX, os.getpid()


def _absolute(path: Any) -> str:
    """Returns the absolute path, or "" for a descriptor or anything else that is no path."""
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in (name := os.fsdecode(path)):
        return ""
    try:
        return os.path.normpath(name if os.path.isabs(name) else os.path.join(_getcwd(), name))
    except FileNotFoundError:
        return ""


def _with_dir_fd(dir_fd: int | None, path: Any) -> Any:
    """Joins the path to its folder. For no `dir_fd`, an audit event has a negative number."""
    if dir_fd is None or dir_fd < 0 or isinstance(path, int):
        return path
    return os.path.join(system.own.path_of(dir_fd), os.fsdecode(path))


def _listed_folder(path: Any) -> str:
    """Returns the folder that an argument of `os.listdir` stands for."""
    if isinstance(path, int):
        return system.own.path_of(path)
    return _absolute(os.curdir if path is None else path)


def _exists(name: str) -> bool:
    try:
        _stat(name)
    except (OSError, ValueError):
        return False
    return True


def _is_machinery() -> bool:
    return f"{_caller()}.".startswith(tuple(f"{module}." for module in _MACHINERY))


def _caller() -> str:
    """Returns the module of the nearest caller outside the standard library, or "importlib"."""
    for name in _callers():
        if name.startswith(("importlib._bootstrap", "_frozen_importlib")):
            return "importlib"
        if name.partition(".")[0] not in sys.stdlib_module_names:
            return name
    return ""


def _callers() -> Iterator[str]:
    """Yields the module of each caller, from the nearest on."""
    frame: Any = sys._getframe(1)
    while frame:
        name = str(frame.f_globals.get("__name__"))
        # Our own watches stand between a caller and what it asks for.
        if name not in (__name__, watching.__name__):
            yield name
        frame = frame.f_back

"""Finds the config file, and validates all of it."""

import contextlib
import hashlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from testlanes.config.keys import KEYS, Positive, Table, checked, keys_of
from testlanes.config.patterns import Patterns
from testlanes.model.errors import UsageError, suggest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Layer = dict[str, Any]
SECTIONS = ("default-lanes", "skip", "groups", "override", "lanes", "partitions")
_TABLE_NAMES = {"top": "the top of the config", "lane": "a lane", "override": "an override"}


@dataclass(frozen=True)
class Override:
    files: Patterns
    layer: Layer


@dataclass(frozen=True, kw_only=True)
class Config:
    path: Path | None = None
    top: Layer = field(default_factory=dict)
    lanes: dict[str, Layer] = field(default_factory=dict)
    overrides: tuple[Override, ...] = ()
    skip: tuple[tuple[Patterns, str], ...] = ()
    groups: dict[str, int] = field(default_factory=dict)
    partitions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    default_lanes: tuple[str, ...] = ()
    # Equal for two checkouts whose settings are the same.
    digest: str = ""
    is_under_tool: bool = True

    def heading(self, table: str) -> str:
        """As this config's file writes it."""
        return f"[tool.run-tests.{table}]" if self.is_under_tool else f"[{table}]"

    def skip_reason(self, path: str) -> str | None:
        return next((reason for patterns, reason in self.skip if patterns.match(path)), None)

    def lanes_named(self, names: Sequence[str], origin: str) -> list[str]:
        """The lanes that these lanes and partitions stand for."""
        known = [*self.lanes, *self.partitions]
        for name in names:
            if name not in known:
                raise UsageError(
                    f"{origin} names {name!r}, which is neither a lane nor a partition",
                    suggest(name, known) or f"Define lanes under {self.heading('lanes')}.",
                )
        return list(dict.fromkeys(it for name in names for it in self.partitions.get(name, [name])))


def load_config(explicit: str | None, cwd: Path) -> Config:
    if explicit:
        path = (cwd / explicit).parent.resolve() / Path(explicit).name
        table = _our_table(path, _text(path))
        if table is None:
            raise UsageError(f"{path} has no [tool.run-tests] table", "Add one, or drop --config.")
        return _Reader(path).read(table)
    for folder in (cwd, *cwd.parents):
        found: dict[Path, Any] = {}
        for path in (folder / "run-tests.toml", folder / "pyproject.toml"):
            if path.is_symlink() or path.exists():
                table = _our_table(path, _text(path))
                found |= {} if table is None else {path: table}
        if len(found) > 1:
            raise UsageError(
                f"both run-tests.toml and pyproject.toml in {folder} have settings for run-tests",
                "Keep them in one file, or choose with --config.",
            )
        for path, table in found.items():
            return _Reader(path).read(table)
    return Config()


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        hint = "Check its name and permissions."
        raise UsageError(f"cannot read {path}: {error.strerror}", hint) from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text", "TOML must be: save it as UTF-8.") from None


def _our_table(path: Path, text: str) -> Any:
    is_shared = path.name == "pyproject.toml"
    if is_shared and not re.search(r"run[-_]?tests|testlanes", text):
        return None
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}", "Fix that line.") from None
    tools = document.get("tool")
    tools = tools if isinstance(tools, dict) else {}
    for name in tools.keys() & {"run_tests", "runtests", "testlanes"}:
        raise UsageError(f"{path}: unknown table [tool.{name}]", "Name it [tool.run-tests].")
    if is_shared or ("run-tests" in tools and len(document) == 1):
        return tools.get("run-tests")
    return document


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, table: Any) -> Config:
        table = self._typed("tool.run-tests", table, dict[str, Any], "a [tool.run-tests] table")

        def section(name: str, type_: Any, example: str, empty: object) -> Any:
            return self._typed(name, table.get(name, empty), type_, example)

        lanes = section("lanes", dict[str, dict[str, Any]], "a [lanes.NAME] table", {})
        overrides = section("override", list[dict[str, Any]], "an [[override]] table", [])
        partitions = section("partitions", dict[str, list[str]], 'NAME = ["lane", "lane"]', {})
        skip = section("skip", dict[str, str], '"tests/test_a.py" = "the reason"', {})
        config = Config(
            path=self._path,
            is_under_tool="tool.run-tests" in _text(self._path),
            top=self._layer("", table, "top", SECTIONS),
            lanes={name: self._layer(f"lanes.{name}.", it, "lane") for name, it in lanes.items()},
            overrides=tuple(self._override(n, it) for n, it in enumerate(overrides, 1)),
            skip=tuple((self._patterns("skip", [it]), reason) for it, reason in skip.items()),
            groups=section("groups", dict[str, Positive], "renderer = 1", {}),
            partitions={name: tuple(members) for name, members in partitions.items()},
            default_lanes=tuple(section("default-lanes", list[str], '["lane"]', [])),
            digest=hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()[:16],
        )
        self._check_references(config)
        return config

    @contextlib.contextmanager
    def _at(self, where: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise UsageError(f"{self._path}: {where}: {error}") from None

    def _typed(self, where: str, value: object, type_: Any, example: str) -> Any:
        with self._at(where):
            return checked(value, type_, example)

    def _layer(self, prefix: str, table: Layer, kind: Table, others: Sequence[str] = ()) -> Layer:
        layer: Layer = {}
        known = keys_of(kind)
        for name, value in table.items():
            if name in known:
                with self._at(prefix + name):
                    layer[name] = KEYS[name].read(value, str(self._path.parent))
            elif name not in others:
                homes = KEYS[name].tables if name in KEYS else ("top",) * (name in SECTIONS)
                hint = f"It belongs in {' or '.join(_TABLE_NAMES[it] for it in homes)}."
                if prefix + name == "tool":
                    hint = "Write every table with the tool.run-tests prefix, or every one without."
                elif not homes:
                    hint = suggest(name, [*known, *others])
                raise UsageError(f"{self._path}: unknown key {prefix + name!r}", hint)
        if "watch" in layer:
            self._patterns(prefix + "watch", layer["watch"])
        return layer

    def _override(self, number: int, table: Layer) -> Override:
        where = f"override[{number}]."
        layer = self._layer(where, table, "override", ("files",))
        files = self._typed(where + "files", table.get("files"), list[str], '["**/test_gpu*.py"]')
        return Override(self._patterns(where + "files", files), layer)

    def _patterns(self, where: str, lines: Sequence[str]) -> Patterns:
        with self._at(where):
            for line in lines:
                if "::" in line:
                    raise ValueError(f"{line!r} names a test. Name files here, and mark the test")
            return Patterns(lines)

    def _check_references(self, config: Config) -> None:
        for name in (*config.lanes, *config.partitions):
            with self._at(repr(name)):
                if not re.fullmatch(r"\w[\w.+-]*", name):
                    raise ValueError("a name may hold letters, digits, '_', '.', '+' and '-'")
                if name in config.lanes and name in config.partitions:
                    raise ValueError("it names both a lane and a partition. Rename one")
        for name, members in config.partitions.items():
            with self._at(f"partitions.{name}"):
                if not members or len(set(members)) < len(members):
                    raise ValueError("list one or more lanes, each once")
                for member in set(members).difference(config.lanes):
                    raise ValueError(f"{member!r} is not a lane. {suggest(member, config.lanes)}")
        config.lanes_named(config.default_lanes, f"{self._path}: default-lanes")
        for layer in (config.top, *config.lanes.values(), *(it.layer for it in config.overrides)):
            if (group := layer.get("group")) and group not in config.groups:
                raise UsageError(
                    f"{self._path}: the group {group!r} has no limit",
                    suggest(group, config.groups) or f"Set one under {config.heading('groups')}.",
                )

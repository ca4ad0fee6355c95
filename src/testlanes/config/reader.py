"""Validates all of a config file, and reports every error at once."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from testlanes.config.keys import KEYS, Positive, Table, checked, keys_of
from testlanes.config.known import KnownEntry, known_entry
from testlanes.config.patterns import Patterns
from testlanes.config.tables import SECTIONS, Config, Layer, Override
from testlanes.model.digests import digest
from testlanes.model.errors import UsageError, suggest
from testlanes.system.paths import relative

_TABLE_NAMES = {"top": "the top of the config", "lane": "a lane", "override": "an override"}
_ERRORS_SHOWN = 50


def read_config(path: Path, table: Any, is_under_tool: bool) -> Config:
    reader = _Reader(path)
    config = reader.read(table, is_under_tool)
    if len(reader.errors) == 1:
        raise UsageError(f"{path}: {reader.errors[0]}")
    if reader.errors:
        heading = f"{path} has {len(reader.errors)} errors:"
        raise UsageError("\n  ".join([heading, *reader.errors[:_ERRORS_SHOWN]]))
    return config


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._cautions: list[str] = []
        self.errors: list[str] = []

    def read(self, table: Any, is_under_tool: bool) -> Config:
        table = self._typed("tool.run-tests", table, dict[str, Any], "a [tool.run-tests] table", {})

        def section(name: str, type_: Any, example: str, empty: object) -> Any:
            return self._typed(name, table.get(name, empty), type_, example, empty)

        def entries(name: str, type_: Any, example: str) -> dict[str, Any]:
            raw = section(name, dict[str, Any], example, {})
            typed = {it: self._typed(f"{name}.{it}", raw[it], type_, example, None) for it in raw}
            if name not in ("lanes", "partitions"):
                self._warn_of_misplaced_keys(name, raw)
            return {key: value for key, value in typed.items() if value is not None}

        top = self._layer("", table, "top", SECTIONS)
        lanes = entries("lanes", dict[str, Any], "a [lanes.NAME] table")
        overrides = section("override", list[dict[str, Any]], "an [[override]] table", [])
        partitions = entries("partitions", list[str], 'NAME = ["lane", "lane"]')
        skip = entries("skip", str, '"tests/test_a.py" = "the reason"')
        known = section("known", list[dict[str, Any]], "a [[known]] table", [])
        config = Config(
            path=self._path,
            is_under_tool=is_under_tool,
            top=top,
            lanes={name: self._layer(f"lanes.{name}.", it, "lane") for name, it in lanes.items()},
            overrides=tuple(self._override(n, it) for n, it in enumerate(overrides, 1)),
            skip=tuple((self._patterns("skip", [it]), reason) for it, reason in skip.items()),
            groups=entries("groups", Positive, "renderer = 1"),
            partitions={name: tuple(members) for name, members in partitions.items()},
            default_lanes=tuple(section("default-lanes", list[str], '["lane"]', [])),
            known=tuple(self._known(known)),
            # `default` is for dates, which JSON lacks.
            digest=digest(json.dumps(table, sort_keys=True, default=str).encode()),
            cautions=tuple(self._cautions),
        )
        self._check_lane_names(config)
        self._check_groups(config)
        return config

    @contextlib.contextmanager
    def _collecting_error(self, where: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.errors.append(f"{where}: {error}")

    def _typed(self, where: str, value: object, type_: Any, example: str, fallback: object) -> Any:
        with self._collecting_error(where):
            return checked(value, type_, example)
        return fallback

    def _layer(self, prefix: str, table: Layer, kind: Table, others: Sequence[str] = ()) -> Layer:
        layer: Layer = {}
        known = keys_of(kind)
        for name, value in table.items():
            if name in known:
                with self._collecting_error(prefix + name):
                    layer[name] = KEYS[name].read(value, str(self._path.parent))
            elif name not in others:
                hint = _where_it_belongs(prefix + name, name) or suggest(name, [*known, *others])
                self.errors.append(f"unknown key {prefix + name!r}. {hint}")
        for name in sorted(layer.keys() & {"watch", "inputs", "changed-ignore"}):
            self._patterns(prefix + name, layer[name])
        if "exclude-paths" in layer:
            layer["exclude-paths"] = self._expanded(layer["exclude-paths"])
        self._warn_of_misplaced_keys(prefix + "env", layer.get("env", {}))
        return layer

    def _override(self, number: int, table: Layer) -> Override:
        where = f"override[{number}]."
        layer = self._layer(where, table, "override", ("files", "marker"))
        marker = self._typed(where + "marker", table.get("marker", ""), str, '"gpu"', "")
        if "marker" in table and not marker.isidentifier():
            self.errors.append(f'{where}marker: give the name of one marker, as in "gpu"')
        if not table.keys() & {"files", "marker"}:
            self.errors.append(f"{where}files: say which files it is for, by `files` or `marker`")
        example = '["**/test_gpu*.py"]'
        files = self._typed(where + "files", table.get("files", ["*"]), list[str], example, [])
        return Override(self._patterns(where + "files", files), layer, marker)

    def _known(self, tables: Sequence[Layer]) -> Iterator[KnownEntry]:
        for number, table in enumerate(tables, 1):
            with self._collecting_error(f"known[{number}]"):
                yield known_entry(table)

    def _patterns(self, where: str, lines: Sequence[str]) -> Patterns:
        with self._collecting_error(where):
            for line in lines:
                if "::" in line:
                    raise ValueError(f"{line!r} names a test. Name files here, or see [[known]]")
            return Patterns(lines)
        return Patterns([])

    def _expanded(self, paths: Sequence[str]) -> tuple[str, ...]:
        """Returns the paths with globs expanded. A glob with no match stays, to be reported."""
        folder = self._path.parent
        expanded = []
        for path in paths:
            matches = []
            if not os.path.lexists(path):
                matches = glob.glob(relative(path, folder), root_dir=folder, recursive=True)
            expanded += sorted(os.path.normpath(folder / match) for match in matches) or [path]
        return tuple(expanded)

    def _warn_of_misplaced_keys(self, where: str, table: Layer) -> None:
        """Warns of a setting below a table's heading, which TOML makes an entry of that table."""
        for name in table:
            if name in (*KEYS, *SECTIONS) and not (self._path.parent / name).exists():
                self._cautions.append(
                    f"{self._path.name}: {name} stands below the heading of {where}, so it is an "
                    "entry of that table, and sets nothing. Move it above the heading."
                )

    def _check_lane_names(self, config: Config) -> None:
        for name in dict.fromkeys([*config.lanes, *config.partitions]):
            with self._collecting_error(repr(name)):
                if not re.fullmatch(r"\w[\w.+-]*", name):
                    raise ValueError("a name may hold letters, digits, '_', '.', '+' and '-'")
                if name in config.lanes and name in config.partitions:
                    raise ValueError("it names both a lane and a partition. Rename one")
        for name, members in config.partitions.items():
            if not members or len(set(members)) < len(members):
                self.errors.append(f"partitions.{name}: list one or more lanes, each once")
            for member in members:
                if member not in config.lanes:
                    hint = suggest(member, config.lanes)
                    self.errors.append(f"partitions.{name}: {member!r} is not a lane. {hint}")
        named = dict.fromkeys(config.default_lanes, "default-lanes")
        named |= {name: "a known entry" for entry in config.known for name in entry.lanes or ()}
        for name, origin in named.items():
            try:
                config.lanes_named([name], origin)
            except UsageError as error:
                self.errors.append(f"{error.message}. {error.hint}")

    def _check_groups(self, config: Config) -> None:
        layers = [config.top, *config.lanes.values(), *(it.layer for it in config.overrides)]
        for group in dict.fromkeys(layer.get("group") for layer in layers):
            if group and group not in config.groups:
                hint = suggest(group, config.groups) or f"Set one under {config.heading('groups')}."
                self.errors.append(f"the group {group!r} has no limit. {hint}")


def _where_it_belongs(full_name: str, name: str) -> str:
    if full_name == "tool":
        return "Write every table with the tool.run-tests prefix, or every one without."
    if name not in (*KEYS, *SECTIONS):
        return ""
    tables = KEYS[name].tables if name in KEYS else ("top",)
    return f"It belongs in {' or '.join(_TABLE_NAMES[table] for table in tables)}."

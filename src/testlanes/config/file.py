"""Finds the config file."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from testlanes.config.reader import read_config
from testlanes.config.tables import Config
from testlanes.model.errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "run-tests.toml"
# Names that users try, and that are not read.
_WRONG_NAMES = ("run_tests", "runtests", "testlanes")
_WRONG_FILES = (
    ".run-tests.toml",
    *(f"{dot}{name}.toml" for name in _WRONG_NAMES for dot in ("", ".")),
)
_SHARED_FILES = ("pyproject.toml", "setup.cfg", "tox.ini", "pytest.ini", "pytest.toml")
_WRONG_HEADING = re.compile(rb"(?m)^\s*(\[+(?:tool:)?(?:run[-_]?tests|testlanes)[].][^\r\n]*)")


def load_config(explicit: str | None, cwd: Path) -> Config:
    """Reads the file that `--config` names, or else the nearest one in `cwd` or above it."""
    if explicit:
        path = (cwd / explicit).parent.resolve() / Path(explicit).name
        table = _our_table(path, _text(path))
        if table is None:
            raise UsageError(f"{path} has no [tool.run-tests] table", "Add one, or drop --config.")
        return _read(path, table)
    not_read: list[str] = []
    has_left_a_repository = False
    for folder in (cwd, *cwd.parents):
        not_read += _settings_not_read(folder)
        if config := _config_in(folder):
            cautions = (*not_read, *config.cautions)
            return replace(config, cautions=cautions, is_above_the_repository=has_left_a_repository)
        has_left_a_repository |= os.path.lexists(folder / ".git")
    return Config(cautions=tuple(not_read))


def _config_in(folder: Path) -> Config | None:
    tables: dict[Path, Any] = {}
    for path in (folder / FILE_NAME, folder / "pyproject.toml"):
        exists = path.is_symlink() or path.exists()
        if exists and (table := _our_table(path, _text(path))) is not None:
            tables[path] = table
    # `report --as-known >> run-tests.toml` leaves an empty file, even when it refuses to write.
    if len(tables) > 1 and not _text(folder / FILE_NAME).strip():
        del tables[folder / FILE_NAME]
    if len(tables) > 1:
        raise UsageError(
            f"both run-tests.toml and pyproject.toml in {folder} have settings for run-tests",
            "Keep them in one file, or choose with --config.",
        )
    return _read(*tables.popitem()) if tables else None


def _read(path: Path, table: Any) -> Config:
    return read_config(path, table, is_under_tool="tool.run-tests" in _text(path))


def _settings_not_read(folder: Path) -> Iterator[str]:
    for name in _WRONG_FILES:
        if os.path.isfile(folder / name):
            yield f"{folder / name} is not read: name it run-tests.toml, or pass it to --config"
    for name in _SHARED_FILES:
        with contextlib.suppress(OSError):
            if heading := _WRONG_HEADING.search((folder / name).read_bytes()):
                yield (
                    f"{os.fsdecode(heading[1]).strip()} in {folder / name} is not read: settings "
                    "go under [tool.run-tests] in pyproject.toml, or in run-tests.toml"
                )


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        hint = "Check its name and permissions."
        raise UsageError(f"cannot read {path}: {error.strerror}", hint) from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text", "TOML must be: save it as UTF-8.") from None


def _our_table(path: Path, text: str) -> Any:
    """Returns the TOML table with the settings for run-tests, or None if the file has none."""
    is_shared = path.name == "pyproject.toml"
    if is_shared and not re.search(r"run[-_]?tests|testlanes", text):
        return None
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}", "Fix that line.") from None
    tools = document.get("tool")
    tools = tools if isinstance(tools, dict) else {}
    if name := next((name for name in _WRONG_NAMES if name in tools), None):
        raise UsageError(f"{path}: unknown table [tool.{name}]", "Name it [tool.run-tests].")
    if is_shared or ("run-tests" in tools and len(document) == 1):
        return tools.get("run-tests")
    return document

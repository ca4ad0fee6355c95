"""The config's reference and its schema agree with the reader."""

import json
import re
import sys

import jsonschema
import pytest

from config_schema import REFERENCE, config_schema
from harness import REPOSITORY
from testlanes.config.keys import KEYS
from testlanes.config.reader import read_config
from testlanes.config.tables import SECTIONS
from testlanes.model.errors import UsageError
from testlanes.model.settings import Settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SCHEMA = json.loads((REPOSITORY / "docs/config.schema.json").read_text())
VALIDATOR = jsonschema.Draft7Validator(SCHEMA)
ENTRIES = dict(re.findall(r"(?ms)^### (\S+)\n(.*?\n```\n)", REFERENCE.read_text(encoding="utf-8")))


def field_of(key, name):
    return re.search(rf"(?m)^- {name}: (.+)", ENTRIES[key])[1]


def example_of(key):
    return tomllib.loads(re.search(r"(?s)```toml\n(.*?)```", ENTRIES[key])[1])


def is_read(table):
    try:
        read_config(REPOSITORY / "run-tests.toml", table, is_under_tool=False)
    except UsageError:
        return False
    return True


def is_valid(table):
    """Editors give a schema TOML's dates as texts."""
    return VALIDATOR.is_valid(json.loads(json.dumps(table, default=str)))


def test_each_key_has_an_entry():
    assert sorted(ENTRIES) == sorted([*KEYS, *SECTIONS])


def test_the_schema_is_current():
    def comparable(schema):
        # msgspec 0.19 leaves out some defaults.
        return json.loads(json.dumps(schema), object_hook=lambda it: it | {"default": None})

    jsonschema.Draft7Validator.check_schema(SCHEMA)
    assert comparable(config_schema()) == comparable(SCHEMA)


@pytest.mark.parametrize("key", ENTRIES)
def test_an_entrys_example_is_read_and_fits_the_schema(key):
    assert field_of(key, "Type") and f"{key}'" in repr(example_of(key))
    assert is_read(example_of(key)) and is_valid(example_of(key))


@pytest.mark.parametrize("key", KEYS)
def test_an_entry_has_the_real_default_and_places(key):
    places = field_of(key, "Set in")
    assert tuple(it for it in ("top", "lane", "override") if it in places) == KEYS[key].tables
    assert ("must agree" in places) == KEYS[key].is_shared
    if literal := re.fullmatch(r"`([^`]+)`", field_of(key, "Default")):
        documented = tomllib.loads(f"value = {literal[1]}")["value"]
        default = getattr(Settings(), key.replace("-", "_"))
        assert documented == (list(default) if isinstance(default, tuple) else default)


@pytest.mark.parametrize("key", KEYS)
def test_the_schema_takes_a_key_only_where_the_reader_does(key):
    example = example_of(key)
    setting = {key: example.get("lanes", {}).get("arm", example)[key]}
    if key == "marker":
        setting = {key: "gpu"}
    for table in (setting, {"lanes": {"a": setting}}, {"override": [{"files": ["a"]} | setting]}):
        table = table | {"groups": {"renderer": 1}}
        assert is_valid(table) == is_read(table)


@pytest.mark.parametrize("key", [*KEYS, *SECTIONS, "no-such-key"])
def test_the_schema_refuses_nothing_that_is_read_and_every_wrong_type(key):
    for value in (True, 0, 2, -1, 1.5, "auto", "5m", [], ["a"], [1], {}, {"a": "b"}, {"a": 1}):
        table = {key: value}
        assert is_valid(table) or not is_read(table)
    assert not is_valid({key: [[None]]})


@pytest.mark.parametrize(
    "path", ["example/pyproject.toml", "docs/examples/isaaclab/run-tests.toml"]
)
def test_our_own_configs_fit_the_schema(path):
    table = tomllib.loads((REPOSITORY / path).read_text())
    assert is_valid(table.get("tool", {}).get("run-tests", table))

"""Prints the JSON Schema of run-tests.toml, for editors.

The types are those that the config's reader checks. The descriptions are from the reference.
"""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from testlanes.config.keys import KEYS, Positive, Table, keys_of
from testlanes.config.known import KnownEntry

REFERENCE = Path(__file__).parent.parent / "docs/reference/config.md"

Schema = dict[str, Any]


def descriptions() -> dict[str, str]:
    """Returns the first paragraph of each key's entry, without its links."""
    entries = re.findall(r"(?m)^### (\S+)\n\n(.+)$", REFERENCE.read_text(encoding="utf-8"))
    return {key: re.sub(r"\[([^\]]+)\]\([^)]*\)", r"\1", text) for key, text in entries}


def table_of(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def settings_of(table: Table) -> dict[str, Schema]:
    return {key: {"$ref": f"#/definitions/{key}"} for key in keys_of(table)}


def config_schema() -> Schema:
    texts, names = descriptions(), msgspec.json.schema(list[str])
    files = names | {"description": "Patterns of the files that the override is for."}
    marker = {"type": "string", "description": "It is for files that have a test with this marker."}
    override = table_of({"files": files, "marker": marker} | settings_of("override"))
    override["anyOf"] = [{"required": ["files"]}, {"required": ["marker"]}]
    known = msgspec.json.schema(KnownEntry)["$defs"]["KnownEntry"]
    sections = {
        "default-lanes": names,
        "skip": msgspec.json.schema(dict[str, str]),
        "groups": msgspec.json.schema(dict[str, Positive]),
        "override": {"type": "array", "items": override},
        "lanes": {"type": "object", "additionalProperties": table_of(settings_of("lane"))},
        "partitions": msgspec.json.schema(dict[str, list[str]]),
        "known": {
            "type": "array",
            "items": table_of(known["properties"]) | {"required": known["required"]},
        },
    }
    described = {name: it | {"description": texts[name]} for name, it in sections.items()}
    definitions = {
        name: msgspec.json.schema(key.type) | {"description": texts[name]}
        for name, key in KEYS.items()
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "run-tests.toml, or [tool.run-tests] in pyproject.toml",
        **table_of(settings_of("top") | described),
        "definitions": definitions,
    }


if __name__ == "__main__":
    print(json.dumps(config_schema(), indent=2))

"""Prints the JSON Schema of saved results, which is derived from their types."""

import json

import msgspec

from testlanes.model.results import RunResult

if __name__ == "__main__":
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | msgspec.json.schema(RunResult), indent=2))

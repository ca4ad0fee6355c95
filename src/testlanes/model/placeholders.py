"""Placeholders such as `{devices}` in `env`, `pytest-args` and commands. `{{` is a brace."""

import re
from collections.abc import Mapping

PLACEHOLDERS = ("devices", "device_count", "device_memory", "mask", "slot", "tmp", "artifacts")

_TOKEN = re.compile(r"\{\{|\}\}|\{(\w+)\}")


def placeholders_in(*texts: str) -> set[str]:
    return {name for text in texts for name in _TOKEN.findall(text) if name}


def fill(text: str, values: Mapping[str, str]) -> str:
    return _TOKEN.sub(lambda match: values[match[1]] if match[1] else match[0][0], text)


def escape_other_braces(text: str) -> str:
    """Doubles each brace that is not part of a known placeholder, for typed pytest arguments."""
    known_or_brace = rf"\{{(?:{'|'.join(PLACEHOLDERS)})\}}|([{{}}])"
    return re.sub(known_or_brace, lambda match: match[0] * 2 if match[1] else match[0], text)

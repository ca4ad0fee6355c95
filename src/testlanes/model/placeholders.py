"""`{devices}` and its kin, in `env`, `pytest-args` and commands. `{{` and `}}` are braces."""

import re
from collections.abc import Mapping

PLACEHOLDERS = ("devices", "device_count", "device_memory", "mask", "slot", "tmp", "artifacts")

_TOKEN = re.compile(r"\{\{|\}\}|\{(\w+)\}")


def placeholders_in(*texts: str) -> set[str]:
    return {name for text in texts for name in _TOKEN.findall(text) if name}


def fill(text: str, values: Mapping[str, str]) -> str:
    return _TOKEN.sub(lambda match: values[match[1]] if match[1] else match[0][0], text)


def escape_other_braces(text: str) -> str:
    """For a command line's pytest arguments, where only a known placeholder is one."""
    known_or_brace = rf"\{{(?:{'|'.join(PLACEHOLDERS)})\}}|([{{}}])"
    return re.sub(known_or_brace, lambda match: match[0] * (2 if match[1] else 1), text)

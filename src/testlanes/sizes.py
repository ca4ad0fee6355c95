"""Amounts of memory, as people write them in the config and in markers."""

import re


def parse_size(value: object) -> int:
    """Returns the bytes in a size such as "512M". Raises `ValueError`."""
    if match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(?:I?B)?)?\s*", str(value).upper()):
        size = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
        if size == 0 or size >= 2**20:
            return size
    raise ValueError(f"{value!r} is not a size of 1M or more: write 512M or 8G, or 0 for none")

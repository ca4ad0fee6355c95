"""Amounts of memory, as people write them in the config and in markers."""

import re


def parse_size(value: object) -> int:
    """In bytes. Raises `ValueError`."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(?:I?B)?)?\s*", str(value).upper())
    number = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else -1
    if number and number < 2**20:
        raise ValueError(f"{value!r} is not a size of 1M or more: write 512M or 8G, or 0 for none")
    return number

"""Short digests. Saved results and `.run-tests/` hold them, so they must not change."""

import hashlib
from pathlib import Path


def digest(value: object) -> str:
    data = value if isinstance(value, bytes) else ascii(value).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def digest_of_source(path: str) -> str:
    # git may check a file out with either line ending.
    return digest(Path(path).read_bytes().replace(b"\r\n", b"\n"))

"""Notices that run-tests is installed apart from the suite's packages."""

import os
import shutil
import sys
from pathlib import Path


def other_environment(root: str) -> str:
    """What to say when an import fails and the suite seems to have an environment of its own."""
    pytest = shutil.which("pytest")
    candidates = [
        os.environ.get("VIRTUAL_ENV"),
        *(os.path.join(root, it) for it in (".venv", "venv")),
    ]
    candidates += [str(Path(pytest).parent.parent)] if pytest else []
    environments = [it for it in candidates if it and Path(it, "pyvenv.cfg").is_file()]
    environments += filter(None, [os.environ.get("CONDA_PREFIX")])
    if environments and os.path.realpath(environments[0]) == os.path.realpath(sys.prefix):
        return ""
    is_tool = any(Path(sys.prefix, it).exists() for it in ("pipx_metadata.json", "uv-receipt.toml"))
    if not environments and not is_tool:
        return ""
    theirs = f" ({environments[0]})" if environments else ""
    return (
        f"run-tests is installed in {sys.prefix}, apart from the suite's own environment{theirs}, "
        "and runs tests with its own Python. Install testlanes beside the suite's packages."
    )

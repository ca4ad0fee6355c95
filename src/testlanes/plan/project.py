"""What every stage may know of the project: its settings, and how its paths are written."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from testlanes.config.sources import Sources
from testlanes.config.tables import Config
from testlanes.system import paths


@dataclass(frozen=True)
class Project:
    sources: Sources
    # The config file's folder, or else pytest's rootdir. Before any listing, the current folder.
    root: str

    @property
    def config(self) -> Config:
        return self.sources.config

    def relative(self, path: str) -> str:
        """Returns an absolute path or node id as reports write it: from the root, with slashes."""
        file, separator, rest = path.partition("::")
        prefix = self.root.rstrip(os.sep) + os.sep
        inside = file[len(prefix) :] if file.startswith(prefix) else paths.relative(file, self.root)
        return paths.slashed(inside) + separator + rest

    def absolute(self, argument: str) -> str:
        """Makes a typed path or node id absolute. A link that leads into the root is followed."""
        file, separator, rest = argument.partition("::")
        path = paths.as_on_disk(file, self.sources.cwd)
        real = os.path.realpath(path)
        root = self.root + os.sep
        leads_inside = not (path + os.sep).startswith(root) and (real + os.sep).startswith(root)
        return (real if leads_inside else path) + separator + rest

    def from_cwd(self, path: str) -> str:
        """Returns an absolute path or node id as pytest is given it: from the current folder."""
        file, separator, rest = path.partition("::")
        file = paths.relative(paths.as_on_disk(file, self.sources.cwd), self.sources.cwd)
        looks_like_an_option = file.startswith(("-", "@"))
        return (f"./{file}" if looks_like_an_option else file) + separator + rest


def wrong_environment_hint(root: str) -> str:
    """Returns a hint for a failed import, if the suite seems to use another virtual environment."""
    candidates = [os.getenv("VIRTUAL_ENV"), *(os.path.join(root, it) for it in (".venv", "venv"))]
    if pytest := shutil.which("pytest"):
        candidates.append(str(Path(pytest).parent.parent))
    environments = [it for it in candidates if it and Path(it, "pyvenv.cfg").is_file()]
    if conda := os.getenv("CONDA_PREFIX"):
        environments.append(conda)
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

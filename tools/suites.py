"""Compares run-tests at two jobs with plain pytest, on public suites.

    suites.py [NAME]... [-- RUN_TESTS_OPTIONS]

It takes the releases that are installed, which suite-requirements.txt pins. Their sources are
fetched into build/suites when they are first needed.
"""

import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import compare

HOME = Path(__file__).parent.parent / "build" / "suites"
# pytest's arguments. A suite with --pyargs is inside the installed package.
SUITES = {
    "click": [],
    "jinja2": [],
    "attrs": [],
    "markupsafe": [],
    "wrapt": ["tests/core"],
    "six": [],
    "toolz": ["--pyargs", "toolz", "--doctest-modules"],
    "simplejson": ["--pyargs", "simplejson.tests"],
    "bottleneck": ["--pyargs", "bottleneck"],
    "h5py": ["--pyargs", "h5py.tests"],
}


def source_of(name: str) -> Path:
    version = importlib.metadata.version(name)
    folder = HOME / f"{name}-{version}"
    if not folder.exists():
        HOME.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=HOME) as draft:
            download = ["download", "--quiet", "--no-deps", "--no-binary", name, "--dest", draft]
            pip = [sys.executable, "-m", "pip"]
            subprocess.run([*pip, *download, f"{name}=={version}"], check=True)
            shutil.unpack_archive(next(Path(draft).glob("*.tar.gz")), draft)
            next(path for path in Path(draft).iterdir() if path.is_dir()).rename(folder)
    return folder


def differs(name: str, options: list[str]) -> bool:
    print(f"== {name} {importlib.metadata.version(name)}", flush=True)
    # Outside this checkout, whose config and conftest are not the suite's.
    with tempfile.TemporaryDirectory() as folder:
        arguments = SUITES[name]
        if "--pyargs" in arguments:
            arguments = [*arguments, f"--confcutdir={sys.prefix}"]
        else:
            shutil.copytree(source_of(name), folder, dirs_exist_ok=True)
        return bool(compare.main(Path(folder), ["-j2", *options, "--", *arguments]))


if __name__ == "__main__":
    words = [*sys.argv[1:], "--"]
    names, options = words[: words.index("--")], words[words.index("--") + 1 : -1]
    if not set(names) <= set(SUITES):
        sys.exit(f"{__doc__}\nThe names are {', '.join(SUITES)}.")
    different = [name for name in names or SUITES if differs(name, options)]
    sys.exit(f"different from pytest: {', '.join(different)}" if different else 0)

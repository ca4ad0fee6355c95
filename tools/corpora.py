"""Writes a benchmark corpus: corpora.py SHAPE DIR [FILES].

tiny    10 trivial tests a file, 20 files a folder: what a file costs
heavy   files that import torch: what a slow import costs
flat    2 trivial tests a file, all in one folder: what a file's siblings cost
sparse  40 tests a file, 20 files marked arm_ci among the rest: what selecting costs
skewed  sleeping files, the last as long as all others together: what a bad order costs
lumpy   10 quick files, and one of 200 tests that sleep: what the longest file costs
rig     files that share a session fixture of two seconds: what a fresh session costs
booting a conftest that takes three seconds: how often it is imported
wide    1,000 trivial tests a file: what a test costs
single  one file of trivial tests: what collecting it again for each test costs
asleep  files that sleep for two seconds: how busy the slots stay
"""

import sys
from pathlib import Path

SIZES = {"tiny": 200, "heavy": 40, "flat": 2000, "sparse": 10_000, "skewed": 40, "asleep": 320}
SIZES |= {"lumpy": 11, "rig": 40, "single": 200, "booting": 10, "wide": 100}
NAP = 0.25
_CONFIG = '[tool.pytest.ini_options]\ntestpaths = ["tests"]\nmarkers = ["arm_ci", "slow"]\n'
_RIG = """import time

import pytest


@pytest.fixture(scope="session", autouse=True)
def rig():
    time.sleep(2)
"""


def write(shape: str, root: Path, size: int | None = None) -> Path:
    size = size or SIZES[shape]
    for index in range(1 if shape == "single" else size):
        folder = root / "tests" / ("" if shape == "flat" else f"d{index // 20:04}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"test_{index:05}.py").write_text(_module(shape, index, size))
    (root / "pyproject.toml").write_text(_CONFIG)
    if shape == "rig":
        (root / "tests" / "conftest.py").write_text(_RIG)
    if shape == "booting":
        (root / "tests" / "conftest.py").write_text("import time\n\ntime.sleep(3)\n")
    return root


def _module(shape: str, index: int, size: int) -> str:
    head, tests, check = "", 10, "{n} + 1 > {n}"
    if shape == "heavy":
        head, check = "import torch\n", "torch.ones({n} + 1).sum() == {n} + 1"
    elif shape == "flat":
        tests = 2
    elif shape == "wide":
        tests = 1000
    elif shape == "single":
        tests = size
    elif shape == "lumpy" and index == size - 1:
        head, tests, check = "import time\n", 200, "time.sleep(0.2) is None"
    elif shape == "sparse":
        marker = "slow" if index % (size // 20) else "arm_ci"
        head, tests = f"import pytest\n\npytestmark = pytest.mark.{marker}\n", 40
    elif shape in ("skewed", "asleep"):
        seconds = 2 if shape == "asleep" else NAP * (size - 1 if index == size - 1 else 1)
        head, tests, check = "import time\n", 1, f"time.sleep({seconds}) is None"
    bodies = (f"\n\ndef test_{n}():\n    assert {check.format(n=n)}\n" for n in range(tests))
    return head + "".join(bodies)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4) or sys.argv[1] not in SIZES:
        sys.exit(__doc__)
    write(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))

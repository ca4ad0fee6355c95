"""Prints the README's picture: an SVG of a real run of the example suite."""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

ARGUMENTS = ["--marker", "arm_ci or faulty", "-j", "2", "--timeout", "2"]
WIDTH = 126


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        example = Path(scratch, "example")
        source = Path(__file__).parent.parent / "example"
        shutil.copytree(source, example, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.so"))
        command = [str(Path(sys.executable).with_name("run-tests")), *ARGUMENTS, "--color=always"]
        env = {"SIMULATOR_FAULTS": "1", "PATH": os.environ["PATH"]}
        output = subprocess.run(
            command, cwd=example, env=env, capture_output=True, text=True
        ).stdout
        output = output.replace(f"{example}/", "")
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    console.print(Text(f"$ run-tests {subprocess.list2cmdline(ARGUMENTS)}", "bold"))
    in_block = 0
    for line in Text.from_ansi(output).split():
        # Of each failure's block, the picture keeps the first line and the frames.
        in_block = in_block + 1 if line.plain.startswith("    ") or (in_block and not line) else 0
        if in_block < 2 or line.plain.startswith(("      Native", "      File")):
            console.print(line)
    svg = console.export_svg(title="run-tests")
    # The template's web font would be a request to another site.
    start, end = svg.index("@font-face"), svg.index("}", svg.rindex("@font-face")) + 1
    print(svg[:start] + svg[end:])


if __name__ == "__main__":
    main()

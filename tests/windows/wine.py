"""Sets up a Windows Python under Wine, and installs this checkout there as a user would."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
# Outside the checkout, since a Wine prefix has a link to the whole file system.
HOME = Path(tempfile.gettempdir(), f"run-tests-wine-{os.getuid()}")
ENV = {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml=",
}
SCRIPTS = HOME / "venv/Scripts"
POWERSHELL = HOME / "powershell/bin/pwsh"
LOCK = REPOSITORY / "requirements-dev.lock"
# pip judges markers by the system that it runs on, so it would leave out the last two.
PACKAGES = "click msgspec pathspec psutil pytest pytest-timeout rich colorama pywin32"


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


def call(*command):
    # Through pipes: under Wine 8, Python does not start if a Unix file is its output.
    done = subprocess.run(
        list(map(str, command)), env=os.environ | ENV, stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{(done.stdout + done.stderr).decode(errors='replace')}")


def start_server():
    """Wine's own processes must not inherit a test's pipes. They leave after ten idle minutes."""
    quiet = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
    }
    Path(ENV["WINEPREFIX"]).mkdir(parents=True, exist_ok=True)
    # It fails if it is running already.
    subprocess.run(["wineserver", "-p600"], env=os.environ | ENV, **quiet)
    subprocess.run(["wine", "wineboot"], env=os.environ | ENV, check=True, **quiet)


def install_python():
    stamp = HOME / "lock"
    if stamp.exists() and stamp.read_text() == LOCK.read_text():
        return
    for name in ("python", "venv", "powershell"):
        shutil.rmtree(HOME / name, ignore_errors=True)
    create = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p"]
    call(*create, HOME / "python", "--platform", "win-64", "python=3.11")
    call(*create, HOME / "powershell", "powershell")
    call("wine", HOME / "python/python.exe", "-m", "venv", on_windows(HOME / "venv"))
    pins = [line.partition(";")[0] for line in LOCK.read_text().splitlines()]
    wanted = [pin for pin in pins if pin.partition("==")[0] in PACKAGES.split()]
    wheels = ["--platform=win_amd64", "--python-version=3.11", "--only-binary=:all:"]
    call(sys.executable, "-m", "pip", "download", *wheels, "-d", HOME / "wheels", *wanted)
    stamp.write_text(LOCK.read_text())


def install_the_checkout():
    for old in HOME.glob("wheels/testlanes-*"):
        old.unlink()
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", HOME / "wheels", REPOSITORY)
    pip = ["wine", SCRIPTS / "python.exe", "-m", "pip"]
    call(*pip, "uninstall", "-y", "testlanes")
    call(*pip, "install", "--no-index", "-f", on_windows(HOME / "wheels"), "testlanes")


if __name__ == "__main__":
    for program in ("wine", "micromamba"):
        if not shutil.which(program):
            sys.exit(f"The tests for Windows need {program}. Install it, and put it on the PATH.")
    start_server()
    install_python()
    install_the_checkout()

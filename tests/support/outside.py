"""Other projects' programs that tests run, each in a virtual environment of its own, since their pins clash."""

import fcntl
import subprocess
import sys
from pathlib import Path

_LOCKS = Path(__file__).resolve().parents[2] / "requirements" / "outside"


def environment(name):
    """The folder of the environment that requirements/outside/NAME.lock describes. The first call installs it."""
    lock, folder = _LOCKS / f"{name}.lock", Path(sys.prefix, "miles-setup", "outside", name)
    folder.mkdir(parents=True, exist_ok=True)
    installed = folder / "installed.lock"
    with open(folder.with_suffix(".turn"), "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_text() != lock.read_text():
            subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
            install = ["install", "--quiet", "--no-deps", "--requirement", lock]
            subprocess.run([sys.executable, "-m", "pip", "--python", folder / "bin" / "python", *install], check=True)
            installed.write_text(lock.read_text())
    return folder

"""Other people's programs that tests run, each in an environment of its own, since their pins clash with ours."""

import fcntl
import re
import subprocess
import sys
from pathlib import Path

import pytest

_LOCKS = Path(__file__).resolve().parents[2] / "requirements" / "outside"


def python(version):
    """An interpreter of this version, from PATH or from pyenv. The test is skipped if there is none."""
    for program in [f"python{version}", *Path.home().glob(f".pyenv/versions/{version}.*/bin/python{version}")]:
        if subprocess.run(["env", program, "-V"], capture_output=True).returncode == 0:
            return program
    pytest.skip(f"needs Python {version}")


def _python_for(name):
    """Ours, unless NAME.in begins with a line such as `# Python 3.12`."""
    wanted = re.match(r"# Python (\d+\.\d+)\n", (_LOCKS / f"{name}.in").read_text())
    return python(wanted[1]) if wanted else sys.executable


def environment(name):
    """The folder of the environment that requirements/outside/NAME.lock describes. The first call installs it."""
    lock, folder = _LOCKS / f"{name}.lock", Path(sys.prefix, "miles-setup", "outside", name)
    folder.mkdir(parents=True, exist_ok=True)
    installed = folder / "installed.lock"
    with open(folder.with_suffix(".turn"), "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_text() != lock.read_text():
            subprocess.run([_python_for(name), "-m", "venv", "--clear", "--without-pip", folder], check=True)
            install = ["install", "--quiet", "--no-deps", "--requirement", lock]
            subprocess.run([sys.executable, "-m", "pip", "--python", folder / "bin" / "python", *install], check=True)
            installed.write_text(lock.read_text())
    return folder

"""Real Podman with a store of its own, and images made of this host's files, so that no registry is asked."""

import io
import re
import shutil
import subprocess
import tarfile
from contextlib import contextmanager

import pytest

from tests.support.chat import ASK_IN_BASH

needs_podman = pytest.mark.skipif(not (shutil.which("podman") and shutil.which("runc")), reason="needs Podman and runc")
IMAGE = "localhost/shell"
AGENT = f"""{ASK_IN_BASH}
ask "$(turn user Hi)"
eval "$(cat)"
"""
_PROGRAMS = ("sh", "bash", "cat", "chmod", "id", "mkdir", "rm", "sleep", "tar")
_SETTINGS = {
    "etc/passwd": b"root:x:0:0::/root:/bin/sh\nworker:x:1000:1000::/home/worker:/bin/sh\n",
    "etc/group": b"root:x:0:\nworker:x:1000:\n",
}
# Podman 4.3 cannot set its own limits where the hard ones are low, and crun refuses hosts with both cgroup kinds.
_CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
netns = "host"  # For a build's RUN, so that it needs no bridge or tunnel.
[engine]
runtime = "runc"
"""


def podman(*arguments):
    return subprocess.run(["podman", *map(str, arguments)], capture_output=True, text=True, check=True).stdout.split()


def make_image(folder, name, files=None, linked=()):
    """A shell, two users, `as-root`, which is setuid as sudo is, `files`, and the libraries of the `linked` ones."""
    programs = {f"bin/{program}": shutil.which(program) for program in _PROGRAMS}
    libraries = subprocess.run(["ldd", *programs.values(), *linked], capture_output=True, text=True).stdout
    contents = programs | {path: path for path in re.findall(r"(/\S+) \(", libraries)} | (files or {})
    with tarfile.open(folder / "image.tar", "w", dereference=True) as tar:
        for inside, path in contents.items():
            tar.add(path, inside, filter=lambda entry: None if "__pycache__" in entry.name else entry)
        tar.add(shutil.which("env"), "bin/as-root", filter=lambda entry: entry.replace(mode=0o4755, uid=0, deep=False))
        for inside, text in _SETTINGS.items():
            tar.addfile(_entry(inside, size=len(text)), io.BytesIO(text))
        tar.addfile(_entry("tmp", type=tarfile.DIRTYPE, mode=0o1777))
    podman("import", "--change", "ENV PATH=/usr/local/bin:/bin", folder / "image.tar", name)


@contextmanager
def own_podman(folder):
    """Gives the settings of an agent that asks once, and then does what its input says, in bash."""
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver="vfs"\ngraphroot="{folder}/g"\nrootless_storage_path="{folder}/g"\nrunroot="{folder}/r"\n'
    )
    (folder / "containers.conf").write_text(_CONTAINERS_CONF)
    (folder / "agent.sh").write_text(AGENT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
        patch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
        make_image(folder, IMAGE)
        yield {"agent.command": f"bash {folder / 'agent.sh'}", "agent.sandbox": "podman"}


def _entry(name, **fields):
    entry = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry

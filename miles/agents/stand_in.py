"""A task with no container: the host's programs stand in for a plain base image.

Anything more would run another task than was written, so such a task is left out.
"""

import functools
import os
import posixpath
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from miles.agents.sandbox.base import Mount, SandboxSpec
from miles.agents.sandbox.local import SYSTEM
from miles.agents.task import LOGS, ROOT, TESTS, Environment, Task, Unrunnable

# First in PATH, with the commands that a Python image has. It is read-only, since the tests run them too.
PYTHON_BIN = "/.python/bin"
_PLAIN_SYSTEM = re.compile(r"(?:docker\.io/)?(?:library/)?(ubuntu|debian|python|buildpack-deps)(?::([^@\s]+))?(@\S+)?")
_NEEDS_IMAGE = "Use agent.sandbox=docker."
_ASK_PYTHON = "import os, platform, sys; print(platform.python_version()); print(os.path.realpath(sys.executable))"


def on_the_host(task: Task) -> Task:
    if others := sorted(task.users - {ROOT}):  # The sandbox's one user owns all that can be written, as root would.
        raise Unrunnable(f"it runs as the user {others[0]}, which needs an image. {_NEEDS_IMAGE}")
    try:
        environment, verifier = _stand_in(task.environment), task.verifier and _stand_in(task.verifier)
    except (OSError, ValueError) as error:
        raise Unrunnable(str(error)) from None
    if environment.healthcheck:
        raise Unrunnable(f"it has a healthcheck, for a service that needs an image. {_NEEDS_IMAGE}")
    if verifier:
        workdir = str(environment.workdir)
        for path in (artifact.path for artifact in task.artifacts):
            if not any(Path(path).is_relative_to(folder) for folder in (workdir, "/tmp", *LOGS)):
                raise Unrunnable(f"its artifact {path} is outside of {workdir}, and cannot be written. {_NEEDS_IMAGE}")
        verifier = replace(verifier, folders=[*verifier.folders, workdir])
    return replace(task, environment=environment, verifier=verifier)


def python_bin(spec: SandboxSpec) -> Mount:
    return f"{spec.scratch}/python", PYTHON_BIN, False


def write_python_bin(spec: SandboxSpec, python: str) -> None:
    (folder := Path(python_bin(spec)[0])).mkdir()
    for name in {"python", "python3", Path(python).name}:
        (folder / name).symlink_to(python)
    for name in ("pip", "pip3"):
        (folder / name).write_text('#!/bin/sh\nexec python -m pip "$@"\n')
        (folder / name).chmod(0o755)


def _stand_in(environment: Environment) -> Environment:
    if environment.image:
        raise ValueError(f"it needs the image {environment.image}. {_NEEDS_IMAGE}")
    context = environment.context
    workdir, copies, python = _read_dockerfile(context) if environment.build else ("/", [], None)
    workdir = environment.workdir or ("/app" if workdir == "/" else workdir)
    if any(Path(workdir).is_relative_to(path) for path in SYSTEM) or workdir == "/":
        raise ValueError(f"it works in {workdir}, which is read-only here. {_NEEDS_IMAGE}")
    writable = [workdir, TESTS] if context.name == "tests" else [workdir]
    if outside := [target for _, target in copies if not any(map(Path(target).is_relative_to, writable))]:
        raise ValueError(f"{context.name}/Dockerfile copies to {outside[0]}, outside of {workdir}. {_NEEDS_IMAGE}")
    return replace(
        environment,
        folders=[TESTS, *LOGS],
        workdir=workdir,
        build=None,
        is_tasks_image=False,
        copies=[(context, workdir)] if environment.copies else copies,
        copies_root="/",
        python=python,
    )


def _read_dockerfile(context: Path) -> tuple[str, list[tuple[Path, str]], str | None]:
    """Its working folder, what it copies, and the host's interpreter for its Python."""
    workdir, copies, python, name = "/", [], None, f"{context.name}/Dockerfile"
    text = (context / "Dockerfile").read_text("utf-8-sig")
    for line in re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)^\s*#.*$", "", text)).splitlines():
        match [word.upper() if not i else word for i, word in enumerate(shlex.split(line, posix=False))]:
            case []:
                pass
            case ["FROM", image] if base := _PLAIN_SYSTEM.fullmatch(image):
                python = _python_for(image, base[2] or "") if base[1] == "python" else None
            case ["WORKDIR", path] if "$" not in path:
                workdir = posixpath.normpath(posixpath.join(workdir, path))
            case ["COPY", *sources, target] if sources and all((context / each).exists() for each in sources):
                into = target.endswith("/") or target == "." or posixpath.join(workdir, target) == workdir
                for source in ((context / each).resolve() for each in sources):
                    if not source.is_relative_to(context.resolve()):
                        raise ValueError(f"{name} copies {source}, which is outside {context.name}/.")
                    file = source.name if into and source.is_file() else ""
                    copies.append((source, posixpath.normpath(posixpath.join(workdir, target, file))))
            case _:
                raise ValueError(f"{name} has `{line.strip()[:60]}`, which needs an image. {_NEEDS_IMAGE}")
    return workdir, copies, python


def _python_for(image: str, tag: str) -> str:
    if not (wanted := re.match(r"(\d+\.\d+)(\.\d+)?", tag)):
        raise ValueError(f"{image} does not say which Python it is. Name one, as in python:3.11. Or: {_NEEDS_IMAGE}")
    for program in [*(os.path.join(folder, f"python{wanted[1]}") for folder in os.get_exec_path()), sys.executable]:
        version, real = _identify(program)
        if f"{version}.".startswith(f"{wanted[0]}."):
            return real
    raise ValueError(f"{image} needs Python {wanted[0]}. Put that in PATH as python{wanted[1]}. Or: {_NEEDS_IMAGE}")


@functools.cache
def _identify(program: str) -> tuple[str, str]:
    """Its version and its real path, as it tells them: it may be a version manager's script, which may fail."""
    if not os.access(program, os.X_OK):
        return "", ""
    answer = subprocess.run([program, "-E", "-S", "-c", _ASK_PYTHON], capture_output=True, text=True, cwd="/").stdout
    version, _, real = answer.strip().partition("\n")
    return version, real

"""A Harbor task: where the agent works, and the test script that scores it. The format is that of harbor 0.26."""

import json
import math
import posixpath
import re
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from miles.agents.sandbox.local import SYSTEM
from miles.errors import ConfigError

FOLDERS = ["/tests", "/logs", "/logs/agent", "/logs/artifacts"]
_UNSUPPORTED = {
    "": ("steps",),
    "agent": ("user",),
    "verifier": ("user", "environment", "collect"),
    "environment": ("gpus", "tpu", "mcp_servers", "skills_dir", "healthcheck"),
}
_PLAIN_SYSTEM = re.compile(r"(docker\.io/)?(library/)?(ubuntu|debian|python|buildpack-deps)([:@]\S+)?")
_DOWNLOADS = re.compile(rb"(?m)^[^#\n]*\b(apt-get|apt install|pip3? install|npm (install|ci)|uvx|(curl|wget) .*https:)")
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}
_NEEDS_IMAGE = "Use agent.sandbox=docker."


@dataclass(frozen=True)
class Task:
    """A Harbor task, as read from its folder."""

    folder: Path
    timeout_s: float | None
    tests_timeout_s: float
    env: dict[str, str]
    tests_env: dict[str, str]
    workdir: str | None
    image: str | None = None
    build: str | None = None
    copies: list[tuple[Path, str]] = field(default_factory=list)  # Source, and target from the working folder.
    downloads: bool = False  # Its tests seem to.
    memory_bytes: int = 0  # What it declares that it needs.
    disk_bytes: int = 0


def read_task(folder: Path, allowed: Mapping[str, str], *, has_images: bool) -> Task:
    """`allowed` are the variables that `${NAME}` may take from the user."""
    try:
        settings = tomllib.loads((folder / "task.toml").read_text("utf-8-sig"))
        _check(folder, settings)
        agent, verifier, environment = (settings.get(name, {}) for name in ("agent", "verifier", "environment"))
        task = Task(
            folder=folder,
            timeout_s=_seconds(agent["timeout_sec"]) if "timeout_sec" in agent else None,
            tests_timeout_s=_seconds(verifier.get("timeout_sec", 600)),
            env=_variables(environment.get("env", {}), allowed),
            tests_env=_variables(verifier.get("env", {}), allowed),
            workdir=environment.get("workdir"),
            image=environment.get("docker_image"),
            downloads=bool(_DOWNLOADS.search((folder / "tests" / "test.sh").read_bytes())),
            memory_bytes=_declared_bytes(environment, "memory"),
            disk_bytes=_declared_bytes(environment, "storage"),
        )
        if task.image and not has_images:
            raise ValueError(f"it needs the image {task.image}. {_NEEDS_IMAGE}")
        if not (context := folder / "environment").joinpath("Dockerfile").exists():
            task = replace(task, copies=[(context, ".")] if context.is_dir() else [])
        elif has_images and not task.image:
            task = replace(task, build=str(context))
        return task if has_images else _on_the_host(task)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{folder / 'task.toml'} is not TOML: {error}. Fix it.") from None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"the task {folder}: {error}") from None


def read_rewards(text: str) -> dict[str, float]:
    """What reward.json or reward.txt holds, with the reward under "reward"."""
    found = json.loads(text) if text.lstrip().startswith("{") else {"reward": float(text)}
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in found.values()):
        raise ValueError("not a finite number")
    if "reward" not in found and len(found) != 1:
        raise ValueError('no entry is named "reward"')
    return {name: float(value) for name, value in ({"reward": next(iter(found.values()))} | found).items()}


def _check(folder: Path, settings: dict[str, Any]) -> None:
    used = [
        f"{section}.{key}".lstrip(".")
        for section, keys in _UNSUPPORTED.items()
        for key in keys
        if (settings.get(section, {}) if section else settings).get(key)
    ]
    used += ["a separate verifier"] * (settings.get("verifier", {}).get("environment_mode") == "separate")
    used += ["Windows"] * (settings.get("environment", {}).get("os", "linux").lower() != "linux")
    used += [path.name for path in folder.glob("environment/docker-compose.y*ml")]
    if used:
        raise ValueError(f"it uses {', '.join(used)}, which miles cannot run. Leave this task out.")
    if not (script := folder / "tests" / "test.sh").is_file():
        raise ValueError("it has no tests/test.sh. Add one that writes /logs/verifier/reward.txt.")
    if b"\r\n" in script.read_bytes():
        raise ValueError("tests/test.sh has Windows line ends, which a shell misreads. Save it with LF.")


def _seconds(value: Any) -> float:
    if type(value) not in (int, float) or value <= 0:
        raise ValueError(f"task.toml has timeout_sec = {value!r}. Give a number above 0.")
    return float(value)


def _declared_bytes(environment: Mapping[str, Any], name: str) -> int:
    """From `memory_mb = 2048`, or the older `memory = "2G"`, which Harbor reads only if it is text."""
    if (key := f"{name}_mb") in environment:
        size = f"{environment[key]}M"
    elif isinstance(environment.get(name), str):
        key, size = name, environment[name].strip().upper()
    else:
        return 0
    if not (found := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([KMG])", size)):
        raise ValueError(f"task.toml has {key} = {environment[key]!r}. Give MiB, as in {name}_mb = 2048.")
    return int(float(found[1]) * _UNITS[found[2]])


def _variables(declared: Mapping[str, str], allowed: Mapping[str, str]) -> dict[str, str]:
    def resolved(value: str) -> str:
        if not (reference := re.fullmatch(r"\$\{(\w+)(?::-(.*))?\}", value)):
            return value
        if (found := allowed.get(reference[1], reference[2])) is None:
            raise ValueError(f"it asks for your variable {reference[1]}. To allow that, name it in agent.env.")
        return found

    return {name: resolved(value) for name, value in declared.items()}


def _on_the_host(task: Task) -> Task:
    """The host's programs stand in for a plain base image. Anything more would run another task than was written."""
    context, workdir, copies = task.folder / "environment", "/", []
    text = (context / "Dockerfile").read_text("utf-8-sig") if (context / "Dockerfile").exists() else ""
    for line in re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)^\s*#.*$", "", text)).splitlines():
        match [word.upper() if not i else word for i, word in enumerate(shlex.split(line, posix=False))]:
            case []:
                pass
            case ["FROM", image] if _PLAIN_SYSTEM.fullmatch(image):
                pass
            case ["WORKDIR", path] if "$" not in path:
                workdir = posixpath.normpath(posixpath.join(workdir, path))
            case ["COPY", *sources, target] if sources and all((context / each).exists() for each in sources):
                into = target.endswith("/") or target == "." or posixpath.join(workdir, target) == workdir
                for source in ((context / each).resolve() for each in sources):
                    if not source.is_relative_to(context.resolve()):
                        raise ValueError(f"its Dockerfile copies {source}, which is outside environment/.")
                    name = source.name if into and source.is_file() else ""
                    copies.append((source, posixpath.normpath(posixpath.join(workdir, target, name))))
            case _:
                raise ValueError(f"its Dockerfile has `{line.strip()[:60]}`, which needs an image. {_NEEDS_IMAGE}")
    workdir = task.workdir or ("/app" if workdir == "/" else workdir)
    if any(Path(workdir).is_relative_to(path) for path in SYSTEM) or workdir == "/":
        raise ValueError(f"it works in {workdir}, which is read-only here. {_NEEDS_IMAGE}")
    if outside := [target for _, target in copies if not Path(target).is_relative_to(workdir)]:
        raise ValueError(f"its Dockerfile copies to {outside[0]}, outside of {workdir}. {_NEEDS_IMAGE}")
    return replace(task, workdir=workdir, copies=task.copies or [(a, posixpath.relpath(b, workdir)) for a, b in copies])

"""A Harbor task: where the agent works, and the tests that score it. The format is that of harbor 0.26."""

import json
import math
import posixpath
import re
import statistics
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from miles.errors import ConfigError

LOGS, TESTS, ARTIFACTS = ["/logs", "/logs/agent", "/logs/artifacts"], "/tests", "/logs/artifacts"
ROOT = "0"
_UNSUPPORTED = ("gpus", "tpu", "mcp_servers", "skills_dir")
_DOWNLOADS = re.compile(rb"(?m)^[^#\n]*\b(apt-get|apt install|pip3? install|npm (install|ci)|uvx|(curl|wget) .*https:)")
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}

Table = Mapping[str, Any]


class Unrunnable(ConfigError):
    """Why one task cannot be run as it was written. The run goes on without it."""


@dataclass(frozen=True)
class Healthcheck:
    """A command that succeeds once an environment is ready, and how patiently it is tried."""

    command: str
    interval_sec: float = 5.0
    timeout_sec: float = 30.0
    start_period_sec: float = 0.0
    start_interval_sec: float = 5.0
    retries: float = 3


@dataclass(frozen=True)
class Hook:
    """A command that saves the state of the agent's environment in files, before the tests."""

    command: str
    timeout_s: float
    user: str | None


@dataclass(frozen=True)
class Artifact:
    """A file or folder that a separate verifier gets from the agent's sandbox, at the same path."""

    path: str
    exclude: list[str]


@dataclass(frozen=True)
class Environment:
    """What a task asks of a sandbox: the agent's, or a separate verifier's."""

    context: Path  # The folder that defines it.
    env: dict[str, str]
    folders: list[str]  # To be empty and writable.
    workdir: str | None
    image: str | None
    build: str | None
    copies: list[tuple[Path, str]]  # Source, and target from `copies_root`.
    healthcheck: Healthcheck | None
    memory_bytes: int  # What it declares that it needs.
    disk_bytes: int
    copies_root: str = "."
    is_tasks_image: bool = False  # And not `agent.image`, or none.
    python: str | None = None  # The host's interpreter that stands in for the image's.


@dataclass(frozen=True)
class Task:
    """A Harbor task, as read from its folder. A user of None is the image's."""

    folder: Path
    environment: Environment
    verifier: Environment | None  # None if the tests run where the agent did.
    timeout_s: float | None
    tests_timeout_s: float
    tests_env: dict[str, str]
    user: str | None
    tests_user: str | None
    tests_shell: str
    downloads: bool  # Its tests seem to.
    artifacts: list[Artifact] = field(default_factory=list)
    hooks: list[Hook] = field(default_factory=list)

    @property
    def env(self) -> dict[str, str]:
        return self.environment.env

    @property
    def has_bundled_tests(self) -> bool:
        """Whether the verifier's image holds them, so that they are not copied in."""
        return bool(self.verifier and self.verifier.context != self.environment.context)

    @property
    def users(self) -> set[str]:
        """Those that it names."""
        return set(filter(None, [self.user, self.tests_user, *(hook.user for hook in self.hooks)]))


def read_task(folder: Path, allowed: Mapping[str, str]) -> Task:
    """`allowed` are the variables that `${NAME}` may take from the user."""
    try:
        return _task(folder, tomllib.loads((folder / "task.toml").read_text("utf-8-sig")), allowed)
    except tomllib.TOMLDecodeError as error:
        raise Unrunnable(f"task.toml is not TOML: {error}. Fix it.") from None
    except KeyError as error:
        raise Unrunnable(f"a table in task.toml has no {error}. Add it.") from None
    except (TypeError, AttributeError) as error:
        raise Unrunnable(f"a value in task.toml has the wrong type ({error}). Fix it.") from None
    except (OSError, ValueError) as error:
        raise Unrunnable(str(error)) from None


def read_rewards(text: str) -> dict[str, float]:
    """What reward.json or reward.txt holds."""
    found = json.loads(text) if text.lstrip().startswith("{") else {"reward": float(text)}
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in found.values()):
        raise ValueError("not a finite number")
    return {name: float(value) for name, value in found.items()}


def with_reward(rewards: Mapping[str, float]) -> dict[str, float]:
    """Harbor reports each entry by itself. Training needs one number: the entry named "reward", or else their mean."""
    return {"reward": statistics.fmean(rewards.values() or [0.0]), **rewards}


def _task(folder: Path, settings: Table, allowed: Mapping[str, str]) -> Task:
    if settings.get("steps"):
        raise ValueError("it has several steps, which miles cannot run.")
    agent, verifier, declared = (settings.get(name, {}) for name in ("agent", "verifier", "environment"))
    environment = _environment(folder / "environment", declared, declared.get("docker_image"), allowed)
    separate = _separate_verifier(folder, verifier, declared, allowed)
    script = _test_script(folder, is_needed=not (separate and separate.context.name == "tests"))
    return Task(
        folder=folder,
        environment=environment,
        verifier=separate,
        timeout_s=_seconds(agent["timeout_sec"]) if "timeout_sec" in agent else None,
        tests_timeout_s=_seconds(verifier.get("timeout_sec", 600)),
        tests_env=_variables(verifier.get("env", {}), allowed),
        user=_user(agent),
        tests_user=_user(verifier),
        tests_shell="sh" if script.startswith(b"#!") else "bash",  # A script that names its shell needs no other.
        downloads=bool(_DOWNLOADS.search(script)),
        artifacts=_artifacts(settings.get("artifacts", [])) if separate else [],
        hooks=[
            Hook(_of_main_service(hook)["command"], _seconds(hook.get("timeout_sec", 60)), _user(hook))
            for hook in verifier.get("collect", [])
        ],
    )


def _separate_verifier(folder: Path, verifier: Table, agents: Table, allowed: Mapping[str, str]) -> Environment | None:
    """Its image is its own, or else is built from tests/, or else is the agent's."""
    own, tests = verifier.get("environment"), folder / "tests"
    mode = verifier.get("environment_mode", "shared" if own is None else "separate")
    if mode == "shared" and own is None:
        return None
    if mode != "separate":
        raise ValueError(f'task.toml has environment_mode = {mode!r}. Write "separate", or "shared" with no table.')
    declared = {**(agents if own is None else own), "healthcheck": None}  # Harbor checks only the agent's.
    image = (own or {}).get("docker_image")
    if image or (tests / "Dockerfile").exists() or (tests / "docker-compose.yaml").exists():
        return _environment(tests, declared, image, allowed)
    return _environment(folder / "environment", declared, agents.get("docker_image"), allowed)


def _environment(context: Path, declared: Table, image: str | None, allowed: Mapping[str, str]) -> Environment:
    used = [f"environment.{key}" for key in _UNSUPPORTED if declared.get(key)]
    used += ["Windows"] * (declared.get("os", "linux").lower() != "linux")
    used += [path.name for path in context.glob("docker-compose.y*ml")]
    if used:
        raise ValueError(f"it uses {', '.join(used)}, which miles cannot run.")
    has_dockerfile, has_tests = (context / "Dockerfile").exists(), context.name == "tests"
    check = declared.get("healthcheck")
    return Environment(
        context=context,
        env=_variables(declared.get("env", {}), allowed),
        folders=LOGS if has_tests else [TESTS, *LOGS],
        workdir=declared.get("workdir"),
        image=image,
        build=str(context) if has_dockerfile and not image else None,
        copies=[(context, ".")] if context.is_dir() and not (has_dockerfile or has_tests) else [],
        healthcheck=_healthcheck(check) if check else None,
        memory_bytes=_declared_bytes(declared, "memory"),
        disk_bytes=_declared_bytes(declared, "storage"),
        is_tasks_image=bool(image or has_dockerfile),
    )


def _test_script(folder: Path, is_needed: bool) -> bytes:
    if not (path := folder / "tests" / "test.sh").is_file():
        if is_needed:
            raise ValueError("it has no tests/test.sh. Add one that writes /logs/verifier/reward.txt.")
        return b""
    if b"\r\n" in (script := path.read_bytes()):
        raise ValueError("tests/test.sh has Windows line ends, which a shell misreads. Save it with LF.")
    return script


def _healthcheck(declared: Table) -> Healthcheck:
    numbers = {name: float(declared[name]) for name in vars(Healthcheck("")) if name in declared and name != "command"}
    return Healthcheck(declared["command"], **numbers)


def _artifacts(declared: list[Any]) -> list[Artifact]:
    """Of two that Harbor would save in overlapping places, it keeps the first."""
    entries = [_of_main_service({"source": each} if isinstance(each, str) else each) for each in declared]
    if not any(each["source"].rstrip("/") == ARTIFACTS for each in entries):
        entries.insert(0, {"source": ARTIFACTS})
    kept: dict[PurePosixPath, Artifact] = {}
    for each in entries:
        path = posixpath.normpath("/" + each["source"].lstrip("/"))
        if ".." in each["source"].split("/") or path == "/":
            raise ValueError(f"task.toml has the artifact {each['source']}. Name a file or folder by its whole path.")
        saved = PurePosixPath("/", each.get("destination") or path)
        if not any(saved.is_relative_to(other) or other.is_relative_to(saved) for other in kept):
            kept[saved] = Artifact(path, list(each.get("exclude", [])))
    return list(kept.values())


def _of_main_service(entry: Table) -> Table:
    if entry.get("service", "main") != "main":
        raise ValueError(f"it uses the Compose service {entry['service']}, which miles cannot run.")
    return entry


def _user(table: Table) -> str | None:
    return None if "user" not in table else ROOT if table["user"] == "root" else str(table["user"])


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

"""The user's agent program, checked before any worker starts, and what each row's attempts run."""

import functools
import hashlib
import logging
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from miles.agents import claude_code, codex
from miles.agents.command import SYSTEM_PATH, Command, read_mount, resolve_command, split_command
from miles.agents.metadata import MetadataFilter
from miles.agents.sandbox.base import GIB, Mount, Sandbox, SandboxSpec
from miles.agents.sandbox.kinds import IN_AN_IMAGE, ON_THE_HOST, sandbox_type
from miles.agents.stand_in import PYTHON_BIN, on_the_host, python_bin
from miles.agents.task import Environment, Task, Unrunnable, read_task
from miles.config.agent import AgentConfig
from miles.config.inputs import DataConfig
from miles.config.schema import Config, RolloutConfig
from miles.data.keys import lookup
from miles.data.tasks import PROBLEM_FIELD, TASK_FIELD
from miles.errors import ConfigError, Problems
from miles.sample import UNRUNNABLE, Sample

log = logging.getLogger(__name__)

MODEL = "policy"
_MAX_TRIALS = 32
_OURS = ("OPENAI_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "MILES_METADATA_URL")
HARNESSES = {each.name: each for each in (claude_code.HARNESS, codex.HARNESS)}
# Any agent program may have one of these clients inside it.
_NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


@dataclass(frozen=True)
class Setting:
    """Where one row's attempts run."""

    command: Command
    task: Task | None
    image: str | None
    build: str | None


class Program:
    """The agent's checked settings, from which each row gets its command, sandbox and environment."""

    def __init__(self, config: Config) -> None:
        self.config = agent = config.agent
        self.has_reward = bool(config.reward.function or config.reward.group_function)
        self.metadata = MetadataFilter(config.data.label_key)
        self._harness = harness = HARNESSES.get(agent.harness or "")
        self.unrunnable: dict[str, str] = {}  # The cause, by the folder that a row names.
        self._settings: dict[Path | None, Setting] = {}  # One for each task, and one for the rows that have none.
        self._has_warned = False
        problems = Problems()
        problems.add(*_conflicts(agent, config.data, config.rollout))
        with problems.collect():
            self._sandbox_type = sandbox_type(agent.sandbox)
        self._mounts: list[Mount] = []
        for entry in agent.mounts:
            with problems.collect():
                self._mounts.append(read_mount(entry))
        with problems.collect():
            self._env = _variables(agent.env)
        with problems.collect():
            words = split_command(agent.command) if agent.command else []
            if harness:
                words = harness.words(words, is_confined=agent.sandbox != "none")
            self._command = functools.cache(functools.partial(harness.command if harness else resolve_command, words))
            self._files = self._command(in_image=agent.sandbox not in ON_THE_HOST).files
        problems.raise_any()

    @property
    def digest(self) -> str:
        """Of the scripts that the command names, by which a resume notices a change."""
        return hashlib.sha256(b"".join(path.read_bytes() for path in self._files)).hexdigest()

    def check_record(self, label: Any, metadata: dict[str, Any], has_own_reward: bool = False) -> str | None:
        """A task that cannot be run is no mistake. It is noted in `unrunnable`."""
        try:
            setting = self.setting(metadata)
        except Unrunnable as cause:
            self.unrunnable[str(metadata[TASK_FIELD])] = str(cause)
            return None
        except ConfigError as error:
            return str(error)
        self.metadata.study(label, metadata)
        self._settings.setdefault(setting.task.folder if setting.task else None, setting)
        if setting.task and setting.task.downloads and not (self.config.network or self._has_warned):
            self._has_warned = True
            log.warning(
                "The tests of %s seem to download. Without agent.network=true they may score every attempt 0.",
                setting.task.folder,
            )
        if not (setting.task or self.has_reward or has_own_reward):
            return "nothing scores this prompt. Set reward.function, or give data.path a folder of Harbor tasks."
        return None

    def trials(self) -> list[Setting]:
        """What start-up tries until one works. They are from all over the data, since neighbours tend to fail alike."""
        settings = list(self._settings.values())
        return settings[:: math.ceil(len(settings) / _MAX_TRIALS)]

    def note_unrunnable(self, folder: str, cause: Unrunnable) -> None:
        if folder not in self.unrunnable:
            self.unrunnable[folder] = str(cause)
            log.warning(
                "The task %s cannot be run, and is left out (%d so far): %s", folder, len(self.unrunnable), cause
            )

    def leave_out(self, sample: Sample, cause: Unrunnable) -> Sample:
        self.note_unrunnable(folder := str(sample.metadata[TASK_FIELD]), cause)
        sample.fail(f"The task {folder} cannot be run: {cause}")
        sample.ending = UNRUNNABLE
        return sample

    def setting(self, metadata: dict[str, Any]) -> Setting:
        agent = self.config
        rows_image = str(lookup(metadata, agent.image_key) or "").strip() if agent.image_key else None
        task = self._task(metadata, rows_image) if metadata.get(TASK_FIELD) else None
        image, build = (task.environment.image, task.environment.build) if task else (rows_image or agent.image, None)
        if agent.sandbox in IN_AN_IMAGE and not (image or build):
            fix = f'Fill in "{agent.image_key}", or set' if agent.image_key else "Set agent.image_key or"
            problem = f"agent.sandbox={agent.sandbox} has no image for this prompt. {fix} agent.image."
            raise Unrunnable(problem) if task else ConfigError(problem)
        command = self._command(in_image=bool(image or build))
        if task and task.environment.python:
            command = replace(command, path=f"{PYTHON_BIN}:{command.path}")
        return Setting(command, task, image, build)

    def spec(self, setting: Setting, name: str, temporary: str, gateway: str) -> SandboxSpec:
        spec = self._plain_spec(name, temporary, gateway)
        spec = replace(spec, image=setting.image, mounts=[*setting.command.mounts, *self._mounts])
        return _as_a_task_asks(spec, setting.task.environment) if setting.task else spec

    def verifier_spec(self, verifier: Environment, name: str, temporary: str, gateway: str) -> SandboxSpec:
        """It has none of the agent's mounts."""
        return _as_a_task_asks(self._plain_spec(name, temporary, gateway), verifier)

    def verifier_environment(self, verifier: Environment) -> dict[str, str]:
        if verifier.image or verifier.build:
            return verifier.env
        return {"PATH": ":".join([PYTHON_BIN, *SYSTEM_PATH]), "LANG": "C.UTF-8"} | verifier.env

    def _plain_spec(self, name: str, temporary: str, gateway: str) -> SandboxSpec:
        agent = self.config
        return SandboxSpec(
            name=name,
            scratch=f"{temporary}/{name}",
            gateway=gateway,
            network=agent.network,
            max_memory_bytes=int(agent.max_memory_gib * GIB),
            max_processes=agent.max_processes,
            max_disk_bytes=int(agent.max_disk_gib * GIB),
        )

    def _task(self, metadata: dict[str, Any], rows_image: str | None) -> Task:
        kind = self.config.sandbox
        if kind == "none":
            raise ConfigError("a Harbor task needs a sandbox, for its /tests and /logs. Remove agent.sandbox=none.")
        task = read_task(Path(str(metadata[TASK_FIELD])).absolute(), self._env)
        if problem := metadata.get(PROBLEM_FIELD):
            raise Unrunnable(problem)
        if kind in ON_THE_HOST:
            return on_the_host(task)
        if task.users and self._sandbox_type.launch_as is Sandbox.launch_as:
            raise Unrunnable(f"it names a user, and agent.sandbox={kind} has no launch_as. Define that.")

        def with_image(environment: Environment) -> Environment:
            if rows_image:
                return replace(environment, image=rows_image, build=None, is_tasks_image=True)
            return environment if environment.is_tasks_image else replace(environment, image=self.config.image)

        verifier = with_image(task.verifier) if task.verifier and not task.has_bundled_tests else task.verifier
        return replace(task, environment=with_image(task.environment), verifier=verifier)

    def environment(self, setting: Setting, context: int, max_new_tokens: int) -> dict[str, str]:
        """All that the agent gets, but for the gateway's address and key, and its sandbox's HOME."""
        env = {"PATH": setting.command.path, "LANG": "C.UTF-8"} if setting.command.path else {}
        env |= _NO_TELEMETRY
        if self._harness:
            env |= self._harness.environment(MODEL, context, max_new_tokens)
        return env | (setting.task.env if setting.task else {}) | self._env


def load_program(config: Config, problems: Problems) -> Program | None:
    if config.agent.is_set:
        with problems.collect():
            return Program(config)
    elif changed := [name for name, default in vars(AgentConfig()).items() if getattr(config.agent, name) != default]:
        problems.add(f"agent.{changed[0]} is set, but there is no agent. Set agent.command or agent.harness.")
    return None


def _as_a_task_asks(spec: SandboxSpec, environment: Environment) -> SandboxSpec:
    python = [*resolve_command([path], in_image=False).mounts, python_bin(spec)] if (path := environment.python) else []
    return replace(
        spec,
        image=environment.image,
        build=environment.build,
        workdir=environment.workdir,
        mounts=list(dict.fromkeys([*spec.mounts, *python])),
        folders=environment.folders,
        max_memory_bytes=max(spec.max_memory_bytes, environment.memory_bytes),
        max_disk_bytes=max(spec.max_disk_bytes, environment.disk_bytes),
        several_users=True,
    )


def _conflicts(agent: AgentConfig, data: DataConfig, rollout: RolloutConfig) -> list[str]:
    checks = {
        "agent.command and rollout.generate each play the episode. Remove one.": rollout.generate,
        "An agent brings its own tools. Remove rollout.tools.": rollout.tools,
        "An agent sends messages, which need the model's chat template. Remove data.apply_chat_template=false.": (
            not data.apply_chat_template
        ),
        "An agent writes its own system prompt. Move data.system_prompt into it.": data.system_prompt,
        f"agent.sandbox={agent.sandbox} runs no image. Use agent.sandbox=docker, or remove the image.": (
            agent.sandbox in ON_THE_HOST and (agent.image or agent.image_key)
        ),
    }
    return [problem for problem, applies in checks.items() if applies]


def _variables(entries: list[str]) -> dict[str, str]:
    problems, variables = Problems(), {}
    for entry in entries:
        name, is_given, value = entry.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            problems.add(f"agent.env: {name!r} cannot name a variable. Write NAME or NAME=value.")
        elif name in _OURS:
            problems.add(f"agent.env: miles sets {name}, to point the agent at the policy. Remove it.")
        elif not is_given and name not in os.environ:
            problems.add(f"agent.env names {name}, which is not set. Export it, or write {name}=value.")
        else:
            variables[name] = value if is_given else os.environ[name]
    problems.raise_any()
    return variables

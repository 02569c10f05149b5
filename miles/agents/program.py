"""The user's agent program, checked before any worker starts, and what each row's attempts run."""

import functools
import hashlib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from miles.agents import claude_code, codex
from miles.agents.command import Command, read_mount, resolve_command, split_command
from miles.agents.metadata import MetadataFilter
from miles.agents.sandbox.base import GIB, Mount, SandboxSpec
from miles.agents.sandbox.kinds import IN_AN_IMAGE, ON_THE_HOST, sandbox_type
from miles.agents.task import FOLDERS, Task, read_task
from miles.config.agent import AgentConfig
from miles.config.inputs import DataConfig
from miles.config.schema import Config, RolloutConfig
from miles.data.keys import lookup
from miles.data.tasks import TASK_FIELD
from miles.errors import ConfigError, Problems

log = logging.getLogger(__name__)

MODEL = "policy"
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
        self.first: Setting | None = None
        self.metadata = MetadataFilter(config.data.label_key)
        self._harness = harness = HARNESSES.get(agent.harness or "")
        self._has_warned = False
        problems = Problems()
        problems.add(*_conflicts(agent, config.data, config.rollout))
        with problems.collect():
            sandbox_type(agent.sandbox)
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
        try:
            setting = self.setting(metadata)
        except ConfigError as error:
            return str(error)
        self.first = self.first or setting
        self.metadata.study(label, metadata)
        if setting.task and setting.task.downloads and not (self.config.network or self._has_warned):
            self._has_warned = True
            log.warning(
                "The tests of %s seem to download. Without agent.network=true they may score every attempt 0.",
                setting.task.folder,
            )
        if not (setting.task or self.has_reward or has_own_reward):
            return "nothing scores this prompt. Set reward.function, or give data.path a folder of Harbor tasks."
        return None

    def setting(self, metadata: dict[str, Any]) -> Setting:
        agent, task, image = self.config, None, None
        if folder := metadata.get(TASK_FIELD):
            if agent.sandbox == "none":
                raise ConfigError("a Harbor task needs a sandbox, for its /tests and /logs. Remove agent.sandbox=none.")
            task = read_task(Path(str(folder)).absolute(), self._env, has_images=agent.sandbox not in ON_THE_HOST)
        if agent.image_key:
            image = str(lookup(metadata, agent.image_key) or "").strip()
        build = task.build if task and not image else None
        image = None if build else image or (task and task.image) or agent.image
        if agent.sandbox in IN_AN_IMAGE and not (image or build):
            fix = f'Fill in "{agent.image_key}", or set' if agent.image_key else "Set agent.image_key or"
            raise ConfigError(f"agent.sandbox={agent.sandbox} has no image for this prompt. {fix} agent.image.")
        return Setting(self._command(in_image=bool(image or build)), task, image, build)

    def spec(self, setting: Setting, name: str, temporary: str, gateway: str) -> SandboxSpec:
        agent, task = self.config, setting.task
        return SandboxSpec(
            name=name,
            scratch=f"{temporary}/{name}",
            gateway=gateway,
            network=agent.network,
            image=setting.image,
            build=setting.build,
            workdir=task.workdir if task else None,
            mounts=[*setting.command.mounts, *self._mounts],
            folders=FOLDERS if task else [],
            max_memory_bytes=max(int(agent.max_memory_gib * GIB), task.memory_bytes if task else 0),
            max_processes=agent.max_processes,
            max_disk_bytes=max(int(agent.max_disk_gib * GIB), task.disk_bytes if task else 0),
        )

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

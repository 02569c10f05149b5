"""miles: reinforcement-learning post-training for language models.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from miles.agents.sandbox.base import Sandbox, SandboxSpec
from miles.chat.turn import ToolCall, Turn
from miles.errors import ConfigError, Interrupted, MilesError
from miles.plugins import run_config
from miles.rollout.context import RolloutContext
from miles.rollout.fully_async import generate_rollout_fully_async
from miles.rollout.hooks import RolloutHooks
from miles.sample import Group, Sample, Status

__all__ = [
    "ConfigError",
    "Group",
    "Interrupted",
    "MilesError",
    "RolloutContext",
    "RolloutHooks",
    "Sample",
    "Sandbox",
    "SandboxSpec",
    "Status",
    "ToolCall",
    "Turn",
    "export",
    "generate_rollout_fully_async",
    "load_tokenizer",
    "model_folder",
    "render_chat",
    "run_config",
    "train",
]


def train(config: str | os.PathLike[str] | Mapping[str, Any] | None = None, overrides: Sequence[str] = ()) -> Path:
    """Does what `miles train` does, and returns the run's folder.

    `config` is a packaged recipe's name, a YAML file, or a nested map of keys. Raises ConfigError for bad config or
    input, and Interrupted when a signal stopped the run.
    """
    from miles.launch.train import train

    return train(config, overrides)


def export(checkpoint: str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
    """Does what `miles export` does: writes a checkpoint, or a run's newest, to a new Hugging Face folder."""
    from miles.rundir import export, state

    export.export(state.find_checkpoint(Path(checkpoint), "miles.export"), Path(output).expanduser().absolute())


def model_folder(path: str, revision: str | None = None) -> Path:
    """The folder with the config and the tokenizer that a run with this `model.path` and `model.revision` reads."""
    from miles.models.folder import find_folder

    return find_folder(path, revision)[0]


def load_tokenizer(folder: str | os.PathLike[str], **options: Any) -> Any:
    """The transformers tokenizer in a model's folder, loaded as a run loads it. `options` go to `from_pretrained`."""
    from miles.data import tokenizer

    return tokenizer.load_tokenizer(Path(folder).expanduser(), **options)


def render_chat(
    tokenizer: Any, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None, **variables: Any
) -> str:
    """The text that asks for a reply to `messages`, rendered as a run renders its prompts, with the run's date."""
    from miles.data.template import running_template

    template = running_template(tokenizer, variables)
    try:
        return template.render(messages, tools, open_reply=True)
    except Exception as error:  # A template is a program, and can raise anything.
        raise MilesError(f"The chat template refuses these messages: {error}") from error

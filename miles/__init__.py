"""miles: reinforcement-learning post-training for language models.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from miles.agents.sandbox.base import Sandbox, SandboxSpec
from miles.chat.turn import ToolCall, Turn
from miles.errors import ConfigError, Interrupted, MilesError
from miles.image import Image
from miles.plugins import run_config
from miles.rollout.context import RolloutContext
from miles.rollout.fully_async import generate_rollout_fully_async
from miles.rollout.hooks import RolloutHooks
from miles.sample import Group, Sample, Status

__all__ = [
    "ConfigError",
    "Group",
    "Image",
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
    "__version__",
    "evaluate",
    "export",
    "generate_rollout_fully_async",
    "grade",
    "load_tokenizer",
    "model_folder",
    "model_shape",
    "plan",
    "render_chat",
    "run_config",
    "train",
]

__version__: str

_Config = str | os.PathLike[str] | Mapping[str, Any] | None
_Overrides = Sequence[str] | Mapping[str, Any]

# Python makes a subpackage an attribute of its parent when it first imports it, and never again. So after this line
# the name belongs to the function below, and `from miles.plan.fit import Fit` works as ever.
importlib.import_module("miles.plan")


def __getattr__(name: str) -> str:
    """Every worker imports this package, and few want to read its metadata."""
    if name != "__version__":
        raise AttributeError(f"module 'miles' has no attribute {name!r}")
    return importlib.import_module("importlib.metadata").version("miles")


def train(config: _Config = None, overrides: _Overrides = ()) -> Path:
    """Does what `miles train` does, and returns the run's folder.

    `config` is a packaged recipe's name, a YAML file, a run's folder, or a nested map of keys. `overrides` are
    `key=value` strings, or such a map. A map may hold a function in place of a plug-in's name, and rows in place of a
    data path. Raises ConfigError for bad config or input, and Interrupted when a signal stopped the run.
    """
    from miles.launch.train import train
    from miles.objects.naming import with_names

    with with_names(config, overrides) as (recipe, words):
        return train(recipe, words)


def plan(config: _Config = None, overrides: _Overrides = (), *, on: str | None = None) -> str:
    """Checks what `train` would be given, and returns what `miles plan` prints. `on` is other hardware: "8xH100"."""
    from miles.launch.preview import preview
    from miles.objects.naming import with_names

    parts: list[str] = []
    with with_names(config, overrides) as (recipe, words):
        preview(recipe, words, on, parts.append)
    return "".join(parts)


def evaluate(source: _Config = None, overrides: _Overrides = ()) -> dict[str, float]:
    """Does what `miles eval` does, and returns the metrics.

    `source` is the folder of a run, a checkpoint or a model, or else a config as `train` takes it.
    """
    from miles.launch.evaluate import evaluate_model
    from miles.objects.naming import as_overrides, with_names
    from miles.tracking.console import logging_to_terminal

    with with_names(source, overrides) as (source, words), logging_to_terminal():
        if isinstance(source, Mapping):
            own = {key: value for key, value in source.items() if key != "run.dir" or "model.path" not in source}
            return evaluate_model(None, [*as_overrides(own), *words])
        return evaluate_model(None if source is None else os.fspath(source), words)


def export(checkpoint: str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
    """Does what `miles export` does: writes a checkpoint, or a run's newest, to a new Hugging Face folder."""
    from miles.rundir import export, state

    export.export(state.find_checkpoint(Path(checkpoint), "miles.export"), Path(output).expanduser().absolute())


def grade(name: str, reply: str, label: Any) -> float:
    """The score that the built-in reward `name`, such as "math", gives a reply. It has no deadline of its own.

    Raises ValueError for a label that the built-in cannot use.
    """
    from miles.rewards import builtin

    if name not in builtin.COMPARISONS:
        raise ConfigError(f"miles.grade does not know {name!r}. Use one of: {', '.join(builtin.COMPARISONS)}.")
    return builtin.grade(name, Sample("", label, response=reply))


def model_folder(path: str, revision: str | None = None) -> Path:
    """The folder with the config and the tokenizer that a run with this `model.path` and `model.revision` reads."""
    from miles.models.folder import find_folder

    return find_folder(path, revision)[0]


def model_shape(path: str, revision: str | None = None) -> dict[str, Any]:
    """The sizes and kinds of layer that a run would build, from config.json alone. A part that it lacks is None.

    Raises ConfigError for a model that miles cannot train.
    """
    from miles.models.folder import find_shape
    from miles.models.shape import plain_shape

    return plain_shape(find_shape(path, revision))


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

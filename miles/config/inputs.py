"""Options of what the user brings: prompts and a reward."""

from dataclasses import dataclass
from typing import Any

from miles.config.option import option


@dataclass
class DataConfig:
    path: Any = option(None, "The prompt file.")
    prompt_key: str = option("prompt", "The field that holds the prompt: text or a list of messages.")
    label_key: str | None = option("label", "The field that the reward gets as `sample.label`.")
    shuffle: bool = option(True, "Shuffle the prompts anew for each epoch.")
    apply_chat_template: bool = option(True, "Render prompts with the model's chat template.")
    max_prompt_tokens: int | None = option(
        None, "Longer prompts are dropped and counted. By default, what the context leaves for them.", at_least=1
    )


@dataclass
class RewardConfig:
    function: Any = option(None, "A built-in reward or a plug-in.")
    timeout_s: float = option(60.0, "Seconds that one call of the reward may take.", above=0, may_change=True)

"""Options of what the user brings: prompts and a reward."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from miles.config.option import option


@dataclass(frozen=True)
class DataConfig:
    """The prompts: where they are, which fields hold what, and how they are rendered."""

    path: Any = option(
        None,
        "The prompts: a file, a glob, `hf:NAME`, `gym:TASK`, or a list of these or of `{path: ..., weight: ...}` "
        "entries. An entry may have its own `name`, `reward`, fields, `prompt_template` and `system_prompt`, and a "
        "task's `options`.",
    )
    revisions: dict[str, Any] = option(
        {},
        "The branch, tag or commit of each `hf:` data set, by its name. A run records the commits that it got, "
        "and a resume compares the records.",
        may_change=True,
    )
    prompt_key: str = option("prompt", "The field that holds the prompt: text or a list of messages.")
    label_key: str | None = option("label", "The field that the reward gets as `sample.label`.")
    tools_key: str | None = option("tools", "The field that holds the tools to show to the chat template.")
    metadata_key: str | None = option("metadata", "A field whose entries join the other fields in `sample.metadata`.")
    other_fields: bool = option(True, "Read the fields that no option names: as metadata, or by a well-known name.")
    image_key: str | None = option("images", "The field that holds a record's images: paths, bytes or data URLs.")
    fetch_images: bool = option(False, "Download the images that records give as `http` or `https` addresses.")
    max_image_pixels: int = option(2**20, "A larger image is scaled down to about so many pixels.", at_least=1024)
    prompt_template: str | None = option(None, "Builds the prompt from fields, as in `Solve: {question}`.")
    system_prompt: str | None = option(None, "A system message for the prompts that have none.")
    epochs: int | None = option(
        None, "Sets `run.steps` to this many times the whole batches in the data.", at_least=1, may_change=True
    )
    shuffle: bool = option(True, "Shuffle the prompts anew for each epoch.")
    apply_chat_template: bool = option(True, "Render prompts with the model's chat template.")
    chat_template_args: dict[str, Any] = option({}, "Variables for the chat template, such as `enable_thinking`.")
    template_date: str | None = option(
        None, "The date that the chat template shows, as `YYYY-MM-DD`. By default the run's first day, in UTC."
    )
    prefill: bool = option(False, "Continue an assistant's turn that a prompt ends in. By default it is left out.")
    max_prompt_tokens: int | None = option(
        None, "Longer prompts are dropped and counted. By default, what the context leaves for them.", at_least=1
    )


@dataclass(frozen=True)
class RewardConfig:
    """What scores a reply."""

    function: Any = option(
        None,
        "A built-in (`math`, `exact`, `last_number`, `f1`, `multiple_choice`, `remote`, `judge`, `gym`, "
        "`gym_accuracy`) or a plug-in. "
        "A list of these, or of `{function: ..., weight: ..., name: ...}` entries, is a weighted sum.",
    )
    by: str | None = option(None, "A field that chooses each row's reward. `reward.function` then maps its values.")
    group_function: str | None = option(None, "A plug-in that scores a whole group. Adds to `reward.function`.")
    timeout_s: float = option(
        60.0, "Seconds that one call of the reward may take, or wait for `reward.url`.", above=0, may_change=True
    )
    on_timeout: float | None = option(
        None, "The score of every call that times out, whether or not the reply caused that."
    )
    workers: int | None = option(
        None, "The most processes that grade at once. By default one per core, up to 16.", at_least=1, may_change=True
    )
    url: str | None = option(None, "Where the `remote` reward posts each sample.", may_change=True)
    token: str | None = option(None, "A bearer token for `reward.url`.", may_change=True, secret=True)
    concurrency: int | None = option(
        None,
        "The most calls at once of each `async def` reward, of `remote` and of `judge`. By default all, 256 and 32.",
        at_least=1,
        may_change=True,
    )
    rubric: str | None = option(None, "What the `judge` reward is to look for in a reply, in your own words.")
    judge_url: str | None = option(
        None, "The judge's OpenAI-compatible server, such as `http://localhost:30000/v1`.", may_change=True
    )
    judge_model: str | None = option(None, "The judge's model, by the name that its server knows.")
    judge_key: str | None = option(None, "The API key for `reward.judge_url`.", may_change=True, secret=True)
    judge_scale: list[Any] = option(
        [0, 10], "The judge's lowest and highest grade, or words from worst to best. They become rewards from 0 to 1."
    )
    judge_explains: bool = option(True, "The judge gives its reasons before its grade. They are saved as `why`.")
    judge_args: dict[str, Any] = option(
        {}, "More fields for the judge's requests, such as `{max_completion_tokens: 4096}`. `null` leaves one out."
    )


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Options name fields loosely: this is one spelling for `Final Answer`, `final-answer` and `final_answer`."""
    return re.sub(r"[\s_-]+", "", name).casefold()

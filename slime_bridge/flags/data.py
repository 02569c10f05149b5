"""The keys of the training prompts: their file, their images and their length."""

import re
from typing import Any

from slime_bridge.flags.algorithm import is_sft, uses_lora
from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.parse import Account

_CONTEXT, _PROMPT = "--rollout-max-context-len", "--rollout-max-prompt-len"
_MARGIN = 8  # Of the model's context, which an engine leaves unused.


def data_keys(account: Account) -> dict[str, Any]:
    keys = {"data.path": source(account, "--prompt-data", account["--prompt-data"] or "")}
    return keys | _image_keys(account) | _length_keys(account)


def source(account: Account, name: str, text: str) -> Any:
    if "@[" not in text:
        return text
    if not (found := re.fullmatch(r"(.*)@\[ *(-?\d+)? *: *(-?\d+)? *\]", text)):
        account.problems.append(f"{name} {text}: write a slice of rows as path@[start:stop].")
        return text
    return {"path": found[1], "rows": [end and int(end) for end in found.groups()[1:]]}


def prompt_limit(account: Account) -> int | None:
    """Of training prompts, in slime."""
    return min(filter(None, [account[_PROMPT], (account[_CONTEXT] or 1) - 1]), default=None)


def _image_keys(account: Account) -> dict[str, Any]:
    columns = account["--multimodal-keys"]
    if not columns:
        return {} if account.model and not account.model["takes_images"] else {"data.image_key": None}
    if set(columns) != {"image"} or not isinstance(columns["image"], str):
        account.judge("--multimodal-keys", Verdict.UNSUPPORTED, 'miles takes only images, as in {"image": "COLUMN"}')
    elif account.model and not account.model["takes_images"]:
        why = f"miles shows no images to a {account.model['model_type']} model. docs/images.md lists those that see"
        account.judge("--multimodal-keys", Verdict.UNSUPPORTED, why)
    return {"data.image_key": columns.get("image"), "model.vision": None if uses_lora(account) else "trained"}


def _length_keys(account: Account) -> dict[str, Any]:
    """slime lets a reply end at the model's context. miles keeps only prompts that leave room for a whole reply."""
    limit, budget = prompt_limit(account), account["--rollout-max-response-len"]
    if is_sft(account):
        return {"data.max_prompt_tokens": limit}
    room = account.model["context_length"] - _MARGIN if account.model else None
    if not budget and (budget := account[_CONTEXT]):
        budget = min(budget, room // 2) if room else budget
        account.differ("--rollout-max-response-len", f"a reply ends after {budget:,} tokens")
    if room and limit and budget and budget < room < limit + budget:
        limit = room - budget
        why = f"prompts over {limit:,} tokens are left out too, so that a whole reply fits the model's context"
        account.differ(_PROMPT if account[_PROMPT] else _CONTEXT, why)
    return {"data.max_prompt_tokens": limit, "rollout.max_new_tokens": budget}
